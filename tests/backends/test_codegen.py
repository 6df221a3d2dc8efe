"""Generated C: compiled, run, and judged by the reference."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import lstmext
from lstmext import InputError, ModelError, limits
from lstmext.cli.main import main
from lstmext.ir.spec import FUNCTIONS, Activation, Dense, Embedding, Masking, Pooling, Recurrent, Spec

import reference
from builders import (
    TOLERANCE,
    assert_close,
    assert_same_bits,
    model_of,
    normal,
    random_call,
    torch_model,
    torch_weights,
)
from generated import SANITIZE, Generated, build
from strategies import SLACK, specs

ROOT = Path(__file__).parents[2]
PLAIN, BOTH_WAYS = torch_model()._spec, torch_model(bidirectional=True)._spec
some = settings(max_examples=max(1, settings().max_examples // 5))  # each example is compiled


def chain(spec, before=(), after=(), **changes):
    return model_of(replace(spec, stages=(*before, *spec.stages, *after), **changes), "simd")


def call_for(model, steps):
    """Rows of every step, of none and of some. A call of no steps leaves even the state's padding as it is."""
    x, state, _ = random_call(model, steps, 3)
    return x, model.final_state(x[:0], state), [steps, 0, steps // 2]


@pytest.mark.parametrize(
    "compiler",
    [
        "cc -std=c99 -O1",
        pytest.param(f"gcc -std=c99 -O1 {SANITIZE}", marks=pytest.mark.builds),
        pytest.param("gcc -std=c99 -O3 -march=native", marks=pytest.mark.builds),
        pytest.param("clang -std=c99 -O3 -march=native", marks=pytest.mark.builds),
        pytest.param("g++ -x c++ -std=c++20 -O2", marks=pytest.mark.builds),
        pytest.param("clang++ -x c++ -std=c++11 -O0", marks=pytest.mark.builds),
    ],
)
@some
@given(spec=specs() | specs(forward=True), steps=st.sampled_from([1, 4, 6, 11]))
def test_any_chain_matches_the_reference(tmp_path, compiler, spec, steps):
    model = model_of(spec)
    call = call_for(model, steps)
    got = Generated(model, tmp_path, compiler, max_steps=steps)(*call)
    assert_close(got, reference.run(model._spec, *call), SLACK * TOLERANCE["float32"])


@pytest.mark.parametrize(
    "model",
    [
        torch_model(inputs=128, hidden=128),
        torch_model(inputs=9, hidden=52, layers=2, bidirectional=True, projection=21),
        chain(torch_model(hidden=70)._spec, after=[Pooling("last"), Dense(normal(3, 70) / 8)]),
    ],
)
def test_a_long_sequence_is_within_one_millionth(tmp_path, model):
    call = call_for(model, 1000)
    assert_close(Generated(model, tmp_path, "cc -O3")(*call), reference.run(model._spec, *call), 1e-6)


@pytest.mark.builds
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("squashing", ["tanh", "sigmoid"])
def test_saturated_gates_survive_fast_math(tmp_path, compiler, squashing):
    cell = torch_model(inputs=1, hidden=19)._spec.cells[0]
    model = model_of(Spec((Recurrent((replace(cell, candidate_activation=Activation(squashing)),)),)))
    x = np.sign(normal(40, 3, 1)) * np.float32(1e4)
    got = Generated(model, tmp_path, f"{compiler} -O3 -ffast-math -march=native")(x)
    assert_close(got, reference.run(model._spec, x), 4 * TOLERANCE["float32"])


def test_chunks_and_single_steps_give_the_same_bits(tmp_path):
    model = torch_model(layers=2, hidden=20)
    program, call = Generated(model, tmp_path), call_for(model, 23)
    for chunk in (1, 7):
        assert_same_bits(program(*call, chunk=chunk), program(*call))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_activation_on_extreme_values(tmp_path, function):
    values = np.float32([0, -0.0, 0.5, -0.5, 1e-20, -1e-20, 9, -9, 45, -45, 89, -89, 1e30, -1e30, np.nan])
    table = Dense(np.zeros((len(values), 7)), np.nan_to_num(values))
    model = chain(PLAIN, after=[table, Activation(function, 0.5, 0.75)])
    x = np.float32([0, np.nan])[:, None, None] + normal(2, 1, 5)
    y, want = Generated(model, tmp_path)(x)[0], reference.run(model._spec, x[:1])[0]
    np.testing.assert_allclose(y[:1], want, rtol=2e-6, atol=1e-25)
    assert np.isnan(y[1]).all()


MASKED = {
    "repeat": chain(PLAIN, after=[Dense(normal(2, 7), normal(2))], masking=Masking(0.1)),
    "zero": chain(BOTH_WAYS, after=[Dense(normal(2, 14), normal(2))], masking=Masking(0.1, "zero")),
    "reversed": model_of(replace(PLAIN, stages=(replace(PLAIN.stages[0], reverse_output=True),), masking=Masking(0.1))),
    "tokens": chain(PLAIN, [Embedding(normal(11, 5))], [Pooling("final")], masking=Masking(-1)),
}


@pytest.mark.parametrize("name", MASKED)
def test_masks(tmp_path, name):
    model = MASKED[name]
    x, state, lengths = call_for(model, 19)
    x[np.random.default_rng(0).random(x.shape[:2]) < 0.5] = x[:7, 0] = x[10:17, 0] = model._spec.masking.value
    got = Generated(model, tmp_path, f"cc -std=c99 {SANITIZE}")(x, state, lengths, 6 if model._spec.forward else 19)
    assert_close(got, model(x, state, lengths=lengths), 3e-6)


@pytest.mark.filterwarnings("ignore:.*for each of 3 rows")
@pytest.mark.parametrize("rows", [1, 3])
def test_reset_takes_the_stored_state(tmp_path, rows):
    model, x = chain(BOTH_WAYS, initial_h=normal(2, rows, 7), initial_c=normal(2, rows, 7, seed=2)), normal(4, 3, 5)
    assert_close(Generated(model, tmp_path)(x), model(x), 3e-6)


def test_a_call_that_fails_changes_nothing(tmp_path):
    model = chain(BOTH_WAYS, [Embedding(normal(11, 5))])
    program, (x, state, _) = Generated(model, tmp_path, max_steps=5), random_call(model, 6, 4)
    x[4, 1], x[4, 2] = 11, -1
    y, (h, c) = program(x, state, [6, 5, 5, 5])
    assert program.statuses == [1, 2, 2, 0]
    assert np.isnan(y[:5, :3]).all() and np.isfinite(y[:, 3]).all()
    np.testing.assert_array_equal([h[:, :3], c[:, :3]], [part[:, :3] for part in state])


def test_weights_are_embedded_bit_for_bit(tmp_path):
    bits = np.random.default_rng(0).integers(0x7F800000, size=5000, dtype=np.uint32)
    bits[:6] = 0, 1, 0x007FFFFF, 0x00800000, 0x7F7FFFFF, 0x15AE43FD  # the last is misread by way of a double
    table = np.concatenate([bits, bits | 0x80000000]).view(np.float32).reshape(-1, 5)
    lstmext.generate_c(chain(PLAIN, [Embedding(table)]), tmp_path, name="model")
    build("cc -c", tmp_path / "model.c", "-o", tmp_path / "model.o")
    assert table.tobytes() in (tmp_path / "model.o").read_bytes()


def test_two_models_link_into_one_cxx_program_and_have_no_mutable_data(tmp_path):
    objects = [tmp_path / "lstm1.o", tmp_path / "Second.o"]
    for model, path in zip((MASKED["repeat"], MASKED["tokens"]), objects, strict=True):
        build("cc -std=c99 -O2 -c", lstmext.generate_c(model, tmp_path, name=path.stem)[1], "-o", path)
    (tmp_path / "main.cc").write_text(
        '#include "lstm1.h"\n#include "Second.h"\nlstm1_session a;\nSecond_session b;\n'
        "int main() { lstm1_reset(&a); Second_reset(&b); return lstm1_run(&a, 0, 0, 0); }\n"
    )
    build("c++", tmp_path / "main.cc", *objects, "-o", tmp_path / "main")
    subprocess.run(tmp_path / "main", check=True)
    symbols = [line.split()[-2:] for line in subprocess.check_output(["nm", objects[0]], text=True).splitlines()]
    assert not [name for kind, name in symbols if kind in "bBdDC"]
    assert {name for kind, name in symbols if kind == "T"} == {"lstm1_reset", "lstm1_run", "lstm1_step"}
    imports = {name for kind, name in symbols if kind == "U" and not name.startswith("_")}
    assert imports <= {"memcpy", "memmove", "memset"}


def test_a_files_name_stays_in_its_comment(tmp_path):
    path = tmp_path / 'é*??\\\n#error "$name".npz'
    np.savez(path, **torch_weights())
    header, source = lstmext.generate_c(lstmext.load(path), tmp_path, name="model")
    assert '"%C3%A9%2A%3F%3F%5C%0A%23error %22%24name%22.npz"' in header.read_text().splitlines()[0]
    build("cc -std=c99 -fsyntax-only", source)


@pytest.mark.parametrize("name", ["", "1a", "a-b", "a\n", "../a", "é", "int", "time", None])
def test_a_bad_name_writes_nothing(tmp_path, name):
    with pytest.raises(InputError, match="name"):
        lstmext.generate_c(torch_model(), tmp_path / "out", name=name)
    assert not list(tmp_path.iterdir())


def test_only_generated_files_are_replaced(tmp_path):
    for _ in range(2):
        header, source = lstmext.generate_c(torch_model(), tmp_path, name="main")
    header.unlink()
    source.write_text("int main(void);")
    with pytest.raises(InputError, match="lstmext did not write it"):
        lstmext.generate_c(torch_model(), tmp_path, name="main")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["int main(void);"]


def test_numbers_do_not_follow_numpys_print_options(tmp_path):
    with np.printoptions(legacy="1.13"):
        _, source = lstmext.generate_c(chain(PLAIN, masking=Masking(-9999.123)), tmp_path, name="model")
    assert "!= -9999.123f" in source.read_text()


def test_other_refusals_and_warnings(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="max_steps must be a whole number"):
        lstmext.generate_c(torch_model(), tmp_path, name="a", max_steps=0)
    with pytest.raises(InputError, match=r"max_steps=1000000000, a session's size .* past the limit"):
        lstmext.generate_c(chain(BOTH_WAYS), tmp_path, name="a", max_steps=10**9)
    with pytest.raises(InputError, match="model must be"):
        lstmext.generate_c("weights.npz", tmp_path, name="a")
    with pytest.warns(UserWarning, match="weights were rounded"):
        lstmext.generate_c(torch_model(dtype="float64"), tmp_path, name="a")
    with pytest.warns(UserWarning, match="a_reset takes the first"):
        lstmext.generate_c(chain(PLAIN, initial_h=normal(1, 2, 7), initial_c=normal(1, 2, 7)), tmp_path, name="a")
    monkeypatch.setattr(limits, "MOST_WEIGHTS_IN_C", 100)
    with pytest.raises(ModelError, match="weights to write as C is 364, past the limit"):
        lstmext.generate_c(torch_model(), tmp_path, name="a")


def test_the_manuals_command_and_program(tmp_path):
    page = (ROOT / "docs" / "codegen.md").read_text()
    command = re.search(r"^lstmext (codegen .*) -o \S+ (.*)$", page, re.MULTILINE)
    arguments = command[1].replace("examples", str(ROOT / "examples")).split()
    printed = CliRunner().invoke(main, [*arguments, "-o", str(tmp_path / "new"), *command[2].split()]).stdout
    assert printed.split() == [str(tmp_path / "new" / name) for name in ("tracker.h", "tracker.c")]

    (tmp_path / "new" / "main.c").write_text(re.search(r"```c\n(#include.*?)```", page, re.DOTALL)[1])
    build("cc -std=c99 -O3", *(tmp_path / "new").glob("*.c"), "-o", tmp_path / "track", "-lm")
    x = np.load(ROOT / "examples" / "input.npy")
    text = subprocess.check_output(tmp_path / "track", input="\n".join(f"{a} {b}" for a, b in x), text=True)
    want = lstmext.load(ROOT / "examples" / "weights.npz")(x)[0]
    np.testing.assert_allclose(np.loadtxt(text.splitlines()), want, atol=2e-5)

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
from lstmext.backends import cpu
from lstmext.cli.main import main
from lstmext.formats.common.chain import chain_of
from lstmext.ir import stages
from lstmext.ir.spec import Node, Output, Spec
from lstmext.ir.stages import FINAL, FUNCTIONS, LAST, Activation, Dense, Embedding, Input, Recurrent, Window

import reference
from builders import (
    TOLERANCE,
    assert_close,
    assert_same_bits,
    each,
    model_of,
    normal,
    on_posix,
    program_of,
    random_call,
    rows_of,
    spec_of,
    torch_model,
    torch_weights,
)
from generated import SANITIZE, Generated, build
from strategies import SLACK, chains, networks

ROOT = Path(__file__).parents[2]
TOO_MANY_STEPS, BAD_TOKEN, TOO_FEW_STEPS, MISMATCHED_STEPS = 1, 2, 4, 5
FAST_MATH = [pytest.param(f"{cc} -O3 -ffast-math -march=native", marks=pytest.mark.builds) for cc in ("gcc", "clang")]
PLAIN_C, NEON = "cc -std=c99 -O1 -DLSTMEXT_PLAIN_C", "aarch64-linux-gnu-gcc -std=c99 -O2 -static"
SANITIZED = f"gcc -std=c99 -O0 -march=native -Dalways_inline=unused {SANITIZE}"  # inlined, it takes long to compile
NEEDS_AVX2 = pytest.mark.skipif("avx2" not in cpu.families(), reason="needs AVX2")
some = settings(max_examples=max(1, settings().max_examples // 5))  # each example is compiled


def layer(**sizes):
    return spec_of(torch_model(**sizes)).layers[0]


PLAIN, BOTH_WAYS = layer(), layer(bidirectional=True)


def chain(*parts, **changes):
    return model_of(replace(chain_of(parts), **changes), "simd")


def network(*nodes, outputs=(-1,)):
    """Each node is a stage and the places that it reads."""
    made = tuple(Node(stage, tuple(reads)) for stage, *reads in nodes)
    return model_of(Spec(made, tuple(Output(f"out{at}", at % len(made)) for at in outputs)), "simd")


def sequence(width, name="x"):
    return (Input(name, "sequence", width),)


def masked(recurrent, value, output, *head):
    nodes = [sequence(5), (stages.Mask(value), 0), (replace(recurrent, masked=output), 0, 1)]
    return network(*nodes, *((stage, place) for place, stage in enumerate(head, 2)))


def call_for(model, steps):
    """Rows of every step, of none and of some. A call of no steps leaves even the state's padding as it is."""
    x, state, _ = random_call(model, steps, 3)
    return x, model.final_state(x[:0], state), [steps, 0, steps // 2]


def assert_matches_on_a_random_call(model, folder, compiler, steps, seed, weights_file=False):
    """With random lengths, in chunks if the model never looks ahead, and in place if that is allowed."""
    program, (x, state, lengths) = program_of(model), random_call(model, steps, 4, seed % 4 > 0, seed)
    for cell, h, c in zip(spec_of(model).cells, *state, strict=True):
        h[:, cell.output_size :] = c[:, cell.hidden_size :] = 0
    max_steps = max(max(len(part), one.fewest_steps) for part, one in zip(each(x), program.inputs, strict=True))
    generated = Generated(model, folder, compiler, max_steps=max_steps, weights_file=weights_file)
    y, (h, c) = got = generated(x, state, lengths)
    want_y, (want_h, want_c) = reference.run(spec_of(model), x, state, lengths)

    short, by_input = np.zeros(4, bool), lengths if isinstance(lengths, tuple) else [lengths] * len(program.inputs)
    for one, ends in zip(program.inputs, by_input, strict=True):
        if ends is not None and not program.takes_lengths:
            short |= (ends > 0) & (ends < one.fewest_steps)
    assert generated.statuses == list(TOO_FEW_STEPS * short)
    assert_close(
        (rows_of(y, model.outputs, ~short), (h[:, ~short], c[:, ~short])),
        (rows_of(want_y, model.outputs, ~short), (want_h[:, ~short], want_c[:, ~short])),
        SLACK * TOLERANCE["float32"],
    )
    for chunk in () if program.looks_ahead else (1, 7):
        assert_same_bits(generated(x, state, lengths, chunk), got)
    if len(model.inputs + model.outputs) == 2 and model.output_size <= model.inputs[0].width and not short.any():
        assert_same_bits(generated(x, state, lengths, in_place=True), got)


@pytest.mark.parametrize(
    "compiler",
    [
        "cc -std=c99 -O1",
        pytest.param(PLAIN_C, marks=pytest.mark.builds),
        pytest.param(NEON, marks=pytest.mark.builds),
        pytest.param(SANITIZED, marks=pytest.mark.builds),
        pytest.param("gcc -std=c99 -Os -march=native", marks=pytest.mark.builds),
        pytest.param("gcc -std=c99 -O3 -march=native", marks=pytest.mark.builds),
        pytest.param("clang -std=c99 -O3 -march=native", marks=pytest.mark.builds),
        pytest.param("g++ -x c++ -std=c++20 -O2", marks=pytest.mark.builds),
        pytest.param("clang++ -x c++ -std=c++11 -O0", marks=pytest.mark.builds),
    ],
)
@pytest.mark.parametrize("specs", [chains, networks])
@some
@given(steps=st.sampled_from([9, 0, 1, 4, 13, 47]), seed=st.integers(0, 999), data=st.data())
def test_any_model_matches_the_reference(tmp_path, compiler, specs, steps, seed, data):
    model = model_of(data.draw(specs() | specs(forward=True)), dtype="float32")
    assert_matches_on_a_random_call(model, tmp_path, compiler, steps, seed, data.draw(st.booleans()))


def seams():
    """Cells of each kind that end within a vector, at its middle and at its end, on both sides of what is small."""
    random = np.random.default_rng(0)

    def cell(kind, inputs, hidden, **more):
        rows = {"lstm": 4, "rnn": 1}.get(kind, 3) * hidden
        arrays = (np.float32(random.uniform(-0.3, 0.3, shape)) for shape in ((rows, inputs), (rows, hidden), rows))
        named = dict(zip(("input_weights", "recurrent_weights", "bias"), arrays, strict=True))
        return Recurrent((stages.Cell(kind=kind, **named, **more),))

    peepholes = normal(3 * 20) / 4
    cells = [cell("lstm", 1, 8), cell("lstm", 8, 20, peepholes=peepholes), cell("gru", 20, 23), cell("lstm", 23, 32)]
    cells += [cell("gru_reset_before", 32, 37), cell("rnn", 37, 3), cell("lstm", 3, 53)]
    return chain(*cells, Dense(normal(2, 53) / 4, normal(2)))


@pytest.mark.parametrize(
    "compiler",
    [
        PLAIN_C,
        "cc -std=c99 -Os -march=native",
        pytest.param("gcc -std=c99 -O2 -march=haswell", marks=[pytest.mark.builds, NEEDS_AVX2]),
        *(
            pytest.param(compiler, marks=pytest.mark.builds)
            for compiler in (
                NEON,
                "clang -std=c99 -O2 -DLSTMEXT_PLAIN_C",
                "clang -std=c99 -Os -march=native",
                "g++ -x c++ -O3 -march=native",
                SANITIZED,
            )
        ),
    ],
)
def test_sizes_around_each_vector(tmp_path, compiler):
    assert_matches_on_a_random_call(seams(), tmp_path, compiler, 13, 1)


def test_the_plain_path_has_no_extension(tmp_path):
    _, source = lstmext.generate_c(seams(), tmp_path, name="model")
    vectors, plain = (build(cc, "-E", source) for cc in ("cc", PLAIN_C))
    assert "loose_vec" in vectors and "loose_vec" not in plain and "typedef float vec;" in plain


def test_a_cell_may_use_a_function_from_libm(tmp_path):
    cell = replace(PLAIN.cells[0], candidate_activation=Activation("sigmoid"), output_activation=Activation("sqrt"))
    model, x = chain(Recurrent((cell,))), normal(6, 2, 5)
    assert_close(Generated(model, tmp_path)(x), reference.run(spec_of(model), x), 3e-6)


@pytest.mark.parametrize(
    "model",
    [
        torch_model(inputs=128, hidden=128),
        torch_model(inputs=9, hidden=52, layers=2, bidirectional=True, projection=21),
        chain(layer(hidden=70), LAST, Dense(normal(3, 70) / 8)),
    ],
)
def test_a_long_sequence_is_within_one_millionth(tmp_path, model):
    call = call_for(model, 1000)
    assert_close(Generated(model, tmp_path, "cc -O3")(*call), reference.run(spec_of(model), *call), 1e-6)


@pytest.mark.builds
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("squashing", ["tanh", "sigmoid"])
def test_saturated_gates_survive_fast_math(tmp_path, compiler, squashing):
    cell = layer(inputs=1, hidden=19).cells[0]
    model = chain(Recurrent((replace(cell, candidate_activation=Activation(squashing)),)))
    x = np.sign(normal(40, 3, 1)) * np.float32(1e4)
    got = Generated(model, tmp_path, f"{compiler} -O3 -ffast-math -march=native")(x)
    assert_close(got, reference.run(spec_of(model), x), 4 * TOLERANCE["float32"])


@pytest.mark.parametrize("compiler", ["cc -O2", *FAST_MATH])
def test_a_long_mean_does_not_drift_and_a_maximum_starts_below_everything(tmp_path, compiler):
    pool = stages.Pool("max", Window(3, before=2))
    nodes = [sequence(1), (stages.Total("mean"), 0), (pool, 0), (stages.Total("max"), 2), (layer(inputs=1), 0)]
    model, x = network(*nodes, (FINAL, 4), outputs=(1, 3, 5)), normal(300_000, 1, 1) / 100 - np.float32(7.1)
    (mean, largest, _), _ = Generated(model, tmp_path, compiler)(x, chunk=1000)
    np.testing.assert_allclose(mean, x.mean(axis=0, dtype=np.float64), rtol=2e-7)
    assert largest == x.max()


@pytest.mark.parametrize(
    "compiler", ["cc -std=c99 -O1", PLAIN_C, pytest.param(NEON, marks=pytest.mark.builds), *FAST_MATH]
)
def test_each_function_over_the_whole_range(tmp_path, compiler):
    """The bound is a few roundings of the result, and a few of x, by which a steep function magnifies any."""
    functions = [Activation(name, 0.5, 0.75) for name in FUNCTIONS]
    nodes = [sequence(1), *((one, 0) for one in functions), (layer(inputs=1), 0)]
    model = network(*nodes, outputs=range(1, len(nodes)))
    sizes = np.concatenate([[0, 0.5], np.geomspace(1e-30, 1e38, 700), np.linspace(0, 110, 2201)])
    x = np.float32([*sizes, *-sizes, np.nan])
    results = Generated(model, tmp_path, compiler)(x[:, None, None])[0]
    for function, y in zip(functions, results, strict=False):
        with np.errstate(all="ignore"):
            want, nearby = (reference.activate(function, np.float64(x) * factor) for factor in (1, 1 - 1e-9))
            steepness = np.minimum(np.abs(nearby - want) * 1e9, 200 * np.abs(want) + 1)
            close = np.abs(y.ravel() - want) <= 5e-7 * np.abs(want) + 2e-7 * steepness + 1e-35
            same = (y.ravel() == np.float32(want)) | (np.isnan(y.ravel()) & np.isnan(want))
            excused = ~(np.maximum(np.abs(x), np.abs(want)) < 1e37) & ("fast-math" in compiler)
        assert not x[~(close | same | excused)].size, function


MASKED = {
    "repeat": masked(PLAIN, 0.1, "repeat", Dense(normal(2, 7), normal(2))),
    "zero": masked(BOTH_WAYS, 0.1, "zero", Dense(normal(2, 14), normal(2))),
    "reversed": masked(replace(PLAIN, reverse_output=True), 0.1, "repeat"),
}


@pytest.mark.parametrize("name", MASKED)
def test_masks(tmp_path, name):
    model = MASKED[name]
    x, state, lengths = call_for(model, 19)
    x[:7, 0] = x[10:17, 0] = 0.1
    got = Generated(model, tmp_path, f"cc -std=c99 {SANITIZE}")(x, state, lengths, 6 if name == "repeat" else 19)
    assert_close(got, reference.run(spec_of(model), x, state, lengths), 3e-6)


IN_PLACE = {
    "forward": chain(layer(inputs=14)),
    "both ways": chain(layer(inputs=14, bidirectional=True)),
    "two layers": torch_model(inputs=14, layers=2, bidirectional=True),
    "backward": chain(Recurrent(layer(inputs=14, bidirectional=True).cells[1:])),
    "padded": chain(stages.Pad(7, 0), layer(inputs=14, hidden=14)),
    "tokens": chain(Embedding(normal(11, 5)), PLAIN, Dense(normal(1, 7))),
    "x after y": network(
        sequence(14), (layer(inputs=14), 0), (stages.Select(np.arange(7)), 0), (stages.Concatenate(), 1, 2)
    ),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_y_may_be_x(tmp_path, name):
    model = IN_PLACE[name]
    x = random_call(model, 23, 2)[0]
    assert_close(Generated(model, tmp_path, "cc -O3")(x, in_place=True), reference.run(spec_of(model), x), 3e-6)


def test_a_model_that_looks_ahead_carries_only_h_and_c(tmp_path):
    model, x = chain(BOTH_WAYS, stages.Total("mean")), normal(6, 5)
    ((_, (_, (y,))),), _ = Generated(model, tmp_path).run([[[(x, 6)], [(x, 6)]]])
    np.testing.assert_allclose(y, model(x, tuple(model.final_state(x)))[0], atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*for each of 3 rows")
@pytest.mark.parametrize("rows", [1, 3])
def test_reset_takes_the_stored_state(tmp_path, rows):
    model, x = chain(BOTH_WAYS, initial_h=normal(2, rows, 7), initial_c=normal(2, rows, 7, seed=2)), normal(4, 3, 5)
    assert_close(Generated(model, tmp_path)(x), model(x), 3e-6)


def test_a_call_that_fails_changes_nothing(tmp_path):
    model = chain(Embedding(normal(11, 5)), BOTH_WAYS)
    program, (x, state, _) = Generated(model, tmp_path, max_steps=5), random_call(model, 6, 4)
    x[4, 1], x[4, 2] = 11, -1
    y, (h, c) = program(x, state, [6, 5, 5, 5])
    assert program.statuses == [TOO_MANY_STEPS, BAD_TOKEN, BAD_TOKEN, 0]
    assert np.isnan(y[:5, :3]).all() and np.isfinite(y[:, 3]).all()
    np.testing.assert_array_equal([h[:, :3], c[:, :3]], [part[:, :3] for part in state])


def test_lengths_that_do_not_fit_change_nothing(tmp_path):
    convolution = stages.Convolution(normal(5, 3, 5), None, Window(3))
    model = network(sequence(5, "a"), sequence(5, "b"), (convolution, 0), (stages.Join("add"), 2, 1), (PLAIN, 3))
    state, lengths = (normal(1, 4, 7), normal(1, 4, 7, seed=2)), [(2, 0), (6, 6), (6, 9), (6, 4)]
    rows = [[[(normal(steps, 5), steps) for steps in pair]] for pair in lengths]
    results, (h, c) = Generated(model, tmp_path, max_steps=8).run(rows, state)
    statuses, outputs = zip(*(calls[0] for calls in results), strict=True)
    assert statuses == (TOO_FEW_STEPS, MISMATCHED_STEPS, TOO_MANY_STEPS, 0)
    assert all(np.isnan(y).all() for (y,) in outputs[:3]) and np.isfinite(outputs[3][0].reshape(4, 7)).all()
    np.testing.assert_array_equal([h[:, :3], c[:, :3]], [part[:, :3] for part in state])


@pytest.mark.parametrize(
    ("sizes", "floats"),
    [({}, 0), ({"layers": 2}, 5 * 7), ({"bidirectional": True}, 0), ({"bidirectional": True, "layers": 3}, 100 * 28)],
)
def test_a_plain_lstm_stores_only_what_lies_between_its_layers(tmp_path, sizes, floats):
    header, source = lstmext.generate_c(torch_model(**sizes), tmp_path, name="model", max_steps=100)
    members = dict(re.findall(r"float (\w+)\[(?:.* : )?(\d+)\];", header.read_text()))
    assert sum(int(size) for name, size in members.items() if name not in ("sums", "h", "c")) == floats
    assert "copy_rows" not in source.read_text()


def test_a_shared_layer_is_written_once(tmp_path):
    square = layer(inputs=7)
    _, source = lstmext.generate_c(chain(square, square), tmp_path, name="model")
    assert len(re.findall(r"const float weights_\w+_(input|recurrent)\[", source.read_text())) == 2


def test_weights_are_embedded_bit_for_bit(tmp_path):
    bits = np.random.default_rng(0).integers(0x7F800000, size=5000, dtype=np.uint32)
    bits[:6] = 0, 1, 0x007FFFFF, 0x00800000, 0x7F7FFFFF, 0x15AE43FD  # the last is misread by way of a double
    table = np.concatenate([bits, bits | 0x80000000]).view(np.float32).reshape(-1, 5)
    lstmext.generate_c(chain(Embedding(table), PLAIN), tmp_path, name="model")
    build("cc -c", tmp_path / "model.c", "-o", tmp_path / "model.o")
    assert table.tobytes() in (tmp_path / "model.o").read_bytes()


def test_two_models_link_into_one_cxx_program_and_have_no_mutable_data(tmp_path):
    objects = [tmp_path / "lstm1.o", tmp_path / "Second.o"]
    for model, path in zip((MASKED["repeat"], chain(Embedding(normal(11, 5)), PLAIN, FINAL)), objects, strict=True):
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


RELEASED_PROGRAM = """
#include "m.h"
static m_session session;
static float y[M_MAX_STEPS][M_OUTPUTS];
int main(void) {
    void (*reset)(m_session *) = m_reset;
    int (*reset_to_row)(m_session *, size_t) = m_reset_to_row;
    int (*run)(m_session *, const int32_t *, size_t, float *) = m_run;
    float(*h)[M_CELLS][M_H_WIDTH] = &session.h, (*c)[M_CELLS][M_C_WIDTH] = &session.c;
    const int32_t x[3 * M_INPUTS] = {0, M_TOKENS - 1, M_TOKENS};
    reset(&session);
    return !(reset_to_row(&session, M_STORED_ROWS) == 3 && M_BAD_ROW == 3 && reset_to_row(&session, 1) == 0 &&
             run(&session, x, M_MAX_STEPS + 1, y[0]) == 1 && M_TOO_MANY_STEPS == 1 &&
             run(&session, x, 3, y[0]) == 2 && M_BAD_TOKEN == 2 &&
             run(&session, x, 2, y[0]) == 0 && y[1][0] == (*h)[0][0] && (*c)[1][6] != 0);
}
"""


@pytest.mark.filterwarnings("ignore:.*for each of 2 rows")
def test_a_program_for_the_first_release_still_runs(tmp_path):
    model = chain(Embedding(normal(11, 5)), BOTH_WAYS, initial_h=normal(2, 2, 7), initial_c=normal(2, 2, 7))
    _, source = lstmext.generate_c(model, tmp_path, name="m")
    (tmp_path / "main.c").write_text(RELEASED_PROGRAM)
    build("cc -std=c99", tmp_path / "main.c", source, "-o", tmp_path / "main", "-lm")
    subprocess.run(tmp_path / "main", check=True)


def test_files_that_disagree_on_a_session_do_not_build(tmp_path, capfd):
    _, source = lstmext.generate_c(torch_model(), tmp_path, name="model")
    (main := tmp_path / "main.c").write_text(
        '#include "model.h"\nmodel_session s;\nint main(void) { model_reset(&s); }'
    )
    build("cc -DLSTMEXT_SMALL -c", source, "-o", tmp_path / "small.o")
    build("cc -DLSTMEXT_SMALL", main, tmp_path / "small.o", "-o", tmp_path / "main", "-lm")
    with pytest.raises(subprocess.CalledProcessError):
        build("cc -DLSTMEXT_SMALL=0", main, tmp_path / "small.o", "-o", tmp_path / "main", "-lm")
    older = source.read_bytes()
    lstmext.generate_c(torch_model(hidden=9), tmp_path, name="model")
    source.write_bytes(older)
    with pytest.raises(subprocess.CalledProcessError):
        build("cc -fsyntax-only", source)
    assert "generate both again" in capfd.readouterr().err


def test_a_devices_name_is_refused(tmp_path):
    with pytest.raises(InputError, match="Windows keeps the name Aux"):
        lstmext.generate_c(torch_model(), tmp_path, name="Aux")


@on_posix
def test_a_files_name_stays_in_its_comment(tmp_path):
    path = tmp_path / 'é*??\\\n#error "$name".npz'
    np.savez(path, **torch_weights())
    header, source = lstmext.generate_c(lstmext.load(path), tmp_path, name="model")
    assert '"%C3%A9%2A%3F%3F%5C%0A%23error %22%24name%22.npz"' in header.read_text().splitlines()[0]
    build("cc -std=c99 -fsyntax-only", source)


def test_a_ports_name_stays_in_its_comment(tmp_path):
    model = network(sequence(5, "*/ é\n#error \ud800"), sequence(5, "unused"), (PLAIN, 0))
    build("cc -std=c99 -fsyntax-only", lstmext.generate_c(model, tmp_path, name="model")[1])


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
        _, source = lstmext.generate_c(masked(PLAIN, -9999.123, "zero"), tmp_path, name="model")
    assert ", -9999.123f)" in source.read_text()


def test_other_refusals_and_warnings(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="max_steps must be a whole number"):
        lstmext.generate_c(torch_model(), tmp_path, name="a", max_steps=0)
    with pytest.raises(InputError, match=r"max_steps=1000000000, a session's size .* past the limit"):
        lstmext.generate_c(IN_PLACE["two layers"], tmp_path, name="a", max_steps=10**9)
    with pytest.raises(InputError, match="needs more steps than max_steps=8"):
        lstmext.generate_c(chain(PLAIN, stages.Flatten(9)), tmp_path, name="a", max_steps=8)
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
    page = (ROOT / "docs" / "codegen.md").read_text("utf-8")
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


SMALL = "cc -std=c99 -O1 -DLSTMEXT_SMALL"


@some
@given(spec=networks(), steps=st.integers(1, 12), seed=st.integers(0, 999))
def test_a_small_target_runs_any_network(spec, steps, seed, tmp_path):
    assert_matches_on_a_random_call(model_of(spec, "simd"), tmp_path, SMALL, steps, seed)


@pytest.mark.parametrize("compiler", [SMALL, PLAIN_C, "cc -std=c99 -O1"])
@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_a_narrow_bundle_gives_what_its_dequantised_weights_do(compiler, precision, tmp_path):
    parts = Embedding(normal(9, 70)), layer(inputs=70, hidden=50), Dense(normal(67, 50) / 7, normal(67))
    model_of(chain_of([*parts, layer(inputs=67, hidden=64)], False), "simd", precision=precision).save(
        tmp_path / "m.npz"
    )
    x, wide = np.arange(12).reshape(6, 2) % 9, lstmext.load(tmp_path / "m.npz", precision="full")
    assert_close(Generated(lstmext.load(tmp_path / "m.npz"), tmp_path, compiler)(x), wide(x), TOLERANCE["float32"])


def sizes_in_c(model, folder, *flags, **options):
    """Returns the bytes of a session, and of all the constants."""
    _, source = lstmext.generate_c(model, folder, name="m", **options)
    (folder / "size.c").write_text('#include "m.c"\nm_session session;\n')
    build("cc -std=c99 -Os -fno-common -c", *flags, folder / "size.c", "-o", folder / "size.o")
    sizes = dict(
        line.split()[:2]
        for line in subprocess.check_output(["size", "-A", folder / "size.o"], text=True).splitlines()
        if line[:1] == "."
    )
    return int(sizes[".bss"]), int(sizes[".rodata"]), source.with_suffix(".h").read_text()


def test_a_small_target_pads_no_matrix_and_the_header_tells_the_truth(tmp_path):
    model = chain(layer(inputs=40, hidden=50), stages.Flatten(30), Dense(normal(3, 1500)), sample_rate=16000.0)
    session, constants, header = sizes_in_c(model, tmp_path, "-DLSTMEXT_SMALL")
    told = [1000 * float(size) for size in re.findall(r"([\d.]+) KB", header)]
    np.testing.assert_allclose([constants, session], told[:2], atol=200)
    np.testing.assert_allclose(sizes_in_c(model, tmp_path)[1::-1], told[2:], atol=500)
    assert constants < 4 * spec_of(model).parameter_count + 400
    assert "#define M_MAX_STEPS 30\n" in header and "#define M_SAMPLE_RATE 16000 " in header


def test_few_steps_make_a_streams_session_smaller_and_it_still_takes_any_number(tmp_path):
    model, x = torch_model(hidden=100), normal(50, 1, 5)
    assert 10 * sizes_in_c(model, tmp_path, max_steps=1)[0] < sizes_in_c(model, tmp_path)[0]
    assert_close(Generated(model, tmp_path, max_steps=1)(x), model(x), TOLERANCE["float32"])

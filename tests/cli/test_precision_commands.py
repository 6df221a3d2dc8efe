"""`--precision`, and `lstmext compare`."""

import re

import numpy as np
import pytest

import lstmext
from lstmext.ir import stages
from lstmext.ir.building import Builder
from lstmext.ir.spec import Output
from lstmext.runtime.comparing import compare, errors_of
from lstmext.runtime.model import core_of

from builders import lstmext_command as command
from builders import model_of, named, normal, random_call, torch_layer, torch_model, torch_weights
from networks import random_network

SIZES = {"inputs": 2, "hidden": 128}
X = normal(6, 3, 2)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("w.npz", batch_first=False, **torch_weights(**SIZES))
    np.save("x.npy", X)


def table(result):
    return [re.split(r" {2,}", line) for line in result.stdout.splitlines()[1:]]


def test_convert_says_when_nothing_goes_narrow():
    np.savez("small.npz", **torch_weights())
    assert "still float32" in command("convert small.npz n.npz --precision int8").stderr
    assert "still float32" not in command("convert w.npz n.npz --precision int8").stderr


def test_compare_remarks_on_a_large_error():
    weights, x = torch_weights(inputs=32, hidden=64), normal(20, 32)
    weights["weight_ih_l0"][::2, 0] = 0
    np.savez("w.npz", **weights)
    for size, remarks in ((1, 0), (100_000, 1)):
        np.save("x.npy", x * np.r_[size, np.ones(31)])
        assert command("compare w.npz x.npy --seconds 0.01").stderr.count("int8's RMS error is") == remarks


def test_run_convert_and_bench():
    command("convert w.npz n.npz --precision int8")
    command("convert n.npz wide.npz --precision full")
    assert [lstmext.load(name).precision for name in ("n.npz", "wide.npz")] == ["int8", None]
    wanted = torch_model(precision="int8", **SIZES)(X)[0]
    for model in ("w.npz --precision int8", "n.npz"):
        command(f"run {model} x.npy -o y.npy")
        command(f"run {model} x.npy -o out/")
        assert np.load("y.npy").tobytes() == np.load("out/x.npy").tobytes() == wanted.tobytes()
        for line in (f"run {model} x.npy", f"bench {model} --steps 2 --seconds 0"):
            assert "on simd in float32, with int8 products" in command(line).stdout
    assert "has no int8 kernels" in command("run w.npz x.npy --precision int8 --backend blas", 1).stderr


def test_inspect_shows_what_each_stage_uses():
    text = command("inspect w.npz --precision int16").stdout
    assert "weights int16\n" in text and "67,072 parameters  float32 (input), int16 (recurrent)\n" in text
    assert "int16" not in command("inspect w.npz").stdout
    torch_model(precision="int8").save("small.npz")
    assert re.search(r"int8, but no matrix.*parameters  float32\n", command("inspect small.npz").stdout, re.S)


@pytest.mark.parametrize("batch_first", [False, True])
def test_compare_gives_the_errors_of_the_real_steps(batch_first):
    lengths = np.array([6, 0, 2])
    np.save("lengths.npy", lengths)
    np.save("x.npy", X.swapaxes(0, 1) if batch_first else X)
    layout = "--batch-first" if batch_first else "--time-major"
    result = command(f"compare w.npz x.npy --lengths lengths.npy {layout} --threads 1 --seconds 0")
    real = np.arange(6)[:, None] < lengths
    ys = {one: torch_model(precision=one, **SIZES)(X, lengths=lengths)[0][real] for one in ("full", "int16", "int8")}
    rows = table(result)
    assert [row[0] for row in rows] == list(ys) and rows[0][2] == "1.00" and not result.stderr
    for name, _, _, size, _, _, largest, rms, differs in rows:
        errors, itemsize = ys[name] - ys["full"], 4 if name == "full" else np.dtype(name).itemsize
        assert int(size.replace(",", "")) == 512 * (128 * itemsize + 3 * 4) + (name != "full") * 4 * (512 + 128)
        assert float(largest) == pytest.approx(np.abs(errors).max(), rel=0.01)
        assert float(rms) == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.01)
        assert float(differs[:-1]) == pytest.approx(100 * np.mean(ys[name].argmax(1) != ys["full"].argmax(1)), 0.01)


def test_compare_takes_several_inputs_and_outputs():
    builder = Builder()
    inputs = [builder.add(stages.Input(name, "sequence", 1)) for name in "ab"]
    y = builder.add(torch_layer(**SIZES), builder.add(stages.Concatenate(), *inputs))
    score = builder.chain(y, [stages.LAST, stages.Dense(normal(1, 128))])
    model_of(builder.spec(inputs, [Output("y", y), Output("score", score)], False)).save("two.npz")
    np.savez("x.npz", **named("x", (X[..., :1], X[..., 1:])))
    result = command("compare two.npz x.npz --seconds 0")
    assert [(row[-5], row[-1] == "-") for row in table(result)] == [("y0", False), ("y1", True)] * 3
    assert result.stderr == "Note: y1 has one feature, so its arg-max means nothing.\n"


def test_compare_says_what_a_reader_must_know():
    torch_model(inputs=2).save("small.npz")
    torch_model(precision="int8", **SIZES).save("narrow.npz")
    torch_model(dtype="float64", **SIZES).save("double.npz")
    np.save("nan.npy", np.where(np.arange(3)[:, None] == 1, np.nan, X))
    np.save("empty.npy", X[:0])
    assert "no stage is quantised in int16 or int8" in command("compare small.npz x.npy --seconds 0").stderr
    assert "weights are int8 already" in command("compare narrow.npz x.npy --seconds 0").stderr
    assert "full precision is float64" in command("compare double.npz x.npy --seconds 0").stderr
    result = command("compare w.npz nan.npy --seconds 0")
    assert "768 values of y are NaN or infinite at full" in result.stderr and "nan" not in result.stdout
    assert table(command("compare w.npz empty.npy --seconds 0"))[2][-4:] == ["-"] * 4


def test_errors_count_what_is_not_finite_apart():
    wanted = np.float32([[1, 2], [np.nan, 0], [3, -np.inf], [4, 0], [0, 1]])
    got = np.float32([[1, 0], [np.nan, 0], [3, -np.inf], [np.nan, 0], [0, 1]])
    assert errors_of(got, wanted) == pytest.approx((2, (4 / 7) ** 0.5, 2 / 4, (31 / 8) ** 0.5, 2, 1))


@pytest.mark.parametrize("seed", range(12))
def test_any_network_can_be_compared(seed):
    model = model_of(random_network(seed))
    x, state, lengths = random_call(model, 9, 3, ragged=True)
    full, int16, _ = compare(core_of(model), x, state, lengths=lengths, seconds=0)
    assert len(full.errors) == len(model.outputs) and not any(one.largest or one.left_out for one in full.errors)
    assert all((one.rms or 0) <= 0.01 * (one.size or 0) for one in int16.errors)

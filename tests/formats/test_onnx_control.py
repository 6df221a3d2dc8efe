"""Loop, Scan and If, written by hand and checked against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx_graphs import LSTM, X, graph, load, oracle

import lstmext
from lstmext import InputError, ModelError
from lstmext.cli.main import main

from builders import normal

WEIGHTS = {"U": normal(4, 16, seed=5) / 2, "V": normal(4, 16, seed=6) / 2, "unit": np.array(1), "nought": np.array(0)}
WEIGHTS |= {"start": normal(1, 4, seed=7).repeat(3, 0), "zeros": np.zeros((3, 4), np.float32), "on": np.array(True)}
WEIGHTS |= {"five": np.array(5), "three": np.array(3), "four": np.array(4), "half": np.float32(0.5)}
WEIGHTS |= {"shuffled": np.array([0, 1, 3, 2, 4]), "large": np.float32(50)}
CELL = """a = MatMul(xt, U) r = MatMul(h, V) z = Add(a, r) zi, zf, zg, zo = Split<axis=1>(z)
    i = Sigmoid(zi) f = Sigmoid(zf) g = Tanh(zg) o = Sigmoid(zo)
    kept = Mul(f, c) added = Mul(i, g) c2 = Add(kept, added) top = Tanh(c2) h2 = Mul(o, top)"""
CARRY = "hn = Identity(h2) cn = Identity(c2) out = MatMul(h2, M)"
MASKED = "m = Gather(mask, k) hn = Where(m, h2, h) cn = Where(m, c2, c)"
FLAGS = "peak = ReduceMax<axes=[2]>(x) mask = Greater(peak, half)"


def loop(
    read="xt = Gather(x, k)",
    carry=CARRY,
    before="",
    count="five",
    start="start",
    after="y = Identity(all)",
    more="more = Identity(go)",
    x="float[5,3,4] x",
):
    ports = (
        "(int64 k, bool go, float[3,4] h, float[3,4] c) => (bool more, float[3,4] hn, float[3,4] cn, float[3,4] out)"
    )
    body = f"step {ports} {{ {more} {read} {CELL} {carry} }}"
    text = f"{before} last, cell, all = Loop<body = {body}>({count}, on, {start}, {start}) {after}"
    return graph(text, x, **WEIGHTS)


def assert_runs_as_onnx_runtime(tmp_path, model, feeds=None, **options):
    loaded = load(tmp_path, model, **options)
    np.testing.assert_allclose(loaded(X)[0], oracle(model, **feeds or {}), atol=2e-6, strict=True)
    return loaded


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"after": "y = Mul(last, cell)"},
        {"read": "back = Sub(four, k) xt = Gather(x, back)"},
        {"before": "begin = ReduceMean<axes=[0], keepdims=0>(x)", "start": "begin"},
        {"before": FLAGS, "carry": f"{MASKED} out = Where(m, h2, zeros)"},
        {"before": FLAGS, "carry": f"{MASKED} out = Identity(hn)", "start": "zeros"},
        {
            "before": FLAGS,
            "carry": "m = Gather(mask, k) hn = Where(m, h, h2) cn = Where(m, c, c2) out = Where(m, zeros, h2)",
        },
    ],
)
def test_a_loop(tmp_path, options):
    assert_runs_as_onnx_runtime(tmp_path, loop(**options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": "four"}, "another step than the loop has come to"),
        ({"read": "at = Min(k, three) xt = Gather(x, at)"}, "singles out some of the steps"),
        ({"read": "at = Gather(shuffled, k) xt = Gather(x, at)"}, "singles out some of the steps"),
        ({"read": "at = Mod(k, five) xt = Gather(x, at)"}, "singles out some of the steps"),
        ({"more": "hit = Equal(k, unit) more = Not(hit)"}, "singles out some of the steps"),
        ({"more": "peak = ReduceMax<keepdims=0>(h) more = Less(peak, half)"}, "stops by the values that it carries"),
        ({"carry": "hn = Identity(h2) cn = Min(c2, large) out = Identity(h2)"}, "not the state of an LSTM"),
        ({"read": "raw = Gather(x, k) odd = Equal(k, nought) xt = Where(odd, zeros, raw)"}, "the number of the step"),
        (
            {"read": "raw = Gather(x, k) both = Mul(x, raw) xt = ReduceMax<axes=[0], keepdims=0>(both)"},
            "whole sequence",
        ),
        ({"carry": "hn = Identity(c2) cn = Identity(h2) out = Identity(h2)"}, "not the state of an LSTM"),
        ({"carry": "hn = Identity(h2) cn = Mul(c2, half) out = Identity(h2)"}, "not the state of an LSTM"),
        ({"carry": "hn = Identity(h2) cn = Identity(c2) out = Identity(c2)"}, "an output of a loop can't be made"),
        ({"carry": "hn = Identity(h2) cn = Identity(c2) out = Add(h, h2)"}, "an output of a loop can't be made"),
        ({"before": FLAGS, "carry": f"{MASKED} out = Identity(h2)"}, "neither zeros nor the output before"),
        ({"before": FLAGS, "carry": f"{MASKED} out = Identity(hn)"}, "neither zeros nor the output before"),
        (
            {"before": FLAGS, "carry": "m = Gather(mask, k) hn = Where(m, h2, h) cn = Identity(c2) out = Identity(hn)"},
            "not the state of an LSTM",
        ),
    ],
)
def test_a_loop_that_only_resembles_a_layer_is_refused(tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        load(tmp_path, loop(**options))


def test_a_loop_that_a_free_length_counts_follows_it(tmp_path):
    before = "sizes = Shape(x) steps = Gather(sizes, nought) context = ReduceMean<axes=[0], keepdims=0>(x)"
    for read in ("xt = Gather(x, k)", "xt = Identity(context)"):
        assert_runs_as_onnx_runtime(tmp_path, loop(read, before=before, count="steps", x="float[T,3,4] x"))
    with pytest.raises(ModelError, match="does not take every step"):
        load(
            tmp_path,
            loop(
                before=before.replace("(x)", "(w)"),
                count="steps",
                x="float[T,3,4] x, float[S,3,4] w",
                after="y = Add(all, context)",
            ),
        )


def test_an_if_on_a_free_size_is_refused(tmp_path):
    branches = "then_branch = a () => (float[] p) { p = Relu(s) }, else_branch = b () => (float[] q) { q = Neg(s) }"
    body = (
        f"{LSTM} sizes = Shape(x) steps = Gather(sizes, nought) long = Greater(steps, three) y = If<{branches}>(long)"
    )
    assert_runs_as_onnx_runtime(tmp_path, graph(body, "float[5,3,4] x", **WEIGHTS))
    with pytest.raises(ModelError, match="a size that the file leaves open"):
        load(tmp_path, graph(body, **WEIGHTS))


@pytest.mark.parametrize(("reading", "writing"), [(0, 0), (1, 1), (1, 0)])
def test_a_scan(tmp_path, reading, writing):
    ports = "(float[3,4] h, float[3,4] c, float[3,4] xt) => (float[3,4] hn, float[3,4] cn, float[3,4] out)"
    settings = f"num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[{reading}]"
    scan = f"Scan<{settings}, scan_output_directions=[{writing}], body = step {ports} {{ {CELL} {CARRY} }}>"
    text = f"swapped = Transpose<perm=[1,0,2]>(x) last, cell, y = {scan}(start, start, swapped)"
    assert_runs_as_onnx_runtime(tmp_path, graph(text, "float[5,3,4] x", **WEIGHTS))


def branching(name="rate"):
    def branch(body):
        return f"branch () => (float[] result) {{ {body} }}"

    inner = f"If<then_branch = {branch('result = Relu(s)')}, else_branch = {branch('result = Sinh(s)')}>(on)"
    first, second = branch(f"{LSTM} result = Tanh(s)"), branch(f"{LSTM} picked = {inner} result = Neg(picked)")
    text = f"fast = Equal({name}, five) y = If<then_branch = {first}, else_branch = {second}>(fast)"
    return graph(text, f"float[T,B,4] x, int64 {name}", **WEIGHTS)


@pytest.mark.parametrize(("name", "recorded"), [("sr", 8), ("sample_rate", 8), ("mode", None)])
def test_a_constant_that_names_a_sample_rate_is_recorded(tmp_path, name, recorded):
    assert load(tmp_path, branching(name), constants={name: 8}).sample_rate == recorded


@pytest.mark.parametrize("rate", [5, 8])
def test_constants_settle_an_if(tmp_path, rate):
    assert_runs_as_onnx_runtime(tmp_path, branching(), {"rate": np.array(rate)}, constants={"rate": rate})


@pytest.mark.parametrize(
    ("constants", "error", "message"),
    [
        (None, ModelError, r"its input 'rate'; give one as in constants=\{'rate': VALUE\} or --set rate=VALUE"),
        ({"sr": 1}, InputError, "'sr' is no scalar input .* its scalar inputs are rate"),
        ({"rate": 2.5}, InputError, "of the type int64, so it can't be 2.5"),
        ({"rate": "5"}, InputError, "must map names of inputs to numbers"),
    ],
)
def test_bad_constants(tmp_path, constants, error, message):
    with pytest.raises(error, match=message):
        load(tmp_path, branching(), constants=constants)


def test_the_commands_set_constants(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(branching(), "m.onnx")
    np.save("x.npy", X)
    lines = ["inspect m.onnx", "convert m.onnx m.npz", "codegen m.onnx -o c --name m", "bench m.onnx --seconds 0"]
    for line in (*lines, "run m.onnx x.npy -o y.npy"):
        assert CliRunner().invoke(main, [*line.split(), "--set", "rate=5"]).exit_code == 0, line
    np.testing.assert_array_equal(np.load("y.npy"), lstmext.load("m.npz")(X)[0])
    for line, message in (("m.onnx --set rate", "a name and a number"), ("m.npz --set rate=5", "only ONNX and TFLite")):
        assert message in CliRunner().invoke(main, ["inspect", *line.split()]).output


def test_nodes_may_come_in_any_order_but_not_in_a_circle(tmp_path):
    assert_runs_as_onnx_runtime(tmp_path, graph(f"y = Tanh(p) p = MatMul(s, M) {LSTM}"))
    with pytest.raises(ModelError, match="depends on its own result"):
        load(tmp_path, graph(f"{LSTM} y = Add(s, p) p = Tanh(y)"))

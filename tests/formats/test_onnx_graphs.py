"""ONNX graphs that no exporter at hand writes."""

import numpy as np
import onnx
import pytest
from onnx_graphs import CONSTANTS, LSTM, X, graph, load, oracle

import lstmext
from lstmext import ModelError

from builders import link, normal


@pytest.mark.parametrize(
    "body",
    [
        f"{LSTM} f = Squeeze(h, zero) y = Gemm<alpha=0.5, beta=2.0>(f, M, b)",
        f"{LSTM} e = Elu<alpha=0.3>(s) k = ThresholdedRelu<alpha=0.1>(e) y = HardSigmoid(k)",
        f"{LSTM} t = Transpose(s) r = Softplus(t) m = Softmax<axis=0>(r) y = Transpose(m)",
        f"{LSTM} unused = Cosh(s) d = Dropout(s) m = Mul(d, b) y = Sub(m, b)",
        f"{LSTM} y = Slice(s, zero, many, zero)",
        f"{LSTM} k = Constant<value_ints=[-2]>() y = Slice(s, k, zero, zero, k)",
        f"{LSTM} m = Mul(s, s) a = Mean(m, s, x) y = Max(a, s, b)",
        f"{LSTM} n = LpNormalization(s) k = ReduceLogSumExp<axes=[0]>(x) y = Sum(n, k)",
        f"{LSTM} m = Transpose<perm=[0,2,1]>(s) p = MatMul(M, m) y = Transpose<perm=[0,2,1]>(p)",
        f"{LSTM} p, q = Split<axis=-1>(s) y = Concat<axis=2>(q, p)",
        f"{LSTM} l = Constant<value_float=0.2>() m = Constant<value_float=-0.1>() y = Clip(s, l, m)",
        "n = Neg(W) full = LSTM<hidden_size=4>(x, n, R) y = Squeeze(full, one)",
        "k = Constant<value_float=0.5>() n = Mul(W, k) full = LSTM<hidden_size=4>(x, n, R) y = Squeeze(full, one)",
    ],
)
def test_matches_onnxruntime(tmp_path, body):
    want = oracle(graph(body))
    np.testing.assert_allclose(load(tmp_path, graph(body))(X)[0], want, atol=2e-6, strict=True)


@pytest.mark.parametrize(
    "unused",
    [
        "Min(none, none)",
        "Greater(none, none)",
        "ReduceSum(none, minus)",
        "Reshape<allowzero=1>(none, nothing)",
        "ReduceMax(empty)",
        "Pow(many, minus)",
        "MatMul(zeros, M)",
    ],
)
def test_an_odd_node_that_no_output_needs_is_passed_over(tmp_path, unused):
    operands = "none = Slice(s, zero, zero, minus) sizes = Shape(s) zeros = ConstantOfShape(sizes)"
    body = f"{LSTM} {operands} unused = {unused} y = Identity(s)"
    model = graph(body, empty=np.zeros(0, np.float32), nothing=np.array([0, 2]))
    np.testing.assert_allclose(load(tmp_path, model)(X)[0], oracle(graph(f"{LSTM} y = Identity(s)")), atol=2e-6)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "settings"),
    [
        ("GRU", 3, ""),
        ("GRU", 3, ", linear_before_reset=1"),
        ("GRU", 3, ", linear_before_reset=1, clip=0.4"),
        ("RNN", 1, ""),
    ],
)
def test_other_cells(tmp_path, op, gates, settings, direction):
    count, lengths = 1 + (direction == "bidirectional"), np.array([2, 5, 1], np.int32)
    weights = {"W": normal(count, 4 * gates, 4), "R": normal(count, 4 * gates, 4, seed=1) / 2}
    body = f'f, h = {op}<hidden_size=4, direction="{direction}"{settings}>(x, W, R, B, n, h0)'
    inputs = f"float[T,B,4] x, int32[B] n, float[{count},B,4] h0"
    model = graph(
        f"{body} t = Transpose<perm=[0,2,1,3]>(f) y = Reshape(t, k)",
        inputs,
        B=normal(count, 8 * gates),
        k=[0, 0, -1],
        **weights,
    )
    h0 = normal(count, 3, 4, seed=5)
    y, (_, c) = load(tmp_path, model)(X, (h0, h0), lengths=lengths)
    np.testing.assert_allclose(y, oracle(model, n=lengths, h0=h0), atol=3e-6, strict=True)
    assert not c.any()


@pytest.mark.parametrize("op", ["Conv", "MaxPool", "AveragePool"])
def test_random_windows(tmp_path, op):
    rng = np.random.default_rng(0)
    for _ in range(25):
        size, stride, before, after = rng.integers(3, 5), *rng.integers(1, 3, 2), rng.integers(0, 3)
        given = f"pads=[{before},{after}], dilations=[{1 if op == 'AveragePool' else rng.integers(1, 3)}]"
        settings = rng.choice([given, given, 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', 'auto_pad="VALID"'])
        settings += f", ceil_mode={rng.integers(2)}" * (op != "Conv" and settings == given)
        settings += f", count_include_pad={rng.integers(2)}" * (op == "AveragePool")
        window = f"w = {op}<kernel_shape=[{size}], strides=[{stride}], {settings}>(t{', K, b' * (op == 'Conv')})"
        body = f"{LSTM} t = Transpose<perm=[1,2,0]>(s) {window} y = Transpose<perm=[2,0,1]>(w)"
        model, x = graph(body, opset=19, K=normal(4, 4, size)), normal(rng.integers(8, 12), 3, 4)
        np.testing.assert_allclose(load(tmp_path, model)(x)[0], oracle(model, x=x), atol=3e-6, strict=True)


def with_outputs(body, *names, **options):
    model = graph(body, **options)
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return model


def test_every_output_is_returned(tmp_path):
    body = f"{LSTM} v = Gather(s, minus) p = MatMul(v, M) q = Add(p, b) y = Softmax(q)"
    ys, _ = load(tmp_path, with_outputs(body, "s", "y", "h", "q"))(X)
    s, y, q = (oracle(with_outputs(body, name)) for name in "syq")
    for got, wanted in zip(ys, (s, y[0], q[0]), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-6, strict=True)


def test_a_scaling_that_is_merged_into_the_next_is_returned_too(tmp_path):
    body = f"{LSTM} q = Neg(s) y = Add(q, b)"
    for got, name in zip(load(tmp_path, with_outputs(body, "q", "y"))(X)[0], "qy", strict=True):
        np.testing.assert_allclose(got, oracle(with_outputs(body, name)), atol=2e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rest", ["y = Exp(s)", "y = Add(s, x)", "u = Tanh(x) y = Identity(u)", "y = Sum(s, b)"])
def test_any_other_outputs_are_a_tuple_without_the_states(tmp_path, rest):
    (y, s), (h, _) = load(tmp_path, with_outputs(f"{LSTM} {rest}", "y", "h", "s"))(X)
    for got, name in ((y, "y"), (s, "s"), (h, "h")):
        np.testing.assert_allclose(got, oracle(with_outputs(f"{LSTM} {rest}", name)), atol=2e-6, strict=True)


def test_two_operators_that_make_a_bidirectional_layer_have_the_forward_state_first(tmp_path):
    back = 'r, g = LSTM<hidden_size=4, direction="reverse">(x, R, W)'
    body = f"{back} {LSTM} j = Concat<axis=3>(r, full) y = Squeeze(j, one) both = Concat<axis=0>(h, g)"
    y, (h, _) = load(tmp_path, graph(body))(X)
    np.testing.assert_allclose(y, oracle(graph(body)), atol=2e-6, strict=True)
    np.testing.assert_allclose(h, oracle(with_outputs(body, "both")), atol=2e-6, strict=True)


def test_a_file_of_one_step_may_not_look_ahead(tmp_path):
    body = 'f, h = LSTM(x, W, R, "", "", z, z) y = Add(x, h)'
    with pytest.raises(ModelError, match="takes one step at a time"):
        load(tmp_path, graph(body, "float[1,B,4] x, float[1,B,4] z"))


def test_an_input_far_from_zero_is_normalised_exactly(tmp_path):
    model = graph("d = Sub(x, far) n = Div(d, b) full = LSTM<hidden_size=4>(n, W, R) y = Squeeze(full, one)")
    x = X + CONSTANTS["far"]
    want = oracle(model, x=x)
    np.testing.assert_allclose(load(tmp_path, model)(x)[0], want, atol=2e-6)


@pytest.mark.parametrize(
    ("model", "select", "message"),
    [
        (graph(f"{LSTM} y = Transpose<perm=[1,0,2]>(h)"), None, "returns only states"),
        (graph(f"{LSTM} t = Transpose<perm=[0,2,1]>(s) y = Unsqueeze(t, minus)"), None, "is transposed"),
    ],
)
def test_what_differs_from_the_file_is_announced(tmp_path, model, select, message):
    with pytest.warns(UserWarning, match=message):
        load(tmp_path, model, select=select)


def test_select_does_not_move_a_softmax(tmp_path):
    with pytest.raises(ModelError, match="does not hold a step's features"):
        load(tmp_path, graph(f"{LSTM} y = Softmax<axis=0>(s)"), select="full,y")


def test_an_input_without_a_shape(tmp_path):
    body = f"{LSTM} y = Identity(s)"
    np.testing.assert_array_equal(load(tmp_path, graph(body, "float[] x"))(X)[0], load(tmp_path, graph(body))(X)[0])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (graph(f"{LSTM} y = Add(s, rows)"), "not the same for every step and row"),
        (graph("d = Div(x, many) f = Cast<to=1>(d) y = LSTM(f, W, R)", "int64[T,B,4] x"), "rounds or wraps"),
        (graph("d = Sub(x, k) f = Cast<to=1>(d) y = LSTM(f, W, R)", "uint8[T,B,4] x", k=np.uint8(9)), "in uint8"),
        (graph("n = Cast<to=17>(W) f = Cast<to=1>(n) y = LSTM(x, f, R)"), "converts to float8"),
        (graph("full = LSTM(x, W, R) y = Dropout(full)", opset=6), "training mode"),
        (
            graph(
                "r = Cast<to=10>(x) t = Cast<to=7>(r) e = Gather(E, t) y = LSTM(e, W, R)",
                "int64[T,B] x",
                E=normal(3000, 4),
            ),
            "rounds the data to float16",
        ),
        (graph(f"{LSTM} y = Cast<to=6>(s)"), "rounds the data to int32"),
        (graph(f"{LSTM} y = Relu<slope=2.0>(s)"), "Relu.*slope"),
        (graph(f"{LSTM} y = Transpose<order=1>(s)"), "Transpose.*order"),
        (graph(f"{LSTM} y = custom.Relu(s)"), r"custom\.Relu"),
        (graph(f"{LSTM} y = MatMul(rows, s)"), "MatMul.*does not fit the batch axis"),
        (graph("full = LSTM(x, W, R) y = Softmax(full)", opset=11), "across the batch axis"),
        (graph(f"{LSTM} y = Add(s, z)", "float[T,B,4] x, float[4] z"), "does not fit the batch axis"),
        (graph(f"{LSTM} y = Concat<axis=2>(s, z)", "float[T,B,4] x, float[T,B,N,M] z"), "joins data or a constant"),
        (graph(f"{LSTM} y = Concat<axis=1>(s, s)"), "across the batch axis"),
        (graph(f"{LSTM} y = Concat<axis=0>(s, s)"), "needs a file with a fixed number of steps"),
        (graph(f"{LSTM} y, z = Split<axis=0, num_outputs=2>(s)", opset=18), "time axis, whose size is open"),
        (graph(f"{LSTM} y = Reshape(s, minus)"), "mixes steps or rows with features"),
        (graph("m = ReduceMean<axes=[0]>(x) f = Cast<to=1>(m) y = LSTM(f, W, R)", "int64[T,B,4] x"), "rounds or wraps"),
        (graph(f"{LSTM} y = ReverseSequence(s, n)", "float[T,B,4] x, int64[B] n"), "ReverseSequence"),
        (graph("y = LSTM(x, V, R)", "float[T,B,4] x, float[1,16,4] V"), "W must be stored"),
        (graph('y = LSTM(x, W, R, "", short)'), "sequence_lens are stored"),
    ],
)
def test_refused(tmp_path, model, message):
    with pytest.raises(ModelError, match=message):
        load(tmp_path, model)


def test_select_chains_nodes_by_their_outputs(tmp_path):
    model = graph(f"{LSTM} p = MatMul(s, M) q = Add(b, p) y = Cosh(q)")
    y = load(tmp_path, model, select="full")(X)[0]
    np.testing.assert_allclose(
        load(tmp_path, model, select="h,last,p,q,tanh")(X)[0],
        np.tanh(y[-1] @ CONSTANTS["M"] + CONSTANTS["b"]),
        atol=1e-6,
    )
    with pytest.raises(ModelError, match=r"Cosh 'y' can't be run"):
        load(tmp_path, model, select="full,y")


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_comes_only_from_the_models_folder(tmp_path, way):
    folder, model = tmp_path / "model", graph(f"{LSTM} y = Identity(s)")
    folder.mkdir()
    want = load(tmp_path, model)(X)[0]
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="data", size_threshold=200)
    np.testing.assert_array_equal(lstmext.load(folder / "m.onnx")(X)[0], want)

    (folder / "data").rename(tmp_path / "data")
    if way == "link":
        link(folder / "link", tmp_path / "data")
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = {"parent": "../data", "absolute": str(tmp_path / "data"), "link": "link"}[way]
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="in the model's own folder"):
        lstmext.load(folder / "m.onnx")


@pytest.mark.parametrize("one_file", [True, False])
@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 512\n", "is only a Git LFS"),
        (b"12345678", "is cut short"),
        (b"", "is empty"),
        (None, "is missing"),
    ],
)
def test_bad_external_data_is_blamed_on_its_own_file(tmp_path, one_file, contents, message):
    """Alone in a file, b is small enough to be read from a pointer's text."""
    options = {"all_tensors_to_one_file": one_file, "location": "b", "size_threshold": 0}
    onnx.save(graph(f"{LSTM} y = Add(s, b)"), tmp_path / "m.onnx", save_as_external_data=True, **options)
    (tmp_path / "b").unlink()
    if contents is not None:
        (tmp_path / "b").write_bytes(contents)
    with pytest.raises(ModelError, match=f"its external data 'b': the file {message}"):
        lstmext.load(tmp_path / "m.onnx")

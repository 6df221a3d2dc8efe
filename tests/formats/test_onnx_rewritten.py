"""Files that ONNX Runtime has quantised or optimised, and files that sort their rows."""

import warnings

import numpy as np
import pytest
from onnx_graphs import CONSTANTS, LSTM, X, graph, load, oracle

import lstmext
from lstmext import ModelError

from builders import normal, spec_of
from peer_models import onnxruntime_session

torch = pytest.importorskip("torch")
onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")
nn, functional, rnn = torch.nn, torch.nn.functional, torch.nn.utils.rnn

pytestmark = pytest.mark.filterwarnings("ignore:.*dequantised")
FEATURES, TOKENS = normal(3, 7, 4), np.arange(21).reshape(3, 7)


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.conv, self.norm = nn.Embedding(30, 4), nn.Conv1d(4, 4, 3, padding=1), nn.LayerNorm(8)
        self.lstm = nn.LSTM(4, 4, batch_first=True, bidirectional=True)
        self.inner, self.head, self.run = nn.Linear(8, 8), nn.Linear(8, 3), forward

    def forward(self, *inputs):
        return self.run(self, *inputs)


def attention(net, x):
    y = net.lstm(x)[0]
    return net.head((torch.softmax(y @ net.inner(y[:, -1]).unsqueeze(1).transpose(1, 2) / 3, 1) * y).sum(1))


NETS = {
    "steps": lambda net, x: net.head(torch.relu(net.inner(net.lstm(x)[0]))),
    "relu": lambda net, x: net.head(torch.relu(net.inner(net.lstm(x)[0][:, -1]))),
    "leaky": lambda net, x: net.head(functional.leaky_relu(net.inner(net.lstm(x)[0][:, -1]), 0.3)).softmax(-1),
    "selu": lambda net, x: net.head(torch.selu(net.inner(net.lstm(x)[0][:, -1]))).sigmoid(),
    "clip": lambda net, x: net.head(net.inner(net.lstm(x)[0][:, -1]).clamp(-0.1, 0.1)),
    "conv": lambda net, x: net.head(net.lstm(torch.relu(net.conv(x.transpose(1, 2))).transpose(1, 2))[0]),
    "gelu": lambda net, x: net.head(functional.gelu(net.inner(net.lstm(x)[0]))),
    "gelu_tanh": lambda net, x: net.head(functional.gelu(net.inner(net.lstm(x)[0]), approximate="tanh")),
    "silu": lambda net, x: net.head(functional.silu(net.inner(net.lstm(x)[0]))),
    "skip": lambda net, x: net.head(net.norm(net.inner(y := net.lstm(x)[0]) + y)),
    "tokens": lambda net, x: net.head(net.lstm(net.table(x))[0][:, -1]),
    "attention": attention,
}


def export(path, forward, **inputs):
    axes = {name: dict(enumerate("BT"[: x.ndim])) for name, x in inputs.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = tuple(map(torch.from_numpy, inputs.values()))
        torch.onnx.export(
            Net(forward), example, path, input_names=list(inputs), dynamic_axes=axes, dynamo=False, opset_version=17
        )
    return path


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target := path.with_suffix(".optimised.onnx"))
    onnxruntime.InferenceSession(path, options)
    return target


def assert_runs_alike(path, tolerance, **inputs):
    want = onnxruntime_session(path.read_bytes()).run(None, inputs)[0]
    model = lstmext.load(path)
    np.testing.assert_allclose(model(**inputs)[0], want, atol=tolerance, strict=True)
    return model


@pytest.mark.parametrize("name", NETS)
def test_optimised(tmp_path, name):
    x = TOKENS if name == "tokens" else FEATURES
    assert_runs_alike(optimised(export(tmp_path / "m.onnx", NETS[name], x=x)), 3e-6, x=x)


@pytest.mark.parametrize("way", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize("name", NETS)
def test_quantised(tmp_path, name, way):
    x, per_channel = TOKENS if name == "tokens" else FEATURES, bool(len(name) % 2)
    source, target = export(tmp_path / "m.onnx", NETS[name], x=x), tmp_path / "q.onnx"
    # Seven bits, since AVX2's products of eight saturate.
    options = {"per_channel": per_channel, "reduce_range": True}
    if way == "dynamic":
        quantization.quantize_dynamic(source, target, **options)
    else:
        feeds = iter([{"x": x}])
        reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
        options |= {"activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(source, target, reader, quantization.QuantFormat[way], **options)
    for path in (target, optimised(target)):
        assert spec_of(assert_runs_alike(path, 0.04 if name == "skip" else 0.01, x=x)).dequantised


@pytest.mark.filterwarnings("default")
def test_a_dynamic_product_is_one_dense_layer_of_the_real_weights(tmp_path):
    body = f"""{LSTM} q, scale, at = DynamicQuantizeLinear(s) both = Mul(scale, scales)
        p = MatMulInteger(q, integers, at, zeros) f = Cast<to=1>(p) y = Mul(f, both)"""
    integers, zeros = np.arange(200, 216, dtype=np.uint8).reshape(4, 4), np.arange(205, 209, dtype=np.uint8)
    with pytest.warns(UserWarning, match="dequantised") as caught:
        model = load(tmp_path, graph(body, integers=integers, zeros=zeros, scales=CONSTANTS["b"]))
    real = graph(f"{LSTM} y = MatMul(s, M)", M=(integers.astype(np.float32) - zeros) * CONSTANTS["b"])
    np.testing.assert_allclose(model(X)[0], oracle(real), atol=1e-5)
    assert len(caught) == 1
    assert [type(node.stage).__name__ for node in spec_of(model).nodes] == ["Input", "Recurrent", "Dense"]


SCALES = {"fine": np.float32(0.01), "coarse": np.float32(0.3), "at": np.int8(3)}


def test_weights_that_the_graph_quantises_are_rounded(tmp_path):
    body = f"{LSTM} q = QuantizeLinear(M, coarse, at) m = DequantizeLinear(q, coarse, at) y = MatMul(s, m)"
    real = graph(f"{LSTM} y = MatMul(s, M)", M=np.rint(CONSTANTS["M"] / SCALES["coarse"]) * SCALES["coarse"])
    np.testing.assert_allclose(load(tmp_path, graph(body, **SCALES))(X)[0], oracle(real), atol=3e-6)


@pytest.mark.parametrize(
    ("end", "message"), [("DequantizeLinear(q, coarse, at)", "not the one"), ("Cast<to=1>(q)", "on the integers")]
)
def test_integers_that_change_their_meaning_are_refused(tmp_path, end, message):
    with pytest.raises(ModelError, match=message):
        load(tmp_path, graph(f"{LSTM} q = QuantizeLinear(s, fine, at) y = {end}", **SCALES))


def every_step(net, x, lengths):
    return rnn.pad_packed_sequence(net.lstm(rnn.pack_padded_sequence(x, lengths, True, False))[0], True)[0]


def final(net, x, lengths, enforce_sorted=False):
    y, (h, _) = net.lstm(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted))
    return torch.cat([h[0], h[1]], 1) + rnn.pad_packed_sequence(y, True)[0].sum(1)


def by_hand(net, x, lengths, put_back=True):
    lengths, order = lengths.sort(descending=True)
    h = net.head(final(net, x[order], lengths, True))
    return h[order.sort()[1]] if put_back else h


LENGTHS = np.array([2, 7, 4])
SORTED = {
    "steps": lambda net, x, lengths: net.head(every_step(net, x, lengths)),
    "state": lambda net, x, lengths: net.head(final(net, x, lengths)) + x[:, 0, :3],
    "tokens": lambda net, x, lengths: net.head(final(net, net.table(x), lengths)),
    "by_hand": by_hand,
}


@pytest.mark.parametrize("name", SORTED)
def test_rows_sorted_and_put_back(tmp_path, name):
    inputs = {"x": TOKENS if name == "tokens" else FEATURES, "lengths": LENGTHS}
    path = export(tmp_path / "m.onnx", SORTED[name], **inputs)
    for each in (path, optimised(path)):
        assert_runs_alike(each, 3e-6, **inputs)


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x, lengths: by_hand(net, x, lengths, put_back=False),
        lambda net, x, lengths: (by_hand(net, x, lengths, False) + x[:, 0, :3])[lengths.sort()[1]],
    ],
)
def test_rows_that_stay_sorted_are_refused(tmp_path, forward):
    with pytest.raises(ModelError, match="TopK"):
        lstmext.load(export(tmp_path / "m.onnx", forward, x=FEATURES, lengths=LENGTHS))


@pytest.mark.parametrize("size", [2, 300])
def test_a_file_that_is_cut_short(tmp_path, size):
    (tmp_path / "m.onnx").write_bytes(graph(f"{LSTM} y = Relu(s)").SerializeToString()[:size])
    with pytest.raises(ModelError, match="damaged"):
        lstmext.load(tmp_path / "m.onnx")

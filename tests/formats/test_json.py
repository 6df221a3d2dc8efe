"""Models in JSON, against PyTorch's own modules."""

import json

import numpy as np
import pytest

import lstmext
from lstmext import ModelError, limits

from builders import normal

torch = pytest.importorskip("torch", reason="these compare with PyTorch; make frameworks installs it")
nn = torch.nn
X = normal(9, 2, 3)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(document, encoding="utf-8", name="model.json", **options):
        (tmp_path / name).write_text(json.dumps(document, default=lambda part: part.tolist()), encoding)
        return lstmext.load(tmp_path / name, **options)

    return saved_and_loaded


def assert_gives(model, want):
    assert model.dtype == np.float32
    np.testing.assert_allclose(model(X)[0], want, atol=2e-6)


def simple_rnn(unit="LSTM", skip=1, bias=True):
    parts = nn.ModuleDict({"rec": getattr(nn, unit)(3, 5, 2), "lin": nn.Linear(5, 1, bias)})
    settings = {"model": "SimpleRNN", "skip": skip, "unit_type": unit, "bias_fl": bias}
    want = parts.lin(parts.rec(torch.tensor(X))[0]).numpy() + skip * X[..., :1]
    return {"model_data": settings, "state_dict": parts.state_dict()}, want


def nam():
    cells, head, state = nn.LSTM(3, 4, 2), nn.Linear(4, 1), torch.rand(2, 2, 1, 4)
    flat = []
    for layer, (weights, recurrent, first, second) in enumerate(cells.all_weights):
        flat += [torch.cat([weights, recurrent], 1), first + second, *state[:, layer]]
    weights = torch.cat([part.ravel() for part in (*flat, head.weight, head.bias)])
    config = {"input_size": 3, "hidden_size": 4, "num_layers": 2}
    want = head(cells(torch.tensor(X), tuple(state.repeat(1, 1, 2, 1)))[0])
    return {"architecture": "LSTM", "config": config, "weights": weights, "sample_rate": 48000.0}, want


def rtneural(**more):
    lstm, head = nn.LSTM(3, 4), nn.Linear(4, 1)
    weights, recurrent, first, second = lstm.all_weights[0]
    layers = [
        {"type": "lstm", "activation": "tanh", "weights": [weights.T, recurrent.T, first + second]},
        {"type": "dense", "activation": "", "weights": [head.weight.T, head.bias]},
    ]
    return {"in_shape": [None, None, 3], "layers": layers, **more}, lambda x: head(lstm(torch.tensor(x))[0]).numpy()


@pytest.mark.parametrize(("unit", "skip", "bias"), [("LSTM", 1, True), ("LSTM", 0, False), ("GRU", 1, True)])
def test_simple_rnn(load, unit, skip, bias):
    document, want = simple_rnn(unit, skip, bias)
    assert_gives(load(document), want)
    assert_gives(load(document, select="rec,lin"), want - skip * X[..., :1])


def test_nam_starts_from_its_stored_state(load, tmp_path):
    document, want = nam()
    load(document, name="amp.nam").save(tmp_path / "bundle.npz")
    assert_gives(model := lstmext.load(tmp_path / "bundle.npz"), want)
    assert model.sample_rate == 48000
    assert load(document, select="lstm").output_size == 4


def test_aida_x_scales_the_sound_and_leaves_the_knobs(load):
    document, network = rtneural(in_skip=1, in_gain=-20, out_gain=6, metadata={"samplerate": "44100"})
    u = X * np.float32([0.1, 1, 1])
    assert_gives(model := load(document, name="amp.aidax"), (network(u) + u[..., :1]) * 10**0.3)
    assert model.sample_rate == 44100
    assert_gives(load(document, select="layer0,layer1,tanh"), np.tanh(network(X)))


def test_a_gain_of_zero_decibels_shares_generated_code_with_any_other(load, tmp_path):
    for name, gain in (("flat", 0), ("loud", 3)):
        model = load(rtneural(in_skip=1, in_gain=gain, out_gain=gain)[0], name="amp.aidax")
        lstmext.generate_c(model, tmp_path / name, name="amp", weights_file=True)
    assert (tmp_path / "flat" / "amp.c").read_text() == (tmp_path / "loud" / "amp.c").read_text()


def test_every_kind_of_rtneural_layer(load):
    convolution, norm, prelu, gru = nn.Conv1d(3, 4, 3, dilation=2), nn.BatchNorm1d(4).eval(), nn.PReLU(4), nn.GRU(4, 2)
    statistics = [norm.weight, norm.bias, norm.running_mean, norm.running_var]
    for part in (*statistics, prelu.weight):
        part.uniform_(0.5, 1.5)
    weights, recurrent, *biases = (part[[2, 3, 0, 1, 4, 5]] for part in gru.all_weights[0])
    kernel = convolution.weight.permute(2, 1, 0)
    layers = [
        {"type": "conv1d", "activation": "elu", "dilation": [2], "weights": [kernel, convolution.bias]},
        {"type": "batchnorm", "epsilon": norm.eps, "weights": statistics},
        {"type": "activation", "activation": "softmax", "weights": []},
        {"type": "batchnorm", "epsilon": 1, "weights": [[0.25] * 4, [3] * 4]},
        {"type": "prelu", "weights": [[prelu.weight]]},
        {"type": "gru", "activation": "", "weights": [weights.T, recurrent.T, biases]},
    ]
    front = norm(nn.ELU()(convolution(nn.functional.pad(torch.tensor(X).permute(1, 2, 0), (4, 0)))))
    want = gru(prelu((front.softmax(1) - 0.25) / 2).permute(2, 0, 1))[0]
    assert_gives(load({"in_shape": [None, None, 3], "layers": layers}), want)


def test_a_bare_state_dict_needs_select_and_may_hold_whole_numbers(load):
    document, want = simple_rnn(skip=0)
    tensors = document["state_dict"] | {"epoch": 3, "gain.weight": [[2]], "gain.bias": [1]}
    assert_gives(load(tensors, select="rec,lin,gain", batch_first=False), 2 * want + 1)
    with pytest.raises(ModelError, match="--select rec"):
        load(tensors)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor(load, encoding):
    document, want = simple_rnn()
    assert_gives(load(document, encoding, "MODEL.JSON"), want)


def changed(make, *path):
    """A document in which the entry at the path has the last value."""
    document = holder = make()[0]
    for key in path[:-2]:
        holder = holder[key]
    holder[path[-2]] = path[-1]
    return document


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ((nam, "architecture", "WaveNet"), "its architecture is WaveNet"),
        ((nam, "config", "hidden_size", 5), "it has 293 weights, but its config needs 426"),
        ((nam, "config", {}), "lacks the entry 'input_size'"),
        ((nam, "sample_rate", "fast"), "its sample rate is 'fast'"),
        ((simple_rnn, "model_data", "model", "GatedConvNet"), "its model is GatedConvNet"),
        ((simple_rnn, "model_data", "unit_type", "GRU"), "its unit_type is GRU"),
        ((simple_rnn, "model_data", "skip", 4), "skip the network is 4"),
        ((simple_rnn, "state_dict", "conv.weight", [1]), "also has conv.weight"),
        ((simple_rnn, "state_dict", "lin.weight", [[1, 2], [3]]), "lin.weight can't be read as an array"),
        ((simple_rnn, "state_dict", "lin.bias", [float("nan")]), "lin.bias holds nan"),
        ((rtneural, "layers", 1, "type", "conv2d"), r"layer1 \(conv2d\): this kind of layer is not supported"),
        ((rtneural, "layers", 0, "activation", "relu"), "trained with relu"),
        ((rtneural, "layers", 1, "activation", "mish"), "its activation is mish"),
        ((rtneural, "layers", 1, "weights", []), "it has 0 arrays of weights"),
        ((rtneural, "in_skip", 2), "in_skip is 2"),
    ],
)
def test_refused(load, change, message):
    with pytest.raises(ModelError, match=message):
        load(changed(*change))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"class_name": "Sequential", "config": []}', "a Keras model's architecture, and no file of weights"),
        ('{"hidden": 4}', "nor a state dict: it has hidden"),
        ("[1, 2]", "no JSON object"),
        ('{"layers": [1,', "not JSON, or is cut short"),
        (" " * 101, "past the limit of 100"),
    ],
)
def test_other_json(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(limits, "MOST_JSON_BYTES", 100)
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(ModelError, match=message):
        lstmext.load(tmp_path / "model.json")

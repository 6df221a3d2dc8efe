"""Fresh PyTorch models, saved in every way and exported by both ONNX exporters."""

import re

import numpy as np
import pytest

import lstmext
from lstmext import ModelError

from builders import assert_close, normal, time_major

torch = pytest.importorskip("torch", reason="these export fresh models from PyTorch; make frameworks installs it")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    """Some layers, and a function that connects them. Sizes coincide, so that a wrong axis still fits."""

    def __init__(self, connect, **options):
        super().__init__()
        torch.manual_seed(0)
        self.connect = connect
        self.embed, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 4, **options)
        self.second, self.fc, self.wide = nn.LSTM(4, 4), nn.Linear(4, 4), nn.Linear(8, 3)
        self.h0 = nn.Parameter(torch.randn(1, 1, 4))
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.connect(self, x)


@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True, "proj_size": 3, "bias": False}])
def test_a_state_dict_matches_its_module(backend, options):
    lstm, x = Net(None, **options).lstm.requires_grad_(), torch.randn(5, 3, 4, requires_grad=True)
    packed, (h, c) = lstm(nn.utils.rnn.pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False))
    y, h, c = (part.detach().numpy() for part in (nn.utils.rnn.pad_packed_sequence(packed)[0], h, c))
    model = time_major(dict(lstm.named_parameters()), backend=backend)
    assert_close(model(x, lengths=torch.tensor([2, 5, 3])), (y, (h, c)), 1e-6)


@pytest.mark.parametrize(
    ("name", "wrap", "select"),
    [
        ("m.pt", lambda weights: weights, None),
        ("m.ckpt", lambda weights: {"epoch": 3, "state_dict": weights, "loss": torch.ones(())}, None),
        (
            "m.pth.tar",
            lambda weights: {"a": {"model": weights}, "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}},
            None,
        ),
        ("m.pth", lambda weights: {"encoder": weights, "head": nn.Linear(4, 1).state_dict()}, "encoder"),
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoints(tmp_path, name, wrap, select, zipped):
    lstm, x = Net(None).lstm, torch.randn(5, 3, 4)
    torch.save(wrap(lstm.state_dict()), tmp_path / name, _use_new_zipfile_serialization=zipped)
    np.testing.assert_allclose(
        lstmext.load(tmp_path / name, select=select, batch_first=False)(x)[0], lstm(x)[0], atol=1e-6
    )
    if select:
        with pytest.raises(ModelError, match=r"head \(1 x 4\).*--select encoder"):
            lstmext.load(tmp_path / name)


def test_near_misses_among_state_dicts():
    with pytest.raises(ModelError, match="don't say how their parts"):
        time_major(Net(None).state_dict())
    with pytest.raises(ModelError, match="parametrizations"):
        time_major(nn.utils.parametrizations.orthogonal(nn.LSTM(4, 4), "weight_hh_l0").state_dict())


def both_ends(n, x):
    y = n.lstm(x)[0]
    return n.wide(torch.cat([y[-1, :, :4], y[0, :, 4:]], dim=1))


def summed(n, x):
    y = n.lstm(x)[0]
    return y[..., :4] + y[..., 4:]


def flattened(n, x):
    y = n.lstm(x)[0]
    return n.fc(y.reshape(-1, 4)).reshape(y.shape[0], y.shape[1], 4)


def learned_state(n, x):
    h = n.h0.expand(-1, x.shape[1], -1).contiguous()
    return n.lstm(x, (h, h * 2))[0]


FIRST, BOTH = {"batch_first": True}, {"bidirectional": True}
UNDERSTOOD = {
    "deep": (lambda n, x: n.lstm(x)[0], FIRST | BOTH | {"num_layers": 2}),
    "last step": (lambda n, x: n.fc(n.lstm(x)[0][:, -1]).log_softmax(-1), FIRST),
    "last of both": (lambda n, x: n.wide(n.lstm(x)[0][-1]), BOTH),
    "head then last": (lambda n, x: n.fc(n.lstm(x)[0]).relu()[-1], {}),
    "final h": (lambda n, x: n.lstm(x)[1][0][-1], {"num_layers": 2}),
    "final h of both": (lambda n, x: n.wide(torch.cat([*n.lstm(x)[1][0][-2:]], 1)), BOTH | {"num_layers": 2}),
    "final h swapped": (lambda n, x: n.wide(torch.cat([*n.lstm(x)[1][0]][::-1], 1)), BOTH),
    "both ends": (both_ends, BOTH),
    "summed": (summed, BOTH),
    "flattened": (flattened, FIRST),
    "learned state": (learned_state, {}),
    "scaled": (lambda n, x: 3 - n.lstm(n.fc((x - n.h0[0, 0]) / 2).tanh())[0].clamp(-0.1, 0.1), FIRST),
    "flipped": (lambda n, x: n.second(n.lstm(x.flip(0))[0].flip(0))[0].flip(0), {}),
    "tokens": (lambda n, x: n.fc(n.lstm(n.embed(x))[0]).softmax(2), FIRST),
}
REFUSED = {
    "time as batch": (lambda n, x: n.second(n.lstm(x)[0].transpose(0, 1))[0], {}, "axes are not where"),
    "batch as features": (lambda n, x: n.fc(n.lstm(x)[0].transpose(1, 2)), {}, "across the batch axis"),
    "softmax over rows": (lambda n, x: n.lstm(x)[0].softmax(1), {}, "Softmax"),
    "mean over rows": (lambda n, x: n.lstm(x)[0].mean(1), {}, "ReduceMean"),
    "last row": (lambda n, x: n.fc(n.lstm(x)[0][-1]), FIRST, "batch axis"),
    "flatten": (lambda n, x: n.lstm(x)[0].reshape(4, 16), {}, "mixes steps or rows with features"),
}


def export(path, net, x, dynamo, dynamic=False):
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    axes = {"dynamic_shapes": (free,)} if dynamo else {"dynamic_axes": {"x": {0: "a", 1: "b"}}}
    torch.onnx.export(net, (x,), path, dynamo=dynamo, input_names=["x"], verbose=False, **(axes if dynamic else {}))
    return path


@pytest.mark.parametrize(
    ("dynamo", "dynamic", "sizes"),
    [(False, False, (4, 4)), (False, True, (2, 3)), (False, False, (1, 1)), (True, False, (4, 4))],
)
@pytest.mark.parametrize("name", UNDERSTOOD)
def test_an_export_runs_at_other_sizes(tmp_path, name, dynamo, dynamic, sizes):
    connect, options = UNDERSTOOD[name]
    if sizes == (1, 1) and name in ("both ends", "flipped", "flattened"):
        sizes = (2, 1 + (name == "flattened"))  # at one step, the file can't show where time is, or which end is meant

    def example(*shape):
        return torch.randint(9, shape) if name == "tokens" else torch.from_numpy(normal(*shape, 4))

    net, x = Net(connect, **options), example(6, 5)
    model = lstmext.load(export(tmp_path / "m.onnx", net, example(*sizes), dynamo, dynamic))
    np.testing.assert_allclose(model(x)[0], net(x).numpy(), atol=2e-6, strict=True)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_a_near_miss_is_refused_with_a_select_that_works(tmp_path, name, dynamo):
    connect, options, message = REFUSED[name]
    net, x = Net(connect, **options), torch.from_numpy(normal(4, 4, 4))
    with pytest.raises(ModelError, match=message) as refusal:
        lstmext.load(export(tmp_path / "m.onnx", net, x, dynamo))
    model = lstmext.load(tmp_path / "m.onnx", select=re.search(r"select='(.*?)'", str(refusal.value))[1])
    np.testing.assert_allclose(model(x)[0], net.lstm(x)[0], atol=1e-6)


@pytest.mark.parametrize("learned", [False, True])
def test_select_keeps_the_state_of_an_lstm_behind_an_unknown_operator(tmp_path, learned):
    core, x = UNDERSTOOD["learned state" if learned else "deep"][0], torch.from_numpy(normal(6, 5, 4))
    net = Net(lambda n, x: core(n, x.cos()))
    model = lstmext.load(export(tmp_path / "m.onnx", net, x[:2], dynamo=False, dynamic=True), select="/lstm/LSTM")
    np.testing.assert_allclose(model(x, batch_first=False)[0], core(net, x), atol=1e-6)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_input_of_one_number_a_step_keeps_its_layout(tmp_path, dynamic):
    net, x = Net(lambda n, x: n.fc(n.lstm(x.unsqueeze(-1))[0][:, -1])), torch.from_numpy(normal(5, 5))
    net.lstm = nn.LSTM(1, 4, batch_first=True).requires_grad_(False)
    model = lstmext.load(export(tmp_path / "m.onnx", net, x[:2], dynamo=False, dynamic=dynamic))
    np.testing.assert_allclose(model(x[..., None])[0], net(x), atol=1e-6)


def test_a_learned_state_is_not_passed_over():
    weights = Net(None).state_dict()
    with pytest.raises(ModelError, match=r"It leaves out.*h0.*learned state, only from_torch"):
        lstmext.LSTM.from_arrays(weights)
    with pytest.raises(ModelError, match=r"select skips .*h0 \(1 x 1 x 4\)"):
        lstmext.LSTM.from_arrays(weights, select="lstm,last,fc")


def test_an_order_that_the_widths_leave_open_is_said_to_be_open():
    layers = {"lstm": nn.LSTM(3, 4), "mean": nn.Linear(4, 4), "spread": nn.Linear(4, 4)}
    with pytest.raises(ModelError, match="order of mean, spread open"):
        lstmext.LSTM.from_arrays(nn.ModuleDict(layers).state_dict())
    layers = {"lstm": nn.LSTM(3, 4), "W": nn.Linear(4, 4), "v": nn.Linear(4, 1, bias=False), "fc": nn.Linear(4, 2)}
    with pytest.raises(ModelError, match="select='lstm,POOLING,fc'"):
        lstmext.LSTM.from_arrays(nn.ModuleDict(layers).state_dict())


def test_a_softmax_along_axis_1_needs_pooled_steps(tmp_path):
    net = nn.ModuleDict(
        {"lstm": nn.LSTM(3, 4, batch_first=True), "head": nn.Sequential(nn.Linear(4, 2), nn.Softmax(1))}
    )
    torch.save(net, tmp_path / "m.pt")
    x = torch.randn(2, 5, 3)
    y, _ = lstmext.load(tmp_path / "m.pt", select="lstm,last,head")(x)
    np.testing.assert_allclose(y, net["head"](net["lstm"](x)[0][:, -1]).detach(), atol=1e-6)
    with pytest.raises(ModelError, match="works along axis 1"):
        lstmext.load(tmp_path / "m.pt", select="lstm,head")


def test_tied_weights_in_safetensors(tmp_path):
    from safetensors.torch import save_model

    net, x = Net(lambda n, x: n.fc(n.lstm(n.embed(x))[0])), torch.arange(6)
    net.fc = nn.Linear(4, 9).requires_grad_(False)
    net.fc.weight = net.embed.weight
    save_model(net, tmp_path / "m.safetensors")
    np.testing.assert_allclose(
        lstmext.load(tmp_path / "m.safetensors", select="embed,lstm,fc,-h0")(x)[0], net(x), atol=1e-6
    )


def test_a_size_is_not_a_constant(tmp_path):
    net = Net(lambda n, x: n.lstm(x)[0] / x.shape[1])
    with pytest.raises(ModelError, match=r"Div.*depends on the input's shape"):
        lstmext.load(export(tmp_path / "m.onnx", net, torch.zeros(4, 4, 4), dynamo=False, dynamic=True))


def test_a_cell_without_its_state_and_a_projection_do_not_survive_export(tmp_path):
    with pytest.raises(ModelError, match=r"no LSTM operator.*none could be read"):
        lstmext.load(export(tmp_path / "cell.onnx", nn.LSTMCell(4, 4), torch.zeros(2, 4), dynamo=False))
    for state in ((), ((torch.ones(2, 2, 3), torch.ones(2, 2, 6)),)):
        torch.onnx.export(nn.LSTM(4, 6, 2, proj_size=3).eval(), (torch.zeros(3, 2, 4), *state), tmp_path / "m.onnx")
        with pytest.raises(ModelError, match=r"proj_size from its state dict$"):
            lstmext.load(tmp_path / "m.onnx")

"""Cells that PyTorch's exporters spell out: unrolled, in a loop, or for one step."""

import numpy as np
import pytest

import lstmext
from lstmext import InputError, ModelError
from lstmext.runtime.model import core_of

from builders import normal

torch = pytest.importorskip("torch", reason="these export fresh models from PyTorch; make frameworks installs it")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    """Every width is 4, so that a wrong wiring still fits."""

    def __init__(self, connect):
        super().__init__()
        torch.manual_seed(0)
        self.connect = connect
        self.a, self.b, self.gru, self.lstm = nn.LSTMCell(4, 4), nn.LSTMCell(4, 4), nn.GRUCell(4, 4), nn.LSTM(4, 4, 2)
        self.fc, self.norm, self.joined, self.ahead = (
            nn.Linear(4, 4),
            nn.LayerNorm(4),
            nn.Linear(8, 16),
            nn.Linear(4, 16),
        )
        self.eval().requires_grad_(False)

    def forward(self, *inputs):
        return self.connect(self, *inputs)


@pytest.fixture
def exported(tmp_path):
    def export(net, *example, dynamo=False, **options):
        torch.onnx.export(net, tuple(map(torch.as_tensor, example)), tmp_path / "m.onnx", dynamo=dynamo, **options)
        return lstmext.load(tmp_path / "m.onnx")

    return export


def assert_close(got, want):
    np.testing.assert_allclose(got, np.asarray(want), atol=2e-6, strict=True)


def by_hand(sums, c, gate=torch.sigmoid, function=torch.tanh):
    o, g, i, f = sums.chunk(4, -1)
    c = gate(f + 1) * c + function(g) * gate(i)
    return function(c) * gate(o), c


def scan(cell, steps, state=None):
    outputs = []
    for x in steps:
        state = cell(x, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return outputs, state


def zeros(x):
    return (x.new_zeros(x.shape[-2], 4),) * 2


# ---- Unrolled ----


def stacked_with_layers_between(n, x):
    lower = n.norm(n.fc(torch.stack(scan(n.a, x)[0])))
    return torch.stack([n.fc(h).relu() for h in scan(n.b, [step + x_t for step, x_t in zip(lower, x)])[0]])  # noqa: B905


def both_directions(n, x):
    forward, backward = scan(n.a, x)[0], scan(n.b, x.unbind()[::-1])[0][::-1]
    return torch.cat([torch.stack(forward), torch.stack(backward)], -1)


def inputs_multiplied_ahead(n, x):
    def cell(sums, state):
        return by_hand(sums + state[0] @ n.a.weight_hh.T, state[1])

    return torch.stack(scan(cell, n.ahead(x), zeros(x))[0])


def one_matrix_and_hard_gates(n, x):
    def cell(x_t, state):
        return by_hand(n.joined(torch.cat([state[0], x_t], 1)), state[1], nn.functional.hardsigmoid, torch.relu)

    return n.fc(scan(cell, x, zeros(x))[1][0])


UNROLLED = [
    stacked_with_layers_between,
    both_directions,
    inputs_multiplied_ahead,
    one_matrix_and_hard_gates,
    lambda n, x: torch.stack(scan(n.gru, x)[0]).mean(0),
    lambda n, x: torch.stack(scan(n.b, x, scan(n.a, x)[1])[0]),
    lambda n, x: torch.stack([n.fc(y) for y in n.lstm(x)[0]]),
]


@pytest.mark.parametrize("connect", UNROLLED)
def test_an_unrolled_file_runs_at_any_size(exported, connect):
    model, x = exported(net := Net(connect), normal(5, 3, 4)), normal(8, 2, 4)
    assert_close(model(x)[0], net(torch.tensor(x)))
    assert len(core_of(model).spec.nodes) < 14


def test_an_unrolled_file_takes_and_gives_its_state(exported):
    def connect(n, x, h, c):
        outputs, state = scan(n.a, x, (h, c))
        return torch.stack(outputs), *state

    x, h, c = normal(5, 3, 4), normal(3, 4, seed=2), normal(3, 4, seed=3)
    y, state = exported(net := Net(connect), x, h, c)(x, (h[None], c[None]))
    for got, want in zip((y, state[0][0], state[1][0]), net(*map(torch.tensor, (x, h, c))), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(
    "connect",
    [
        lambda n, x: scan(n.a, x[[0, 2, 1, 3, 4]].unbind())[1][0],
        lambda n, x: scan(n.a, [x[3], x[1], x[2], x[3], x[4]])[1][0],
        lambda n, x: scan(n.a, x.unbind()[:-1])[1][0],
        lambda n, x: scan(n.a, x[3:].unbind(), scan(n.b, x[:3].unbind())[1])[1][0] + scan(n.a, x, zeros(x + 1))[1][0],
        lambda n, x: scan(n.a, x, (torch.ones(3, 4),) * 2)[1][0],
        lambda n, x: scan(lambda x_t, state: n.a(x_t, state and state[::-1]), x)[1][0],
        lambda n, x: scan(n.a, [x_t * (t + 1) for t, x_t in enumerate(x)])[1][0],
    ],
)
def test_what_only_resembles_an_unrolled_cell_is_refused_or_right(exported, connect):
    x = normal(5, 3, 4)
    try:
        model = exported(net := Net(connect), x)
    except ModelError as error:
        assert "none could be read" in str(error)
    else:
        assert_close(model(x)[0], net(torch.tensor(x)))


@pytest.mark.parametrize(
    "head", [lambda y: sum(step * t for t, step in enumerate(y)), lambda y: y[3], lambda y: y.sum(0) / 5]
)
def test_a_file_with_its_length_in_its_numbers_refuses_another(exported, head):
    net = Net(lambda n, x: head(n.lstm(x)[0]))
    with pytest.raises(InputError, match="5 steps"):
        exported(net, normal(5, 3, 4))(normal(6, 3, 4))


# ---- Loops ----


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.top, self.fc = nn.LSTMCell(4, 4), nn.LSTMCell(4, 4), nn.Linear(4, 4)
        self.requires_grad_(False)

    def forward(self, x):
        h = c = top = top_c = torch.zeros(x.size(0), 4)
        outputs = []
        for t in range(x.size(1)):
            h, c = self.cell(x[:, t], (h, c))
            top, top_c = self.top(h.tanh(), (top, top_c))
            outputs.append(self.fc(top))
        return torch.stack(outputs, 1)


def test_a_scripted_loop(exported):
    free = {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}}
    model, x = exported(torch.jit.script(net := Scripted()), normal(3, 5, 4), **free), normal(2, 8, 4)
    assert_close(model(x)[0], net(torch.tensor(x)))


# ---- One step ----


def packed(n, x, state):
    lower = n.a(n.fc(x), (state[:, 0, 1], state[:, 0, 0]))
    upper = n.b(n.norm(lower[0]), (state[:, 1, 1], state[:, 1, 0]))
    return n.fc(upper[0]) * x, torch.stack([torch.stack(pair[::-1], 1) for pair in (lower, upper)], 1)


def gru_and_lstm(n, x, h, c, top):
    h, c = by_hand(n.joined(torch.cat([x, h], 1)), c)
    return n.fc(top := n.gru(h, top)), h, c, top


def stepped(net, x, shapes):
    state, outputs = [torch.zeros(shape) for shape in shapes], []
    for x_t in torch.tensor(x):
        y, *state = net(x_t, *state)
        outputs.append(y)
    return torch.stack(outputs)


@pytest.mark.parametrize(
    ("connect", "shapes"),
    [
        (packed, [(2, 2, 2, 4)]),
        (gru_and_lstm, [(2, 4)] * 3),
        (lambda n, x, c, h: (lambda new: (new[0] + x, *new[::-1]))(n.a(x, (h, c))), [(2, 4)] * 2),
    ],
)
def test_a_file_of_one_step_runs_over_a_sequence_and_streams(exported, connect, shapes):
    x, net = normal(6, 2, 4), Net(connect)
    model = exported(net, x[0], *(torch.zeros(shape) for shape in shapes), input_names=["x"])
    assert_close(model(x)[0], want := stepped(net, x, shapes))
    stream = model.stream(2)
    assert_close(np.stack([stream.step(x_t) for x_t in x]), want)


@pytest.mark.parametrize("names", [("h_in", "signal", "c_in"), ("s0", "x", "s1"), ("h", "hidden_states", "c")])
def test_names_tell_x_from_an_h_of_the_same_shape(exported, names):
    net, x = Net(lambda n, h, x, c: n.a(x, (h, c))), normal(6, 2, 4)
    model = exported(net, *x[:3], input_names=names)
    assert_close(model(x)[0], torch.stack(scan(net.a, torch.tensor(x))[0]))
    with pytest.raises(ModelError, match="either of the inputs 'b' and 'a' could be h; export"):
        exported(net, *x[:3], input_names=["a", "b", "d"])


@pytest.mark.parametrize(
    "connect",
    [
        lambda n, x, h, c: (n.a(x, (h, c))[0], c),
        lambda n, x, h, c: (lambda new: (new[0], new[1].roll(1, 1)))(n.a(x, (h, c))),
        lambda n, x, h, c: (lambda new: (n.fc(new[0] + h), *new))(n.a(x, (h, c))),
        lambda n, x, h, c: n.a(x + c, (h, c)),
    ],
)
def test_a_step_that_does_more_with_its_state_is_refused(exported, connect):
    with pytest.raises(ModelError, match="not the state of an LSTM"):
        exported(Net(connect), *normal(3, 2, 4))


def test_a_step_of_one_token(exported):
    net, x = (
        Net(lambda n, x, h, c: (lambda new: (n.fc(new[0]), *new))(n.a(n.fc.weight[x], (h, c)))),
        np.arange(6)[:, None] % 4,
    )
    model = exported(net, x[0], *normal(2, 1, 4))
    assert_close(model(x)[0], stepped(net, x, [(1, 4)] * 2))


def test_a_free_length_is_not_taken_for_one_step(exported):
    def attending(n, x, h, c):
        y, state = n.lstm(x, (h, c))
        return (y[:, 0] @ y[:, 0].T).softmax(-1) @ y[:, 0], *state

    net, x = Net(attending), normal(7, 1, 4)
    model = exported(net, x[:5], *normal(2, 2, 1, 4), input_names=["x"], dynamic_axes={"x": [0]})
    assert_close(model(x)[0][:, 0], net(torch.from_numpy(x), *torch.zeros(2, 2, 1, 4))[0].numpy())


@pytest.mark.parametrize("by_operator", [False, True])
def test_an_open_frame_is_as_wide_as_the_file_can_use(exported, by_operator):
    def connect(n, x, h, c):
        features = n.front(nn.functional.pad(x, (0, 40), "reflect")[:, None])[:, :, 0]
        if by_operator:
            y, state = n.lstm(features[None], (h, c))
            return y[0], *state
        new = n.a(features, (h[0], c[0]))
        return new[0].relu(), new[0][None], new[1][None]

    net, x = Net(connect), normal(5, 2, 280)
    net.front = nn.Sequential(nn.Conv1d(1, 3, 128, 64), nn.Conv1d(3, 4, 3, 4, 1)).requires_grad_(False)
    shapes = [(1 + by_operator, 2, 4)] * 2
    free = {"input_names": ["x", "h", "c"], "dynamic_axes": {"x": [0, 1], "h": [1], "c": [1]}}
    model = exported(net, x[0], *(torch.zeros(shape) for shape in shapes), **free)
    assert_close(model(x)[0], stepped(net, x, shapes))

import numpy as np
import pytest

import lstmext
from lstmext import InputError, ModelError

from builders import normal

torch = pytest.importorskip("torch")
nn, rnn = torch.nn, torch.nn.utils.rnn
X, OTHER = torch.from_numpy(normal(2, 6, 5)), torch.from_numpy(normal(3, 9, 5, seed=2))


@pytest.fixture(autouse=True)
def no_noise_from_the_exporter(recwarn):
    yield
    assert not [str(one.message) for one in recwarn if "onnx" in f"{one.filename} {one.message}".lower()]


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.cell = nn.LSTM(5, 8, 2, batch_first=True, dropout=0.5), nn.LSTMCell(5, 8)
        self.embed, self.conv, self.fc = nn.Embedding(9, 5), nn.Conv1d(5, 5, 3), nn.Linear(8, 2)
        self.run = forward

    def forward(self, *arguments):
        return self.run(self, *arguments)


def assert_close(y, wanted):
    np.testing.assert_allclose(y, wanted.detach().numpy(), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: net.fc(net.lstm(x)[0][:, -1]).softmax(-1),
        lambda net, x: net.fc(net.lstm(x)[1][0][-1]),
        lambda net, x: net.fc(net.lstm(x, (torch.zeros(2, x.size(0), 8),) * 2)[0]) + x[..., :2],
        lambda net, x: net.fc(net.lstm(net.conv(x.transpose(1, 2)).relu().transpose(1, 2))[0].mean(1)),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_whole_module_at_other_sizes_and_in_its_own_mode(forward):
    net = Net(forward)
    net.fc.eval()
    model = lstmext.from_torch(net, X.numpy().astype(float))
    assert net.training and net.lstm.training and not net.fc.training
    assert_close(model.predict(OTHER), net.eval()(OTHER))


@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"proj_size": 3, "bidirectional": True}])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_bare_lstm(options):
    module = lstmext.accelerate(nn.LSTM(5, 8, **options))
    assert_close(lstmext.from_torch(module, X).predict(OTHER), module(OTHER)[0])


def test_tokens_and_several_outputs():
    net = Net(lambda net, x: {"each": (y := net.lstm(net.embed(x))[0]), "last": net.fc(y[:, -1]).sigmoid()}).eval()
    tokens = torch.arange(14).reshape(2, 7) % 9
    for got, wanted in zip(lstmext.from_torch(net, tokens[:, :4]).predict(tokens), net(tokens).values(), strict=True):
        assert_close(got, wanted)


def test_a_state_among_the_arguments():
    net, state = Net(lambda net, x, state: net.lstm(x, state)).eval(), tuple(torch.randn(2, 2, 2, 8))
    assert_close(lstmext.from_torch(net, (X, state)).predict(X, state=state), net(X, state)[0])


def test_packed_lengths():
    net = Net(lambda net, x, n: net.fc(net.lstm(rnn.pack_padded_sequence(x, n, True, False))[1][0][-1])).eval()
    model, lengths = lstmext.from_torch(net, (X, torch.tensor([3, 6]))), torch.tensor([4, 9, 1])
    assert_close(model.predict(OTHER, lengths=lengths), net(OTHER, lengths))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("enforce_sorted", [False, True])
@pytest.mark.parametrize("every_step", [False, True])
def test_one_packed_layer(kind, bidirectional, enforce_sorted, every_step, recwarn):
    def forward(net, x, n):
        y, state = net.lstm(rnn.pack_padded_sequence(x, n, True, enforce_sorted))
        return rnn.pad_packed_sequence(y, True)[0] if every_step else (state[0] if kind is nn.LSTM else state)[-1]

    net = Net(forward)
    net.lstm = kind(5, 8, batch_first=True, bidirectional=bidirectional)
    model = lstmext.from_torch(net, (X, torch.tensor([6, 3])))
    lengths = torch.tensor([9, 4, 1] if enforce_sorted else [4, 9, 1])
    assert_close(model.predict(OTHER, lengths=lengths), net(OTHER, lengths))
    assert not net.lstm._forward_pre_hooks and not recwarn.list


def test_another_layout_is_told():
    net = Net(lambda net, x: net.lstm(net.conv(x).transpose(1, 2))[0][:, -1]).eval()
    with pytest.warns(UserWarning, match=r"as \(batch, time, features\), unlike the module"):
        assert_close(lstmext.from_torch(net, X.transpose(1, 2)).predict(OTHER), net(OTHER.transpose(1, 2)))
    net = Net(lambda net, x, h, c: (net.fc((state := net.cell(x, (h, c)))[0]), *state))
    with pytest.warns(UserWarning, match=r"as \(time, batch, features\)"):
        assert lstmext.from_torch(net, (X[:, 0], *torch.ones(2, 2, 8))).predict(OTHER).shape == (3, 9, 2)


def test_options():
    model = lstmext.from_torch(nn.GRU(5, 128), X, precision="int8", batch_first=True)
    assert (model.precision, model.batch_first) == ("int8", True)


def test_a_module_that_is_exported_as_something_else_is_refused():
    net = Net(lambda net, x: net.lstm(x)[0] + (0 if torch.jit.is_tracing() else 0.01))
    with pytest.raises(ModelError, match=r"Net: on the example, .* differs from it by 0\.01"):
        lstmext.from_torch(net, X)


def test_a_branch_on_the_data_is_refused():
    with pytest.raises(ModelError, match="depends on the example's values"):
        lstmext.from_torch(Net(lambda net, x: net.lstm(x if x.sum() > 0 else -x)[0]), X)


def test_a_result_that_depends_on_the_number_of_rows_is_refused():
    with pytest.raises(ModelError, match="depends on the other rows or their number"):
        lstmext.from_torch(Net(lambda net, x: net.lstm(x)[0] * x.size(0)), X)


def with_a_state(keep):
    def forward(net, x):
        y, (h, _) = net.lstm(x, (net.h.clone(), torch.zeros(2, 2, 8)))
        keep(net, h)
        return y

    net = Net(forward).eval()
    net.h = torch.zeros(2, 2, 8)
    return net


@pytest.mark.parametrize(
    "keep",
    [
        lambda net, h: setattr(net, "h", h),
        lambda net, h: net.h.copy_(h),
        lambda net, h: net.h.__setitem__(slice(None), h),
        lambda net, h: net.h.__setitem__(..., h.detach()),
        lambda net, h: net.h.__setitem__(0, h[1]),
    ],
)
@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_state_kept_on_the_module_is_told_and_left_alone(keep, is_buffer):
    net, start = with_a_state(keep), torch.from_numpy(normal(2, 2, 8))
    del net.h
    net.register_buffer("h", start.clone()) if is_buffer else setattr(net, "h", start.clone())
    with pytest.warns(UserWarning, match="keeps a state between calls"):
        model = lstmext.from_torch(net, X)
    assert torch.equal(net.h, start)
    assert_close(model.predict(X), net(X))


def test_a_state_in_a_list_that_is_read_after_it_is_written():
    def forward(net, x):
        _, (net.state[0][:], net.state[1]) = net.lstm(x, tuple(net.state))
        return net.fc(net.state[0][-1])

    net = Net(forward).eval()
    net.state = [torch.zeros(2, 2, 8), torch.zeros(2, 2, 8)]
    with pytest.warns(UserWarning, match="keeps a state between calls"):
        model = lstmext.from_torch(net, X)
    assert not any(part.any() for part in net.state)
    assert_close(model.predict(X), net(X))


@pytest.mark.parametrize("empty", [lambda: [None], lambda: {0: None}])
def test_a_state_in_a_container_that_starts_empty_is_left_alone(empty):
    def forward(net, x):
        y, net.kept[0][0] = net.lstm(x, net.kept[0][0])
        net.last[:] = y[None, :, -1]
        return y

    net = Net(forward).eval()
    net.kept, net.last = [empty()], nn.Parameter(torch.zeros(2, 8), requires_grad=False)
    with pytest.warns(UserWarning, match="keeps a state between calls"):
        model = lstmext.from_torch(net, X)
    assert net.kept == [empty()] and not net.last.any()
    with torch.no_grad():
        assert_close(model.predict(X), net(X))


@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True}, {"num_layers": 2, "bias": False}])
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_projection_inside_a_module(options, packs):
    def forward(net, x, lengths=None):
        y, (_, c) = net.lstm(rnn.pack_padded_sequence(x, lengths, True, False) if packs else x)
        return (rnn.pad_packed_sequence(y, True)[0] if packs else y).tanh(), net.fc(c[-1])

    net = Net(forward).eval()
    net.lstm = nn.LSTM(5, 8, proj_size=3, batch_first=True, **options)
    model = lstmext.from_torch(net, (X, torch.tensor([4, 6])) if packs else X)
    lengths = torch.tensor([9, 2, 5]) if packs else None
    for got, wanted in zip(model.predict(OTHER, lengths=lengths), net(OTHER, lengths), strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("what", ["whole", "a part", "in place", "forward"])
def test_a_compiled_module(what):
    net = Net(lambda net, x: net.fc(net.lstm(x)[0])).eval()
    wanted = net(OTHER)
    if what == "a part":
        net.fc = torch.compile(net.fc, backend="eager")
    elif what == "in place":
        net.compile(backend="eager")
    elif what == "forward":
        net.forward = torch.compile(net.forward, backend="eager")
    given, before = torch.compile(net) if what == "whole" else net, (dict(vars(net)), net.fc)
    assert_close(lstmext.from_torch(given, X).predict(OTHER), wanted)
    assert (vars(net), net.fc) == before


def test_other_refusals():
    with pytest.raises(ModelError, match=r"CumSum.*accelerate"):
        lstmext.from_torch(Net(lambda net, x: net.lstm(x)[0].cumsum(1)), X)
    with pytest.raises(InputError, match="the module fails on the example"):
        lstmext.from_torch(nn.LSTM(4, 3), X)


def test_a_failed_export_names_its_cause_in_one_line():
    with pytest.raises(ModelError, match=r"^Net: PyTorch can't export it \(.*lgamma.{,200}accelerate[^\n]*$"):
        lstmext.from_torch(Net(lambda net, x: net.lstm(x)[0].lgamma()), X)


def steps_of(net, x):
    return net.lstm(x)[0]


def in_a_loop(net, x, steps):
    state, ys = None, []
    for x_t in steps(x):
        state = net.cell(x_t, state)
        ys.append(state[0])
    return torch.stack(ys, 1)


def guarded(net, x):
    assert x.size(1) > 0 and x.size(2) == 5
    if torch.isnan(x).any():
        raise ValueError(f"NaN in {x.shape}")
    return steps_of(net, x)


def fail():
    raise ValueError("no steps")


FOLLOWED = {
    "divided": lambda net, x: steps_of(net, x).sum(1) / x.size(1),
    "newest": lambda net, x: steps_of(net, x[:, -6:])[:, -1],
    "oldest": lambda net, x: steps_of(net, x[:, :40])[:, -1],
    "by number": lambda net, x: steps_of(net, x)[:, 5],
    "last by size": lambda net, x: steps_of(net, x)[:, x.size(1) - 1],
    "pooled": lambda net, x: nn.functional.max_pool1d((y := steps_of(net, x).transpose(1, 2)), y.size(2)).squeeze(2),
    "pooled for a head": lambda net, x: net.fc(
        nn.functional.avg_pool1d(steps_of(net, x).transpose(1, 2), x.size(1)).squeeze(2)
    ),
    "steps by len": lambda net, x: steps_of(net, x.reshape(-1, n := len(x.swapaxes(0, 1)), 5)).sum(1) / n,
    "range of len": lambda net, x: in_a_loop(net, x, lambda x: (x[:, t] for t in range(len(x[0])))),
    "list by len": lambda net, x: steps_of(net, x) * ([1] * len(x) + list(np.ones(len(x))))[0],
    "kept": lambda net, x: [y := steps_of(net, x), vars(net).update(seen=(y.detach().numpy(), y.mean().item()))][0],
    "alarm": lambda net, x: [y := steps_of(net, x), y.isnan().any() and print("NaN")][0],
    "raised elsewhere": lambda net, x: steps_of(net, x if x.size(1) > 0 else fail()),
    "rows by len": lambda net, x: net.lstm(x, (torch.zeros(2, len(x), 8),) * 2)[0],
    "range": lambda net, x: in_a_loop(net, x, lambda x: (x[:, t] for t in range(x.size(1)))),
    "unbind": lambda net, x: in_a_loop(net, x, lambda x: x.unbind(1)),
    "guarded": guarded,
}
# Each gives at 6 steps and at 12 what a constant would.
PINNED = {
    "parity": lambda net, x: steps_of(net, x) * (x.size(1) % 2 + 1),
    "trimmed": lambda net, x: steps_of(net, x[:, : x.size(1) // 3 * 3])[:, -1],
    "branch": lambda net, x: steps_of(net, x[:, 5000:] if x.size(1) > 5000 else x),
    "int": lambda net, x: steps_of(net, x) * (1 + int(x.size(1)) // 5000),
    "len": lambda net, x: steps_of(net, -x if len(x[0]) > 5000 else x),
    "half": lambda net, x: steps_of(net, x)[:, x.size(1) // 2 :],
    "int beside a loop": lambda net, x: in_a_loop(net, x, lambda x: x.unbind(1)) * (1 + (int(x.size(1)) < 2)),
    "capped loop": lambda net, x: in_a_loop(net, x, lambda x: (x[:, t] for t in range(min(len(x[0]), 5000)))),
    "late turns": lambda net, x: in_a_loop(
        net, x, lambda x: (x[:, t] * (1.0 if t < 99 else 2.0) for t in range(x.size(1)))
    ),
}


@pytest.mark.parametrize("kind", FOLLOWED)
@pytest.mark.filterwarnings("error::UserWarning")
def test_what_is_done_with_the_length_is_followed(kind):
    net = Net(FOLLOWED[kind]).eval()
    model = lstmext.from_torch(net, X)
    assert model.inputs[0].steps == 6
    for steps in (6, 7, 50):
        x = torch.from_numpy(normal(3, steps, 5))
        assert_close(model.predict(x), net(x))


@pytest.mark.parametrize("kind", PINNED)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_model_that_is_right_at_one_length_refuses_any_other(kind, tmp_path):
    net = Net(PINNED[kind]).eval()
    lstmext.from_torch(net, X).save(tmp_path / "m.npz")
    model = lstmext.load(tmp_path / "m.npz")
    assert_close(model(OTHER[:, :6])[0], net(OTHER[:, :6]))
    with pytest.raises(InputError, match="needs sequences of 6 steps, but gets one of 9"):
        model(OTHER)
    with pytest.raises(ModelError, match="can't stream"):
        model.stream()


@pytest.mark.parametrize("large", [lambda x: x.max() > 99, lambda x: x.max().item() > 99])
def test_a_branch_that_no_copy_of_the_example_takes_is_refused(large):
    with pytest.raises(ModelError, match=r"depends on the example's values.*line \d+ of .*test_from_torch"):
        lstmext.from_torch(Net(lambda net, x: steps_of(net, x / 99 if large(x) else x)), X)


@pytest.mark.parametrize(
    ("rows", "change"),
    [
        (1, lambda x: x - x.mean((0, 1), keepdim=True)),
        (1, lambda x: x / x.abs().max()),
        (1, lambda x: x / x.size(0)),
        (2, lambda x: -x if len(x) > 99 else x),
    ],
)
def test_rows_that_depend_on_each_other_are_refused(rows, change):
    with pytest.raises(ModelError, match=r"other rows|each row must stand alone|number of steps or rows"):
        lstmext.from_torch(Net(lambda net, x: steps_of(net, change(x))), X[:rows])


@pytest.mark.parametrize("shaped", [lambda x: x, lambda x: x[None], lambda x: x.view(1, len(x), -1)])
def test_an_example_of_one_step_is_still_a_sequence(shaped):
    net = Net(lambda net, x: steps_of(net, shaped(x)).reshape(-1, 8)).eval()
    assert_close(lstmext.from_torch(net, X[0, :1]).predict(OTHER[0]), net(OTHER[0]))
    assert "len" not in globals()


class WithState(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 8, batch_first=True)

    def forward(self, x, state: tuple[torch.Tensor, torch.Tensor]):
        return self.lstm(x, state)


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.h, self.c = nn.LSTM(5, 8, batch_first=True), torch.zeros(1, 2, 8), torch.zeros(1, 2, 8)

    def forward(self, x):
        y, (self.h, self.c) = self.lstm(x, (self.h, self.c))
        return y


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_that_takes_a_state():
    net, state = WithState().eval(), tuple(torch.randn(2, 1, 2, 8))
    model = lstmext.from_torch(torch.jit.script(net), (X, state))
    assert_close(model(X, state)[0], net(X, state)[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_that_keeps_a_state_is_refused_and_left_alone():
    net = torch.jit.script(Keeping().eval())
    with pytest.raises(ModelError, match="keeps a state"):
        lstmext.from_torch(net, X)
    assert not net.h.any()


@pytest.mark.parametrize("unwrap", [lambda program: program, lambda program: program.module()])
def test_an_exported_program(unwrap):
    net = nn.LSTM(5, 8, batch_first=True).eval()
    model = lstmext.from_torch(unwrap(torch.export.export(net, (X,))), X)
    assert_close(model.predict(OTHER[:, :6]), net(OTHER[:, :6])[0])
    with pytest.raises(InputError, match="6 steps"):  # The program may have made constants of its length.
        model(OTHER)


def test_a_program_that_was_exported_for_training():
    net = nn.Sequential(nn.Dropout(0.5), nn.LSTM(5, 8))
    with pytest.raises(ModelError, match=r"exported for training.*eval\(\)"):
        lstmext.from_torch(torch.export.export(net, (X,)), X)


def test_a_failed_export_prints_nothing(capfd):
    with pytest.raises(ModelError, match="can't export"):
        lstmext.from_torch(Net(lambda net, x: net.lstm(x)[0].lgamma()), X)
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore")
def test_attention_is_exported_though_pytorch_would_fuse_it():
    from torch_exports import Net

    net = Net(lambda n, x: n.f(n.y(x)), f=torch.nn.TransformerEncoderLayer(4, 2, 6, batch_first=True))
    x = torch.randn(3, 9, 4)
    model = lstmext.from_torch(net, x[:2, :5])
    with torch.no_grad():
        np.testing.assert_allclose(model(x.numpy())[0], net(x), atol=1e-5)

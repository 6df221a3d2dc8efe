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


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_branch_on_the_data_is_refused():
    with pytest.raises(ModelError, match="depends on the example's values"):
        lstmext.from_torch(Net(lambda net, x: net.lstm(x if x.sum() > 0 else -x)[0]), X)


@pytest.mark.parametrize("head", [lambda y: y / y.size(1), lambda y: y * y.size(0), lambda y: y[:, y.size(1) // 2 :]])
def test_a_size_that_the_export_fixes_is_told(head):
    with pytest.warns(UserWarning, match=r"differs from the module on an x of shape .*keep to \(2, 6, 5\)"):
        lstmext.from_torch(Net(lambda net, x: head(net.lstm(x)[0])), X)


def with_a_state(keep):
    def forward(net, x):
        y, (h, _) = net.lstm(x, (net.h.clone(), torch.zeros(2, 2, 8)))
        keep(net, h)
        return y

    net = Net(forward).eval()
    net.h = torch.zeros(2, 2, 8)
    return net


def test_a_state_kept_on_the_module_is_told_and_left_alone():
    net = with_a_state(lambda net, h: setattr(net, "h", h))
    with pytest.warns(UserWarning, match="keeps a state between calls"):
        model = lstmext.from_torch(net, X)
    assert not net.h.any()
    assert_close(model.predict(X), net(X))


def test_a_state_that_is_overwritten_during_the_export_is_refused_and_left_alone():
    net = with_a_state(lambda net, h: net.h.copy_(h))
    with pytest.raises(ModelError, match="differs from it"):
        lstmext.from_torch(net, X)
    assert not net.h.any()


def test_other_refusals():
    with pytest.raises(ModelError, match=r"CumSum.*accelerate"):
        lstmext.from_torch(Net(lambda net, x: net.lstm(x)[0].cumsum(1)), X)
    with pytest.raises(InputError, match="the module fails on the example"):
        lstmext.from_torch(nn.LSTM(4, 3), X)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_failed_export_names_its_cause_in_one_line():
    net = Net(lambda net, x: net.lstm(x)[0])
    net.lstm = nn.LSTM(5, 8, proj_size=3)
    with pytest.raises(ModelError, match=r"^Net: ONNX has no projection.* from its state dict; .*accelerate"):
        lstmext.from_torch(net, X)
    with pytest.raises(ModelError, match=r"^Net: PyTorch can't export it \(.*lgamma.{,200}accelerate[^\n]*$"):
        lstmext.from_torch(Net(lambda net, x: net.lstm(x)[0].lgamma()), X)

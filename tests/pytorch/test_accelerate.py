import copy
import io
import pickle
import tracemalloc

import pytest

import lstmext
from lstmext import InputError

torch = pytest.importorskip("torch")
nn, rnn = torch.nn, torch.nn.utils.rnn
X = torch.linspace(-2, 2, 6 * 4 * 5).sin().reshape(6, 4, 5)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.gru = nn.LSTM(5, 7, 2, dropout=0.5), nn.GRU(7, 3)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


@pytest.fixture
def calls(monkeypatch):
    """Those that lstmext ran to the end."""
    made, call = [], lstmext.LSTM.__call__
    monkeypatch.setattr(lstmext.LSTM, "__call__", lambda *a, **k: (call(*a, **k), made.append(a[0]))[0])
    return made


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def pair(module):
    return lstmext.accelerate(copy.deepcopy(module.eval())), module


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"num_layers": 2, "proj_size": 3, "bias": False, "dtype": torch.float64}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.GRU, {"bias": False}),
    ],
)
def test_it_takes_and_gives_what_the_original_does(calls, kind, options):
    torch.manual_seed(0)
    fast, original = pair(kind(5, 7, **options))
    x = X.to(original.weight_ih_l0.dtype)
    rows = [x[:length, row] for row, length in enumerate([2, 6, 1, 4])]
    inputs = [x, x[:, 0], x[::2], rnn.pack_sequence(rows, False), rnn.pack_sequence(sorted(rows, key=len)[::-1])]
    for given in inputs:
        wanted = original(given)
        for got, theirs in ((fast(given), wanted), (fast(input=given, hx=wanted[1]), original(given, wanted[1]))):
            torch.testing.assert_close(got, theirs)
            assert type(got[0]) is type(theirs[0]) and got[0].data.stride() == theirs[0].data.stride()
    assert len(calls) == 2 * len(inputs) and len(set(calls)) == 1


def test_it_is_in_place_and_keeps_the_state_dict(calls):
    net = Net().eval()
    parameters, wanted = list(net.parameters()), net(X)
    assert lstmext.accelerate(lstmext.accelerate(net)) is net and isinstance(net.lstm, nn.LSTM)
    assert all(one is other for one, other in zip(net.parameters(), parameters, strict=True))
    with torch.inference_mode():
        torch.testing.assert_close(net(X.clone()), wanted)
    torch.testing.assert_close(net.state_dict(), Net().state_dict())
    for other in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        torch.testing.assert_close(other(X), wanted)
    assert len(calls) == 6 and b"_lstmext_packed" not in pickle.dumps(net)


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.lstm.weight_hh_l1.mul_(2),
        lambda net: net.lstm.weight_ih_l0.data[:, 1].neg_(),
        lambda net: net.gru.bias_hh_l0.detach().numpy().fill(1),
        lambda net: setattr(net.gru.weight_hh_l0, "data", torch.ones(9, 3)),
        lambda net: setattr(net.gru, "weight_hh_l0", nn.Parameter(torch.ones(9, 3))),
        lambda net: net.load_state_dict({name: -value for name, value in net.state_dict().items()}),
        lambda net: net.gru.bias_hh_l0.fill_(torch.nan),
    ],
)
def test_it_notices_changed_weights(change):
    fast, original = pair(Net())
    before = fast(X)
    change(fast), change(original)
    torch.testing.assert_close(fast(X), original(X), equal_nan=True)
    assert not torch.allclose(fast(X), before)


def with_gradient(net):
    with torch.enable_grad():
        return torch.autograd.grad(net(X).sum(), net.lstm.weight_hh_l0)


def in_training(net):
    torch.manual_seed(1)
    return net.train()(X)


def under_autocast(net):
    with torch.autocast("cpu"):
        return net.gru(X.repeat(1, 1, 2)[..., :7])[0]


def as_onnx(net):
    torch.onnx.export(net, (X,), file := io.BytesIO(), dynamo=False)
    return file.getvalue().count(b"GRU")


@pytest.mark.parametrize(
    "use",
    [
        with_gradient,
        in_training,
        under_autocast,
        as_onnx,
        lambda net: torch.jit.trace(net, X, check_trace=False)(-X),
        lambda net: torch.jit.script(net)(X),
        lambda net: torch.export.export(net, (X,)).module()(-X),
        lambda net: net.to("meta")(X.to("meta")).shape,
        lambda net: net.bfloat16().gru(torch.ones(2, 7).bfloat16())[0],
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_the_original_runs_for_all_but_plain_inference(calls, use):
    torch.testing.assert_close(*map(use, pair(Net())), rtol=0, atol=0)
    assert not calls


@pytest.mark.parametrize(
    "arguments",
    [(X[..., :4],), (X.double(),), (X[None],), (X[:0],), (X, (X, X)), (X, torch.zeros(2, 4, 7)), (X.numpy(),)],
)
def test_bad_input_raises_the_originals_error(arguments):
    errors = []
    for net in pair(Net()):
        with pytest.raises((RuntimeError, ValueError, AttributeError)) as caught:
            net.lstm(*arguments)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_precision(calls):
    lstmext.accelerate(nn.LSTM(5, 128).eval(), precision="int16")(X)
    assert calls[0].precision == "int16"
    with pytest.raises(InputError, match="precision is 'int4'"):
        lstmext.accelerate(Net(), precision="int4")


def test_what_is_not_swapped_is_told():
    with pytest.warns(UserWarning, match="holds no nn.LSTM"):
        lstmext.accelerate(nn.Linear(1, 1))
    with pytest.warns(UserWarning, match="0 stays as it is"):
        lstmext.accelerate(nn.Sequential(type("Own", (nn.LSTM,), {})(1, 1)))
    with pytest.raises(InputError, match="from_arrays takes a state dict"):
        lstmext.accelerate(Net().state_dict())


def test_symbolic_tracing_takes_it_as_one_layer():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(3, 4)

        def forward(self, x):
            return self.rnn(x)[0][-1]

    net, x = lstmext.accelerate(Net().eval()), torch.randn(5, 2, 3)
    with torch.no_grad():
        assert torch.equal(torch.fx.symbolic_trace(net)(x), net(x))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_packed_sequence_is_not_padded_to_its_longest_row(kind):
    torch.manual_seed(0)
    module, lengths = kind(8, 8, bidirectional=True).eval(), [3] * 700 + [4000] + [1, 9] * 400
    packed = nn.utils.rnn.pack_sequence([torch.randn(length, 8) for length in lengths], enforce_sorted=False)
    state = torch.randn(2, len(lengths), 8)
    state = (state, -state) if kind is nn.LSTM else state
    with torch.no_grad():
        wanted = module(packed, state)
        lstmext.accelerate(module)(packed)
        tracemalloc.start()
        got = module(packed, state)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert 0 < peak < 32 << 20  # padding alone would take 550 MiB
    torch.testing.assert_close((got[0].data, got[1]), (wanted[0].data, wanted[1]), atol=1e-5, rtol=0)

"""What a whole pickled module records beside its weights."""

import numpy as np
import pytest

import lstmext
from lstmext import ModelError

from builders import normal

torch = pytest.importorskip("torch")
nn = torch.nn
X = torch.from_numpy(normal(4, 6, 5))


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(select=None, **parts):
        torch.save(nn.ModuleDict(parts).eval(), tmp_path / "m.pt")
        return lstmext.load(tmp_path / "m.pt", select=select)

    torch.manual_seed(0)
    return saved_and_loaded


def assert_close(got, want):
    np.testing.assert_allclose(got, want.detach(), atol=2e-6, strict=True)


@pytest.mark.parametrize("batch_first", [False, True])
def test_its_layout_is_read(load, batch_first):
    lstm = nn.LSTM(5, 7, batch_first=batch_first)
    assert_close(load(lstm=lstm)(X)[0], lstm(X)[0])


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
def test_max_norm_shortens_the_rows_of_an_embedding(load, norm_type):
    embed, lstm, tokens = nn.Embedding(9, 5, max_norm=1.2, norm_type=norm_type), nn.LSTM(5, 7), torch.arange(9)
    assert_close(load("embed,lstm", embed=embed, lstm=lstm)(tokens)[0], lstm(embed(tokens))[0])


def test_a_first_layer_without_a_bias_is_no_embedding(load):
    first, lstm = nn.Linear(5, 3, bias=False), nn.LSTM(3, 7)
    assert_close(load("first,lstm", first=first, lstm=lstm)(X)[0], lstm(first(X))[0])


@pytest.mark.parametrize("affine", [False, True])
def test_a_norm_without_statistics_is_refused(load, affine):
    norm = nn.BatchNorm1d(7, affine=affine, track_running_stats=False)
    with pytest.raises(ModelError, match="keeps no statistics"):
        load("lstm,last,norm", lstm=nn.LSTM(5, 7), norm=norm)


def test_a_sequential_runs_with_its_activations(load):
    head = nn.Sequential(nn.ReLU(), nn.Linear(7, 4), nn.LeakyReLU(0.3), nn.Dropout(), nn.Linear(4, 2), nn.Sigmoid())
    parts = {"lstm": nn.LSTM(5, 7, batch_first=True), "head": head}
    with pytest.raises(ModelError) as refusal:
        load(**parts)
    assert refusal.value.suggestion == "lstm,POOLING,head.0,head.1,head.2,head.4,head.5"
    wanted = head(parts["lstm"](X)[0][:, -1])
    spelled = "lstm,last,relu,head.1,leaky_relu:negative_slope=0.3,head.4,sigmoid"
    for select in ("lstm,last,head", refusal.value.suggestion.replace("POOLING", "last"), spelled):
        assert_close(load(select, **parts)(X)[0], wanted)
    for select, skipped in (("lstm,last,head.1", r"head\.0 \(ReLU\)"), (spelled.replace("0.3", "0.1"), r"head\.2")):
        with pytest.raises(ModelError, match=f"select skips {skipped}"):
            load(select, **parts)


def test_a_modules_own_activation_is_not_passed_over(load):
    parts = {
        "lstm": nn.LSTM(5, 7),
        "fc1": nn.Linear(7, 4),
        "fc2": nn.Linear(4, 2),
        "act": nn.ReLU(),
        "drop": nn.Dropout(),
    }
    with pytest.raises(ModelError, match=r"select skips act \(ReLU\), which"):
        load("lstm,fc1,fc2", **parts)
    hidden = parts["fc1"](parts["lstm"](X)[0])
    for select in ("lstm,fc1,act,fc2", "lstm,fc1,relu,fc2"):
        assert_close(load(select, **parts)(X)[0], parts["fc2"](hidden.relu()))
    assert_close(load("lstm,fc1,fc2,-act", **parts)(X)[0], parts["fc2"](hidden))


def test_a_module_that_is_not_known_is_not_run(load):
    with pytest.raises(ModelError, match="what that Hardshrink does is not known"):
        load("lstm,head", lstm=nn.LSTM(5, 7), head=nn.Sequential(nn.Linear(7, 2), nn.Hardshrink()))

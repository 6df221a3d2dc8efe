"""The warning that x was read as time-major because nobody said otherwise."""

import warnings

import numpy as np
import pytest
from click.testing import CliRunner

import lstmext
from lstmext import LSTM
from lstmext.batch import chunks
from lstmext.cli.main import main

from builders import normal, torch_model, torch_weights

pytestmark = pytest.mark.filterwarnings("error")
X = normal(4, 2, 5)


def observed(model):
    model.add_observer(lambda event: None)
    return model(X)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model(X),
        lambda model: model(X.tolist()),
        lambda model: model.final_state(X),
        lambda model: model.submit(X).result(),
        lambda model: model.stream(2).feed(X),
        observed,
    ],
)
def test_each_model_warns_once_at_the_callers_line(backend, call):
    for model in (torch_model(backend), torch_model(backend)):
        with pytest.warns(UserWarning, match="records no layout.*time-major.*batch_first") as caught:
            call(model)
            call(model)
            model(X)
        assert [warning.filename for warning in caught] == [__file__]


def test_a_call_that_waits_for_another_warns():
    first = torch_model(hidden=5).submit(X, batch_first=False)
    with pytest.warns(UserWarning, match="records no layout"):
        torch_model().submit(first).result()


def test_tokens_have_a_batch_axis_in_two_dimensions():
    model = LSTM.from_arrays({"table": normal(9, 5), **torch_weights()}, select="table,.")
    model([1, 2])
    with pytest.warns(UserWarning, match="records no layout"):
        model([[1, 2]])


def test_other_calls_are_silent_and_leave_the_warning_for_later(tmp_path, monkeypatch):
    weights, model = torch_weights(), torch_model()
    LSTM.from_arrays(weights, batch_first=False)(X)
    LSTM.from_flat(list(weights.values()))(X)
    lstmext.onnx_lstm(X, normal(1, 28, 5), normal(1, 28, 7))
    model(X[0])
    model(X, batch_first=False)
    model.final_state(X, batch_first=True)
    model.submit(X, batch_first=False).result()
    model.stream(2).step(X[0])
    np.save(tmp_path / "x.npy", X)
    for room in (chunks.CHUNK_BYTES, 200):
        monkeypatch.setattr(chunks, "CHUNK_BYTES", room)
        assert not lstmext.run_files(model, tmp_path / "x.npy", tmp_path / "out").failed
    with pytest.warns(UserWarning, match="records no layout"):
        model(X)


@pytest.mark.parametrize("output", ["", "-o y.npy", "-o out/"])
def test_the_command_says_it_once(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    np.savez("w.npz", **torch_weights())
    np.save("x.npy", X)
    warnings.simplefilter("always")
    assert CliRunner().invoke(main, f"run w.npz x.npy {output}".split()).stderr.count("records no layout") == 1

"""An x with a batch axis runs only in a layout that the file, the load or the call has given."""

import json
import pickle

import numpy as np
import pytest

import lstmext
from lstmext import LSTM, InputError, ModelError
from lstmext.batch import chunks

from builders import lstmext_command, normal, torch_model, torch_weights

pytestmark = pytest.mark.filterwarnings("error")
X = normal(4, 2, 5)
WEIGHTS = torch_weights()
UNKNOWN = "does not record its layout.*batch_first=True or --batch-first.*--time-major"
CALLS = {
    "call": lambda model, **layout: model(X, **layout)[0],
    "list": lambda model, **layout: model(X.tolist(), **layout)[0],
    "final_state": lambda model, **layout: model.final_state(X, **layout)[0],
    "submit": lambda model, **layout: model.submit(X, **layout).result()[0],
    "feed": lambda model, **layout: model.stream(4).feed(X, **layout),
    "predict": lambda model, **layout: model.predict(X, **layout),
    "output_shapes": lambda model, **layout: model.output_shapes(X.shape, **layout)[1],
}


@pytest.mark.parametrize("call", CALLS)
def test_a_batch_needs_a_layout(backend, call):
    model = pickle.loads(pickle.dumps(LSTM.from_arrays(WEIGHTS, backend=backend)))
    wanted = CALLS[call](LSTM.from_arrays(WEIGHTS, backend=backend, batch_first=True))
    np.testing.assert_array_equal(CALLS[call](model, batch_first=True), wanted)
    with pytest.raises(InputError, match=UNKNOWN):
        CALLS[call](model)


def test_tokens_have_a_batch_axis_in_two_dimensions():
    model = LSTM.from_arrays({"table": normal(9, 5), **WEIGHTS}, select="table,.")
    assert model([1, 2])[0].shape == (2, 7)
    with pytest.raises(InputError, match=UNKNOWN):
        model([[1, 2]])


def test_one_sequence_a_step_and_caffe2s_list_need_none():
    model, wanted = LSTM.from_arrays(WEIGHTS), torch_model()(X)[0]
    np.testing.assert_array_equal(model(X[:, 0])[0], wanted[:, 0])
    np.testing.assert_array_equal(model.stream(2).step(X[0]), wanted[0])
    np.testing.assert_array_equal(model.predict([X[:, 0], X[:, 1]])[1], wanted[:, 1])
    np.testing.assert_array_equal(LSTM.from_flat(list(WEIGHTS.values()))(X)[0], wanted)


@pytest.mark.parametrize("stored", [True, False, 1, np.array([0])])
def test_an_npz_may_hold_its_layout(tmp_path, stored):
    np.savez(tmp_path / "w.npz", batch_first=stored, **{f"rnn.{name}": value for name, value in WEIGHTS.items()})
    wanted = torch_model()(X, batch_first=bool(stored))[0]
    np.testing.assert_array_equal(lstmext.load(tmp_path / "w.npz")(X)[0], wanted)
    assert lstmext.load(tmp_path / "w.npz", batch_first=not stored).batch_first == (not stored)


def test_a_stored_layout_must_be_a_truth():
    with pytest.raises(ModelError, match="batch_first must be True or False, not 3"):
        LSTM.from_arrays(WEIGHTS | {"batch_first": 3})


def test_a_state_dict_in_json_has_no_layout(tmp_path):
    (tmp_path / "w.json").write_text(json.dumps({name: value.tolist() for name, value in WEIGHTS.items()}))
    with pytest.raises(InputError, match=UNKNOWN):
        lstmext.load(tmp_path / "w.json")(X)


@pytest.mark.parametrize("room", [chunks.CHUNK_BYTES, 200])
@pytest.mark.parametrize("x", [X, X[:1], X[:, :1]])
def test_a_job_reports_each_batch(tmp_path, monkeypatch, room, x):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", room)
    np.save(tmp_path / "batch.npy", x)
    np.save(tmp_path / "single.npy", X[:, 0])
    report = lstmext.run_files(LSTM.from_arrays(WEIGHTS), tmp_path, tmp_path / "out")
    assert [path.name for path in report.written] == ["single.npy"]
    assert "does not record its layout" in str(report.failed[tmp_path / "batch.npy"])


@pytest.mark.parametrize("output", ["", "-o y.npy", "-o out/"])
def test_the_command_names_its_flags(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    np.savez("w.npz", **WEIGHTS)
    np.save("x.npy", X)
    assert "--batch-first if the first axis is the batch" in lstmext_command(f"run w.npz x.npy {output}", 1).stderr
    assert not list(tmp_path.rglob("y.npy")) and not lstmext_command(f"run w.npz x.npy --time-major {output}").stderr

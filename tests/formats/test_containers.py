"""Models as bytes, under other names, and inside the containers that people save them in."""

import io
import json
import pickle
import shutil
import tempfile
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
from keras_models import QUIET, L, X, assert_matches, build, keras, lstm, torch
from safetensors.numpy import save_file
from sklearn.preprocessing import StandardScaler

import lstmext
from lstmext import InputError, ModelError

from builders import lstmext_command, normal, torch_weights

pytestmark = QUIET
ROOT = Path(__file__).parents[2]
CASES = sorted(path for path in (ROOT / "tests" / "data" / "cases").glob("*/model.*") if path.suffix != ".data")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def net(units=4, activation="relu"):
    keras.backend.clear_session()  # The layers then have the same names each time.
    return build([L.LSTM(units, activation=activation), L.Dense(2, activation="sigmoid")], True)


def stored(model):
    model.save("stored.npz")
    return dict(np.load("stored.npz"))


@pytest.mark.parametrize("path", [*CASES, ROOT / "examples/amp/amp.nam"], ids=lambda path: path.parent.name)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_format_is_known_by_its_contents(path, monkeypatch):
    about = path.with_name("case.json")
    options = {"select": json.loads(about.read_text()).get("select")} if about.exists() else {}
    wanted = stored(lstmext.load(path, **options))
    if path.with_name("model.onnx.data").exists():
        with pytest.raises(ModelError, match="pass the model's path instead"):
            lstmext.load(path.read_bytes())
        return
    monkeypatch.setattr(tempfile, "mkdtemp", None)  # Bytes may have been decrypted, and must not reach the disk.
    for given in (path.read_bytes(), io.BytesIO(path.read_bytes()), shutil.copy(path, "lstm_model")):
        np.testing.assert_equal(stored(lstmext.load(given, **options)), wanted)


def test_weights_as_bytes():
    weights, x = torch_weights(), normal(4, 5)
    save_file(weights, "m.safetensors")
    torch.save({name: torch.from_numpy(array) for name, array in weights.items()}, "m.pt")
    np.savez("m.npz", **weights)
    for name in ("m.safetensors", "m.pt", "m.npz"):
        found = lstmext.load(memoryview(Path(name).read_bytes()))(x)[0]
        np.testing.assert_array_equal(found, lstmext.LSTM.from_arrays(weights)(x)[0])


def test_things_that_hold_no_model():
    (file := io.BytesIO()).write(b"just written")
    with pytest.raises(InputError, match=r"seek\(0\)"):
        lstmext.load(file)
    with pytest.raises(InputError, match="open as text"):
        lstmext.load(io.StringIO("{}"))
    with pytest.raises(ModelError, match=r"^the model's bytes: this kind of file is not supported"):
        lstmext.load(b"model.onnx")


@pytest.mark.parametrize("name", ["lstm.model", "lstm.pkl", "lstm.pt", "lstm.csv", "lstm"])
def test_hdf5_under_any_name(name):
    (model := net()).save("m.h5")
    assert_matches(shutil.move("m.h5", name), model)


def test_an_unzipped_folder():
    (model := net()).save("folder", zipped=False)
    for name in ("folder", "folder/config.json", "folder/model.weights.h5"):
        assert_matches(name, model)
    Path("folder/model.weights.h5").unlink()
    with pytest.raises(ModelError, match=r"it has no model\.weights\.h5"):
        lstmext.load("folder")


@pytest.mark.parametrize("how", [2, 4, 5, "joblib", "zlib", "gzip", "bz2", "xz", "lzma"])
def test_a_pickled_keras_model(how):
    model = net()
    if isinstance(how, int):
        Path("m.pkl").write_bytes(pickle.dumps({"model": model, "window": 6} if how == 5 else model, how))
    else:
        joblib.dump(model, "m.pkl", compress=0 if how == "joblib" else how)
    assert_matches("m.pkl", model)
    with pytest.raises(ModelError, match="damaged or cut short"):
        lstmext.load(Path("m.pkl").read_bytes()[:-200])


@pytest.mark.parametrize("dump", [joblib.dump, lambda value, name: Path(name).write_bytes(pickle.dumps(value))])
def test_a_pickle_of_more_than_a_model_is_refused(dump):
    model, scaler = net(), StandardScaler().fit(X[0])
    for value in ([scaler, model], [model, scaler], [model, net(3)], {"model": model, "mean": 3.0}):
        dump(value, "m.pkl")
        with pytest.raises(ModelError, match="holds other things beside a Keras model"):
            lstmext.load("m.pkl")


def test_nothing_in_a_pickle_runs():
    class Opener:
        def __reduce__(self):
            return open, ("made", "w")

    with pytest.raises(ModelError, match="a plain pickle"):
        lstmext.load(pickle.dumps(Opener()))
    assert not Path("made").exists()


@pytest.mark.parametrize("weights", ["m.weights.h5", "whole.h5"])
@pytest.mark.parametrize("text", [str, json.dumps, lambda text: "\ufeff" + json.dumps(json.loads(text), indent=1)])
def test_json_and_weights_find_each_other(weights, text):
    Path("wider.json").write_text((other := net(5)).to_json())
    other.save_weights("wider.weights.h5")
    Path("scaler.json").write_text("{}")
    Path("layers.json").write_text(text((model := net()).to_json()), "utf-8")
    (model.save if weights == "whole.h5" else model.save_weights)(weights)
    assert_matches("layers.json", model)
    assert_matches(weights, model)


def test_several_files_that_fit_need_a_choice():
    Path("tanh.json").write_text(net(activation="tanh").to_json())
    Path("relu.json").write_text((model := net()).to_json())
    model.save_weights("best.weights.h5")
    with pytest.raises(ModelError, match=r"relu\.json, tanh\.json all fit"):
        lstmext.load("best.weights.h5")
    shutil.copy("best.weights.h5", "last.weights.h5")
    with pytest.raises(ModelError, match=r"best\.weights\.h5, last\.weights\.h5 both fit it.*--weights"):
        lstmext.load("relu.json")
    assert_matches("relu.json", model, weights="last.weights.h5")
    assert_matches(Path("relu.json").read_bytes(), model, weights=Path("last.weights.h5").read_bytes())
    assert "relu" in lstmext_command("inspect relu.json --weights best.weights.h5").output
    with pytest.raises(InputError, match="weights are for the JSON"):
        lstmext.load("best.weights.h5", weights="relu.json")


def test_weights_of_layers_with_other_names_do_not_fit():
    for name, activation in (("classifier", "softmax"), ("forecaster", None)):
        model = build([L.LSTM(4, name="lstm"), L.Dense(2, activation, name=name)], True)
        Path(f"{name}.json").write_text(model.to_json())
    model.save_weights("m.weights.h5")
    assert_matches("m.weights.h5", model)
    with pytest.raises(ModelError, match="no file of weights beside it fits it"):
        lstmext.load("classifier.json")


def test_named_weights_may_be_of_the_same_model_built_again():
    Path("m.json").write_text(net().to_json())
    (again := build([L.LSTM(4, activation="relu"), L.Dense(2, activation="sigmoid")], True)).save("again.h5")
    with pytest.raises(ModelError, match=r"no file of weights beside it fits it \(there is again\.h5\)"):
        lstmext.load("m.json")
    assert_matches("m.json", again, weights="again.h5")
    net(5).save_weights("wider.weights.h5")
    with pytest.raises(ModelError, match="shape"):
        lstmext.load("m.json", weights="wider.weights.h5")


def test_masks_that_depend_on_the_release_of_keras_3_are_refused():
    for layers, is_settled in (([L.LSTM(3)], True), ([lstm(), L.LSTM(3)], False)):
        Path("m.json").write_text((model := build([L.Masking(), *layers], False)).to_json())
        model.save_weights("m.weights.h5")
        if is_settled:
            assert_matches("m.json", model)
        else:
            with pytest.raises(ModelError, match="records no release"):
                lstmext.load("m.json")


def test_a_policy_from_stable_baselines():
    weights, policy = torch_weights(), io.BytesIO()
    torch.save({f"lstm_actor.{name}": torch.from_numpy(array) for name, array in weights.items()}, policy)
    with zipfile.ZipFile("ppo.zip", "w") as archive:
        archive.writestr("data", "{}")
        archive.writestr("policy.pth", policy.getvalue())
    x = normal(4, 5)
    np.testing.assert_array_equal(lstmext.load("ppo.zip")(x)[0], lstmext.LSTM.from_arrays(weights)(x)[0])


@pytest.mark.parametrize(("extra", "advice"), [("keras_metadata.pb", "tf_keras.models.load"), ("other", "TFSMLayer")])
def test_a_saved_model_is_given_its_way_out(extra, advice):
    Path("saved").mkdir()
    for name in ("saved_model.pb", extra):
        Path("saved", name).write_bytes(b"\x08\x01")
    for name in ("saved", "saved/saved_model.pb"):
        with pytest.raises(ModelError, match=rf"(?s)SavedModel.*{advice}.*\('saved'.*from_keras"):
            lstmext.load(name)


def test_nam_with_knobs():
    config = {"input_size": 3, "hidden_size": 2, "num_layers": 1}
    document = {"config": config | {"parametric": {"gain": {}, "tone": {}}}, "weights": normal(55).tolist()}
    with_knobs, plain = (
        lstmext.load(json.dumps({"architecture": kind} | document).encode()) for kind in ("CatLSTM", "LSTM")
    )
    np.testing.assert_equal(stored(with_knobs), stored(plain))

"""Finding each layer's weights and class in Keras's kinds of file."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from keras_models import (
    QUIET,
    TOKENS,
    L,
    X,
    assert_matches,
    build,
    keras,
    lstm,
    randomised,
    saved,
    torch,
    without_config,
)

import lstmext
from lstmext import ModelError

pytestmark = QUIET
CASES = Path(__file__).parents[1] / "data" / "cases"


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_archive(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("form", ["model.h5", "no config.h5", "model.keras", "model.weights.h5"])
def test_frozen_weights_keep_their_places(tmp_path, form):
    both = L.Bidirectional(lstm(), backward_layer=lstm(go_backwards=True, name="other"), name="forward_both")
    model = build([square := lstm(name="square"), both, head := L.Dense(2, name="head")], False)
    both.forward_layer.trainable = square.cell.kernel.trainable = head.kernel.trainable = False
    path = saved(model, tmp_path / form)
    assert_matches(without_config(path) if " " in form else path, model, select="square,forward_both,head")


def rename_weights(path, layer, rename):
    with h5py.File(path, "r+") as file:
        group = file["model_weights"][layer]
        names = {name: rename(number, name) for number, name in enumerate(group.attrs["weight_names"])}
        for old, new in names.items():
            group.move(old, new)
        group.attrs["weight_names"] = list(names.values())


def test_halves_are_told_apart_by_name_or_refused(tmp_path):
    model = build([both := L.Bidirectional(lstm(), name="both")], False)
    both.forward_layer.trainable = False
    path = saved(model, tmp_path / "model.h5")
    rename_weights(path, "both", lambda _, name: f"both/{name.split('/')[-1]}{'_1' * ('backward' in name)}:0")
    assert_matches(path, model)
    rename_weights(path, "both", lambda number, _: f"param_{number}")
    with pytest.raises(ModelError, match="do not tell forward from backward"):
        lstmext.load(path)


def test_a_list_of_names_may_be_cut_into_several_attributes(tmp_path):
    path = saved(model := build([lstm(), L.Dense(2)], False), tmp_path / "model.h5")
    with h5py.File(path, "r+") as file:
        attributes = file["model_weights"].attrs
        attributes["layer_names0"], attributes["layer_names1"] = ([name] for name in attributes.pop("layer_names"))
    assert_matches(path, model)


def test_keras_2_may_number_its_groups_in_twos(tmp_path):
    path = saved(model := build([lstm(), lstm(name="middle"), lstm(name="top")], False), tmp_path / "model.keras")
    members = members_of(path)
    with h5py.File(weights := io.BytesIO(members["model.weights.h5"]), "r+") as file:
        file["layers"].move("lstm_2", "lstm_4")
        file["layers"].move("lstm_1", "lstm_2")
        file.move("layers", "_layer_checkpoint_dependencies")
    metadata = json.dumps({"keras_version": "2.13.1"})
    write_archive(path, members | {"model.weights.h5": weights.getvalue(), "metadata.json": metadata})
    assert_matches(path, model)


def own_class(name, base, module="__main__"):
    return type(name, (base,), {"__module__": module})


def tanh(x):
    return 2 * x


OWN = {
    "layer": lambda: own_class("Dense", L.Dense)(2),
    "dropout": lambda: own_class("Dropout", L.Dropout)(0.5),
    "wrapped": lambda: L.TimeDistributed(own_class("Dense", L.Dense)(2)),
    "half": lambda: L.Bidirectional(lstm(), backward_layer=own_class("LSTM", L.LSTM)(4, **BACKWARD)),
    "cell": lambda: L.RNN(own_class("LSTMCell", L.LSTMCell)(4)),
    "function": lambda: L.Dense(2, tanh),
}
BACKWARD = {"return_sequences": True, "go_backwards": True}


@pytest.mark.parametrize("name", OWN)
def test_a_users_class_is_not_the_built_in_of_that_name(tmp_path, name):
    with pytest.raises(ModelError, match=r"(__main__\.\w+\)?|RNN|custom activation 'tanh') is not supported"):
        lstmext.load(saved(build([lstm(), OWN[name]()], False), tmp_path / "model.keras"))


@pytest.mark.parametrize("name", ["Dropout", "Dense"])
def test_a_users_class_in_a_legacy_file_is_told_by_its_weights_or_settings(tmp_path, name):
    members = {"build": lambda self, _: setattr(self, "gain", self.add_weight((4,))), "call": lambda self, x: x}
    with pytest.raises(ModelError, match="a class of your own"):
        lstmext.load(saved(build([lstm(), type(name, (L.Layer,), members)()], False), tmp_path / "model.h5"))


def test_weights_alone_record_a_users_class(tmp_path):
    path = saved(build([lstm(), own_class("Scaled", L.Dense)(2)], False), tmp_path / "model.weights.h5")
    with pytest.raises(ModelError, match="its class, scaled, is not supported"):
        lstmext.load(path, select="lstm,scaled")


class Model(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.core, self.out, self.dense = lstm(), L.Dense(3), L.Dense(2)

    def call(self, x):
        return self.dense(self.out(self.core(x)))


def test_a_subclass_named_model_is_weights_alone(tmp_path):
    (model := Model())(X)
    path = saved(randomised(model), tmp_path / "model.keras")
    assert_matches(path, model, select="core,layers.dense,dense")


def test_a_subclass_named_sequential_is_not_run_whole(tmp_path):
    model = own_class("Sequential", keras.Sequential)([keras.Input((6, 4)), lstm(), L.Dense(2)])
    with pytest.raises(ModelError, match="does not record how its layers connect"):
        lstmext.load(saved(model, tmp_path / "model.keras"))


@pytest.mark.parametrize("form", ["model.keras", "model.h5"])
def test_lora(tmp_path, form):
    model = build([table := L.Embedding(9, 4), lstm(), head := L.Dense(3)], False)
    table.enable_lora(2)
    head.enable_lora(2, lora_alpha=3)
    assert_matches(saved(randomised(model), tmp_path / form), model, TOKENS)


@pytest.mark.parametrize("form", ["model.keras", "model.weights.h5"])
def test_bfloat16(tmp_path, form):
    def network(dtype):  # PyTorch can't make an orthogonal matrix in bfloat16
        return build(
            [lstm(dtype=dtype, name="core", recurrent_initializer="zeros"), L.Dense(2, dtype=dtype, name="head")], False
        )

    narrow, wide = network("bfloat16"), network("float32")
    wide.set_weights([weight.astype(np.float32) for weight in narrow.get_weights()])
    assert_matches(saved(narrow, tmp_path / form), wide, select="core,head")


def test_a_weight_may_look_like_the_end_of_a_zip_file(tmp_path):
    model = build([lstm(), head := L.Dense(8)], False)
    head.bias.assign(np.frombuffer(b"PK\x05\x06" + bytes(28), np.float32).copy())
    assert_matches(saved(model, tmp_path / "model.h5"), model)

    module = torch.nn.LSTM(4, 8, batch_first=True)
    module.bias_hh_l0.data[:8] = head.bias.value.detach()
    module.bias_hh_l0.data[3] = 1  # as the size of a zip's directory, this is impossible
    torch.save(module.state_dict(), path := tmp_path / "model.pt", _use_new_zipfile_serialization=False)
    y = lstmext.load(path, batch_first=True)(X)[0]
    np.testing.assert_allclose(y, module(torch.from_numpy(X))[0].detach(), atol=1e-6)


def test_an_array_that_was_never_written_is_not_made_up(tmp_path):
    path = saved(build([lstm()], False), tmp_path / "model.weights.h5")
    with h5py.File(path, "r+") as file:
        del file["layers/lstm/cell/vars/0"]
        file.create_dataset("layers/lstm/cell/vars/0", (10**6, 16), "f4", maxshape=(None, 16))
    with pytest.raises(ModelError, match="never written"):
        lstmext.load(path)


@pytest.fixture
def sharded(tmp_path):
    """The bias is alone in the second shard."""
    model = build([lstm()], False)
    model.save_weights(tmp_path / "model.weights.json", max_shard_size=520 / 2**30)
    return model, *sorted(tmp_path.glob("*.h5"))


def test_any_shard_loads_the_whole(sharded):
    model, first, second = sharded
    assert_matches(first, model)
    assert_matches(second, model)


def test_a_part_of_the_shards_is_refused(sharded, tmp_path):
    _, first, second = sharded
    second.rename(aside := tmp_path / "aside")
    with pytest.raises(ModelError, match=f"missing: {second.name}"):
        lstmext.load(first)
    shutil.copy(first, second)
    with pytest.raises(ModelError, match="different saves"):
        lstmext.load(first)
    aside.replace(second)
    (tmp_path / "model.weights.json").unlink()
    for shard in (first, second):
        with pytest.raises(ModelError, match=r"one shard.*model\.weights\.json"):
            lstmext.load(shard)


def test_a_numbered_checkpoint_is_no_shard(tmp_path):
    assert_matches(saved(model := build([lstm()], False), tmp_path / "epoch_00012.weights.h5"), model)


def test_shards_inside_an_archive(sharded, tmp_path):
    model, first, second = sharded
    members = members_of(path := saved(model, tmp_path / "model.keras"))
    del members["model.weights.h5"]
    members |= {file.name: file.read_bytes() for file in (first, tmp_path / "model.weights.json")}
    write_archive(path, members)
    with pytest.raises(ModelError, match=f"missing: {second.name}"):
        lstmext.load(path)
    write_archive(path, members | {second.name: second.read_bytes()})
    assert_matches(path, model)


@pytest.mark.parametrize(
    ("version", "is_hard"),
    [("2.1.6-tf", True), ("2.2.4", True), (None, True), ("2.2.4-tf", False), ("2.2.4-tf", True), ("2.3.0", False)],
)
def test_the_default_gate_follows_the_version(tmp_path, version, is_hard):
    case = CASES / "keras2_hard_sigmoid"
    path = without_config(shutil.copy(case / "model.h5", tmp_path))
    with h5py.File(path, "r+") as file:
        del file.attrs["keras_version"]
        file.attrs.update({"keras_version": version} if version else {})
    select = None
    if version == "2.2.4-tf":  # TensorFlow 1 and 2 both write this
        with pytest.raises(ModelError, match=r"as in (\S+):recurrent_activation=sigmoid") as refusal:
            lstmext.load(path)
        select = str(refusal.value).split()[-1].replace("sigmoid", "hard_sigmoid" if is_hard else "sigmoid")
    y = lstmext.load(path, select=select)(np.load(case / "input.npz")["x"])[0]
    assert np.allclose(y, np.load(case / "expected.npz")["y"], atol=2e-5) == is_hard

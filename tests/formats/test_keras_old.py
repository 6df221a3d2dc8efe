"""Keras 1 and CuDNN files, changed by hand from those that the cases hold. No framework is needed."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest

import lstmext
from lstmext import ModelError

CASES = Path(__file__).parents[1] / "data" / "cases"


def copied(case, folder):
    """Its file, input and output."""
    path = shutil.copy(CASES / case / "model.h5", folder)
    return path, np.load(CASES / case / "input.npz")["x"], np.load(CASES / case / "expected.npz")["y"]


def assert_gives(path, x, y, **options):
    np.testing.assert_allclose(lstmext.load(path, **options)(x)[0], y, atol=2e-6)


@contextmanager
def layers_of(path):
    with h5py.File(path, "r+") as file:
        model = json.loads(file.attrs["model_config"])
        yield model["config"]
        file.attrs["model_config"] = json.dumps(model)


def first(layers, kind):
    return next(layer["config"] for layer in layers if layer["class_name"] == kind)


def keep_weights_alone(path, version=None):
    """Gives the names of the layers that have any."""
    with h5py.File(path, "r+") as file:
        file.attrs.clear()
        file.attrs.update({"keras_version": version} if version else {})
        group = file["model_weights"]
        return [name for name in group.attrs["layer_names"].astype(str) if len(group[name])]


def merge(mode, branches, mode_type="raw"):
    branches = [{"class_name": "Sequential", "config": layers} for layers in branches]
    config = {"name": "merge", "mode": mode, "mode_type": mode_type, "concat_axis": -1, "dot_axes": [1, 1]}
    return {"class_name": "Merge", "config": config | {"layers": branches}}


@pytest.mark.parametrize("rename", ["param_{number}", "Variable_{number}:0", "{name}_3:0"])
def test_arrays_may_be_nameless_or_renumbered(tmp_path, rename):
    path, x, y = copied("keras1_cells", tmp_path)
    with h5py.File(path, "r+") as file:
        for group in file["model_weights"].values():
            old = group.attrs["weight_names"].astype(str)
            new = [rename.format(number=number, name=name.removesuffix(":0")) for number, name in enumerate(old)]
            for pair in zip(old, new, strict=True):
                group.move(*pair)
            group.attrs["weight_names"] = new
    assert_gives(path, x, y)


@pytest.mark.parametrize(("case", "count"), [("keras1_cells", 2), ("keras1_joined_gates", 3), ("keras1_masked", 2)])
def test_weights_alone_run_as_in_the_whole_model(tmp_path, case, count):
    path, x, _ = copied(case, tmp_path)
    select, x = ",".join(keep_weights_alone(path)[:count]), x + 1 * (x == 0)  # so that no step is hidden
    assert_gives(path, x, lstmext.load(CASES / case / "model.h5", select=select)(x)[0], select=select)


def test_cudnn_weights_alone_have_sigmoid_gates_in_any_version(tmp_path):
    path, x, _ = copied("keras2_cudnn", tmp_path)
    select = ",".join(keep_weights_alone(path, "2.1.5")[:2])
    assert_gives(path, x, lstmext.load(CASES / "keras2_cudnn" / "model.h5", select=select)(x)[0], select=select)


def test_a_norm_among_weights_alone_is_refused(tmp_path):
    path, _, _ = copied("keras1_windows", tmp_path)
    with pytest.raises(ModelError, match="BatchNormalization changed during Keras 1"):
        lstmext.load(path, select=",".join(keep_weights_alone(path)[3:5]))


@pytest.mark.parametrize(
    ("mode", "join"),
    [
        ("sum", np.add),
        ("mul", np.multiply),
        ("max", np.maximum),
        ("ave", lambda a, b: (a + b) / 2),
        ("concat", lambda a, b: np.hstack([a, b])),
        ("dot", lambda a, b: (a * b).sum(1, keepdims=True)),
    ],
)
def test_a_sequential_may_start_with_a_merge_of_others(tmp_path, mode, join):
    path, x, y = copied("keras1_joined_gates", tmp_path)
    other = {"class_name": "Activation", "config": {"name": "b", "activation": "tanh", "batch_input_shape": [None, 2]}}
    with layers_of(path) as layers:
        layers[:] = [merge(mode, [layers[:], [other]])]
    assert_gives(path, (x, x[:, 2, :2]), join(y, np.tanh(x[:, 2, :2])))


@pytest.mark.parametrize(("mode", "mode_type", "named"), [("cos", "raw", "cos"), ("sum", "function", "a function")])
def test_other_merges_are_refused(tmp_path, mode, mode_type, named):
    path, _, _ = copied("keras1_joined_gates", tmp_path)
    with layers_of(path) as layers:
        layers[:] = [merge(mode, [layers[:], layers[:]], mode_type)]
    with pytest.raises(ModelError, match=f"Merge by {named} is not supported"):
        lstmext.load(path)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("BatchNormalization", {"mode": 1}, "mode=1"),
        ("BatchNormalization", {"mode": 2}, "mode=2"),
        ("MaxPooling1D", {"border_mode": "same"}, "MaxPooling1D with backend='theano'"),
    ],
)
def test_settings_that_we_do_not_run_are_named(tmp_path, kind, change, message):
    path, _, _ = copied("keras1_theano_windows", tmp_path)
    with layers_of(path) as layers:
        first(layers, kind).update(change)
    with pytest.raises(ModelError, match=message):
        lstmext.load(path)


def test_an_attribute_of_a_graph_node_is_never_ignored(tmp_path):
    path = copied("keras2_graph_operations", tmp_path)[0]
    with layers_of(path) as model:
        first(model["layers"], "TensorFlowOpLayer")["node_def"].setdefault("attr", {})["exclusive"] = {"b": True}
    with pytest.raises(ModelError, match="called with exclusive"):
        lstmext.load(path)

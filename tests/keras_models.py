"""Builds Keras 3 models, run on PyTorch. Importing this skips a test module where they are missing."""

import json
import os
import zipfile

import h5py
import numpy as np
import pytest

import lstmext

from builders import normal

REASON = "these export fresh models from Keras; make frameworks installs it"
os.environ["KERAS_BACKEND"] = "torch"
torch = pytest.importorskip("torch", reason=REASON)
keras = pytest.importorskip("keras", reason=REASON)
L, ops = keras.layers, keras.ops
QUIET = pytest.mark.filterwarnings("ignore:::keras", "ignore::DeprecationWarning")

HIDDEN_STEPS = np.array([[1, 0, 0, 1, 0, 0], [0, 0, 0, 0, 1, 1], [0] * 6], bool)
X = np.where(HIDDEN_STEPS[..., None], np.float32(0), normal(3, 6, 4))
TOKENS = np.where(HIDDEN_STEPS, 0, np.arange(18).reshape(3, 6) % 8 + 1)


def lstm(units=4, **options):
    return L.LSTM(units, return_sequences=True, **options)


def build(layers, functional):
    source = keras.Input((None,), dtype="int32") if isinstance(layers[0], L.Embedding) else keras.Input((6, 4))
    if not functional:
        return randomised(keras.Sequential([source, *layers]))
    return randomised(keras.Model(source, through(source, *layers)))


def through(x, *layers):
    for layer in layers:
        x = layer(x)
    return x


def connected(shapes, connect):
    """A shape that starts with "tokens" is an input of those."""
    xs = [keras.Input(shape[1:], dtype="int32") if shape[0] == "tokens" else keras.Input(shape) for shape in shapes]
    return randomised(keras.Model(xs if len(xs) > 1 else xs[0], connect(*xs)))


def randomised(model):
    rng = np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(rng.uniform(-0.6, 0.6, weight.shape) + ("variance" in weight.name))
    for layer in model.layers:
        if isinstance(layer, L.Normalization):
            layer.finalize_state()
    return model


def predict(model, x):
    return keras.tree.map_structure(lambda tensor: tensor.detach().numpy(), model(x))


def assert_matches(path, model, x=X, **options):
    np.testing.assert_allclose(lstmext.load(path, **options)(x)[0], predict(model, x), atol=2e-6, strict=True)


def inputs_for(model):
    """Five rows, in which some steps are all 0 or all 1, in other places for each input. The last row is all 0."""
    rng, xs = np.random.default_rng(1), []
    for source in model.inputs:
        shape = (5, *source.shape[1:])
        x = rng.integers(2, 9, shape) if "int" in str(source.dtype) else rng.normal(size=shape).astype(np.float32)
        kinds = rng.integers(0, 5, shape[:2])
        x[kinds == 0], x[kinds == 1], x[-1] = 0, 1, 0
        xs.append(x)
    return xs


def assert_same(model, paths):
    xs = inputs_for(model)
    wanted = keras.tree.flatten(predict(model, xs if len(xs) > 1 else xs[0]))
    for path in paths:
        y = lstmext.load(path)(tuple(xs) if len(xs) > 1 else xs[0])[0]
        for got, want in zip(y if isinstance(y, tuple) else [y], wanted, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5, rtol=1e-5, strict=True)


def saved(model, path):
    (model.save_weights if path.name.endswith(".weights.h5") else model.save)(path)
    return path


def from_release(version, path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"metadata.json": json.dumps({"keras_version": version})}).items():
            archive.writestr(name, data)
    return path


def without_config(path):
    with h5py.File(path, "r+") as file:
        del file.attrs["model_config"]
    return path

"""Builds Keras 3 models, run on PyTorch. Importing this skips a test module where they are missing."""

import os

import h5py
import numpy as np
import pytest

import lstmext

from builders import normal

REASON = "these export fresh models from Keras; make frameworks installs it"
os.environ["KERAS_BACKEND"] = "torch"
torch = pytest.importorskip("torch", reason=REASON)
keras = pytest.importorskip("keras", reason=REASON)
L = keras.layers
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
    y = source
    for layer in layers:
        y = layer(y)
    return randomised(keras.Model(source, y))


def randomised(model):
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(-0.6, 0.6, weight.shape) for weight in model.get_weights()])
    return model


def predict(model, x):
    return keras.tree.map_structure(lambda tensor: tensor.detach().numpy(), model(x))


def assert_matches(path, model, x=X, **options):
    np.testing.assert_allclose(lstmext.load(path, **options)(x)[0], predict(model, x), atol=2e-6, strict=True)


def saved(model, path):
    (model.save_weights if path.name.endswith(".weights.h5") else model.save)(path)
    return path


def without_config(path):
    with h5py.File(path, "r+") as file:
        del file.attrs["model_config"]
    return path

"""Dense, Embedding, Masking, activations, and the layers that act only in training."""

from __future__ import annotations

import reprlib
from dataclasses import replace
from functools import partial

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.keras import activations, arithmetic, logic, masks
from lstmext.formats.keras.activations import Function, applied
from lstmext.formats.keras.files.config import layer_of, release
from lstmext.formats.keras.layers.settings import Apply, Readers, Reading, Use, ending_mask, unsupported
from lstmext.formats.keras.shaping import expanded
from lstmext.formats.keras.tensors import Tensor, as_tokens
from lstmext.ir.stages import Activation, Dense, Embedding, Flatten

WITHOUT_EFFECT = (
    *("InputLayer", "Identity", "ActivityRegularization", "Dropout", "SpatialDropout1D", "SpatialDropout2D"),
    *("AlphaDropout", "GaussianDropout", "GaussianNoise"),
)
_RECTIFIERS = ("ReLU", "LeakyReLU", "ELU", "ThresholdedReLU")
_HIDDEN_SCORE = -1e9  # what Keras gives a softmax for a hidden element


def activation(reading: Reading, key: str = "activation") -> Function:
    name = reading.get(key)
    if isinstance(name, dict):
        if name["class_name"] in _RECTIFIERS and (layer := layer_of(name)).kind in _RECTIFIERS:
            function = _rectifier(inner := Reading(layer, reading.version))
            inner.finish()
            return function
        # A function or an object that is not among Keras's activations, whatever it is called.
        raise unsupported(f"the custom activation {reprlib.repr(name.get('registered_name') or name['class_name'])}")
    if (found := activations.named(name, reading.version)) is None:
        raise unsupported(f"the activation {name!r}")
    return found


def _rectifier(reading: Reading) -> Function:
    match reading.layer.kind:
        case "ReLU":
            slope, threshold = reading.get("negative_slope", 0.0), reading.get("threshold", 0.0)
            return activations.rectifier(slope, reading.get("max_value", None), threshold)
        case "LeakyReLU":
            slope = reading.get("alpha" if "alpha" in reading.layer.config else "negative_slope")
            return Activation("leaky_relu", float(slope))
        case "ELU":
            is_optional = release(reading.version) >= (3,)  # which may save only the arguments that were passed
            return Activation("elu", float(reading.get("alpha", 1.0) if is_optional else reading.get("alpha")))
    return Activation("thresholded_relu", float(reading.get("theta")))


def _activation_layer(reading: Reading) -> Apply:
    function = _rectifier(reading) if reading.layer.kind in _RECTIFIERS else activation(reading)
    return reading.passing_mask(partial(applied, function))


def _prelu(reading: Reading) -> Apply:
    reading.get("shared_axes")  # along which the slopes have size 1
    reading.expect("alpha")
    slopes = reading.take("alpha")
    return reading.passing_mask(lambda x: arithmetic.join("prelu", x, slopes))


def _softmax(reading: Reading) -> Apply:
    axis, version = reading.single("axis"), release(reading.version)
    reading.get("robust_masking", None)  # which changes only rounding
    if not isinstance(axis, int):
        raise unsupported(f"Softmax with axis={axis}")

    def apply(use: Use) -> list[Tensor]:
        x, mask = use.x, masks.certain(use.mask) if version >= (2, 4) else None
        if mask and (mask.rank != x.rank or not mask.is_boolean):
            raise ModelError("Keras applies a mask here that is not a truth value for each score; use an Activation")
        y = arithmetic.softmax(logic.where(mask, x, _HIDDEN_SCORE) if mask else x, axis)
        y = logic.where(mask, y) if mask and version >= (3, 10) else y
        return [replace(y, mask=use.mask_passed(reading.version))]

    return apply


def _dense(reading: Reading) -> Apply:
    function, has_bias = activation(reading), bool(reading.get("use_bias"))
    reading.expect_with_lora("kernel", *["bias"] * has_bias)
    weights = reading.take("kernel", ("inputs", "units")).T
    bias, reading.width = reading.take("bias", weights.shape[:1]) if has_bias else None, weights.shape[1]
    return reading.passing_mask(lambda x: applied(function, arithmetic.along(x, -1, partial(Dense, weights, bias))))


def _embedding(reading: Reading) -> Apply:
    reading.expect_with_lora("embeddings")
    stage, hides_zero = Embedding(reading.take("embeddings", ("tokens", "width"))), reading.get("mask_zero", False)

    def looked_up(tokens: Tensor, y: Tensor) -> Tensor:
        is_one_id = tokens.time is None and tokens.steps == 1
        return replace(y, node=y.network.add(Flatten(1), y.node)) if is_one_id else y

    def apply(use: Use) -> list[Tensor]:
        x, width = as_tokens(use.x), stage.table.shape[1]
        y = x.then(stage).viewed(np.broadcast_to(np.arange(width), (*x.index.shape, width)))
        return [replace(looked_up(x, y), mask=looked_up(x, logic.truth(x)) if hides_zero else None)]

    return apply


def _masking(reading: Reading) -> Apply:
    value = float(reading.get("mask_value"))

    def apply(use: Use) -> list[Tensor]:
        mask = logic.any_of(logic.differs(use.x, value), -1)
        return [replace(logic.where(expanded(mask, -1), use.x) if value else use.x, mask=mask)]

    return apply


def _without_effect(reading: Reading) -> Apply:
    for key in ("rate", "noise_shape", "stddev", "l1", "l2", "data_format"):
        reading.get(key, None)
    is_copy = reading.layer.kind == "Identity" and release(reading.version) < (3,)
    return (ending_mask if is_copy else reading.passing_mask)(lambda x: x)


READERS: Readers = {
    "Dense": _dense,
    "Embedding": _embedding,
    "Masking": _masking,
    "Softmax": _softmax,
    "PReLU": _prelu,
    **dict.fromkeys(("Activation", *_RECTIFIERS), _activation_layer),
    **dict.fromkeys(WITHOUT_EFFECT, _without_effect),
}

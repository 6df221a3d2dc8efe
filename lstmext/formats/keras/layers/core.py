"""Dense, Embedding, Masking, activations, and the layers that act only in training."""

from __future__ import annotations

import reprlib
from functools import partial

from lstmext.errors import ModelError
from lstmext.formats.keras import activations, masks
from lstmext.formats.keras.activations import ActivationFunction, applied
from lstmext.formats.keras.arguments import integers
from lstmext.formats.keras.calls import Forward, LayerCall
from lstmext.formats.keras.files.config import layer_of, release
from lstmext.formats.keras.layers.settings import Readers, Settings, ending_mask, unsupported
from lstmext.formats.keras.masks import KerasTensor
from lstmext.formats.trace.ops import logic
from lstmext.formats.trace.ops.elementwise import combine, not_equal
from lstmext.formats.trace.ops.stagewise import apply_stage
from lstmext.formats.trace.tensors import constant
from lstmext.ir.stages import Activation, Dense, Embedding

WITHOUT_EFFECT = (
    *("InputLayer", "Identity", "ActivityRegularization", "Dropout", "SpatialDropout1D", "SpatialDropout2D"),
    *("SpatialDropout3D", "AlphaDropout", "GaussianDropout", "GaussianNoise"),
)
_RECTIFIERS = ("ReLU", "LeakyReLU", "ELU", "ThresholdedReLU")
MASKED_SCORE = constant(-1e9)  # Keras gives a softmax this in place of a masked element.


def activation(settings: Settings, key: str = "activation") -> ActivationFunction:
    name = settings.get(key)
    if isinstance(name, dict):
        if name.get("class_name") in _RECTIFIERS and (layer := layer_of(name)).kind in _RECTIFIERS:
            function = _rectifier(inner := Settings(layer, settings.version))
            inner.finish()
            return function
        # A function or an object that is not among Keras's activations, whatever it is called.
        raise unsupported(
            f"the custom activation {reprlib.repr(name.get('registered_name') or name.get('class_name'))}"
        )
    if (found := activations.named(str(name), settings.version)) is None:
        raise unsupported(f"the activation {name!r}")
    return found


def _rectifier(settings: Settings) -> ActivationFunction:
    match settings.layer.kind:
        case "ReLU":
            slope, threshold = settings.number("negative_slope", 0.0), settings.number("threshold", 0.0)
            most = None if settings.get("max_value", None) is None else settings.number("max_value")
            return activations.rectifier(slope, most, threshold)
        case "LeakyReLU":
            slope = settings.number("alpha" if "alpha" in settings.layer.config else "negative_slope")
            return Activation("leaky_relu", slope)
        case "ELU":
            is_optional = release(settings.version) >= (3,)  # Keras 3 may save only what was passed.
            return Activation("elu", settings.number("alpha", 1.0) if is_optional else settings.number("alpha"))
    return Activation("thresholded_relu", settings.number("theta"))


def _activation_layer(settings: Settings) -> Forward:
    function = _rectifier(settings) if settings.layer.kind in _RECTIFIERS else activation(settings)
    return settings.passing_mask(partial(applied, function))


def _prelu(settings: Settings) -> Forward:
    settings.get("shared_axes")  # The slopes have size 1 along these.
    settings.expect("alpha")
    slopes = settings.take("alpha")
    return settings.passing_mask(lambda x: combine("prelu", x, constant(slopes)))


def _softmax(settings: Settings) -> Forward:
    axes, version = integers(settings.get("axis")), release(settings.version)
    settings.get("robust_masking", None)  # It changes only rounding.

    def forward(call: LayerCall) -> list[KerasTensor]:
        x, mask = call.x, masks.certain(call.mask) if version >= (2, 4) else None
        if mask and (mask.ndim != x.ndim or not masks.is_boolean(mask)):
            raise ModelError("Keras applies a mask here that is not a truth value for each score; use an Activation")
        y = activations.softmax(logic.where(mask, x, MASKED_SCORE) if mask else x, axes)
        y = combine("where", y, mask) if mask and version >= (3, 10) else y
        return [KerasTensor(y, call.mask_passed(settings.version))]

    return forward


def _dense(settings: Settings) -> Forward:
    function, has_bias = activation(settings), bool(settings.get("use_bias"))
    settings.expect_with_lora("kernel", *["bias"] * has_bias)
    weights = settings.take("kernel", ("inputs", "units")).T
    stage = Dense(weights, settings.take("bias", weights.shape[:1]) if has_bias else None)
    settings.width = stage.inputs
    return settings.passing_mask(lambda x: applied(function, apply_stage(x, stage, [-1])))


def _embedding(settings: Settings) -> Forward:
    settings.expect_with_lora("embeddings")
    stage, masks_zero = Embedding(settings.take("embeddings", ("tokens", "width"))), settings.get("mask_zero", False)

    def forward(call: LayerCall) -> list[KerasTensor]:
        y = apply_stage(call.context.as_tokens(call.x), stage)
        return [KerasTensor(y, masks.truth(call.x) if masks_zero else None)]  # Keras masks before it rounds.

    return forward


def _masking(settings: Settings) -> Forward:
    value = settings.number("mask_value")

    def forward(call: LayerCall) -> list[KerasTensor]:
        mask = masks.reduced("max", not_equal(call.x, constant(value)), [-1])
        return [KerasTensor(combine("where", call.x, mask.unsqueeze([-1])) if value else call.x, mask)]

    return forward


def _without_effect(settings: Settings) -> Forward:
    for key in ("rate", "noise_shape", "stddev", "l1", "l2", "data_format"):
        settings.get(key, None)
    is_copy = settings.layer.kind == "Identity" and release(settings.version) < (3,)
    return (ending_mask if is_copy else settings.passing_mask)(lambda x: x)


READERS: Readers = {
    "Dense": _dense,
    "Embedding": _embedding,
    "Masking": _masking,
    "Softmax": _softmax,
    "PReLU": _prelu,
    **dict.fromkeys(("Activation", *_RECTIFIERS), _activation_layer),
    **dict.fromkeys(WITHOUT_EFFECT, _without_effect),
}

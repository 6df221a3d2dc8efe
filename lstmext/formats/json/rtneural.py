"""RTNeural's list of layers, in Keras's shapes and gate order, and the skip and gains that AIDA-X adds."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lstmext import limits
from lstmext.arrays import Array, real_array
from lstmext.errors import ModelError, listed, located
from lstmext.formats.common.entries import entry
from lstmext.formats.common.gru import resetting_after
from lstmext.formats.common.selection import BUILT_IN
from lstmext.formats.json.parts import Link, Slopes, effect, selected
from lstmext.ir.fields import Shape, check_count, check_number, weight
from lstmext.ir.spec import Spec
from lstmext.ir.stages import Cell, Convolution, Dense, Recurrent, Scale, Window

JsonLayer = Mapping[str, Any]
_ACTIVATIONS = ("tanh", "relu", "sigmoid", "softmax", "elu")


def read(document: Mapping[str, Any], select: str | None) -> Spec:
    limits.check("the number of layers", len(layers := entry(document, "layers", list)), limits.MOST_STAGES)
    parts = {}
    for number, layer in enumerate(layers):
        with located(f"layer{number} ({entry(layer, 'type', str)})"):
            parts[f"layer{number}"] = _stages(layer)
    if select is not None:
        return effect(selected(parts, select))
    check_count("in_skip", skip := int(_number(document, "in_skip")), 0, 1)
    # A gain of 0 dB is still a weight, so that such models can share generated code.
    has_gains = "in_gain" in document or "out_gain" in document
    gains = (_factor(document, "in_gain"), _factor(document, "out_gain")) if has_gains else None
    return effect(selected(parts, None), skip, gains)


def _number(document: Mapping[str, Any], name: str) -> float:
    check_number(name, value := document.get(name) or 0)
    return float(value)


def _factor(document: Mapping[str, Any], name: str) -> float:
    return float(10 ** (min(_number(document, name), 1000) / 20))  # Far louder gains fail the check of weights.


def _stages(layer: JsonLayer) -> list[Link]:
    if layer["type"] not in _READERS:
        raise ModelError(f"this kind of layer is not supported; those that are: {listed(_READERS)}")
    stages, activation = _READERS[layer["type"]](layer), layer.get("activation")
    if stages and isinstance(stages[0], Recurrent):
        if activation and activation != "tanh":
            raise ModelError(f"it was trained with {activation}, but RTNeural would run it with tanh")
    elif activation:
        if activation not in _ACTIVATIONS:
            raise ModelError(f"its activation is {activation}, but must be one of {listed(_ACTIVATIONS)}")
        stages.append(BUILT_IN[activation])
    return stages


def _weights(layer: JsonLayer, **shapes: Shape) -> list[Array]:
    """Read a layer's arrays in the order of `shapes`. Those that come last may be absent."""
    if not 0 < len(arrays := entry(layer, "weights", list)) <= len(shapes):
        raise ModelError(f"it has {len(arrays)} arrays of weights, but takes {listed(shapes)}")
    found = zip(shapes.items(), arrays, strict=False)
    return [weight(name, values, shape).astype(float) for (name, shape), values in found]


def _dense(layer: JsonLayer) -> list[Link]:
    kernel, *bias = _weights(layer, kernel=("inputs", "outputs"), bias=("outputs",))
    return [Dense(kernel.T, bias[0] if bias else None)]


def _lstm(layer: JsonLayer) -> list[Link]:
    kernel, recurrent, *bias = _weights(layer, kernel=("inputs", "4H"), recurrent=("H", "4H"), bias=("4H",))
    return [Recurrent((Cell(kernel.T, recurrent.T, bias[0] if bias else np.zeros(kernel.shape[1])),))]


def _gru(layer: JsonLayer) -> list[Link]:
    kernel, recurrent, *biases = _weights(layer, kernel=("inputs", "3H"), recurrent=("H", "3H"), bias=(2, "3H"))
    first, second = biases[0] if biases else np.zeros((2, kernel.shape[1]))
    return [Recurrent((resetting_after(Cell(kernel.T, recurrent.T, first), first, second),))]


def _convolution(layer: JsonLayer) -> list[Link]:
    """RTNeural's convolution is always causal."""
    if layer.get("groups", 1) != 1:
        raise ModelError("a convolution in groups is not supported")
    kernel, *bias = _weights(layer, kernel=("size", "inputs", "outputs"), bias=("outputs",))
    dilations = real_array("dilation", entry(layer, "dilation"), ModelError).ravel()
    dilation = int(weight("dilation", dilations, ("axes",))[-1])
    window = Window(len(kernel), dilation=dilation, before=(len(kernel) - 1) * dilation)
    return [Convolution(kernel.transpose(2, 0, 1), bias[0] if bias else None, window)]


def _batch_norm(layer: JsonLayer) -> list[Link]:
    arrays = weight("weights", entry(layer, "weights"), ("arrays", "features"))
    if len(arrays) not in (2, 4):
        raise ModelError(f"it has {len(arrays)} arrays of weights, but takes a mean and a variance, or four")
    gamma, beta = arrays[:2] if len(arrays) == 4 else (1, None)
    mean, variance = arrays[-2:].astype(float)
    with np.errstate(all="ignore"):
        return [
            Scale(
                weight("its scale", gamma / np.sqrt(variance + entry(layer, "epsilon", int | float)), mean.shape),
                beta,
                mean,
            )
        ]


def _prelu(layer: JsonLayer) -> list[Link]:
    return [Slopes(real_array("weights", entry(layer, "weights"), ModelError).ravel())]


_READERS: dict[str, Callable[[JsonLayer], list[Link]]] = {
    "dense": _dense,
    "time-distributed-dense": _dense,
    "lstm": _lstm,
    "gru": _gru,
    "conv1d": _convolution,
    "batchnorm": _batch_norm,
    "prelu": _prelu,
    "activation": lambda layer: [],
}

"""The layers that scale or normalise features."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.keras import arithmetic
from lstmext.formats.keras.files.config import release
from lstmext.formats.keras.layers.settings import Apply, Readers, Reading, ending_mask, unsupported
from lstmext.formats.keras.tensors import Tensor, as_vector
from lstmext.ir.stages import LayerNorm

_LEAST_DEVIATION = 1e-7  # Keras's epsilon()


def _feature_axes(reading: Reading, x: Tensor, axis: Any) -> list[int]:
    axes = x.axes(axis)
    if x.time in axes and x.rank > 2 and x.steps != 1:
        raise unsupported(f"{reading.layer.kind} over time")
    return axes


def _scaling(reading: Reading, axis: Any, **parts: Array) -> Callable[[Tensor], Tensor]:
    """The parts are all of one shape, which is that of the axes, or broadcasts to it."""
    sizes = next(iter(parts.values())).shape
    reading.width = sizes[0] if len(sizes) == 1 and sizes[0] > 1 else None

    def apply(x: Tensor) -> Tensor:
        axes = _feature_axes(reading, x, axis)
        placed = dict(zip(reversed(axes), reversed(sizes), strict=False))
        fits = all(size in (1, x.size(each)) for each, size in placed.items())
        if not fits or math.prod(placed.values()) != math.prod(sizes):
            raise ModelError(f"its weights have the shape {sizes}, but it is given {tuple(map(x.size, axes))}")
        return arithmetic.scaled(x, tuple(placed.get(each, 1) for each in range(x.rank)), **parts)

    return apply


def _gains(reading: Reading) -> list[str]:
    for key in ("renorm", "rms_scaling"):  # each has other weights
        if reading.get(key, False):
            raise unsupported(f"{reading.layer.kind} with {key}=True")
    return ["gamma"] * bool(reading.get("scale")) + ["beta"] * bool(reading.get("center"))


def _batch_normalization(reading: Reading) -> Apply:
    reading.expect(*(gains := _gains(reading)), "moving_mean", "moving_variance")
    mean = reading.take("moving_mean")
    variance = reading.take("moving_variance", mean.shape).astype(np.float64) + reading.get("epsilon")
    if variance.min() <= 0:
        raise ModelError("its moving variance is not positive")
    scale = (reading.take("gamma", mean.shape) if "gamma" in gains else 1) / np.sqrt(variance)
    shift = {"shift": reading.take("beta", mean.shape)} if "beta" in gains else {}
    return reading.passing_mask(_scaling(reading, reading.get("axis"), centre=mean, scale=scale, **shift))


def _since_keras_3_passing_mask(reading: Reading, function: Callable[[Tensor], Tensor]) -> Apply:
    return reading.passing_mask(function) if release(reading.version) >= (3,) else ending_mask(function)


def _normalization(reading: Reading) -> Apply:
    mean, variance = reading.get("mean", None), reading.get("variance", None)
    if mean is None:
        reading.expect("mean", "variance", "count")
        mean, variance = reading.take("mean"), reading.take("variance")
    mean, variance = np.broadcast_arrays(arithmetic.array_of(mean), arithmetic.array_of(variance))
    if variance.min() < 0:
        raise ModelError("its variance is negative")
    deviation, axis = np.maximum(np.sqrt(variance, dtype=np.float64), _LEAST_DEVIATION), reading.get("axis")
    parts = (
        {"scale": deviation, "shift": mean}
        if reading.get("invert", False)
        else {"centre": mean, "scale": 1 / deviation}
    )
    return _since_keras_3_passing_mask(reading, _scaling(reading, [] if axis is None else axis, **parts))


def _rescaling(reading: Reading) -> Apply:
    scale, shift = np.broadcast_arrays(*(arithmetic.array_of(reading.get(key)) for key in ("scale", "offset")))
    return _since_keras_3_passing_mask(reading, lambda x: arithmetic.scaled(x, scale.shape, scale=scale, shift=shift))


def _layer_normalization(reading: Reading) -> Apply:
    reading.expect(*(gains := _gains(reading)))
    axis, epsilon = reading.get("axis"), float(reading.get("epsilon"))
    given = {name: reading.take(name).reshape(-1) for name in gains}
    reading.width = len(given[gains[0]]) if gains else None

    def apply(x: Tensor) -> Tensor:
        axes = _feature_axes(reading, x, axis)
        x = as_vector(x) if x.time in axes else x
        if axes != list(range(axes[0], axes[-1] + 1)):
            raise unsupported(f"LayerNormalization with axis={axis}")
        shape = x.index.shape  # the axes are made one, and the others of them keep their places with size 1
        lines = x.viewed(x.index.reshape(*shape[: axes[0]], -1, *[1] * (len(axes) - 1), *shape[axes[-1] + 1 :]))
        size = lines.index.shape[axes[0]]
        weights, bias = given.setdefault("gamma", np.ones(size)), given.setdefault("beta", np.zeros(size))
        y = arithmetic.along(lines, axes[0], partial(LayerNorm, weights, bias, epsilon))
        return y.viewed(y.index.reshape(shape))

    return reading.passing_mask(apply)


def _unit_normalization(reading: Reading) -> Apply:
    axis, least_square = reading.get("axis"), 1e-24 if release(reading.version) >= (3, 6) else 1e-12
    return reading.passing_mask(lambda x: arithmetic.unit_length(x, _feature_axes(reading, x, axis), least_square))


READERS: Readers = {
    "BatchNormalization": _batch_normalization,
    "BatchNormalizationV1": _batch_normalization,  # TensorFlow 1.13
    "LayerNormalization": _layer_normalization,
    "UnitNormalization": _unit_normalization,
    "Normalization": _normalization,
    "Rescaling": _rescaling,
}

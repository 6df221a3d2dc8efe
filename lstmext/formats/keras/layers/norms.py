"""The layers that scale or normalise features."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.keras.arguments import integer, integers
from lstmext.formats.keras.calls import Forward, LayerCall
from lstmext.formats.keras.files.config import release
from lstmext.formats.keras.layers.settings import Readers, Settings, ending_mask, unsupported
from lstmext.formats.keras.masks import KerasTensor
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.ops import norm
from lstmext.formats.trace.ops.stagewise import apply_stage, as_tensor, scaled
from lstmext.formats.trace.tensors import Tensor, constant
from lstmext.ir.stages import LayerNorm

_LEAST_DEVIATION = 1e-7  # This is Keras's epsilon().


def _over_features(settings: Settings, x: Tensor, axes: Sequence[int]) -> Tensor:
    """After Flatten, the steps of a tensor (B, T) count as features. Any other norm over time is refused."""
    if not any(map(x.is_time, axes)):
        return x
    if x.ndim > 2 and x.time and x.time.size > 1:
        raise unsupported(f"{settings.layer.kind} over time")
    return time_axis.flattened(x)


def _along(x: Tensor, axes: Sequence[int], values: Array) -> Array:
    """Shape the weights for some axes so that they broadcast against x."""
    axes = sorted(set(map(x.axis, axes)))
    sizes = dict(zip(reversed(axes), reversed(values.shape), strict=False))
    if math.prod(sizes.values()) != values.size or any(size not in (1, x.size(axis)) for axis, size in sizes.items()):
        raise ModelError(f"its weights have the shape {values.shape}, but it is given {tuple(map(x.size, axes))}")
    return values.reshape([sizes.get(axis, 1) for axis in range(x.ndim)])


def _scaling(settings: Settings, axes: Sequence[int], **parts: Array) -> Callable[[Tensor], Tensor]:
    sizes = next(iter(parts.values())).shape
    settings.width = sizes[0] if len(sizes) == 1 and sizes[0] > 1 else None

    def apply(x: Tensor) -> Tensor:
        x = _over_features(settings, x, axes)
        return scaled(x, **{name: _along(x, axes, part) for name, part in parts.items()})

    return apply


def _gains(settings: Settings) -> list[str]:
    for key in ("renorm", "rms_scaling"):  # Each of these has other weights.
        if settings.get(key, False):
            raise unsupported(f"{settings.layer.kind} with {key}=True")
    return ["gamma"] * bool(settings.get("scale")) + ["beta"] * bool(settings.get("center"))


def _batch_normalization(settings: Settings) -> Forward:
    settings.expect(*(gains := _gains(settings)), "moving_mean", "moving_variance")
    mean = settings.take("moving_mean")
    variance = settings.take("moving_variance", mean.shape).astype(np.float64) + settings.number("epsilon")
    if variance.min() <= 0:
        raise ModelError("its moving variance is not positive")
    scale = (settings.take("gamma", mean.shape) if "gamma" in gains else 1) / np.sqrt(variance)
    shift = {"shift": settings.take("beta", mean.shape)} if "beta" in gains else {}
    return settings.passing_mask(_scaling(settings, integers(settings.get("axis")), centre=mean, scale=scale, **shift))


def _since_keras_3_passing_mask(settings: Settings, function: Callable[[Tensor], Tensor]) -> Forward:
    return settings.passing_mask(function) if release(settings.version) >= (3,) else ending_mask(function)


def _normalization(settings: Settings) -> Forward:
    if settings.get("mean", None) is None:
        settings.expect("mean", "variance", "count")
        mean = settings.take("mean")
        variance = settings.take("variance", mean.shape)
    else:
        mean, variance = settings.arrays("mean", "variance")
    if variance.min() < 0:
        raise ModelError("its variance is negative")
    deviation, axis = np.maximum(np.sqrt(variance, dtype=np.float64), _LEAST_DEVIATION), settings.get("axis")
    is_inverse = settings.get("invert", False)
    parts = {"scale": deviation, "shift": mean} if is_inverse else {"centre": mean, "scale": 1 / deviation}
    return _since_keras_3_passing_mask(settings, _scaling(settings, [] if axis is None else integers(axis), **parts))


def _rescaling(settings: Settings) -> Forward:
    scale, shift = settings.arrays("scale", "offset")
    return _since_keras_3_passing_mask(settings, lambda x: scaled(x, scale=scale, shift=shift))


def _layer_normalization(settings: Settings) -> Forward:
    settings.expect(*(gains := _gains(settings)))
    axes, epsilon = integers(settings.get("axis")), settings.number("epsilon")
    given = {name: settings.take(name).reshape(-1) for name in gains}
    settings.width = len(given[gains[0]]) if gains else None

    @cache
    def stage(size: int) -> LayerNorm:
        return LayerNorm(given.get("gamma", np.ones(size)), given.get("beta", np.zeros(size)), epsilon)

    def apply(x: Tensor) -> Tensor:
        norm.check_features(x := _over_features(settings, x, axes), axes)
        ordered = sorted(set(map(x.axis, axes)))
        return apply_stage(x, stage(math.prod(map(x.size, ordered))), ordered)

    return settings.passing_mask(apply)


def _group_normalization(settings: Settings) -> Forward:
    settings.expect(*(gains := _gains(settings)))
    axis, (groups,) = integer(settings.get("axis")), settings.sizes("groups", 1, least=-1)
    scale, shift = (
        constant(settings.take(name, ("channels",)) if name in gains else [absent])
        for name, absent in (("gamma", 1.0), ("beta", 0.0))
    )
    epsilon = settings.number("epsilon")

    def apply(x: Tensor) -> Tensor:
        y = norm.group_norm(x.move_axis(axis, 1), groups if groups > 0 else None, scale, shift, epsilon)
        return y.move_axis(1, axis)

    def forward(call: LayerCall) -> list[KerasTensor]:
        if call.mask and (2, 13) <= release(settings.version) < (3,):
            raise ModelError("it is given a mask, which the last releases of Keras 2 weigh its statistics by")
        return settings.passing_mask(apply)(call)

    return forward


def _rms_normalization(settings: Settings) -> Forward:
    settings.expect("scale")
    axes, scale, epsilon = integers(settings.get("axis")), settings.take("scale"), settings.number("epsilon")
    return ending_mask(lambda x: norm.rms_norm(x, axes, constant(scale), epsilon))


def _unit_normalization(settings: Settings) -> Forward:
    axes, least = integers(settings.get("axis")), 1e-12 if release(settings.version) >= (3, 6) else 1e-6
    return settings.passing_mask(lambda x: as_tensor(norm.unit_norm(_over_features(settings, x, axes), axes, 2, least)))


READERS: Readers = {
    "BatchNormalization": _batch_normalization,
    "BatchNormalizationV1": _batch_normalization,  # TensorFlow 1.13 writes this name.
    "GroupNormalization": _group_normalization,
    "LayerNormalization": _layer_normalization,
    "RMSNormalization": _rms_normalization,
    "UnitNormalization": _unit_normalization,
    "Normalization": _normalization,
    "Rescaling": _rescaling,
}

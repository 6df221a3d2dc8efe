"""The fused normalisations. Only group norm takes its statistics over time as well as over a step's features."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.ops import array, reduction
from lstmext.formats.trace.ops.deferred import OpResult, StageOp
from lstmext.formats.trace.ops.elementwise import activate, combine
from lstmext.formats.trace.ops.stagewise import apply_stages
from lstmext.formats.trace.tensors import Operand, Tensor, broadcast_shape, broadcast_to, is_constant, is_data, known
from lstmext.ir.stages import Activation, GroupNorm, L2Norm, LayerNorm, Scale


def check_features(x: Operand, axes: Sequence[int]) -> None:
    if isinstance(x, Tensor) and any(x.labels(x.axis(axis)) for axis in axes):
        raise ModelError("it normalises across steps or rows, where only a step's features can be")


def _by_channel(x: Tensor, values: Operand) -> Tensor:
    """Shape a vector to broadcast along axis 1."""
    return known(values).unsqueeze(range(1, x.ndim - 1))


def batch_norm(
    x: Operand, scale: Operand, shift: Operand, mean: Operand, variance: Operand, epsilon: float
) -> OpResult:
    if is_data(mean):  # Keras 2 makes a layer norm in this way, with a channel for each step of each row.
        x = known(x)
        scale, shift, mean, variance = (_by_channel(x, part) for part in (scale, shift, mean, variance))
        deviation = activate(combine("add", variance, epsilon), Activation("sqrt"))
        normal = combine("divide", combine("subtract", x, mean), deviation)
        return combine("add", combine("multiply", normal, scale), shift)
    # Otherwise each step has its own numbers.
    if not (isinstance(x, Tensor) and x.is_time(1) and not x.spans[1][0].open):
        check_features(x, [1])
    weights, bias, centre, spread = (
        part.stored("its statistics").astype(np.float64).ravel() for part in (scale, shift, mean, variance)
    )
    broadcast_shape(weights.shape, spread.shape)
    return StageOp(x, [Scale(weights / np.sqrt(spread + epsilon), bias, centre)], [1])


def layer_norm(x: Operand, axes: Sequence[int], scale: Operand, shift: Operand | None, epsilon: float) -> StageOp:
    check_features(x, axes)
    weights, bias = scale.stored("its scale"), shift.stored("its bias") if shift else np.zeros(1)
    shape = [1, *(x.size(axis) for axis in axes)] if isinstance(x, Tensor) else weights.shape
    weights, bias = (broadcast_to(part, shape).ravel() for part in (weights, bias))
    return StageOp(x, [LayerNorm(weights, bias, epsilon)], axes)


def group_norm(value: Operand, groups: int | None, scale: Operand, shift: Operand, epsilon: float) -> Tensor:
    """With no number of groups, each channel is one. The scale and shift are for each channel, or each group."""
    x = known(value)
    if (time := x.time_axis) is not None and time > 1 and x.size(time) > 1:
        y = _over_time(x, time, groups or x.size(1), epsilon)
    else:
        check_features(x, range(1 if groups else 2, x.ndim))
        grouped = array.reshape(x, [x.size(0), groups or x.size(1), -1])
        size = grouped.shape[2]
        y = apply_stages(StageOp(grouped, [LayerNorm(np.ones(size), np.zeros(size), epsilon)], [2]))
        y = array.reshape(y, x.shape)
    scale, shift = (_by_channel(y, _for_each_channel(known(part), x.size(1))) for part in (scale, shift))
    return combine("add", combine("multiply", y, scale), shift)


def _over_time(x: Tensor, time: int, groups: int, epsilon: float) -> Tensor:
    check_features(x, [axis for axis in range(1, x.ndim) if axis != time])
    if groups < 1 or x.size(1) % groups:
        raise ModelError(f"its {x.size(1)} channels don't fall into {groups} groups")
    return time_axis.over_time(x, time, GroupNorm(len(x.values) * groups, epsilon))


def _for_each_channel(values: Tensor, channels: int) -> Tensor:
    is_for_groups = values.ndim == 1 and values.size(0) > 1 and not channels % values.size(0)
    return array.repeat(values, 0, channels // values.size(0)) if is_for_groups else values


def rms_norm(x: Operand, axes: Sequence[int], scale: Operand, epsilon: float) -> Tensor:
    check_features(x, axes)
    power = reduction.reduce("mean", activate(x, Activation("square")), axes)
    return combine(
        "multiply", combine("divide", x, activate(combine("add", power, epsilon), Activation("sqrt"))), scale
    )


def unit_norm(x: Operand, axes: Sequence[int], order: float, least: float) -> OpResult:
    """Divide x by its L1 or L2 length, which counts as at least `least`."""
    is_over_time = isinstance(x, Tensor) and any(map(x.labels, axes))
    if order == 2 and not (is_constant(x) or is_over_time):
        return StageOp(x, [L2Norm(least)], axes)
    return combine("divide", x, combine("maximum", reduction.vector_norm(order, x, axes), least))

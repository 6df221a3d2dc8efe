"""Applies stages to a tensor, wherever its features lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.trace import pairs, time_axis
from lstmext.formats.trace.network import TRUNC
from lstmext.formats.trace.ops import attention, conv, reduction
from lstmext.formats.trace.ops.deferred import OpResult, StageOp
from lstmext.formats.trace.ops.elementwise import activate, combine, is_tokens
from lstmext.formats.trace.sizes import Misplaced, check_size
from lstmext.formats.trace.tensors import Opaque, Tensor, constant, distinct, fold_any, known
from lstmext.ir import stages
from lstmext.ir.stages import Stage

_Grouped = stages.Dense | stages.Softmax | stages.LayerNorm | stages.L2Norm


def as_tensor(result: OpResult) -> Tensor:
    """Finish an operator whose result is needed at once."""
    if isinstance(result, StageOp):
        return apply_stages(result)
    assert isinstance(result, Tensor | Opaque)
    return known(result)


def apply_stages(result: StageOp) -> Tensor:
    x = known(result.source)
    for stage in result.stages:
        x = apply_stage(x, stage, result.axes, result.along)
    return x


def apply_stage(x: Tensor, stage: Stage, axes: Sequence[int] = (), along: Sequence[int] = ()) -> Tensor:
    axes = list(map(x.axis, axes))
    match stage:
        case stages.Activation():
            return activate(x, stage)
        case stages.Scale():
            shape = [-1 if axis in axes else 1 for axis in range(x.ndim)]
            parts = (stage.scale, stage.shift, stage.centre)
            return scaled(x, *(part if part is None else part.reshape(shape) for part in parts))
        case stages.Dense() if x.shape[axes[0]] != stage.inputs:
            time_axis.as_features(x, axes[0])  # If that axis is time or batch, this says so instead.
            raise Misplaced(f"it takes {stage.inputs} features, but is given {x.shape[axes[0]]}")
        case stages.Dense() if not x.is_data:
            check_size(x.shape)
            products = fold_any(lambda values: np.moveaxis(values, axes[0], -1) @ stage.weights.T, [x])
            result = combine("add", products, 0 if stage.bias is None else constant(stage.bias))
            return fold_any(lambda values: np.moveaxis(values, -1, axes[0]), [result])
        case stages.Dense():
            return _each_group(time_axis.as_features(x, axes[0]), stage, axes)
        case stages.Softmax():
            return _softmax(x, stage, axes)
        case _ if not x.is_data:
            raise ModelError("it computes on a constant, not on the input")
        case stages.LayerNorm() | stages.L2Norm():
            return _each_group(x, stage, axes)
        case stages.Embedding() if not is_tokens(x):
            return _of_categories(x, stage)
        case stages.Embedding():
            ids = x.network.mapped(x.values, lambda place: x.network.add(stage, place))
            return replace(
                x, values=ids[..., None] + np.arange(stage.table.shape[1]), spans=(*x.spans, ()), is_integer=False
            )
        case stages.Convolution() | stages.Pool() if along:
            return conv.slide(x, stage, axes[0], list(map(x.axis, along)))
    raise TypeError(stage)


def scaled(x: Tensor, scale: Array | None = None, shift: Array | None = None, centre: Array | None = None) -> Tensor:
    """Return (x - centre) * scale + shift, for arrays that broadcast against x."""
    y = x if centre is None else combine("subtract", x, constant(centre))
    y = y if scale is None else combine("multiply", y, constant(scale))
    y = y if shift is None else combine("add", y, constant(shift))
    return replace(y, is_integer=x.is_integer)


def _each_group(x: Tensor, stage: _Grouped, axes: Sequence[int]) -> Tensor:
    last = range(-len(axes), 0)
    ids = np.moveaxis(x.values, axes, last)
    outer, own = ids.shape[: -len(axes)], ids.shape[-len(axes) :]
    part = np.broadcast_to(distinct(ids), (*distinct(ids).shape[: len(outer)], *own))
    groups = part.shape[: len(outer)]
    place = x.network.add(replace(stage, groups=int(np.prod(groups))), x.node(part))
    result = x.network.ids(place).reshape(*groups, *own[:-1], -1)
    values = np.moveaxis(np.broadcast_to(result, (*outer, *result.shape[len(outer) :])), last, axes)
    spans = tuple(() if axis in axes and values.shape[axis] > 1 else held for axis, held in enumerate(x.spans))
    return replace(x, values=values, spans=spans)


def _of_categories(x: Tensor, stage: stages.Embedding) -> Tensor:
    """A number that has been computed with could be rounded into another category, so it must come from an input."""
    network = x.network
    if not network.is_copied(x.values):
        raise ModelError("an embedding must read tokens or categories as an input gives them, with no arithmetic")
    numbers = network.mapped(x.values, lambda at: network.reads(at)[0] if network.stage(at) == TRUNC else at)
    ids = network.ids(network.add(stage, x.node(numbers))).reshape(*numbers.shape, -1)
    return replace(x, values=ids, spans=(*x.spans, ()), is_integer=False)


def _softmax(x: Tensor, stage: stages.Softmax, axes: Sequence[int]) -> Tensor:
    if len(axes) == 1 and not stage.logarithm and x.labels(axes[0]) in ([label] for label in pairs.AXES):
        return attention.softmax(x, axes[0])
    time = reduction.time_among(x, axes)
    if time is not None and any(x.values.shape[axis] > 1 for axis in axes):
        raise ModelError("it works across steps and features at once")
    if not x.is_data or (time is not None and stage.logarithm):
        logarithm = combine("subtract", x, reduction.log_sum_exp(x, axes))
        return logarithm if stage.logarithm else activate(logarithm, stages.Activation("exp"))
    return _each_group(x, stage, axes) if time is None else time_axis.over_time(x, time, stages.TimeSoftmax())

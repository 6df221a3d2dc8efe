"""Convolution and pooling along one axis: time, or the positions inside a step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.ops import array
from lstmext.formats.trace.ops.deferred import StageOp
from lstmext.formats.trace.sizes import Axis, Span, check_size
from lstmext.formats.trace.tensors import Operand, Tensor
from lstmext.ir.stages import IDENTITY, Convolution, Dense, Pool, Window

WindowsByAxis = Mapping[int, Window]


def convolution(
    x: Operand, weights: Array, bias: Array | None, groups: int, channels: int, windows: WindowsByAxis
) -> StageOp:
    """`weights` are (outputs, *kernel, a group's channels), and `channels` is an axis."""
    along = _sliding_axis(x, windows, "convolution")
    outputs, width = len(weights), weights.shape[-1]
    weights = weights.reshape(outputs, -1, width)
    if groups < 1 or outputs % groups:
        raise ModelError(f"its {outputs} outputs don't fall into {groups} groups")
    if groups > 1:
        check_size([weights.size, groups])
        own = np.arange(outputs)[:, None] // (outputs // groups) == np.arange(groups * width) // width
        weights = np.tile(weights, groups) * own[:, None]
    if along is None:
        return StageOp(x, [Dense(weights[:, 0], bias)], [channels])
    return StageOp(x, [Convolution(weights, bias, windows[along])], [channels], along)


def pooling(
    x: Operand, operation: Literal["mean", "max"], channels: int, windows: WindowsByAxis, counts: bool
) -> StageOp:
    """`counts` says that a mean counts the padding as zeros."""
    if (along := _sliding_axis(x, windows, "pooling")) is None:
        return StageOp(x, [IDENTITY])
    return StageOp(x, [Pool(operation, windows[along], counts and windows[along].may_pad)], [channels], along)


def _sliding_axis(x: Operand, windows: WindowsByAxis, name: str) -> int | None:
    """Find the axis along which a window slides. Files give a 1-D operator a second axis on which it does nothing."""

    def slides(axis: int, window: Window) -> bool:
        is_unit = isinstance(x, Tensor) and x.shape[axis] == 1 and not x.is_time(axis)
        return window.size != 1 or bool(window.before or window.after) or (window.stride != 1 and not is_unit)

    if isinstance(x, Tensor) and x.ndim < len(windows) + 2:
        raise ModelError(f"its window has {len(windows)} axes, but the tensor has {x.ndim}")
    axes = [axis for axis, window in windows.items() if slides(axis, window)]
    if len(axes) > 1:
        raise ModelError(f"it is a {len(axes)}-D {name}, where a window may slide along only one axis")
    return axes[0] if axes else None


def slide(x: Tensor, stage: Convolution | Pool, channels: int, axis: int) -> Tensor:
    if isinstance(stage, Convolution) and x.labels(channels) == [Axis.TIME] and not x.spans[channels][0].open:
        x = time_axis.as_features(x, channels)
    network, ids = x.network, np.moveaxis(time_axis.forwards(x).values, axis, 0)
    shape = list(x.values.shape)
    if isinstance(stage, Convolution):
        if x.labels(channels):
            raise ModelError(f"its channels lie along the {x.labels(channels)[0]} axis")
        if ids[0].size != shape[channels]:
            raise ModelError("it is a 2-D convolution, with positions beside those that its window slides along")
        x, shape[channels] = replace(x, spans=x.spans_with(channels)), len(stage.weights)
    elif not x.is_time(axis) and not x.labels(axis):
        x = replace(x, spans=x.spans_with(axis))

    if x.is_time(axis):
        place = network.add(stage, network.sequence(x.node(ids), x.time))
        spans = x.spans_with(axis, network.span(place))
    elif x.labels(axis) == [Axis.PHASED_TIME]:
        place, spans = _dilated(x, stage, axis)
    elif x.labels(axis):
        raise ModelError(f"its window slides along the {' and '.join(x.labels(axis))} axis")
    else:
        place = network.add(replace(stage, window=replace(stage.window, positions=len(ids))), x.node(ids))
        spans = x.spans_with(axis)
    result = network.ids(place).reshape(-1, *shape[:axis], *shape[axis + 1 :])
    return replace(x, values=np.moveaxis(result, 0, axis), spans=spans, reversed=False)


# TensorFlow dilates a window by dealing the steps out among extra rows. Only the axes' marks change here.


def space_to_batch(x: Tensor, axis: int, phases: int, before: int, after: int) -> Tensor:
    if not x.is_time(axis) or x.spans[axis][0].open or (x.shape[axis] + before + after) % phases:
        raise ModelError("it is understood only as the start of a dilated convolution over a fixed number of steps")
    x = time_axis.forwards(array.pad_axis(x, axis, before, after))
    x = replace(x, values=x.network.ids(x.sequence()).reshape(x.values.shape))
    size = x.shape[axis] // phases
    x = replace(x, spans=x.spans_with(axis, Span(Axis.PHASED_TIME, size)))
    return replace(x, spans=x.spans_with(0, Span(Axis.PHASE, phases), *x.spans[0]))


def _dilated(x: Tensor, stage: Convolution | Pool, axis: int) -> tuple[int, tuple[tuple[Span, ...], ...]]:
    window, size = stage.window, x.shape[axis] - stage.window.span + 1
    if window.stride != 1 or window.ends(1) != (0, 0) or x.labels(0)[:1] != [Axis.PHASE]:
        raise ModelError("it has a stride or padding of its own inside a dilation")
    window = replace(window, dilation=window.dilation * x.spans[0][0].size)
    return x.network.add(replace(stage, window=window), x.node()), x.spans_with(axis, Span(Axis.PHASED_TIME, size))


def batch_to_space(x: Tensor, axis: int, phases: int, before: int, after: int) -> Tensor:
    """`before` and `after` are cropped."""
    if not x.is_data or [span[:2] for span in x.spans[0][:1]] != [(Axis.PHASE, phases)] or x.values.shape[axis] != 1:
        raise ModelError("it is understood only as the end of a dilated convolution")
    time = x.network.span(x.node())
    if time.size != phases * x.shape[axis]:
        raise ModelError("its axis is not the one whose steps were dealt out")
    x = replace(x, spans=x.spans_with(0, *x.spans[0][1:]))
    return array.pad_axis(replace(x, spans=x.spans_with(axis, time)), axis, -before, -after)

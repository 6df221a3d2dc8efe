"""Convolution and pooling along time, the positions inside a step, or both."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.ops import array
from lstmext.formats.trace.ops.deferred import StageOp
from lstmext.formats.trace.sizes import Axis, Misplaced, Span
from lstmext.formats.trace.tensors import Operand, Tensor, known
from lstmext.ir.stages import IDENTITY, Convolution, Dense, Pool, Window

WindowsByAxis = Mapping[int, Window]


def convolution(
    x: Operand, weights: Array, bias: Array | None, groups: int, channels: int, windows: WindowsByAxis
) -> StageOp:
    """`weights` are (outputs, *kernel, a group's channels), and `channels` is an axis."""
    sliding, weights = _sliding(x, windows), weights.reshape(len(weights), -1, weights.shape[-1])
    if not sliding and groups == 1:
        return StageOp(x, [Dense(weights[:, 0], bias)], [channels])
    first, *others = (sliding := sliding or {min(windows): Window(1)}).values()
    return StageOp(x, [Convolution(weights, bias, first, tuple(others), groups)], [channels], list(sliding))


def pooling(
    x: Operand, operation: Literal["mean", "max"], channels: int, windows: WindowsByAxis, counts: bool
) -> StageOp:
    """`counts` says that a mean counts the padding as zeros."""
    if not (sliding := _sliding(x, windows)):
        return StageOp(x, [IDENTITY])
    first, *others = sliding.values()
    counts = counts and any(window.may_pad for window in sliding.values())
    return StageOp(x, [Pool(operation, first, counts, tuple(others))], [channels], list(sliding))


def _sliding(x: Operand, windows: WindowsByAxis) -> dict[int, Window]:
    """Keep the windows that do something. Files give a 1-D operator a second axis on which it does nothing."""

    def slides(axis: int, window: Window) -> bool:
        is_unit = isinstance(x, Tensor) and x.shape[axis] == 1 and not x.is_time(axis)
        return window.size != 1 or bool(window.before or window.after) or (window.stride != 1 and not is_unit)

    if not windows or (isinstance(x, Tensor) and x.ndim < len(windows) + 2):
        raise ModelError(f"its window has {len(windows)} axes, but the tensor has {known(x).ndim}")
    return {axis: window for axis, window in windows.items() if slides(axis, window)}


def slide(x: Tensor, stage: Convolution | Pool, channels: int, axes: Sequence[int]) -> Tensor:
    """Apply a stage whose windows lie along these axes, and don't yet know which of them is time."""
    x, windows = time_axis.forwards(x), dict(zip(axes, stage.windows, strict=True))
    if isinstance(stage, Convolution):
        x = _with_channels(x, channels, stage.channels)
    time = next((axis for axis in axes if x.is_time(axis) or x.labels(axis) == [Axis.PHASED_TIME]), None)
    for axis in (axis for axis in axes if axis != time):
        if x.labels(axis):
            raise Misplaced(f"its window slides along the {' and '.join(x.labels(axis))} axis")
        if windows[axis].stride > 0 and not replace(windows[axis], positions=x.size(axis)).results:
            raise Misplaced(f"its window spans {windows[axis].span} positions, but its axis has {x.size(axis)}")
        x = replace(x, spans=x.spans_with(axis))

    if not x.values.size:
        raise ModelError("it leaves no features")
    is_convolution = isinstance(stage, Convolution)
    inside = _position_axes(x, [axis for axis in axes if axis != time], channels if is_convolution else None)
    order = [axis for axis in [time] if axis is not None] + inside
    sizes = {axis: x.values.shape[axis] for axis in inside}
    placed = [replace(windows.get(axis, Window(1)), positions=sizes.get(axis)) for axis in order]
    if time is not None and not x.is_time(time):
        placed[0] = _dilated(x, placed[0])
    if isinstance(stage, Convolution):
        stage = _turned(stage, [axes.index(axis) for axis in order if axis in axes])
    stage = replace(stage, window=placed[0], inner=tuple(placed[1:]))

    order += _in_stored_order(x, [axis for axis in range(x.ndim) if axis not in order])
    network, ids = x.network, x.values.transpose(order)
    place = network.add(stage, x.node(ids) if time is None else network.sequence(x.node(ids), x.time))
    shape = [window.results if window.positions else 1 for window in placed] + list(ids.shape[len(placed) :])
    if isinstance(stage, Convolution):
        shape[order.index(channels)] = len(stage.weights)
    x = replace(x, values=network.ids(place).reshape(shape).transpose(np.argsort(order)))
    if time is None:
        return x
    phased = Span(Axis.PHASED_TIME, x.shape[time] - windows[time].span + 1)
    return replace(x, spans=x.spans_with(time, network.span(place) if x.is_time(time) else phased))


def _turned(stage: Convolution, order: list[int]) -> Convolution:
    """Put the axes of the kernel in this order."""
    if order == sorted(order):
        return stage
    kernel = stage.weights.reshape(len(stage.weights), *(window.size for window in stage.windows), -1)
    return replace(stage, weights=kernel.transpose(0, *np.add(order, 1), -1).reshape(stage.weights.shape))


def _with_channels(x: Tensor, axis: int, count: int) -> Tensor:
    if x.labels(axis) == [Axis.TIME] and not x.spans[axis][0].open:
        x = time_axis.as_features(x, axis)
    if x.labels(axis):
        raise Misplaced(f"its channels lie along the {x.labels(axis)[0]} axis")
    if x.shape[axis] != count:
        raise Misplaced(f"it takes {count} channels, but is given {x.shape[axis]}")
    return replace(x, spans=x.spans_with(axis))


def _position_axes(x: Tensor, sliding: Sequence[int], channels: int | None) -> list[int]:
    """Return the axes of a step that need a window. Pooling takes all that follow its last one for channels."""
    axes = [axis for axis in range(x.ndim) if axis != channels and (axis in sliding or x.values.shape[axis] > 1)]
    axes = _in_stored_order(x, axes)
    while channels is None and axes and axes[-1] not in sliding:
        axes.pop()
    return axes


def _in_stored_order(x: Tensor, axes: Sequence[int]) -> list[int]:
    """Sort axes as the node that gives x has them, outermost first, so that its features need no shuffle."""
    middle = np.array(x.values.shape) // 2  # The edges may be padding, from another node.

    def stride(axis: int) -> int:
        before = middle - (np.arange(x.ndim) == axis)
        return abs(int(x.values[tuple(middle)] - x.values[tuple(before)]))

    return sorted(axes, key=stride, reverse=True)


# TensorFlow dilates a window by dealing the steps out among extra rows. Only the axes' marks change here.


def space_to_batch(x: Tensor, axis: int, phases: int, before: int, after: int) -> Tensor:
    if not x.is_time(axis) or x.spans[axis][0].open or (x.shape[axis] + before + after) % phases:
        raise ModelError("it is understood only as the start of a dilated convolution over a fixed number of steps")
    x = time_axis.forwards(array.pad_axis(x, axis, before, after))
    x = replace(x, values=x.network.ids(x.sequence()).reshape(x.values.shape))
    size = x.shape[axis] // phases
    x = replace(x, spans=x.spans_with(axis, Span(Axis.PHASED_TIME, size)))
    return replace(x, spans=x.spans_with(0, Span(Axis.PHASE, phases), *x.spans[0]))


def _dilated(x: Tensor, window: Window) -> Window:
    if window.stride != 1 or window.ends(1) != (0, 0) or x.labels(0)[:1] != [Axis.PHASE]:
        raise ModelError("it has a stride or padding of its own inside a dilation")
    return replace(window, dilation=window.dilation * x.spans[0][0].size)


def batch_to_space(x: Tensor, axis: int, phases: int, before: int, after: int) -> Tensor:
    """`before` and `after` are cropped."""
    if not x.is_data or [span[:2] for span in x.spans[0][:1]] != [(Axis.PHASE, phases)] or x.values.shape[axis] != 1:
        raise ModelError("it is understood only as the end of a dilated convolution")
    time = x.network.span(x.node())
    if time.size != phases * x.shape[axis]:
        raise ModelError("its axis is not the one whose steps were dealt out")
    x = replace(x, spans=x.spans_with(0, *x.spans[0][1:]))
    return array.pad_axis(replace(x, spans=x.spans_with(axis, time)), axis, -before, -after)

"""The primitives that treat each step alone, as functions from values to values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.clocks import ONCE
from lstmext.ir.fourier import fourier_of
from lstmext.ir.lowering.scheduling import Features, Schedule, side_by_side
from lstmext.ir.program import Apply, Channelwise, Combine, Gather, Part, Primitive, Product, ReduceGroups, Windows
from lstmext.ir.stages import IDENTITY, Activation, Dense, Operation, Reduction

MOST_PIECES = 8  # past this, one copy or gather costs less than a read for each


def each_step(schedule: Schedule, x: Features, width: int, make: Callable[[Part, Part], Primitive]) -> Features:
    where = schedule.place(ONCE if x.is_steady else x.clock, [x])
    source = schedule.fetch(where, x)
    target, y = schedule.result(where, width)
    schedule.emit(where, make(source, target))
    return y._replace(clock=x.clock)


def apply(schedule: Schedule, x: Features, activation: Activation) -> Features:
    return x if activation == IDENTITY else each_step(schedule, x, x.width, partial(Apply, activation=activation))


def combine(schedule: Schedule, operation: Operation, a: Features, b: Features) -> Features:
    where = schedule.place(b.clock if a.clock == ONCE else a.clock, [a, b])
    first, second = (schedule.fetch(where, value, may_be_constant=True) for value in (a, b))
    target, y = schedule.result(where, max(a.width, b.width))
    schedule.emit(where, Combine(first, second, target, operation))
    return y


def multiply(schedule: Schedule, x: Features, weights: Array, bias: Array | None, windows: Windows) -> Features:
    product = partial(Product, weights=weights.reshape(len(weights), -1), bias=bias, fourier=fourier_of(weights))
    if len(runs := windows.runs()) == 1 and runs[0, 0] >= 0:
        return each_step(schedule, x.columns(*runs[0].tolist()), len(weights), product)
    return each_step(schedule, x, len(windows.starts) * len(weights), partial(product, windows=windows))


def dense(schedule: Schedule, stage: Dense, x: Features) -> Features:
    return multiply(schedule, x, stage.weights, stage.bias, in_turn(x.width, stage.inputs))


def channelwise(
    schedule: Schedule, x: Features, reduction: Reduction, windows: Windows, weights: Array | None = None
) -> Features:
    """A mean gives the sum, for the caller to divide."""
    if weights is None and windows.starts.shape[1] == 1 and windows.starts.min() >= 0:
        return select(schedule, x, (windows.starts + np.arange(windows.channels)).ravel())
    op = partial(Channelwise, operation="max" if reduction == "max" else "sum", windows=windows, weights=weights)
    return each_step(schedule, x, len(windows.starts) * windows.channels, op)


def reduce(schedule: Schedule, x: Features, reduction: Reduction, size: int, inner: int = 1) -> Features:
    """Take a step as (any number, size, inner), and reduce the middle axis."""
    if size == 1:
        return x
    if inner > 1:
        result = channelwise(schedule, x, reduction, in_turn(x.width, inner, size))
    else:
        op = partial(ReduceGroups, operation="max" if reduction == "max" else "sum", size=size)
        result = each_step(schedule, x, x.width // size, op)
    return combine(schedule, "divide", result, schedule.constant([size])) if reduction == "mean" else result


def in_turn(width: int, channels: int, taps: int = 1) -> Windows:
    """Return the windows that cover a step from end to end."""
    return Windows(np.arange(0, width, channels).reshape(-1, taps), channels)


def select(schedule: Schedule, x: Features, indices: Array) -> Features:
    starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
    if len(starts) > MOST_PIECES:
        return each_step(schedule, x, len(indices), partial(Gather, indices=indices.astype(np.int64)))
    widths = np.diff(starts, append=len(indices))
    return concatenate(schedule, [x.columns(int(indices[at]), int(n)) for at, n in zip(starts, widths, strict=True)])


def concatenate(schedule: Schedule, values: list[Features]) -> Features:
    joined = side_by_side(next((value.clock for value in values if value.clock != ONCE), ONCE), values)
    return schedule.in_one_piece(joined) if len(joined.pieces) > MOST_PIECES else joined

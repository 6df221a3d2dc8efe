"""The primitives that treat each step alone, as functions from values to values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.clocks import ONCE
from lstmext.ir.lowering.scheduling import Features, Schedule, side_by_side
from lstmext.ir.program import Apply, Combine, Gather, Part, Primitive, Product, ReduceGroups
from lstmext.ir.stages import IDENTITY, Activation, Operation, Reduction

MOST_PIECES = 8  # past this, one copy or gather costs less than a read for each


def each_step(schedule: Schedule, x: Features, width: int, make: Callable[[Part, Part], Primitive]) -> Features:
    where = schedule.place(x.clock, [x])
    source = schedule.fetch(where, x)
    target, y = schedule.result(where, width)
    schedule.emit(where, make(source, target))
    return y


def apply(schedule: Schedule, x: Features, activation: Activation) -> Features:
    return x if activation == IDENTITY else each_step(schedule, x, x.width, partial(Apply, activation=activation))


def combine(schedule: Schedule, operation: Operation, a: Features, b: Features) -> Features:
    where = schedule.place(b.clock if a.clock == ONCE else a.clock, [a, b])
    first, second = (schedule.fetch(where, value, may_be_constant=True) for value in (a, b))
    target, y = schedule.result(where, max(a.width, b.width))
    schedule.emit(where, Combine(first, second, target, operation))
    return y


def multiply(schedule: Schedule, x: Features, weights: Array, bias: Array | None, groups: int, hop: int) -> Features:
    product = partial(Product, weights=weights.reshape(len(weights), -1), bias=bias, groups=groups, hop=hop)
    return each_step(schedule, x, groups * len(weights), product)


def reduce_groups(
    schedule: Schedule, x: Features, reduction: Reduction, size: int, inner: int, groups: int, hop: int
) -> Features:
    """Emit a ReduceGroups, unless it would change nothing. A mean gives the sum, for the caller to divide."""
    if size == 1 and x.width == groups * inner and (groups == 1 or hop == inner):
        return x
    op = partial(
        ReduceGroups, operation="max" if reduction == "max" else "sum", size=size, inner=inner, groups=groups, hop=hop
    )
    return each_step(schedule, x, groups * inner, op)


def select(schedule: Schedule, x: Features, indices: Array) -> Features:
    starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
    if len(starts) > MOST_PIECES:
        return each_step(schedule, x, len(indices), partial(Gather, indices=indices.astype(np.int64)))
    widths = np.diff(starts, append=len(indices))
    return concatenate(schedule, [x.columns(int(indices[at]), int(n)) for at, n in zip(starts, widths, strict=True)])


def concatenate(schedule: Schedule, values: list[Features]) -> Features:
    joined = side_by_side(next((value.clock for value in values if value.clock != ONCE), ONCE), values)
    return schedule.in_one_piece(joined) if len(joined.pieces) > MOST_PIECES else joined

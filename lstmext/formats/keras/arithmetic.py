"""Sums, joins and reductions of tensors, broadcast as Keras does it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.keras.shaping import WHOLE, expanded, moved, squeezed
from lstmext.formats.keras.tensors import (
    Network,
    Shape,
    Tensor,
    as_vector,
    check_size,
    numbered,
    resized,
    with_time,
    without_repeats,
)
from lstmext.ir import stages
from lstmext.ir.fields import weight
from lstmext.ir.stages import Activation, Operation, Reduction, Stage

Operand = Tensor | Array | float


def array_of(value: Any) -> Array:
    array = np.asarray(value)
    return weight("a constant", array if array.dtype.kind == "f" else array.astype(float), array.shape)


def constant(network: Network, value: Any, rank: int = 0, batch: int = 0) -> Tensor:
    array = array_of(value)
    shape = _shape_for_all_rows(array.shape, max(rank, 1), batch)
    node = network.add(stages.Constant(network.spread(array, shape, shape)))
    return Tensor(network, node, numbered(shape), batch, is_boolean=bool(np.isin(array, (0, 1)).all()))


def _shape_for_all_rows(shape: Shape, rank: int, batch: int) -> Shape:
    shape = (1,) * (rank - len(shape)) + shape
    if shape[batch] != 1:
        raise ModelError("a constant with a value for each row of the batch is not supported")
    return shape


def _broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ModelError(f"the shapes {' and '.join(str(shape[1:]) for shape in shapes)} do not fit") from None


def aligned(operands: Sequence[Operand]) -> list[Tensor]:
    """With one rank, and the same batch and time axes. A node that is the same at every step may stay a vector."""
    rank = max(each.rank if isinstance(each, Tensor) else np.ndim(each) for each in operands)
    first = next(each for each in operands if isinstance(each, Tensor))
    if any((each.rank, each.batch) != (rank, first.batch) for each in operands if isinstance(each, Tensor)):
        raise ModelError("it broadcasts the rows of a batch along another axis, which is not supported")
    xs = [each if isinstance(each, Tensor) else constant(first.network, each, rank, first.batch) for each in operands]
    axes = {x.time for x in xs if x.time is not None}
    if len(axes) > 1 or any(x.size(axis) != 1 for x in xs for axis in axes):
        xs = [as_vector(x) if x.steps == 1 else x for x in xs]
    time = next((x.time for x in xs if x.time is not None), None)
    return xs if time is None else [_beside_a_sequence(x, time) for x in xs]


def _beside_a_sequence(x: Tensor, time: int) -> Tensor:
    if x.time == time or without_repeats(x.index).shape[time] > 1:
        return with_time(x, time)
    if x.time is not None:
        raise ModelError("it pairs every step with every other, as self-attention does, which is not supported")
    return replace(x, index=x.index[(WHOLE,) * time + (slice(1),)], time=time)


def join(operation: Operation, a: Operand, b: Operand) -> Tensor:
    if (simple := _by_a_constant(operation, a, b)) is not None:
        return simple
    pair = aligned([a, b])
    indices = [without_repeats(x.index) for x in pair]
    shape = _broadcast(*(index.shape for index in indices))
    nodes = [
        x.viewed(index if index.size == 1 else np.broadcast_to(index, shape)).flat()
        for x, index in zip(pair, indices, strict=True)
    ]
    y = pair[0].holding(pair[0].network.add(stages.Join(operation), *nodes), shape)
    return y.viewed(np.broadcast_to(y.index, _broadcast(*(x.index.shape for x in pair))))


def _by_a_constant(operation: Operation, a: Operand, b: Operand) -> Tensor | None:
    """As a scaling, which can be folded into a product."""
    x, other = (a, b) if isinstance(a, Tensor) else (b, a)
    if isinstance(other, Tensor) or not isinstance(x, Tensor) or (value := array_of(other)).ndim > x.rank:
        return None
    match operation:
        case "add":
            return scaled(x, value.shape, shift=value)
        case "multiply":
            return scaled(x, value.shape, scale=value)
        case "subtract" if x is a:
            return scaled(x, value.shape, centre=value)
        case "subtract":
            return scaled(x, value.shape, scale=np.full(value.shape, -1.0), shift=value)
        case "divide" if x is a and (abs(value) > 1e-30).all():
            return scaled(x, value.shape, scale=1 / value.astype(np.float64))
    return None


def scaled(x: Tensor, shape: Shape, **parts: Array) -> Tensor:
    """Through a Scale with these parts, each of which has `shape` once it is reshaped."""
    shape = _shape_for_all_rows(shape, x.rank, x.batch)
    if math.prod(shape) == 1:
        return x.then(
            stages.Scale(is_scaler=False, **{name: x.network.spread(part, (), ()) for name, part in parts.items()})
        )
    x = as_vector(x) if x.time is not None and shape[x.time] > 1 else x
    once = without_repeats(x.index)
    target = _broadcast(once.shape, shape)
    node = x.viewed(np.broadcast_to(once, target)).flat()
    stage = stages.Scale(
        is_scaler=False, **{name: x.network.spread(part, shape, target) for name, part in parts.items()}
    )
    y = x.holding(x.network.add(stage, node), target)
    return y.viewed(np.broadcast_to(y.index, _broadcast(x.index.shape, shape)))


def along(x: Tensor, axis: int, stage: Callable[[int], Stage]) -> Tensor:
    """Through a stage that takes each line along the axis as a group. `stage` is told how many there are."""
    axis = x.axis(axis)
    x = moved(as_vector(x) if axis == x.time else x, axis, -1)
    lines = without_repeats(x.index, but=x.rank - 1)
    groups = math.prod(lines.shape[:-1])
    node = x.network.add(stage(groups), x.viewed(lines).flat())
    y = x.holding(node, (*lines.shape[:-1], x.network.values[node].width // groups))
    return moved(y.viewed(np.broadcast_to(y.index, x.index.shape[:-1] + y.index.shape[-1:])), -1, axis)


def softmax(x: Tensor, axis: int = -1, logarithm: bool = False) -> Tensor:
    if x.axis(axis) == x.time and not logarithm:
        return x.then(stages.TimeSoftmax())
    return along(x, axis, lambda groups: stages.Softmax(logarithm, groups))


def reduced(operation: Reduction, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    for each in (axes := x.axes(axis)):
        if each == x.time:
            x = replace(x.then(stages.Total(operation)), time=None)
        elif (shape := x.index.shape)[each] > 1:
            stage = stages.Reduce(operation, shape[each], math.prod(shape[each + 1 :]))
            x = x.holding(x.network.add(stage, x.flat()), resized(shape, each, 1))
    return x if keepdims else squeezed(x, axes)


def unit_length(x: Tensor, axis: Any, least_square: float) -> Tensor:
    if axis is not None and len(axes := [x.axis(one) for one in np.ravel(axis).tolist()]) == 1 and axes != [x.time]:
        return along(x, axes[0], partial(stages.L2Norm, least_square**0.5))
    squares = reduced("sum", x.then(Activation("square")), axis, keepdims=True)
    return join("divide", x, join("maximum", squares, least_square).then(Activation("sqrt")))


def dot(a: Tensor, b: Tensor, first: int, second: int) -> Tensor:
    """Row by row. The result has the other axes of a, and then those of b."""
    if a.batch or b.batch:
        raise ModelError("a product of time-major tensors is not supported")
    a, b = moved(a, a.axis(first), -1), moved(b, b.axis(second), -1)
    others = a.rank - 2
    for _ in range(b.rank - 2):
        a = expanded(a, -2)
    for _ in range(others):
        b = expanded(b, 1)
    y = reduced("sum", join("multiply", a, b), -1)
    return expanded(y, 1) if y.rank == 1 else y


def concatenated(operands: Sequence[Operand], axis: int) -> Tensor:
    axis = next(x for x in operands if isinstance(x, Tensor)).axis(axis)
    xs = aligned([as_vector(x) if isinstance(x, Tensor) and x.time == axis else x for x in operands])
    network, used = xs[0].network, Counter[int]()
    for x in xs:
        used[x.node] += without_repeats(x.index).size
    xs = [x.trimmed() if used[x.node] < network.values[x.node].width else x for x in xs]  # halves may be rejoined
    if len({resized(x.index.shape, axis, 1) for x in xs}) > 1:
        raise ModelError("the tensors that it joins differ along another axis")
    check_size(resized(xs[0].index.shape, axis, sum(x.index.shape[axis] for x in xs)))
    nodes = list(dict.fromkeys(x.node for x in xs))
    starts = dict(zip(nodes, accumulate((network.values[node].width for node in nodes), initial=0), strict=False))
    return replace(
        xs[0],
        node=network.add(stages.Concatenate(), *nodes),
        index=np.concatenate([x.index + starts[x.node] for x in xs], axis),
        is_boolean=all(x.is_boolean for x in xs),
        is_state=all(x.is_state for x in xs),
    )


def padded(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """With zeros."""
    if x.axis(axis) == x.time:
        return x.then(stages.Pad(before, after))
    zero = constant(x.network, 0.0, x.rank, x.batch)
    start, end = (zero.viewed(np.broadcast_to(0, resized(x.index.shape, axis, count))) for count in (before, after))
    return concatenated([*[start] * bool(before), x, *[end] * bool(after)], axis)

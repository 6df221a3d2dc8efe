"""Operators that are first described, and applied later.

A user's `select` can name a layer of a graph that the trace never reached, because something before it is unsupported.
So an operator that is a whole layer returns a StageOp or a RecurrentOp, which needs only its weights.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.trace.network import STEP_NUMBERS
from lstmext.formats.trace.ops import array, elementwise
from lstmext.formats.trace.sizes import OPEN_BATCH
from lstmext.formats.trace.tensors import Operand, Tensor, constant, fold, is_constant, is_data, known
from lstmext.ir.fields import weight
from lstmext.ir.stages import Activation, Embedding, Operation, Recurrent, Scale, Stage
from lstmext.records import record


@record(frozen=True)
class StageOp:
    """A chain of stages. The features that they mix or tell apart lie along `axes`, and windows slide `along` some."""

    source: Operand
    stages: Sequence[Stage]
    axes: Sequence[int] = ()
    along: Sequence[int] = ()


@record(frozen=True)
class RecurrentOp:
    """A recurrent operator. `shape_outputs` turns y, h and c into the operator's own outputs."""

    source: Operand  # Its shape is (T,B,I), (B,T,I) or (B,I).
    layer: Recurrent
    layout: Literal["time-major", "batch-first", "step"]
    shape_outputs: Callable[[Tensor, Tensor, Tensor], list[Tensor]]  # h and c are (B, all cells).
    states: Sequence[tuple[Operand | None, Operand | None]]  # Each cell has an h and a c of shape (B, width).
    lengths: Operand | None = None
    mask: int | None = None  # A masked layer reads this node.


RunGraph = Callable[
    [Any, Mapping[str, Operand], Sequence[str]], list[Operand]
]  # It takes a Graph, its inputs, and the names that are wanted.


class LoopOp(NamedTuple):
    """A loop. An iteration gives the next of each value that it carries, and then any that are stacked."""

    initial: Sequence[Operand]
    shapes: Sequence[Sequence[int | None] | None]  # The body declares these.
    unchanged: set[int]
    # These must hold for an iteration to run.
    goes_on: Callable[[RunGraph, Callable[[int], list[Operand]], int], list[Operand]]
    step: Callable[
        [RunGraph, list[Operand], Callable[[Operand], Operand]], list[Operand]
    ]  # The last argument is applied to values from outside.
    finish: Callable[[list[Operand]], list[Operand]]  # This makes the operator's own outputs.


OpResult = Operand | list[Tensor] | list[Operand] | StageOp | RecurrentOp | LoopOp


def followed_by(result: OpResult, activation: Activation) -> OpResult:
    if isinstance(result, StageOp):
        return replace(result, stages=[*result.stages, activation])
    return elementwise.activate(result, activation) if isinstance(result, Tensor) else result


def axes_from(x: Operand, axis: int) -> Sequence[int]:
    """Return this axis and all after it."""
    return range(x.axis(axis), x.ndim) if isinstance(x, Tensor) else [-1]


def gather(x: Tensor, indices: Operand, axis: int) -> OpResult:
    """A gather is an embedding if the indices are the data."""
    if is_constant(x) and not is_constant(indices) and x.axis(axis) == 0:
        return StageOp(indices, [Embedding(weight("the table", x.stored("the table"), ("tokens", "width")))])
    numbers = known(indices) if is_data(indices) and known(indices).values.tolist() == [STEP_NUMBERS] else None
    if numbers and x.is_time(axis) and x.time == numbers.time and not numbers.reversed:
        return x
    return array.gather(x, axis, indices.ints(), indices.as_constant().shape)


def gather_nd(x: Tensor, indices: Operand, batch_dims: int = 0) -> OpResult:
    if batch_dims or known(indices).shape[-1:] != (1,):
        raise ModelError("it is understood only where it picks along the first axis alone")
    return gather(x, known(indices).squeeze([-1]), 0)


def arithmetic(operation: Operation, a: Operand, b: Operand) -> OpResult:
    """Arithmetic with one stored number, or a vector of them, is a stage that select may name."""
    source, other = (b, a) if is_constant(a) else (a, b)
    if isinstance(other, Tensor) and is_constant(other) and not (is_constant(source) or other.from_sizes):
        axes = [axis - other.ndim for axis, size in enumerate(other.shape) if size != 1]
        is_vector = len(axes) <= 1 and not (other.stretched and other.values.size >= OPEN_BATCH)
        if is_vector and (stages := elementwise.with_constant(operation, other.values.ravel(), other is b)):
            elementwise.check_exact(operation, source, other)
            return StageOp(source.with_rank(other.ndim) if isinstance(source, Tensor) else source, stages, axes)
    return elementwise.combine(operation, a, b)


def celu(x: Operand, /, alpha: float = 1.0) -> StageOp:
    if alpha <= 0:
        raise ModelError("its alpha is not positive")
    return StageOp(x, [Scale(np.array([1 / alpha])), Activation("elu", 1.0), Scale(np.array([alpha]))])


def negated(x: Operand) -> OpResult:
    return fold(np.negative, x) if is_constant(x) else arithmetic("multiply", x, constant(-1.0))

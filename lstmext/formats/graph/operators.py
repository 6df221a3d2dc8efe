"""The terms in which a format describes its graph, and the operators that formats have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from lstmext.arrays import Array
from lstmext.checks import weight
from lstmext.errors import ModelError
from lstmext.formats.chain import Rescale
from lstmext.formats.graph import symbolic
from lstmext.formats.graph.symbolic import Tensor, check_size, constant
from lstmext.spec import Embedding, Merge, Recurrent, Stage


@dataclass(frozen=True)
class Opaque:
    """A tensor that can't be followed: a further input of the graph, or what a refused operator gives."""

    reason: str
    given: bool = False  # it is an input or zeros, at most moved about, so it may be a state or the lengths


Value = Tensor | Opaque


@dataclass(frozen=True)
class Compute:
    """Stages that treat each step of `source` alone. `axis`, if they mix features, is where those must lie."""

    source: Value
    stages: Sequence[Stage | Rescale]
    axis: int | None = None


@dataclass(frozen=True)
class Combine:
    """The sum or product of two data tensors."""

    a: Value
    b: Value
    merge: Merge


@dataclass(frozen=True)
class Recur:
    """An LSTM operator. `shape_outputs` turns y, h and c into the operator's own outputs."""

    source: Value  # (T,B,I), (B,T,I) or (B,I)
    layer: Recurrent
    layout: Literal["time-major", "batch-first", "step"]
    shape_outputs: Callable[[Tensor, Tensor, Tensor], list[Tensor]]  # y is like source; h and c are (B, all cells)
    states: Sequence[tuple[Value | None, Value | None]]  # for each cell, h and c of shape (B, width)
    lengths: Value | None = None


Outcome = Value | list[Tensor] | Compute | Combine | Recur


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    inputs: Sequence[str]  # "" is an absent operand
    outputs: Sequence[str]
    describe: Callable[..., Outcome]  # takes the operands' values, with None for an absent one
    kind: Literal["lstm", "lookup", "move", "join", "shape", "other"]  # a lookup's second operand may be tokens


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)  # each after those that it reads
    constants: dict[str, Array] = field(default_factory=dict)
    inputs: dict[str, list[int | None] | None] = field(default_factory=dict)  # shapes, with None for what is open
    outputs: list[str] = field(default_factory=list)

    @cached_property
    def named(self) -> dict[str, list[Node]]:
        """The nodes that have each name, or else the one that makes the tensor of that name."""
        own: dict[str, list[Node]] = {}
        for node in self.nodes:
            own.setdefault(node.name, []).append(node)
        return {name: [node] for node in self.nodes for name in node.outputs} | own


def is_constant(value: Value | None) -> bool:
    return isinstance(value, Tensor) and not value.chains


def fixed(value: Value | None, name: str) -> Array:
    """The values of an operand that must be the same for every input."""
    if not isinstance(value, Tensor) or value.chains or value.from_sizes:
        reason = f" ({value.reason})" if isinstance(value, Opaque) else ""
        raise ModelError(f"{name} must be stored in the file, not computed or given as an input{reason}")
    return value.values


def ints(value: Value | None) -> list[int]:
    """Sizes, axes or indices, which may be computed from the data's shape."""
    if not isinstance(value, Tensor) or value.chains or value.values.dtype.kind not in "iu":
        raise ModelError("its sizes or indices depend on the data")
    return [int(number) for number in value.values.flat]


def folded(function: Callable[..., object], *operands: Value) -> Tensor:
    """Apply a NumPy function to constants."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor) and not operand.chains]
    if len(tensors) < len(operands):
        raise ModelError("this operator is understood only on constants")
    check_size(np.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    return constant(function(*(tensor.values for tensor in tensors)), any(tensor.from_sizes for tensor in tensors))


def broadcast(x: Value, shape: Value) -> Value:
    """This is how a state gets its batch size, so it need not be known."""
    if isinstance(shape, Opaque) and isinstance(x, Tensor) and not x.chains:
        if not x.values.any():
            return replace(shape, given=True)
        if x.ndim == 3:
            return x

    def spread(values: Array) -> Array:
        check_size(full := np.broadcast_shapes(values.shape, tuple(ints(shape))))
        return np.broadcast_to(values, full)

    return folded(spread, x)


def cast(x: Tensor, dtype: np.dtype[np.generic]) -> Tensor:
    """Data stays as it is: all floats are computed in the model's type, and tokens are whole already."""
    if not x.chains:
        return replace(x, values=x.values.astype(dtype))
    is_tokens = all(not chain.width for chain in x.chains)
    if dtype.name in ("float16", "bfloat16", "float32", "float64") or (is_tokens and dtype.name in ("int32", "int64")):
        return x
    raise ModelError(f"it rounds the data to {dtype.name}")


def shape_of(x: Value) -> Tensor:
    if isinstance(x, Opaque):
        raise ModelError(x.reason)
    return constant(np.array(x.shape, np.int64), from_sizes=True)


def gather(x: Tensor, indices: Value, axis: int) -> Outcome:
    """An embedding, if the indices are the data."""
    if is_constant(x) and not is_constant(indices) and axis == 0:
        return Compute(indices, [Embedding(weight("the table", fixed(x, "the table"), ("tokens", "width")))])
    return symbolic.gather(x, axis, np.reshape(ints(indices), getattr(indices, "shape", ())))


def arithmetic(operation: str, a: Value, b: Value) -> Outcome:
    """add, subtract, multiply or divide, elementwise."""
    if is_constant(a) and is_constant(b):
        return folded(_divide if operation == "divide" else getattr(np, operation), a, b)
    if not is_constant(a) and not is_constant(b) and operation in ("add", "multiply"):
        return Combine(a, b, "sum" if operation == "add" else "multiply")
    data_first = not is_constant(a)
    source, values = (a, fixed(b, "its second operand")) if data_first else (b, fixed(a, "its first operand"))
    if values.size != (values.shape or (1,))[-1] or (isinstance(source, Tensor) and values.ndim > source.ndim):
        raise ModelError(f"its constant of shape {values.shape} is not the same for every step and row")
    if operation == "divide" and not data_first:
        raise ModelError("it divides by the data")
    number, one, zero = values.astype(np.float64).ravel(), np.ones(1), np.zeros(1)
    subtraction = (one, -number) if data_first else (-one, number)
    scale, shift = {"add": (one, number), "subtract": subtraction, "multiply": (number, zero)}.get(
        operation, (1 / number, zero)
    )
    return Compute(source, [Rescale(scale, shift)], -1 if number.size > 1 else None)


def _divide(a: Array, b: Array) -> Array:
    return np.asarray(np.trunc(a / b).astype(a.dtype) if a.dtype.kind in "iu" else a / b)

"""The terms in which a format describes its graph, and the operators that formats have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.graph import symbolic
from lstmext.formats.graph.symbolic import Tensor, check_size, constant, distinct
from lstmext.formats.linear import Rescale
from lstmext.ir.fields import weight
from lstmext.ir.stages import Embedding, Merge, Recurrent, Stage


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
    supported: bool = True  # the format knows this kind of operator

    @property
    def moves(self) -> bool:
        """Whether it only picks and arranges elements."""
        return self.kind in ("move", "join", "lookup")

    @property
    def data(self) -> Sequence[str]:
        """The operands whose values may pass through it, as a shape's or an initial state's do not."""
        return () if self.kind == "shape" else self.inputs[:1] if self.kind in ("lstm", "move") else self.inputs


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)  # each after those that it reads
    constants: dict[str, Array] = field(default_factory=dict)
    inputs: dict[str, list[int | None] | None] = field(default_factory=dict)  # shapes, with None for what is open
    outputs: list[str] = field(default_factory=list)
    shapes: dict[str, list[int | None] | None] = field(default_factory=dict)  # of the tensors that declare one

    @cached_property
    def named(self) -> dict[str, list[Node]]:
        """The nodes that have each name, or else the one that makes the tensor of that name."""
        own: dict[str, list[Node]] = {}
        for node in self.nodes:
            own.setdefault(node.name, []).append(node)
        return {name: [node] for node in self.nodes for name in node.outputs} | own

    def upstream(self, end: Node) -> list[Node]:
        """The nodes whose values reach this one, in order."""
        needed, found = set(end.data), []
        for node in reversed(self.nodes):
            if needed.intersection(filter(None, node.outputs)):
                needed.update(node.data)
                found.append(node)
        return found[::-1]

    def downstream(self, start: Node) -> list[Node]:
        """The nodes that this one's values reach, in order."""
        reached, found = set(start.outputs), []
        for node in self.nodes:
            if reached.intersection(filter(None, node.data)):
                reached.update(node.outputs)
                found.append(node)
        return found

    def handle(self, node: Node) -> str:
        """A name that selects this node: its own if that will do, else an output's."""
        names = [name for name in (node.name, *node.outputs) if name and name == name.strip() and "," not in name]
        return next((name for name in names if self.named.get(name) == [node]), node.name)


def is_constant(value: Value | None) -> bool:
    return isinstance(value, Tensor) and not value.chains


def fixed(value: Value | None, name: str) -> Array:
    """The values of an operand that must be the same for every input."""
    if not isinstance(value, Tensor) or value.chains or value.from_sizes:
        reason = f" ({value.reason})" if isinstance(value, Opaque) else ""
        raise ModelError(f"{name} must be stored in the file, not computed or given as an input{reason}")
    if value.stretched:
        check_size(value.shape, stretched=True)
    return value.values


def ints(value: Value | None) -> list[int]:
    """Sizes, axes or indices, which may be computed from the data's shape."""
    if not isinstance(value, Tensor) or value.chains or value.values.dtype.kind not in "iu":
        raise ModelError("its sizes or indices depend on the data")
    check_size(value.shape, value.stretched)
    return [int(number) for number in value.values.flat]


def only_constant(value: Value) -> Tensor:
    if not isinstance(value, Tensor) or value.chains:
        raise ModelError("this operator is understood only on constants")
    return value


def folded(function: Callable[..., Any], *operands: Value) -> Tensor:
    """Apply an elementwise NumPy function to constants."""
    tensors = list(map(only_constant, operands))
    parts, stretched = [distinct(x.values) for x in tensors], any(x.stretched for x in tensors)
    check_size(np.broadcast_shapes(*(part.shape for part in parts)), stretched)
    values = np.broadcast_to(function(*parts), np.broadcast_shapes(*(x.shape for x in tensors)))
    return replace(constant(values, any(x.from_sizes for x in tensors)), stretched=stretched)


def is_zero(value: Value | None) -> bool:
    return isinstance(value, Tensor) and not value.chains and not distinct(value.values).any()


def broadcast(x: Value, shape: Value) -> Value:
    """This is how a state gets its batch size, so it need not be known."""
    if isinstance(shape, Opaque) and is_zero(x):
        return replace(shape, given=True)
    x = only_constant(x)
    if isinstance(shape, Opaque) and x.ndim == 3:
        return x
    values = np.broadcast_to(x.values, np.broadcast_shapes(x.shape, tuple(ints(shape))))
    stretched = x.stretched or only_constant(shape).from_sizes
    if not stretched:
        check_size(values.shape)
    return replace(constant(values, x.from_sizes), stretched=stretched)


def tile(x: Value, repeats: Value) -> Value:
    if isinstance(repeats, Opaque):
        return broadcast(x, repeats)
    x, counts = only_constant(x), ints(repeats)
    if len(counts) != x.ndim:
        raise ModelError(f"it has {len(counts)} repeats for {x.ndim} axes")
    part, stretched = distinct(x.values), x.stretched or repeats.from_sizes
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    copies = [1 if size == 1 else count for size, count in zip(part.shape, counts, strict=True)]
    check_size([*part.shape, *copies] if stretched else shape, stretched)
    return replace(x, values=np.broadcast_to(np.tile(part, copies), shape), stretched=stretched)


def cast(x: Tensor, dtype: np.dtype[np.generic]) -> Tensor:
    """Data stays as it is: all floats are computed in the model's type, and tokens are whole already."""
    is_float = dtype.name in ("float16", "bfloat16", "float32", "float64")
    if not x.chains:
        if not is_float and dtype.kind not in "biu":  # each format has its own way to saturate a narrower type
            raise ModelError(f"it converts to {dtype.name}")
        return folded(lambda values: values.astype(dtype), x)
    is_tokens = all(not chain.width for chain in x.chains)
    if dtype.name in ("float32", "float64", "int32", "int64") if is_tokens else is_float:
        return x
    raise ModelError(f"it rounds the data to {dtype.name}")


def shape_of(x: Value) -> Tensor:
    if isinstance(x, Opaque):
        raise ModelError(x.reason)
    return constant(np.array(x.shape, np.int64), from_sizes=True)


def gather(x: Tensor, indices: Value, axis: int) -> Outcome:
    """An embedding, if the indices are the data."""
    if is_constant(x) and not is_constant(indices) and x.axis(axis) == 0:
        return Compute(indices, [Embedding(weight("the table", fixed(x, "the table"), ("tokens", "width")))])
    return symbolic.gather(x, axis, np.array(ints(indices), np.int64).reshape(only_constant(indices).shape))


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
    if values.dtype.kind in "biu" and (operation == "divide" or values.dtype.name not in ("int32", "int64")):
        raise ModelError(f"it computes in {values.dtype.name}, which rounds or wraps the data")
    number, one, zero = values.astype(np.float64).ravel(), np.ones(1), np.zeros(1)
    subtraction = (one, -number) if data_first else (-one, number)
    scale, shift = {"add": (one, number), "subtract": subtraction, "multiply": (number, zero)}.get(
        operation, (1 / number, zero)
    )
    return Compute(source, [Rescale(scale, shift)], -1 if number.size > 1 else None)


def negated(x: Value) -> Outcome:
    return folded(np.negative, x) if is_constant(x) else arithmetic("multiply", x, constant(-1.0))


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero, and stay exact past 2**53."""
    if a.dtype.kind not in "iu":
        return np.asarray(a / b)
    if not b.all():
        raise ModelError("it divides an integer by zero")
    return np.asarray((a - np.fmod(a, b)) // b)

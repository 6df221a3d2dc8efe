"""A graph's tensors.

A constant holds its values. A data tensor holds, for one step of one row, the id of each feature in a network, and
marks its time and batch axes. The same code therefore folds constants and sees through transposes and reshapes.

A constant that repeats along an axis has a stride of 0 there. Operators work on its `distinct` part, so a state for
any number of rows takes the memory of one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.graph.network import Network
from lstmext.formats.graph.sizes import OPEN_BATCH, OTHER_BATCH, Span, check_size, size_of
from lstmext.records import record

Spans = tuple[tuple[Span, ...], ...]  # for each axis; several where a reshape has folded time into the batch


@record(frozen=True, eq=False)
class Tensor:
    values: Array  # an axis is its spans, and inside them these values
    spans: Spans
    is_data: bool = False
    home: Network | None = None  # of data, and of a constant that was computed from the data's shape
    reversed: bool = False  # time runs backwards
    whole: bool = False  # data of an integer type
    elsewhere: Array | None = None  # a constant's values for an input of another shape
    stretched: bool = False  # a constant repeated to a size that follows the input's
    unsettled: bool = False  # a constant that rests on comparing an open size, which is only a stand-in

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(
            n * math.prod(s.size for s in spans) for n, spans in zip(self.values.shape, self.spans, strict=True)
        )

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def network(self) -> Network:
        if self.home is None:
            raise ModelError("it computes on a constant, not on the input")
        return self.home

    @property
    def time(self) -> Span | None:
        return next((span for spans in self.spans for span in spans if span.label == "time"), None)

    @property
    def from_sizes(self) -> bool:
        return self.elsewhere is not None and bool((distinct(self.elsewhere) != distinct(self.values)).any())

    def labels(self, axis: int, hints: bool = False) -> list[str]:
        return [span.label for span in self.spans[axis] if hints or span.size != 1]

    def is_time(self, axis: int) -> bool:
        return self.labels(axis, hints=True) == ["time"] and self.values.shape[axis] == 1

    def axis(self, axis: int) -> int:
        if not -self.ndim <= axis < self.ndim:
            raise ModelError(f"its axis is {axis}, but the tensor has {self.ndim}")
        return int(axis) % self.ndim

    def spans_with(self, axis: int, *spans: Span) -> Spans:
        axis = self.axis(axis)
        return (*self.spans[:axis], spans, *self.spans[axis + 1 :])

    def moved(self, move: Callable[[Array], Any], spans: Spans) -> Tensor:
        elsewhere = None if self.elsewhere is None else np.asarray(move(self.elsewhere))
        return replace(self, values=np.asarray(move(self.values)), elsewhere=elsewhere, spans=spans)

    def node(self, ids: Array | None = None) -> int:
        """The place of a node that gives all its features in order, or these of them."""
        return self.network.node(self.values if ids is None else ids, self.time)

    def sequence(self) -> int:
        return self.network.sequence(self.node(), self.time)


@record(frozen=True)
class Opaque:
    """A tensor that can't be followed: an input of the graph that is no x, or what a refused operator gives."""

    reason: str
    given: bool = False  # it is an input or zeros, at most moved about, so it may be a state


Value = Tensor | Opaque


def constant(values: object) -> Tensor:
    array = np.asarray(values)
    return Tensor(array, ((),) * array.ndim)


def output_of(network: Network, place: int, *spans: Span) -> Tensor:
    """A node's whole output, with its features after the given axes."""
    ids = network.ids(place).reshape(*(1,) * len(spans), -1)
    return Tensor(ids, (*((span,) for span in spans), ()), True, network)


def distinct(values: Array) -> Array:
    """A view with size 1 along each axis that only repeats."""
    return np.asarray(values[tuple(slice(None if stride else 1) for stride in values.strides)])


def is_uniform(values: Array, axis: int) -> bool:
    part = distinct(values)
    return bool((part == part.take([0], axis)).all())


def known(value: Value) -> Tensor:
    if isinstance(value, Opaque):
        raise ModelError(value.reason)
    return value


def is_constant(value: Value | None) -> bool:
    return isinstance(value, Tensor) and not value.is_data


def is_data(value: Value | None) -> bool:
    return isinstance(value, Tensor) and value.is_data


def is_given(value: Value | None) -> bool:
    return isinstance(value, Opaque) and value.given


def is_zero(value: Value | None) -> bool:
    return isinstance(value, Tensor) and not value.is_data and not distinct(value.values).any()


def truth(value: Value) -> bool | None:
    """Of a condition. None unless it is one constant."""
    is_known = isinstance(value, Tensor) and not value.is_data and value.values.size == 1
    return bool(known(value).values.item()) if is_known else None


def only_constant(value: Value) -> Tensor:
    if not isinstance(value, Tensor) or value.is_data:
        raise ModelError("this operator is understood only on constants")
    return value


def fixed(value: Value | None, name: str) -> Array:
    """The values of an operand that must be the same for every input."""
    if not isinstance(value, Tensor) or value.is_data or value.from_sizes:
        reason = f" ({value.reason})" if isinstance(value, Opaque) else ""
        raise ModelError(f"{name} must be stored in the file, not computed or given as an input{reason}")
    if value.stretched:
        check_size(value.shape, stretched=True)
    return value.values


def ints(value: Value | None) -> list[int]:
    """Sizes, axes or indices. One that follows the data's shape is a Size."""
    if not isinstance(value, Tensor) or value.is_data or value.values.dtype.kind not in "iu":
        raise ModelError("its sizes or indices depend on the data")
    check_size(value.shape, value.stretched)
    elsewhere = value.values if value.elsewhere is None else value.elsewhere
    return list(map(size_of, value.values.ravel().tolist(), elsewhere.ravel().tolist()))


def shape_of(value: Value) -> Tensor:
    x = known(value)
    elsewhere = [
        n * math.prod(span.elsewhere for span in spans) * (OTHER_BATCH if x.stretched else 1)
        for n, spans in zip(x.values.shape, x.spans, strict=True)
    ]
    return replace(constant(np.array(x.shape, np.int64)), home=x.home, elsewhere=np.array(elsewhere, np.int64))


def computed(function: Callable[..., Any], operands: Sequence[Tensor]) -> Tensor:
    """What a NumPy function gives for the values of some constants."""
    result = constant(function(*(x.values for x in operands)))
    if all(x.elsewhere is None for x in operands):
        return result
    elsewhere = np.asarray(function(*(x.values if x.elsewhere is None else x.elsewhere for x in operands)))
    home, unsettled = next((x.home for x in operands if x.home), None), any(x.unsettled for x in operands)
    return replace(result, home=home, elsewhere=elsewhere, unsettled=unsettled)


def folded(function: Callable[..., Any], *operands: Value) -> Tensor:
    """Apply an elementwise NumPy function to constants."""
    tensors = list(map(only_constant, operands))
    shape, stretched = np.broadcast_shapes(*(x.shape for x in tensors)), any(x.stretched for x in tensors)
    check_size(np.broadcast_shapes(*(distinct(x.values).shape for x in tensors)), stretched)
    result = computed(lambda *arrays: np.broadcast_to(function(*map(distinct, arrays)), shape), tensors)
    return replace(result, stretched=stretched, unsettled=result.unsettled or _compares_open(result, tensors))


def _compares_open(result: Tensor, operands: Sequence[Tensor]) -> bool:
    """No size is under one, so a comparison with zero holds for all."""
    if result.values.dtype.kind != "b" or result.elsewhere is None or len(operands) != 2:
        return False
    is_open = any(x.from_sizes and x.values.max() > OPEN_BATCH // 2 for x in operands)
    return is_open and all(x.values.max() > 0 for x in operands)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.moved(lambda values: values.transpose(order), tuple(x.spans[axis] for axis in order))


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    rank, old = x.ndim + len(axes), iter(x.spans)
    new = {axis % rank for axis in axes}
    spans = tuple(() if axis in new else next(old, ()) for axis in range(rank))
    return x.moved(lambda values: np.expand_dims(values, tuple(axes)), spans)


def with_rank(x: Tensor, rank: int) -> Tensor:
    return unsqueeze(x, range(rank - x.ndim))


def squeeze(x: Tensor, axes: Sequence[int] | None) -> Tensor:
    gone = {axis for axis, size in enumerate(x.shape) if size == 1} if axes is None else set(map(x.axis, axes))
    if any(x.shape[axis] != 1 for axis in gone):
        raise ModelError("it squeezes an axis whose size is not fixed at 1")
    spans = tuple(spans for axis, spans in enumerate(x.spans) if axis not in gone)
    return x.moved(lambda values: values.squeeze(tuple(gone)), spans)

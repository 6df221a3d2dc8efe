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
from functools import partial
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.trace import symbolic
from lstmext.formats.trace.network import Network
from lstmext.formats.trace.sizes import Axis, Span, check_rank, check_size, size_of, term_of
from lstmext.formats.trace.symbolic import Lost, Origin, Rule, Term
from lstmext.records import cached_property, record

_MOST_FOLLOWED = 4096  # elements of a constant whose formulas are worked out one by one

Spans = tuple[tuple[Span, ...], ...]  # for each axis; several where a reshape has folded time into the batch


@record(frozen=True, eq=False)
class Tensor:
    values: Array  # an axis is its spans, and inside them these values
    spans: Spans
    is_data: bool = False
    home: Network | None = None  # of data, and of a constant that was computed from the data's shape
    reversed: bool = False  # time runs backwards
    is_integer: bool = False  # data of an integer type
    origins: Array | None = None  # for each element of a constant, its Origin, or None if it is a plain number
    stretched: bool = False  # a constant repeated to a size that follows the input's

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
        return next((span for spans in self.spans for span in spans if span.label == Axis.TIME), None)

    @property
    def time_axis(self) -> int | None:
        """Return the axis that holds the steps and nothing else, if there is one."""
        return next(filter(self.is_time, range(self.ndim)), None)

    @property
    def from_sizes(self) -> bool:
        return self.origins is not None and any(distinct(self.origins).flat)

    def labels(self, axis: int, hints: bool = False) -> list[Axis]:
        return [span.label for span in self.spans[self.axis(axis)] if hints or span.size != 1]

    def is_time(self, axis: int) -> bool:
        return self.labels(axis, hints=True) == [Axis.TIME] and self.values.shape[axis] == 1

    def axis(self, axis: int) -> int:
        if not -self.ndim <= axis < self.ndim:
            raise ModelError(f"its axis is {axis}, but the tensor has {self.ndim}")
        return int(axis) % self.ndim

    def size(self, axis: int) -> int:
        return self.shape[self.axis(axis)]

    def spans_with(self, axis: int, *spans: Span) -> Spans:
        axis = self.axis(axis)
        return (*self.spans[:axis], spans, *self.spans[axis + 1 :])

    def moved(self, move: Callable[[Array], Any], spans: Spans) -> Tensor:
        origins = None if self.origins is None else np.asarray(move(self.origins))
        return replace(self, values=np.asarray(move(self.values)), origins=origins, spans=spans)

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


Operand = Tensor | Opaque


def constant(values: object) -> Tensor:
    array = np.asarray(values)
    return Tensor(array, ((),) * array.ndim)


def from_file(values: Array) -> Operand:
    """Return a constant that a file stores. One that holds text or complex numbers can't be used."""
    return Opaque(f"it holds values of the type {values.dtype}") if values.dtype.kind in "OSUc" else constant(values)


def output_of(network: Network, place: int, *spans: Span) -> Tensor:
    """A node's whole output, with its features after the given axes."""
    ids = network.ids(place).reshape(*(1,) * len(spans), -1)
    return Tensor(ids, (*((span,) for span in spans), ()), True, network)


def distinct(values: Array) -> Array:
    """A view with size 1 along each axis that only repeats."""
    return np.asarray(values[tuple(slice(None if stride else 1) for stride in values.strides)])


def is_uniform(values: Array, axis: int) -> bool:
    part = distinct(values)
    return not part.size or bool((part == part.take([0], axis)).all())


def known(value: Operand) -> Tensor:
    if isinstance(value, Opaque):
        raise ModelError(value.reason)
    return value


def is_constant(value: Operand | None) -> bool:
    return isinstance(value, Tensor) and not value.is_data


def is_data(value: Operand | None) -> bool:
    return isinstance(value, Tensor) and value.is_data


def is_given(value: Operand | None) -> bool:
    return isinstance(value, Opaque) and value.given


def is_zero(value: Operand | None) -> bool:
    return isinstance(value, Tensor) and not value.is_data and not distinct(value.values).any()


def truth(value: Operand) -> bool | None:
    """Of a condition. None unless it is one constant."""
    is_known = isinstance(value, Tensor) and not value.is_data and value.values.size == 1
    return bool(known(value).values.item()) if is_known else None


def as_constant(value: Operand) -> Tensor:
    if not isinstance(value, Tensor) or value.is_data:
        raise ModelError("this operator is understood only on constants")
    return value


def stored(value: Operand | None, name: str) -> Array:
    """The values of an operand that must be the same for every input."""
    if not isinstance(value, Tensor) or value.is_data or value.from_sizes:
        reason = f" ({value.reason})" if isinstance(value, Opaque) else ""
        raise ModelError(f"{name} must be stored in the file, not computed or given as an input{reason}")
    if value.stretched:
        check_size(value.shape, stretched=True)
    return value.values


def scalar(value: Operand | None, name: str) -> Any:
    """Return the one number of an operand that is stored in the file."""
    if (values := stored(value, name)).size != 1:
        raise ModelError(f"{name} must be one number, but has the shape {values.shape}")
    return values.item()


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        raise ModelError("the shapes of its operands don't broadcast") from None


def broadcast_to(values: Array, shape: Sequence[int]) -> Array:
    if broadcast_shape(values.shape, shape) != tuple(shape):
        raise ModelError(f"its operand of the shape {values.shape} does not fit the tensor")
    return np.broadcast_to(values, shape)


def ints(value: Operand | None) -> list[int]:
    """Sizes, axes or indices. One that follows the data's shape is a Size."""
    if not isinstance(value, Tensor) or value.is_data or value.values.dtype.kind not in "iu":
        raise ModelError("its sizes or indices depend on the data")
    check_size(value.shape, value.stretched)
    return list(map(size_of, value.values.ravel().tolist(), origins_of(value).ravel().tolist()))


def one_int(value: Operand) -> int:
    if len(found := ints(value)) != 1:
        raise ModelError(f"it needs one integer, but is given {len(found)}")
    return found[0]


def origins_of(x: Tensor) -> Array:
    return _everywhere(None, x.values.shape) if x.origins is None else x.origins


def _everywhere(origin: Origin | None, shape: Sequence[int]) -> Array:
    return np.broadcast_to(np.array(origin, object), shape)


def axis_size(x: Tensor, axis: int) -> int:
    """A Size, if it follows the input's shape."""
    if x.stretched:
        return size_of(x.shape[axis], Lost(low=1))
    size: Term = x.shape[axis] // math.prod(span.size for span in x.spans[axis] if span.formula)
    for formula in filter(None, (span.formula for span in x.spans[axis])):
        size = symbolic.multiply(formula, size)
    return size_of(x.shape[axis], size if isinstance(size, Origin) else None)


def holds_size_of(sizes: Tensor, x: Tensor, axis: int) -> bool:
    """Whether each element of a constant is the size of this axis, for every input that the file takes."""
    if sizes.is_data or (distinct(sizes.values) != x.size(axis)).any():
        return False
    is_open = any(span.open for span in x.spans[axis])
    return not is_open or all(origin == term_of(axis_size(x, axis)) for origin in distinct(origins_of(sizes)).flat)


def shape_of(value: Operand) -> Tensor:
    x = known(value)
    origins = np.array([getattr(axis_size(x, axis), "origin", None) for axis in range(x.ndim)], object)
    return replace(constant(np.array(x.shape, np.int64)), home=x.home, origins=origins)


def _made_of(values: Array, origins: Array | None, operands: Sequence[Tensor]) -> Tensor:
    return replace(constant(values), home=next((x.home for x in operands if x.home), None), origins=origins)


def rearranged(move: Callable[..., Array], operands: Sequence[Tensor]) -> Tensor:
    """What a NumPy function that only picks and arranges elements gives for some constants."""
    origins = move(*map(origins_of, operands)) if any(x.from_sizes for x in operands) else None
    return _made_of(move(*(x.values for x in operands)), origins, operands)


def fold_any(function: Callable[..., Any], operands: Sequence[Tensor]) -> Tensor:
    """What any other NumPy function gives for them."""
    values = np.asarray(function(*(x.values for x in operands)))
    origins = _everywhere(Lost(), values.shape) if any(x.from_sizes for x in operands) else None
    return _made_of(values, origins, operands)


def fold(function: Callable[..., Any], *operands: Operand, rule: Rule | None = None) -> Tensor:
    """Apply an elementwise NumPy function to constants. `rule` is its meaning for formulas, if RULES lacks that."""
    tensors = list(map(as_constant, operands))
    shape, stretched = broadcast_shape(*(x.shape for x in tensors)), any(x.stretched for x in tensors)
    check_size(part := np.broadcast_shapes(*(distinct(x.values).shape for x in tensors)), stretched)
    result = fold_any(lambda *arrays: np.broadcast_to(function(*map(distinct, arrays)), shape), tensors)
    if result.origins is not None and math.prod(part) <= _MOST_FOLLOWED:
        follow = np.frompyfunc(partial(symbolic.origin_of, rule or symbolic.RULES.get(function)), len(tensors), 1)
        result = replace(result, origins=np.broadcast_to(np.array(follow(*map(_terms, tensors)), object), shape))
    return replace(result, stretched=stretched)


def _terms(x: Tensor) -> Array:
    origins = distinct(origins_of(x))
    return np.where(origins.astype(bool), origins, distinct(x.values).astype(object))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(map(x.axis, order)) != list(range(x.ndim)):
        raise ModelError(f"it puts axes in the order {list(order)}, but the tensor has {x.ndim}")
    return x.moved(lambda values: values.transpose(order), tuple(x.spans[axis] for axis in order))


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != x.axis(source)]
    order.insert(x.axis(target), x.axis(source))
    return transpose(x, order)


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    rank, old = x.ndim + len(axes), iter(x.spans)
    if len(new := {axis % rank for axis in axes if -rank <= axis < rank}) < len(axes):
        raise ModelError(f"it adds the axes {list(axes)} to a tensor that has {x.ndim}")
    check_rank(rank)
    spans = tuple(() if axis in new else next(old) for axis in range(rank))
    return x.moved(lambda values: np.expand_dims(values, tuple(axes)), spans)


def with_rank(x: Tensor, rank: int) -> Tensor:
    return unsqueeze(x, range(rank - x.ndim))


def squeeze(x: Tensor, axes: Sequence[int] | None) -> Tensor:
    gone = {axis for axis, size in enumerate(x.shape) if size == 1} if axes is None else set(map(x.axis, axes))
    if any(x.shape[axis] != 1 for axis in gone):
        raise ModelError("it squeezes an axis whose size is not fixed at 1")
    spans = tuple(spans for axis, spans in enumerate(x.spans) if axis not in gone)
    return x.moved(lambda values: values.squeeze(tuple(gone)), spans)

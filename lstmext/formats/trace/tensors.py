"""The tensors that a model is traced on.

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

_MOST_FOLLOWED = 4096  # Formulas are worked out for constants of up to so many elements.

Spans = tuple[tuple[Span, ...], ...]  # An axis has several spans if a reshape has folded time into the batch.


class _Operand:
    """The ways to read an operand that must be a constant. Each refuses data, and what can't be followed."""

    def as_constant(self) -> Tensor:
        if not isinstance(self, Tensor) or self.is_data:
            raise ModelError("this operator is understood only on constants")
        return self

    def stored(self, name: str) -> Array:
        """Return values that are the same for every input. `name` is for the message."""
        if not isinstance(self, Tensor) or self.is_data or self.from_sizes:
            reason = f" ({self.reason})" if isinstance(self, Opaque) else ""
            raise ModelError(f"{name} must be stored in the file, not computed or given as an input{reason}")
        if self.stretched:
            check_size(self.shape, stretched=True)
        return self.values

    def scalar(self, name: str) -> Any:
        if (values := self.stored(name)).size != 1:
            raise ModelError(f"{name} must be one number, but has the shape {values.shape}")
        return values.item()

    def ints(self) -> list[int]:
        """Return sizes, axes or indices. One that follows the data's shape comes as a Size."""
        if not isinstance(self, Tensor) or self.is_data or self.values.dtype.kind not in "iu":
            raise ModelError("its sizes or indices depend on the data")
        check_size(self.shape, self.stretched)
        return list(map(size_of, self.values.ravel().tolist(), origins_of(self).ravel().tolist()))

    def one_int(self) -> int:
        if len(found := self.ints()) != 1:
            raise ModelError(f"it needs one integer, but is given {len(found)}")
        return found[0]


@record(frozen=True, eq=False)
class Tensor(_Operand):
    values: Array  # An axis consists of its spans and, inside them, these values.
    spans: Spans
    is_data: bool = False
    home: Network | None = None  # Data has one, and so has a constant that comes from the data's shape.
    reversed: bool = False  # Time runs backwards.
    is_integer: bool = False  # The data has an integer type.
    origins: Array | None = None  # Each element of a constant has an Origin, or None if it is a plain number.
    stretched: bool = False  # It is a constant that is repeated to a size that follows the input's.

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
        """Return the place of a node that gives all its features in order, or else these of them."""
        return self.network.node(self.values if ids is None else ids, self.time)

    def sequence(self) -> int:
        return self.network.sequence(self.node(), self.time)

    def transpose(self, order: Sequence[int]) -> Tensor:
        if sorted(map(self.axis, order)) != list(range(self.ndim)):
            raise ModelError(f"it puts axes in the order {list(order)}, but the tensor has {self.ndim}")
        return self.moved(lambda values: values.transpose(order), tuple(self.spans[axis] for axis in order))

    def move_axis(self, source: int, target: int) -> Tensor:
        order = [axis for axis in range(self.ndim) if axis != self.axis(source)]
        order.insert(self.axis(target), self.axis(source))
        return self.transpose(order)

    def unsqueeze(self, axes: Sequence[int]) -> Tensor:
        rank, old = self.ndim + len(axes), iter(self.spans)
        if len(new := {axis % rank for axis in axes if -rank <= axis < rank}) < len(axes):
            raise ModelError(f"it adds the axes {list(axes)} to a tensor that has {self.ndim}")
        check_rank(rank)
        spans = tuple(() if axis in new else next(old) for axis in range(rank))
        return self.moved(lambda values: np.expand_dims(values, tuple(axes)), spans)

    def with_rank(self, rank: int) -> Tensor:
        return self.unsqueeze(range(rank - self.ndim))

    def squeeze(self, axes: Sequence[int] | None) -> Tensor:
        gone = (
            {axis for axis, size in enumerate(self.shape) if size == 1} if axes is None else set(map(self.axis, axes))
        )
        if any(self.shape[axis] != 1 for axis in gone):
            raise ModelError("it squeezes an axis whose size is not fixed at 1")
        spans = tuple(spans for axis, spans in enumerate(self.spans) if axis not in gone)
        return self.moved(lambda values: values.squeeze(tuple(gone)), spans)


@record(frozen=True)
class Opaque(_Operand):
    """A tensor that can't be followed: an input of the graph that is no x, or what a refused operator gives."""

    reason: str
    given: bool = False  # It is an input or zeros, at most moved about, so it may be a state.


Operand = Tensor | Opaque


def constant(values: object) -> Tensor:
    array = np.asarray(values)
    return Tensor(array, ((),) * array.ndim)


def from_file(values: Array) -> Operand:
    """Return a constant that a file stores. One that holds text or complex numbers can't be used."""
    return Opaque(f"it holds values of the type {values.dtype}") if values.dtype.kind in "OSUc" else constant(values)


def output_of(network: Network, place: int, *spans: Span) -> Tensor:
    """Return a node's whole output, with its features after the given axes."""
    ids = network.ids(place).reshape(*(1,) * len(spans), -1)
    return Tensor(ids, (*((span,) for span in spans), ()), True, network)


def distinct(values: Array) -> Array:
    """Return a view with size 1 along each axis that only repeats."""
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
    """Return the truth of a condition, or None unless it is one constant."""
    is_known = isinstance(value, Tensor) and not value.is_data and value.values.size == 1
    return bool(known(value).values.item()) if is_known else None


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        raise ModelError("the shapes of its operands don't broadcast") from None


def broadcast_to(values: Array, shape: Sequence[int]) -> Array:
    if broadcast_shape(values.shape, shape) != tuple(shape):
        raise ModelError(f"its operand of the shape {values.shape} does not fit the tensor")
    return np.broadcast_to(values, shape)


def origins_of(x: Tensor) -> Array:
    return _everywhere(None, x.values.shape) if x.origins is None else x.origins


def _everywhere(origin: Origin | None, shape: Sequence[int]) -> Array:
    return np.broadcast_to(np.array(origin, object), shape)


def axis_size(x: Tensor, axis: int) -> int:
    """Return the size of an axis. It is a Size if it follows the input's shape."""
    if x.stretched:
        return size_of(x.shape[axis], Lost(low=1))
    size: Term = x.shape[axis] // math.prod(span.size for span in x.spans[axis] if span.formula)
    for formula in filter(None, (span.formula for span in x.spans[axis])):
        size = symbolic.multiply(formula, size)
    return size_of(x.shape[axis], size if isinstance(size, Origin) else None)


def holds_size_of(sizes: Tensor, x: Tensor, axis: int) -> bool:
    """Return whether each element of a constant is the size of this axis, for every input that the file takes."""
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
    """Apply to constants a NumPy function that only picks and arranges elements, so that they keep their origins."""
    origins = move(*map(origins_of, operands)) if any(x.from_sizes for x in operands) else None
    return _made_of(move(*(x.values for x in operands)), origins, operands)


def fold_any(function: Callable[..., Any], operands: Sequence[Tensor]) -> Tensor:
    """Apply any other NumPy function to constants. The origins of the result are lost."""
    values = np.asarray(function(*(x.values for x in operands)))
    origins = _everywhere(Lost(), values.shape) if any(x.from_sizes for x in operands) else None
    return replace(_made_of(values, origins, operands), stretched=any(x.stretched for x in operands))


def fold_stored(function: Callable[..., Any], operands: Sequence[Tensor]) -> Tensor:
    """Do the same for a function that can't take numbers which come from sizes."""
    for x in operands:
        x.stored("its operand")
    return fold_any(function, operands)


def fold(function: Callable[..., Any], *operands: Operand, rule: Rule | None = None) -> Tensor:
    """Apply an elementwise NumPy function to constants. `rule` is its meaning for formulas, if RULES lacks that."""
    tensors = [x.as_constant() for x in operands]
    shape, stretched = broadcast_shape(*(x.shape for x in tensors)), any(x.stretched for x in tensors)
    check_size(part := np.broadcast_shapes(*(distinct(x.values).shape for x in tensors)), stretched)
    result = fold_any(lambda *arrays: np.broadcast_to(function(*map(distinct, arrays)), shape), tensors)
    if result.origins is not None and math.prod(part) <= _MOST_FOLLOWED:
        follow = np.frompyfunc(partial(symbolic.origin_of, rule or symbolic.RULES.get(function)), len(tensors), 1)
        result = replace(result, origins=np.broadcast_to(np.array(follow(*map(_terms, tensors)), object), shape))
    return result


def _terms(x: Tensor) -> Array:
    origins = distinct(origins_of(x))
    return np.where(origins.astype(bool), origins, distinct(x.values).astype(object))

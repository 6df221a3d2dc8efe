"""A graph's tensors, and the operators that only move their elements about.

A constant holds its values. A data tensor holds, for one step of one row, where each feature came from, and marks its
time and batch axes. The same code therefore folds constants and sees through transposes and reshapes, and it raises
ModelError for a move that mixes steps, rows and features.

A constant that repeats along an axis has a stride of 0 there. Operators work on its `distinct` part, so a state for
any number of rows takes the memory of one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.ir.stages import Stage

MOST_ELEMENTS = 1 << 27  # in a tensor that the graph computes
MOST_STRETCHED = 1_000_000  # in one whose size follows the input's, which is only a stand-in
CHAIN_STRIDE = 1 << 32  # a feature's id is its chain's number times this, plus its place in that chain's output

# Sizes that a graph leaves open get these. Nothing else has a size that they divide, so reshapes can be followed.
OPEN_STEPS, OPEN_BATCH = 1_000_003, 1009
_TO_THE_END = 1_000_000_000  # exporters write "no bound" as this or more


class Span(NamedTuple):
    """Time or batch. One of size 1 is only a hint, since a graph may drop it, or use it as any other unit axis."""

    label: str
    size: int


class Chain(NamedTuple):
    """What has been done to the input. `tap` picks from its last stage: "last", "first", "final" h or "cell" state."""

    stages: tuple[Stage, ...]
    width: int
    tap: str = ""


@dataclass(frozen=True, eq=False)
class Tensor:
    values: Array  # has size 1 along an axis that has spans
    spans: tuple[tuple[Span, ...], ...]  # for each axis; two where a reshape has joined time and batch
    chains: tuple[Chain, ...] = ()  # none in a constant
    reversed: bool = False  # time runs backwards
    from_sizes: bool = False  # a constant computed from the data's shape
    stretched: bool = False  # a constant repeated to such a size

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(
            n * math.prod(s.size for s in spans) for n, spans in zip(self.values.shape, self.spans, strict=True)
        )

    @property
    def ndim(self) -> int:
        return self.values.ndim

    def labels(self, axis: int, hints: bool = False) -> list[str]:
        return [span.label for span in self.spans[axis] if hints or span.size != 1]

    def axis(self, axis: int) -> int:
        return range(self.ndim)[axis]


def constant(values: object, from_sizes: bool = False) -> Tensor:
    array = np.asarray(values)
    return Tensor(array, ((),) * array.ndim, from_sizes=from_sizes)


def output_of(chain: Chain, spans: Sequence[tuple[Span, ...]], reversed: bool = False) -> Tensor:
    """A chain's whole output, with its features after the given axes."""
    check_size([chain.width])
    return Tensor(np.arange(chain.width).reshape(*(1,) * len(spans), -1), (*spans, ()), (chain,), reversed)


def check_size(shape: Sequence[int], stretched: bool = False) -> None:
    """Call this before a tensor's elements are written out."""
    if stretched and math.prod(shape) > MOST_STRETCHED:
        raise ModelError("it needs a constant that grows with the input's steps or rows")
    if math.prod(shape) > MOST_ELEMENTS:
        raise ModelError(f"it makes a tensor of shape {tuple(shape)}, past the limit of {MOST_ELEMENTS:,} elements")


def distinct(values: Array) -> Array:
    """A view with size 1 along each axis that only repeats."""
    return np.asarray(values[tuple(slice(None if stride else 1) for stride in values.strides)])


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    return replace(x, values=x.values.transpose(order), spans=tuple(x.spans[axis] for axis in order))


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    values, old = np.expand_dims(x.values, tuple(axes)), iter(x.spans)
    new = {axis % values.ndim for axis in axes}
    return replace(x, values=values, spans=tuple(() if axis in new else next(old) for axis in range(values.ndim)))


def squeeze(x: Tensor, axes: Sequence[int] | None) -> Tensor:
    gone = {axis for axis, size in enumerate(x.shape) if size == 1} if axes is None else set(map(x.axis, axes))
    if any(x.shape[axis] != 1 for axis in gone):
        raise ModelError("it squeezes an axis whose size is not fixed at 1")
    spans = tuple(spans for axis, spans in enumerate(x.spans) if axis not in gone)
    return replace(x, values=x.values.squeeze(tuple(gone)), spans=spans)


def reshape(x: Tensor, target: Sequence[int]) -> Tensor:
    if min(target, default=0) < -1 or target.count(-1) > 1:
        raise ModelError(f"its shape {list(target)} may leave only one size open, as -1")
    total, known = math.prod(x.shape), math.prod(size for size in target if size != -1)
    shape = [total // known if size == -1 else size for size in target]
    if math.prod(shape) != total:
        raise ModelError(f"its shape {list(target)} does not fit the tensor")

    # A span keeps its meaning if an axis of the new shape holds it, and nothing else, at the same place in memory.
    places = [(math.prod(shape[:axis]), math.prod(shape[: axis + 1])) for axis in range(len(shape))]
    spans: list[tuple[Span, ...]] = [()] * len(shape)
    start = 1
    for size, old_spans in zip(x.values.shape, x.spans, strict=True):
        for span in old_spans:
            end = start * span.size
            if span.size == 1:
                homes = [axis for axis, place in enumerate(places) if place == (start, end) and not spans[axis]]
            else:
                homes = [axis for axis, (low, high) in enumerate(places) if start % low == 0 and high % end == 0]
            if homes:
                spans[homes[0]] += (span,)
            elif span.size != 1:
                raise ModelError(f"it splits the {span.label} axis")
            start = end
        start *= size
    if any(held and math.prod(span.size for span in held) != size for held, size in zip(spans, shape, strict=True)):
        raise ModelError("it mixes steps or rows with features")
    sizes = [1 if held else size for held, size in zip(spans, shape, strict=True)]
    if _reshaping_copies(x.values, sizes):
        check_size(sizes, x.stretched)
    return replace(x, values=x.values.reshape(sizes), spans=tuple(spans))


def _reshaping_copies(values: Array, shape: Sequence[int]) -> bool:
    """Whether it joins two axes that memory keeps apart, such as one that repeats and one that does not."""
    borders = set(accumulate(shape, mul))
    axes = [(size, stride) for size, stride in zip(values.shape, values.strides, strict=True) if size != 1]
    places = accumulate((size for size, _ in axes), mul)
    return any(
        place not in borders and outer != size * inner
        for place, ((_, outer), (size, inner)) in zip(places, pairwise(axes), strict=False)
    )


def cut(x: Tensor, axis: int, bounds: slice) -> Tensor:
    """x[..., bounds, ...]. Of time it may take all, in either order, or the first or last step."""
    axis = x.axis(axis)
    size, labels = x.shape[axis], x.labels(axis, hints=True)
    taken = range(size)[bounds]
    if not labels or not (taken or x.labels(axis)):
        return replace(x, values=x.values[(slice(None),) * axis + (bounds,)], spans=_without(x, axis))

    finite = any(bound and size + 1 < abs(bound) < _TO_THE_END for bound in (bounds.start, bounds.stop))
    whole = len(taken) == size and not (finite and size in (OPEN_STEPS, OPEN_BATCH))
    if labels == ["time"] and len(taken) == 1 and (size > 1 or (taken.step > 0 and bounds.start == -1)):
        return _one_step(x, axis, taken[0])
    if whole and (taken.step > 0 or labels == ["time"]):
        return replace(x, reversed=x.reversed != (taken.step < 0))
    raise ModelError(f"it takes or reorders part of the {' and '.join(labels)} axis")


def gather(x: Tensor, axis: int, indices: Array) -> Tensor:
    axis = x.axis(axis)
    if ((indices < -x.shape[axis]) | (indices >= x.shape[axis])).any():
        raise ModelError("an index lies outside its axis")
    if not x.spans[axis]:
        part, before, after = distinct(x.values), x.values.shape[:axis], x.values.shape[axis + 1 :]
        check_size([*part.shape[:axis], indices.size, *part.shape[axis + 1 :]], x.stretched)
        values = np.broadcast_to(part.take(indices % part.shape[axis], axis), (*before, *indices.shape, *after))
        return replace(x, values=values, spans=x.spans[:axis] + ((),) * indices.ndim + x.spans[axis + 1 :])
    if indices.size != 1 or indices.ndim > 1:
        raise ModelError(f"it picks among the {' and '.join(x.labels(axis, hints=True))} axis")
    picked = cut(x, axis, slice(indices.item(), indices.item() + 1 or None))
    return picked if indices.ndim else squeeze(picked, [axis])


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, axis = parts[0], parts[0].axis(axis)
    if len(parts) == 1:
        return first
    for part in parts:
        if bool(part.chains) != bool(first.chains):
            raise ModelError("it joins data with a constant")
        if part.labels(axis):
            raise ModelError(f"it joins tensors along the {part.labels(axis)[0]} axis")
        if part.reversed != first.reversed or any(part.labels(a) != first.labels(a) for a in range(first.ndim)):
            raise ModelError("it joins tensors whose steps or rows don't line up")
    chains = tuple(dict.fromkeys(chain for part in parts for chain in part.chains))

    def renumbered(part: Tensor) -> Array:
        if not chains:
            return part.values
        numbers = np.array([chains.index(chain) for chain in part.chains])
        return np.asarray(numbers[part.values // CHAIN_STRIDE] * CHAIN_STRIDE + part.values % CHAIN_STRIDE)

    from_sizes, stretched = any(part.from_sizes for part in parts), any(part.stretched for part in parts)
    check_size([sum(distinct(part.values).size for part in parts)])
    values = _joined(list(map(renumbered, parts)), axis, stretched)
    return Tensor(values, _without(first, axis), chains, first.reversed, from_sizes, stretched)


def _joined(arrays: Sequence[Array], axis: int, stretched: bool) -> Array:
    """np.concatenate, except that what repeats in every array still takes no memory."""
    if len({(array.ndim, array.shape[:axis], array.shape[axis + 1 :]) for array in arrays}) > 1:
        raise ModelError("it joins tensors whose other axes differ")
    shape, parts = list(arrays[0].shape), list(map(distinct, arrays))
    shape[axis] = sum(array.shape[axis] for array in arrays)
    if all(part.shape[axis] == 1 and np.array_equal(part, parts[0]) for part in parts):
        return np.broadcast_to(parts[0], shape)
    sizes = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    before, after = sizes[:axis], sizes[axis + 1 :]
    check_size([*before, shape[axis], *after], stretched)
    blocks = [np.broadcast_to(p, (*before, a.shape[axis], *after)) for p, a in zip(parts, arrays, strict=True)]
    return np.broadcast_to(np.concatenate(blocks, axis), shape)


def _without(x: Tensor, axis: int) -> tuple[tuple[Span, ...], ...]:
    return (*x.spans[:axis], (), *x.spans[axis + 1 :])


def _one_step(x: Tensor, axis: int, step: int) -> Tensor:
    if step not in (0, x.shape[axis] - 1):
        raise ModelError(f"it takes step {step}, where only the last step can be kept")
    tap = "last" if (step == x.shape[axis] - 1) != x.reversed else "first"
    return Tensor(x.values, _without(x, axis), tuple(chain._replace(tap=chain.tap or tap) for chain in x.chains))

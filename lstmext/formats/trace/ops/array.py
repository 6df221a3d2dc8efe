"""The operators that only move elements about. One that mixes steps, rows and features is refused."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul
from types import EllipsisType

import numpy as np

from lstmext import limits
from lstmext.arrays import Array
from lstmext.errors import ModelError, listed, zipped
from lstmext.formats.trace import pairs, time_axis
from lstmext.formats.trace.broadcasting import aligned, as_data, lined_up
from lstmext.formats.trace.network import STEP_NUMBERS
from lstmext.formats.trace.sizes import GROWS, NOT_FOLLOWED, Axis, Size, Span, across, check_rank, check_size
from lstmext.formats.trace.symbolic import TO_THE_END
from lstmext.formats.trace.tensors import (
    Opaque,
    Operand,
    Spans,
    Tensor,
    broadcast_shape,
    constant,
    distinct,
    is_uniform,
    is_zero,
    known,
    rearranged,
)
from lstmext.ir.stages import Crop, Pad, PadMode

Key = int | slice | EllipsisType | None


def reshape(x: Tensor, target: Sequence[int]) -> Tensor:
    """Joining time with features flattens the steps. An axis that joins the batch must be taken out again later."""
    if min(target, default=0) < -1 or target.count(-1) > 1:
        raise ModelError(f"its shape {list(target)} may leave only one size open, as -1")
    check_rank(len(target))
    total, given = math.prod(x.shape), math.prod(size for size in target if size != -1)
    shape = [total // (given or 1) if size == -1 else int(size) for size in target]
    if math.prod(shape) != total:
        for span in (span for held in x.spans for span in held if span.open and total and -1 not in target):
            if given and not given * span.size % total:  # PyTorch's attention keeps its example's size like this.
                x.network.imply(span, given * span.size // total)
        raise ModelError(f"its shape {list(target)} does not fit the tensor")
    if tuple(shape) == x.shape:
        return x
    if not total and any(map(x.labels, range(x.ndim))):
        raise ModelError("it leaves no features")

    if len(x.spans[0] if x.ndim else ()) > 1 and shape[:1] == [x.shape[0]]:  # Time stays folded into the batch.
        return x.moved(lambda values: values.reshape(len(values), *shape[1:]), (x.spans[0], *[()] * len(shape[1:])))
    spans, buried = _spans_in(x, shape)
    sizes = [size // math.prod(span.size for span in held) for held, size in zip(spans, shape, strict=True)]
    if x.time and not x.time.open and any(held == (x.time,) and n > 1 for held, n in zip(spans, sizes, strict=True)):
        x = _unfolded(x)
        return reshape(time_axis.as_features(x, next(filter(x.is_time, range(x.ndim)))), shape)
    if buried:
        raise ModelError("it mixes steps or rows with features")
    if _reshaping_copies(x.values, sizes):
        check_size(sizes, x.stretched)
    return x.moved(lambda values: values.reshape(sizes), spans)


def regroup(x: Tensor, target: Sequence[int]) -> Tensor:
    """Reshape a tensor whose time axis is not in doubt. If the new shape has no room for it, steps become features."""
    with suppress(ModelError):
        y = reshape(x, target)
        if all(y.values.shape[axis] == 1 for axis in range(1, y.ndim) if y.labels(axis)):
            return y
    return reshape(time_axis.flattened(x), target)


def _spans_in(x: Tensor, shape: Sequence[int]) -> tuple[Spans, bool]:
    """Put each span on the axis that holds its place in memory. Also say whether features come before any span."""
    places = list(pairwise(accumulate(shape, mul, initial=1)))
    spans: list[tuple[Span, ...]] = [()] * len(shape)
    start, buried = 1, False
    for size, old_spans in zip(x.values.shape, x.spans, strict=True):
        for span in old_spans:
            end = start * span.size
            if span.size == 1:
                homes = [axis for axis, place in enumerate(places) if place == (start, end) and not spans[axis]]
            else:
                homes = [axis for axis, (low, high) in enumerate(places) if start % low == 0 and high % end == 0]
            if homes:
                buried |= start != places[homes[0]][0] * math.prod(outer.size for outer in spans[homes[0]])
                spans[homes[0]] += (span,)
            elif span.size != 1:
                raise ModelError(f"it splits the {span.label} axis, and so mixes steps or rows with features")
            start = end
        start *= size
    return tuple(spans), buried


def _unfolded(x: Tensor) -> Tensor:
    """Put each span on an axis of its own."""
    sizes = [size for n, held in zip(x.values.shape, x.spans, strict=True) for size in (*[1] * len(held), n)]
    spans = tuple(spans for held in x.spans for spans in (*((span,) for span in held), ()))
    return x.moved(lambda values: values.reshape(sizes), spans)


def _reshaping_copies(values: Array, shape: Sequence[int]) -> bool:
    """Return whether a reshape joins two axes that memory keeps apart, as one that repeats and one that does not."""
    borders = set(accumulate(shape, mul))
    axes = [(size, stride) for size, stride in zip(values.shape, values.strides, strict=True) if size != 1]
    places = accumulate((size for size, _ in axes), mul)
    return any(
        place not in borders and outer != size * inner
        for place, ((_, outer), (size, inner)) in zip(places, pairwise(axes), strict=False)
    )


def slice_axis(x: Tensor, axis: int, bounds: slice) -> Tensor:
    axis = x.axis(axis)
    if bounds.step == 0:
        raise ModelError("its step is 0")
    taken = range(x.shape[axis])[bounds]
    if x.is_time(axis) and (taken or x.labels(axis)):
        return time_axis.slice_steps(x, axis, bounds)
    if len(taken) < x.shape[axis] and set(x.labels(axis)) & set(pairs.AXES):
        raise across(x.labels(axis))
    if x.spans[axis] and (taken or x.labels(axis)):
        is_far = any(bound and x.shape[axis] + 1 < abs(bound) < TO_THE_END for bound in (bounds.start, bounds.stop))
        if len(taken) < x.shape[axis] or taken.step < 0 or (is_far and any(span.open for span in x.spans[axis])):
            raise ModelError(f"it takes or reorders part of the {' and '.join(x.labels(axis, hints=True))} axis")
        return x
    _check_stored(x, axis, [bounds.start, bounds.stop, bounds.step])
    return x.moved(lambda values: values[(slice(None),) * axis + (bounds,)], x.spans_with(axis))


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    if len(set(map(x.axis, axes))) < len(axes):
        raise ModelError("it names an axis twice")
    for axis in axes:
        x = slice_axis(x, axis, slice(None, None, -1))
    return x


def index(x: Tensor, keys: Sequence[Key]) -> Tensor:
    """Return x[keys], as in NumPy's basic indexing."""
    unnamed, axis = x.ndim - sum(key is not None and key is not ... for key in keys), 0
    for key in keys:
        if key is ...:
            axis += unnamed
        elif isinstance(key, int):
            x = index_axis(x, axis, max(key, -x.size(axis)))  # TFLite takes an index before the start for the first.
        else:
            x = x.unsqueeze([axis]) if key is None else slice_axis(x, axis, key)
            axis += 1
    return x


def strided_slice(x: Tensor, begins: Operand, ends: Operand, strides: Operand, masks: Sequence[int]) -> Tensor:
    """Apply TensorFlow's StridedSlice. `masks` are its begin, end, ellipsis, new axis and shrink axis masks."""
    keys: list[Key] = []
    for place, (begin, end, stride) in enumerate(zipped(begins.ints(), ends.ints(), strides.ints())):
        no_begin, no_end, is_ellipsis, is_new, shrinks = (mask >> place & 1 for mask in masks)
        if is_ellipsis or is_new:
            keys.append(... if is_ellipsis else None)
        elif shrinks and stride <= 0:
            raise ModelError("it takes one element with a stride that is not positive")
        elif shrinks:
            keys.append(0 if no_begin else begin)
        else:
            keys.append(slice(None if no_begin else begin, None if no_end else end, stride))
    return index(x, keys)


def slice_by_size(x: Tensor, begins: Operand, sizes: Operand) -> Tensor:
    """Take so many elements along each axis, or with a size of -1, all the rest."""
    for axis, (begin, size, total) in enumerate(zipped(begins.ints(), sizes.ints(), x.shape)):
        if begin < 0 or size < -1 or begin + max(size, 0) > total:
            raise ModelError("its slice lies outside the tensor")
        x = slice_axis(x, axis, slice(begin, None if size == -1 else begin + size))
    return x


def _check_stored(x: Tensor, axis: int, indices: Sequence[int | None]) -> None:
    """An index that follows the input's shape has only the value that it has in this trace."""
    origins = [at.origin for at in indices if isinstance(at, Size)]
    if origins and x.is_data:
        raise ModelError("it picks features by the number of steps or rows")
    if any(origin.low != origin.high for origin in origins) and not (x.stretched and is_uniform(x.values, axis)):
        raise ModelError(NOT_FOLLOWED)


def split(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    """Cut an axis into parts of these sizes. One of them may be -1, for what the others leave."""
    rest = x.size(axis) - sum(sizes) - 1
    sizes = [rest if size == -1 else size for size in sizes]
    if sum(sizes) != x.shape[axis] or min(sizes, default=-1) < 0:
        raise ModelError(f"its sizes {listed(sizes)} don't divide the axis among its outputs")
    if len(sizes) > 1 and any(span.open for span in x.spans[axis]) and not isinstance(sum(sizes), Size):
        raise ModelError(f"it splits the {x.labels(axis)[0]} axis, whose size is open")
    return [slice_axis(x, axis, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


def split_evenly(x: Tensor, axis: int, count: int) -> list[Tensor]:
    if not 0 < count <= min(x.size(axis), limits.MOST_NODES):
        raise ModelError(f"it can't cut an axis of {x.size(axis)} into {count} parts")
    if x.is_time(axis) and 1 < count < x.size(axis):
        x.network.needs_own_length = True  # At another length the cuts would lie elsewhere.
    return split(x, axis, [x.size(axis) // count] * count)


def index_axis(x: Tensor, axis: int, at: int) -> Tensor:
    return gather(x, axis, [at], ())


def gather(x: Tensor, axis: int, indices: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Take elements along an axis. `shape` is that of the indices."""
    axis = x.axis(axis)
    if len(indices) and not -x.shape[axis] <= min(indices) <= max(indices) < x.shape[axis]:
        raise ModelError("an index lies outside its axis")
    if x.spans[axis] and len(indices) == 1 and len(shape) <= 1:
        picked = slice_axis(x, axis, slice(indices[0], indices[0] + 1 or None))
        return picked if shape else picked.squeeze([axis])
    _check_stored(x, axis, indices)
    x, places = time_axis.as_features(x, axis), np.array(indices, np.int64).reshape(shape)

    def take(values: Array) -> Array:
        part, before, after = distinct(values), values.shape[:axis], values.shape[axis + 1 :]
        check_size([*part.shape[:axis], places.size, *part.shape[axis + 1 :]], x.stretched)
        return np.broadcast_to(part.take(places % part.shape[axis], axis), (*before, *shape, *after))

    return x.moved(take, x.spans[:axis] + ((),) * len(shape) + x.spans[axis + 1 :])


def stack(parts: Sequence[Operand], axis: int) -> Tensor:
    return concatenate([known(x).unsqueeze([axis]) for x in parts], axis)


def unstack(x: Tensor, axis: int) -> list[Tensor]:
    limits.check("the number of its outputs", x.size(axis), limits.MOST_NODES)
    return [index_axis(x, axis, at) for at in range(x.size(axis))]


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len({x.ndim for x in parts}) != 1:
        raise ModelError("it must join tensors of one rank")
    parts = lined_up(parts, apart=(axis := parts[0].axis(axis)))
    if len({(x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise ModelError("it joins tensors whose other axes differ")
    parts = [x for x in parts if x.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    check_size([sum(distinct(x.values).size for x in parts)])
    if not any(x.is_data for x in parts):
        stretched = any(x.stretched for x in parts)
        joined = rearranged(lambda *arrays: _joined(arrays, axis, stretched), parts)
        if stretched and joined.values.size == joined.shape[axis] and not is_uniform(joined.values, axis):
            raise ModelError(NOT_FOLLOWED)  # Where one part ends would depend on the input's size.
        return replace(joined, stretched=stretched)

    if sequence := time_axis.stacked(parts, axis):
        return sequence
    network = next(x.network for x in parts if x.is_data)
    parts = aligned([time_axis.as_features(x, axis) for x in parts], apart=axis)
    parts = [as_data(x, network) for x in parts]
    values = _joined([x.values for x in parts], axis, False)
    return replace(
        parts[0], values=values, reversed=any(x.reversed for x in parts), is_integer=all(x.is_integer for x in parts)
    )


def _joined(arrays: Sequence[Array], axis: int, stretched: bool) -> Array:
    """Concatenate, so that what repeats in every array still takes no memory."""
    shape, parts = list(map(max, zip(*(array.shape for array in arrays), strict=True))), list(map(distinct, arrays))
    shape[axis] = sum(array.shape[axis] for array in arrays)
    if all(part.shape[axis] == 1 and np.array_equal(part, parts[0]) for part in parts):
        return np.broadcast_to(parts[0], shape)
    sizes = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    before, after = sizes[:axis], sizes[axis + 1 :]
    check_size([*before, shape[axis], *after], stretched)
    blocks = [np.broadcast_to(p, (*before, a.shape[axis], *after)) for p, a in zip(parts, arrays, strict=True)]
    return np.broadcast_to(np.concatenate(blocks, axis), shape)


def pad(x: Tensor, amounts: Operand, mode: PadMode = "constant", filling: Operand | None = None) -> Tensor:
    """Pad every axis. `amounts` has a row for each, with the amounts before and after."""
    value, ends = (
        float(filling.scalar("its value")) if filling else 0.0,
        constant(amounts.stored("its amounts")).ints(),
    )
    for axis, before, after in zipped(range(x.ndim), ends[::2], ends[1::2]):
        x = pad_axis(x, axis, before, after, mode, value)
    return x


def pad_axis(x: Tensor, axis: int, before: int, after: int, mode: PadMode = "constant", value: float = 0.0) -> Tensor:
    """A negative amount crops. As in PyTorch, a mirror shows what is cropped, but a wrap does not."""
    if min(before, after) < 0 < max(before, after):
        for pick in (min, max) if mode == "wrap" else (max, min):
            x = pad_axis(x, axis, pick(before, 0), pick(after, 0), mode, value)
        return x
    if not (before or after):
        return x
    if x.is_time(axis) and (mode == "constant" or x.size(axis) > 1):
        pads = Pad(before, after, value if mode == "constant" else 0.0, mode)
        return time_axis.over_time(x, axis, Crop(-before, after or None) if before + after < 0 else pads)
    x = slice_axis(time_axis.as_features(x, axis), axis, slice(-min(before, 0), min(after, 0) or None))
    size, ends = x.shape[axis], (max(before, 0), max(after, 0))
    check_size([size + sum(ends)])
    if mode != "constant":
        return gather(x, axis, np.pad(np.arange(size), ends, mode).tolist(), [size + sum(ends)])
    filling = np.array(value, np.float64 if x.is_data else x.values.dtype)
    first, last = (np.broadcast_to(filling, (*x.shape[:axis], n, *x.shape[x.axis(axis) + 1 :])) for n in ends)
    return concatenate([constant(first), x, constant(last)], axis)


def expand(value: Operand, shape: Operand) -> Operand:
    """Broadcast to a shape. This is how a state gets its batch size, so for a state the shape need not be known."""
    if isinstance(shape, Opaque):
        if is_zero(value):
            return replace(shape, given=True)
        if value.as_constant().ndim == 3:
            return value
    x = known(value).with_rank(len(sizes := shape.ints()))
    sizes = [1] * (x.ndim - len(sizes)) + sizes
    broadcast_shape(x.shape, sizes)
    return _repeated(x, [size if n == 1 else 1 for n, size in zip(x.shape, sizes, strict=True)], known(shape))


def tile(value: Operand, repeats: Operand) -> Operand:
    if isinstance(repeats, Opaque):
        return expand(value, repeats)
    x, counts = known(value), repeats.ints()
    if len(counts) != x.ndim:
        raise ModelError(f"it has {len(counts)} repeats for {x.ndim} axes")
    return _repeated(x, counts, repeats)


def repeat(x: Tensor, axis: int, count: int) -> Tensor:
    """Repeat each element along an axis."""
    if count == 1:
        return x
    x, axis = time_axis.as_features(x, axis), x.axis(axis)
    counts = [count if at == axis + 1 else 1 for at in range(x.ndim + 1)]
    copies = _repeated(replace(x, spans=x.spans_with(axis)).unsqueeze([axis + 1]), counts, constant(counts))
    return reshape(copies, [size * count if at == axis else size for at, size in enumerate(x.shape)])


def _repeated(x: Tensor, counts: Sequence[int], source: Tensor) -> Tensor:
    """Repeat along each axis. A count that the graph took from the time axis makes a time axis, and so makes data."""
    if min(counts, default=0) < 0:
        raise ModelError("it repeats something a negative number of times")
    spans = {
        axis: span
        for axis, count in enumerate(counts)
        if x.shape[axis] == 1 and source.home and (span := source.home.span_of(count))
    }
    if any(span.label == Axis.TIME and span.size > 1 for span in spans.values()):
        x = as_data(x, source.network)
    if x.is_data:
        for axis, count in enumerate(counts):
            if axis in spans and count == 1 and any(spans[axis].label in x.labels(at, True) for at in range(x.ndim)):
                continue
            if axis in spans:
                x = aligned([x, replace(x, spans=((),) * axis + ((spans[axis],),) + ((),) * (x.ndim - axis - 1))])[0]
            elif isinstance(count, Size) and count != 1:
                raise ModelError(GROWS)
            elif count != 1:
                x = replace(time_axis.as_features(x, axis), spans=x.spans_with(axis))
        counts = [1 if axis in spans else count for axis, count in enumerate(counts)]

    stretched = not x.is_data and (x.stretched or source.from_sizes)
    shape = [size * count for size, count in zip(x.values.shape, counts, strict=True)]

    def copied(values: Array) -> Array:
        part = distinct(values)
        copies = [1 if size == 1 else count for size, count in zip(part.shape, counts, strict=True)]
        check_size([*part.shape, *copies] if stretched else shape, stretched)
        return np.broadcast_to(np.tile(part, copies), shape)

    return replace(x.moved(copied, x.spans), stretched=stretched)


def arange(start: Operand, limit: Operand, delta: Operand) -> Tensor:
    """Return a range. The numbers of the steps count as data, so that a mask can be made of them."""
    end, (first, step) = limit.as_constant(), (part.scalar("its start and step") for part in (start, delta))
    if not end.from_sizes:
        check_size([math.ceil((end.values.item() - first) / step)])
        return constant(np.arange(first, end.values.item(), step, dtype=end.values.dtype))
    time = end.network.span_of(end.ints()[0])
    if not time or time.label != Axis.TIME or (first, step) != (0, 1):
        raise ModelError(GROWS)
    return Tensor(np.array([STEP_NUMBERS]), ((time,),), True, end.network, is_integer=True)


def cumulative_sum(value: Operand, axis: int, exclusive: int = 0, reverse: int = 0) -> Tensor:
    """Sum a constant, as Keras does to number the steps for a causal mask."""
    if exclusive or reverse:
        raise ModelError("a sum that is exclusive or reversed is not supported")
    if (x := value.as_constant()).stretched:
        raise ModelError(GROWS)
    return constant(np.cumsum(x.stored("its operand"), x.axis(axis), x.values.dtype))

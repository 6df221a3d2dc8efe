"""Moves a tensor's elements without changing them. Only a change to the time axis makes a stage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.keras.tensors import Tensor, as_vector, check_size, resized
from lstmext.ir.stages import Crop, Pool, Reverse, Step, Window

WHOLE = slice(None)


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [axis % x.rank for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"it puts axes in the order {order}, but is given {x.rank}")
    time = None if x.time is None else order.index(x.time)
    return replace(x, index=x.index.transpose(order), batch=order.index(x.batch), time=time)


def moved(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(target % x.rank, source)
    return transposed(x, order)


def expanded(x: Tensor, axis: int) -> Tensor:
    return moved(x.viewed(x.index[..., None]), -1, axis)


def squeezed(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in sorted(axes, reverse=True):
        if x.size(axis) != 1:
            raise ModelError(f"it drops the axis {axis}, whose size is not 1")
        x = moved(as_vector(x) if axis == x.time else x, axis, -1)
        x = x.viewed(x.index[..., 0])
    return x


def repeated(x: Tensor, axis: int, count: int, whole: bool = False) -> Tensor:
    """Each element `count` times along the axis, or else the whole of it."""
    if count == 1:
        return x
    x = as_vector(x) if axis == x.time else x
    shape = resized(x.index.shape, axis, x.index.shape[axis] * count)
    if x.index.shape[axis] == 1 and count > 0:
        return x.viewed(np.broadcast_to(x.index, shape))
    check_size(shape)
    return x.viewed(np.tile(x.index, resized((1,) * x.rank, axis, count)) if whole else x.index.repeat(count, axis))


def reshaped(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """`sizes` are those after the batch, and one may be -1. Time stays an axis if the new shape has it whole."""
    if x.batch:
        raise ModelError("it reshapes a time-major tensor, which is not supported")
    check_size(x.index.shape)
    if x.time is not None:
        around = math.prod(x.index.shape[: x.time]), math.prod(x.index.shape[x.time + 1 :])
        known = _settled(sizes, x.index.size * x.steps) if x.steps else sizes
        for axis, size in enumerate(known):
            if size == (x.steps or -1) and (math.prod(known[:axis]), math.prod(known[axis + 1 :])) == around:
                return replace(x, index=x.index.reshape(1, *known[:axis], 1, *known[axis + 1 :]), time=axis + 1)
    x = as_vector(x)
    return x.viewed(x.index.reshape(1, *_settled(sizes, x.index.size)))


def _settled(sizes: Sequence[int], total: int) -> list[int]:
    known = [total // max(1, -math.prod(sizes)) if size == -1 else size for size in sizes]
    if math.prod(known) != total or min(known, default=1) < 1:
        raise ModelError(f"it makes the {total} values of a row into {tuple(sizes)}")
    return known


def indexed(x: Tensor, key: Any) -> Tensor:
    """x[key], for whole numbers, slices, None and an ellipsis."""
    keys = list(key) if isinstance(key, list) else [key]
    bounds = [bound for each in keys if isinstance(each, slice) for bound in (each.start, each.stop, each.step)]
    others = [each for each in keys if not isinstance(each, slice) and each is not ...]
    if not all(each is None or type(each) is int for each in bounds + others):
        raise ModelError("an index that is a list or a tensor is not supported")
    if ... in keys:
        named = sum(each is not None for each in keys) - 1
        keys[keys.index(...) : keys.index(...) + 1] = [WHOLE] * (x.rank - named)
    axis = 0
    for each in keys:
        if each is None:
            x = expanded(x, axis)
        elif isinstance(each, slice):
            x = sliced(x, axis, each)
        else:
            x, axis = squeezed(sliced(x, axis, slice(each, each + 1 or None)), [axis]), axis - 1
        axis += 1
    return x


def sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    start, stop, stride = part.start or 0, part.stop, part.step or 1
    if (start, stop, stride) == (0, None, 1):
        return x
    axis = x.axis(axis)
    if axis == x.time:
        if stride == 1 and stop == (start + 1 or None):
            return replace(x.then(Step(start)), time=None, is_boolean=x.is_boolean)
        if part == slice(None, None, -1):
            return replace(x.then(Reverse()), is_boolean=x.is_boolean)
        if stride > 0 and (start >= 0 or stop is None or stop < 0):
            y = x.then(Crop(start, stop))
            return replace(y.then(Pool("max", Window(1, stride))) if stride > 1 else y, is_boolean=x.is_boolean)
        x = as_vector(x)
    index = x.index[(WHOLE,) * axis + (part,)]
    if not index.size:
        raise ModelError("it leaves an empty tensor")
    return replace(x, index=index, is_state=False)

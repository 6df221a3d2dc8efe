"""TFLite's operators that move elements about or make constants. Each is a function of its options and operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tflite

from lstmext.errors import ModelError
from lstmext.formats.tflite.math_ops import fused
from lstmext.formats.tflite.tensors import vector
from lstmext.formats.trace.ops import array, conv, deferred, elementwise
from lstmext.formats.trace.ops.deferred import Outcome
from lstmext.formats.trace.tensors import (
    Tensor,
    Value,
    constant,
    fixed,
    ints,
    is_constant,
    known,
    shape_of,
    squeeze,
    transpose,
    unsqueeze,
)


def _strided_slice(options: Any, x: Tensor, begins: Value, ends: Value, strides: Value) -> Tensor:
    if options.Offset():
        raise ModelError("its offset is not supported")
    entries = list(enumerate(zip(ints(begins), ints(ends), ints(strides), strict=True)))
    ellipsis, axis = options.EllipsisMask(), 0
    new = options.NewAxisMask() & ~ellipsis
    unnamed = x.ndim - sum(not (ellipsis | new) >> entry & 1 for entry, _ in entries)
    for entry, (begin, end, stride) in entries:
        start, stop = (
            None if mask >> entry & 1 else at for mask, at in ((options.BeginMask(), begin), (options.EndMask(), end))
        )
        if ellipsis >> entry & 1:
            axis += unnamed
        elif new >> entry & 1:
            x, axis = unsqueeze(x, [axis]), axis + 1
        elif not options.ShrinkAxisMask() >> entry & 1:
            x, axis = array.cut(x, axis, slice(start, stop, stride)), axis + 1
        elif stride > 0:
            x = array.pick(x, axis, max(start or 0, -x.shape[axis]))
        else:
            raise ModelError("it takes one element with a stride that is not positive")
    return x


def _slice(options: Any, x: Tensor, begins: Value, sizes: Value) -> Tensor:
    for axis, (begin, size, total) in enumerate(zip(ints(begins), ints(sizes), x.shape, strict=True)):
        if begin < 0 or size < -1 or begin + max(size, 0) > total:
            raise ModelError("its slice lies outside the tensor")
        x = array.cut(x, axis, slice(begin, None if size == -1 else begin + size))
    return x


def _reverse(options: Any, x: Tensor, axes: Value) -> Tensor:
    if len(set(map(x.axis, ints(axes)))) < len(ints(axes)):
        raise ModelError("it names an axis twice")
    for axis in ints(axes):
        x = array.cut(x, axis, slice(None, None, -1))
    return x


def _reshape(options: Any, x: Tensor, shape: Value | None = None) -> Tensor:
    """The shape in the options counts unless the operand is a vector."""
    in_options = shape is None or (isinstance(shape, Tensor) and shape.ndim != 1)
    return array.reshape(x, vector(options, "NewShape") if in_options else ints(shape))


def _gather(options: Any, x: Tensor, indices: Value) -> Outcome:
    if options and options.BatchDims():
        raise ModelError("its batch_dims is not supported")
    if is_constant(indices) and min(ints(indices), default=0) < 0:
        raise ModelError("it has a negative index, which TFLite does not count from the end")
    return deferred.gather(x, indices, options.Axis() if options else 0)


def _split(options: Any, x: Tensor, given: Value) -> list[Tensor]:
    (axis,), count = ints(given), options.NumSplits()
    if not 0 < count <= x.shape[axis]:
        raise ModelError(f"it can't cut an axis of {x.shape[axis]} into {count} parts")
    return array.split(x, axis, [x.shape[axis] // count] * count)


def _split_by_sizes(options: Any, x: Tensor, given: Value, along: Value) -> list[Tensor]:
    (axis,), sizes = ints(along), ints(given)
    return array.split(x, axis, [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes])


def _unpack(options: Any, x: Tensor) -> list[Tensor]:
    if x.shape[options.Axis()] != options.Num():
        raise ModelError(f"its axis does not have a fixed size of {options.Num()}")
    return [array.pick(x, options.Axis(), index) for index in range(options.Num())]


def _pad(mode: array.PadMode, source: Value, amounts: Value, filling: Value | None = None) -> Tensor:
    x, value = known(source), float(fixed(filling, "its value").item()) if filling else 0.0
    for axis, (before, after) in zip(range(x.ndim), fixed(amounts, "its amounts").tolist(), strict=True):
        x = array.pad(x, axis, before, after, mode, value)
    return x


def _phases(change: Callable[..., Tensor], x: Value, blocks: Value, amounts: Value) -> Tensor:
    """The two ends of a dilated convolution."""
    settings = zip(fixed(blocks, "its blocks").tolist(), fixed(amounts, "its amounts").tolist(), strict=True)
    used = [(axis, block, *ends) for axis, (block, ends) in enumerate(settings, 1) if block != 1 or any(ends)]
    if len(used) != 1:
        raise ModelError("it is understood only around a convolution that is dilated along one axis")
    return change(known(x), *used[0])


MOVING: dict[str, Callable[..., Outcome]] = {
    "CAST": lambda dtype, x: elementwise.cast(x, dtype),
    "CONCATENATION": lambda o, *parts: fused(o, array.concatenate(parts, o.Axis())),
    "DEQUANTIZE": lambda _, x: x,  # integers are read with their scales
    "EMBEDDING_LOOKUP": _gather,
    "EXPAND_DIMS": lambda _, x, axis: unsqueeze(x, ints(axis)),
    "GATHER": _gather,
    "GATHER_ND": lambda _, x, indices: deferred.gather_nd(x, indices),
    "PACK": lambda o, *parts: array.concatenate([unsqueeze(x, [o.Axis()]) for x in parts], o.Axis()),
    "QUANTIZE": lambda _, x: x,
    "RESHAPE": _reshape,
    "REVERSE_V2": _reverse,
    "SLICE": _slice,
    "SPLIT": _split,
    "SPLIT_V": _split_by_sizes,
    "SQUEEZE": lambda o, x: squeeze(x, vector(o, "SqueezeDims") or None),
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE": lambda _, x, order: transpose(x, ints(order)),
    "UNPACK": _unpack,
}
MAKING: dict[str, Callable[..., Outcome]] = {
    "BATCH_TO_SPACE_ND": lambda _, *operands: _phases(conv.collect_steps, *operands),
    "BROADCAST_TO": lambda _, x, shape: array.broadcast(x, shape),
    "FILL": lambda _, shape, value: array.broadcast(value, shape),
    "MIRROR_PAD": lambda o, *operands: _pad(
        "symmetric" if o.Mode() == tflite.MirrorPadMode.SYMMETRIC else "reflect", *operands
    ),
    "PAD": lambda _, *operands: _pad("constant", *operands),
    "PADV2": lambda _, *operands: _pad("constant", *operands),
    "RANGE": lambda _, start, limit, delta: array.count_up(start, limit, delta),
    "SHAPE": lambda _, x: shape_of(x),
    "SPACE_TO_BATCH_ND": lambda _, *operands: _phases(conv.deal_steps, *operands),
    "TILE": lambda _, x, repeats: array.tile(x, repeats),
    "ZEROS_LIKE": lambda _, x: array.broadcast(constant(np.float32(0)), shape_of(x)),
}

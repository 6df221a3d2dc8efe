"""TFLite's operators that move elements about or make constants. Each is a function of its options and operands."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lstmext.errors import ModelError, zipped
from lstmext.formats.tflite.math_ops import fused
from lstmext.formats.tflite.tensors import vector
from lstmext.formats.trace.ops import array, conv, deferred, elementwise
from lstmext.formats.trace.ops.deferred import OpResult
from lstmext.formats.trace.tensors import Operand, Tensor, constant, is_constant, known, shape_of


def _strided_slice(o: Any, x: Tensor, begins: Operand, ends: Operand, strides: Operand) -> Tensor:
    if o.Offset():
        raise ModelError("its offset is not supported")
    masks = o.BeginMask(), o.EndMask(), o.EllipsisMask(), o.NewAxisMask(), o.ShrinkAxisMask()
    return array.strided_slice(x, begins, ends, strides, masks)


def _reshape(options: Any, x: Tensor, shape: Operand | None = None) -> Tensor:
    """The shape in the options counts unless the operand is a vector."""
    in_options = isinstance(shape, Tensor) and shape.ndim != 1
    return array.reshape(x, vector(options, "NewShape") if not shape or in_options else shape.ints())


def _gather(options: Any, x: Tensor, indices: Operand) -> OpResult:
    if options and options.BatchDims():
        raise ModelError("its batch_dims is not supported")
    if is_constant(indices) and min(indices.ints(), default=0) < 0:
        raise ModelError("it has a negative index, which TFLite does not count from the end")
    return deferred.gather(x, indices, options.Axis() if options else 0)


def _unpack(options: Any, x: Tensor) -> list[Tensor]:
    if x.size(options.Axis()) != options.Num():
        raise ModelError(f"its axis does not have a fixed size of {options.Num()}")
    return array.unstack(x, options.Axis())


def _phases(change: Callable[..., Tensor], _: Any, x: Operand, blocks: Operand, amounts: Operand) -> Tensor:
    """Read either end of a dilated convolution."""
    ends = amounts.ints()
    settings = zipped(blocks.ints(), ends[::2], ends[1::2])
    used = [(axis, *setting) for axis, setting in enumerate(settings, 1) if setting != (1, 0, 0)]
    if len(used) != 1 or used[0][1] < 1:
        raise ModelError("it is understood only around a convolution that is dilated along one axis")
    return change(known(x), *used[0])


ARRAY_OPS: dict[str, Callable[..., OpResult]] = {
    "CAST": lambda dtype, x: elementwise.cast(x, dtype),
    "CONCATENATION": lambda o, *parts: fused(o, array.concatenate(parts, o.Axis())),
    "DEQUANTIZE": lambda _, x: x,  # Integers are read with their scales.
    "EMBEDDING_LOOKUP": _gather,
    "EXPAND_DIMS": lambda _, x, axis: x.unsqueeze(axis.ints()),
    "GATHER": _gather,
    "GATHER_ND": lambda _, x, indices: deferred.gather_nd(x, indices),
    "PACK": lambda o, *parts: array.stack(parts, o.Axis()),
    "QUANTIZE": lambda _, x: x,
    "RESHAPE": _reshape,
    "REVERSE_V2": lambda _, x, axes: array.flip(x, axes.ints()),
    "SLICE": lambda _, x, begins, sizes: array.slice_by_size(x, begins, sizes),
    "SPLIT": lambda o, x, axis: array.split_evenly(x, axis.one_int(), o.NumSplits()),
    "SPLIT_V": lambda _, x, sizes, axis: array.split(x, axis.one_int(), sizes.ints()),
    "SQUEEZE": lambda o, x: x.squeeze(vector(o, "SqueezeDims") or None),
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE": lambda _, x, order: x.transpose(order.ints()),
    "UNPACK": _unpack,
}
CONSTANT_OPS: dict[str, Callable[..., OpResult]] = {
    "BATCH_TO_SPACE_ND": partial(_phases, conv.batch_to_space),
    "BROADCAST_TO": lambda _, x, shape: array.expand(x, shape),
    "FILL": lambda _, shape, value: array.expand(value, shape),
    "MIRROR_PAD": lambda o, x, amounts: array.pad(known(x), amounts, "symmetric" if o.Mode() else "reflect"),
    "PAD": lambda _, x, amounts, filling=None: array.pad(known(x), amounts, filling=filling),
    "PADV2": lambda _, x, amounts, filling=None: array.pad(known(x), amounts, filling=filling),
    "RANGE": lambda _, start, limit, delta: array.arange(start, limit, delta),
    "SHAPE": lambda _, x: shape_of(x),
    "SPACE_TO_BATCH_ND": partial(_phases, conv.space_to_batch),
    "TILE": lambda _, x, repeats: array.tile(x, repeats),
    "ZEROS_LIKE": lambda _, x: array.expand(constant(np.float32(0)), shape_of(x)),
}

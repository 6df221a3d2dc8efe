"""ONNX's operators that move elements about or make constants.

Each is a function whose keyword arguments are the attributes that are understood.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lstmext.errors import ModelError, listed, zipped
from lstmext.formats.onnx.protos import array_of, dtype_of
from lstmext.formats.trace.ops import array, deferred, elementwise, reduction
from lstmext.formats.trace.ops.deferred import OpResult
from lstmext.formats.trace.tensors import Operand, Tensor, constant, from_file, holds_size_of, known, shape_of
from lstmext.ir.stages import PadMode

_PAD_MODES: dict[bytes, PadMode] = {
    b"constant": "constant",
    b"reflect": "reflect",
    b"edge": "edge",
    b"wrap": "wrap",
}


def _slice(x: Tensor, /, *operands: Operand | None, **attributes: list[int]) -> Tensor:
    """The bounds were attributes before opset 10."""
    names = ("starts", "ends", "axes", "steps")
    bounds = attributes | {name: value.ints() for name, value in zip(names, operands, strict=False) if value}
    count = len(bounds["starts"])
    axes, steps = bounds.get("axes", range(count)), bounds.get("steps", [1] * count)
    if len(set(map(x.axis, axes))) < len(axes):
        raise ModelError("it names an axis twice")
    for axis, start, end, step in zipped(axes, bounds["starts"], bounds["ends"], steps):
        # A start before the first element is the first, where Python would take nothing going backwards.
        # ONNX Runtime reads the largest integer as "to the end" in either direction.
        first, stop = (
            0 if start < -x.size(axis) and step < 0 else start,
            None if end in (2**31 - 1, 2**63 - 1) else end,
        )
        x = array.slice_axis(x, axis, slice(first, stop, step))
    return x


def _split(
    x: Tensor,
    given: Operand | None = None,
    /,
    *,
    count: int,
    axis: int = 0,
    split: list[int] | None = None,
    num_outputs: int | None = None,
) -> list[Tensor]:
    """Only with num_outputs may equal parts leave a smaller one at the end."""
    total, sizes = x.size(axis), given.ints() if given else split
    if sizes is None:
        size = -(-total // count)
        sizes = [size] * (count - 1) + [total - size * (count - 1) if num_outputs else size]
    if {len(sizes), num_outputs or count} != {count}:
        raise ModelError(f"its sizes {listed(sizes)} don't divide the axis among its {count} outputs")
    return array.split(x, axis, sizes)


def _reverse_sequence(x: Tensor, lengths: Operand, /, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if not holds_size_of(known(lengths), x, time_axis):
        raise ModelError("it reverses only part of a row")
    return array.flip(x, [time_axis])


def _reshape(x: Tensor, shape: Operand, /, allowzero: int = 0) -> Tensor:
    return array.reshape(x, [size if size or allowzero else x.size(axis) for axis, size in enumerate(shape.ints())])


def _flatten(x: Tensor, /, axis: int = 1) -> Tensor:
    if abs(axis) > x.ndim:
        raise ModelError(f"its axis is {axis}, but the tensor has {x.ndim}")
    return array.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


def _squeeze(x: Tensor, given: Operand | None = None, /, axes: list[int] | None = None) -> Tensor:
    """To ONNX Runtime an empty list of axes means all of size 1, as no list does."""
    return x.squeeze((given.ints() if given else axes) or None)


def _dropout(
    x: Tensor,
    _: Operand | None = None,
    training: Operand | None = None,
    /,
    is_test: int = 1,
) -> Tensor:
    if not is_test or (training and training.stored("training_mode").any()):
        raise ModelError("it is in training mode")
    return x


def _constant(**attributes: Any) -> Operand:
    if len(attributes) != 1:
        raise ModelError("it must have one value")
    ((name, value),) = attributes.items()
    if name == "value":
        return from_file(array_of(value))
    if name not in ("value_float", "value_floats", "value_int", "value_ints"):
        raise ModelError(f"its {name} is not supported")
    return constant(np.array(value, np.float32 if "float" in name else np.int64))


def _pad(
    source: Operand,
    given: Operand | None = None,
    filling: Operand | None = None,
    axes: Operand | None = None,
    /,
    mode: bytes = b"constant",
    pads: Sequence[int] = (),
    value: float = 0.0,
) -> Tensor:
    """The amounts and the value were attributes before opset 11."""
    x, amounts = known(source), constant(given.stored("its amounts")).ints() if given else pads
    if mode not in _PAD_MODES:
        raise ModelError(f"its mode {mode!r} is not supported")
    value = float(filling.scalar("its value")) if filling else value
    half = len(amounts) // 2
    for axis, before, after in zipped(axes.ints() if axes else range(x.ndim), amounts[:half], amounts[half:]):
        x = array.pad_axis(x, x.axis(axis), before, after, _PAD_MODES[mode], value)
    return x


def _cast_like(x: Tensor, like: Operand, /) -> Tensor:
    other = known(like)
    return elementwise.cast(
        x, np.dtype(np.int64 if other.is_integer else np.float32) if other.is_data else other.values.dtype
    )


ARRAY_OPS: dict[str, Callable[..., OpResult]] = {
    "Cast": lambda x, /, to: elementwise.cast(x, dtype_of(to)),
    "CastLike": _cast_like,
    "Concat": lambda *parts, axis: array.concatenate(parts, axis),
    "Dropout": _dropout,
    "Flatten": _flatten,
    "Gather": lambda x, indices, /, axis=0: deferred.gather(x, indices, axis),
    "GatherND": lambda x, indices, /, batch_dims=0: deferred.gather_nd(x, indices, batch_dims),
    "Identity": lambda x, /: x,
    "Reshape": _reshape,
    "ReverseSequence": _reverse_sequence,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": lambda x, /, perm=None: x.transpose(range(x.ndim)[::-1] if perm is None else perm),
    "Unsqueeze": lambda x, given=None, /, axes=(): x.unsqueeze(given.ints() if given else axes),
}
CONSTANT_OPS: dict[str, Callable[..., OpResult]] = {
    "Constant": _constant,
    "ConstantOfShape": lambda shape, /, value=None: array.expand(
        constant(np.float32(0) if value is None else array_of(value).squeeze()), shape
    ),
    "Expand": lambda x, shape, /: array.expand(x, shape),
    "Pad": _pad,
    "Range": lambda start, limit, delta, /: array.arange(start, limit, delta),
    "Shape": lambda x, /, start=0, end=None: array.slice_axis(shape_of(x), 0, slice(start, end)),
    "Size": lambda x, /: reduction.reduce("prod", shape_of(x), [0], keep=False),
    "Tile": lambda x, repeats, /: array.tile(x, repeats),
}

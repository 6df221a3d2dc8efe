"""The values of a TFLite file's tensors. Integers with scales are read as the real numbers that they stand for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.graph.quantisation_bounds import Bounds, bounds_of
from lstmext.formats.trace.sizes import check_size


def names_in(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


_TYPE_NAMES = names_in(tflite.TensorType)
# The operands that hold numbers to compute with, where the others are sizes, axes or conditions.
_NUMBERS = {
    **dict.fromkeys(("FILL", "SELECT", "SELECT_V2"), slice(1, None)),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "TILE", "BROADCAST_TO"), slice(1)),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), slice(1)),
}
_COMPARISONS = ("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL")
_RESCALING = ("CONCATENATION", "DEQUANTIZE", "QUANTIZE", "REVERSE_V2")


def vector(table: Any, field: str) -> list[Any]:
    return list(getattr(table, f"{field}AsNumpy")().tolist()) if table and getattr(table, f"{field}Length")() else []


def label_of(tensor: Any) -> str:
    return bytes(tensor.Name() or b"").decode(errors="replace")


def shape_of(tensor: Any) -> list[int | None]:
    return [size if size > 0 else None for size in vector(tensor, "ShapeSignature") or vector(tensor, "Shape")]


def type_of(tensor: Any) -> np.dtype[Any]:
    """Types that we don't read come out as raw bytes, which nothing accepts."""
    name = _TYPE_NAMES.get(tensor.Type(), "").lower()
    known = name in ("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool")
    return np.dtype(name if known else "V1").newbyteorder("<")


def scaling_of(tensor: Any) -> tuple[list[float], list[int]] | None:
    """Return the scales and zero points of a quantised tensor."""
    scales = vector(tensor.Quantization(), "Scale") if type_of(tensor).kind != "f" else []
    return (scales, vector(tensor.Quantization(), "ZeroPoint") or [0]) if scales else None


def bounds(tensor: Any) -> Bounds | None:
    """Return the least and the most that a quantised tensor can stand for, in its first channel."""
    scaling = scaling_of(tensor) if type_of(tensor).kind in "iu" else None
    return scaling and bounds_of(type_of(tensor), scaling[0][0], scaling[1][0])


def contents(data: bytes, model: Any, tensor: Any) -> Array | None:
    if not 0 <= tensor.Buffer() < model.BuffersLength():
        raise ModelError(f"the file is damaged: the tensor {label_of(tensor)!r} has no buffer")
    shape, buffer = vector(tensor, "Shape"), model.Buffers(tensor.Buffer())
    if min(shape, default=0) < 0 and (tensor.IsVariable() or buffer.DataLength()):
        raise ModelError(f"the file is damaged: the tensor {label_of(tensor)!r} has the shape {shape}")
    if tensor.IsVariable():  # It is a state, which TFLite starts at zero.
        check_size(shape)
        return np.broadcast_to(np.float32(0), shape)
    follows = buffer.Offset() > 1  # Its bytes come after the flatbuffer; 1 is the converter's placeholder.
    if not (follows or buffer.DataLength()) or tensor.Sparsity() or type_of(tensor).kind == "V":
        return None
    if follows and buffer.Offset() + buffer.Size() > len(data):
        raise ModelError(f"the file is cut short: it ends before the tensor {label_of(tensor)!r} does")
    raw = np.frombuffer(data, np.uint8, buffer.Size(), buffer.Offset()) if follows else buffer.DataAsNumpy()
    if raw.size != math.prod(shape) * type_of(tensor).itemsize:
        raise ModelError(f"the file is damaged: the tensor {label_of(tensor)!r} does not have the shape {shape}")
    array: Array = raw.view(type_of(tensor)).reshape(shape)
    if not (scaling := scaling_of(tensor)):
        return array
    channels = tensor.Quantization().QuantizedDimension() if array.ndim > 1 else 0  # A bias may have its kernel's axis.
    along = [-1 if axis == channels else 1 for axis in range(array.ndim)]
    if any(len(numbers) not in (1, *(shape[channels:][:1] if channels >= 0 else ())) for numbers in scaling):
        raise ModelError(f"the file is damaged: the scales of the tensor {label_of(tensor)!r} don't fit it")
    scale, zero = (np.reshape(numbers, along) for numbers in scaling)
    return np.asarray((array - zero) * scale, np.float32)


def check_integers(op: str, moves: bool, operands: Sequence[Any], result: Any) -> None:
    """Refuse an operator to which its integers mean something other than what `contents` gives."""
    data = operands[:1] if moves and op not in ("CONCATENATION", "PACK") else operands[_NUMBERS.get(op, slice(None))]
    scalings, is_float = list(map(scaling_of, data)), type_of(result).kind == "f"
    if op == "CAST" or not (is_float or scaling_of(result)):
        if (any(scalings) or scaling_of(result)) and op not in ("SHAPE", *_COMPARISONS):
            raise ModelError("it takes quantised numbers for plain integers, or the reverse")
        return
    for tensor, scaling in zip(data, scalings, strict=True):
        if type_of(tensor).kind != "f" and not scaling:
            raise ModelError(f"{label_of(tensor)!r} holds integers, and has no scales to read them by")
        if is_float and scaling and any(scaling[1]) and op != "DEQUANTIZE":  # Kernels that take such weights ignore it.
            raise ModelError(f"{label_of(tensor)!r} has a zero point, but its weights must be symmetric")
        if (
            moves
            and not is_float
            and op not in _RESCALING
            and (scaling != scaling_of(result) or (scaling and scaling[0][1:]))
        ):
            raise ModelError("it copies quantised numbers, so its operand and its result must share a single scale")

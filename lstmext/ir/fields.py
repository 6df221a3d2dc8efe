"""Checks of one field of a stage. A bundle may hold anything, and the C engine trusts every size that passes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lstmext import limits
from lstmext.arrays import Array, real_array
from lstmext.errors import ModelError, listed
from lstmext.ir.quantised import LARGEST, LONGEST_VECTOR, MOST_INPUTS, Precision, Quantised

Shape = tuple[int | str, ...]  # a string names an axis of any size but zero


def weight(name: str, value: Any, shape: Shape) -> Array:
    """Read one tensor of a model, refusing a wrong type, a wrong shape or a value that is not finite."""
    declared = getattr(value, "shape", ())  # a broadcast tensor can be far larger than its file
    limits.check(f"the size of {name} in float32 bytes", 4 * math.prod(declared), limits.MOST_BYTES)
    array = real_array(name, value, ModelError)
    check_shape(name, array, shape)
    if not np.isfinite(array).all():
        index = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0])
        raise ModelError(f"{name} holds {array[index]} at {list(index)}; weights must be finite")
    return array


def check_shape(name: str, array: Any, shape: Shape) -> None:
    if not isinstance(array, np.ndarray):
        raise ModelError(f"{name} must be an array, not {type(array).__name__}")
    sizes = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or not all(n > 0 if isinstance(want, str) else n == want for n, want in sizes):
        raise ModelError(f"{name} has shape {array.shape}, but ({listed(shape)}{',' * (len(shape) == 1)}) is needed")


def check_matrix(name: str, matrix: Any, shape: Shape) -> None:
    """Check the shape of a product's weights, which are the only arrays that may be `Quantised`."""
    if not isinstance(matrix, Quantised):
        return check_shape(name, matrix, shape)
    check_shape(name, matrix.values, shape)
    check_shape(f"the scales of {name}", matrix.scales, (len(matrix),))
    check_shape(f"the input_scales of {name}", matrix.input_scales, (matrix.size // len(matrix),))


def quantised_weight(name: str, matrix: Quantised, precision: Precision | None) -> Quantised:
    """Return a private copy of a matrix that passed `check_matrix`. Refuse one that could overflow a kernel's sums."""
    if precision == "int8" and matrix.values.dtype == np.int16:
        precision = "int16"  # Some cells keep that in an int8 model.
    if precision is None or matrix.values.dtype.name != precision:
        raise ModelError(f"{name} holds {matrix.values.dtype.name}, but the model's precision is {precision or 'full'}")
    limits.check(f"the number of inputs of {name} in {precision}", len(matrix.input_scales), MOST_INPUTS[precision])
    matrix = Quantised(*map(_unchanging, (matrix.values, matrix.scales, matrix.input_scales)))
    for field, most in (("scales", np.finfo(np.float32).max), ("input_scales", 1)):
        scales = getattr(matrix, field)
        if scales.dtype != np.float32 or not ((scales >= 0) & (scales <= most)).all():
            raise ModelError(f"the {field} of {name} must be float32, from 0 to {most:g}")
    for value in (int(matrix.values.min()), int(matrix.values.max())):
        if abs(value) > LARGEST[precision]:
            raise ModelError(f"{name} holds {value}, but its values must be within ±{LARGEST[precision]}")
    if precision == "int16":
        rows = matrix.values.reshape(len(matrix), -1)
        if (square := np.einsum("ij,ij->i", rows, rows, dtype=np.int64).max()) > LONGEST_VECTOR**2:
            raise ModelError(
                f"{name} has a row of length {math.sqrt(square):,.1f}, past the limit of {LONGEST_VECTOR:,}"
            )
    return matrix


def _unchanging(array: Array) -> Array:
    """Return a read-only copy in C order and native byte order. An array over `bytes` can't change, and needs none."""
    is_private = isinstance(array.base, bytes) and array.flags.aligned
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=not is_private)
    array.flags.writeable = False
    return array


def check_optional(name: str, array: Any, shape: Shape) -> None:
    if array is not None:
        check_shape(name, array, shape)


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if isinstance(value, np.ndarray | float) or value not in choices:  # 1.0 equals True
        raise ModelError(f"{name} is {value!r}, but must be one of {listed(choices, 30)}")


def check_count(name: str, value: object, least: int = 1, most: int = limits.MOST_FEATURES) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ModelError(f"{name} is {value!r}, but must be an integer from {least:,} to {most:,}")


def is_number(value: object) -> bool:
    """Return whether the value is a number that is finite in float32, and so in either compute type."""
    return isinstance(value, int | float) and abs(value) <= float(np.finfo(np.float32).max)


def check_number(name: str, value: Any, least: float | None = None) -> None:
    if not is_number(value) or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least:g}"
        raise ModelError(f"{name} is {value!r}, but must be a finite number{bound}")

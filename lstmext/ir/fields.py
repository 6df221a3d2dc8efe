"""Checks of one field of a stage. A bundle may hold anything, and the C engine trusts every size that passes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lstmext import limits
from lstmext.arrays import Array, real_array
from lstmext.errors import ModelError, listed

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


def check_optional(name: str, array: Any, shape: Shape) -> None:
    if array is not None:
        check_shape(name, array, shape)


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if isinstance(value, np.ndarray | float) or value not in choices:  # 1.0 equals True
        raise ModelError(f"{name} is {value!r}, but must be one of {listed(choices, 30)}")


def check_count(name: str, value: object, least: int = 1, most: int = limits.MOST_FEATURES) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ModelError(f"{name} is {value!r}, but must be a whole number from {least:,} to {most:,}")


def is_number(value: object) -> bool:
    """Finite in either compute type."""
    return isinstance(value, int | float) and abs(value) <= float(np.finfo(np.float32).max)


def check_number(name: str, value: Any, least: float | None = None) -> None:
    if not is_number(value) or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least:g}"
        raise ModelError(f"{name} is {value!r}, but must be a finite number{bound}")

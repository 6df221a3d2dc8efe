"""Checks of the plain arguments that users pass."""

import operator
from typing import Any

import numpy as np

from lstmext.arrays import Array, real_array
from lstmext.errors import InputError


def check_flag(name: str, value: object) -> bool | None:
    if value is not None and not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True, False or None, not {value!r}")
    return None if value is None else bool(value)


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__") or np.ndim(value) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)


def integers(name: str, value: Any) -> Array:
    """A private int64 copy, so that nothing can change the values once they are checked."""
    array = real_array(name, value, InputError)
    if array.dtype.kind == "i":
        return array.astype(np.int64, order="C")
    with np.errstate(invalid="ignore"):
        converted = array.astype(np.int64, order="C")
    if array.dtype.kind == "b":
        raise InputError(f"{name} must hold integers, not booleans")
    if (wrong := array[converted != array]).size:
        raise InputError(f"{name} must hold integers, but has {wrong[0]}")
    return converted

"""Checks of the plain arguments that users pass."""

import operator
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Any

import numpy as np

from lstmext.arrays import Array, real_array
from lstmext.errors import InputError


@contextmanager
def naming(culprit: object) -> Iterator[None]:
    """Begin the message of any InputError with the file or argument that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{culprit}: {error}") from error


def check_flag(name: str, value: object) -> bool | None:
    if value is not None and not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True, False or None, not {value!r}")
    return None if value is None else bool(value)


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__") or np.ndim(value) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)


def integers(name: str, value: Any) -> Array:
    """Return a private int64 copy, so that nothing can change the values once they are checked."""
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


def row_numbers(rows: Any, batch: int) -> Array:
    """Return the rows of a stream that indices or a boolean mask name, in order, as int64 in 0..batch - 1."""
    if isinstance(rows, slice | Set):
        raise InputError(f"rows is a {type(rows).__name__}, but must be a list of indices, or a boolean mask")
    given = real_array("rows", rows, InputError)
    if given.ndim > 1:
        raise InputError(f"rows has shape {given.shape}, but must be a flat list of indices, or a boolean mask")
    if given.dtype.kind == "b":
        if given.shape != (batch,):
            raise InputError(f"rows is a boolean mask of shape {given.shape}, but this stream has {batch} rows")
        return np.flatnonzero(given).astype(np.int64)
    if given.dtype.kind == "f" and given.size:
        raise InputError(f"rows must hold integers or booleans, but has the {given.dtype} {given.flat[0]}")
    if (wrong := given[(given < -batch) | (given >= batch)]).size:
        raise InputError(f"rows holds {wrong[0]}, but this stream has rows 0..{batch - 1}")
    return given.astype(np.int64).reshape(-1) % max(batch, 1)


def distinct_rows(rows: Any, batch: int) -> Array:
    numbers = row_numbers(rows, batch)
    ordered = np.sort(numbers)
    if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        raise InputError(f"rows names row {repeated[0]} twice, but a call advances each row once")
    return numbers

"""Inert stand-ins for the names that a pickle uses for NumPy's scalars and arrays.

NumPy's own functions trust the state that they are given, down to taking bytes for pointers, so a file never reaches
them. These only keep what they are given, and `value_of` makes plain numbers or text of it.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from lstmext.formats.tensors import Unread


class _Kept:
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype(_Kept):
    """dtype(code, align, copy), and then the state (version, byte order, ...)."""


class _Scalar(_Kept):
    """scalar(dtype, bytes)."""


class _Array(_Kept):
    """_reconstruct(...), and then the state (version, shape, dtype, Fortran order, bytes)."""


def _no_bytes() -> bytes:
    """Protocol 2 spells an empty array's data as a call of bytes."""
    return b""


STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Kept,
    "builtins.bytes": _no_bytes,
    **{f"numpy.{core}.multiarray.scalar": _Scalar for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray._reconstruct": _Array for core in ("core", "_core")},
}


def is_array(value: object) -> bool:
    return isinstance(value, _Array)


def value_of(value: Any) -> Any:
    """The array that a stand-in stands for. Anything else is returned as it is."""
    if not isinstance(value, _Array | _Scalar):
        return value
    try:
        if isinstance(value, _Array):
            _, shape, dtype, fortran, data = value.state
        else:
            (dtype, data), shape, fortran = value.arguments, (), False
        code, byte_order = dtype.arguments[0], dtype.state[1]
        if re.fullmatch(r"[<>|=][biufSU]\d{1,4}", byte_order + code):
            return np.frombuffer(data, byte_order + code).reshape(shape, order="F" if fortran else "C")
    except (TypeError, ValueError, LookupError, AttributeError):
        return Unread("it is damaged")
    return Unread("it is a NumPy array, but not of real numbers")

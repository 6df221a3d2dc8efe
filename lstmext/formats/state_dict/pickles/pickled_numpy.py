"""NumPy's scalars and arrays, from the stand-ins that a pickle of them leaves.

NumPy's own functions trust the state that they are given, down to taking bytes for pointers, so a file never reaches
them. Only plain numbers and text are made.
"""

import re
from typing import Any

import numpy as np

from lstmext.formats.common.named_tensors import Unread
from lstmext.formats.state_dict.pickles.stand_ins import Object

_MAKERS = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(scalar|_reconstruct|_frombuffer)")


def _maker(value: object) -> str | None:
    return match[1] if isinstance(value, Object) and (match := _MAKERS.fullmatch(value.name)) else None


def is_array(value: object) -> bool:
    return _maker(value) not in (None, "scalar")


def value_of(value: Any) -> Any:
    """Return the array that a stand-in stands for. Anything else is returned as it is."""
    if not (maker := _maker(value)):
        return value
    try:
        if maker == "_reconstruct":
            _, shape, dtype, fortran, data = value.state
            order = "F" if fortran else "C"
        elif maker == "_frombuffer":
            data, dtype, shape, order = value.arguments
        else:
            (dtype, data), shape, order = value.arguments, (), "C"
        code = dtype.state[1] + dtype.arguments[0]
        if re.fullmatch(r"[<>|=][biufSU]\d{1,4}", code):
            return np.frombuffer(_bytes(data), code).reshape(shape, order="F" if order == "F" else "C")
    except (TypeError, ValueError, LookupError, AttributeError):
        return Unread("it is damaged")
    return Unread("it is a NumPy array, but not of real numbers")


def _bytes(data: Any) -> Any:
    """Python 2 wrote an array's bytes as a string, and protocol 2 spells an empty array's as a call of bytes."""
    return data.encode("latin1") if isinstance(data, str) else b"" if isinstance(data, Object) else data

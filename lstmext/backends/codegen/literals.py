"""Numbers as C text. Nine digits name a float exactly, and unlike hexadecimal they are valid in every C++."""

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.spec import Activation

PER_LINE = 6
_PARAMETERS = {
    "leaky_relu": 1,
    "thresholded_relu": 1,
    "elu": 1,
    "hard_sigmoid": 2,
    "affine": 2,
    "scaled_tanh": 2,
    "clamp": 2,
}


def literal(value: float) -> str:
    """As short as will do, for a number that people read."""
    return f"{float(np.format_float_scientific(np.float32(value), unique=True))!r}f"


def initialiser(array: Array) -> str:
    values = array.ravel().tolist()
    lines, rest = divmod(len(values), PER_LINE)
    layout = ["   " + " % .8ef," * PER_LINE] * lines + ["   " + " % .8ef," * rest] * bool(rest)
    return "\n".join(layout) % tuple(values)


def applied(activation: Activation, value: str, clip: float | None = None) -> str:
    """A call of the function of that name in helpers.c.in."""
    if clip:
        value = applied(Activation("clamp", -clip, clip), value)
    if activation.function == "identity":
        return value
    parameters = map(literal, (activation.alpha, activation.beta)[: _PARAMETERS.get(activation.function, 0)])
    function = "vector_tanh" if activation.function == "tanh" else activation.function  # libm has the name
    return f"{function}({', '.join([value, *parameters])})"

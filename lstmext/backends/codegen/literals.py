"""Numbers as C text. Nine digits name a float exactly, and unlike hexadecimal they are valid in every C++."""

from urllib.parse import quote

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.stages import Activation

PER_LINE = 6
_PARAMETERS = {
    **dict.fromkeys(("leaky_relu", "thresholded_relu", "elu", "differs"), 1),
    **dict.fromkeys(("hard_sigmoid", "affine", "scaled_tanh", "clamp"), 2),
}
_RENAMED = {
    **{name: f"vector_{name}" for name in ("tanh", "exp", "erf")},  # libm has these names, but does not vectorise
    "abs": "magnitude",
}
FROM_LIBM = {"log": "logf", "sqrt": "sqrtf", "trunc": "truncf"}


def literal(value: float) -> str:
    """Return the shortest C literal that names the float32, for a number that people will read."""
    with np.errstate(over="ignore"):
        text = f"{float(np.format_float_scientific(np.float32(value), unique=True))!r}f"
    return text.replace("inff", "UNBOUNDED")


def initialiser(array: Array) -> str:
    values, form = array.ravel().tolist(), " % .8ef," if array.dtype.kind == "f" else " %d,"
    per_line = PER_LINE * (4 if array.itemsize < 4 else 1)
    lines, rest = divmod(len(values), per_line)
    layout = ["   " + form * per_line] * lines + ["   " + form * rest] * bool(rest)
    return ("\n".join(layout) % tuple(values)).replace("inff", "UNBOUNDED")


def quoted(text: str) -> str:
    """Quote a name that comes from a user, so that it can't end a comment or a line."""
    return f'"{quote(text, safe=" :", errors="replace")}"'


def clipped(value: str, clip: float | None) -> str:
    return applied(Activation("clamp", -clip, clip), value) if clip else value


def applied(activation: Activation, value: str, clip: float | None = None) -> str:
    """Return C that clips the value and then calls the activation's function in the templates."""
    value = clipped(value, clip)
    if activation.function == "identity":
        return value
    if activation.function in FROM_LIBM:
        return f"each_lane({FROM_LIBM[activation.function]}, {value})"
    parameters = map(literal, (activation.alpha, activation.beta)[: _PARAMETERS.get(activation.function, 0)])
    return f"{_RENAMED.get(activation.function, activation.function)}({', '.join([value, *parameters])})"

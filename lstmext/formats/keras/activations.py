"""Keras's activations by name."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from lstmext.errors import ModelError
from lstmext.formats.keras.arithmetic import join, softmax
from lstmext.formats.keras.files.config import release
from lstmext.formats.keras.shaping import sliced
from lstmext.formats.keras.tensors import Tensor
from lstmext.ir.stages import IDENTITY, SIGMOID, TANH, Activation

Function = Activation | Callable[[Tensor], Tensor]  # a cell can have only the first kind

RELU, SOFTPLUS, SQUARE = Activation("relu"), Activation("softplus"), Activation("square")
NEGATIVE = Activation("affine", -1.0)
_HARD_SIGMOID = Activation("hard_sigmoid", 1 / 6, 0.5)
_SPARSE_SIGMOID = Activation("hard_sigmoid", 0.5, 0.5)


def _glu(x: Tensor) -> Tensor:
    half = (x.size(x.rank - 1) or 0) // 2
    return join("multiply", sliced(x, -1, slice(half)), sliced(x, -1, slice(half, None)).then(SIGMOID))


def _hard_silu(x: Tensor) -> Tensor:
    return join("multiply", x, x.then(_HARD_SIGMOID))


def _squareplus(x: Tensor) -> Tensor:
    return join("multiply", join("add", x, join("add", x.then(SQUARE), 4.0).then(Activation("sqrt"))), 0.5)


FUNCTIONS: dict[str, Function] = {
    **{name: Activation(name) for name in ("sigmoid", "tanh", "relu", "softsign", "softplus", "gelu", "silu", "selu")},
    "linear": IDENTITY,
    "swish": Activation("silu"),
    "exponential": Activation("exp"),
    "leaky_relu": Activation("leaky_relu", 0.2),
    "elu": Activation("elu", 1.0),
    "celu": Activation("elu", 1.0),
    "relu6": Activation("clamp", 0.0, 6.0),
    "hard_sigmoid": _HARD_SIGMOID,
    "hard_tanh": Activation("clamp", -1.0, 1.0),
    "sparse_sigmoid": _SPARSE_SIGMOID,
    "softmax": softmax,
    "softmax_v2": softmax,  # tf.nn.softmax
    "log_softmax": partial(softmax, logarithm=True),
    "glu": _glu,
    "hard_silu": _hard_silu,
    "hard_swish": _hard_silu,
    "squareplus": _squareplus,
    "mish": lambda x: join("multiply", x, x.then(SOFTPLUS).then(TANH)),
    "log_sigmoid": lambda x: x.then(NEGATIVE).then(SOFTPLUS).then(NEGATIVE),
    "tanh_shrink": lambda x: join("subtract", x, x.then(TANH)),
    "soft_shrink": lambda x: join("subtract", x, x.then(Activation("clamp", -0.5, 0.5))),
    "hard_shrink": lambda x: join("where", x, x.then(Activation("abs")).then(Activation("thresholded_relu", 0.5))),
    "sparse_plus": lambda x: join("add", x.then(_SPARSE_SIGMOID).then(SQUARE), join("subtract", x, 1.0).then(RELU)),
}


def named(name: str, version: str) -> Function | None:
    if name == "hard_sigmoid" and not version:
        raise ModelError("hard_sigmoid differs between Keras 2 and 3, and the file names no version")
    if name == "hard_sigmoid" and release(version) < (3,):
        return Activation("hard_sigmoid", 0.2, 0.5)
    return FUNCTIONS.get(name)


def applied(function: Function, x: Tensor) -> Tensor:
    return x.then(function) if isinstance(function, Activation) else function(x)


def rectifier(slope: float = 0.0, most: float | None = None, threshold: float = 0.0) -> Function:
    """ReLU with its options."""
    if not threshold and most is None:
        return Activation("leaky_relu", float(slope)) if slope else RELU
    clamp = IDENTITY if most is None else Activation("clamp", 0.0, float(most))
    if not threshold and not slope:
        return clamp

    def apply(x: Tensor) -> Tensor:
        y = x.then(Activation("thresholded_relu", float(threshold)) if threshold else IDENTITY).then(clamp)
        below = x.then(Activation("affine", -1.0, float(threshold))).then(RELU)
        return join("subtract", y, join("multiply", below, slope)) if slope else y

    return apply

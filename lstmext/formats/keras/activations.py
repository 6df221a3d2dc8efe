"""Keras's activations by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from lstmext.errors import ModelError
from lstmext.formats.keras.files.config import release
from lstmext.formats.trace.ops import array, elementwise
from lstmext.formats.trace.ops.elementwise import HARD_SIGMOID, activate, combine
from lstmext.formats.trace.ops.stagewise import apply_stage
from lstmext.formats.trace.tensors import Tensor
from lstmext.ir.stages import IDENTITY, SIGMOID, TANH, Activation, Softmax

ActivationFunction = Activation | Callable[[Tensor], Tensor]  # A cell can have only the first kind.

RELU, SQUARE, NEGATIVE = Activation("relu"), Activation("square"), Activation("affine", -1.0)
_SPARSE_SIGMOID = Activation("hard_sigmoid", 0.5, 0.5)


def softmax(x: Tensor, axis: Sequence[int] = (-1,), logarithm: bool = False) -> Tensor:
    return apply_stage(x, Softmax(logarithm), axis)


def _glu(x: Tensor) -> Tensor:
    values, gates = array.split(x, -1, [x.size(-1) // 2] * 2)
    return combine("multiply", values, activate(gates, SIGMOID))


def _squareplus(x: Tensor) -> Tensor:
    root = activate(combine("add", activate(x, SQUARE), 4), Activation("sqrt"))
    return combine("multiply", combine("add", x, root), 0.5)


def _sparse_plus(x: Tensor) -> Tensor:
    return combine("add", activate(x, _SPARSE_SIGMOID, SQUARE), activate(combine("subtract", x, 1), RELU))


FUNCTIONS: dict[str, ActivationFunction] = {
    **{name: Activation(name) for name in ("sigmoid", "tanh", "relu", "softsign", "softplus", "gelu", "silu", "selu")},
    "linear": IDENTITY,
    "swish": Activation("silu"),
    "exponential": Activation("exp"),
    "leaky_relu": Activation("leaky_relu", 0.2),
    "elu": Activation("elu", 1.0),
    "celu": Activation("elu", 1.0),
    "relu6": Activation("clamp", 0.0, 6.0),
    "hard_sigmoid": HARD_SIGMOID,
    "hard_tanh": Activation("clamp", -1.0, 1.0),
    "sparse_sigmoid": _SPARSE_SIGMOID,
    "softmax": softmax,
    "softmax_v2": softmax,  # This is how tf.nn.softmax is saved.
    "log_softmax": partial(softmax, logarithm=True),
    "glu": _glu,
    "hard_silu": elementwise.hard_swish,
    "hard_swish": elementwise.hard_swish,
    "squareplus": _squareplus,
    "mish": elementwise.mish,
    "log_sigmoid": lambda x: activate(x, NEGATIVE, Activation("softplus"), NEGATIVE),
    "tanh_shrink": lambda x: combine("subtract", x, activate(x, TANH)),
    "soft_shrink": lambda x: combine("subtract", x, activate(x, Activation("clamp", -0.5, 0.5))),
    "hard_shrink": lambda x: combine("where", x, activate(x, Activation("abs"), Activation("thresholded_relu", 0.5))),
    "sparse_plus": _sparse_plus,
}


def named(name: str, version: str) -> ActivationFunction | None:
    if name == "hard_sigmoid" and not version:
        raise ModelError("hard_sigmoid differs between Keras 2 and 3, and the file names no version")
    if name == "hard_sigmoid" and release(version) < (3,):
        return Activation("hard_sigmoid", 0.2, 0.5)
    return FUNCTIONS.get(name)


def applied(function: ActivationFunction, x: Tensor) -> Tensor:
    if isinstance(function, Activation):
        return x if function == IDENTITY else activate(x, function)
    return function(x)


def rectifier(slope: float = 0.0, most: float | None = None, threshold: float = 0.0) -> ActivationFunction:
    """Return ReLU with these options."""
    if not threshold and most is None:
        return Activation("leaky_relu", slope) if slope else RELU
    clamp = IDENTITY if most is None else Activation("clamp", 0.0, most)
    if not threshold and not slope:
        return clamp

    def apply(x: Tensor) -> Tensor:
        y = activate(x, Activation("thresholded_relu", threshold) if threshold else IDENTITY, clamp)
        below = activate(x, Activation("affine", -1.0, threshold), RELU)
        return combine("subtract", y, combine("multiply", below, slope)) if slope else y

    return apply

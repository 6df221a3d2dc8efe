"""Step-wise stages in NumPy, to fold constants and to prove idioms. No model's data runs here."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.stages import Activation, Constant, Join, Reduce, Scale, Select, Stage

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


FUNCTIONS: dict[str, Callable[[Array], Any]] = {
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "square", "tanh")},
    "erf": _erf,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softplus": lambda x: np.logaddexp(0, x),
}


def evaluate(stage: Stage, reads: Sequence[Array]) -> Any:
    """Each value is (rows, features)."""
    match stage:
        case Activation(function="clamp"):
            return np.clip(reads[0], stage.alpha, stage.beta)
        case Activation():
            return FUNCTIONS[stage.function](reads[0])
        case Constant():
            return stage.values[None]
        case Join():
            return getattr(np, stage.operation)(*reads)
        case Reduce():
            groups = reads[0].reshape(len(reads[0]), -1, stage.size, stage.inner)
            return getattr(np, stage.operation)(groups, axis=2).reshape(len(groups), -1)
        case Scale():
            centre, shift = (0 if part is None else part for part in (stage.centre, stage.shift))
            return (reads[0] - centre) * (1 if stage.scale is None else stage.scale) + shift
        case Select():
            return reads[0][:, stage.indices]
    raise TypeError(stage)

"""Step-wise stages in NumPy, to fold constants, and to prove idioms and cells. No model's data runs here."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.formats.trace.numerics import among
from lstmext.ir import stages
from lstmext.ir.building import Builder
from lstmext.ir.stages import Activation, Constant, Dense, Join, LayerNorm, Reduce, Scale, Select, Stage

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


FUNCTIONS: dict[str, Callable[[Array], Any]] = {
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "square", "tanh", "trunc")},
    "erf": _erf,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softplus": lambda x: np.logaddexp(0, x),
    "identity": lambda x: x,
    "selu": lambda x: 1.0507009873554805 * _PARAMETRISED["elu"](x, 1.6732632423543772, 0),
    "softsign": lambda x: x / (1 + np.abs(x)),
}
_PARAMETRISED: dict[str, Callable[[Array, float, float], Any]] = {
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "clamp": np.clip,
    "differs": lambda x, alpha, _: (x != alpha).astype(x.dtype),
    "elu": lambda x, alpha, _: np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x),
    "hard_sigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "leaky_relu": lambda x, alpha, _: np.where(x < 0, alpha * x, x),
    "scaled_tanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "thresholded_relu": lambda x, alpha, _: np.where(x > alpha, x, 0),
}
Moves = (
    stages.Select
    | stages.Concatenate
    | stages.Reverse
    | stages.Crop
    | stages.Step
    | stages.Flatten
    | stages.Unflatten
    | stages.Repeat
)
EVALUATED = Activation | Constant | Dense | Join | LayerNorm | Reduce | Scale | Select


def evaluate(stage: Stage, reads: Sequence[Array]) -> Any:
    """Each value is (rows, features)."""
    match stage:
        case Activation(function=function) if function in _PARAMETRISED:
            return _PARAMETRISED[function](reads[0], stage.alpha, stage.beta)
        case Activation():
            return FUNCTIONS[stage.function](reads[0])
        case Constant():
            return stage.values[None]
        case Dense():
            products = reads[0].reshape(-1, stage.inputs) @ stage.weights.T
            return (products if stage.bias is None else products + stage.bias).reshape(len(reads[0]), -1)
        case LayerNorm():
            x = reads[0].reshape(-1, len(stage.weights))
            x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + stage.epsilon)
            return (x * stage.weights + stage.bias).reshape(reads[0].shape)
        case Join(operation="where"):
            return np.where(reads[1], reads[0], 0)
        case Join(operation="prelu"):
            return np.where(reads[0] < 0, reads[0] * reads[1], reads[0])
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


def is_flag(builder: Builder, place: int) -> bool:
    """Return whether a node can give only 0 and 1, going by the stages that lead to it."""
    seen, waiting = set(), [place]
    while waiting:
        stage, reads = builder.nodes[place := waiting.pop()]
        if place not in seen and not _gives_flags(stage):
            if not _keeps_flags(stage):
                return False
            waiting += reads[:1] if isinstance(stage, stages.Repeat) else reads
        seen.add(place)
    return True


def _gives_flags(stage: Stage) -> bool:
    return isinstance(stage, stages.AnyMask) or (isinstance(stage, stages.Activation) and stage.function == "differs")


def _keeps_flags(stage: Stage) -> bool:
    if isinstance(stage, stages.Scale | stages.Constant):
        return bool(among(evaluate(stage, [np.array([[0], [1]])]), (0, 1)).all())
    if isinstance(stage, stages.Join | stages.Reduce | stages.Total):
        return stage.operation in ("multiply", "minimum", "maximum", "max", "where")
    return isinstance(stage, Moves)

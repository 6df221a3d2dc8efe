"""The operators that ONNX Runtime's optimiser makes out of several standard ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.graph.model import checked_call
from lstmext.formats.onnx import recurrent_weights
from lstmext.formats.onnx.math_ops import MATH_OPS
from lstmext.formats.trace.ops import matmul, norm
from lstmext.formats.trace.ops.deferred import OpResult, StageOp, followed_by
from lstmext.formats.trace.ops.elementwise import combine
from lstmext.formats.trace.ops.stagewise import apply_stages, as_tensor
from lstmext.formats.trace.tensors import Opaque, Operand, fold, is_constant, known
from lstmext.ir.stages import Activation, Scale


def _activated(result: OpResult, name: bytes, parameters: Sequence[float | None]) -> OpResult:
    if not (op := name.decode(errors="replace")):
        return result
    if op not in (known_ops := recurrent_weights.ACTIVATIONS | {"Clip": ("clamp", (None, None))}):
        raise ModelError(f"its activation {op} is not supported")
    function, defaults = known_ops[op]
    given: Any = parameters[: len(defaults)]
    if len(given) < len(defaults) or None in given:
        raise ModelError(f"its activation {op} lacks a parameter")
    return followed_by(result, Activation(function, *given))


def _gemm(
    *operands: Operand | None,
    activation: bytes = b"",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> OpResult:
    product = checked_call(MATH_OPS["Gemm"], operands, attributes)
    if activation == b"Selu":
        return MATH_OPS["Selu"](as_tensor(product), alpha=activation_alpha, gamma=activation_gamma)
    return _activated(product, activation, [activation_alpha, activation_beta])


def _conv(
    x: Operand,
    w: Operand,
    b: Operand | None = None,
    addend: Operand | None = None,
    /,
    activation: bytes = b"",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> OpResult:
    y = MATH_OPS["Conv"](x, w, b, **attributes)
    return _activated(combine("add", as_tensor(y), addend) if addend else y, activation, activation_params)


def _matmul(
    a: Operand,
    b: Operand,
    /,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> OpResult:
    def arranged(x: Operand, batch: int, swap: int) -> Operand:
        if not (batch or swap) or (rank := known(x).ndim) < 2:
            return x
        order = [*range(1, rank - 1), 0, rank - 1] if batch else [*range(rank)]
        return known(x).transpose([*order[:-2], order[-1], order[-2]] if swap else order)

    a, b = arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)
    if is_constant(b):
        return matmul.matmul(a, fold(lambda matrix: matrix * alpha, b))
    return combine("multiply", as_tensor(matmul.matmul(a, b)), alpha)


def _gelu(function: str) -> Callable[..., StageOp]:
    def describe(x: Operand, bias: Operand | None = None, /) -> StageOp:
        return StageOp(combine("add", x, bias) if bias else x, [Activation(function)])

    return describe


def _quick_gelu(x: Operand, /, alpha: float = 1.702) -> StageOp:
    return StageOp(x, [Scale(np.array([alpha])), Activation("silu"), Scale(np.array([1 / alpha]))])


def _skip_norm(
    x: Operand,
    skip: Operand,
    scale: Operand,
    shift: Operand | None = None,
    bias: Operand | None = None,
    /,
    epsilon: float = 1e-12,
) -> list[Any]:
    total = combine("add", combine("add", x, bias or 0), skip)
    statistic = Opaque("the mean and deviation of a fused layer norm are not supported")
    return [apply_stages(norm.layer_norm(total, [-1], scale, shift, epsilon)), statistic, statistic, total]


CONTRIB_OPS: dict[str, Callable[..., OpResult]] = {
    "SimplifiedLayerNormalization": MATH_OPS["RMSNormalization"],
    "com.microsoft.BiasGelu": _gelu("gelu"),
    "com.microsoft.FastGelu": _gelu("gelu_tanh"),
    "com.microsoft.FusedConv": _conv,
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.FusedMatMul": _matmul,
    "com.microsoft.Gelu": _gelu("gelu"),
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.SkipLayerNormalization": _skip_norm,
}

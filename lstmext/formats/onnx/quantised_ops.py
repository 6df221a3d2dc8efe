"""ONNX's operators on quantised weights, as the float operators on the real numbers that those stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.onnx.math_ops import MATH_OPS
from lstmext.formats.trace.ops import array, matmul
from lstmext.formats.trace.ops.deferred import OpResult, StageOp
from lstmext.formats.trace.ops.elementwise import combine
from lstmext.formats.trace.ops.stagewise import as_tensor
from lstmext.formats.trace.tensors import Operand, Tensor, broadcast_to, constant, distinct, is_constant, is_zero, known
from lstmext.ir.stages import Dense


def spread(parameter: Operand | None, x: Tensor, axis: int, block_size: int = 0) -> Array:
    """Shape a scale or a zero point to broadcast against x. An absent one is 0."""
    values = np.zeros(1) if parameter is None else parameter.stored("its scales and zero points").astype(np.float64)
    if values.size == 1:
        return values.reshape(())
    if block_size:
        values = array.slice_axis(array.repeat(constant(values), axis, block_size), axis, slice(x.size(axis))).values
    else:
        values = values.reshape([-1 if place == x.axis(axis) else 1 for place in range(x.ndim)])
    return distinct(broadcast_to(values, x.shape))


def dequantise(
    value: Operand,
    scale: Operand,
    zero: Operand | None = None,
    /,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    x = known(value)
    factor, offset = (spread(part, x, axis, block_size) for part in (scale, zero))
    if not x.is_data:
        return constant(((x.stored("it").astype(np.float64) - offset) * factor).astype(np.float32))
    return combine("multiply", combine("subtract", x, constant(offset)), constant(factor))


def _lstm(x: Operand, w: Operand, r: Operand, *operands: Operand | None, **attributes: Any) -> OpResult:
    """W and R are (directions, inputs, gates), with scales for each direction or each column."""

    def real(matrix: Operand, *parameters: Operand | None) -> Tensor:
        integers = matrix.stored("its weights").astype(np.float32)
        scale, zero = ((part or constant(0)).stored("its scales and zero points") for part in parameters)
        scale, zero = (part.reshape(len(part) if part.ndim else 1, 1, -1) for part in (scale, zero))
        return constant((integers - zero) * scale).transpose([0, 2, 1])

    if len(operands) != 9 or not (operands[5] and operands[7]):
        raise ModelError("it must have twelve operands")
    return MATH_OPS["LSTM"](x, real(w, *operands[5:7]), real(r, *operands[7:]), *operands[:5], **attributes)


def _matmul(
    a: Operand,
    b: Operand,
    a_scale: Operand | None = None,
    b_scale: Operand | None = None,
    a_zero: Operand | None = None,
    b_zero: Operand | None = None,
    bias: Operand | None = None,
    /,
) -> OpResult:
    def real(x: Operand, scale: Operand | None, zero: Operand | None, axis: int) -> Operand:
        is_real = not is_constant(x) and is_zero(zero or constant(0)) and is_zero(combine("subtract", scale or 1, 1))
        return x if is_real else dequantise(x, scale or constant(1.0), zero, axis=axis)

    match product := matmul.matmul(real(a, a_scale, a_zero, -2), real(b, b_scale, b_zero, -1)):
        case StageOp(stages=[Dense() as dense]) if bias:
            biases = broadcast_to(bias.stored("its bias").ravel(), [len(dense.weights)])
            return StageOp(product.source, [Dense(dense.weights, biases)], product.axes)
        case Tensor() | StageOp() if bias:
            return combine("add", as_tensor(product), bias)
    return product


def _conv(
    x: Operand,
    w: Operand,
    x_zero: Operand | None = None,
    w_zero: Operand | None = None,
    scale: Operand | None = None,
    /,
    **rest: Any,
) -> OpResult:
    if x_zero and not is_zero(x_zero):
        raise ModelError("its input must come from DynamicQuantizeLinear")
    return MATH_OPS["Conv"](x, dequantise(w, scale or constant(1.0), w_zero, axis=0), **rest)


# The fifth operand of ConvInteger and MatMulInteger is the factor that `dequantisation` finds after them.
QUANTISED: dict[str, Callable[..., OpResult]] = {
    "ConvInteger": _conv,
    "DequantizeLinear": dequantise,
    "MatMulInteger": lambda a, b, a_zero=None, b_zero=None, scale=None, /: _matmul(a, b, None, scale, a_zero, b_zero),
    "com.microsoft.DynamicQuantizeLSTM": _lstm,
    "com.microsoft.DynamicQuantizeMatMul": lambda a, b, scale, zero=None, bias=None, /: _matmul(
        a, b, None, scale, None, zero, bias
    ),
    "com.microsoft.MatMulIntegerToFloat": _matmul,
}

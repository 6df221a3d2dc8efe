"""ONNX's operators on quantised weights, as the float operators on the real numbers that those stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.onnx.math_ops import COMPUTING
from lstmext.formats.trace.ops import matmul
from lstmext.formats.trace.ops.deferred import Compute, Outcome
from lstmext.formats.trace.ops.elementwise import combine
from lstmext.formats.trace.ops.stagewise import carry_out
from lstmext.formats.trace.tensors import Tensor, Value, constant, fixed, is_constant, is_zero, known, transpose
from lstmext.ir.stages import Dense


def spread(parameter: Value | None, x: Tensor, axis: int, block_size: int = 0) -> Array:
    """A scale or a zero point, to broadcast against x. An absent one is 0."""
    values = np.zeros(1) if parameter is None else fixed(parameter, "its scales and zero points").astype(np.float64)
    if values.size == 1:
        return values.reshape(())
    if block_size:
        return np.repeat(values, block_size, axis).take(range(x.shape[axis]), axis)
    return values.reshape([-1 if place == x.axis(axis) else 1 for place in range(x.ndim)])


def dequantise(
    value: Value, scale: Value, zero: Value | None = None, /, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    x = known(value)
    factor, offset = (spread(part, x, axis, block_size) for part in (scale, zero))
    if not x.is_data:
        return constant(((fixed(x, "it").astype(np.float64) - offset) * factor).astype(np.float32))
    return combine("multiply", combine("subtract", x, constant(offset)), constant(factor))


def _lstm(x: Value, w: Value, r: Value, *operands: Value | None, **attributes: Any) -> Outcome:
    """W and R are (directions, inputs, gates), with scales for each direction or each column."""

    def real(matrix: Value, *parameters: Value | None) -> Tensor:
        integers = fixed(matrix, "its weights").astype(np.float32)
        scale, zero = (fixed(part, "its scales and zero points") for part in parameters)
        scale, zero = (part.reshape(len(part) if part.ndim else 1, 1, -1) for part in (scale, zero))
        return transpose(constant((integers - zero) * scale), [0, 2, 1])

    if len(operands) != 9:
        raise ModelError("it must have twelve operands")
    return COMPUTING["LSTM"](x, real(w, *operands[5:7]), real(r, *operands[7:]), *operands[:5], **attributes)


def _matmul(
    a: Value,
    b: Value,
    a_scale: Value | None = None,
    b_scale: Value | None = None,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
    /,
) -> Outcome:
    def real(x: Value, scale: Value | None, zero: Value | None, axis: int) -> Value:
        is_real = not is_constant(x) and is_zero(zero or constant(0)) and is_zero(combine("subtract", scale or 1, 1))
        return x if is_real else dequantise(x, scale or constant(1.0), zero, axis=axis)

    match product := matmul.matmul(real(a, a_scale, a_zero, -2), real(b, b_scale, b_zero, -1)):
        case Compute(stages=[Dense() as dense]) if bias:
            biases = np.broadcast_to(fixed(bias, "its bias").ravel(), len(dense.weights))
            return Compute(product.source, [Dense(dense.weights, biases)], product.axes)
        case Tensor() | Compute() if bias:
            return combine("add", carry_out(product) if isinstance(product, Compute) else product, bias)
    return product


def _conv(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    scale: Value | None = None,
    /,
    **rest: Any,
) -> Outcome:
    if x_zero and not is_zero(x_zero):
        raise ModelError("its input must come from DynamicQuantizeLinear")
    return COMPUTING["Conv"](x, dequantise(w, scale or constant(1.0), w_zero, axis=0), **rest)


def _scaled_matmul(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None, scale: Value | None = None, /
) -> Outcome:
    return _matmul(a, b, None, scale, a_zero, b_zero)


# The fifth operand of ConvInteger and MatMulInteger is the factor that `rewriting` finds after them.
QUANTISED: dict[str, Callable[..., Outcome]] = {
    "ConvInteger": _conv,
    "DequantizeLinear": dequantise,
    "MatMulInteger": _scaled_matmul,
    "com.microsoft.DynamicQuantizeLSTM": _lstm,
    "com.microsoft.DynamicQuantizeMatMul": lambda a, b, scale, zero=None, bias=None, /: _matmul(
        a, b, None, scale, None, zero, bias
    ),
    "com.microsoft.MatMulIntegerToFloat": _matmul,
}

"""ONNX's operators that compute. Each is a function whose keyword arguments are the attributes that are understood."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from lstmext.errors import ModelError, zipped
from lstmext.formats import operators
from lstmext.formats.onnx import recurrent_weights
from lstmext.formats.trace.ops import array, conv, elementwise, logic, matmul, norm, reduction
from lstmext.formats.trace.ops.deferred import OpResult, RecurrentOp, StageOp, arithmetic, axes_from, celu
from lstmext.formats.trace.ops.elementwise import LARGEST, activate, combine
from lstmext.formats.trace.tensors import Operand, Tensor, broadcast_to, constant, fold, is_constant, is_data, known
from lstmext.ir.fields import weight
from lstmext.ir.stages import Activation, Dense, Operation, Recurrent, Scale, Softmax, Window
from lstmext.ir.stages.windows import Padding

_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805
_AUTO_PADS: dict[bytes, Padding] = {
    b"NOTSET": "given",
    b"VALID": "given",
    b"SAME_UPPER": "same",
    b"SAME_LOWER": "same_lower",
}
_SMALLEST = float(np.finfo(np.float32).tiny)


def _recurrent(
    op: str,
    x: Operand,
    w: Operand,
    r: Operand,
    b: Operand | None = None,
    lengths: Operand | None = None,
    h: Operand | None = None,
    c: Operand | None = None,
    p: Operand | None = None,
    /,
    **attributes: Any,
) -> RecurrentOp:
    if op != "LSTM" and (c or p):
        raise ModelError("it has more than six operands")
    bias, peepholes = (None if value is None else value.stored(name) for name, value in (("B", b), ("P", p)))
    stage = recurrent_weights.read_layer(w.stored("W"), r.stored("R"), bias, peepholes, attributes, op)
    return _layer(stage, x, h, c, lengths, recurrent_weights.read_flag(attributes, "layout"))


def _projected(
    x: Operand, h: Operand, c: Operand, _: None, lengths: Operand | None, /, *weights: Operand
) -> RecurrentOp:
    """Its lengths have the place that they have in ONNX's own operators."""
    return _layer(recurrent_weights.read_projected([one.stored("its weights") for one in weights]), x, h, c, lengths)


def _layer(
    stage: Recurrent,
    x: Operand,
    h: Operand | None,
    c: Operand | None,
    lengths: Operand | None,
    batch_first: bool = False,
) -> RecurrentOp:
    count = len(stage.cells)

    def of_cell(state: Operand | None, index: int) -> Operand | None:
        return array.index_axis(state, int(batch_first), index) if isinstance(state, Tensor) else state

    def by_direction(value: Tensor) -> Tensor:
        split = array.reshape(value, [*value.shape[:-1], count, -1])
        return split if batch_first else split.transpose([*range(split.ndim - 3), -2, -3, -1])

    states = [(of_cell(h, index), of_cell(c, index)) for index in range(count)]
    layout: Any = "batch-first" if batch_first else "time-major"
    return RecurrentOp(x, stage, layout, lambda *outputs: list(map(by_direction, outputs)), states, lengths)


def _gemm(
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    /,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> OpResult:
    if (
        transA
        or not is_constant(b)
        or is_data(c)
        or (isinstance(c, Tensor) and c.values.size > max(c.shape[-1:], default=1))
    ):
        product = matmul.einsum(f"{'ji' if transA else 'ij'},{'kj' if transB else 'jk'}->ik", [a, b])
        return combine("add", combine("multiply", product, alpha), combine("multiply", c, beta) if c else 0)
    matrix = weight("its matrix", b.stored("its matrix"), ("rows", "columns"))
    matrix = matrix if alpha == 1 else alpha * matrix.astype(np.float64)  # An unrolled file reuses it.
    weights = matrix if transB else matrix.T
    bias = None if c is None else beta * broadcast_to(c.stored("its bias"), (1, len(weights)))[0].astype(np.float64)
    return StageOp(a, [Dense(weights, bias)], [-1])


def _activation(function: str, defaults: tuple[float | None, ...]) -> Callable[..., StageOp]:
    first, second = (*defaults, 0.0, 0.0)[:2]

    def describe(x: Operand, /, alpha: float | None = first, beta: float | None = second) -> StageOp:
        return StageOp(x, [Activation(function, 1.0 if alpha is None else alpha, beta or 0.0)])

    return describe


def _selu(x: Operand, /, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> StageOp:
    if np.allclose([alpha, gamma], [_SELU_ALPHA, _SELU_GAMMA], 2e-7, 0):
        return StageOp(x, [Activation("selu")])
    return StageOp(x, [Activation("elu", alpha), Scale(np.array([gamma]))])


def _gelu(x: Operand, /, approximate: bytes = b"none") -> StageOp:
    if approximate not in (b"none", b"tanh"):
        raise ModelError(f"its approximation {approximate!r} is not supported")
    return StageOp(x, [Activation("gelu_tanh" if approximate == b"tanh" else "gelu")])


def _softmax(logarithm: bool, x: Operand, /, axis: int | None = None, flattens: bool = False) -> StageOp:
    """Before opset 13, softmax ran over `axis` and all the axes after it."""
    axis = (1 if flattens else -1) if axis is None else axis
    return StageOp(x, [Softmax(logarithm)], axes_from(x, axis) if flattens else [axis])


def _clip(x: Operand, low: Operand | None = None, high: Operand | None = None, /, **bounds: float) -> OpResult:
    if is_constant(x):
        raised = combine("maximum", x, low or bounds["min"]) if low or "min" in bounds else x
        return combine("minimum", raised, high or bounds["max"]) if high or "max" in bounds else raised
    least = bounds.get("min", -LARGEST) if low is None else low.scalar("min")
    most = bounds.get("max", LARGEST) if high is None else high.scalar("max")
    least, most = np.clip([least, most], -LARGEST, LARGEST).tolist()
    return StageOp(x, [Activation("clamp", min(least, most), most)])  # Where the bounds cross, max wins.


def _variadic(operation: Operation, first: Operand, /, *others: Operand) -> OpResult:
    if len(others) == 1:
        return arithmetic(operation, first, others[0])
    return reduce(lambda a, b: combine(operation, a, b), others, first)


def _reduction(
    function: Callable[[Operand, Sequence[int], bool], Tensor],
    x: Operand,
    given: Operand | None = None,
    /,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    axes = given.ints() if given else axes
    return function(x, axes or range(0 if noop_with_empty_axes else known(x).ndim), bool(keepdims))


def _arg_extreme(largest: bool, x: Operand, /, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return reduction.arg_extreme(x, axis, bool(keepdims), largest, bool(select_last_index))


def _windows(
    kernel_shape: Sequence[int],
    auto_pad: bytes = b"NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
    **unknown: Any,
) -> conv.WindowsByAxis:
    if unknown:
        raise ModelError(f"its attribute {min(unknown)} is not understood")
    if auto_pad not in _AUTO_PADS:
        raise ModelError(f"its auto_pad {auto_pad!r} is not supported")
    rank, padding = len(kernel_shape), _AUTO_PADS[auto_pad]
    pads = pads if pads and auto_pad == b"NOTSET" else [0] * 2 * rank
    padding = "ceil" if ceil_mode and padding == "given" else padding
    settings = zipped(kernel_shape, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:])
    return {axis: replace(Window(*sizes), padding=padding) for axis, sizes in enumerate(settings, 2)}


def _conv(x: Operand, w: Operand, b: Operand | None = None, /, group: int = 1, **attributes: Any) -> StageOp:
    weights = constant(w.stored("its weights")).move_axis(1, -1).values
    attributes["kernel_shape"] = weights.shape[1:-1]
    return conv.convolution(x, weights, b.stored("its bias") if b else None, group, 1, _windows(**attributes))


def _pool(
    operation: Literal["mean", "max"],
    x: Operand,
    /,
    kernel_shape: list[int],
    count_include_pad: int = 0,
    **attributes: Any,
) -> StageOp:
    return conv.pooling(x, operation, 1, _windows(kernel_shape, **attributes), bool(count_include_pad))


def _batch_norm(
    x: Operand,
    scale: Operand,
    shift: Operand,
    mean: Operand,
    variance: Operand,
    /,
    *,
    count: int,
    epsilon: float = 1e-5,
    training_mode: int = 0,
    is_test: int = 1,
) -> OpResult:
    """Before opset 14, further outputs were what asked for training mode."""
    if training_mode or count > 1 or not is_test:
        raise ModelError("it is in training mode, and so works across the rows")
    return norm.batch_norm(x, scale, shift, mean, variance, epsilon)


def _sum_of_squares(x: Operand, axes: Sequence[int], keep: bool) -> Tensor:
    return reduction.reduce("sum", activate(x, Activation("square")), axes, keep)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name.title(): partial(reduction.reduce, name) for name in reduction.REDUCERS},
    "L1": partial(reduction.vector_norm, 1),
    "L2": partial(reduction.vector_norm, 2),
    "LogSum": lambda *operands: activate(reduction.reduce("sum", *operands), Activation("log")),
    "LogSumExp": reduction.log_sum_exp,
    "SumSquare": _sum_of_squares,
}
MATH_OPS: dict[str, Callable[..., OpResult]] = {
    **{op: partial(_recurrent, op) for op in recurrent_weights.GATES},
    recurrent_weights.PROJECTED_LSTM: _projected,
    **{
        op: _activation(*entry)
        for op, entry in recurrent_weights.ACTIVATIONS.items()
        if op not in ("Affine", "ScaledTanh")
    },
    **operators.named_in("onnx"),
    **{f"Reduce{name}": partial(_reduction, function) for name, function in _REDUCTIONS.items()},
    "Add": lambda a, b, /: arithmetic("add", a, b),
    "ArgMax": partial(_arg_extreme, True),
    "ArgMin": partial(_arg_extreme, False),
    "AveragePool": partial(_pool, "mean"),
    "BatchNormalization": _batch_norm,
    "Celu": celu,
    "Clip": _clip,
    "Conv": _conv,
    "CumSum": lambda x, axis, /, exclusive=0, reverse=0: array.cumulative_sum(x, axis.one_int(), exclusive, reverse),
    "Div": lambda a, b, /: arithmetic("divide", a, b),
    "Einsum": lambda *operands, equation: matmul.einsum(equation.decode(), operands),
    "GatherElements": lambda x, indices, /, axis=0: logic.gather_last_step(x, indices, axis),
    "Gelu": _gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x, /: reduction.reduce("mean", x, axes_from(x, 2)),
    "GlobalMaxPool": lambda x, /: reduction.reduce("max", x, axes_from(x, 2)),
    "GroupNormalization": lambda x, scale, shift, /, num_groups, epsilon=1e-5: norm.group_norm(
        x, num_groups, scale, shift, epsilon
    ),
    "InstanceNormalization": lambda x, scale, shift, /, epsilon=1e-5: norm.group_norm(x, None, scale, shift, epsilon),
    "LayerNormalization": lambda x, scale, shift=None, /, axis=-1, epsilon=1e-5: norm.layer_norm(
        x, axes_from(x, axis), scale, shift, epsilon
    ),
    "LogSoftmax": partial(_softmax, True),
    "LpNormalization": lambda x, /, axis=-1, p=2: norm.unit_norm(x, [axis], p, _SMALLEST),
    "MatMul": lambda a, b, /: matmul.matmul(a, b),
    "Max": partial(_variadic, "maximum"),
    "MaxPool": partial(_pool, "max"),
    "Mean": lambda *parts: combine("divide", reduce(partial(combine, "add"), parts), len(parts)),
    "Min": partial(_variadic, "minimum"),
    "Mod": lambda a, b, /, fmod=0: fold(np.fmod if fmod else np.mod, a, b),
    "Mul": lambda a, b, /: arithmetic("multiply", a, b),
    "RMSNormalization": lambda x, scale, /, axis=-1, epsilon=1e-5: norm.rms_norm(x, axes_from(x, axis), scale, epsilon),
    "Selu": _selu,
    "Softmax": partial(_softmax, False),
    "Sub": lambda a, b, /: arithmetic("subtract", a, b),
    "Sum": partial(_variadic, "add"),
    "Swish": lambda x, /, alpha=1.0: elementwise.swish(x, alpha),
    "Trilu": lambda x, k=None, /, upper=1: logic.triangle(x, k.scalar("its diagonal") if k else 0, bool(upper)),
}

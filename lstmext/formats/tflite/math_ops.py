"""TFLite's operators that compute. Each is a function of its options and its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Literal

import numpy as np
import tflite

from lstmext.errors import ModelError
from lstmext.formats.common import arm
from lstmext.formats.common.named_tensors import Tensors
from lstmext.formats.tflite.tensors import names_in
from lstmext.formats.trace.ops import array, conv, logic, matmul, norm, reduction
from lstmext.formats.trace.ops.deferred import OpResult, RecurrentOp, StageOp, arithmetic, followed_by
from lstmext.formats.trace.ops.elementwise import combine
from lstmext.formats.trace.tensors import Operand, Tensor, known
from lstmext.ir.fields import weight
from lstmext.ir.stages import IDENTITY, Activation, Cell, Dense, Operation, Recurrent, Scale, Softmax, Stage, Window
from lstmext.ir.stages.windows import Padding

_ACTIVATION_NAMES = names_in(tflite.ActivationFunctionType)


def _activation_name(options: Any) -> str:
    code = options.FusedActivationFunction() if options else 0
    return _ACTIVATION_NAMES.get(code, f"code {code}").lower()


def fused(options: Any, result: OpResult) -> OpResult:
    if (name := _activation_name(options)) == "none":
        return result
    # The float kernels can only clamp their result: ADD passes over a fused tanh in silence.
    if not name.startswith("relu"):
        raise ModelError(f"its fused activation {name} is not supported")
    return followed_by(result, arm.ACTIVATIONS[name])


def _cell(options: Any, weights: Sequence[Operand | None], norm_weights: Sequence[Operand | None] = ()) -> Cell:
    operands = [*zip(arm.WEIGHTS, weights, strict=True), *zip(arm.NORM_WEIGHTS, norm_weights, strict=False)]
    values: dict[str, Any] = {name: value.stored(name) for name, value in operands if value}
    values |= {
        "activation": _activation_name(options),
        "cell_clip": options.CellClip(),
        "projection_clip": options.ProjClip(),
    }
    return arm.read_cell(Tensors(values))


def _lstm(step: bool, options: Any, x: Operand, *operands: Operand | None) -> RecurrentOp:
    if len(operands) not in (19, 23) or (not step and options.DiagonalRecurrentTensors()):
        raise ModelError("only the full kernel, with 20 or 24 operands and whole recurrent matrices, is supported")
    layer = Recurrent((_cell(options, operands[:17], operands[19:]),))
    layout: Any = "step" if step else "time-major" if options.TimeMajor() else "batch-first"
    return RecurrentOp(x, layer, layout, lambda y, h, c: [y], [(operands[17], operands[18])])


def _bidirectional_lstm(options: Any, x: Operand, *operands: Operand | None) -> RecurrentOp:
    if any(operands[38:]):
        raise ModelError("its auxiliary input is not supported")
    forward, backward = _cell(options, operands[:17]), replace(_cell(options, operands[17:34]), backward=True)
    layer = Recurrent((forward, backward))

    def outputs(y: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        return [y] if options.MergeOutputs() else array.split(y, -1, layer.widths("h"))

    states = [(operands[34], operands[35]), (operands[36], operands[37])]
    return RecurrentOp(x, layer, "time-major" if options.TimeMajor() else "batch-first", outputs, states)


def _rnn(options: Any, x: Operand, inputs: Operand, recurrent: Operand, bias: Operand, h: Operand) -> RecurrentOp:
    activations = arm.ACTIVATIONS | {"none": IDENTITY}
    if (name := _activation_name(options)) not in activations:
        raise ModelError(f"its activation {name} is not supported")
    arrays = (part.stored("its weights") for part in (inputs, recurrent, bias))
    cell = Cell(next(arrays), next(arrays), next(arrays), kind="rnn", candidate_activation=activations[name])
    cell.check()
    layout: Any = "time-major" if options.TimeMajor() else "batch-first"
    return RecurrentOp(x, Recurrent((cell,)), layout, lambda y, h, c: [y], [(h, None)])


def _fully_connected(options: Any, x: Operand, matrix: Operand, bias: Operand | None = None) -> OpResult:
    if options and options.WeightsFormat():
        raise ModelError("its weights are shuffled")
    is_stored = not (isinstance(matrix, Tensor) and matrix.is_data)
    if isinstance(x, Tensor) and not (options and options.KeepNumDims()):
        x = array.reshape(x, [-1, known(matrix).shape[-1]])
    if not is_stored:  # The converter writes a product of data in this way, for a batch of one.
        return fused(options, combine("add", matmul.einsum("...j,kj->...k", [x, matrix]), bias or 0))
    weights = weight("its weights", matrix.stored("its weights"), ("outputs", "inputs"))
    return fused(options, StageOp(x, [Dense(weights, bias.stored("its bias") if bias else None)], [-1]))


def _batch_matmul(options: Any, a: Operand, b: Operand) -> OpResult:
    flags = (options.AdjX(), options.AdjY()) if options else (False, False)
    return matmul.matmul(*(known(x).move_axis(-1, -2) if flag else x for x, flag in zip((a, b), flags, strict=True)))


def _windows(options: Any, sizes: Sequence[int], dilations: Sequence[int] = (1, 1)) -> conv.WindowsByAxis:
    padding: Padding = "same" if options.Padding() == tflite.Padding.SAME else "given"
    settings = zip(sizes, (options.StrideH(), options.StrideW()), dilations, strict=True)
    return {axis: Window(*setting, padding=padding) for axis, setting in enumerate(settings, 1)}


def _conv(depthwise: bool, options: Any, x: Operand, kernel: Operand, bias: Operand | None = None) -> OpResult:
    weights = weight("its weights", kernel.stored("its weights"), ("outputs", "height", "width", "channels"))
    weights = weights.swapaxes(0, 3) if depthwise else weights
    groups = known(x).shape[-1] // weights.shape[3] if depthwise or isinstance(x, Tensor) else 1
    sliding = _windows(options, weights.shape[1:3], (options.DilationHFactor(), options.DilationWFactor()))
    return fused(options, conv.convolution(x, weights, bias.stored("its bias") if bias else None, groups, 3, sliding))


def _pool(operation: Literal["mean", "max"], options: Any, x: Operand) -> OpResult:
    sliding = _windows(options, (options.FilterHeight(), options.FilterWidth()))
    return fused(options, conv.pooling(x, operation, 3, sliding, counts=False))


def _arithmetic(operation: Operation, options: Any, a: Operand, b: Operand) -> OpResult:
    return fused(options, arithmetic(operation, a, b))


def _stage(stage: Stage, options: Any, x: Operand) -> StageOp:
    return StageOp(x, [stage], [-1] if isinstance(stage, Softmax) else [])


def _softmax(options: Any, x: Operand) -> StageOp:
    scaling = [Scale(np.array([options.Beta()]))] if options.Beta() != 1 else []
    return StageOp(x, [*scaling, Softmax()], [-1])


def _reduce(operation: reduction.Reducer, options: Any, x: Operand, axes: Operand) -> Tensor:
    return reduction.reduce(operation, x, axes.ints(), bool(options and options.KeepDims()))


def _select(options: Any, condition: Operand, a: Operand, b: Operand) -> Tensor:
    """In the first SELECT, a vector of conditions is one for each row."""
    if known(condition).ndim == 1 < known(a).ndim:
        condition = known(condition).unsqueeze(range(1, known(a).ndim))
    return logic.where(condition, a, b)


RECURRENT: dict[str, Callable[..., OpResult]] = {
    "LSTM": partial(_lstm, True),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": partial(_lstm, False),
    "BIDIRECTIONAL_SEQUENCE_LSTM": _bidirectional_lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": _rnn,
}
MATH_OPS: dict[str, Callable[..., OpResult]] = {
    **{name.upper(): partial(_stage, activation) for name, activation in arm.ACTIVATIONS.items()},
    "ADD": partial(_arithmetic, "add"),
    "ADD_N": lambda _, *parts: reduce(partial(combine, "add"), parts),
    "ARG_MAX": lambda _, x, axis: reduction.arg_extreme(x, axis.one_int(), keep=False),
    "ARG_MIN": lambda _, x, axis: reduction.arg_extreme(x, axis.one_int(), keep=False, largest=False),
    "AVERAGE_POOL_2D": partial(_pool, "mean"),
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": partial(_conv, False),
    "DEPTHWISE_CONV_2D": partial(_conv, True),
    "DIV": partial(_arithmetic, "divide"),
    "ELU": partial(_stage, Activation("elu", 1.0)),
    "FULLY_CONNECTED": _fully_connected,
    "GELU": lambda o, x: StageOp(x, [Activation("gelu_tanh" if o and o.Approximate() else "gelu")]),
    "L2_NORMALIZATION": lambda o, x: fused(o, norm.unit_norm(x, [-1], 2, 1e-6)),
    "LEAKY_RELU": lambda o, x: StageOp(x, [Activation("leaky_relu", o.Alpha())]),
    "LOGISTIC": partial(_stage, Activation("sigmoid")),
    "LOG_SOFTMAX": partial(_stage, Softmax(logarithm=True)),
    "MAXIMUM": lambda _, a, b: arithmetic("maximum", a, b),
    "MAX_POOL_2D": partial(_pool, "max"),
    "MEAN": partial(_reduce, "mean"),
    "MINIMUM": lambda _, a, b: arithmetic("minimum", a, b),
    "MUL": partial(_arithmetic, "multiply"),
    "REDUCE_ALL": partial(_reduce, "min"),
    "REDUCE_ANY": partial(_reduce, "max"),
    "REDUCE_MAX": partial(_reduce, "max"),
    "REDUCE_MIN": partial(_reduce, "min"),
    "REDUCE_PROD": partial(_reduce, "prod"),
    "RELU_0_TO_1": partial(_stage, Activation("clamp", 0.0, 1.0)),
    "SELECT": _select,
    "SOFTMAX": _softmax,
    "SUB": partial(_arithmetic, "subtract"),
    "SUM": partial(_reduce, "sum"),
}

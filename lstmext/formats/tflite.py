"""TFLite files. Each operator is a function of its options and its operands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from lstmext.errors import ModelError, warn
from lstmext.formats import arm, selection
from lstmext.formats.graph import operators, reading, symbolic
from lstmext.formats.graph.operators import (
    Compute,
    Graph,
    Node,
    Outcome,
    Recur,
    Value,
    fixed,
    ints,
    is_constant,
)
from lstmext.formats.graph.symbolic import Tensor
from lstmext.formats.linear import Rescale, Spec
from lstmext.formats.tensors import Tensors
from lstmext.formats.tflite_tensors import check_integers, contents, label_of, names_in, shape_of, type_of, vector
from lstmext.ir.fields import weight
from lstmext.ir.stages import Activation, Cell, Dense, Recurrent

_OPERATOR_NAMES, _OPTION_NAMES = names_in(tflite.BuiltinOperator), names_in(tflite.BuiltinOptions)
_ACTIVATION_NAMES = names_in(tflite.ActivationFunctionType)
_WORDS = selection.BUILT_IN | {"leaky_relu": Activation("leaky_relu", 0.2)}  # TensorFlow's slope


def read(path: Path, select: str | None) -> Spec:
    data = path.read_bytes()
    if not tflite.Model.ModelBufferHasIdentifier(data, 0):
        raise ModelError("the file does not start as a TFLite model does")
    model = tflite.Model.GetRootAs(data, 0)
    main = model.Subgraphs(0)
    listing = [main.Tensors(index) for index in range(main.TensorsLength())]
    labels = list(map(label_of, listing))
    counts = Counter(labels)
    names = {index: label if label and counts[label] == 1 else f"{label}#{index}" for index, label in enumerate(labels)}
    tensors = {names[index]: tensor for index, tensor in enumerate(listing)}

    def named(table: Any, field: str) -> list[str]:
        return ["" if index == -1 else names[index] for index in vector(table, field)]

    graph = Graph(outputs=named(main, "Outputs"), shapes={name: shape_of(tensor) for name, tensor in tensors.items()})
    for name in named(main, "Inputs"):
        if type_of(tensors[name]).itemsize == 1 or type_of(tensors[name]) == np.int16:
            raise ModelError("the model computes in integers throughout; convert it again with float activations")
        graph.inputs[name] = graph.shapes[name]
    for name, tensor in tensors.items():
        if (array := contents(data, model, tensor)) is not None:
            graph.constants[name] = array
    for operator in map(main.Operators, range(main.OperatorsLength())):
        graph.nodes.append(_node(model, operator, named(operator, "Inputs"), named(operator, "Outputs"), tensors))
    _check_states(graph, tensors)

    spec = reading.read(graph, select, _WORDS)
    products = [node for node in graph.nodes if node.kind == "lstm" or node.op == "FULLY_CONNECTED"]
    if any(type_of(tensors[name]) == np.int8 for node in products for name in node.inputs if name):
        warn(
            f"{path} has int8 weights, which were dequantised to run in float32. TFLite also rounds x and h at every "
            "step, so its results differ by about 0.01"
        )
    return spec


def _check_states(graph: Graph, tensors: Mapping[str, Any]) -> None:
    """An LSTM leaves its final state in its variables, so another that read them would not start at zero."""
    readers = Counter(name for node in graph.nodes for name in node.inputs if name and tensors[name].IsVariable())
    if shared := [name for name, count in readers.items() if count > 1]:
        raise ModelError(f"the state {shared[0]!r} is used twice, but each LSTM must have an h and a c of its own")


def _node(model: Any, operator: Any, inputs: list[str], outputs: list[str], tensors: Mapping[str, Any]) -> Node:
    code = model.OperatorCodes(operator.OpcodeIndex())
    op = _OPERATOR_NAMES.get(code.BuiltinCode(), f"operator {code.BuiltinCode()}")
    function = _LSTMS.get(op) or _MOVES.get(op) or _OTHERS.get(op)
    if op == "CUSTOM":
        op = f"CUSTOM {bytes(code.CustomCode() or b'').decode(errors='replace')}"
    if op == "EMBEDDING_LOOKUP":
        inputs = inputs[::-1]  # as for GATHER

    def describe(*operands: Value | None) -> Outcome:
        if function is None:
            raise ModelError("this operator is not supported")
        result = tensors[outputs[0]]
        check_integers(op, op in _MOVES, [tensors[name] for name in inputs if name], result)
        options: Any = type_of(result) if op == "CAST" else None  # its options may be left out
        if op != "CAST" and (table := operator.BuiltinOptions()):
            options = getattr(tflite, _OPTION_NAMES[operator.BuiltinOptionsType()])()
            options.Init(table.Bytes, table.Pos)
        return function(options, *operands)

    kinds: dict[str, Any] = dict.fromkeys(_LSTMS, "lstm") | dict.fromkeys(_MOVES, "move")
    kinds |= {
        "GATHER": "lookup",
        "EMBEDDING_LOOKUP": "lookup",
        "SHAPE": "shape",
        "CONCATENATION": "join",
        "PACK": "join",
    }
    return Node(outputs[0] if outputs else op, op, inputs, outputs, describe, kinds.get(op, "other"), bool(function))


def _activation_name(options: Any) -> str:
    code = options.FusedActivationFunction() if options else 0
    return _ACTIVATION_NAMES.get(code, f"code {code}").lower()


def _fused(options: Any, outcome: Outcome) -> Outcome:
    if (name := _activation_name(options)) == "none":
        return outcome
    # The float kernels can only clamp their result: ADD passes over a fused tanh in silence.
    if not name.startswith("relu") or not isinstance(outcome, Compute):
        raise ModelError(f"its fused activation {name} is not supported")
    return replace(outcome, stages=[*outcome.stages, arm.ACTIVATIONS[name]])


def _cell(options: Any, weights: Sequence[Value | None], norm_weights: Sequence[Value | None] = ()) -> Cell:
    operands = [*zip(arm.WEIGHTS, weights, strict=True), *zip(arm.NORM_WEIGHTS, norm_weights, strict=False)]
    values: dict[str, Any] = {name: fixed(value, name) for name, value in operands if value}
    values |= {
        "activation": _activation_name(options),
        "cell_clip": options.CellClip(),
        "projection_clip": options.ProjClip(),
    }
    return arm.read_cell(Tensors(values))


def _lstm(step: bool, options: Any, x: Value, *operands: Value | None) -> Recur:
    if len(operands) not in (19, 23) or (not step and options.DiagonalRecurrentTensors()):
        raise ModelError("only the full kernel, with 20 or 24 operands and whole recurrent matrices, is supported")
    layer = Recurrent((_cell(options, operands[:17], operands[19:]),))
    layout: Any = "step" if step else "time-major" if options.TimeMajor() else "batch-first"
    return Recur(x, layer, layout, lambda y, h, c: [y], [(operands[17], operands[18])])


def _bidirectional_lstm(options: Any, x: Value, *operands: Value | None) -> Recur:
    if any(operands[38:]):
        raise ModelError("its auxiliary input is not supported")
    forward, backward = _cell(options, operands[:17]), replace(_cell(options, operands[17:34]), backward=True)
    halves = (slice(None, forward.output_size), slice(forward.output_size, None))

    def outputs(y: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        return [y] if options.MergeOutputs() else [symbolic.cut(y, -1, half) for half in halves]

    states = [(operands[34], operands[35]), (operands[36], operands[37])]
    return Recur(
        x, Recurrent((forward, backward)), "time-major" if options.TimeMajor() else "batch-first", outputs, states
    )


def _fully_connected(options: Any, x: Value, matrix: Value, bias: Value | None = None) -> Outcome:
    if options and options.WeightsFormat():
        raise ModelError("its weights are shuffled")
    weights = weight("its weights", fixed(matrix, "its weights"), ("outputs", "inputs"))
    if isinstance(x, Tensor) and not (options and options.KeepNumDims()):
        x = symbolic.reshape(x, [-1, weights.shape[1]])
    return _fused(options, Compute(x, [Dense(weights, fixed(bias, "its bias") if bias else None)], -1))


def _strided_slice(options: Any, x: Tensor, begins: Value, ends: Value, strides: Value) -> Tensor:
    if options.EllipsisMask() or options.NewAxisMask() or options.Offset():
        raise ModelError("its ellipsis, new axis or offset is not supported")
    for axis, (begin, end, stride) in reversed([*enumerate(zip(ints(begins), ints(ends), ints(strides), strict=True))]):
        start, stop = (
            None if mask >> axis & 1 else at for mask, at in ((options.BeginMask(), begin), (options.EndMask(), end))
        )
        if options.ShrinkAxisMask() >> axis & 1:
            if stride <= 0:
                raise ModelError("it takes one element with a stride that is not positive")
            x = symbolic.gather(x, axis, np.array(max(start or 0, -x.shape[axis])))
        else:
            x = symbolic.cut(x, axis, slice(start, stop, stride))
    return x


def _slice(options: Any, x: Tensor, begins: Value, sizes: Value) -> Tensor:
    for axis, (begin, size, total) in enumerate(zip(ints(begins), ints(sizes), x.shape, strict=True)):
        if begin < 0 or size < -1 or begin + max(size, 0) > total:
            raise ModelError("its slice lies outside the tensor")
        x = symbolic.cut(x, axis, slice(begin, None if size == -1 else begin + size))
    return x


def _reverse(options: Any, x: Tensor, axes: Value) -> Tensor:
    if len(set(map(x.axis, ints(axes)))) < len(ints(axes)):
        raise ModelError("it names an axis twice")
    for axis in ints(axes):
        x = symbolic.cut(x, axis, slice(None, None, -1))
    return x


def _reshape(options: Any, x: Tensor, shape: Value | None = None) -> Tensor:
    """The shape in the options counts unless the operand is a vector."""
    in_options = shape is None or (isinstance(shape, Tensor) and shape.ndim != 1)
    return symbolic.reshape(x, vector(options, "NewShape") if in_options else ints(shape))


def _gather(options: Any, x: Tensor, indices: Value) -> Outcome:
    if options and options.BatchDims():
        raise ModelError("its batch_dims is not supported")
    if is_constant(indices) and min(ints(indices), default=0) < 0:
        raise ModelError("it has a negative index, which TFLite does not count from the end")
    return operators.gather(x, indices, options.Axis() if options else 0)


def _concatenation(options: Any, *parts: Tensor) -> Outcome:
    return _fused(options, symbolic.concatenate(parts, options.Axis()))


def _arithmetic(operation: str, options: Any, a: Value, b: Value) -> Outcome:
    return _fused(options, operators.arithmetic(operation, a, b))


def _activation(activation: Activation, options: Any, x: Value) -> Compute:
    return Compute(x, [activation], -1 if activation.function == "log_softmax" else None)


def _softmax(options: Any, x: Value) -> Compute:
    scaling = [Rescale(np.array([options.Beta()]), np.zeros(1))] if options.Beta() != 1 else []
    return Compute(x, [*scaling, Activation("softmax")], -1)


def _reduce_prod(options: Any, x: Value, axes: Value) -> Tensor:
    sizes = operators.only_constant(x)
    symbolic.check_size(sizes.shape, sizes.stretched)
    product = sizes.values.prod(tuple(set(map(sizes.axis, ints(axes)))), keepdims=options.KeepDims())
    return symbolic.constant(product, sizes.from_sizes or sizes.stretched)


_LSTMS: dict[str, Callable[..., Outcome]] = {
    "LSTM": partial(_lstm, True),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": partial(_lstm, False),
    "BIDIRECTIONAL_SEQUENCE_LSTM": _bidirectional_lstm,
}
_MOVES: dict[str, Callable[..., Outcome]] = {
    "CAST": lambda dtype, x: operators.cast(x, dtype),
    "CONCATENATION": _concatenation,
    "DEQUANTIZE": lambda _, x: x,  # integers are read with their scales
    "EMBEDDING_LOOKUP": _gather,
    "EXPAND_DIMS": lambda _, x, axis: symbolic.unsqueeze(x, ints(axis)),
    "GATHER": _gather,
    "PACK": lambda o, *parts: symbolic.concatenate([symbolic.unsqueeze(x, [o.Axis()]) for x in parts], o.Axis()),
    "RESHAPE": _reshape,
    "REVERSE_V2": _reverse,
    "SLICE": _slice,
    "SQUEEZE": lambda o, x: symbolic.squeeze(x, vector(o, "SqueezeDims") or None),
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE": lambda _, x, order: symbolic.transpose(x, ints(order)),
}
_OTHERS: dict[str, Callable[..., Outcome]] = {
    **{name.upper(): partial(_activation, activation) for name, activation in arm.ACTIVATIONS.items()},
    "ADD": partial(_arithmetic, "add"),
    "DIV": partial(_arithmetic, "divide"),
    "ELU": partial(_activation, Activation("elu", 1.0)),
    "FILL": lambda _, shape, value: operators.broadcast(value, shape),
    "FULLY_CONNECTED": _fully_connected,
    "LEAKY_RELU": lambda o, x: Compute(x, [Activation("leaky_relu", o.Alpha())]),
    "LOGISTIC": partial(_activation, Activation("sigmoid")),
    "LOG_SOFTMAX": partial(_activation, Activation("log_softmax")),
    "MUL": partial(_arithmetic, "multiply"),
    "REDUCE_PROD": _reduce_prod,
    "SHAPE": lambda _, x: operators.shape_of(x),
    "SOFTMAX": _softmax,
    "SUB": partial(_arithmetic, "subtract"),
}

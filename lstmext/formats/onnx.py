"""ONNX files. Each operator is a function whose keyword arguments are the attributes that are understood."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper

from lstmext import limits
from lstmext.errors import ModelError, listed
from lstmext.formats import onnx_layer
from lstmext.formats.graph import operators, reading, symbolic
from lstmext.formats.graph.operators import (
    Compute,
    Graph,
    Node,
    Outcome,
    Recur,
    Value,
    fixed,
    folded,
    ints,
)
from lstmext.formats.graph.symbolic import Tensor
from lstmext.formats.graph.tracing import Trace
from lstmext.formats.linear import Spec
from lstmext.formats.onnx_data import load_external_data
from lstmext.ir.fields import weight
from lstmext.ir.stages import Activation, Dense


def read(path: Path, select: str | None) -> Spec:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    limits.check("the number of nodes", len(model.graph.node), limits.MOST_ENTRIES)
    elements = sum(math.prod(tensor.dims) for tensor in model.graph.initializer)
    limits.check("the size of its tensors in float32 bytes", 4 * elements, limits.MOST_BYTES)
    if model.functions:
        model = inliner.inline_local_functions(model)
    load_external_data(model.graph, path.absolute().parent)
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=1)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    declared = {
        value.name: [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim] or None
        for value in (*model.graph.input, *model.graph.value_info)
    }
    inputs = {value.name: declared[value.name] for value in model.graph.input if value.name not in constants}
    shapes = declared | {name: array.shape for name, array in constants.items()}
    nodes = [_node(proto, opset, shapes) for proto in model.graph.node]
    graph = Graph(nodes, constants, inputs, [value.name for value in model.graph.output], declared)
    graph.nodes = [_without_token_wrapping(graph, node) for node in nodes]
    return reading.read(graph, select)


def _without_token_wrapping(graph: Graph, node: Node) -> Node:
    """Keras 3 wraps negative tokens round before an embedding. Skip arithmetic that changes no token in the table."""
    if node.op != "Gather" or (table := graph.constants.get(node.inputs[0])) is None or table.ndim != 2:
        return node
    tokens, scalars = np.arange(len(table)), {name: array for name, array in graph.constants.items() if array.size == 1}
    elementwise = [other for other in graph.nodes if other.op in ("Add", "Cast", "Less", "Mul", "Not", "Where")]
    for name in graph.inputs:
        indices = Trace(Graph(elementwise, scalars | {name: tokens})).value(node.inputs[1])
        if isinstance(indices, Tensor) and np.array_equal(indices.values, tokens):
            return replace(node, inputs=[node.inputs[0], name])
    return node


def _node(proto: onnx.NodeProto, opset: int, shapes: Mapping[str, Sequence[int | None] | None]) -> Node:
    op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"

    def describe(*operands: Value | None) -> Outcome:
        if (function := _MOVES.get(op) or _OTHERS.get(op)) is None:
            raise ModelError("this operator is not supported")
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
        if op in ("Softmax", "LogSoftmax") and opset < 13:
            attributes["flattens"] = True
        if op == "LSTM":
            _check_no_projection(attributes.get("hidden_size"), [shapes.get(name) for name in proto.input[6:7]])
        if op == "Split":
            attributes["count"] = len(proto.output)
        if op == "Dropout" and opset < 7:
            attributes.setdefault("is_test", 0)
        try:
            inspect.signature(function).bind(*operands, **attributes)
        except TypeError as error:
            raise ModelError(f"its operands or attributes are not understood ({error})") from None
        return function(*operands, **attributes)

    kinds: dict[str, Any] = {"LSTM": "lstm", "Gather": "lookup", "Concat": "join", "Shape": "shape"}
    name = proto.name or next((output for output in proto.output if output), op)
    kind = kinds.get(op, "move" if op in _MOVES else "other")
    return Node(name, op, list(proto.input), list(proto.output), describe, kind, op in _MOVES or op in _OTHERS)


def _check_no_projection(hidden_size: int | None, c_shapes: list[Sequence[int | None] | None]) -> None:
    """PyTorch exports proj_size without an error, as a smaller LSTM. Only the width of its c shows that."""
    if hidden_size and any(shape and shape[-1] not in (None, hidden_size) for shape in c_shapes):
        raise ModelError(f"its initial_c is not hidden_size ({hidden_size}) wide. {onnx_layer.NO_PROJECTION}")


def _lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    p: Value | None = None,
    /,
    **attributes: Any,
) -> Recur:
    bias, peepholes = (None if value is None else fixed(value, name) for name, value in (("B", b), ("P", p)))
    layer = onnx_layer.read_layer(fixed(w, "W"), fixed(r, "R"), bias, peepholes, attributes)
    batch_first, count = onnx_layer.read_flag(attributes, "layout"), len(layer.cells)

    def of_cell(state: Value | None, index: int) -> Value | None:
        return symbolic.gather(state, int(batch_first), np.array(index)) if isinstance(state, Tensor) else state

    def by_direction(value: Tensor) -> Tensor:
        split = symbolic.reshape(value, [*value.shape[:-1], count, -1])
        return split if batch_first else symbolic.transpose(split, [*range(split.ndim - 3), -2, -3, -1])

    states = [(of_cell(h, index), of_cell(c, index)) for index in range(count)]
    layout: Any = "batch-first" if batch_first else "time-major"
    return Recur(x, layer, layout, lambda *outputs: list(map(by_direction, outputs)), states, lengths)


def _gemm(
    a: Value, b: Value, c: Value | None = None, /, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Compute:
    if transA:
        raise ModelError("transA makes it multiply across rows")
    matrix = weight("its matrix", fixed(b, "its matrix"), ("rows", "columns")).astype(np.float64)
    weights = alpha * (matrix if transB else matrix.T)
    bias = None if c is None else beta * np.broadcast_to(fixed(c, "its bias"), (1, len(weights)))[0].astype(np.float64)
    return Compute(a, [Dense(weights, bias)], -1)


def _activation(function: str, defaults: tuple[float | None, ...]) -> Callable[..., Compute]:
    first, second = (*defaults, 0.0, 0.0)[:2]

    def describe(x: Value, /, alpha: float | None = first, beta: float | None = second) -> Compute:
        return Compute(x, [Activation(function, 1.0 if alpha is None else alpha, beta or 0.0)])

    return describe


def _softmax(function: str, x: Value, /, axis: int | None = None, flattens: bool = False) -> Compute:
    """Before opset 13 it ran over `axis` and all the axes after it."""
    axis = (1 if flattens else -1) if axis is None else axis
    if flattens and isinstance(x, Tensor) and math.prod(x.shape[axis:]) != x.shape[-1]:
        raise ModelError("it works across steps or rows")
    return Compute(x, [Activation(function)], -1 if flattens else axis)


def _clip(x: Value, low: Value | None = None, high: Value | None = None, /, **bounds: float) -> Compute:
    largest = float(np.finfo(np.float32).max)
    least = bounds.get("min", -largest) if low is None else fixed(low, "min").item()
    most = bounds.get("max", largest) if high is None else fixed(high, "max").item()
    least, most = np.clip([least, most], -largest, largest).tolist()
    return Compute(x, [Activation("clamp", min(least, most), most)])  # where the bounds cross, max wins


def _slice(x: Tensor, /, *operands: Value | None, **attributes: list[int]) -> Tensor:
    """The bounds were attributes before opset 10."""
    names = ("starts", "ends", "axes", "steps")
    bounds = attributes | {name: ints(value) for name, value in zip(names, operands, strict=False) if value}
    count = len(bounds["starts"])
    axes, steps = bounds.get("axes", range(count)), bounds.get("steps", [1] * count)
    if len(set(map(x.axis, axes))) < len(axes):
        raise ModelError("it names an axis twice")
    for axis, start, end, step in zip(axes, bounds["starts"], bounds["ends"], steps, strict=True):
        # A start before the first element is the first, where Python would take nothing going backwards.
        # ONNX Runtime reads the largest integer as "to the end" in either direction.
        first, stop = (
            0 if start < -x.shape[axis] and step < 0 else start,
            None if end in (2**31 - 1, 2**63 - 1) else end,
        )
        x = symbolic.cut(x, axis, slice(first, stop, step))
    return x


def _split(
    x: Tensor,
    given: Value | None = None,
    /,
    *,
    count: int,
    axis: int = 0,
    split: list[int] | None = None,
    num_outputs: int | None = None,
) -> list[Tensor]:
    """Only with num_outputs may equal parts leave a smaller one at the end."""
    total, sizes = x.shape[axis], ints(given) if given else split
    if sizes is None:
        size = -(-total // count)
        sizes = [size] * (count - 1) + [total - size * (count - 1) if num_outputs else size]
    if sum(sizes) != total or min(sizes) < 0 or {len(sizes), num_outputs or count} != {count}:
        raise ModelError(f"its sizes {listed(sizes)} don't divide the axis among its {count} outputs")
    return [symbolic.cut(x, axis, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


def _reverse_sequence(x: Tensor, lengths: Value, /, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if set(ints(lengths)) != {x.shape[time_axis]}:
        raise ModelError("it reverses only part of a row")
    return symbolic.cut(x, time_axis, slice(None, None, -1))


def _reshape(x: Tensor, shape: Value, /, allowzero: int = 0) -> Tensor:
    return symbolic.reshape(x, [size if size or allowzero else x.shape[axis] for axis, size in enumerate(ints(shape))])


def _flatten(x: Tensor, /, axis: int = 1) -> Tensor:
    if abs(axis) > x.ndim:
        raise ModelError(f"its axis is {axis}, but the tensor has {x.ndim}")
    return symbolic.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


def _squeeze(x: Tensor, given: Value | None = None, /, axes: list[int] | None = None) -> Tensor:
    """To ONNX Runtime an empty list of axes means all of size 1, as no list does."""
    return symbolic.squeeze(x, (ints(given) if given else axes) or None)


def _dropout(
    x: Tensor,
    _: Value | None = None,
    training: Value | None = None,
    /,
    ratio: float = 0,
    seed: int = 0,
    is_test: int = 1,
) -> Tensor:
    if not is_test or (training and fixed(training, "training_mode").any()):
        raise ModelError("it is in training mode")
    return x


def _constant(**attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    if name == "value":
        return symbolic.constant(numpy_helper.to_array(value))
    if name not in ("value_float", "value_floats", "value_int", "value_ints"):
        raise ModelError(f"its {name} is not supported")
    return symbolic.constant(np.array(value, np.float32 if "float" in name else np.int64))


_MOVES: dict[str, Callable[..., Outcome]] = {
    "Cast": lambda x, /, to, saturate=1, round_mode=None: operators.cast(x, helper.tensor_dtype_to_np_dtype(to)),
    "Concat": lambda *parts, axis: symbolic.concatenate(parts, axis),
    "Dropout": _dropout,
    "Flatten": _flatten,
    "Gather": lambda x, indices, /, axis=0: operators.gather(x, indices, axis),
    "Identity": lambda x, /: x,
    "Reshape": _reshape,
    "ReverseSequence": _reverse_sequence,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": lambda x, /, perm=None: symbolic.transpose(x, range(x.ndim)[::-1] if perm is None else perm),
    "Unsqueeze": lambda x, given=None, /, axes=(): symbolic.unsqueeze(x, ints(given) if given else axes),
}
_OTHERS: dict[str, Callable[..., Outcome]] = {
    **{op: _activation(*entry) for op, entry in onnx_layer.ACTIVATIONS.items() if op not in ("Affine", "ScaledTanh")},
    "Add": lambda a, b, /: operators.arithmetic("add", a, b),
    "Clip": _clip,
    "Constant": _constant,
    "ConstantOfShape": lambda shape, /, value=None: operators.broadcast(
        symbolic.constant(np.float32(0) if value is None else numpy_helper.to_array(value).reshape(())), shape
    ),
    "Div": lambda a, b, /: operators.arithmetic("divide", a, b),
    "Equal": lambda a, b, /: folded(np.equal, a, b),
    "Expand": lambda x, shape, /: operators.broadcast(x, shape),
    "Gemm": _gemm,
    "LSTM": _lstm,
    "Less": lambda a, b, /: folded(np.less, a, b),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "MatMul": lambda a, b, /: _gemm(a, b),
    "Mul": lambda a, b, /: operators.arithmetic("multiply", a, b),
    "Neg": lambda a, /: operators.negated(a),
    "Not": lambda a, /: folded(np.logical_not, a),
    "Shape": lambda x, /, start=0, end=None: symbolic.cut(operators.shape_of(x), 0, slice(start, end)),
    "Softmax": partial(_softmax, "softmax"),
    "Sub": lambda a, b, /: operators.arithmetic("subtract", a, b),
    "Tile": lambda x, repeats, /: operators.tile(x, repeats),
    "Where": lambda condition, a, b, /: folded(np.where, condition, a, b),
}

"""An ONNX file as a graph."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper

from lstmext import limits
from lstmext.errors import ModelError
from lstmext.formats.graph.model import Graph, Node, NodeKind
from lstmext.formats.graph.outcomes import Outcome
from lstmext.formats.graph.tensors import Tensor, Value
from lstmext.formats.graph.tracing import Trace
from lstmext.formats.onnx import layer
from lstmext.formats.onnx.computing import COMPUTING
from lstmext.formats.onnx.external import load_external_data
from lstmext.formats.onnx.moving import MAKING, MOVING

_OPERATORS = MOVING | MAKING | COMPUTING
_KINDS: dict[str, NodeKind] = {
    **dict.fromkeys(MOVING, "move"),
    **dict.fromkeys(layer.GATES, "recurrent"),
    **dict.fromkeys(("Greater", "GreaterOrEqual", "Less", "LessOrEqual"), "ordering"),
    "Concat": "join",
    "Gather": "lookup",
    "GatherND": "lookup",
    "Shape": "shape",
    "Size": "shape",
}
_PLAIN = {
    *(MOVING.keys() - {"CastLike", "GatherND"}),
    *layer.ACTIVATIONS,
    *("Add", "Clip", "Constant", "ConstantOfShape", "Div", "Equal", "Expand", "Gemm", "LSTM", "Less", "LogSoftmax"),
    *("MatMul", "Mul", "Neg", "Not", "Shape", "Softmax", "Sub", "Tile", "Where"),
}
_TOKEN_ARITHMETIC, _LONGEST_WRAPPING = ("Add", "Cast", "Less", "Mul", "Not", "Where"), 32
_signature = cache(inspect.signature)


def graph_of(path: Path) -> Graph:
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
    given = [value for value in model.graph.input if value.name not in constants]
    shapes = declared | {name: array.shape for name, array in constants.items()}
    graph = Graph(
        nodes=[_node(proto, opset, shapes) for proto in model.graph.node],
        constants=constants,
        inputs={value.name: declared[value.name] for value in given},
        outputs=[value.name for value in model.graph.output],
        shapes=declared,
        integers={
            value.name for value in given if "INT" in onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type)
        },
    )
    makers = {name: place for place, node in enumerate(graph.nodes) for name in node.outputs}
    graph.nodes = [_without_token_wrapping(graph, makers, node) for node in graph.nodes]
    return graph


def _without_token_wrapping(graph: Graph, makers: Mapping[str, int], node: Node) -> Node:
    """Keras 3 wraps negative tokens round before an embedding. Skip arithmetic that changes no token in the table."""
    if node.op != "Gather" or (table := graph.constants.get(node.inputs[0])) is None or table.ndim != 2:
        return node
    names, places = [node.inputs[1]], set[int]()
    for name in names:
        place = makers.get(name)
        if place is None or place in places or len(places) == _LONGEST_WRAPPING:
            continue
        if graph.nodes[place].op in _TOKEN_ARITHMETIC:
            places.add(place)
            names += graph.nodes[place].inputs
    tokens, arithmetic = np.arange(len(table)), [graph.nodes[place] for place in sorted(places)]
    scalars = {name: array for name in names if (array := graph.constants.get(name)) is not None and array.size == 1}
    for name in graph.inputs.keys() & names:
        indices = Trace(Graph(arithmetic, scalars | {name: tokens})).value(node.inputs[1])
        if isinstance(indices, Tensor) and np.array_equal(indices.values, tokens):
            return replace(node, inputs=[node.inputs[0], name])
    return node


def _node(proto: onnx.NodeProto, opset: int, shapes: Mapping[str, Sequence[int | None] | None]) -> Node:
    op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"

    def describe(*operands: Value | None) -> Outcome:
        if (function := _OPERATORS.get(op)) is None:
            raise ModelError("this operator is not supported")
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
        if op in ("Softmax", "LogSoftmax") and opset < 13:
            attributes["flattens"] = True
        if op == "LSTM":
            _check_no_projection(attributes.get("hidden_size"), [shapes.get(name) for name in proto.input[6:7]])
        if op in ("Split", "BatchNormalization"):
            attributes["count"] = len(proto.output)
        if op in ("Dropout", "BatchNormalization") and opset < 7:
            attributes.setdefault("is_test", 0)
        try:
            _signature(function).bind(*operands, **attributes)
        except TypeError as error:
            raise ModelError(f"its operands or attributes are not understood ({error})") from None
        return function(*operands, **attributes)

    name, kind = proto.name or next((output for output in proto.output if output), op), _KINDS.get(op, "other")
    lengths = "".join(proto.input[4:5]) if kind == "recurrent" else ""
    return Node(
        name, op, list(proto.input), list(proto.output), describe, kind, op in _OPERATORS, op in _PLAIN, lengths
    )


def _check_no_projection(hidden_size: int | None, c_shapes: list[Sequence[int | None] | None]) -> None:
    """PyTorch exports proj_size without an error, as a smaller LSTM. Only the width of its c shows that."""
    if hidden_size and any(shape and shape[-1] not in (None, hidden_size) for shape in c_shapes):
        raise ModelError(f"its initial_c is not hidden_size ({hidden_size}) wide. {layer.NO_PROJECTION}")

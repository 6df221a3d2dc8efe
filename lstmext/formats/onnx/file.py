"""An ONNX file as a graph."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from lstmext import limits
from lstmext.errors import ModelError
from lstmext.formats.graph.branches import inline_if
from lstmext.formats.graph.model import Graph, GraphNode, NodeKind, checked_call
from lstmext.formats.onnx import recurrent_weights
from lstmext.formats.onnx.array_ops import ARRAY_OPS, CONSTANT_OPS
from lstmext.formats.onnx.attention import attention
from lstmext.formats.onnx.contrib_ops import CONTRIB_OPS
from lstmext.formats.onnx.control_flow import LOOPS, SEQUENCES, unchanged
from lstmext.formats.onnx.dequantisation import rewritten
from lstmext.formats.onnx.external import load_external_data
from lstmext.formats.onnx.group_norm import keep_time_apart
from lstmext.formats.onnx.math_ops import MATH_OPS
from lstmext.formats.onnx.packed_sequences import leave_rows_in_place
from lstmext.formats.onnx.protos import GraphProto, ModelProto, NodeProto, array_of, dtype_of, value_of
from lstmext.formats.onnx.qdq import join_pairs, quantise
from lstmext.formats.onnx.quantised_ops import QUANTISED
from lstmext.formats.trace.ops.deferred import OpResult
from lstmext.formats.trace.tensors import Operand
from lstmext.io.sources import Source

_OPERATORS = ARRAY_OPS | CONSTANT_OPS | MATH_OPS | SEQUENCES | CONTRIB_OPS | QUANTISED
_OPERATORS |= {"QuantizeLinear": quantise, "Attention": attention}
# These attributes matter only in training, for types that are refused, or for outputs that are not made.
_IGNORED = {"momentum", "ratio", "round_mode", "saturate", "seed", "spatial", "stash_type", "storage_order"}
_QUANTISED_LSTM = "com.microsoft.DynamicQuantizeLSTM"
_KINDS: dict[str, NodeKind] = {
    **dict.fromkeys(ARRAY_OPS, "move"),
    **dict.fromkeys((*recurrent_weights.GATES, recurrent_weights.PROJECTED_LSTM, _QUANTISED_LSTM), "recurrent"),
    **dict.fromkeys(("Greater", "GreaterOrEqual", "Less", "LessOrEqual"), "ordering"),
    **dict.fromkeys(("ConcatFromSequence", "SequenceAt", "SplitToSequence"), "move"),
    **dict.fromkeys(("Concat", "SequenceConstruct", "SequenceInsert"), "join"),
    "SequenceLength": "shape",
    "Gather": "lookup",
    "GatherND": "lookup",
    "Shape": "shape",
    "Size": "shape",
}


def model_in(source: Source) -> ModelProto:
    model: ModelProto = ModelProto.FromString(source.read_bytes())
    if not model.graph.output:
        raise ModelError("the file is damaged, or is no .onnx model: it holds no graph with an output")
    _check_limits(model.graph)
    return model


def graph_of(model: ModelProto, source: Source) -> Graph:
    if model.functions:
        from onnx import inliner

        model = inliner.inline_local_functions(model)
    for proto in _nested(model.graph):
        load_external_data(proto, source.absolute().parent if isinstance(source, Path) else None)
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=1)
    graph = _graph(model.graph, opset)
    given = {value.name: value.type.tensor_type for value in model.graph.input if value.name in graph.inputs}
    types = {name: dtype_of(one.elem_type) for name, one in given.items() if one.elem_type}
    graph.integers = {name for name, dtype in types.items() if dtype.kind in "iu"}
    graph.booleans = {name for name, dtype in types.items() if dtype.kind == "b"}
    graph.scalars = {
        name: types[name] for name in types if given[name].HasField("shape") and graph.inputs[name] in (None, [1])
    }
    matrices = (array.dtype for array in graph.constants.values() if array.ndim > 1)
    graph.doubles = np.float64 in (*matrices, *types.values())
    graph.dequantised = any(_is_quantised(node) for proto in _nested(model.graph) for node in proto.node)
    return graph


def check_valid(source: Source) -> None:
    from onnx import checker

    try:
        checker.check_model(str(source) if isinstance(source, Path) else source.read_bytes())
    except checker.ValidationError as error:
        raise ModelError(f"the file is damaged: it is not valid ONNX ({str(error).splitlines()[0]})") from None


def rounds_data(model: ModelProto) -> bool:
    """Return whether the file quantises its data too, and not only its weights."""
    nodes = (node for proto in _nested(model.graph) for node in proto.node)
    return any(_is_quantised(node) and node.op_type != "DequantizeLinear" for node in nodes)


def _is_quantised(node: NodeProto) -> bool:
    return any(word in node.op_type for word in ("uantize", "QLinear", "Integer"))


def _nested(proto: GraphProto) -> Iterator[GraphProto]:
    yield proto
    for attribute in (one for node in proto.node for one in node.attribute if one.HasField("g")):
        yield from _nested(attribute.g)


def _check_limits(proto: GraphProto) -> None:
    graphs = list(_nested(proto))
    limits.check("the number of nodes", sum(len(graph.node) for graph in graphs), limits.MOST_NODES)
    elements = sum(math.prod(tensor.dims) for graph in graphs for tensor in graph.initializer)
    limits.check("the size of its tensors in float32 bytes", 4 * elements, limits.MOST_BYTES)


def _graph(proto: GraphProto, opset: int) -> Graph:
    constants = {tensor.name: array_of(tensor) for tensor in proto.initializer}
    declared = {
        value.name: [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim] or None
        for value in (*proto.input, *proto.value_info)
    }
    inputs = {value.name: declared[value.name] for value in proto.input if value.name not in constants}
    graph = Graph([], constants, inputs, [value.name for value in proto.output], declared)
    shapes = declared | {name: array.shape for name, array in constants.items()}
    for node in rewritten(proto):
        inner = {one.name: _graph(one.g, opset) for one in node.attribute if one.HasField("g")}
        if node.op_type == "If":
            inline_if(graph, node.input[0], node.output, inner["then_branch"], inner["else_branch"])
        else:
            graph.nodes.append(_loop(node, inner["body"]) if node.op_type in LOOPS else _node(node, opset, shapes))
    graph.sort()
    join_pairs(graph)
    keep_time_apart(graph)
    leave_rows_in_place(graph, {name: node for node in proto.node for name in node.output})
    return graph


def _loop(proto: NodeProto, body: Graph) -> GraphNode:
    """A loop's operands are its own, and then whatever its body reads from outside."""
    own, outer = list(proto.input), body.free_names()
    attributes = {one.name: value_of(one) for one in proto.attribute if one.name != "body"}

    def describe(*operands: Operand | None) -> OpResult:
        given = dict(zip(outer, operands[len(own) :], strict=True))
        return checked_call(LOOPS[proto.op_type], (body, given, *operands[: len(own)]), attributes)

    skipped = 2 * (proto.op_type == "Loop")
    pairs = list(zip(list(body.inputs)[skipped:], body.outputs[skipped // 2 :], strict=False))
    states = own[skipped : len(own) - attributes.get("num_scan_inputs", 0)]
    changing = [name for name, same in zip(states, unchanged(body, pairs), strict=False) if not same]
    carried = [name for name in changing if name not in outer and own.count(name) == changing.count(name)]
    name = proto.name or proto.output[0]
    return GraphNode(
        name, proto.op_type, own + outer, list(proto.output), describe, "loop", carried=carried, body=body.nodes
    )


def _node(proto: NodeProto, opset: int, shapes: Mapping[str, Sequence[int | None] | None]) -> GraphNode:
    op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"

    def describe(*operands: Operand | None) -> OpResult:
        if (function := _OPERATORS.get(op)) is None:
            raise ModelError("this operator is not supported")
        attributes = {one.name: value_of(one) for one in proto.attribute if one.name not in _IGNORED}
        if op in ("Softmax", "LogSoftmax") and opset < 13:
            attributes["flattens"] = True
        if op in ("LSTM", _QUANTISED_LSTM):
            _check_no_projection(attributes.get("hidden_size"), [shapes.get(name) for name in proto.input[6:7]])
        if op in ("Split", "BatchNormalization"):
            attributes["count"] = len(proto.output)
        if op in ("Dropout", "BatchNormalization") and opset < 7:
            attributes.setdefault("is_test", 0)
        return checked_call(function, operands, attributes)

    name, kind = proto.name or next((output for output in proto.output if output), op), _KINDS.get(op, "other")
    lengths = "".join(proto.input[4:5] if kind == "recurrent" else proto.input[1:2] if op == "GatherElements" else ())
    return GraphNode(name, op, list(proto.input), list(proto.output), describe, kind, op in _OPERATORS, lengths)


def _check_no_projection(hidden_size: int | None, c_shapes: list[Sequence[int | None] | None]) -> None:
    """PyTorch exports proj_size without an error, as a smaller LSTM. Only the width of its c shows that."""
    if hidden_size and any(shape and shape[-1] not in (None, hidden_size) for shape in c_shapes):
        raise ModelError(f"its initial_c is not hidden_size ({hidden_size}) wide. {recurrent_weights.NO_PROJECTION}")

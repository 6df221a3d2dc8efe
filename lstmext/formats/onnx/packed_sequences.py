"""Rows that a graph sorts by length and puts back, as for PyTorch's packed sequences.

Each row stands alone, so they may as well stay where they are.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.graph.interpreter import Trace
from lstmext.formats.graph.model import Graph, GraphNode
from lstmext.formats.onnx.protos import NodeProto, value_of
from lstmext.formats.trace.sizes import Axis
from lstmext.formats.trace.tensors import Operand, Tensor, is_uniform, known


def leave_rows_in_place(graph: Graph, protos: dict[str, NodeProto]) -> None:
    """`protos` maps each tensor to the node that makes it. The graph stays as it is unless every output is put back."""
    for node in graph.needed():
        if node.op == "TopK" and node in graph.nodes and (changes := _without_sort(graph, node, protos)):
            graph.nodes = [new for old in graph.nodes for new in changes.get(old, [old])]


def _without_sort(
    graph: Graph, sort: GraphNode, protos: dict[str, NodeProto]
) -> dict[GraphNode, list[GraphNode]] | None:
    def attribute(node: GraphNode, name: str, default: int) -> int:
        found = (one for one in protos.get(node.outputs[0], NodeProto()).attribute if one.name == name)
        return int(next(map(value_of, found), default))

    def as_move(node: GraphNode, inputs: list[str], output: str) -> GraphNode:
        return replace(node, inputs=inputs, outputs=[output], describe=lambda x: x, kind="move", supported=True)

    # An order of the rows is stood in for by the lengths, which have its shape.
    lengths, order = sort.outputs
    checked = replace(sort, outputs=[order], describe=_all_rows, kind="shape", supported=True)
    changes = {sort: [as_move(sort, [sort.inputs[0]], lengths), checked]}
    orders, is_sorted = {order: True}, dict.fromkeys(graph.inputs, False) | {lengths: True}
    for node in graph.needed():
        if node is sort or node.kind == "shape":
            continue
        held, found = {is_sorted[name] for name in node.inputs if name in is_sorted}, list(map(orders.get, node.inputs))
        if found.count(None) == len(found):
            if len(held) > 1:
                return None
            is_sorted |= dict.fromkeys(node.outputs, held.pop()) if held else {}
        elif node.op in ("Cast", "Identity"):
            orders[node.outputs[0]] = bool(found[0])
        elif node.op == "Gather" and found[0] is None and found[1] not in held:
            is_sorted[node.outputs[0]] = bool(found[1])
            describe = partial(_same_rows, attribute(node, "axis", 0))
            changes[node] = [replace(node, describe=describe, kind="move")]
        elif (node.op == "ScatterElements" and found[1] and _counts_up(graph, node.inputs[2])) or (
            node.op == "TopK" and found[0] and not attribute(node, "largest", 1) and not _reads(graph, node.outputs[0])
        ):
            orders[node.outputs[-1]] = False
            changes[node] = [as_move(node, [order], node.outputs[-1])]
        else:
            return None
    return None if any(is_sorted.get(name) or name in orders for name in graph.outputs) else changes


def _reads(graph: Graph, name: str) -> bool:
    return name in graph.outputs or any(name in node.inputs for node in graph.needed())


def _counts_up(graph: Graph, name: str) -> bool:
    nodes = graph.giving([name])
    trace = Trace(Graph(nodes, graph.constants))
    names = nodes[-1].inputs[::2] if nodes and nodes[-1].op == "Range" else [name]
    numbers = [x.values.ravel() if isinstance(x, Tensor) else [-1] for x in map(trace.value, names)]
    return np.array_equal(joined := np.concatenate(numbers), np.arange(len(joined)))


def _all_rows(lengths: Operand, count: Operand | None = None) -> Tensor:
    x = known(lengths)
    if x.ndim != 1 or (count and count.ints() != [x.shape[0]]):
        raise ModelError("it is understood only where it sorts all the rows")
    return x


def _same_rows(axis: int, value: Operand, order: Operand) -> Tensor:
    x = known(value)
    is_alike = x.labels(axis) == [Axis.BATCH] and x.values.shape[axis] == 1
    if x.shape[axis] != known(order).shape[0] or not (is_alike or (not x.labels(axis) and is_uniform(x.values, axis))):
        raise ModelError("it sorts something other than the rows by their lengths")
    return x

"""PyTorch exports a group norm as an instance norm of (B, groups, -1), which mixes the steps with the channels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lstmext.formats.graph.model import Graph, GraphNode
from lstmext.formats.trace.ops import array
from lstmext.formats.trace.ops.deferred import OpResult
from lstmext.formats.trace.tensors import Operand, Tensor, is_constant


def keep_time_apart(graph: Graph) -> None:
    """Have such a reshape split the channels alone. That changes nothing, since another reshape follows the norm."""
    if not any(node.op == "InstanceNormalization" for node in graph.nodes):
        return
    readers: dict[str, list[GraphNode]] = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)

    def feeds_only(node: GraphNode, op: str) -> GraphNode | None:
        found = [reader for name in node.outputs for reader in readers[name]]
        is_alone = len(found) == 1 and found[0].op == op and not set(node.outputs) & set(graph.outputs)
        return found[0] if is_alone and found[0].inputs[0] in node.outputs else None

    for place, node in enumerate(graph.nodes):
        norm = feeds_only(node, "InstanceNormalization") if node.op == "Reshape" else None
        if norm and feeds_only(norm, "Reshape"):
            graph.nodes[place] = replace(node, describe=partial(_in_groups, node.describe))


def _in_groups(reshape: Callable[..., OpResult], *operands: Operand | None) -> OpResult:
    match operands:
        case Tensor() as x, Tensor() as shape if (x.time_axis or 0) > 1 and is_constant(shape):
            match shape.ints():
                case rows, groups, _ if rows in (0, x.size(0)) and groups > 0 and not x.size(1) % groups:
                    return array.reshape(x, [x.size(0), groups, x.size(1) // groups, *x.shape[2:]])
    return reshape(*operands)

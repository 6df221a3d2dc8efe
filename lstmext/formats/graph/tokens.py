"""Keras 3 wraps negative tokens round before an embedding. Arithmetic that changes no token in the table is skipped."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lstmext.formats.graph.interpreter import Trace
from lstmext.formats.graph.model import Graph, GraphNode
from lstmext.formats.trace.tensors import Tensor

_ARITHMETIC, _LONGEST_WRAPPING = ("ADD", "CAST", "LESS", "MUL", "NOT", "SELECT", "SELECT_V2", "WHERE"), 32


def skip_wrapping(graph: Graph) -> None:
    makers = {name: place for place, node in enumerate(graph.nodes) for name in node.outputs}
    graph.nodes = [_direct(graph, makers, node) for node in graph.nodes]


def _direct(graph: Graph, makers: Mapping[str, int], node: GraphNode) -> GraphNode:
    if node.op.upper() != "GATHER" or len(node.inputs) != 2:
        return node
    if (table := graph.constants.get(node.inputs[0])) is None or table.ndim != 2:
        return node
    names, places = [node.inputs[1]], set[int]()
    for name in names:
        place = makers.get(name)
        if place is None or place in places or len(places) == _LONGEST_WRAPPING:
            continue
        if graph.nodes[place].op.upper() in _ARITHMETIC:
            places.add(place)
            names += graph.nodes[place].inputs
    tokens, arithmetic = np.arange(len(table)), [graph.nodes[place] for place in sorted(places)]
    scalars = {name: array for name in names if (array := graph.constants.get(name)) is not None and array.size == 1}
    for name in [name for name in names if makers.get(name) not in places and name not in graph.constants]:
        indices = Trace(Graph(arithmetic, scalars | {name: tokens})).value(node.inputs[1])
        if isinstance(indices, Tensor) and np.array_equal(indices.values, tokens):
            return replace(node, inputs=[node.inputs[0], name])
    return node

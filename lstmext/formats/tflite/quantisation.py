"""What is left of TFLite's integer arithmetic when it runs as real numbers: bounds, and scales that don't match."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.graph.model import Graph, GraphNode
from lstmext.formats.graph.quantisation_bounds import QuantisationBounds
from lstmext.formats.tflite.tensors import bounds, scaling_of
from lstmext.formats.trace.ops.deferred import RecurrentOp
from lstmext.formats.trace.ops.elementwise import combine
from lstmext.formats.trace.tensors import Tensor

_SQUASHING = ("LOGISTIC", "SOFTMAX", "TANH")
_NEVER_NEGATIVE = ("ABS", "MUL", "RELU", "RELU6", "RSQRT", "SQRT", "SQUARE", "SQUARED_DIFFERENCE")


def as_real_numbers(graph: Graph, tensors: Mapping[str, Any]) -> None:
    saturation = QuantisationBounds(graph, _SQUASHING, _NEVER_NEGATIVE)

    def amended(node: GraphNode) -> GraphNode:
        if not node.outputs or not (limits := bounds(result := tensors[node.outputs[0]])):
            return node
        if node.op in ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"):
            return _then(node, partial(_lstm, [tensors.get(name) for name in node.inputs[18:20]], result))
        if node.op == "REVERSE_V2":
            return _then(node, partial(_copied, tensors[node.inputs[0]], result))
        if (node.kind == "other" or node.op == "QUANTIZE") and (saturate := saturation.of(node.outputs[0])):
            return replace(_then(node, lambda result: saturate(result, limits)), kind="other")
        return node

    graph.nodes = list(map(amended, graph.nodes))
    if not any(node.kind == "recurrent" for node in graph.nodes):
        _share_biases(graph, tensors)


def _then(node: GraphNode, change: Callable[[Any], Any]) -> GraphNode:
    return replace(node, describe=lambda *operands: change(node.describe(*operands)))


def _lstm(state: list[Any], y: Any, operator: RecurrentOp) -> RecurrentOp:
    h, c = state
    most = -limits[0] if (limits := bounds(c)) else None
    (cell,) = operator.layer.cells
    cell = replace(cell, cell_clip=min(filter(None, (cell.cell_clip, most)), default=None))
    layer = replace(operator.layer, cells=(cell,))
    return replace(operator, layer=layer, shape_outputs=lambda steps, *_: [_copied(h, y, steps)])


def _copied(source: Any, target: Any, x: Tensor) -> Tensor:
    """The converter may give a copy of some integers another scale, as in a bidirectional layer. TFLite obeys it."""
    old, new = scaling_of(source), scaling_of(target)
    if not (old and new):
        raise ModelError("it copies numbers that are not quantised into a tensor that is")
    return combine("add", combine("multiply", x, new[0][0] / old[0][0]), (old[1][0] - new[1][0]) * new[0][0])


def _share_biases(graph: Graph, tensors: Mapping[str, Any]) -> None:
    """Each step of an unrolled cell has the bias in its own scale. The finest serves all that round to the same."""
    vectors = [name for name, array in graph.constants.items() if array.ndim == 1 and bounds(tensors[name])]
    steps = {name: np.array(scaling[0]) for name in vectors if (scaling := scaling_of(tensors[name]))}
    finest: list[str] = []
    for name in sorted(vectors, key=lambda name: steps[name].max()):
        bias = graph.constants[name]
        for other in finest:
            fine = graph.constants[other]
            if fine.shape == bias.shape and (np.abs(fine - bias) <= 0.501 * (steps[name] + steps[other])).all():
                graph.constants[name] = fine
                break
        else:
            finest.append(name)

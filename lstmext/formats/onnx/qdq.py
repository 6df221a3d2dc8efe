"""QuantizeLinear and DequantizeLinear in pairs. The tensors between them hold real numbers, and may only be moved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.graph.model import Graph, GraphNode
from lstmext.formats.graph.quantisation_bounds import ApplyBounds, QuantisationBounds, bounds_of
from lstmext.formats.onnx.protos import dtype_of
from lstmext.formats.onnx.quantised_ops import dequantise, spread
from lstmext.formats.trace.ops.deferred import OpResult, StageOp
from lstmext.formats.trace.tensors import Operand, Tensor, constant, is_constant, known

_SQUASHING = ("Sigmoid", "Softmax", "Tanh")
_NEVER_NEGATIVE = ("Abs", "Clip", "HardSigmoid", "Mul", "Relu", "Sqrt")


def quantise(
    x: Operand,
    scale: Operand,
    zero: Operand | None = None,
    saturation: ApplyBounds | None = None,
    /,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> OpResult:
    """Weights are rounded, and data is not."""
    unstated = dtype_of(output_dtype) if output_dtype else np.dtype(np.uint8)
    dtype: Any = zero.stored("its zero point").dtype if zero else unstated
    if dtype.kind not in "iu":
        raise ModelError(f"it converts to {dtype.name}")
    if isinstance(x, Tensor) and is_constant(x) and not x.stretched:
        factor, offset = (spread(part, x, axis, block_size) for part in (scale, zero))
        integers = np.clip(np.rint(x.stored("it") / factor.astype(np.float32)) + offset, *bounds_of(dtype, 1, 0))
        return dequantise(constant(integers), scale, zero, axis=axis, block_size=block_size)
    if known(scale).values.size != 1:
        raise ModelError("its data must have a single scale")
    bounds = bounds_of(dtype, scale.scalar("its scale"), zero.scalar("its zero point") if zero else 0)
    result = saturation(StageOp(x, []), bounds) if saturation else x
    return x if isinstance(result, StageOp) and not result.stages else result


def join_pairs(graph: Graph) -> None:
    saturation = QuantisationBounds(graph, _SQUASHING, _NEVER_NEGATIVE)
    scalings: dict[str, Sequence[str]] = {}  # Each tensor that stands for integers has a scale and a zero point.
    for place, node in enumerate(graph.nodes):
        held = [scalings.get(name) for name in node.data]
        if node.op == "QuantizeLinear":
            scalings[node.outputs[0]], apply = _scaling(node), saturation.of(node.inputs[0])
            operands, describe = [node.inputs[0], *_scaling(node)], partial(_with_last, node, apply)
            graph.nodes[place] = replace(node, inputs=operands, describe=describe, kind="other" if apply else "move")
        elif node.op == "DequantizeLinear" and held[0]:
            operands = [node.inputs[0], *_scaling(node), *held[0]]
            graph.nodes[place] = replace(node, inputs=operands, describe=_unchanged, kind="move")
        elif (
            any(held)
            and _only_moves(node)
            and all(one == held[0] for one in held[: None if node.kind == "join" else 1])
        ):
            scalings.update(dict.fromkeys(node.outputs, held[0] or ()))
        elif any(held):
            graph.nodes[place] = replace(node, describe=_refused, kind="other")


def _scaling(node: GraphNode) -> list[str]:
    return [*node.inputs, ""][1:3]


def _only_moves(node: GraphNode) -> bool:
    return (node.moves and node.op not in ("Cast", "CastLike", "If")) or node.op == "MaxPool"


def _with_last(node: GraphNode, last: Any, *operands: Operand | None) -> OpResult:
    return node.describe(*operands, last)


def _unchanged(x: Operand, *scalings: Operand | None) -> Operand:
    numbers = [part.stored("its scales and zero points").ravel() if part else 0 for part in scalings]
    if not all(np.all(mine == theirs) for mine, theirs in zip(numbers[:2], numbers[2:], strict=True)):
        raise ModelError("its scale or zero point is not the one that the data was quantised with")
    return x


def _refused(*_: Operand | None) -> Operand:
    raise ModelError("it computes on the integers that QuantizeLinear gives")

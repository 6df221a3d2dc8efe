"""The bounds of quantised data, which is run as real numbers and never rounded.

The bounds count, because a quantiser drops a ReLU or a clip that they make needless. A cell has no place for them, so
a graph that may spell one out keeps only those that start at 0, as such a ReLU.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from functools import partial

import numpy as np

from lstmext.formats.graph.model import Graph, GraphNode
from lstmext.formats.trace.ops.deferred import OpResult, StageOp, followed_by
from lstmext.formats.trace.tensors import Tensor, is_constant
from lstmext.ir.stages import Activation

Bounds = tuple[float, float]
ApplyBounds = Callable[[OpResult, Bounds], OpResult]


def bounds_of(dtype: np.dtype[np.integer], scale: float, zero: float) -> Bounds:
    return (np.iinfo(dtype).min - zero) * scale, (np.iinfo(dtype).max - zero) * scale


class QuantisationBounds:
    def __init__(self, graph: Graph, squashing: Container[str], never_negative: Container[str]) -> None:
        """The format names the operators that bound their own results, and those that need no ReLU in a cell."""
        self._squashing, self._never_negative = squashing, never_negative
        self._has_operator = any(node.kind == "recurrent" for node in graph.nodes)
        self._takes_only_x = len(graph.inputs) == 1
        self._origins: Mapping[str, GraphNode | None] = _origins(graph)

    def of(self, name: str) -> ApplyBounds | None:
        """Return the function that applies bounds to this tensor, or None if they are to be ignored."""
        origin = self._origins.get(name)
        if origin is None:
            return _clamped if self._has_operator and self._takes_only_x else None
        if origin.op in self._squashing:
            return None
        if self._has_operator and origin.kind not in ("recurrent", "loop"):
            return _clamped
        return None if origin.op in self._never_negative else partial(_clamped, only_relu=True)


def _origins(graph: Graph) -> dict[str, GraphNode | None]:
    """Map each tensor to the node that computed its values, before any moves."""
    origins: dict[str, GraphNode | None] = {}
    for node in graph.nodes:
        moved = next(filter(None, map(origins.get, node.data)), None)
        origins.update(dict.fromkeys(node.outputs, moved if node.moves else node))
    return origins


def _clamped(result: OpResult, bounds: Bounds, only_relu: bool = False) -> OpResult:
    if (isinstance(result, Tensor) and is_constant(result)) or (only_relu and bounds[0]):
        return result
    is_relu = only_relu and not np.isclose(bounds[1], 6)
    clamp = Activation("relu") if is_relu else Activation("clamp", *bounds)
    has_it = isinstance(result, StageOp) and clamp in result.stages[-1:]
    return result if has_it else followed_by(result, clamp)

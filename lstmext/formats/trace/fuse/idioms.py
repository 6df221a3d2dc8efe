"""Stages that graphs spell as several operators: a bias, a scaling, GELU, SiLU and layer norm.

Exporters write the last three in many ways, so they are known by their values on some probes, not by their wiring.
Only stages without a kink take part, for which a match on the probes is a match everywhere.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from random import Random

import numpy as np

from lstmext.arrays import Array
from lstmext.formats.trace.evaluation import FUNCTIONS, evaluate
from lstmext.formats.trace.numerics import random_normal
from lstmext.ir.building import Builder
from lstmext.ir.spec import Node
from lstmext.ir.stages import (
    Activation,
    Constant,
    Convolution,
    Dense,
    Join,
    LayerNorm,
    Recurrent,
    Reduce,
    Scale,
    Select,
    Stage,
)

Fused = tuple[int, list[Stage]]  # This is a node, and the stages that follow it.

_LONGEST = 24  # An idiom has at most so many stages.
_TOLERANCE = 3e-7  # Files round the constants to float32.
_PROBES = np.concatenate([[1e6, 1e4, 1e2, -1e2, -1e4], np.linspace(-6, 6, 25)])[:, None]
_GATES = [Activation(function) for function in ("erf", "tanh", "sigmoid")]
_SQUARE, _ROOT = Activation("square"), Activation("sqrt")


def fused(node: Node, builder: Builder) -> Fused | None:
    """Return fewer stages that give the same as a node that is about to be added, if there are any."""
    stage, reads = node
    if isinstance(stage, Scale):
        if _changes_nothing(stage):
            return reads[0], []
        earlier, sources = builder.nodes[reads[0]]
        both = _scaled(earlier, stage)
        return (sources[0], [both]) if both else None
    if stage == Join("where") and _is_zero_where_masked(builder.nodes[reads[0]], reads[1]):
        return reads[0], []
    if stage in (Join("maximum"), Join("minimum")) and reads[0] == reads[1]:
        return reads[0], []
    if stage == Join("multiply") and reads[0] == reads[1]:
        return reads[0], [_SQUARE]
    if isinstance(stage, Join) and _is_smooth(stage):
        width = max(builder.values[read].width for read in reads)
        for tries, (source, inside) in enumerate(_stretches(node, builder, width)):
            stretch = _Stretch(builder, source, inside, node)
            with np.errstate(all="ignore"):
                if chain := (not tries and _gated_function(stretch)) or _layer_norm(stretch, width):
                    return source, chain
    return None


def _is_zero_where_masked(node: Node, mask: int) -> bool:
    layer, reads = node
    return isinstance(layer, Recurrent) and layer.masked == "zero" and not layer.reverse_output and reads[1] == mask


def _changes_nothing(scaling: Scale) -> bool:
    parts = ((scaling.scale, 1), (scaling.shift, 0), (scaling.centre, 0))
    return all(part is None or (part == neutral).all() for part, neutral in parts)


def _scaled(earlier: Stage, scaling: Scale) -> Stage | None:
    """Merge a scaling into the stage before. A single factor stays apart from many, as it may start a GELU."""
    scale, shift = scaling.scale, scaling.shift
    width = max(map(len, scaling.parameters))
    if scaling.centre is not None:
        return None
    match earlier:
        case Scale(scale=None, centre=None, shift=np.ndarray() as first):
            return Scale(scale, shift, -first)
        case Scale() if scale is None or width >= max(map(len, earlier.parameters)):
            factor = earlier.scale if scale is None else evaluate(Scale(earlier.scale), [scale])
            return Scale(factor, shift if earlier.shift is None else evaluate(scaling, [earlier.shift]), earlier.centre)
        case LayerNorm() if width > 1 and (each := _for_each_group(scaling, len(earlier.weights))):
            weights = evaluate(Scale(each.scale), [earlier.weights])
            return replace(earlier, weights=weights, bias=evaluate(each, [earlier.bias]))
        case Dense() | Convolution() if scale is None and (earlier.bias is None or not earlier.bias.any()):
            each = _for_each_group(scaling, len(earlier.weights))
            return each and replace(earlier, bias=each.shift)
    return None


def _for_each_group(scaling: Scale, size: int) -> Scale | None:
    """Return the scaling of `size` features, if it is the same at every position."""
    parts = [part if part is None else np.resize(part, size) for part in (scaling.scale, scaling.shift)]
    pairs = zip(parts, (scaling.scale, scaling.shift), strict=True)
    alike = all(part is None or whole is None or (np.resize(part, len(whole)) == whole).all() for part, whole in pairs)
    return Scale(*parts) if alike else None


def _is_smooth(stage: Stage) -> bool:
    if isinstance(stage, Join | Reduce):
        return stage.operation in ("add", "subtract", "multiply", "divide", "sum", "mean")
    return isinstance(stage, Scale | Select | Constant) or stage in (*_GATES, _SQUARE, _ROOT)


def _stretches(node: Node, builder: Builder, width: int) -> Iterator[tuple[int, list[int]]]:
    """Yield each earlier node of which this one is a function alone, nearest first, with the nodes in between."""
    waiting, inside = set(node.reads), list[int]()
    while waiting and len(inside) < _LONGEST:
        place = max(waiting, key=lambda place: (isinstance(builder.nodes[place].stage, Constant), place))
        if len(waiting) == 1 and builder.values[place].width == width:
            yield place, sorted(inside)
        stage, reads = builder.nodes[place]
        guards_a_variance = stage == Activation("relu") and builder.values[place].width < width
        if not (_is_smooth(stage) or guards_a_variance):
            return
        inside += [place] * (place not in inside)
        waiting = (waiting - {place}) | set(reads)


class _Stretch:
    def __init__(self, builder: Builder, source: int, inside: list[int], end: Node) -> None:
        self.source = source
        self.nodes = {place: builder.nodes[place] for place in inside} | {len(builder.nodes): end}
        self.stages = [node.stage for node in self.nodes.values()]

    def __call__(self, x: Array) -> Array:
        values = {self.source: x}
        for place, (stage, reads) in self.nodes.items():
            values[place] = evaluate(stage, [values[read] for read in reads])
        return values[place]


def _gated_function(stretch: _Stretch) -> list[Stage] | None:
    gates = [stage for stage in stretch.stages if stage in _GATES]
    if len(gates) != 1 or any(isinstance(stage, Reduce | Select) or stage == _ROOT for stage in stretch.stages):
        return None
    values = stretch(_PROBES)
    factor = np.array([values[0, 0] / _PROBES[0, 0]], np.float32)
    for function in ("gelu", "gelu_tanh", "silu"):
        if np.allclose(values / factor, FUNCTIONS[function](_PROBES), _TOLERANCE, _TOLERANCE):
            return [Activation(function), Scale(factor.astype(np.float64))]
    return None


def _layer_norm(stretch: _Stretch, width: int) -> list[Stage] | None:
    sizes = {stage.size for stage in stretch.stages if isinstance(stage, Reduce)}
    roots = [stretch.nodes.get(reads[0]) for stage, reads in stretch.nodes.values() if stage == _ROOT]
    if len(sizes) != 1 or len(roots) != 1 or not roots[0] or any(stage in _GATES for stage in stretch.stages):
        return None
    (size,), under = sizes, roots[0].stage
    if not isinstance(under, Scale) or under.shift is None or not under.shift[0] > 0 or width % size:
        return None
    epsilon = float(under.shift[0])
    spreads = np.array([0, 0.3, 1, 3, 1e3, 1e6])[:, None] * epsilon**0.5
    x = (random_normal(Random(0), len(spreads), width) + 0.5) * spreads
    groups, y = x.reshape(-1, size), stretch(x).reshape(-1, size)
    normal = (groups - groups.mean(axis=1, keepdims=True)) / np.sqrt(groups.var(axis=1, keepdims=True) + epsilon)
    bias = y[0]
    weights = ((y - bias) * normal).sum(axis=0) / np.square(normal).sum(axis=0)
    matches = (np.abs(normal * weights + bias - y) <= _TOLERANCE * np.abs(weights) + 1e-12 * np.abs(bias)).all()
    return [LayerNorm(weights, bias, epsilon, width // size)] if matches else None

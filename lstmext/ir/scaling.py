"""The scalers around a network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lstmext.arrays import Array
from lstmext.ir.spec import Node, Output, Spec
from lstmext.ir.stages import Scale, Select, Stage

ROUGH_IN_FLOAT32 = 1700  # the offset, in scales, at which rounding x moves a scaled value by 1e-4


def between_scalings(spec: Spec, before: Sequence[Sequence[Stage]], after: Sequence[Sequence[Stage]]) -> Spec:
    """Add the stages in `before` after each input, and those in `after` before each output."""
    nodes = list(spec.nodes[: len(spec.inputs)])

    def scaled(place: int, stages: Sequence[Stage]) -> int:
        for stage in stages:
            nodes.append(Node(stage, (place,)))
            place = len(nodes) - 1
        return place

    places = [scaled(place, stages) for place, stages in enumerate(before)]
    for stage, reads in spec.nodes[len(spec.inputs) :]:
        places.append(len(nodes))
        nodes.append(Node(stage, tuple(places[read] for read in reads)))
    outputs = [Output(name, scaled(places[at], one)) for (name, at), one in zip(spec.outputs, after, strict=True)]
    return replace(spec, nodes=tuple(nodes), outputs=tuple(outputs))


def x_scaler(spec: Spec, number: int) -> Scale | None:
    return _scaler_at(spec, spec.readers[number][0]) if spec.readers[number] else None


def y_scaler(spec: Spec, number: int) -> Scale | None:
    return _scaler_at(spec, spec.outputs[number].node)


def _scaler_at(spec: Spec, place: int) -> Scale | None:
    stage = spec.nodes[place].stage if place < len(spec.nodes) else None
    return stage if isinstance(stage, Scale) and stage.is_scaler else None


def largest_offset(spec: Spec) -> float:
    """Return the largest offset of any of the user's scalers, as a multiple of that scaler's spread."""
    scalers = [(stage, stage.scale) for stage, _ in spec.nodes if isinstance(stage, Scale) and stage.is_scaler]
    ratios = [one.centre * scale for one, scale in scalers if one.centre is not None and scale is not None]
    ratios += [one.shift / scale for one, scale in scalers if one.shift is not None and scale is not None]
    return max((float(abs(ratio).max()) for ratio in ratios), default=0.0)


def in_scaled_units(spec: Spec, number: int, x: Array, y: Array) -> tuple[Array, Array]:
    """Return an input and the first output as the network itself takes and gives them, with the features last."""
    if before := x_scaler(spec, number):
        x = (x - before.centre) * before.scale
        order = spec.nodes[spec.readers[spec.readers[number][0]][0]].stage
        x = x[..., order.indices] if isinstance(order, Select) and order.permutes(x.shape[-1]) else x
    if after := y_scaler(spec, 0):
        y = (y - after.shift) / after.scale
        order = spec.nodes[spec.nodes[spec.outputs[0].node].reads[0]].stage
        y = y[..., order.indices.argsort()] if isinstance(order, Select) and order.permutes(y.shape[-1]) else y
    return x, y

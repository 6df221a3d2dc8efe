"""Puts scalings around a network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lstmext.ir.spec import Node, Output, Spec
from lstmext.ir.stages import Scale


def between_scalings(spec: Spec, before: Sequence[Scale | None], after: Sequence[Scale | None]) -> Spec:
    """`before` has an entry for each input, and `after` for each output."""
    nodes = list(spec.nodes[: len(spec.inputs)])

    def scaled(place: int, scaling: Scale | None) -> int:
        if scaling is None:
            return place
        nodes.append(Node(scaling, (place,)))
        return len(nodes) - 1

    places = [scaled(place, scaling) for place, scaling in enumerate(before)]
    for stage, reads in spec.nodes[len(spec.inputs) :]:
        places.append(len(nodes))
        nodes.append(Node(stage, tuple(places[read] for read in reads)))
    outputs = [Output(name, scaled(places[at], one)) for (name, at), one in zip(spec.outputs, after, strict=True)]
    return replace(spec, nodes=tuple(nodes), outputs=tuple(outputs))

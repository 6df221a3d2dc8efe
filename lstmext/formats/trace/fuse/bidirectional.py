"""Two one-cell layers that read the same input, and whose results meet, are one layer with its forward cell first.

That is how TensorFlow's files spell a bidirectional layer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from lstmext.arrays import Array
from lstmext.formats.trace.network import Network
from lstmext.ir.building import Builder
from lstmext.ir.stages import Concatenate, Final, Join, Recurrent, Select, Step


def fuse_bidirectional(old: Builder, places: Sequence[int]) -> tuple[Builder, list[int]]:
    """Return a network in which each such pair is one layer, and the new places of these nodes."""
    needed = sorted(old.ancestors(places))
    if not (pairs := _pairs(old, needed)):
        return old, list(places)
    network = Network()
    ids: dict[int, Array] = {}
    layers: dict[int, int] = {}
    for place in needed:
        stage, reads = old.nodes[place]
        if place in pairs:
            if place not in layers:
                first, second = (_layer(old, member) for member in pairs[place])
                both = replace(first, cells=first.cells + second.cells)
                layers |= dict.fromkeys(pairs[place], network.add(both, *(network.gathered(ids[at]) for at in reads)))
            ids[place] = _half(network.ids(layers[place]), old.values[place].width, place == pairs[place][0])
        elif isinstance(stage, Final | Step) and reads[0] in pairs:
            whole = network.ids(network.add(stage, layers[reads[0]]))
            ids[place] = _half(whole, old.values[place].width, reads[0] == pairs[reads[0]][0])
        elif isinstance(stage, Select):
            ids[place] = ids[reads[0]][stage.indices]
        elif isinstance(stage, Concatenate):
            ids[place] = np.concatenate([ids[read] for read in reads])
        else:
            ids[place] = network.ids(network.add(stage, *(network.gathered(ids[read]) for read in reads)))
    return network.builder, [network.gathered(ids[place]) for place in places]


def _half(ids: Array, width: int, first: bool) -> Array:
    return ids[:width] if first else ids[-width:]


def _layer(builder: Builder, place: int) -> Recurrent:
    layer = builder.nodes[place].stage
    assert isinstance(layer, Recurrent)
    return layer


def _pairs(builder: Builder, needed: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Map each layer that belongs to a pair to both of its members."""

    def under(place: int) -> int:
        stage, reads = builder.nodes[place]
        return under(reads[0]) if isinstance(stage, Select | Step | Final) else place

    def is_free(place: int) -> bool:
        layer = builder.nodes[place].stage
        return isinstance(layer, Recurrent) and len(layer.cells) == 1 and not layer.starts and place not in pairs

    def fed(place: int) -> object:
        return builder.nodes[place].reads, _layer(builder, place).masked

    pairs: dict[int, tuple[int, int]] = {}
    for stage, reads in (builder.nodes[place] for place in needed):
        for a, b in pairwise(map(under, reads) if isinstance(stage, Concatenate | Join) else ()):
            if a != b and is_free(a) and is_free(b) and fed(a) == fed(b):
                pairs[a] = pairs[b] = (b, a) if _layer(builder, a).cells[0].backward else (a, b)
    return pairs

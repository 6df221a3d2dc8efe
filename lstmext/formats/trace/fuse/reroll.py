"""Finds the sequence of which some vectors are the steps, as where a file applies a layer to each step in turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, is_dataclass

import numpy as np

from lstmext.arrays import Array
from lstmext.formats.trace.network import NODE_STRIDE, Network, places_in
from lstmext.ir.stages import Step

_DEEPEST = 100  # At most so many stages may be applied to each step.


def alike(a: object, b: object) -> bool:
    """Return whether two stages or cells have the same settings and weights."""
    if is_dataclass(a) and type(a) is type(b):
        return all(alike(getattr(a, field.name), getattr(b, field.name)) for field in fields(a))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(alike, a, b))
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else a is b or a == b)


class Reroller:
    """Turns vectors back into a sequence. `order` says which of its `steps` each vector is."""

    def __init__(self, network: Network, order: Sequence[int], steps: int) -> None:
        self._network, self._order, self._steps = network, list(order), steps
        self._rolled: dict[tuple[int, ...], int | None] = {}
        self.sequence: int | None = None  # The vectors were taken from this one.

    def __call__(self, vectors: Sequence[Array], depth: int = 0) -> Array | None:
        """Return the features that equal these vectors, step by step. Any that never change stay those of a vector."""
        if len({ids.shape for ids in vectors}) > 1 or depth > _DEEPEST:
            return None
        places, columns = np.divmod([self._network.traced_back(ids) for ids in vectors], NODE_STRIDE)
        if (columns != columns[0]).any():
            return None
        result = columns[0].copy()
        for first in places_in(places[0] * NODE_STRIDE):
            group = places[:, own := places[0] == first]
            if (group != group[:, :1]).any() or (place := self._node(tuple(group[:, 0].tolist()), depth)) is None:
                return None
            result[own] += place * NODE_STRIDE
        return np.asarray(result)

    def _node(self, places: tuple[int, ...], depth: int) -> int | None:
        if places not in self._rolled:
            self._rolled[places] = self._roll(places, depth)
        return self._rolled[places]

    def _roll(self, places: tuple[int, ...], depth: int) -> int | None:
        network = self._network
        stages, reads = zip(*(network.builder.nodes[place] for place in places), strict=True)
        if not all(map(network.is_vector, places)):
            return None
        if all(isinstance(stage, Step) for stage in stages) and len(set(reads)) == 1:
            order = [stage.index % self._steps for stage in stages]
            if network.span(reads[0][0]).size == self._steps and order == self._order:
                self.sequence = reads[0][0]
                return int(reads[0][0])
        if len(set(places)) == 1:
            return places[0]
        if stages[0].reach != "step" or not all(alike(stage, stages[0]) for stage in stages[1:]):
            return None
        rolled = [self(list(map(network.sources, column)), depth + 1) for column in zip(*reads, strict=True)]
        found = [network.gathered(ids) for ids in rolled if ids is not None]
        return network.add(stages[0], *found) if len(found) == len(rolled) else None

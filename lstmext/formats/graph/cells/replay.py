"""Adds a step's stages again, now reading sequences where they read one step's values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.trace.network import Network, places_in
from lstmext.ir.stages import Concatenate, Select

NO_CELL = "it carries something from step to step that is not the state of an LSTM, a GRU or a plain RNN"

Replacement = Callable[["Replay"], int]


class Replay:
    """`states` are the nodes that stand for the step before. Only a cell may read them; anything else is lost."""

    def __init__(
        self, network: Network, places: Iterable[int], states: Iterable[int], replacements: Mapping[int, Replacement]
    ) -> None:
        self._network, self._lost = network, set(states)
        self._new: dict[int, int] = {}
        for place in sorted(places):
            stage, reads = network.builder.nodes[place]
            if place in replacements:
                self._new[place] = replacements[place](self)
                continue
            sources = {source for read in reads for source in places_in(network.sources(read))}
            if sources & self._lost:
                self._lost.add(place)
            elif sources & self._new.keys() and not isinstance(stage, Select | Concatenate):
                if stage.reach == "step":
                    self._new[place] = network.add(stage, *(self.node(network.sources(read)) for read in reads))
                else:
                    self._lost.add(place)

    def __call__(self, ids: Array) -> Array:
        ids = self._network.traced_back(ids)
        if self._lost.intersection(places_in(ids)):
            raise ModelError(NO_CELL)
        return self._network.mapped(ids, lambda place: self._new.get(place, place))

    def node(self, ids: Array) -> int:
        return self._network.gathered(self(ids).ravel())

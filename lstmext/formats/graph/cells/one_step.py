"""A file that takes one step, and its state, and gives the new state.

Every input is traced as a vector. A cell's state is then an input that an output of its size hands on, feature for
feature, and the other inputs become sequences.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.graph.cells.equations import CellEquations, cells_among
from lstmext.formats.graph.cells.probing import checked
from lstmext.formats.graph.cells.replay import NO_CELL, Replacement, Replay
from lstmext.formats.graph.interpreter import Trace
from lstmext.formats.graph.model import Graph
from lstmext.formats.graph.outputs import data_outputs
from lstmext.formats.trace.network import Network, places_in
from lstmext.formats.trace.numerics import among
from lstmext.ir.spec import Output, Spec
from lstmext.ir.stages import Cell, Input, Kind, Recurrent

# From the surest sign that a name is not a state's to the surest that it is.
_NAMES = {r"^(x|input)([\W_]|$)(?!.*(state|hidden|h))": -1, r"(?<![a-z])[hc]x?(?![a-z])": 2, r"state|hidden|prev": 1}


class Ambiguous(ModelError):
    """The file is understood, but in more ways than one."""


class _Pair(NamedTuple):
    input: str
    output: str


def spec_of(graph: Graph, trace: Trace) -> Spec:
    network = trace.network
    inputs = {name: network.ids(place) for name, place in trace.inputs.items()}
    outputs = {name: network.traced_back(y.values.ravel()) for name, y in data_outputs(graph, trace).items()}
    body = network.builder.ancestors(place for ids in outputs.values() for place in places_in(ids))
    wiring = _StatePairs(graph, network, inputs, outputs)
    layers: dict[int, Replacement] = {}
    for found in cells_among(network, body):
        if reading := wiring.cell(found):
            layers[found.place] = partial(_layer, network, *reading)
    if not layers or any(not among(inputs[pair.input], wiring.claimed).all() for pair in wiring.pairs):
        raise ModelError(f"as a file of one step, {NO_CELL}")

    states = {pair.input for pair in wiring.pairs}
    given = {name: place for name, place in trace.inputs.items() if name not in states and place in body}
    sequences = {place: _sequence(network, place) for place in given.values()}
    replacements = {old: partial(_just, new) for old, new in sequences.items()} | layers
    replay = Replay(network, body, (trace.inputs[name] for name in states), replacements)
    ys = {name: ids for name, ids in outputs.items() if name not in {pair.output for pair in wiring.pairs}}
    ends = [Output(name, replay.node(ids)) for name, ids in (ys or {"y": network.ids(max(layers))}).items()]
    kept = [replay.node(network.ids(place)) for place in layers]
    if wiring.doubts:
        raise Ambiguous(f"{wiring.doubts[0]}; export the model with its inputs named x, h and c to settle it")
    x = trace.layout[next(iter(given))]
    return network.builder.spec(sequences.values(), ends, len(x.shape) + x.tokens > 2 and not x.batch, also=kept)


def _just(place: int, _: Replay) -> int:
    return place


def _sequence(network: Network, place: int) -> int:
    given = network.stage(place)
    assert isinstance(given, Input)
    inner = tuple(size for size in given.inner if size != 1)
    kind: Kind = "tokens" if given.kind == "tokens" else "sequence"
    return network.builder.add(replace(given, kind=kind, steps=None, inner=inner if len(inner) > 1 else ()))


def _layer(network: Network, cell: Cell, x: Array, replay: Replay) -> int:
    return network.add(Recurrent((cell,)), replay.node(x))


class _StatePairs:
    """Pairs each input that holds a state with the output that holds its next value."""

    def __init__(
        self, graph: Graph, network: Network, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
    ) -> None:
        self._graph, self._network, self._inputs, self._outputs = graph, network, inputs, outputs
        self.pairs: set[_Pair] = set()
        self.claimed: list[int] = []
        self.doubts: list[str] = []

    def cell(self, found: CellEquations) -> tuple[Cell, Array] | None:
        for_c = None
        if found.new_c is not None and not (for_c := self._pair(found.c, found.new_c)):
            return None
        ways = sorted(self._handed_on(found.new_h), key=lambda way: self._likeness(way[0], for_c), reverse=True)
        readings = [(pair, h, reading) for pair, h in ways if (reading := checked(self._network, found, h))]
        if not readings:
            return None
        (pair, h, reading), likeness = readings[0], partial(self._likeness, for_c=for_c)
        for other, *_ in readings[1:2]:
            if other.input != pair.input and likeness(other)[:-2] == likeness(pair)[:-2]:
                self.doubts.append(f"either of the inputs {pair.input!r} and {other.input!r} could be h")
        self._claim(pair, h)
        if for_c and found.c is not None:
            self._claim(for_c, found.c)
        return reading

    def _claim(self, pair: _Pair, ids: Array) -> None:
        clashes = any((pair.input == one.input) != (pair.output == one.output) for one in self.pairs)
        if clashes or among(ids, self.claimed).any():
            raise ModelError(f"as a file of one step, {NO_CELL}")
        self.pairs.add(pair)
        self.claimed += ids.tolist()

    def _pair(self, old: Array | None, new: Array) -> _Pair | None:
        pairs = [pair for pair, ids in self._handed_on(new) if old is not None and np.array_equal(ids, old)]
        return max(pairs, key=lambda pair: self._likeness(pair, None), default=None)

    def _handed_on(self, new: Array) -> Iterator[tuple[_Pair, Array]]:
        """Yield each way to feed these features back, with the features of the input that they would become."""
        for output, ids in self._outputs.items():
            if among(new, ids).all():
                order = np.argsort(ids, kind="stable")
                places = order[np.searchsorted(ids, new, sorter=order)]
                yield from (
                    (_Pair(name, output), old[places]) for name, old in self._inputs.items() if len(old) == len(ids)
                )

    def _likeness(self, pair: _Pair, for_c: _Pair | None) -> tuple[object, ...]:
        """Where x is as wide as h, the equations can't tell them apart. Then shapes, names and order decide."""
        shapes, names = self._graph.inputs, (list(self._inputs), list(self._outputs))
        return (
            pair == for_c or pair in self.pairs,
            bool(for_c and shapes[pair.input] == shapes[for_c.input]),
            *(next((rank for sign, rank in _NAMES.items() if re.search(sign, name.lower())), 0) for name in pair),
            *(among.index(name) for among, name in zip(names, pair, strict=True)),
        )

"""Runs a file's own step and our reading of it on random values. A cell is used only if the two agree."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from random import Random

import numpy as np

from lstmext.arrays import Array
from lstmext.formats.graph.cells.equations import CellEquations
from lstmext.formats.trace.evaluation import EVALUATED, evaluate
from lstmext.formats.trace.network import NODE_STRIDE, Network, places_in
from lstmext.formats.trace.numerics import random_normal
from lstmext.ir.stages import Activation, Cell, Step

# A row for each. Under the first, some gates saturate and some don't. The second finds any clip or threshold.
USUAL, EXTREME = (0.1, 0.5, 1, 3), (1e-20, 1e-3, 1, 1, 1e3, 1e20, 1e20)
_DEEPEST = 100  # Anything that lies more stages back than this counts as free.

NodeAtStep = tuple[int, int | None]  # This is a node, and the step of it if a Step has chosen one.


class Probe:
    """Evaluates features. The `free` ones get random values, and so does any that no step-wise stage gives."""

    def __init__(self, network: Network, free: Iterable[Array], spreads: Sequence[float] = USUAL) -> None:
        self._spreads = np.array(spreads)[:, None]
        self._network, self._random = network, Random(0)
        self._values: dict[NodeAtStep, Array] = {}
        for place in (place for ids in free for place in places_in(ids)):
            self._values[self._key(place, None)] = self._draw(place)

    def hold(self, place: int, value: float) -> None:
        self._values[place, None] = np.full_like(self._draw(place), value)

    def __call__(self, ids: Array, step: int | None = None, depth: int = 0) -> Array:
        """Return the values of these features, as (rows, features)."""
        result = np.empty((len(self._spreads), len(ids)))
        for place in places_in(ids):
            own = ids // NODE_STRIDE == place
            result[:, own] = self._node(self._key(place, step), depth)[:, ids[own] % NODE_STRIDE]
        return result

    def _key(self, place: int, step: int | None) -> NodeAtStep:
        if isinstance(stage := self._network.stage(place), Step):
            return self._network.reads(place)[0], stage.index
        return place, None if self._network.is_vector(place) else step

    def _draw(self, place: int) -> Array:
        shape = len(self._spreads), len(self._network.ids(place))
        return np.asarray(self._spreads * random_normal(self._random, *shape))

    def _node(self, key: NodeAtStep, depth: int) -> Array:
        if key not in self._values:
            (place, step), network = key, self._network
            if isinstance(stage := network.stage(place), EVALUATED) and depth < _DEEPEST:
                reads = [self(network.sources(read), step, depth + 1) for read in network.reads(place)]
                self._values[key] = np.broadcast_to(
                    evaluate(stage, reads), (len(self._spreads), len(network.ids(place)))
                )
            else:
                self._values[key] = self._draw(place)
        return self._values[key]


def checked(network: Network, found: CellEquations, h: Array) -> tuple[Cell, Array] | None:
    """Return the cell and its x, if with this h it gives what the file's own step gives."""
    if not (reading := found.cell(h)):
        return None
    (cell, x), c = reading, h if found.c is None else found.c
    probe = Probe(network, [x, h, c])
    return reading if gives(probe, step(cell, probe(x), probe(h), probe(c)), found.new_h, found.new_c) else None


def gives(probe: Probe, state: tuple[Array, Array], h: Array, c: Array | None) -> bool:
    pairs = zip(state, (h, c), strict=True)
    return all(np.allclose(ours, probe(ids), rtol=1e-6, atol=1e-6) for ours, ids in pairs if ids is not None)


def step(cell: Cell, x: Array, h: Array, c: Array) -> tuple[Array, Array]:
    """Return the new h and c of a cell with no options."""

    def through(function: Activation, values: Array) -> Array:
        return np.asarray(evaluate(function, [values]))

    from_x = np.split(x @ cell.input_weights.T + cell.bias, cell.gates, axis=1)
    from_h = np.split(h @ cell.recurrent_weights.T, cell.gates, axis=1)
    gates = [through(cell.gate_activation, a + b) for a, b in zip(from_x, from_h, strict=True)]
    if cell.kind == "lstm":
        c = gates[1] * c + gates[0] * through(cell.candidate_activation, from_x[2] + from_h[2])
        return gates[3] * through(cell.output_activation, c), c
    if cell.kind == "rnn":
        return through(cell.candidate_activation, from_x[0] + from_h[0]), c
    if cell.kind == "gru":
        reset = gates[1] * (from_h[2] + cell.reset_bias)
    else:
        reset = (gates[1] * h) @ cell.recurrent_weights[-cell.hidden_size :].T
    return gates[0] * h + (1 - gates[0]) * through(cell.candidate_activation, from_x[2] + reset), c

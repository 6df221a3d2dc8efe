"""Reads cells out of a step's stages, by which affine maps reach which gate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.formats.graph.cells import terms
from lstmext.formats.graph.cells.terms import Affine, Gate, chain_to, gate_of, operands, sums_of
from lstmext.formats.trace.network import Network, places_in
from lstmext.formats.trace.numerics import among, unique
from lstmext.ir.stages import IDENTITY, Activation, Cell, Join, Scale
from lstmext.records import record

_PROBES = np.linspace(-8, 8, 9)[:, None]


@record(frozen=True, eq=False)
class CellEquations:
    """A cell's equations, in which x can't yet be told from h. Features are named by their ids."""

    place: int  # This node gives the new h.
    new_h: Array
    sums: Sequence[Affine]  # There is one for each gate, in a Cell's order.
    settings: dict[str, Any] = field(default_factory=dict)  # These are fields of the Cell.
    c: Array | None = None
    new_c: Array | None = None
    h: Array | None = None  # Only a GRU's equations show which features are h.

    @property
    def operands(self) -> Array:
        """Return the ids of x and h together."""
        return unique(np.concatenate([np.zeros(0, np.int64), *(term.ids for one in self.sums for term in one.terms)]))

    def cell(self, h: Array) -> tuple[Cell, Array] | None:
        """Return the cell and its x, if these features can be its h."""
        known, hidden = self.operands, len(self.new_h)
        x = known[~among(known, h)]
        if not x.size or len(h) != hidden or len(x) + hidden != len(known):
            return None
        matrix = np.zeros((len(known), len(self.sums), hidden))
        for gate, sums in enumerate(self.sums):
            for term in sums.terms:
                if (np.diff(rows := np.searchsorted(known, term.ids)) == 1).all():
                    matrix[rows[0] : rows[-1] + 1, gate] += term.matrix
                else:
                    np.add.at(matrix[:, gate], rows, term.matrix)
        inputs, recurrent = (matrix[np.searchsorted(known, ids)].reshape(len(ids), -1).T for ids in (x, h))
        return Cell(inputs, recurrent, np.concatenate([one.bias for one in self.sums]), **self.settings), x


def cells_among(network: Network, places: Iterable[int]) -> Iterator[CellEquations]:
    """Yield the LSTMs and GRUs whose new h one of these nodes gives, in order."""
    for place in sorted(places):
        if isinstance(stage := network.stage(place), Join) and stage.operation in ("multiply", "add"):
            readings = _lstms(network, place) if stage.operation == "multiply" else _grus(network, place)
            if found := next(readings, None):
                yield found


def plain_rnn(network: Network, place: int) -> CellEquations | None:
    """Read a plain RNN. Any dense layer looks like one, so only a caller who knows what is carried may ask."""
    if not (gate := _gate(network, network.ids(place))):
        return None
    settings = {"kind": "rnn", "candidate_activation": gate.function}
    return CellEquations(place, network.ids(place), [sums_of(network, gate)], settings)


def _gate(network: Network, ids: Array) -> Gate | None:
    return gate_of(chain_to(network, ids))


def _lstms(network: Network, place: int) -> Iterator[CellEquations]:
    """Match h = o * function(c), where c = f * old c + i * g."""
    for o, top in _gated(network, network.ids(place)):
        if not (output := terms.as_output_function(top)):
            continue
        for kept, added in operands(network, top.root, "add"):
            for i, g in _gated(network, added):
                if i.function != o.function or not _are_siblings(
                    candidate := sums_of(network, g), last := sums_of(network, o)
                ):
                    continue
                for forget, c in operands(network, kept, "multiply"):
                    if (f := _gate(network, forget)) and f.function == o.function:
                        sums = [sums_of(network, i), sums_of(network, f), candidate, last]
                        settings = _activations(o, g) | {"output_activation": output}
                        yield CellEquations(place, network.ids(place), sums, settings, c, top.root)


def _are_siblings(candidate: Affine, output: Affine) -> bool:
    """Return whether both read the same nodes. They don't if g and c are mixed up, or the gate is the next step's f."""
    own, other = ({place for term in sums.terms for place in places_in(term.ids)} for sums in (candidate, output))
    return other <= own and any(term.weights is not None for term in candidate.terms)


def _gated(network: Network, ids: Array) -> list[tuple[Gate, Gate]]:
    """Return each way to read a product as a gate times a function of something."""
    a, b = [_gate(network, part) for pair in operands(network, ids, "multiply")[:1] for part in pair] or (None, None)
    return [pair for pair in ((a, b), (b, a)) if pair[0].function != IDENTITY] if a and b else []


def _activations(gate: Gate, candidate: Gate) -> dict[str, Any]:
    return {"gate_activation": gate.function, "candidate_activation": candidate.function}


def _grus(network: Network, place: int) -> Iterator[CellEquations]:
    """Match h = z * old h + (1 - z) * n."""
    for share, a, b in _blends(network, network.ids(place)):
        for z, h, candidate in ((share, a, b), (_complement(share), b, a)):
            if z and (n := _gate(network, candidate)) and (reset := _reset(network, sums_of(network, n), h)):
                r, sums, settings = reset
                if r.function == z.function:
                    gates = [sums_of(network, z), sums_of(network, r), sums]
                    yield CellEquations(place, network.ids(place), gates, settings | _activations(z, n), h=h)


def _blends(network: Network, ids: Array) -> Iterator[tuple[Gate, Array, Array]]:
    """Yield each gate u, with a and b, for which these features are u * a + (1 - u) * b."""
    for first, second in operands(network, ids, "add"):
        for share, a in operands(network, first, "multiply"):
            if not (u := _gate(network, share)) or u.function == IDENTITY:
                continue
            for minuend, subtrahend in operands(network, a, "subtract")[:1]:
                if np.array_equal(subtrahend, second):
                    yield u, minuend, second
            for rest, b in operands(network, second, "multiply"):
                own, other = chain_to(network, share), chain_to(network, rest)
                if np.array_equal(own.root, other.root) and np.allclose(own(_PROBES) + other(_PROBES), 1, 0, 1e-6):
                    yield u, a, b


def _complement(gate: Gate) -> Gate | None:
    """Return 1 - gate, which for sigmoid(x) is sigmoid(-x)."""
    scale, shift = gate.scaling.parameters
    return gate._replace(scaling=Scale(-scale, -shift)) if gate.function == Activation("sigmoid") else None


def _reset(network: Network, sums: Affine, h: Array) -> tuple[Gate, Affine, dict[str, Any]] | None:
    """Return the reset gate, and the candidate's sums as they would be without it."""
    for at, term in enumerate(sums.terms):
        others = sums.terms[:at] + sums.terms[at + 1 :]
        for gate, gated in operands(network, term.ids, "multiply"):
            if not (r := _gate(network, gate)) or r.function == IDENTITY:
                continue
            if term.weights is not None and np.array_equal(gated, h):
                return r, Affine([*others, term._replace(ids=h)], sums.bias), {"kind": "gru_reset_before"}
            inner = terms.affine(network, gated).then(Scale(term.factors)) if term.weights is None else None
            if inner and inner.terms and all(among(part.ids, h).all() for part in inner.terms):
                return r, Affine(others + inner.terms, sums.bias), {"kind": "gru", "reset_bias": inner.bias}
    return None

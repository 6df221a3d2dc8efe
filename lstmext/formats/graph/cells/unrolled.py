"""A cell that the file writes out once for every step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise, product

import numpy as np

from lstmext.arrays import Array
from lstmext.formats.graph.cells import probing
from lstmext.formats.graph.cells.equations import CellEquations, cells_among
from lstmext.formats.trace.fuse.reroll import Reroller, alike
from lstmext.formats.trace.network import NODE_STRIDE, Network, places_in
from lstmext.formats.trace.ops.recurrent import AddLayer, layer_over
from lstmext.formats.trace.tensors import Tensor
from lstmext.ir.stages import Cell, Recurrent, Step


def rolled_up(network: Network, places: Iterable[int], add_layer: AddLayer) -> dict[int, int]:
    """Map each node that gives a step's h, or the last c, to one that takes it from a recurrent layer instead.

    A layer whose input comes from another such layer can be found only once the graph reads those nodes.
    """
    replacements: dict[int, int] = {}
    for chain in _chains(cells_among(network, places)):
        replacements |= _replaced(network, chain, add_layer, replacements)
    return replacements


def has_chains(network: Network, places: Iterable[int]) -> bool:
    """Return whether some cell starts from the state that another leaves."""
    return any(len(chain) > 1 for chain in _chains(cells_among(network, places)))


def _chains(cells: Iterable[CellEquations]) -> list[list[CellEquations]]:
    """Group the cells in chains, in which each starts from the state that the one before leaves."""
    chains: list[list[CellEquations]] = []
    ends: dict[int, list[CellEquations]] = {}
    for found in cells:
        old, new = (found.h, found.new_h) if found.c is None else (found.c, found.new_c)
        assert old is not None and new is not None
        if (chain := ends.pop(int(old[0]), None)) is None:
            chains.append(chain := [])
        chain.append(found)
        ends[int(new[0])] = chain
    return chains


def _replaced(
    network: Network, chain: Sequence[CellEquations], add_layer: AddLayer, taken: dict[int, int]
) -> dict[int, int]:
    if not (reading := _read(network, chain)):
        return {}
    cell, h, inputs = reading
    chain, c = chain[: len(inputs)], chain[0].c
    if taken.keys() & {*places_in(h), *places_in(inputs[0])}:
        return {}
    # An exporter works out the first step from a state of zeros, which leaves no whole cell there.
    for folded, backward in product((False, True), repeat=2):
        order = list(range(len(chain) + folded))[:: -1 if backward else 1]
        indices = [-1 if step == len(order) - 1 else step for step in order]
        roller = Reroller(network, order[folded:], len(order))
        if (x := roller(inputs)) is None or roller.sequence is None:
            continue
        firsts = {order[0], indices[0]}  # A file may count the last step from either end.
        if folded and not any(_starts_at_zero(network, cell, x, first, h, c) for first in firsts):
            continue
        state = [
            None if folded or ids is None else Tensor(ids[None], ((network.batch,), ()), True, network)
            for ids in (h, c)
        ]
        y, *finals = add_layer(
            layer_over(network, Recurrent((cell,)), x, network.span(roller.sequence), backward, state)
        )
        steps = [*[h] * folded, *(found.new_h for found in chain)]
        new = [*(network.add(Step(index), y.node()) for index in indices[:-1]), *(final.node() for final in finals)]
        pairs = zip([*steps, chain[-1].new_c], new, strict=True)
        return {places_in(ids)[0]: place for ids, place in pairs if ids is not None and network.is_one_node(ids)}
    return {}


def _read(network: Network, chain: Sequence[CellEquations]) -> tuple[Cell, Array, list[Array]] | None:
    """Return the chain's first cell, the h that it starts from, and each step's x for as long as it stays that cell."""
    for h in _first_states(chain[0]):
        if first := probing.checked(network, chain[0], h):
            inputs = [first[1]]
            for before, found in pairwise(chain):
                old, new = (found.h, before.new_h) if found.c is None else (found.c, before.new_c)
                reading = found.cell(before.new_h)
                if not reading or not np.array_equal(old, new) or not alike(reading[0], first[0]):  # type: ignore[arg-type]
                    break
                inputs.append(reading[1])
            if len(inputs) > 1 or len(chain) == 1:
                return first[0], h, inputs
    return None


def _first_states(found: CellEquations) -> Iterable[Array]:
    """Return each set of features that may be a cell's h."""
    known = found.operands
    return [known[known // NODE_STRIDE == place] for place in places_in(known)] if found.h is None else [found.h]


def _starts_at_zero(network: Network, cell: Cell, x: Array, index: int, h: Array, c: Array | None) -> bool:
    """Return whether h and c are what the cell makes of one step of x alone."""
    probe, zeros = probing.Probe(network, []), np.zeros((1, cell.hidden_size))
    return probing.gives(probe, probing.step(cell, probe(x, index), zeros, zeros), h, c)

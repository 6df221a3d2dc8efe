"""Finds the one chain of stages that gives a data tensor's features."""

from dataclasses import replace

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.graph.symbolic import CHAIN_STRIDE, Chain, Tensor, check_size, concatenate
from lstmext.ir.stages import FINAL, LAST, Dense, Merge, Recurrent, Stage

_BRANCHES = "it combines branches, as a residual connection does, but a model must be one chain"


def chains_in(x: Tensor) -> list[Chain]:
    return [x.chains[number] for number in np.unique(x.values // CHAIN_STRIDE)]


def stages_of(x: Tensor) -> tuple[Stage, ...]:
    chain, places = _one_chain(x)
    stages = _with_pooling(chain)
    if np.array_equal(places, np.arange(chain.width)):
        return stages
    if not chain.stages:
        raise ModelError("it uses only some of the input's features, or reorders them")
    check_size([len(places), chain.width])
    return (*stages, Dense((places[:, None] == np.arange(chain.width)).astype(np.float32)))


def is_in_order(x: Tensor) -> bool:
    """Whether x holds all of one chain's features, as that chain gives them."""
    try:
        chain, places = _one_chain(x)
    except ModelError:
        return False
    return np.array_equal(places, np.arange(chain.width))


def merged(a: Tensor, b: Tensor, merge: Merge) -> tuple[Stage, ...]:
    """The stages that add or multiply a and b, which must be the two directions of one layer."""
    if a.shape != b.shape:
        raise ModelError(_BRANCHES)
    chain, places = _one_chain(concatenate([a, b], -1))
    layer, half = _concatenating_layer(chain), a.values.size
    halves = sorted(places.reshape(-1, 2, a.values.shape[-1]).swapaxes(0, 1).reshape(2, -1).tolist())
    if (
        not layer
        or [cell.output_size for cell in layer.cells] != [half] * 2
        or halves[0] + halves[1] != [*range(2 * half)]
    ):
        raise ModelError(_BRANCHES)
    return _with_pooling(chain._replace(stages=(*chain.stages[:-1], replace(layer, merge=merge))))


def _with_pooling(chain: Chain) -> tuple[Stage, ...]:
    if chain.tap == "cell":
        raise ModelError("it computes with the cell state c, which can only be returned")
    if chain.tap == "first":
        raise ModelError("it uses the first step, where only the last step can be kept")
    return (*chain.stages, LAST if chain.tap == "last" else FINAL) if chain.tap else chain.stages


def _concatenating_layer(chain: Chain) -> Recurrent | None:
    last = chain.stages[-1] if chain.stages else None
    return last if isinstance(last, Recurrent) and last.merge == "concat" else None


def _one_chain(x: Tensor) -> tuple[Chain, Array]:
    """The chain, and the place in its output of each of x's features."""
    numbers, places = np.divmod(x.values.ravel(), CHAIN_STRIDE)
    chains = {number: x.chains[number] for number in np.unique(numbers)}
    if len(chains) > 1 or any(chain.tap == "first" for chain in chains.values()):
        chains = {number: _as_final(chain, places[numbers == number]) for number, chain in chains.items()}
    distinct = list(dict.fromkeys(chains.values()))
    if len(distinct) == 1:
        return distinct[0], places

    # Two one-cell layers that read the same input are one layer, forward first.
    layers = [layer for chain in distinct if (layer := _concatenating_layer(chain)) and len(layer.cells) == 1]
    if len(distinct) != 2 or len(layers) != 2 or len({(chain.stages[:-1], chain.tap) for chain in distinct}) != 1:
        raise ModelError(_BRANCHES)
    if layers[0].cells[0].backward:
        distinct, layers = distinct[::-1], layers[::-1]
    first, second = distinct
    in_second = np.isin(numbers, [number for number, chain in chains.items() if chain == second])
    stages = (*first.stages[:-1], Recurrent(layers[0].cells + layers[1].cells))
    return Chain(stages, first.width + second.width, first.tap), places + first.width * in_second


def _as_final(chain: Chain, places: Array) -> Chain:
    """A forward cell's last output is its final h, and so is a backward cell's first."""
    if (layer := _concatenating_layer(chain)) and chain.tap in ("first", "last"):
        backward = np.repeat([cell.backward for cell in layer.cells], [cell.output_size for cell in layer.cells])
        if (backward[places] == (chain.tap == "first")).all():
            return chain._replace(tap="final")
    return chain

"""Reads the nodes of a tensor that pairs steps as the scores of attention, or as its weights.

A score is a sum of terms, each `factor * q * k` or each `factor * tanh(q + k)`, and those are followed node by node.
Files mask scores in too many ways to follow, so what lies around the sum is run on each case of the masks:
both values of each flag, and every distance up to 1,024 and the powers of two beyond.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from lstmext.arrays import Array
from lstmext.formats.trace import pairs
from lstmext.formats.trace.evaluation import evaluate, is_flag
from lstmext.formats.trace.network import Network
from lstmext.formats.trace.pairs import ByDistance, StepsAlong
from lstmext.formats.trace.sizes import Axis, check_size, not_attention
from lstmext.ir.stages import TANH, Activation, Concatenate, Constant, Dense, Join, Reduce, Scale, Select

Found = TypeVar("Found")
_ELEMENTWISE = Activation | Constant | Join | Scale | Select
_FAR = 2 ** np.arange(11, 31)
DISTANCES = np.concatenate([-_FAR, np.arange(-1024, 1025), _FAR])


class Terms(NamedTuple):
    """Each feature is a sum of terms. The arrays are (features, terms), and the first two hold ids."""

    queries: Array
    keys: Array
    factors: Array
    is_additive: bool

    def moved(self, move: Callable[[Array], Array]) -> Terms:
        return Terms(move(self.queries), move(self.keys), move(self.factors), self.is_additive)


class Masking(NamedTuple):
    """A node gives gain * core + offset. Both are (the query's flag, the key's flag, DISTANCES, features)."""

    gain: Array
    offset: Array
    flags: dict[Axis, int]  # These nodes give 0 or 1 at each step.


def axes_of(network: Network, place: int) -> set[Axis]:
    """Return the axes along which a node varies."""
    leaves = pairs.leaves_of(network, place).values()
    return {axis for leaf in leaves for axis in ([leaf.axis] if isinstance(leaf, StepsAlong) else pairs.AXES)}


def unpaired(network: Network, place: int) -> int:
    """Return the sequence that a node is, if it varies along one axis alone."""

    def source(leaf: int) -> int:
        steps = network.pairs[leaf]
        assert isinstance(steps, StepsAlong)
        return steps.place

    return pairs.rebuilt(network, source)(place)


def terms_of(network: Network, place: int) -> Terms | None:
    """Return a node as sums of terms, leaving out what is the same for every key, or None if it is no such sum."""
    stage, reads = network.builder.nodes[place]
    if stage == TANH:
        if not _is_a_sum(network, reads[0]):
            return None
        return _one_term(network, [_half(network, reads[0], axis) for axis in pairs.AXES], True)
    if isinstance(stage, Join) and stage.operation in ("multiply", "divide"):
        return _product(network, stage, reads)
    if not isinstance(stage, Select | Scale | Reduce | Dense) or not (terms := terms_of(network, reads[0])):
        return None
    match stage:
        case Select():
            return terms.moved(lambda part: part[stage.indices])
        case Scale():
            return terms if stage.scale is None else terms._replace(factors=terms.factors * stage.scale[:, None])
        case Reduce(operation="max"):
            return None
        case Reduce(size=size, inner=inner):
            shape = (-1, size, inner, count := terms.factors.shape[1])
            terms = terms.moved(lambda part: part.reshape(shape).swapaxes(1, 2).reshape(-1, size * count))
            return terms._replace(factors=terms.factors / (size if stage.operation == "mean" else 1))
        case Dense():
            check_size([len(stage.weights), terms.factors.size])
            factors = np.tile(stage.weights.repeat(terms.factors.shape[1], axis=1), (stage.groups, 1))
            terms = terms.moved(lambda part: part.reshape(stage.groups, -1).repeat(len(stage.weights), axis=0))
            return terms._replace(factors=terms.factors * factors)


def _one_term(network: Network, halves: list[int | None], is_additive: bool) -> Terms | None:
    queries, keys = halves
    if queries is None or keys is None:
        return None
    ids = np.broadcast_arrays(network.ids(queries)[:, None], network.ids(keys)[:, None])
    return Terms(ids[0], ids[1], np.ones(ids[0].shape), is_additive)


def _product(network: Network, join: Join, reads: tuple[int, ...]) -> Terms | None:
    first, second = sorted(reads, key=lambda read: Axis.KEY in axes_of(network, read))
    if Axis.KEY in axes_of(network, first) or (join.operation == "divide" and second != reads[0]):
        return None
    if axes_of(network, second) == {Axis.KEY} and join.operation == "multiply":
        return _one_term(network, [unpaired(network, first), unpaired(network, second)], False)
    # A number that is the same for every key, such as the root of the length, can scale the queries instead.
    terms = terms_of(network, second)
    if not terms or terms.is_additive or len(network.ids(first)) > 1:
        return None
    scaled = network.add(join, network.gathered(terms.queries.ravel()), unpaired(network, first))
    return terms._replace(queries=network.ids(scaled).reshape(terms.queries.shape))


def _is_a_sum(network: Network, place: int) -> bool:
    """Return whether a node is a function of the query plus one of the key."""
    stage, reads = network.builder.nodes[place]
    is_linear = isinstance(stage, Concatenate | Dense | Scale | Select) or stage in (Join("add"), Join("subtract"))
    return len(axes_of(network, place)) < 2 or (is_linear and all(_is_a_sum(network, read) for read in reads))


def _half(network: Network, place: int, axis: Axis) -> int | None:
    """Return the part of such a sum that varies along one axis, or None for zero. Constants go with the query."""
    if len(axes := axes_of(network, place) or {Axis.QUERY}) == 1:
        return unpaired(network, place) if axis in axes else None
    stage, reads = network.builder.nodes[place]
    halves = {read: half for read in reads if (half := _half(network, read, axis)) is not None}
    if stage == Join("add") and len(halves) == 1 and len(set(reads)) == 2:
        return halves.popitem()[1]
    if axis == Axis.KEY and isinstance(stage, Dense | Scale):
        stage = replace(stage, bias=None) if isinstance(stage, Dense) else Scale(stage.scale)
    zeros = {read: network.add(Constant(np.zeros(len(network.ids(read))))) for read in reads if read not in halves}
    return network.add(stage, *((halves | zeros)[read] for read in reads))


def masked(network: Network, place: int, read_core: Callable[[int], Found | None]) -> tuple[Found, Masking]:
    """Find the core from which a node is made by masking and scaling alone, and what that does to it."""
    core = place
    while (found := None if _is_a_mask(network, core) else read_core(core)) is None:
        stage, reads = network.builder.nodes[core]
        live = [at for at, read in enumerate(reads) if not _is_a_mask(network, read)]
        either = stage in (Join("add"), Join("subtract"), Join("multiply"))
        first_alone = isinstance(stage, Scale) or stage in (Join("where"), Join("divide"))
        if not ((either and len(live) == 1) or (first_alone and live == [0])):
            raise not_attention("does more to each pair than to score, scale and mask it")
        core = reads[live[0]]

    leaves = network.builder.ancestors([place], [core]) & network.pairs.keys() - {core}
    grids = np.meshgrid(*[[0.0, 1.0]] * 3, DISTANCES, indexing="ij")
    cores, *cases, distances = (grid.reshape(-1, 1) for grid in grids)
    check_size([len(cores), len(network.ids(place))])
    known, flags = {core: cores.repeat(len(network.ids(core)), axis=1)}, dict[Axis, int]()
    for leaf in leaves:
        match network.pairs[leaf]:
            case ByDistance(function):
                known[leaf] = function(distances).astype(np.float64)
            case StepsAlong(axis, source):
                flag = min(_flags_behind(network, source) or ())
                if flags.setdefault(axis, flag) != flag:
                    raise not_attention("masks them by two sequences along one axis")
                known[leaf] = _evaluated(network, source, {flag: cases[pairs.AXES.index(axis)]})
    offset, whole = _evaluated(network, place, known).reshape(2, 2, 2, len(DISTANCES), -1)
    return found, Masking(whole - offset, offset, flags)


def _is_a_mask(network: Network, place: int) -> bool:
    leaves = [leaf for leaf in pairs.leaves_of(network, place).values() if not isinstance(leaf, ByDistance)]
    return all(isinstance(leaf, StepsAlong) and _flags_behind(network, leaf.place) for leaf in leaves)


def _flags_behind(network: Network, place: int) -> set[int] | None:
    """Return the earliest flag of which a node is an elementwise function, none for a constant, or else None."""
    stage, reads = network.builder.nodes[place]
    if isinstance(stage, _ELEMENTWISE) and (len(network.ids(place)) == 1 or not isinstance(stage, Join)):
        found = [_flags_behind(network, read) for read in reads]
        if None not in found and len(flags := set[int]().union(*filter(None, found))) < 2:
            return flags
    return {place} if len(network.ids(place)) == 1 and is_flag(network.builder, place) else None


def _evaluated(network: Network, place: int, known: dict[int, Array]) -> Array:
    if place not in known:
        stage, reads = network.builder.nodes[place]
        if not isinstance(stage, _ELEMENTWISE):
            raise not_attention("does more to each pair than to score, scale and mask it")
        known[place] = evaluate(stage, [_evaluated(network, read, known) for read in reads])
    return known[place]

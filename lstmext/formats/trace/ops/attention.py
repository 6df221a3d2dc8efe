"""The two operators that make attention of a tensor that pairs steps: a softmax over the keys, and a sum over them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.trace import pairs
from lstmext.formats.trace.fuse import scores
from lstmext.formats.trace.fuse.scores import DISTANCES, Masking, Terms
from lstmext.formats.trace.network import NODE_STRIDE, Network, places_in
from lstmext.formats.trace.numerics import unique
from lstmext.formats.trace.sizes import GROWS, Axis, Span, check_size, not_attention
from lstmext.formats.trace.tensors import Tensor, constant
from lstmext.ir.stages import Activation, Attention, Join, Scale, Select, Total

_HIDDEN = -1e4  # A score this low has no weight beside any other.
_ABSORBING = -1e8  # In float32, adding a score to this leaves nothing of the score.
_NOT = Scale(-np.ones(1), np.ones(1))


class SoftmaxWeights(NamedTuple):
    """A leaf that is the softmax of some scores over the keys, with a feature for each head."""

    terms: Terms
    masking: Masking
    visible: Array  # It is (the query's flag, the key's flag, DISTANCES).


class NanWeights:
    """A leaf that is true where such weights are NaN, as those of a query that sees no key may be."""


def softmax(x: Tensor, axis: int) -> Tensor:
    x = x if x.labels(axis) == [Axis.KEY] else pairs.swapped(x)
    network, heads = x.network, unique(x.values)
    terms, masking = scores.masked(network, x.node(heads), lambda place: scores.terms_of(network, place))
    visible = masking.offset[..., 0] > _HIDDEN
    gain, offset = masking.gain[visible], masking.offset[visible]
    is_alike = visible.any() and np.allclose(gain, gain[0], 1e-9, 0) and (offset == offset[0]).all()
    if not is_alike or not (masking.offset[~visible] <= _HIDDEN).all() or not (offset > _HIDDEN).all():
        raise not_attention("gives each pair a bias of its own")
    terms = terms.moved(lambda part: np.broadcast_to(part, (len(heads), part.shape[1])))
    weights = SoftmaxWeights(terms._replace(factors=terms.factors * gain[0][:, None]), masking, visible)
    ids = network.ids(pairs.add_leaf(network, weights, len(heads)))
    return replace(x, values=ids[np.searchsorted(heads, x.values)])


def is_leaf(x: Tensor, kind: type[SoftmaxWeights | NanWeights]) -> bool:
    if not x.is_data or not x.network.pairs or (x.values < 0).any():
        return False
    network, places = x.network, places_in(x.values)
    if kind is NanWeights:  # PyTorch casts a truth to bool again.
        places = [network.reads(at)[0] if network.stage(at) == Activation("differs") else at for at in places]
    return all(isinstance(network.pairs.get(at), kind) for at in places)


def nan_weights(weights: Tensor) -> Tensor:
    (truth,) = weights.network.ids(pairs.add_leaf(weights.network, NanWeights(), 1))
    return replace(weights, values=np.full_like(weights.values, truth), is_integer=True)


def summed(x: Tensor) -> Tensor:
    """Sum over the keys, where x is the weights times the values."""
    network, places = x.network, places_in(x.values)
    stage, reads = network.builder.nodes[places[0]]
    by_side = {Axis.QUERY in scores.axes_of(network, read): read for read in reads}
    if len(places) > 1 or stage != Join("multiply") or len(by_side) != 2:
        raise not_attention("sums what is not a softmax times some values")
    place, width = by_side[True], len(network.ids(places[0]))
    heads = np.resize(np.arange(len(network.ids(place))), width)
    if isinstance(choice := network.stage(place), Select):
        heads, place = choice.indices[heads], network.reads(place)[0]
    used, order = unique(heads), np.argsort(heads, kind="stable")
    if not np.array_equal(heads[order], used.repeat(width // len(used))):
        raise not_attention("has heads of different sizes")
    values = np.resize(network.ids(scores.unpaired(network, by_side[False])), width)[order]

    query_axis, key_axis = (pairs.axis_of(x, label) for label in pairs.AXES)
    times = [x.spans[axis][0]._replace(label=Axis.TIME) for axis in (query_axis, key_axis)]
    ids = network.ids(_attended(network, place, used, values, *times))[np.argsort(order)]
    x = replace(x, values=ids[x.values % NODE_STRIDE], spans=x.spans_with(key_axis))
    return replace(x, spans=x.spans_with(query_axis, times[0]))


def _attended(network: Network, place: int, heads: Array, values: Array, query_time: Span, key_time: Span) -> int:
    """Add the stages for the weights at `place`, which may have been masked again after their softmax."""

    def weights_at(core: int) -> SoftmaxWeights | None:
        return leaf if isinstance(leaf := network.pairs.get(core), SoftmaxWeights) else None

    (terms, before, visible), after = scores.masked(network, place, weights_at)
    hidden_gains = set(after.gain[~visible].ravel().tolist())
    is_same_mask = after.flags.items() <= before.flags.items() and hidden_gains in (set(), {0}, {1})
    if not is_same_mask or after.offset.any() or (after.gain[visible] != 1).any():
        raise not_attention("changes the weights after their softmax")
    causal, query_mask, key_mask = _masks(network, visible, before.flags)

    terms = terms.moved(lambda part: part[heads % len(part)].ravel())
    queries, keys = network.node(terms.queries, query_time), network.node(terms.keys, key_time)
    if not terms.is_additive:
        queries = network.add(Scale(terms.factors[: 1 if np.ptp(terms.factors) == 0 else None]), queries)
    stage = Attention(len(heads), causal, terms.factors if terms.is_additive else None)
    reads = [network.sequence(*read) for read in ((queries, query_time), (keys, key_time))]
    reads.append(network.sequence(network.node(values, key_time), key_time))
    result = network.add(stage, *reads, *([key_mask] if key_mask else []))
    result = network.add(Join("where"), result, query_mask) if query_mask else result
    if not (query_mask or key_mask) or hidden_gains == {0}:
        return result
    if (before.offset[~visible] == -np.inf).all():
        network.zero_for_nan.add(result)
        return result

    # A query that sees no key has the same score for all, and so gets the mean of every value.
    levels, gains = before.offset[~visible], before.gain[~visible]
    if np.ptp(levels) != 0 or (levels.max() > _ABSORBING and gains.any()):
        raise not_attention("its mask lowers some scores more than others")
    blind = network.add(_NOT, _seeing(network, causal, query_mask, key_mask, query_time))
    return network.add(Join("add"), result, network.add(Join("where"), network.add(Total("mean"), reads[2]), blind))


def _masks(network: Network, visible: Array, flags: dict[Axis, int]) -> tuple[bool, int | None, int | None]:
    """Return whether the mask is causal, and the nodes that show its queries and its keys."""
    queries, keys, distances = (np.asarray(visible.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1)))
    is_product = (visible == (queries[:, None, None] & keys[:, None] & distances)).all()
    if not is_product or not (distances.all() or (distances == (DISTANCES <= 0)).all()):
        raise not_attention("hides other pairs than those of some steps, or of the future")
    shown = [
        None if cases.all() else flags[axis] if cases[1] else network.add(_NOT, flags[axis])
        for axis, cases in zip(pairs.AXES, (queries, keys), strict=True)
    ]
    return not distances.all(), shown[0], shown[1]


def _seeing(network: Network, causal: bool, query_mask: int | None, key_mask: int | None, time: Span) -> int:
    """Return a node that is 1 for a query that sees some key, and 0 for any other."""
    if not key_mask or key_mask == query_mask:
        assert query_mask
        return query_mask
    seeing = network.add(Total("max"), key_mask)
    if causal:  # The mean of the visible flags is 1 if there are any.
        mean = network.add(Attention(causal=True), network.sequence(seeing, time), *[key_mask] * 3)
        seeing = network.add(Activation("differs"), mean)
    return network.add(Join("multiply"), seeing, query_mask) if query_mask else seeing


def lower_triangle(x: Tensor, diagonal: int = 0) -> Tensor:
    """Return the truth of column - row <= diagonal, for the last two axes of x."""
    if {*x.labels(-2), *x.labels(-1)} == {*pairs.AXES}:
        return replace(pairs.by_distance(x, -2, lambda distance: distance <= diagonal), is_integer=True)
    if x.stretched or any(span.open for span in x.spans[-2] + x.spans[-1]):
        raise ModelError(GROWS)
    check_size(x.shape[-2:])
    return constant(np.tri(x.size(-2), x.size(-1), diagonal, bool))

"""Tensors that pair every step with every other, as the scores of attention do.

No stage gives such a tensor, since it would grow with the square of the length. The trace still follows one: its two
axes are marked as queries and keys, and its features are ordinary nodes, computed from stand-in inputs called leaves.
`ops/attention.py` reads those nodes when the keys are summed away. No spec ever holds them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.network import Network, places_in
from lstmext.formats.trace.sizes import Axis, Span, not_attention
from lstmext.formats.trace.tensors import Tensor, distinct, is_uniform
from lstmext.ir.stages import Input

AXES = (Axis.QUERY, Axis.KEY)
_OTHER = {Axis.QUERY: Axis.KEY, Axis.KEY: Axis.QUERY}


class StepsAlong(NamedTuple):
    """A leaf that is a sequence, laid along one of the two axes."""

    axis: Axis
    place: int


class ByDistance(NamedTuple):
    """A leaf of one feature, which is a function of the key's time less the query's."""

    function: Callable[[Array], Array]


def is_paired(x: Tensor) -> bool:
    return any(span.label in AXES for spans in x.spans for span in spans)


def axis_of(x: Tensor, label: Axis) -> int:
    for axis in range(x.ndim):
        if x.labels(axis) == [label] and x.values.shape[axis] == 1:
            return axis
    raise not_attention("joins the axis of those steps with another")


def add_leaf(network: Network, leaf: object, width: int) -> int:
    if (place := next((place for place, known in network.pairs.items() if _is_same(known, leaf)), None)) is None:
        network.pairs[place := network.builder.add(Input("pairs", "vector", width))] = leaf
    return place


def _is_same(known: object, leaf: object) -> bool:
    return isinstance(known, StepsAlong) and isinstance(leaf, StepsAlong) and known == leaf


def leaves_of(network: Network, *places: int) -> dict[int, object]:
    return {place: network.pairs[place] for place in sorted(network.builder.ancestors(places) & network.pairs.keys())}


def rebuilt(network: Network, change: Callable[[int], int]) -> Callable[[int], int]:
    """Return a function that makes a node again, from other leaves."""

    @cache
    def again(place: int) -> int:
        if place in network.pairs:
            return change(place)
        stage, reads = network.builder.nodes[place]
        return network.add(stage, *map(again, reads)) if leaves_of(network, place) else place

    return again


def swapped(x: Tensor) -> Tensor:
    """Call the queries keys, and the keys queries."""
    network = x.network

    def other(place: int) -> int:
        match network.pairs[place]:
            case StepsAlong(axis, source):
                return add_leaf(network, StepsAlong(_OTHER[axis], source), len(network.ids(place)))
            case ByDistance(function):
                return add_leaf(network, ByDistance(lambda distance: function(-distance)), 1)
        raise not_attention("takes a softmax along both axes")

    spans = tuple(tuple(span._replace(label=_OTHER.get(span.label, span.label)) for span in held) for held in x.spans)
    return replace(x, values=network.mapped(x.values, rebuilt(network, other)), spans=spans)


def by_distance(like: Tensor, rows: int, function: Callable[[Array], Array]) -> Tensor:
    """Return a function of each column's time less its row's. `like` is paired, and its rows lie along `rows`."""
    sign = 1 if like.labels(rows) == [Axis.QUERY] else -1
    place = add_leaf(like.network, ByDistance(lambda distance: function(sign * distance)), 1)
    spans = tuple(tuple(span for span in held if span.label in AXES) for held in like.spans)
    return replace(like, values=like.network.ids(place).reshape((1,) * like.ndim), spans=spans)


def paired(parts: Sequence[Tensor], network: Network) -> list[Tensor]:
    """If operands of one rank have steps along two axes, mark those as the queries and the keys in all of them."""
    spans = {axis: x.spans[axis] for x in parts for axis in range(x.ndim) if {Axis.TIME, *AXES} & {*x.labels(axis)}}
    if len(spans) == 1 and not network.dialect.flattens_pairs:
        spans |= dict.fromkeys(_beside_a_triangle(parts, min(spans)), spans[min(spans)])
    if len(axes := sorted(spans)) < 2:
        return list(parts)
    if network.dialect.flattens_pairs:
        return [time_axis.as_features(x, axes[1]) if Axis.TIME in x.labels(axes[1]) else x for x in parts]
    if len(axes) > 2:
        raise ModelError("it has steps along three axes")
    # The weights of a softmax have settled which axis holds the keys.
    lead = max(filter(is_paired, parts), key=_has_weights, default=None)
    order = [axis_of(lead, label) for label in AXES] if lead else axes
    marks = {axis: spans[axis][-1]._replace(label=label) for axis, label in zip(order, AXES, strict=True)}
    network.pairs_steps = True
    return [_marked(x, marks, network) for x in parts]


def _beside_a_triangle(parts: Sequence[Tensor], time: int) -> list[int]:
    """Return the other axis of a stored causal mask, if such a one meets a mask of the keys."""
    for x in parts:
        others = [axis for axis in range(x.ndim) if axis != time and not x.is_data and not is_uniform(x.values, axis)]
        is_square = len(others) == 1 and x.size(others[0]) == x.size(time) > 2
        if is_square and _by_order(x, [*others, time]) is not None:
            return others if all(is_uniform(one.values, others[0]) for one in parts if one.is_data) else []
    return []


def _has_weights(x: Tensor) -> bool:
    leaves = leaves_of(x.network, *places_in(x.values)).values()
    return not all(isinstance(leaf, StepsAlong | ByDistance) for leaf in leaves)


def _marked(x: Tensor, marks: dict[int, Span], network: Network) -> Tensor:
    """`marks` has the queries' axis and then the keys'."""
    if is_paired(x):
        return x if axis_of(x, Axis.KEY) == list(marks)[1] else swapped(x)
    varying = [axis for axis in marks if not is_uniform(x.values, axis)]
    if varying and not x.is_data:
        return _of_a_matrix(x, marks, network)
    if varying and not (x.time and x.time.size > 1):
        x = time_axis.with_time(x, varying[0])
    if (axis := next((axis for axis in marks if Axis.TIME in x.labels(axis)), None)) is None:
        return x
    if not x.is_time(axis):
        raise not_attention("joins the axis of those steps with another")
    x, label = time_axis.forwards(x), marks[axis].label

    def along(place: int) -> int:
        is_constant = network.is_vector(place)
        return place if is_constant else add_leaf(network, StepsAlong(label, place), len(network.ids(place)))

    ids = network.mapped(network.settled(x.values, x.time), along)
    return replace(x, values=ids, spans=x.spans_with(axis, x.spans[axis][0]._replace(label=label)))


def _of_a_matrix(x: Tensor, marks: dict[int, Span], network: Network) -> Tensor:
    if (table := _by_order(x, list(marks))) is None or any(x.size(axis) != marks[axis].size for axis in marks):
        raise not_attention("has a stored number for each pair")
    network.needs_own_length = True  # A window that is wider than the example leaves the same triangle.
    ids = network.ids(add_leaf(network, ByDistance(lambda distance: table[np.sign(distance) + 1]), 1))
    shape = [1 if axis in marks else size for axis, size in enumerate(x.shape)]
    spans = tuple((marks[axis],) if axis in marks else () for axis in range(x.ndim))
    return Tensor(np.broadcast_to(ids, shape), spans, True, network)


def _by_order(x: Tensor, axes: Sequence[int]) -> Array | None:
    """Return what a constant holds for a key before its query, with it and after it, if that is all that counts."""
    matrices = np.moveaxis(distinct(x.values), axes, (-2, -1))
    queries, keys = matrices.shape[-2:]
    if min(queries, keys) < 2 or x.stretched or not matrices.size:
        return None
    table = matrices.reshape(-1, queries, keys)[0][[1, 0, 0], [0, 0, 1]].astype(np.float64)
    return table if (matrices == table[np.sign(np.arange(keys) - np.arange(queries)[:, None]) + 1]).all() else None

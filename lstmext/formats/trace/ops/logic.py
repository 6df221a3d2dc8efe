"""Comparisons and choices, and what a file does with its lengths besides giving them to a cell."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.trace.broadcasting import aligned
from lstmext.formats.trace.evaluation import evaluate
from lstmext.formats.trace.network import NODE_STRIDE, STEP_NUMBERS, Network, places_in
from lstmext.formats.trace.ops import attention, reduction
from lstmext.formats.trace.ops.elementwise import activate, combine, is_tokens, logical_not, not_equal
from lstmext.formats.trace.sizes import OPEN_STEPS, Span, not_attention
from lstmext.formats.trace.tensors import Operand, Tensor, broadcast_shape, constant, fold, is_constant, is_zero, known
from lstmext.ir.stages import Activation, Constant, Convolution, Join, Repeat, Scale, Window

Ordering = Literal["less", "less_equal", "greater", "greater_equal"]
_MOST_SPECIAL_TOKENS = 16  # A comparison may mask so many tokens, and each takes a mask of its own.


def compare(ordering: Ordering, first: Operand, second: Operand) -> Tensor:
    a, b = known(first), known(second)
    if not (a.is_data or b.is_data):
        return fold(getattr(np, ordering), a, b)
    (low, high), strict = (a, b) if "less" in ordering else (b, a), "equal" not in ordering
    if _is_lengths(high if strict else low):
        return _within(low, high) if strict else logical_not(_within(high, low))
    if is_tokens(high) and _is_number(low):
        bound = low.values.item()
        return _at_least(high.with_rank(low.ndim), math.floor(bound) + 1 if strict else math.ceil(bound))
    if is_tokens(low) and _is_number(high):
        return logical_not(compare("greater_equal" if strict else "greater", low, high))
    gap = combine("subtract", high, low)
    at_least = logical_not(activate(combine("minimum", gap, 0), Activation("differs")))  # It is false for NaN.
    return combine("multiply", at_least, not_equal(gap, constant(0))) if strict else at_least


def _is_number(x: Tensor) -> bool:
    return not x.is_data and not x.from_sizes and x.values.size == 1


def _at_least(tokens: Tensor, least: int) -> Tensor:
    """No token is negative, so one that is at least n is none of the first n."""
    if least > _MOST_SPECIAL_TOKENS:
        raise ModelError(f"it sets apart the first {least} tokens, where a mask may hide up to {_MOST_SPECIAL_TOKENS}")
    kept = not_equal(tokens, constant(min(least, 1) - 1))
    for token in range(1, least):
        kept = combine("multiply", kept, not_equal(tokens, constant(token)))
    return kept


def _is_lengths(x: Tensor) -> bool:
    return x.is_data and len(places := places_in(x.values)) == 1 and places[0] in x.network.lengths


def _within(numbers: Tensor, lengths: Tensor) -> Tensor:
    """Return the mask numbers < lengths, where the numbers are those of the steps."""
    network = lengths.network
    (mask,) = network.reads(int(lengths.values.flat[0] // NODE_STRIDE))
    time = network.span(mask)
    if not numbers.is_data and max(numbers.shape, default=0) == time.size:
        axis = numbers.shape.index(time.size)
        if (np.moveaxis(numbers.values, axis, -1) == np.arange(time.size)).all():
            ids = np.full_like(numbers.values.take([0], axis), STEP_NUMBERS, np.int64)
            numbers = Tensor(ids, numbers.spans_with(axis, time), True, network)
    if not numbers.is_data or numbers.reversed or numbers.time != time or (numbers.values != STEP_NUMBERS).any():
        raise ModelError("it compares the lengths with something other than the numbers of the steps")
    a, b = aligned([numbers, lengths])
    return replace(a, values=np.full(np.broadcast(a.values, b.values).shape, network.ids(mask)[0]), is_integer=True)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """Return a where the condition holds, and b elsewhere."""
    if all(map(is_constant, (condition, a, b))):
        return fold(np.where, condition, a, b)
    if is_zero(a) and attention.is_leaf(known(condition), attention.NanWeights):
        return known(b)  # Our attention gives zeros to a query that sees no key.
    chosen = [combine("where", a, condition), combine("where", b, logical_not(condition))]
    for kept, dropped, value in zip(chosen, chosen[::-1], (b, a), strict=True):
        if is_zero(value) and kept.is_data and kept.shape == broadcast_shape(kept.shape, dropped.shape):
            return kept
    return combine("add", *chosen)


def gather_last_step(value: Operand, indices: Operand, axis: int) -> Tensor:
    """Take each row's step at lengths - 1, which may be clamped at 0. The indices have the shape of the result."""
    x, at = known(value), known(indices)
    shape = tuple(1 if place == x.axis(axis) else size for place, size in enumerate(x.shape))
    places = places_in(at.values) if at.is_data and x.is_time(axis) and not x.reversed and at.shape == shape else []
    if len(places) != 1 or not (found := _one_less(x.network, places[0], x.spans[axis][0])):
        raise ModelError("it is understood only where it takes each row's step at lengths - 1")
    (mask, is_clamped), network = found, x.network
    if is_clamped:  # A row of no steps counts as one of one.
        ones = network.add(Repeat(), network.add(Constant(np.ones(1))), mask)
        first = network.add(Convolution(np.array([[[-1.0], [1.0]]]), None, Window(2, before=1)), ones)
        mask = network.add(Join("maximum"), mask, first)
    drop = Convolution(np.array([[[1.0], [-1.0]]]), None, Window(2, after=1))  # This marks the mask's last 1.
    ends = replace(aligned([x, at])[1], values=network.ids(network.add(drop, mask)).reshape((1,) * x.ndim))
    return reduction.reduce("sum", combine("where", x, ends), [axis])


def _one_less(network: Network, place: int, time: Span) -> tuple[int, bool] | None:
    """If a node gives lengths - 1, return the mask of those lengths, and whether the node is clamped at 0."""
    chain = []
    while place not in network.lengths:
        stage, reads = network.builder.nodes[place]
        if not (isinstance(stage, Scale) or (isinstance(stage, Activation) and stage.function in ("relu", "clamp"))):
            return None
        chain.append(stage)
        (place,) = reads
    lengths = indices = np.array([0, 1, 2, time.size, OPEN_STEPS], np.float64)[:, None]
    for stage in reversed(chain):
        indices = evaluate(stage, [indices])
    is_right = (indices == lengths - 1).ravel()
    if not is_right[1:-1].all() or indices[0, 0] not in (-1, 0):
        return None
    network.needs_own_length |= not is_right[-1]  # It is clamped at the file's own last step.
    return network.reads(place)[0], not is_right[0]


def is_nan(x: Operand) -> Tensor:
    if is_constant(x):
        return fold(np.isnan, x)
    if attention.is_leaf(x := known(x), attention.SoftmaxWeights):
        return attention.nan_weights(x)
    if x.is_data and x.network.zero_for_nan & x.network.builder.ancestors(places_in(x.values)):
        raise not_attention("looks for the NaN of a query that sees no key")
    return replace(activate(x, Activation("clamp", 0, 0), Activation("differs")), is_integer=True)


def triangle(value: Operand, diagonal: int, upper: bool) -> Tensor:
    """Keep the elements on one side of a diagonal of the last two axes, and zero the others."""
    x = known(value)
    lower = attention.lower_triangle(x, diagonal - upper)
    kept = logical_not(lower) if upper else lower
    return combine("where", x, kept) if x.is_data else where(kept, x, constant(np.zeros((), x.values.dtype)))

"""Brings the operands of one operator to the same axes, and refuses those whose steps or rows don't line up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.trace import pairs, time_axis
from lstmext.formats.trace.network import Network
from lstmext.formats.trace.sizes import GROWS, OPEN_BATCH, Axis, Span, check_size
from lstmext.formats.trace.tensors import Spans, Tensor, broadcast_shape, constant, distinct, is_uniform
from lstmext.ir.fields import weight
from lstmext.ir.stages import Activation, Constant, Join

_VARIES = "it is not the same for every step and row"


def aligned(parts: Sequence[Tensor], apart: int | None = None) -> list[Tensor]:
    """Give each operand the spans of all, so that their values broadcast. They may differ along the axis `apart`."""
    network, rank = next(x.network for x in parts if x.is_data), max(x.ndim for x in parts)
    parts = [(as_data(x, network) if x.from_sizes else x).with_rank(rank) for x in parts]
    parts = pairs.paired(lined_up(parts, apart), network)
    spans = _without_doubles([() if axis == apart else _common_spans(parts, axis) for axis in range(rank)])
    parts = [_fitted(x, spans, network) for x in parts]
    if len({x.reversed for x in parts if x.is_data}) > 1:
        parts = list(map(time_axis.forwards, parts))
    if apart is None:
        check_size(broadcast_shape(*(x.values.shape for x in parts)))
    return parts


def lined_up(parts: Sequence[Tensor], apart: int | None = None) -> list[Tensor]:
    """Give operands of one rank the first one's time axis, where the file's author says that they fit.

    The stand-in for an open length can't show whether two sequences will be equally long, so each call checks that.
    An exported graph gets no such trust, since its time axis is only our guess.
    """
    if any(map(pairs.is_paired, parts)):
        return list(parts)
    timed = [x for x in parts if x.time]
    if len({x.time_axis for x in timed if x.time and x.time.size == 1}) > 1:
        timed[0].network.needs_own_length = True  # With more steps, each would be paired with every other.
    lead = next((x for x in timed if x.time and x.time.size > 1 and not x.network.dialect.is_exported), None)
    if lead is None or (axis := lead.time_axis) is None or axis == apart:
        return list(parts)
    (time,) = lead.spans[axis]

    def beside_lead(x: Tensor) -> Tensor:
        if not x.is_data or x.shape[axis] == 1 or not (x.time or time.open):
            return x
        x = time_axis.with_time(x, axis)
        return replace(x, spans=x.spans_with(axis, time)) if time.open or x.spans[axis][0].open else x

    return list(map(beside_lead, parts))


def as_data(x: Tensor, network: Network) -> Tensor:
    """Make a constant a node of the network."""
    if x.is_data:
        return x
    if x.origins is not None and x.from_sizes and x.values.size == 1:
        ids = network.ids(network.count_of_steps(x.origins.item()))
        return Tensor(ids.reshape(x.values.shape), x.spans, True, network)
    values = distinct(replace(x, stretched=False).stored("its operand"))
    is_finite = (flat := values.astype(np.float64).ravel()) != -math.inf
    place = network.add(Constant(weight("its constant", np.where(is_finite, flat, 0), ("values",))))
    if not is_finite.all():  # A mask fills in minus infinity, but no stage may hold it.
        logarithm = network.add(Activation("log"), network.add(Constant(is_finite.astype(np.float64))))
        place = network.add(Join("add"), place, logarithm)
    ids = np.broadcast_to(network.ids(place).reshape(values.shape), x.values.shape)
    return Tensor(ids, x.spans, True, network, is_integer=values.dtype.kind in "biu")


def with_rows(x: Tensor, axis: int, network: Network) -> Tensor:
    """Return data whose rows lie along this axis. A constant must be the same for every row."""
    rows = replace(constant(np.zeros((1,) * x.ndim, np.int64)), is_data=True, home=network, reversed=x.reversed)
    return as_data(aligned([x, replace(rows, spans=rows.spans_with(axis, network.batch))])[0], network)


def _common_spans(parts: Sequence[Tensor], axis: int) -> tuple[Span, ...]:
    marked = [x for x in parts if x.labels(axis)]
    if not marked:
        is_unit = all(x.shape[axis] == 1 for x in parts)
        return next((x.spans[axis] for x in parts if x.spans[axis] and is_unit), ())
    if len({(x.values.shape[axis], *(span[:2] for span in x.spans[axis])) for x in marked}) > 1:
        raise ModelError("it joins tensors whose steps or rows don't line up")
    if any(x.shape[axis] not in (1, marked[0].shape[axis]) for x in parts):
        raise ModelError(f"an operand does not fit the {marked[0].labels(axis)[0]} axis: {_VARIES}")
    return max((x.spans[axis] for x in marked), key=lambda spans: sum(bool(span.formula) for span in spans))


def _without_doubles(spans: Sequence[tuple[Span, ...]]) -> Spans:
    labels = [span.label for held in spans for span in held if span.size != 1]
    if len(set(labels)) < len(labels):
        raise ModelError("it pairs every row of the batch with every other, but each row must stand alone")
    kept, labels = [], labels + [Axis.TIME] * (Axis.KEY in labels)
    for held in spans:
        kept.append(tuple(span for span in held if span.size != 1 or span.label not in labels))
        labels += [span.label for span in held]
    return tuple(kept)


def _fitted(x: Tensor, spans: Spans, network: Network) -> Tensor:
    time = None
    for axis, held in enumerate(spans):
        if held and not x.labels(axis) and x.shape[axis] != 1:
            if is_uniform(x.values, axis):
                x = x.moved(itemgetter((slice(None),) * axis + (slice(1),)), x.spans)
            elif [span[:2] for span in held] == [(Axis.TIME, x.shape[axis])]:
                time = axis
            else:
                raise ModelError(f"an operand varies along the {held[0].label} axis: {_VARIES}")
    if x.stretched and max(x.values.shape, default=1) >= OPEN_BATCH:
        raise ModelError(GROWS)
    check_size(x.values.shape)
    return replace(x if time is None else time_axis.as_steps(as_data(x, network), time), spans=spans)

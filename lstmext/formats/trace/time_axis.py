"""What moves do along time, and the changes between a time axis and an axis of features.

An axis that a reshape or a repeat gives a vector stays one of features until something needs steps there.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.trace import symbolic
from lstmext.formats.trace.fuse.reroll import Roller
from lstmext.formats.trace.network import STEP_NUMBERS, Turn, places_in
from lstmext.formats.trace.sizes import NOT_FOLLOWED, Size, Span
from lstmext.formats.trace.symbolic import TO_THE_END, Origin
from lstmext.formats.trace.tensors import Tensor, constant, is_uniform
from lstmext.ir.stages import Crop, Flatten, Pool, Repeat, Reverse, Stage, Step, Unflatten, Window


def _each_sequence(x: Tensor, stage: Stage) -> Tensor:
    network = x.network
    ids = network.settled(x.values, x.time)
    ids = network.mapped(ids, lambda place: place if network.is_vector(place) else network.add(stage, place))
    return replace(x, values=ids, reversed=False)


def forwards(x: Tensor) -> Tensor:
    """A reversal costs nothing until it must be carried out, since a cell can read backwards."""
    return _each_sequence(x, Reverse()) if x.reversed else x


def over_time(x: Tensor, axis: int, stage: Stage) -> Tensor:
    """Apply a stage that keeps the features, and gives a sequence or a vector."""
    x, network = forwards(x), x.network
    place = network.add(stage, x.sequence())
    spans = x.spans_with(axis) if network.is_vector(place) else x.spans_with(axis, network.span(place))
    return replace(x, values=network.ids(place).reshape(x.values.shape), spans=spans)


def as_features(x: Tensor, axis: int) -> Tensor:
    """An axis, with the steps laid side by side if it is time. The model then needs just that many."""
    if not x.labels(axis):
        return replace(x, spans=x.spans_with(axis)) if x.spans[axis] and not x.is_time(axis) else x
    if x.labels(axis) != ["time"]:
        raise ModelError(f"it works across the {' and '.join(x.labels(axis))} axis, but each row must stand alone")
    if (time := x.spans[axis][0]).open or not x.is_time(axis):
        raise ModelError("it takes the steps for features, which needs a file with a fixed number of steps")
    ids = x.network.ids(x.network.add(Flatten(time.size), forwards(x).sequence()))
    ids = ids.reshape(time.size, *x.values.shape).swapaxes(0, x.axis(axis) + 1)[0]
    return replace(x, values=ids, spans=x.spans_with(axis), reversed=False)


def as_steps(x: Tensor, axis: int) -> Tensor:
    """A vector, with one axis of its features as time."""
    network, steps = x.network, x.values.shape[axis]
    ids = np.expand_dims(x.values, 0).swapaxes(0, x.axis(axis) + 1)
    if is_uniform(x.values, axis):
        place = network.add(Repeat(steps), network.node(ids[0], None))
    else:
        place = network.add(Unflatten(steps), network.node(ids, None))
        network.unflattened += 1
    spans = tuple(tuple(span for span in spans if span.label != "time") for spans in x.spans)
    x = replace(x, values=network.ids(place).reshape(ids.shape[1:]), spans=spans, reversed=False)
    return replace(x, spans=x.spans_with(axis, network.span(place)))


def cut(x: Tensor, axis: int, bounds: slice) -> Tensor:
    """x[..., bounds, ...] along time, as it is meant for any length."""
    time, network = x.spans[axis][0], x.network
    taken = range(time.size)[bounds]
    if not taken:
        raise ModelError("it takes none of the steps")
    if network.turn and (len(taken) == 1 or len(taken) < time.size):
        return _in_turn(x, axis, taken, network.turn)
    if isinstance(bounds.step, Size):
        raise ModelError(NOT_FOLLOWED)
    if time.size == 1 and taken.step > 0 and bounds.start == -1:
        return _one_step(x, axis, -1)
    if len(taken) == time.size and (not time.formula or time.size == 1 or (taken.step < 0 and not time.open)):
        return replace(x, reversed=x.reversed != (taken.step < 0))

    start, stop = _bound(bounds.start, time), _bound(bounds.stop, time)
    end_is_a_number = not time.open and (network.numbers_ends or not time.formula)
    if len(taken) == 1 and (taken.step < 0 or not (stop or 0) < 0 <= (start or 0)):  # x[1:-1] grows with x
        from_the_end = (start or 0) < 0 or (taken[0] == time.size - 1 and (end_is_a_number or taken.step < 0))
        return _one_step(x, axis, taken[0] - time.size * from_the_end)
    if taken.step < 0:
        start = None if start == time.size - 1 else start
        x, (start, stop) = replace(x, reversed=not x.reversed), (at if at is None else ~at for at in (start, stop))
    if stop is not None and not time.open and (start or 0) < 0 <= stop:
        network.needs_own_length |= not end_is_a_number
        stop = min(stop - time.size, 0) or None
    if stop == time.size and end_is_a_number:
        stop = None
    if start or stop is not None:
        x = over_time(x, axis, Crop(start or 0, stop))
    if isinstance(bounds.start, Size) and taken.step > 0 and (start or 0) < -2:
        # In a sequence shorter than N, the start T - N would count from the end, so such a one is refused.
        x = as_steps(as_features(x, axis), axis)
    return x if abs(taken.step) == 1 else over_time(x, axis, Pool("max", Window(1, abs(taken.step))))


def _bound(bound: int | None, time: Span) -> int | None:
    """As it would be written for any length."""
    if not isinstance(bound, Size):
        return None if bound is None or abs(bound) >= TO_THE_END else bound
    if time.formula and not isinstance(symbolic.subtract(bound.origin, time.formula), Origin):
        return bound - time.size if bound < time.size else None
    if time.formula and not isinstance(symbolic.add(bound.origin, time.formula), Origin):
        return int(bound) + time.size if bound >= -time.size else None
    raise ModelError("it takes a part of the time axis that lies at no fixed distance from either end")


def _one_step(x: Tensor, axis: int, index: int) -> Tensor:
    x.network.picked += 1
    return replace(_each_sequence(x, Step(~index if x.reversed else index)), spans=x.spans_with(axis))


def _in_turn(x: Tensor, axis: int, taken: range, turn: Turn) -> Tensor:
    """In a loop's body, the sequence itself stands for the step that each iteration takes."""
    time, backward = x.spans[axis][0], x.reversed != (taken[0] != turn.index)
    turns_round = turn.time and backward != turn.backward and 2 * turn.index + 1 != turn.count
    if time.size != turn.count or list(taken[:2]) not in ([turn.index], [time.size - 1 - turn.index]) or turns_round:
        raise ModelError("it takes another step than the loop has come to")
    if (x.values < 0).all() and taken[0] == turn.index and not x.reversed:
        return constant(x.values - STEP_NUMBERS + turn.index)
    turn.time, turn.backward = time, backward
    turn.read.update(places_in(x.values))
    return replace(x, spans=x.spans_with(axis), reversed=False)


def stacked(parts: Sequence[Tensor], axis: int) -> Tensor | None:
    """The sequence whose steps these are, in order, if there is one."""
    first, count = parts[0], len(parts)
    if not all(x.is_data and not x.time and x.spans == first.spans and x.shape[axis] == 1 for x in parts):
        return None
    for backward in (False, True) if first.network.picked >= count else ():
        roller = Roller(first.network, range(count)[:: -1 if backward else 1], count)
        if (ids := roller([x.values.ravel() for x in parts])) is not None and roller.sequence is not None:
            spans = first.spans_with(axis, first.network.span(roller.sequence))
            return replace(first, values=ids.reshape(first.values.shape), spans=spans, reversed=backward)
    return None

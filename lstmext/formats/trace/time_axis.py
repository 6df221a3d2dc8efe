"""What moves do along time, and the changes between a time axis and an axis of features.

An axis that a reshape or a repeat gives a vector stays one of features until something needs steps there.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lstmext.errors import ModelError
from lstmext.formats.trace import symbolic
from lstmext.formats.trace.fuse.reroll import Reroller
from lstmext.formats.trace.network import STEP_NUMBERS, Iteration, Network, places_in
from lstmext.formats.trace.sizes import NOT_FOLLOWED, Axis, Size, Span, across, not_attention
from lstmext.formats.trace.symbolic import TO_THE_END, Origin
from lstmext.formats.trace.tensors import Tensor, constant, is_uniform
from lstmext.ir.stages import Crop, Flatten, Pool, Repeat, Reverse, Stage, Step, Unflatten, Window


def _each_sequence(x: Tensor, stage: Stage) -> Tensor:
    network = x.network
    ids = network.settled(x.values, x.time)
    ids = network.mapped(ids, lambda place: place if network.is_vector(place) else network.add(stage, place))
    return replace(x, values=ids, reversed=False)


def forwards(x: Tensor) -> Tensor:
    """Carry out any reversal of time. One is put off for as long as possible, since a cell can read backwards."""
    return _each_sequence(x, Reverse()) if x.reversed else x


def over_time(x: Tensor, axis: int, stage: Stage) -> Tensor:
    """Apply a stage that keeps the features, and gives a sequence or a vector."""
    x, network = forwards(x), x.network
    place = network.add(stage, x.sequence())
    spans = x.spans_with(axis) if network.is_vector(place) else x.spans_with(axis, network.span(place))
    return replace(x, values=network.ids(place).reshape(x.values.shape), spans=spans)


def as_features(x: Tensor, axis: int) -> Tensor:
    """Make an axis one of features. If it is time, the steps are flattened, and the model then needs just that many."""
    if not x.labels(axis):
        return replace(x, spans=x.spans_with(axis)) if x.spans[axis] and not x.is_time(axis) else x
    if x.labels(axis) != [Axis.TIME]:
        raise across(x.labels(axis))
    if (time := x.spans[axis][0]).open or not x.is_time(axis):
        raise ModelError("it takes the steps for features, which needs a file with a fixed number of steps")
    ids = x.network.ids(x.network.add(Flatten(time.size), forwards(x).sequence()))
    ids = ids.reshape(time.size, *x.values.shape).swapaxes(0, x.axis(axis) + 1)[0]
    return replace(x, values=ids, spans=x.spans_with(axis), reversed=False)


def as_steps(x: Tensor, axis: int) -> Tensor:
    """Make one axis of a vector's features the time axis."""
    network, steps = x.network, x.values.shape[axis]
    ids = np.expand_dims(x.values, 0).swapaxes(0, x.axis(axis) + 1)
    if is_uniform(x.values, axis):
        place = network.add(Repeat(steps), network.node(ids[0], None))
    else:
        vector = network.node(ids, None)  # A file of one step, such as an image's one channel, may give a sequence.
        place = network.add(Unflatten(steps), vector if network.is_vector(vector) else network.add(Flatten(1), vector))
        network.unflattened += 1
    spans = tuple(tuple(span for span in spans if span.label != Axis.TIME) for spans in x.spans)
    x = replace(x, values=network.ids(place).reshape(ids.shape[1:]), spans=spans, reversed=False)
    return replace(x, spans=x.spans_with(axis, network.span(place)))


def flattened(x: Tensor) -> Tensor:
    """Turn the time axis, wherever it lies, into one of features."""
    if (axis := x.time_axis) is None:
        return x
    x = as_features(x, axis)
    return replace(x, spans=x.spans_with(axis))


def with_time(x: Tensor, axis: int) -> Tensor:
    """Make this axis the one for time, even if the steps now lie along another."""
    return x if x.is_time(axis) else as_steps(as_features(flattened(x), axis), axis)


def output_node(y: Tensor) -> int:
    """Return the node that gives a model's output, with all of a step's features side by side."""
    for axis in range(y.ndim):
        if Axis.KEY in y.labels(axis):
            raise not_attention("gives a number for each pair")
        if y.labels(axis) and (y.values.shape[axis] > 1 or Axis.PHASE in y.labels(axis)):
            raise ModelError("it mixes steps or rows with features")
    return forwards(y).sequence() if y.time else y.node()


def slice_steps(x: Tensor, axis: int, bounds: slice) -> Tensor:
    """Slice the time axis. The bounds are read as the model's author meant them, so that any length can run."""
    time, network = x.spans[axis][0], x.network
    taken = range(time.size)[bounds]
    if not taken:
        raise ModelError("it takes none of the steps")
    if network.iteration and (len(taken) == 1 or len(taken) < time.size):
        return _in_iteration(x, axis, taken, network.iteration)
    if isinstance(bounds.step, Size):
        raise ModelError(NOT_FOLLOWED)
    if time.size == 1 and taken.step > 0 and bounds.start == -1:
        return _one_step(x, axis, -1)
    if len(taken) == time.size and _takes_every_step(network, time, taken):
        return replace(x, reversed=x.reversed != (taken.step < 0))
    start, stop = _bound(bounds.start, time), _bound(bounds.stop, time)
    if (index := _single_step(network, time, taken, start, stop)) is not None:
        return _one_step(x, axis, index)
    if taken.step < 0:
        if network.dialect.is_exported and start == time.size - 1:
            start = None
        start, stop = (at if at is None else ~at for at in (start, stop))
        x = replace(x, reversed=not x.reversed)
    x = _cropped(x, axis, start or 0, stop)
    if isinstance(bounds.start, Size) and taken.step > 0 and (start or 0) < -2:
        # In a sequence shorter than N, the start T - N would count from the end, so such a one is refused.
        x = as_steps(as_features(x, axis), axis)
    return x if abs(taken.step) == 1 else over_time(x, axis, Pool("max", Window(1, abs(taken.step))))


def _takes_every_step(network: Network, time: Span, taken: range) -> bool:
    """Return whether a slice that takes all the steps of this trace takes them all at any length."""
    is_likely = time.size == 1 or (taken.step < 0 and not time.open)
    return not time.formula or (network.dialect.is_exported and is_likely)


def _is_end_a_number(network: Network, time: Span) -> bool:
    """Return whether a bound that equals the length stands for the end of the sequence."""
    return not time.open and (network.dialect.numbers_ends or not time.formula)


def _single_step(network: Network, time: Span, taken: range, start: int | None, stop: int | None) -> int | None:
    """Return the index of the one step that a slice takes at any length, or None if it may take more."""
    if not network.dialect.is_exported:
        return (start or 0) if taken.step == 1 and stop == ((start or 0) + 1 or None) else None
    grows = taken.step > 0 and (stop or 0) < 0 <= (start or 0)  # The slice [1:-1] takes one step only of three.
    if len(taken) != 1 or grows:
        return None
    is_last = taken[0] == time.size - 1 and (_is_end_a_number(network, time) or taken.step < 0)
    return taken[0] - time.size if (start or 0) < 0 or is_last else taken[0]


def _cropped(x: Tensor, axis: int, start: int, stop: int | None) -> Tensor:
    time, network = x.spans[axis][0], x.network
    if stop is not None and not time.open and start < 0 <= stop:  # A Crop counts both bounds from the same end.
        network.needs_own_length |= not _is_end_a_number(network, time)
        stop = min(stop - time.size, 0) or None
    if stop == time.size and _is_end_a_number(network, time):
        stop = None
    return over_time(x, axis, Crop(start, stop)) if start or stop is not None else x


def _bound(bound: int | None, time: Span) -> int | None:
    """Return a slice's bound as it would be written for any length."""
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


def _in_iteration(x: Tensor, axis: int, taken: range, iteration: Iteration) -> Tensor:
    """In a loop's body, the sequence itself stands for the step that each iteration takes."""
    time, backward = x.spans[axis][0], x.reversed != (taken[0] != iteration.index)
    turns_round = iteration.time and backward != iteration.backward and 2 * iteration.index + 1 != iteration.count
    if (
        time.size != iteration.count
        or list(taken[:2]) not in ([iteration.index], [time.size - 1 - iteration.index])
        or turns_round
    ):
        raise ModelError("it takes another step than the loop has come to")
    if (x.values < 0).all() and taken[0] == iteration.index and not x.reversed:
        return constant(x.values - STEP_NUMBERS + iteration.index)
    iteration.time, iteration.backward = time, backward
    iteration.read.update(places_in(x.values))
    return replace(x, spans=x.spans_with(axis), reversed=False)


def stacked(parts: Sequence[Tensor], axis: int) -> Tensor | None:
    """Return the sequence whose steps these are, in order, if there is one."""
    first, count = parts[0], len(parts)
    if not all(x.is_data and not x.time and x.spans == first.spans and x.shape[axis] == 1 for x in parts):
        return None
    for backward in (False, True) if first.network.picked >= count else ():
        roller = Reroller(first.network, range(count)[:: -1 if backward else 1], count)
        if (ids := roller([x.values.ravel() for x in parts])) is not None and roller.sequence is not None:
            spans = first.spans_with(axis, first.network.span(roller.sequence))
            return replace(first, values=ids.reshape(first.values.shape), spans=spans, reversed=backward)
    return None

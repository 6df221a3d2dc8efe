"""A loop over the steps of a sequence.

Its body is traced with each sequence in place of the step that it reads, and with stand-ins for what it carries.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.graph.cells.loop_counters import NOT_STEP_BY_STEP, Counters
from lstmext.formats.graph.cells.loop_state import LoopState, RolledLoop
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.fuse.reroll import alike
from lstmext.formats.trace.network import Iteration, Network
from lstmext.formats.trace.ops.deferred import LoopOp, RunGraph
from lstmext.formats.trace.ops.recurrent import AddLayer
from lstmext.formats.trace.sizes import Axis, Size, Span
from lstmext.formats.trace.tensors import Opaque, Operand, Tensor, is_data, known
from lstmext.ir.stages import Input

_MOST_ROWS = 4096  # A longer tensor that collects the steps is stood in for by its first few rows.


class _Pass(NamedTuple):
    """One traced iteration. For each output of the loop, it has the next value, or the row that is written to it."""

    iteration: Iteration
    results: list[Operand]
    flipped: list[bool]  # The steps are written from the last row to the first.


def iterate(network: Network, loop: LoopOp, run: RunGraph, add_layer: AddLayer) -> list[Operand]:
    if network.iteration:
        raise ModelError("it lies inside another loop")
    counters = Counters(loop)
    size = counters.count(run)
    count, steady = int(size), counters.places | loop.unchanged
    rows = count if count <= _MOST_ROWS else 3
    changing = [at for at in range(len(loop.initial)) if at not in steady]
    shapes = {at: _shape(network, loop, at) for at in changing}
    collectors = {at for at, shape in shapes.items() if len(shape) > 2 and shape[0] in (0, count)}
    if network.batch.open and any(shapes[at][1] == 1 and network.batch.size not in shapes[at] for at in collectors):
        network.imply(network.batch, 1)  # TFLite's converter may make room for one row, though the batch is free.
    stand_ins = {at: _stand_in(network, shape, rows if at in collectors else 0) for at, shape in shapes.items()}
    grows = {at for at in collectors if not shapes[at][0]}

    def one_pass(k: int) -> _Pass:
        values = [stand_ins.get(at) or _with_steps(value, count) for at, value in enumerate(counters.at(k))]
        values = [_first_rows(value, k) if at in grows else value for at, value in enumerate(values)]
        network.iteration = iteration = Iteration(k, count, {values[at] for at in counters.places})
        try:
            truths = loop.goes_on(run, lambda _: values, k)
            results = loop.step(run, values, partial(_with_steps, count=count))
        finally:
            network.iteration = None
        for value in (*truths, *(value for at, value in enumerate(results) if at not in loop.unchanged)):
            known(value)
        counters.check(results, k)
        flipped = [False] * len(results)
        for at in collectors:
            results[at], flipped[at] = _written(known(values[at]), known(results[at]), k)
        return _Pass(iteration, results, flipped)

    passes = [one_pass(k) for k in sorted({0, min(1, rows - 1), rows - 1})]
    _check_alike(network, passes, steady)
    iteration, results, flipped = passes[0]
    time = _time_of(network, size, iteration.time)
    carried = [
        LoopState(stand_ins[at], known(results[at]), loop.initial[at]) for at in changing if at not in collectors
    ]
    stacked = [*collectors, *range(len(loop.initial), len(results))]
    closed = RolledLoop(network, carried, [known(results[at]) for at in stacked], iteration, time, add_layer)

    outputs = counters.at(count) + results[len(loop.initial) :]
    for at in counters.places if time.open else ():
        outputs[at] = Opaque("the last value of a loop's counter is not known")
    for at in {*changing, *stacked}:
        outputs[at] = _output(
            closed, known(results[at]), time if at in stacked else None, iteration.backward != flipped[at]
        )
    return loop.finish(outputs)


def once(loop: LoopOp, run: RunGraph) -> list[Operand]:
    """In a file of one step, a loop is just its body."""
    if Counters(loop).count(run) != 1:
        raise ModelError("it takes more than one step")
    results = loop.step(run, list(loop.initial), lambda value: value)
    stacked = (known(value).unsqueeze([0]) for value in results[len(loop.initial) :])
    return loop.finish([*results[: len(loop.initial)], *stacked])


def _time_of(network: Network, count: int, read: Span | None) -> Span:
    """Return the loop's time axis: that of the sequences that it reads, or of the one whose length counts it."""
    counting = network.span_of(count)
    time = read or counting or Span(Axis.TIME, int(count))
    is_open = time.open or (not read and (count > _MOST_ROWS or isinstance(count, Size)))
    if time.label != Axis.TIME or (is_open and time != counting):
        raise ModelError(NOT_STEP_BY_STEP)
    return time


def _shape(network: Network, loop: LoopOp, at: int) -> tuple[int, ...]:
    value, declared = loop.initial[at], loop.shapes[at]
    if isinstance(value, Opaque) and value.given and declared and declared[-1]:
        return tuple(size or network.batch.size for size in declared)
    return known(value).shape


def _stand_in(network: Network, shape: Sequence[int], rows: int) -> Tensor:
    """Make an input that stands for a carried value. If it has `rows` that collect the steps, each is one feature."""
    shape = list(shape) or [1]
    batch = len(shape) - 2 if not rows else next((at for at in (1, 2) if shape[at] == network.batch.size), -1)
    spans = tuple((network.batch,) * (at == batch and size == network.batch.size) for at, size in enumerate(shape))
    sizes = [1 if held else size for held, size in zip(spans, shape, strict=True)]
    ids = network.ids(network.builder.add(Input("carried", "vector", rows or int(np.prod(sizes)))))
    values = (
        np.broadcast_to(ids.reshape(-1, *[1] * (len(sizes) - 1)), (rows, *sizes[1:])) if rows else ids.reshape(sizes)
    )
    return Tensor(values, spans, True, network)


def _first_rows(value: Operand, count: int) -> Tensor:
    return replace(x := known(value), values=x.values[:count])


def _with_steps(value: Operand, count: int) -> Operand:
    """A vector that the file repeats or cuts up for the loop becomes a sequence."""
    x = value if isinstance(value, Tensor) and is_data(value) and value.ndim == 3 else None
    return time_axis.as_steps(x, 0) if x and not x.time and not x.spans[0] and x.shape[0] == count else value


def _written(before: Tensor, after: Tensor, k: int) -> tuple[Tensor, bool]:
    """Return the one row that an iteration changes or adds, and whether it counts the rows from the end."""
    old, new = (x.values.reshape(len(x.values), -1 if x.values.size else 1) for x in (before, after))
    if len(new) < len(old):
        raise ModelError("it drops rows from its output")
    changed = [*np.flatnonzero((new[: len(old)] != old[:, :1]).any(axis=1)), *range(len(old), len(new))]
    if not after.is_data or after.labels(0) or changed not in ([k], [len(new) - 1 - k]):
        raise ModelError("it does not write one row of its output for each step")
    return replace(after, values=after.values[changed[0]], spans=after.spans[1:]), changed != [k]


def _check_alike(network: Network, passes: Sequence[_Pass], skipped: set[int]) -> None:
    """Only the step that is read and the row that is written may depend on the counter."""
    first, same = passes[0], set[tuple[int, int]]()
    for other in passes[1:]:
        is_middle = 2 * other.iteration.index + 1 == other.iteration.count
        waiting = []
        for at, (a, b) in enumerate(zip(first.results, other.results, strict=True)):
            if at not in skipped:
                waiting.append((known(a).node() if is_data(a) else -1, known(b).node() if is_data(b) else -2))
        if not is_middle and (first.flipped, first.iteration.backward) != (other.flipped, other.iteration.backward):
            raise ModelError(NOT_STEP_BY_STEP)
        while waiting:
            if (pair := waiting.pop()) not in same and pair[0] != pair[1]:
                same.add(pair)
                if min(pair) < 0 or not _match(network, *pair):
                    raise ModelError("what it computes differs from one step to the next")
                waiting += zip(*map(network.reads, pair), strict=True)


def _match(network: Network, a: int, b: int) -> bool:
    return len(network.reads(a)) == len(network.reads(b)) and alike(network.stage(a), network.stage(b))


def _output(closed: RolledLoop, x: Tensor, time: Span | None, backward: bool) -> Operand:
    """Return an output at every step, or with no `time`, after the last. It is Opaque if it can't be made."""
    try:
        ids: Array = closed.sequence(x.values) if time else closed.final(x.values)
    except ModelError as error:
        return Opaque(f"an output of a loop can't be made: {error}")
    if not time:
        return replace(x, values=ids, reversed=False)
    x = replace(x, values=ids, reversed=backward).unsqueeze([0])
    return replace(x, spans=x.spans_with(0, time))

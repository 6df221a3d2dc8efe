"""Turns each stage into primitives. A new stage that existing primitives can spell needs no code in any back end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from lstmext.ir import stages
from lstmext.ir.clocks import ONCE, Clock
from lstmext.ir.lowering import emitting, recurrence, windows
from lstmext.ir.lowering.scheduling import Features, Schedule, in_store
from lstmext.ir.lowering.timing import Timing
from lstmext.ir.program import Attend, Buffer, LookUp, Normalize, ReduceGroups, SoftmaxGroups, Taps
from lstmext.ir.spec import Spec
from lstmext.ir.stages import Activation, Stage
from lstmext.ir.unreachable import assert_never

if TYPE_CHECKING:
    from lstmext.arrays import Array

_ROOT = Activation("sqrt")


class Translator:
    def __init__(self, spec: Spec, timing: Timing, schedule: Schedule) -> None:
        self.values: list[Features] = []
        self._spec, self._timing, self._schedule = spec, timing, schedule
        self._at_one_step: set[int] = set()  # the sequences that were computed for one step alone
        self._finals: dict[int, dict[str, Features]] = {}
        self._token_masks: dict[tuple[int, stages.Mask], Features] = {}
        self._cells = 0

    def add(self, place: int, stage: Stage, only_step: int | None) -> None:
        """Translate one node. `only_step` is the place of a Step that is to go before the stage, not after it."""
        reads, clock = self._spec.nodes[place].reads, self._timing.of(place) if only_step is None else ONCE
        values = [self.values[read] if only_step is None else self._step(read, only_step) for read in reads]
        self._schedule.stage = max(0, place - len(self._spec.inputs))
        self.values.append(_on(clock, self._translate(place, stage, values, clock)))
        if only_step is not None:
            self._at_one_step.add(place)

    def _step(self, source: int, place: int) -> Features:
        """Return what the Step at `place` gives when it is applied to the node at `source`."""
        value, step = self.values[source], self._spec.nodes[place].stage
        if source in self._at_one_step or self._spec.values[source].kind == "vector":
            return value
        assert isinstance(step, stages.Step)
        vector, self._schedule.stage = Buffer("between", value.width), place - len(self._spec.inputs)
        return in_store(ONCE, vector.whole, self._schedule.write(value, vector, step.index), stage=self._schedule.stage)

    def _translate(self, place: int, stage: Stage, reads: Sequence[Features], clock: Clock) -> Features:
        schedule = self._schedule
        match stage:
            case stages.Input() | stages.Constant() | stages.Embedding() | stages.Mask() | stages.LengthMask():
                return self._source(place, stage, reads, clock)
            case stages.Convolution():
                return windows.convolve(schedule, stage, reads[0], clock)
            case stages.Pool():
                return windows.pool(schedule, stage, reads[0], clock)
            case stages.Recurrent():
                return self._recurrent(place, stage, reads)
            case stages.Final():
                return self._final(self._spec.nodes[place].reads[0], stage.part)
            case stages.Step():
                return self._step(self._spec.nodes[place].reads[0], place)
            case stages.Crop():
                from_the_end = Taps(offset=stage.stop or 0, anchor="end")
                return schedule.tap(reads[0], clock, from_the_end if stage.start < 0 else Taps(offset=stage.start))
            case stages.Pad():
                return schedule.tap(reads[0], clock, Taps(offset=-stage.before, fill=stage.value, mode=stage.mode))
            case stages.Reverse():
                return recurrence.reverse(schedule, reads[0])
            case stages.TimeSoftmax():
                return _softmax_over_time(schedule, reads[0])
            case stages.GroupNorm():
                return _group_norm(schedule, stage, reads[0])
            case stages.Attention():
                return _attend(schedule, stage, reads)
            case stages.Total():
                return recurrence.total(schedule, stage.operation, reads[0])
            case stages.Flatten():
                return schedule.tap(reads[0], ONCE, Taps(stage.steps))
            case stages.Unflatten():
                return schedule.cut_into_steps(reads[0], clock, reads[0].width // stage.steps)
            case stages.Repeat():
                return reads[0]  # on its new clock, a stored vector gives itself for every step
            case stages.Activation():
                return emitting.apply(schedule, reads[0], stage)
            case stages.Dense():
                return emitting.dense(schedule, stage, reads[0])
            case stages.Scale():
                return _scale(schedule, stage, reads[0])
            case stages.LayerNorm():
                norm = partial(Normalize, weights=stage.weights, bias=stage.bias, epsilon=stage.epsilon)
                return emitting.each_step(schedule, reads[0], reads[0].width, norm)
            case stages.L2Norm():
                return _l2_norm(schedule, stage, reads[0])
            case stages.Softmax():
                softmax = partial(SoftmaxGroups, logarithm=stage.logarithm, groups=stage.groups)
                return emitting.each_step(schedule, reads[0], reads[0].width, softmax)
            case stages.Reduce():
                return emitting.reduce(schedule, reads[0], stage.operation, stage.size, stage.inner)
            case stages.ArgMax():
                argmax = partial(ReduceGroups, operation="argmax", size=reads[0].width // stage.groups)
                return emitting.each_step(schedule, reads[0], stage.groups, argmax)
            case stages.Select():
                return emitting.select(schedule, reads[0], stage.indices)
            case stages.Join():
                return emitting.combine(schedule, stage.operation, *(_on(clock, value) for value in reads))
            case stages.Concatenate():
                return emitting.concatenate(schedule, [_on(clock, value) for value in reads])
            case _:
                assert_never(stage)

    def _source(self, place: int, stage: stages.SourceStage, reads: Sequence[Features], clock: Clock) -> Features:
        schedule, given = self._schedule, self._spec.nodes[place].reads
        match stage:
            case stages.Input():
                return in_store(clock, Buffer("input", stage.width, clock, place).whole)
            case stages.Constant():
                return schedule.constant(stage.values)
            case stages.Embedding() if self._spec.values[given[0]].kind == "tokens":
                return self._look_up(reads[0], stage.table)
            case stages.Embedding():
                table = schedule.stored(schedule.constant(stage.table))[0]
                look_up = partial(LookUp, table=table, rows=len(stage.table))
                return emitting.each_step(schedule, reads[0], reads[0].width * table.width, look_up)
            case stages.Mask() if self._spec.values[given[0]].kind == "tokens":
                if (key := (given[0], stage)) not in self._token_masks:
                    tokens = np.arange(min(map(len, self._spec.tables[given[0]])))
                    self._token_masks[key] = self._look_up(reads[0], (tokens != stage.value)[:, None])
                return self._token_masks[key]
            case stages.Mask():
                differing = emitting.apply(schedule, reads[0], Activation("differs", stage.value))
                return emitting.reduce(schedule, differing, "max", differing.width)
            case stages.LengthMask():
                inside = replace(self._spec.values[place].clock, padded=False)
                return schedule.tap(schedule.constant([1])._replace(clock=inside), clock, Taps())
            case _:
                assert_never(stage)

    def _look_up(self, tokens: Features, table: Array) -> Features:
        rows = self._schedule.stored(self._schedule.constant(table))[0]
        return in_store(tokens.clock, rows, tokens=tokens.pieces[0].origin.stored, stage=self._schedule.stage)

    def _recurrent(self, place: int, layer: stages.Recurrent, reads: Sequence[Features]) -> Features:
        nodes = self._spec.nodes
        readers = [nodes[reader].stage if reader < len(nodes) else None for reader in self._spec.readers[place]]
        wanted = {reader.part if isinstance(reader, stages.Final) else "y" for reader in readers}
        clock, steps = self._timing.of(place), 1 + bool(layer.masked)
        reads = [*(_on(clock, value) for value in reads[:steps]), *reads[steps:]]
        self._finals[place] = recurrence.recur(self._schedule, layer, reads, self._cells, wanted)
        self._cells += len(layer.cells)
        return self._finals[place].get("y", Features(clock, ()))

    def _final(self, place: int, part: str) -> Features:
        layer, state = self._spec.nodes[place].stage, self._finals[place][part]
        assert isinstance(layer, stages.Recurrent)
        state.pieces[0].origin.stage = self._schedule.stage
        return recurrence.merged(self._schedule, layer.merge, state, len(layer.cells)) if part == "h" else state


def _on(clock: Clock, value: Features) -> Features:
    """Move a value to another clock. This is safe because a call checks that they agree, and a vector fits any."""
    return value._replace(clock=clock)


def _scale(schedule: Schedule, stage: stages.Scale, x: Features) -> Features:
    steps: dict[stages.Operation, Array | None] = {
        "subtract": stage.centre,
        "multiply": stage.scale,
        "add": stage.shift,
    }
    for operation, values in steps.items():
        if values is not None:
            repeated = values if len(values) == 1 else np.resize(values, x.width)
            x = emitting.combine(schedule, operation, x, schedule.constant(repeated))
    return x


def _to_each_feature(schedule: Schedule, of_groups: Features, width: int) -> Features:
    if of_groups.width == 1:
        return of_groups
    return emitting.select(schedule, of_groups, np.arange(of_groups.width).repeat(width // of_groups.width))


def _l2_norm(schedule: Schedule, stage: stages.L2Norm, x: Features) -> Features:
    squares = emitting.apply(schedule, x, Activation("square"))
    lengths = emitting.apply(schedule, emitting.reduce(schedule, squares, "sum", x.width // stage.groups), _ROOT)
    lengths = emitting.combine(schedule, "maximum", lengths, schedule.constant([stage.least]))
    return emitting.combine(schedule, "divide", x, _to_each_feature(schedule, lengths, x.width))


def _group_norm(schedule: Schedule, stage: stages.GroupNorm, x: Features) -> Features:
    """Take the mean first and then the variance, which loses nothing where the mean is large."""

    def mean(of: Features) -> Features:
        return emitting.reduce(schedule, recurrence.total(schedule, "mean", of), "mean", x.width // stage.groups)

    centred = emitting.combine(schedule, "subtract", x, _to_each_feature(schedule, mean(x), x.width))
    variance = mean(emitting.apply(schedule, centred, Activation("square")))
    deviation = emitting.apply(
        schedule, emitting.apply(schedule, variance, Activation("affine", 1, stage.epsilon)), _ROOT
    )
    factor = emitting.combine(schedule, "divide", schedule.constant([1]), deviation)
    return emitting.combine(schedule, "multiply", centred, _to_each_feature(schedule, factor, x.width))


def _attend(schedule: Schedule, stage: stages.Attention, reads: Sequence[Features]) -> Features:
    (queries, keys, values, *masks), phases = zip(*map(schedule.stored, reads), strict=True)
    where, clock, mask = schedule.place(ONCE, earliest=max(phases)), reads[0].clock, next(iter(masks), None)
    target = Buffer("between", values.width, clock).whole
    op = Attend(queries, target, keys, values, mask, clock, reads[1].clock, stage.heads, stage.causal, stage.additive)
    schedule.emit(where, op)
    return in_store(clock, target, where.phase + 1, stage=schedule.stage)


def _softmax_over_time(schedule: Schedule, x: Features) -> Features:
    shifted = emitting.combine(schedule, "subtract", x, recurrence.accumulate(schedule, "max", x))
    powers = emitting.apply(schedule, shifted, Activation("exp"))
    return emitting.combine(schedule, "divide", powers, recurrence.accumulate(schedule, "sum", powers))

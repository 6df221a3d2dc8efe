"""From a Spec to a Program. This is the one place that works out order, passes, masks and buffers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lstmext.ir.clocks import ONCE, Clock
from lstmext.ir.lowering.folding import with_scalings_folded
from lstmext.ir.lowering.scheduling import Features, Schedule
from lstmext.ir.lowering.slots import assign_slots
from lstmext.ir.lowering.timing import Timing, single_steps
from lstmext.ir.lowering.translating import Translator
from lstmext.ir.program import Buffer, Inlet, Outlet, Port, Program, StageNote
from lstmext.ir.spec import Spec
from lstmext.ir.stages import AnyMask, Recurrent, Stage

__all__ = ["lower"]


def lower(spec: Spec, stages: Sequence[Stage] | None = None) -> Program:
    """Return the program for a spec that `checks.prepare` has vouched for.

    `stages` are what to run in the place of its nodes' own, which by default only have their scalings folded.
    """
    timing, schedule = Timing(spec), Schedule(np.dtype(spec.dtype))
    values = _translate(spec, stages or with_scalings_folded(spec), timing, schedule)
    for number, output in enumerate(spec.outputs):
        value = values[output.node]
        schedule.stage = max(0, output.node - len(spec.inputs))
        schedule.write(value, Buffer("output", value.width, value.clock, number))
    phases = schedule.phases()
    assign_slots(phases)

    inputs = tuple(_inlet(spec, timing, place) for place in range(len(spec.inputs)))
    memory, implied_memory = schedule.memory()
    ahead = [spec.nodes[place].stage for place in spec.looking_ahead]
    return Program(
        dtype=spec.dtype,
        batch_first=spec.batch_first,
        inputs=inputs,
        outputs=tuple(_outlet(spec, timing, name, place) for name, place in spec.outputs),
        input_size=_input_size(spec),
        phases=phases,
        constants=tuple(schedule.constants),
        agreements=timing.agreements,
        stages=_notes(spec),
        parameter_count=spec.parameter_count,
        cells=len(spec.cells),
        state_widths=spec.state_widths,
        initial_h=spec.initial_h,
        initial_c=spec.initial_c,
        memory=memory,
        implied_memory=implied_memory,
        takes_lengths=spec.takes_lengths,
        looks_ahead=why_it_looks_ahead(spec),
        only_cells_look_ahead=all(isinstance(stage, Recurrent) and not stage.starts for stage in ahead),
        needs_state=spec.needs_state,
    )


def why_it_looks_ahead(spec: Spec) -> str | None:
    if not spec.looking_ahead:
        return "is right only at the length that it was built for" if spec.length_rule == "only" else None
    if any(layer.reach == "whole" for layer in spec.layers):
        return "reads time backwards"
    place = spec.looking_ahead[0]
    return f"looks ahead in time at stage {spec.labels[place]} ({spec.describe(place)})"


def _translate(spec: Spec, stages: Sequence[Stage], timing: Timing, schedule: Schedule) -> list[Features]:
    translator, only_steps = Translator(spec, timing, schedule), single_steps(spec, timing.filled)
    for place, stage in enumerate(stages):
        translator.add(place, stage, only_steps.get(place))
    return translator.values


def _inlet(spec: Spec, timing: Timing, place: int) -> Inlet:
    given = spec.inputs[place]
    port = Port(given.name, given.kind, given.width, None if given.kind == "vector" else given.steps)
    tokens = min(map(len, spec.tables[place]), default=0)
    categories = tuple(spec.categories[place].items())
    fewest = timing.fewest_steps(place)
    return Inlet(port, given.inner, tokens, fewest, given.channels_first, categories, given.time_axis)


def _outlet(spec: Spec, timing: Timing, name: str, place: int) -> Outlet:
    value = spec.values[place]
    port = Port(name, value.kind, value.width, None if value.kind == "vector" else _built_for(spec, value.clock))
    return Outlet(port, timing.clock(value.clock), timing.filled[place] if value.clock == ONCE else timing.of(place))


def _built_for(spec: Spec, clock: Clock) -> int | None:
    steps = 0 if clock.input is None else spec.inputs[clock.input].steps
    return None if steps is None else int(clock.steps(steps))


def _input_size(spec: Spec) -> int:
    place = next((place for place, given in enumerate(spec.inputs) if given.kind != "vector"), 0)
    return next((table.shape[1] for table in spec.tables[place]), spec.inputs[place].width)


def _notes(spec: Spec) -> tuple[StageNote, ...]:
    for_state: set[int] = set()
    places = range(len(spec.inputs), len(spec.nodes))
    for place in reversed(places):
        if isinstance(spec.nodes[place].stage, Recurrent) or for_state.intersection(spec.readers[place]):
            for_state.add(place)
    return tuple(
        StageNote(spec.name(at), spec.describe(at), at in for_state, isinstance(spec.nodes[at].stage, AnyMask))
        for at in places
    )

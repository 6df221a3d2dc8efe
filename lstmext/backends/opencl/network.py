"""A program on one device: its launches are worked out once, and each call queues them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.opencl.call import DeviceCall
from lstmext.backends.opencl.device import NOWHERE, Device, View
from lstmext.backends.opencl.launches import Launch, make_launch
from lstmext.backends.opencl.plan import Homes, Task, lives, plan
from lstmext.backends.opencl.recurrent import can_share_launches
from lstmext.backends.opencl.tuning import DENSE_SIDE
from lstmext.errors import ModelError
from lstmext.ir.program import Buffer, Program, Recur


class _Moment(NamedTuple):
    launch: Launch
    stage: int
    born: list[Buffer]
    dying: list[Buffer]


class DeviceProgram:
    def __init__(self, program: Program, device: Device) -> None:
        dtype = np.dtype(program.dtype)
        if dtype == np.float64 and not device.has_float64:
            raise ModelError(f"{device.name} has no float64; load the model with dtype='float32', or on the CPU")
        if device.limits.group < DENSE_SIDE:
            raise ModelError(f"{device.name} has no work-groups of {DENSE_SIDE}, the smallest that the kernels use")
        device.check_room(program.parameter_count * dtype.itemsize, device.memory, "the weights")

        self._outlets = program.outputs
        buffers = {part.buffer for one in program.passes for op in one.ops for _, part in op.parts()}
        self._inputs, self._outputs = ([one for one in buffers if one.role == role] for role in ("input", "output"))
        self._constants = {one: _constant(device, one.values) for one in buffers if one.values is not None}
        self.first_memory = _constant(device, program.memory) if program.memory.size else NOWHERE

        launch_of = cache(partial(make_launch, device, dtype))  # so that the two plans share their weights
        self._plans: dict[bool, tuple[list[_Moment], Homes]] = {}
        for wants_y in (True, False):
            tasks, homes = plan(program, wants_y)
            groups = _with_directions_paired(tasks, homes)
            moments = zip(groups, lives(groups, homes), strict=True)
            self._plans[wants_y] = [_Moment(launch_of(one), one[0].op.stage, *life) for one, life in moments], homes

    def run(self, call: DeviceCall, x: Sequence[View], y: Sequence[View], profile: Array | None) -> None:
        """Queue the call. Without y, only the state is made."""
        moments, call.homes = self._plans[bool(y)]
        views = call.views = self._constants.copy()
        for buffer in self._inputs:
            views[buffer] = x[buffer.number]
        for buffer in self._outputs if y else ():
            views[buffer] = y[buffer.number]

        for launch, stage, born, dying in moments:
            start = time.perf_counter_ns()
            for buffer in born:
                views[buffer] = call.sequence(call.clocks.steps(buffer.clock), buffer.width)
            launch(call)
            for buffer in dying:
                del views[buffer]
            if profile is not None:
                call.queue.commands.finish()
                profile[stage] += time.perf_counter_ns() - start

        for (port, clock, filled), view in zip(self._outlets, y, strict=False):
            clocks = call.whole.clocks if port.kind == "vector" else call.clocks
            steps, kept, lengths = clocks.steps(clock), clocks.steps(filled), clocks.lengths(filled)
            if lengths or kept < steps:
                call.each_element("zero_padding", steps, view, lengths, kept)


def _constant(device: Device, values: Array) -> View:
    """Put a constant on the device. A table's view has a step for each token."""
    width = values.shape[-1]
    return View(device.constant(values), 0, width * (values.ndim == 2), 0, width)


def _with_directions_paired(tasks: Sequence[Task], homes: Homes) -> list[tuple[Task, ...]]:
    def are_a_pair(first: Task, second: Task) -> bool:
        a, b = first.op, second.op
        if not (isinstance(a, Recur) and isinstance(b, Recur)) or first.within is second.within:
            return False
        masks = {op.mask and homes.find(op.mask) for op in (a, b)}
        is_one_layer = (a.stage, a.index + 1, first.within.clock) == (b.stage, b.index, second.within.clock)
        return is_one_layer and len(masks) == 1 and can_share_launches(a.cell, b.cell)

    groups: list[tuple[Task, ...]] = []
    for task in tasks:
        joins = bool(groups) and len(groups[-1]) == 1 and are_a_pair(groups[-1][0], task)
        groups.append((*groups.pop(), task) if joins else (task,))
    return groups

"""Each primitive as a function that queues it, with its weights on a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from lstmext.backends.opencl.call import DeviceCall
from lstmext.backends.opencl.dense import DeviceProduct
from lstmext.backends.opencl.device import NOWHERE, Device
from lstmext.backends.opencl.packing import pack_dense
from lstmext.backends.opencl.plan import Task, is_move
from lstmext.backends.opencl.programs import NUMBERS, in_type, specialise
from lstmext.backends.opencl.recurrent import Directions
from lstmext.backends.opencl.tuning import REDUCING_GROUP, divide_up
from lstmext.ir import program as ir
from lstmext.ir.clocks import Clock
from lstmext.ir.unreachable import assert_never

Launch = Callable[[DeviceCall], None]


def make_launch(device: Device, dtype: np.dtype[Any], tasks: Sequence[Task]) -> Launch:
    """Return the function that queues `tasks`, which are one operation, or two cells that share their launches."""
    op, within = tasks[0]
    clock = within.clock
    match op:
        case ir.Read() | ir.Write() | ir.Copy():
            if isinstance(op, ir.Copy) or is_move(tasks[0]):
                return _each_element("copy", clock, op.target, [op.source])
            if isinstance(op, ir.Write):
                return partial(_keep_step, op, clock)
            return partial(_read, op, clock, in_type(dtype, op.taps.fill))
        case ir.Gather():
            return _each_element("gather", clock, op.target, [op.source], device.constant(op.indices))
        case ir.LookUp():
            return _each_element("look_up", clock, op.target, [op.source, op.table], op.rows)
        case ir.Channelwise(windows=(starts, channels)):
            arrays = device.constant(starts), None if op.weights is None else device.constant(op.weights)
            sizes = starts.shape[1], int(channels), int(op.operation == "sum")
            return _each_element("channelwise", clock, op.target, [op.source], *arrays, *sizes)
        case ir.Attend():
            return _attend(device, dtype, op)
        case ir.Product():
            return _product(device, op, clock)
        case ir.Apply():
            alpha, beta = (in_type(dtype, value) for value in (op.activation.alpha, op.activation.beta))
            return _each_element("apply", clock, op.target, [op.source], NUMBERS[op.activation.function], alpha, beta)
        case ir.Combine():
            return _each_element("combine", clock, op.target, [op.source, op.other], NUMBERS[op.operation])
        case ir.ReduceGroups():
            flags = int(op.operation == "sum"), int(op.operation == "argmax")
            return _each_element("reduce_groups", clock, op.target, [op.source], *flags)
        case ir.Normalize():
            weights, epsilon = device.constant(np.stack([op.weights, op.bias])), in_type(dtype, op.epsilon)
            return _each_group(device, dtype, "standardize", clock, op, len(op.weights), weights, epsilon)
        case ir.SoftmaxGroups():
            return _each_group(device, dtype, "softmax", clock, op, op.source.width // op.groups, int(op.logarithm))
        case ir.Recall():
            return partial(_recall, op, clock)
        case ir.Accumulate():
            return partial(_accumulate, op, within)
        case ir.Recur():
            return Directions(device, [cell for cell, _ in tasks if isinstance(cell, ir.Recur)], clock)
        case _:
            assert_never(op)


def _each_element(name: str, clock: Clock, target: ir.Part, sources: Sequence[ir.Part], *arguments: object) -> Launch:
    def launch(call: DeviceCall) -> None:
        call.each_element(name, call.clocks.steps(clock), call.view(target), *map(call.view, sources), *arguments)

    return launch


def _each_group(
    device: Device,
    dtype: np.dtype[Any],
    name: str,
    clock: Clock,
    op: ir.Normalize | ir.SoftmaxGroups,
    size: int,
    *arguments: object,
) -> Launch:
    variant = device.fit(lambda limits: specialise("groups", dtype, min(limits.group, REDUCING_GROUP)))

    def launch(call: DeviceCall) -> None:
        groups = call.clocks.steps(clock) * call.batch * (op.source.width // size)
        views = call.view(op.target), call.view(op.source)
        call.queue.launch(variant, name, groups, call.batch, int(size), *views, *arguments)

    return launch


def _product(device: Device, op: ir.Product, clock: Clock) -> Launch:
    dense = DeviceProduct(device, pack_dense(op.weights.T, op.bias), len(op.weights), op.windows)
    target = op.target.columns(0, len(op.weights))
    return lambda call: dense(call, call.clocks.steps(clock), call.view(op.source), call.view(target))


def _attend(device: Device, dtype: np.dtype[Any], op: ir.Attend) -> Launch:
    variant = device.fit(lambda limits: specialise("attention", dtype, min(limits.group, REDUCING_GROUP)))
    additive = None if op.additive is None else device.constant(op.additive)

    def launch(call: DeviceCall) -> None:
        steps, clocks = call.clocks.steps(op.clock), call.clocks
        groups = divide_up(steps * call.batch * op.heads, variant.group)
        sizes = steps, call.batch, op.heads, clocks.steps(op.key_clock)
        views = map(call.view, (op.target, op.source, op.keys, op.values, op.mask))
        call.queue.launch(
            variant, "attend", groups, sizes, *views, clocks.lengths(op.key_clock), additive, int(op.causal)
        )

    return launch


def _read(op: ir.Read, clock: Clock, fill: np.floating[Any], call: DeviceCall) -> None:
    clocks, taps = call.clocks, op.taps
    is_plain = op.is_plain(clock)  # then it needs no lengths, and may copy the source's padding
    lengths = (None, None) if is_plain else (clocks.lengths(clock), clocks.lengths(op.clock))
    call.each_element(
        "read_taps",
        clocks.steps(clock),
        call.view(op.target).columns(0, taps.size * op.source.width),
        call.view(op.source),
        call.view(op.tokens),
        *lengths,
        (taps.stride, taps.dilation, taps.offset, NUMBERS[taps.anchor]),
        (clocks.steps(op.clock), taps.size, op.pitch, op.hop),
        fill,
        NUMBERS[taps.mode],
    )


def _keep_step(op: ir.Write, clock: Clock, call: DeviceCall) -> None:
    target, earlier = call.view(op.target), call.whole.kept_steps.get(op, NOWHERE)
    timing = call.clocks.lengths(clock), call.clocks.steps(clock), int(op.step or 0)
    call.each_element("keep_step", 1, target, call.view(op.source), earlier, *timing)
    call.whole.kept_steps[op] = target


def _recall(op: ir.Recall, clock: Clock, call: DeviceCall) -> None:
    steps, source, size = call.clocks.steps(clock), call.view(op.source), op.history * op.source.width
    before = call.memory0.columns(op.memory, size)
    call.each_element("recall", steps, call.view(op.target), source, before, None, 0, int(op.dilation))
    if call.memory.buffer:
        after = call.memory.columns(op.memory, size)
        call.each_element("recall", 1, after, source, before, call.clocks.lengths(clock), steps, 1)


def _accumulate(op: ir.Accumulate, within: ir.Pass, call: DeviceCall) -> None:
    before, after = (memory.columns(op.memory, op.source.width) for memory in (call.memory0, call.memory))
    views = map(call.view, (op.source, op.target, op.final))
    timing = call.clocks.lengths(within.clock), call.clocks.steps(within.clock), int(within.backward)
    call.each_element("accumulate", 1, after, before, *views, *timing, int(op.operation == "sum"))

"""Cells on a device: the inputs' product for a run of steps, and then the recurrence."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lstmext.backends.opencl import tuning
from lstmext.backends.opencl.call import DeviceCall
from lstmext.backends.opencl.dense import DeviceProduct
from lstmext.backends.opencl.device import NOWHERE, Device, Memory, View
from lstmext.backends.opencl.packing import options_of, order_of_sums, pack_cell, pack_inputs
from lstmext.backends.opencl.programs import Variant, specialise
from lstmext.backends.opencl.tuning import divide_up
from lstmext.ir.clocks import Clock
from lstmext.ir.program import Part, Recur
from lstmext.ir.stages import Cell


class _Run(NamedTuple):
    """The arguments that both paths' kernels begin with."""

    first_visit: int
    visits: int
    steps: int
    batch: int
    weights: Memory
    z: Memory
    lengths: Memory
    mask: View
    first_y: View
    second_y: View


class _Path(NamedTuple):
    batch: int
    variant: Variant
    tile: tuning.Tile | None  # None if a run takes one launch
    steps_in_a_run: int


def can_share_launches(first: Cell, second: Cell) -> bool:
    return options_of(first) == options_of(second)


def _input_sums(device: Device, op: Recur) -> Callable[[DeviceCall, int, View, View], None]:
    """Return a function that sets z, for some steps of the cell's source."""
    if not op.projected:
        return DeviceProduct(device, pack_inputs(op.cell), 4 * op.cell.hidden_size)
    order = device.constant(order_of_sums(op.cell))
    return lambda call, steps, source, z: call.each_element("gather", steps, z, source, order)


class Directions:
    """One cell, or two of the same shape, options and mask, which run in the same launches."""

    def __init__(self, device: Device, ops: Sequence[Recur], clock: Clock) -> None:
        cells = [op.cell for op in ops]
        self._ops, self._cell, self._clock, self._device = ops, cells[0], clock, device
        packed, places = zip(*map(pack_cell, cells), strict=True)
        self._weights = device.constant(np.concatenate(packed))
        self._inputs = [_input_sums(device, op) for op in ops]
        backward = sum(cell.backward << place for place, cell in enumerate(cells))
        self._constants = options_of(cells[0]) | places[0] | {"BACKWARD": backward, "DIRECTIONS": len(cells)}
        self._variants: dict[tuple[tuning.Tile | None, int], Variant] = {}
        # Other batch sizes may need another tile, which is built when one first comes.
        self._path = self._choose_path(1)

    def _choose_path(self, batch: int) -> _Path:
        tile = None

        def choose(limits: tuning.Limits) -> Variant:
            nonlocal tile
            return self._variant(limits, tile := self._tile(limits, batch))

        variant = self._device.fit(choose)
        return _Path(
            batch, variant, tile, tuning.steps_in_a_run(self._device.limits, self._cell, len(self._ops) * batch)
        )

    def _tile(self, limits: tuning.Limits, batch: int) -> tuning.Tile | None:
        if tuning.takes_one_launch(limits, self._cell, batch * len(self._ops)):
            return None
        return tuning.step_tile(limits, self._cell, batch, len(self._ops))

    def _variant(self, limits: tuning.Limits, tile: tuning.Tile | None) -> Variant:
        if (key := (tile, limits.group)) in self._variants:
            return self._variants[key]
        cell = self._cell
        if tile:
            files, group = "cell stepped", limits.group
            sizes = {"TILE_COLUMNS": tile.columns, "ROW_GROUPS": tile.row_groups, "ROWS_EACH": tile.rows_each}
        else:
            split = tuning.split_depth(limits, cell)
            files, group = "cell one_launch", split.splits * cell.hidden_size
            sizes = {"SPLITS": split.splits, "CHUNKS_EACH": split.chunks_each, "HELD": split.held}
        sizes["UNITS_EACH"] = 1 if cell.norm_weights is None else divide_up(cell.hidden_size, group)
        return self._variants.setdefault(key, specialise(files, cell.bias.dtype, group, **self._constants, **sizes))

    def __call__(self, call: DeviceCall) -> None:
        ops, cell = self._ops, self._cell
        h0, c0, h, c = [state.from_step(ops[0].index) for state in (call.h0, call.c0, call.h, call.c)]
        if ops[0].memory is not None:
            h0 = self._start(call, h0, [op.initial_h for op in ops], cell.output_size)
            c0 = self._start(call, c0, [op.initial_c for op in ops], cell.hidden_size)
        if cell.kind != "lstm":
            c0 = NOWHERE

        if self._path.batch != call.batch:
            self._path = self._choose_path(call.batch)
        _, variant, tile, _ = self._path
        if tile:
            self._step_by_step(call, variant, tile, h0, c0, h, c)
        else:
            for run in self._runs(call):
                call.queue.launch(variant, "whole_run", len(ops) * call.batch, *run, h0, c0, h, c)
                h0, c0 = h, c
        for place, op in enumerate(ops):
            for final, state in ((op.final_h, h), (op.final_c, c)):
                if final:
                    call.each_element("copy", 1, call.view(final), state.from_step(place))

    def _start(self, call: DeviceCall, given: View, computed: Sequence[Part | None], width: int) -> View:
        """Return the h or c to start from: the computed one, unless a row has started."""
        if not any(computed):
            return given
        chosen = call.sequence(len(computed), width)
        for place, (op, part) in enumerate(zip(self._ops, computed, strict=True)):
            started = (memory.columns(op.memory or 0, 1) for memory in (call.memory0, call.memory))
            call.each_element("start", 1, chosen.from_step(place), call.view(part), given.from_step(place), *started)
        return chosen

    def _runs(self, call: DeviceCall) -> Iterator[_Run]:
        """Multiply each run's inputs and yield the run. A call of no steps has one too, which copies the state."""
        ops, steps, lengths = self._ops, call.clocks.steps(self._clock), call.clocks.lengths(self._clock)
        views = call.view(ops[0].mask), call.view(ops[0].target), call.view(ops[-1].target)
        most = min(steps, self._path.steps_in_a_run)
        z = call.sequence(len(ops) * most, 4 * self._cell.hidden_size)
        for first in range(0, steps, most) if most else [0]:
            if first:
                call.queue.commands.finish()  # Python hears Ctrl-C between runs
            visits = min(most, steps - first)
            for place, (op, project) in enumerate(zip(ops, self._inputs, strict=True)):
                backward = op.cell.backward
                inputs = call.view(op.source).from_step(steps - 1 - first if backward else first, backward)
                project(call, visits, inputs, z.from_step(place * visits))
            yield _Run(first, visits, steps, call.batch, self._weights, z.buffer, lengths, *views)

    def _step_by_step(
        self, call: DeviceCall, variant: Variant, tile: tuning.Tile, h0: View, c0: View, h: View, c: View
    ) -> None:
        cell, directions, queue = self._cell, len(self._ops), call.queue
        hidden, outputs = cell.hidden_size, cell.output_size
        latest = call.sequence(2 * directions, 4 * divide_up(outputs, 4)).columns(0, outputs)
        call.each_element("copy", directions, latest, h0)
        call.each_element("copy", directions, c, c0.columns(0, hidden))

        groups, unprojected = {"take_step": directions * tile.groups(call.batch, hidden)}, None
        if cell.norm_weights is not None:
            groups["finish_row"] = directions * call.batch
        if tuning.has_second_product(cell):
            groups["project_step"] = directions * tile.groups(call.batch, divide_up(outputs, 4))
            unprojected = queue.allocate(call.dtype, directions, call.batch, 4 * divide_up(hidden, 4))
        for run in self._runs(call):
            queue.repeat(variant, groups, run.visits, *run, latest.buffer, unprojected, c)
        call.each_element("copy", directions, h, latest.from_step(call.clocks.steps(self._clock) % 2 * directions))

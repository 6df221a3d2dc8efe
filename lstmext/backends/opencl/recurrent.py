"""A recurrent layer on a device: the inputs' product for a run of steps, and then the recurrence."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.opencl import tuning
from lstmext.backends.opencl.device import NOWHERE, Buffer, Device, View
from lstmext.backends.opencl.packing import pack_cell, pack_inputs
from lstmext.backends.opencl.programs import Constant, Program, specialise
from lstmext.backends.opencl.stages import Call, DenseStage
from lstmext.backends.opencl.tuning import divide_up
from lstmext.ir.spec import Cell, Recurrent


class _Run(NamedTuple):
    """The arguments that both paths' kernels begin with."""

    first_visit: int
    visits: int
    steps: int
    batch: int
    weights: Buffer
    z: Buffer
    lengths: Buffer


class RecurrentStage:
    def __init__(self, device: Device, layer: Recurrent, first_cell: int) -> None:
        self._layer, self._first_cell = layer, first_cell
        buffers, constants = zip(*map(pack_cell, layer.cells), strict=True)
        parts = [slice(0, 2)] if constants[0] == constants[-1] else [slice(0, 1), slice(1, 2)]
        shared = {"REVERSE_OUTPUT": layer.reverse_output}
        self._groups = [
            _Directions(device, layer.cells[part], buffers[part], constants[part][0] | shared, first_cell + part.start)
            for part in parts
        ]

    def __call__(self, call: Call, source: View, target: View) -> None:
        """`target` may be NOWHERE."""
        layer, width = self._layer, self._layer.cells[0].output_size
        merged = target is not NOWHERE and len(layer.cells) == 2 and layer.merge != "concat"
        outputs = call.sequence(2 * width) if merged else target
        for place, group in enumerate(self._groups):
            group(call, source, outputs.columns(place * width, outputs.width - place * width))
        if merged:
            call.merge(layer.merge, target, outputs, outputs.columns(width, width))

    def keep_final(self, call: Call, _: View, target: View) -> None:
        """The stage that follows this one and gives each cell's final h."""
        call.steps, call.lengths = 1, None
        cells, finals = self._layer.cells, [call.h.from_step(self._first_cell + place) for place in (0, 1)]
        if len(cells) == 2 and self._layer.merge != "concat":
            call.merge(self._layer.merge, target, *finals)
            return
        for place, cell in enumerate(cells):
            call.each_element("copy", 1, target.columns(place * cells[0].output_size, cell.output_size), finals[place])


class _Directions:
    """One cell, or two of the same shape and options, which run in the same launches."""

    def __init__(
        self, device: Device, cells: Sequence[Cell], packed: Sequence[Array], constants: dict[str, Constant], first: int
    ) -> None:
        self._cells, self._cell, self._first, self._device = cells, cells[0], first, device
        self._weights = device.constant(np.concatenate(packed))
        self._inputs = [DenseStage(device, pack_inputs(cell)) for cell in cells]
        backward = sum(cell.backward << place for place, cell in enumerate(cells))
        self._constants = constants | {"BACKWARD": backward, "DIRECTIONS": len(cells)}
        self._programs: dict[tuple[tuning.Tile | None, int], Program] = {}
        # Other batch sizes may need another tile, which is built when one first comes.
        self._plan(1)

    def _plan(self, batch: int) -> tuple[Program, tuning.Tile | None]:
        tile = None

        def choose(limits: tuning.Limits) -> Program:
            nonlocal tile
            return self._program(limits, tile := self._tile(limits, batch))

        program = self._device.fit(choose)
        return program, tile

    def _tile(self, limits: tuning.Limits, batch: int) -> tuning.Tile | None:
        """None if the recurrence takes one launch."""
        if tuning.takes_one_launch(limits, self._cell, batch * len(self._cells)):
            return None
        return tuning.step_tile(limits, self._cell, batch, len(self._cells))

    def _program(self, limits: tuning.Limits, tile: tuning.Tile | None) -> Program:
        if (key := (tile, limits.group)) in self._programs:
            return self._programs[key]
        cell = self._cell
        if tile:
            files, group = "cell stepped", limits.group
            sizes = {"TILE_COLUMNS": tile.columns, "ROW_GROUPS": tile.row_groups, "ROWS_EACH": tile.rows_each}
        else:
            split = tuning.split_depth(limits, cell)
            files, group = "cell one_launch", split.splits * cell.hidden_size
            sizes = {"SPLITS": split.splits, "CHUNKS_EACH": split.chunks_each, "HELD": split.held}
        sizes["UNITS_EACH"] = 1 if cell.norm_weights is None else divide_up(cell.hidden_size, group)
        return self._programs.setdefault(key, specialise(files, cell.bias.dtype, group, **self._constants, **sizes))

    def __call__(self, call: Call, source: View, y: View) -> None:
        states = [state.from_step(self._first) for state in (call.h0, call.c0, call.h, call.c)]
        program, tile = self._plan(call.batch)
        if tile:
            self._step_by_step(call, source, y, program, tile, *states)
            return
        groups = len(self._cells) * call.batch
        for run in self._runs(call, source):
            call.queue.launch(program, "whole_run", groups, *run, *states, y)
            states[:2] = states[2:]

    def _runs(self, call: Call, source: View) -> Iterator[_Run]:
        """Projects each run's inputs before yielding it. Even a call of no steps has one, which copies the state."""
        directions = len(self._cells)
        most = min(call.steps, tuning.steps_in_a_run(self._device.limits, self._cell, directions * call.batch))
        z = call.queue.sequence(call.dtype, directions * most, call.batch, 4 * self._cell.hidden_size)
        for first in range(0, call.steps, most) if most else [0]:
            if first:
                call.queue.commands.finish()  # Python hears Ctrl-C between runs
            visits = min(most, call.steps - first)
            for place, (cell, project) in enumerate(zip(self._cells, self._inputs, strict=True)):
                inputs = source.from_step(call.steps - 1 - first if cell.backward else first, cell.backward)
                project(call, inputs, z.from_step(place * visits), visits)
            yield _Run(first, visits, call.steps, call.batch, self._weights, z.buffer, call.lengths)

    def _step_by_step(
        self,
        call: Call,
        source: View,
        y: View,
        program: Program,
        tile: tuning.Tile,
        h0: View,
        c0: View,
        h: View,
        c: View,
    ) -> None:
        cell, directions, queue = self._cell, len(self._cells), call.queue
        hidden, outputs = cell.hidden_size, cell.output_size
        latest = queue.sequence(call.dtype, 2 * directions, call.batch, 4 * divide_up(outputs, 4)).columns(0, outputs)
        call.each_element("copy", directions, latest, h0)
        call.each_element("copy", directions, c, c0.columns(0, hidden))

        groups, unprojected = {"take_step": directions * tile.groups(call.batch, hidden)}, None
        if cell.norm_weights is not None:
            groups["finish_row"] = directions * call.batch
        if cell.projection is not None:
            groups["project_step"] = directions * tile.groups(call.batch, divide_up(outputs, 4))
            unprojected = queue.allocate(call.dtype, directions, call.batch, 4 * divide_up(hidden, 4))
        for run in self._runs(call, source):
            queue.repeat(program, groups, run.visits, *run, latest.buffer, unprojected, c, y)
        call.each_element("copy", directions, h, latest.from_step(call.steps % 2 * directions))

"""Takes a call's arrays to a device, runs the program there, and gives back arrays of the kind that x is."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from lstmext.arguments import check_flag, whole_number
from lstmext.arrays import Array, on_device
from lstmext.backends.cpu import Workspace
from lstmext.backends.layouts import ArrayShape, Form, Layout
from lstmext.backends.opencl import discovery, pieces, transfer
from lstmext.backends.opencl.call import Clocks, DeviceCall, Whole
from lstmext.backends.opencl.device import NOWHERE, is_forked_child, refuse_forked_child, reporting
from lstmext.backends.opencl.network import DeviceProgram
from lstmext.backends.opencl.pieces import Arguments
from lstmext.backends.opencl.queues import Queue, queue_for
from lstmext.backends.signature import Signature, alone_or_all
from lstmext.errors import InputError
from lstmext.ir.program import Program
from lstmext.state import state_of


class DeviceSignature(Signature):
    """Leaves a device's arrays where they are."""

    def convert_input(self, number: int, value: Any, timed: bool = True) -> Any:
        if on_device(value):
            shape = self.flat_shape(number, value.shape, timed)
            if shape == value.shape or value.flags.c_contiguous:
                return value if shape == value.shape else value.reshape(shape)
        return super().convert_input(number, value, timed)

    def input_for(self, queue: Queue, number: int, value: Any) -> Any:
        """Convert an input. Tokens and categories come to the host, as does an array that the kernels can't use."""
        inlet = self.program.inputs[number]
        if on_device(value) and not (inlet.tokens or inlet.categories):
            value = self.convert_input(number, value)
            if transfer.is_ready(value, queue, self.dtype):
                return value
        return super().convert_input(number, value)

    def check_out(self, out: Any, shape: ArrayShape) -> None:
        if not on_device(out):
            super().check_out(out, shape)
        elif (out.dtype, out.shape) != (self.dtype, shape) or not out.flags.c_contiguous:
            found = f"{'strided ' * (not out.flags.c_contiguous)}{out.dtype} of shape {out.shape}"
            raise InputError(f"out must be a contiguous {self.dtype} array of shape {shape}, but is {found}")


class OpenCLEngine:
    def __init__(self, program: Program) -> None:
        self.signature, self._widest = DeviceSignature(program), pieces.widest_step(program)
        self._visiting = lru_cache(4)(partial(DeviceProgram, program))  # a caller's context needs its own weights
        if is_forked_child():
            return  # a call will raise; an error in unpickling would kill a pool's worker and hang its parent
        device = discovery.chosen_device()
        with reporting(device.name.strip()):
            self._home = queue_for(discovery.own_queue(device))
            self._network = DeviceProgram(program, self._home.device)

    def run(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        batch_first: bool | None = None,
        out: Any = None,
        workspace: Workspace | None = None,
        threads: int | None = None,
        wants_y: bool = True,
        wants_state: bool = True,
        profile: Array | None = None,
    ) -> tuple[Any, Any]:
        """Run a call, as `backends.Engine.run` describes."""
        refuse_forked_child()
        signature = self.signature
        if threads is not None:
            whole_number("threads", threads, 1)
        if not (workspace is None or isinstance(workspace, Workspace)):
            raise InputError(f"workspace must be an lstmext.Workspace, not {type(workspace).__name__}")
        batch_first, inputs = check_flag("batch_first", batch_first), signature.each_input(x)
        resident = next(filter(on_device, inputs), None)
        queue = self._home if resident is None else transfer.queue_of(resident)
        for part in out if isinstance(out, tuple | list) else (out,):
            transfer.check_together(resident, part)
        with reporting(queue.device.name):
            given = self._read_arguments(queue, inputs, state, lengths, wants_state, batch_first)
            outs = () if out is None else signature.each_out(out, given.layout)
            if profile is not None:
                self._count_steps(given, profile)
            whole = Whole(Clocks(queue, given.layout, given.lengths))
            run = partial(self._queue_call, queue, whole, wants_y, profile)
            if resident is not None:
                y, final = run(given, outs)
            else:
                rows_first = signature.batch_first if batch_first is None else batch_first
                y, final = pieces.run_from_the_host(run, signature, self._widest, rows_first, given)
                for place, part in zip(outs, y, strict=False):
                    place[...] = part
                del run, whole  # they hold buffers that `tidy` could free
                with queue.device.lock:
                    queue.tidy()
        return alone_or_all(outs or y) if wants_y else None, state_of(final, signature.ends_sequences)

    def _read_arguments(
        self,
        queue: Queue,
        inputs: Sequence[Any],
        state: Any,
        lengths: Any,
        wants_state: bool,
        batch_first: bool | None,
    ) -> Arguments:
        signature = self.signature
        x = [signature.input_for(queue, number, part) for number, part in enumerate(inputs)]
        layout = signature.layout(tuple([part.shape for part in x]), batch_first)
        lengths = () if lengths is None else signature.convert_lengths(lengths, layout)
        for number, inlet in enumerate(signature.program.inputs):
            if inlet.tokens:
                self._check_tokens(number, x[number], layout.x[number], lengths[number] if lengths else None)
        signature.check_categories(x, layout, lengths)
        start, memory = self._read_state(queue, state, layout), signature.memory_in(state, layout.rows)
        if memory is None and wants_state and signature.program.carries_memory:
            memory = signature.default_memory(layout.rows)
        if not (memory is None or transfer.is_ready(memory, queue, signature.dtype)):
            memory = signature.convert_memory(memory)
        return Arguments(layout, x, lengths, (*start, memory))

    def _check_tokens(self, number: int, tokens: Array, form: Form, lengths: Array | None) -> None:
        """Refuse a bad token, unless it is padding, which becomes token 0 in our private copy."""
        by_row = np.atleast_2d(tokens.T if form.batch_axis else tokens)
        wrong = (by_row < 0) | (by_row >= self.signature.program.inputs[number].tokens)
        if wrong.any():
            inside = wrong if lengths is None else wrong & (np.arange(by_row.shape[1]) < lengths[:, None])
            if inside.any():
                self.signature.refuse_token(number, int(by_row[inside][0]))
            by_row[wrong] = 0

    def _read_state(self, queue: Queue, state: Any, layout: Layout) -> Sequence[Any]:
        signature = self.signature
        if state is None:
            return signature.default_state(layout.batch) if signature.has_own_start else (None, None)
        ready = isinstance(state, tuple | list) and all(transfer.is_ready(x, queue, signature.dtype) for x in state)
        fits = ready and [part.shape for part in state] == [layout.h, layout.c]
        return state if fits else signature.convert_state(state, layout.batch)

    def _count_steps(self, given: Arguments, profile: Array) -> None:
        program, layout = self.signature.program, given.layout
        for place, clock in enumerate(program.clocks, len(program.stages)):
            profile[place] += np.broadcast_to(layout.count(clock, given.lengths), layout.rows).sum()

    def _queue_call(
        self,
        queue: Queue,
        whole: Whole,
        wants_y: bool,
        profile: Array | None,
        given: Arguments,
        outs: Sequence[Any] = (),
    ) -> tuple[list[Any], list[Any]]:
        """Return each y and the state, as device arrays, without waiting for them."""
        dtype, layout = self.signature.dtype, given.layout
        with queue.device.lock:
            network = self._network if queue.device is self._home.device else self._visiting(queue.device)
            x = [transfer.to_device(queue, array) for array in given.x]
            h0, c0, memory0, *outs = [transfer.to_device(queue, array) for array in (*given.state, *outs)]
            y = [transfer.empty(queue, form.shape, dtype) for form in layout.y if wants_y]
            shapes = (layout.h, layout.c) if memory0 is None else (layout.h, layout.c, memory0.shape)
            final = [transfer.empty(queue, shape, dtype) for shape in shapes]
            if layout.rows:
                row_axis = 1 if layout.batch else None
                call = DeviceCall(
                    queue,
                    dtype,
                    int(layout.rows),
                    whole.clocks if layout is whole.clocks.layout else Clocks(queue, layout, given.lengths),
                    whole,
                    h0=NOWHERE if h0 is None else transfer.view(h0, 0, row_axis),
                    c0=NOWHERE if c0 is None else transfer.view(c0, 0, row_axis),
                    memory0=network.first_memory if memory0 is None else transfer.view(memory0, None, 0),
                    h=transfer.view(final[0], 0, row_axis),
                    c=transfer.view(final[1], 0, row_axis),
                    memory=NOWHERE if memory0 is None else transfer.view(final[2], None, 0),
                )
                targets = transfer.views(y, layout.y)
                network.run(call, transfer.views(x, layout.x), targets, profile)
                # An `out` may overlap an input, so it is not written until the end.
                for place, target, form in zip(transfer.views(outs, layout.y), targets, layout.y, strict=False):
                    steps = 1 if form.time_axis is None else int(form.shape[form.time_axis])
                    call.each_element("copy", steps, place, target)
            done = queue.end_call()
            for result in (*(outs or y), *final):
                result.add_event(done)
        return y, final

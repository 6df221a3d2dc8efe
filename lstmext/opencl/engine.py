"""Takes a call's arrays to a device, runs the model there, and gives back arrays of the kind that x is."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyopencl as cl

from lstmext.arrays import Array, State, on_device, real_array
from lstmext.checks import check_flag
from lstmext.cpu import Workspace
from lstmext.errors import InputError
from lstmext.opencl import discovery, transfer, tuning
from lstmext.opencl.chain import Chain
from lstmext.opencl.device import NOWHERE, Queue, queue_for, refuse_forked_child
from lstmext.opencl.stages import Call
from lstmext.opencl.transfer import DeviceArray
from lstmext.signature import Shape, Signature, whole_number
from lstmext.spec import Spec, width_given


class DeviceSignature(Signature):
    """Leaves a device's arrays where they are."""

    def convert_x(self, value: Any) -> Any:
        return value if on_device(value) else super().convert_x(value)

    def check_out(self, out: Any, shape: Shape) -> None:
        if not on_device(out):
            super().check_out(out, shape)
        elif (out.dtype, out.shape) != (self.dtype, shape) or not out.flags.c_contiguous:
            found = f"{'strided ' * (not out.flags.c_contiguous)}{out.dtype} of shape {out.shape}"
            raise InputError(f"out must be a contiguous {self.dtype} array of shape {shape}, but is {found}")


class Engine:
    def __init__(self, spec: Spec) -> None:
        refuse_forked_child()
        self.signature, self._forward = DeviceSignature(spec), spec.forward
        self._widest = max(spec.input_size, *(width_given(stage) or 0 for stage in spec.stages))
        self._shapes = lru_cache(64)(self.signature.output_shapes)
        self._home = queue_for(discovery.own_queue(discovery.chosen_device()))
        self._visiting = lru_cache(4)(partial(Chain, spec))  # the weights, in the contexts of the caller's arrays
        with self._home.device.reporting():
            self._chain = Chain(spec, self._home.device)

    def run(
        self,
        x: Any,
        state: Any,
        lengths: Any,
        batch_first: bool | None,
        out: Any,
        workspace: Workspace | None,
        threads: int | None,
        wants_y: bool,
        profile: Array | None = None,
    ) -> tuple[Any, State]:
        refuse_forked_child()
        signature = self.signature
        if threads is not None:
            whole_number("threads", threads, 1)
        if not (workspace is None or isinstance(workspace, Workspace)):
            raise InputError(f"workspace must be an lstmext.Workspace, not {type(workspace).__name__}")
        rows_first = signature.batch_first if batch_first is None else bool(check_flag("batch_first", batch_first))
        resident = on_device(x)
        queue = transfer.queue_of(x) if resident else self._home
        transfer.check_together(x, out)
        with queue.device.reporting():
            if signature.tokens or not transfer.is_ready(x, queue, signature.dtype):
                x = signature.convert_x(real_array("x", x, InputError))
            y_shape, h_shape, _ = self._shapes(x.shape, rows_first)
            batch = h_shape[1:-1]
            time_axis = int(rows_first and bool(batch))
            steps = x.shape[time_axis]
            if lengths is not None:
                lengths = signature.convert_lengths(lengths, steps, batch)
            elif not steps:
                lengths = np.zeros(batch or 1, np.int64)  # so that `last` gives zeros
            if signature.tokens:
                self._check_tokens(x, lengths, time_axis)
            state = self._read_state(queue, state, batch)
            if out is not None:
                signature.check_out(out, y_shape)
            if profile is not None:
                profile[-1] = steps * np.prod(batch) if lengths is None else lengths.sum()

            run = partial(self._queue_call, queue, time_axis, wants_y, profile)
            if resident:
                return run(x, state, lengths, out)
            return self._run_from_host(run, x, state, lengths, out, time_axis, y_shape, batch)

    def _check_tokens(self, tokens: Array, lengths: Array | None, time_axis: int) -> None:
        """Clears the padding of our private copy."""
        by_step = tokens[:, None] if tokens.ndim == 1 else tokens.swapaxes(0, time_axis)
        if lengths is not None:
            by_step[np.arange(len(by_step))[:, None] >= lengths] = 0
        if (wrong := tokens[(tokens < 0) | (tokens >= self.signature.tokens)]).size:
            self.signature.refuse_token(int(wrong[0]))

    def _read_state(self, queue: Queue, state: Any, batch: Shape) -> Any:
        signature = self.signature
        if state is None:
            return signature.default_state(batch) if signature.stored_state else None
        shapes = [(signature.cells, *batch, width) for width in (signature.h_width, signature.c_width)]
        ready = isinstance(state, tuple | list) and all(transfer.is_ready(x, queue, signature.dtype) for x in state)
        return state if ready and [part.shape for part in state] == shapes else signature.convert_state(state, batch)

    def _run_from_host(
        self,
        run: Any,
        x: Array,
        state: Any,
        lengths: Array | None,
        out: Array | None,
        time_axis: int,
        y_shape: Shape,
        batch: Shape,
    ) -> tuple[Any, State]:
        """A forward model takes a long x in pieces, so that T has no limit."""
        steps, pooled = x.shape[time_axis], self.signature.pooled
        step_bytes = max(1, *batch, 1) * self._widest * self.signature.dtype.itemsize
        most = max(1, tuning.RUN_BYTES // step_bytes) if self._forward else steps
        whole = None
        for start in range(0, steps, most) if steps else [0]:
            times = (slice(None),) * time_axis + (slice(start, start + most),)
            left = None if lengths is None else np.clip(lengths - start, 0, min(most, steps - start))
            y, state = run(x[times], state, left, None)
            if y is None:
                continue
            piece = y.get()
            if start == 0 and (pooled or steps <= most):
                whole = piece
            elif pooled:
                whole = piece if left is None else np.where((left > 0).reshape(*batch, 1), piece, whole)
            else:
                whole = np.empty(y_shape, piece.dtype) if whole is None else whole
                whole[times] = piece
        final = state[0].get(), state[1].get()
        if out is None:
            return whole, final
        out[...] = whole
        return out, final

    def _queue_call(
        self,
        queue: Queue,
        time_axis: int,
        wants_y: bool,
        profile: Array | None,
        x: Any,
        state: Any,
        lengths: Array | None,
        out: DeviceArray | None,
    ) -> tuple[Any, Any]:
        """Returns device arrays without waiting for them."""
        dtype = self.signature.dtype
        y_shape, h_shape, c_shape = self._shapes(x.shape, bool(time_axis))
        batch_axis = 1 - time_axis if len(h_shape) == 3 else None
        y_axes = (None, None if batch_axis is None else 0) if self.signature.pooled else (time_axis, batch_axis)
        state_axes = (0, None if batch_axis is None else 1)
        with queue.device.lock:
            chain = self._chain if queue.device is self._home.device else self._visiting(queue.device)
            x, h0, c0, ends = (transfer.to_device(queue, array) for array in (x, *(state or (None, None)), lengths))
            transfer.wait_for(queue, x, h0, c0, out)
            y = transfer.empty(queue, y_shape, dtype) if wants_y else None
            h, c = transfer.empty(queue, h_shape, dtype), transfer.empty(queue, c_shape, dtype)
            if h.size:
                call = Call(
                    queue,
                    dtype,
                    x.shape[time_axis],
                    1 if batch_axis is None else x.shape[batch_axis],
                    None if ends is None else ends.base_data,
                    *(NOWHERE if part is None else transfer.view(part, *state_axes) for part in (h0, c0, h, c)),
                )
                target = None if y is None else transfer.view(y, *y_axes)
                chain.run(call, transfer.view(x, time_axis, batch_axis), target, profile)
                if out is not None:  # it may overlap an input, so it is not written until the end
                    call.each_element("copy", call.steps, transfer.view(out, *y_axes), target)
            y = y if out is None else out
            done = cl.enqueue_marker(queue.commands)
            for result in (h, c) if y is None else (y, h, c):
                result.add_event(done)
            queue.commands.flush()
            queue.trim()
        return y, (h, c)

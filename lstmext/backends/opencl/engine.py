"""Takes a call's arrays to a device, runs the model there, and gives back arrays of the kind that x is."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import numpy as np

from lstmext.arrays import Array, State, on_device, real_array
from lstmext.backends.cpu import Workspace
from lstmext.backends.opencl import discovery, transfer, tuning
from lstmext.backends.opencl.chain import Chain
from lstmext.backends.opencl.device import NOWHERE, is_forked_child, refuse_forked_child, reporting
from lstmext.backends.opencl.queues import Queue, queue_for
from lstmext.backends.opencl.stages import Call
from lstmext.backends.opencl.transfer import DeviceArray
from lstmext.backends.signature import Shape, Signature, whole_number
from lstmext.errors import InputError
from lstmext.ir.spec import Spec, width_given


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
        self.signature, self._forward = DeviceSignature(spec), spec.forward
        self._widest = max(spec.input_size, *(width_given(stage) or 0 for stage in spec.stages))
        self._shapes = lru_cache(64)(self.signature.output_shapes)
        self._visiting = lru_cache(4)(partial(Chain, spec))  # the weights, in the contexts of the caller's arrays
        if is_forked_child():
            return  # a call will raise; an error in unpickling would kill a pool's worker and hang its parent
        device = discovery.chosen_device()
        with reporting(device.name.strip()):
            self._home = queue_for(discovery.own_queue(device))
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
        rows_first = signature.is_batch_first(batch_first)
        resident = on_device(x)
        queue = transfer.queue_of(x) if resident else self._home
        transfer.check_together(x, out)
        with reporting(queue.device.name):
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
            result = self._run_from_host(run, x, state, lengths, out, time_axis, y_shape, batch)
            with queue.device.lock:
                queue.tidy()
            return result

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
        step_bytes = max((1, *batch)) * self._widest * self.signature.dtype.itemsize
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
            given = (x, *(state or (None, None)), lengths, out)
            x, h0, c0, ends, out = (transfer.to_device(queue, array) for array in given)
            y = transfer.empty(queue, y_shape, dtype) if wants_y else None
            h, c = transfer.empty(queue, h_shape, dtype), transfer.empty(queue, c_shape, dtype)
            if h.size:
                call = Call(
                    queue,
                    dtype,
                    int(x.shape[time_axis]),  # a kernel's argument types follow Python's, and a shape may hold NumPy's
                    1 if batch_axis is None else h_shape[1],
                    None if ends is None else ends.base_data,
                    *(NOWHERE if part is None else transfer.view(part, *state_axes) for part in (h0, c0, h, c)),
                )
                target = None if y is None else transfer.view(y, *y_axes)
                chain.run(call, transfer.view(x, time_axis, batch_axis), target, profile)
                if out is not None:  # it may overlap an input, so it is not written until the end
                    call.each_element("copy", call.steps, transfer.view(out, *y_axes), target)
            y = y if out is None else out
            done = queue.end_call()
            for result in (h, c) if y is None else (y, h, c):
                result.add_event(done)
        return y, (h, c)

"""Masks are applied on the host, so a device's x goes there and its results come back."""

from __future__ import annotations

from typing import Any

import pyopencl as cl

from lstmext.arrays import on_device, real_array
from lstmext.backends.masking import MaskedEngine
from lstmext.backends.opencl import transfer
from lstmext.backends.opencl.device import refuse_forked_child, reporting
from lstmext.errors import InputError


class MaskedDeviceEngine(MaskedEngine):
    def run(self, x: Any, state: Any, lengths: Any, batch_first: bool | None, out: Any, *rest: Any) -> Any:
        refuse_forked_child()
        transfer.check_together(x, out)
        if not on_device(x) or (lengths is None and self._masking.value is None):
            return super().run(x, state, lengths, batch_first, out, *rest)
        queue = transfer.queue_of(x)
        with reporting(queue.device.name):
            y, final = super().run(real_array("x", x, InputError), state, lengths, batch_first, None, *rest)
            if out is not None:
                self.signature.check_out(out, y.shape)
            with queue.device.lock:
                y_there, h, c = (transfer.to_device(queue, array) for array in (y if out is None else out, *final))
                if out is not None and out.size:
                    cl.enqueue_copy(queue.commands, out.base_data, y, dst_offset=out.offset)
                queue.end_call().wait()
            return y_there, (h, c)

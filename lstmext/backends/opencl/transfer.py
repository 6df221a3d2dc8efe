"""PyOpenCL's arrays: which of them the kernels can use where they lie, and making new ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray
from pyopencl.tools import PooledBuffer

from lstmext.arrays import on_device
from lstmext.backends.layouts import ArrayShape, Form
from lstmext.backends.opencl.device import View
from lstmext.backends.opencl.queues import Queue, queue_for
from lstmext.errors import InputError

MOST_PATTERNS = 64
LARGEST_STAGED_BYTES = 1 << 20


def queue_of(x: DeviceArray) -> Queue:
    if x.queue is None:
        raise InputError("x has no queue to run on; pass x.with_queue(queue)")
    if x.queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise InputError("x has an out-of-order queue; pass x.with_queue(queue) with an ordinary one")
    return queue_for(x.queue)


def is_ready(array: Any, queue: Queue, dtype: np.dtype[Any]) -> bool:
    """Return whether an array is in the queue's context and the model's type, and has contiguous vectors."""
    if not on_device(array) or array.dtype != dtype or array.context != queue.device.context or not array.shape:
        return False
    aligned = math.gcd(array.offset, *array.strides) % dtype.itemsize == 0
    return aligned and (array.shape[-1] == 1 or array.strides[-1] == dtype.itemsize or not array.size)


def check_together(x: Any, out: Any) -> None:
    if out is not None and (x.context if on_device(x) else None) != (out.context if on_device(out) else None):
        raise InputError("x and out must both be NumPy arrays, or both be PyOpenCL arrays of one context")


def view(array: DeviceArray, step_axis: int | None, row_axis: int | None) -> View:
    size, shape, strides = array.dtype.itemsize, array.shape, array.strides
    step_stride = 0 if step_axis is None or shape[step_axis] == 1 else strides[step_axis] // size
    row_stride = 0 if row_axis is None else strides[row_axis] // size
    return View(array.base_data, array.offset // size, step_stride, row_stride, shape[-1])


def views(arrays: Sequence[DeviceArray], forms: Sequence[Form]) -> list[View]:
    return [view(array, form.time_axis, form.batch_axis) for array, form in zip(arrays, forms, strict=False)]


def empty(queue: Queue, shape: ArrayShape, dtype: np.dtype[Any]) -> DeviceArray:
    """Make a device array by copying a cached one, since PyOpenCL takes as long to check a shape as to launch."""
    buffer = queue.allocate(dtype, *shape)
    if (pattern := queue.patterns.get((shape, dtype))) is None:
        if len(queue.patterns) == MOST_PATTERNS:
            queue.patterns.clear()
        pattern = DeviceArray(queue.commands, shape, dtype, allocator=queue.allocator, data=False)
        queue.patterns[shape, dtype] = pattern
    array = pattern.with_queue(queue.commands)
    array.base_data, array.events = buffer, []
    return array


def to_device(queue: Queue, array: Any) -> Any:
    """Return an array as one that the call being queued can safely use on the device. None stays None."""
    if array is None:
        return None
    if not isinstance(array, np.ndarray):
        _adopt(queue, array)
        return array
    result = empty(queue, array.shape, array.dtype)
    if array.nbytes > LARGEST_STAGED_BYTES:
        cl.enqueue_copy(queue.commands, result.base_data, np.ascontiguousarray(array))
    elif array.size:  # from a private copy, so as not to wait for the queue to drain
        queue.borrow(cl.enqueue_copy(queue.commands, result.base_data, array.copy(), is_blocking=False))
    return result


def _adopt(queue: Queue, array: DeviceArray) -> None:
    """Wait for other queues that may be writing the array, and keep another pool from reusing it while we read it."""
    if foreign := [event for event in array.events if event.command_queue != queue.commands]:
        for other in {event.command_queue for event in foreign} - {None}:
            other.flush()
        cl.enqueue_barrier(queue.commands, foreign)
    if array.allocator is not queue.allocator and isinstance(array.base_data, PooledBuffer):
        queue.borrow(array.base_data)

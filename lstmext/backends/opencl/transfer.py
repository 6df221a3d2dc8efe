"""PyOpenCL's arrays: which of them the kernels can use where they lie, and making new ones."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray
from pyopencl.tools import PooledBuffer

from lstmext.arrays import on_device
from lstmext.backends.opencl.device import View
from lstmext.backends.opencl.queues import Queue, queue_for
from lstmext.backends.signature import Shape
from lstmext.errors import InputError

__all__ = ["DeviceArray"]

MOST_PATTERNS = 64
LARGEST_STAGED_BYTES = 1 << 20


def queue_of(x: DeviceArray) -> Queue:
    if x.queue is None:
        raise InputError("x has no queue to run on; pass x.with_queue(queue)")
    if x.queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise InputError("x has an out-of-order queue; pass x.with_queue(queue) with an ordinary one")
    return queue_for(x.queue)


def is_ready(array: Any, queue: Queue, dtype: np.dtype[Any]) -> bool:
    """Whether it is in the queue's context, in the model's type, with contiguous vectors."""
    if not on_device(array) or array.dtype != dtype or array.context != queue.device.context or not array.shape:
        return False
    aligned = not any(size % dtype.itemsize for size in (array.offset, *array.strides))
    return aligned and (array.shape[-1] == 1 or array.strides[-1] == dtype.itemsize or not array.size)


def check_together(x: Any, out: Any) -> None:
    if out is not None and (x.context if on_device(x) else None) != (out.context if on_device(out) else None):
        raise InputError("x and out must both be NumPy arrays, or both be PyOpenCL arrays of one context")


def view(array: DeviceArray, step_axis: int | None, row_axis: int | None) -> View:
    size = array.dtype.itemsize
    step_stride, row_stride = (0 if axis is None else array.strides[axis] // size for axis in (step_axis, row_axis))
    return View(array.base_data, array.offset // size, step_stride, row_stride, array.shape[-1])


def empty(queue: Queue, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
    """A copy of a pattern that has no memory, because PyOpenCL takes as long to check a shape as to launch a kernel."""
    buffer = queue.allocate(dtype, *shape)
    if (shape, dtype) not in queue.patterns:
        if len(queue.patterns) == MOST_PATTERNS:
            queue.patterns.clear()
        queue.patterns[shape, dtype] = DeviceArray(queue.commands, shape, dtype, allocator=queue.allocator, data=False)
    array = queue.patterns[shape, dtype].with_queue(queue.commands)
    array.base_data, array.events = buffer, []
    return array


def to_device(queue: Queue, array: Any) -> Any:
    """An array, or None, made safe to use in the call that is being queued."""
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
    """Another queue may still be writing it, and another pool must not reuse it while we read it."""
    if foreign := [event for event in array.events if event.command_queue != queue.commands]:
        for other in {event.command_queue for event in foreign} - {None}:
            other.flush()
        cl.enqueue_barrier(queue.commands, foreign)
    if array.allocator is not queue.allocator and isinstance(array.base_data, PooledBuffer):
        queue.borrow(array.base_data)

"""PyOpenCL's arrays: which of them the kernels can use where they lie, and making new ones."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from lstmext.arrays import on_device
from lstmext.errors import InputError
from lstmext.opencl.device import Queue, View, queue_for
from lstmext.signature import Shape

__all__ = ["DeviceArray"]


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
    buffer, array = queue.allocate(dtype, *shape), _pattern(queue, shape, dtype).with_queue(queue.commands)
    array.base_data, array.events = buffer, []
    return array


@lru_cache(32)
def _pattern(queue: Queue, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
    """An array with no memory. Copying it is ten times as fast as having PyOpenCL check a shape again."""
    return DeviceArray(queue.commands, shape, dtype, data=False)


def to_device(queue: Queue, array: Any) -> Any:
    """Anything but a NumPy array is returned as it is."""
    if not isinstance(array, np.ndarray):
        return array
    result = empty(queue, array.shape, array.dtype)
    if array.size:
        cl.enqueue_copy(queue.commands, result.base_data, np.ascontiguousarray(array))
    return result


def wait_for(queue: Queue, *arrays: DeviceArray | None) -> None:
    """They may still be being written, on another queue."""
    events = (event for array in arrays if array is not None for event in array.events)
    if foreign := [event for event in events if event.command_queue != queue.commands]:
        cl.enqueue_barrier(queue.commands, foreign)

"""A device's compiled kernels, and a queue's memory and launches."""

from __future__ import annotations

import math
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl import cltypes
from pyopencl.tools import ImmediateAllocator, MemoryPool

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.opencl.programs import Program
from lstmext.opencl.tuning import Limits

Buffer = Any  # PyOpenCL has several kinds, and None is the null pointer

MOST_SPARE_BYTES = 1 << 30  # that a queue keeps for later calls
_LAYOUT = struct.Struct("4q")
_ARGUMENT_TYPES = {int: np.int64, bytes: cltypes.long4}
_first_process = os.getpid()


def refuse_forked_child() -> None:
    if os.getpid() != _first_process:
        raise ModelError(
            "OpenCL drivers hang in a child that was forked after they were loaded; start it with spawn or forkserver"
        )


class View(NamedTuple):
    """Step t of row b is the `width` elements at offset + t * step_stride + b * row_stride.

    In a state, the steps are the cells.
    """

    buffer: Buffer
    offset: int
    step_stride: int
    row_stride: int
    width: int

    def columns(self, first: int, width: int) -> View:
        return View(self.buffer, self.offset + first, self.step_stride, self.row_stride, width)

    def from_step(self, step: int, backward: bool = False) -> View:
        stride = -self.step_stride if backward else self.step_stride
        return View(self.buffer, self.offset + step * self.step_stride, stride, self.row_stride, self.width)


NOWHERE = View(None, 0, 0, 0, 0)


class Kernel:
    def __init__(self, handle: cl.Kernel) -> None:
        self._handle, self._types_declared = handle, False

    def bind(self, *arguments: View | int | Buffer) -> cl.Kernel:
        values: list[Any] = []
        for argument in arguments:
            values += (argument.buffer, _LAYOUT.pack(*argument[1:])) if type(argument) is View else (argument,)
        if not self._types_declared:  # left to guess them, PyOpenCL takes longer than a launch does
            self._handle.set_scalar_arg_dtypes([_ARGUMENT_TYPES.get(type(value)) for value in values])
            self._types_declared = True
        self._handle.set_args(*values)
        return self._handle


class Device:
    """A device in one context. A kernel holds its arguments, so `lock` covers setting them and launching it."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self.context, self.name, self._device = context, device.name.strip(), device
        self.has_float64 = bool(device.double_fp_config)
        self.memory, self.largest_buffer = device.global_mem_size, device.max_mem_alloc_size
        self.limits = Limits.of(device)
        self.lock = threading.RLock()
        self.kernels = lru_cache(1024)(self._build)

    def _build(self, program: Program) -> dict[str, Kernel]:
        with self.lock, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers write a log for every build
            built = cl.Program(self.context, program.source()).build(["-w"], [self._device])
            return {kernel.function_name: Kernel(kernel) for kernel in built.all_kernels()}

    def check_room(self, size: int, limit: int, what: str) -> None:
        if size > limit:
            raise MemoryError(f"{what} would take {size:,} bytes, but {self.name} allows {limit:,}")

    def constant(self, array: Array) -> Buffer:
        self.check_room(array.nbytes, self.largest_buffer, "one stage's weights")
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=np.ascontiguousarray(array))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn the driver's errors into ours."""
        try:
            yield
        except cl.MemoryError as cause:
            raise MemoryError(f"{self.name} is out of memory; try a smaller batch ({cause})") from cause
        except cl.Error as cause:
            raise ModelError(f"OpenCL failed on {self.name}: {cause}") from cause


class Queue:
    """Commands run in order, so a buffer can go back to the pool as soon as its last use is queued."""

    def __init__(self, commands: cl.CommandQueue) -> None:
        self.commands, self.device = commands, _device_in(commands.context, commands.device)
        self.pool = MemoryPool(ImmediateAllocator(commands), 2)

    def allocate(self, dtype: np.dtype[Any], *shape: int) -> Buffer:
        size = math.prod(shape) * dtype.itemsize
        self.device.check_room(size, self.device.largest_buffer, "one of this call's arrays")
        if size > self.device.largest_buffer // 2:  # the pool would round it up, maybe past the limit
            return ImmediateAllocator(self.commands)(size)
        return self.pool(size) if size else None

    def sequence(self, dtype: np.dtype[Any], steps: int, batch: int, width: int) -> View:
        return View(self.allocate(dtype, steps, batch, width), 0, batch * width, width, width)

    def trim(self) -> None:
        if self.pool.managed_bytes - self.pool.active_bytes > min(MOST_SPARE_BYTES, self.device.memory // 4):
            self.pool.free_held()

    def launch(self, program: Program, name: str, groups: int, *arguments: View | int | Buffer) -> None:
        if groups:
            kernel = self.device.kernels(program)[name].bind(*arguments)
            cl.enqueue_nd_range_kernel(self.commands, kernel, (groups * program.group,), (program.group,))

    def repeat(self, program: Program, groups: dict[str, int], rounds: int, *arguments: View | int | Buffer) -> None:
        """Launch the named kernels in turn, round after round. The global offset is the round's number."""
        kernels, group = self.device.kernels(program), (program.group,)
        launches = [(kernels[name].bind(*arguments), (count * program.group,)) for name, count in groups.items()]
        for count in range(rounds):
            for kernel, size in launches:
                cl.enqueue_nd_range_kernel(self.commands, kernel, size, group, (count,))


_device_in = lru_cache(8)(Device)
queue_for = lru_cache(8)(Queue)

"""A device: its compiled kernels, their arguments, and its errors."""

from __future__ import annotations

import os
import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl import cltypes

from lstmext.arrays import Array
from lstmext.backends.opencl.programs import Variant
from lstmext.backends.opencl.tuning import DENSE_SIDE, Limits
from lstmext.errors import ModelError

Memory = Any  # PyOpenCL has several kinds, and None is the null pointer

_LONG4 = struct.Struct("4q")
_ARGUMENT_TYPES = {int: np.int64, bytes: cltypes.long4, np.float32: np.float32, np.float64: np.float64}
_first_process = os.getpid()


def is_forked_child() -> bool:
    return os.getpid() != _first_process


def refuse_forked_child() -> None:
    if is_forked_child():
        raise ModelError(
            "OpenCL drivers hang in a child that was forked after they were loaded; start it with spawn or forkserver"
        )


@contextmanager
def reporting(device_name: str) -> Iterator[None]:
    """Turn the driver's errors into ours."""
    try:
        yield
    except cl.MemoryError as cause:
        raise MemoryError(f"{device_name} is out of memory; try a smaller batch ({cause})") from cause
    except cl.Error as cause:
        raise ModelError(f"OpenCL failed on {device_name}: {cause}") from cause


class View(NamedTuple):
    """Step t of row b is the `width` elements at offset + t * step_stride + b * row_stride.

    In a state, the steps are the cells. One step alone has a step_stride of zero, and so serves for every step.
    """

    buffer: Memory
    offset: int
    step_stride: int
    row_stride: int
    width: int

    def columns(self, first: int, width: int) -> View:
        if not first and width == self.width:
            return self
        return View(self.buffer, self.offset + first, self.step_stride, self.row_stride, width)

    def from_step(self, step: int, backward: bool = False) -> View:
        if not (step or backward):
            return self
        stride = -self.step_stride if backward else self.step_stride
        return View(self.buffer, self.offset + step * self.step_stride, stride, self.row_stride, self.width)


NOWHERE = View(None, 0, 0, 0, 0)


class Kernel:
    def __init__(self, handle: cl.Kernel, device: cl.Device) -> None:
        self._handle, self._types_declared = handle, False
        self.largest_group: int = handle.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)

    def bind(self, *arguments: object) -> cl.Kernel:
        """Set the arguments. Each is a View, Memory, an int, four ints, or a NumPy number of the model's type."""
        values: list[Any] = []
        for argument in arguments:
            if type(argument) is View:
                values += argument.buffer, _LONG4.pack(*argument[1:])
            else:
                values.append(_LONG4.pack(*argument) if type(argument) is tuple else argument)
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
        self._most = lru_cache(1024)(self._largest_group)

    def _build(self, variant: Variant) -> dict[str, Kernel]:
        with self.lock, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers write a log for every build
            built = cl.Program(self.context, variant.source()).build(["-w"], [self._device])
            return {kernel.function_name: Kernel(kernel, self._device) for kernel in built.all_kernels()}

    def _largest_group(self, variant: Variant) -> int:
        return min(kernel.largest_group for kernel in self.kernels(variant).values())

    def fit(self, choose: Callable[[Limits], Variant]) -> Variant:
        """Call `choose` with ever smaller limits until its variant's kernels can run, and return that last variant.

        A kernel's registers may allow it a smaller work-group than the device's, which is known only once it is built.
        """
        limits = self.limits
        while (most := self._most(variant := choose(limits))) < variant.group:
            if most < DENSE_SIDE:
                raise ModelError(
                    f"{self.name} runs the {variant.files[-1]} kernels in work-groups of at most {most}, "
                    f"and {DENSE_SIDE} is the smallest that they use"
                )
            limits = limits.at_most(most)
        return variant

    def check_room(self, size: int, limit: int, what: str) -> None:
        if size > limit:
            raise MemoryError(f"{what} would take {size:,} bytes, but {self.name} allows {limit:,}")

    def constant(self, array: Array) -> Memory:
        self.check_room(array.nbytes, self.largest_buffer, "one stage's weights")
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=np.ascontiguousarray(array))


device_in = lru_cache(8)(Device)

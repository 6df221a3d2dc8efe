"""A command queue's memory and launches."""

from __future__ import annotations

import math
from collections import deque
from functools import lru_cache
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from lstmext.backends.opencl.device import Memory, View, device_in
from lstmext.backends.opencl.programs import Variant

MOST_SPARE_BYTES = 1 << 30  # a queue keeps no more than this for later calls


class Queue:
    """Commands run in order, so a buffer can go back to the pool as soon as its last use is queued."""

    def __init__(self, commands: cl.CommandQueue) -> None:
        self.commands, self.device = commands, device_in(commands.context, commands.device)
        self.allocator = ImmediateAllocator(commands)
        self.pool = MemoryPool(self.allocator, 2)
        self.patterns: dict[object, Any] = {}  # for transfer.empty
        self._borrowed: list[object] = []
        self._in_flight: deque[tuple[cl.Event, list[object]]] = deque()

    def allocate(self, dtype: np.dtype[Any], *shape: int) -> Memory:
        size = math.prod(shape) * dtype.itemsize
        self.device.check_room(size, self.device.largest_buffer, "one of this call's arrays")
        if size > self.device.largest_buffer // 2:  # the pool would round it up, maybe past the limit
            return self.allocator(size)
        return self.pool(size) if size else None

    def sequence(self, dtype: np.dtype[Any], steps: int, batch: int, width: int) -> View:
        return View(self.allocate(dtype, steps, batch, width), 0, batch * width * (steps > 1), width, width)

    def borrow(self, thing: object) -> None:
        """Keep an object alive until the device has finished the call that is being queued."""
        self._borrowed.append(thing)

    def end_call(self) -> cl.Event:
        done = cl.enqueue_marker(self.commands)
        self.commands.flush()
        if self._borrowed:
            self._in_flight.append((done, self._borrowed))
            self._borrowed = []
        self.tidy()
        return done

    def tidy(self) -> None:
        complete = cl.command_execution_status.COMPLETE  # errors are below it
        while self._in_flight and self._in_flight[0][0].command_execution_status <= complete:
            self._in_flight.popleft()
        if self.pool.managed_bytes - self.pool.active_bytes > min(MOST_SPARE_BYTES, self.device.memory // 4):
            self.pool.free_held()

    def launch(self, variant: Variant, name: str, groups: int, *arguments: object) -> None:
        if groups:
            kernel = self.device.kernels(variant)[name].bind(*arguments)
            cl.enqueue_nd_range_kernel(self.commands, kernel, (groups * variant.group,), (variant.group,))

    def repeat(self, variant: Variant, groups: dict[str, int], rounds: int, *arguments: object) -> None:
        """Launch the named kernels in turn, round after round. The global offset is the round's number."""
        kernels, group = self.device.kernels(variant), (variant.group,)
        launches = [(kernels[name].bind(*arguments), (count * variant.group,)) for name, count in groups.items()]
        for count in range(rounds):
            for kernel, size in launches:
                cl.enqueue_nd_range_kernel(self.commands, kernel, size, group, (count,))


queue_for = lru_cache(4)(Queue)

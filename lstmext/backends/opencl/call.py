"""What the launches of one call share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.layouts import Layout
from lstmext.backends.opencl import transfer
from lstmext.backends.opencl.device import NOWHERE, Memory, View
from lstmext.backends.opencl.programs import Variant, specialise
from lstmext.backends.opencl.queues import Queue
from lstmext.backends.opencl.tuning import divide_up
from lstmext.ir.clocks import Clock
from lstmext.ir.program import Buffer, Part, Write


class Clocks:
    """How many steps each clock has."""

    def __init__(self, queue: Queue, layout: Layout, lengths: Sequence[Array | None]) -> None:
        self._queue, self.layout, self._lengths = queue, layout, lengths
        self._sent: dict[Clock, Memory] = {}

    def steps(self, clock: Clock) -> int:
        return int(self.layout.count(clock))  # a kernel's argument types follow Python's, and a shape may hold NumPy's

    def lengths(self, clock: Clock) -> Memory:
        """Return each row's steps, or None if every row has them all."""
        if not self._lengths:
            return None
        if clock not in self._sent:
            count = self.layout.count(clock, self._lengths)
            is_ragged = isinstance(count, np.ndarray)
            self._sent[clock] = transfer.to_device(self._queue, count).base_data if is_ragged else None
        return self._sent[clock]


@dataclass(slots=True)
class Whole:
    """What the pieces of a long call share. Most calls are one piece."""

    clocks: Clocks
    kept_steps: dict[Write, View] = field(default_factory=dict)  # rows may have ended in an earlier piece


@dataclass(slots=True)
class DeviceCall:
    queue: Queue
    dtype: np.dtype[Any]
    batch: int
    clocks: Clocks
    whole: Whole
    h0: View
    c0: View
    memory0: View
    h: View
    c: View
    memory: View
    homes: Mapping[Buffer, Part] = field(default_factory=dict)
    views: dict[Buffer, View] = field(default_factory=dict)  # of the buffers that have memory now

    def view(self, part: Part | None) -> View:
        if part is None:
            return NOWHERE
        buffer, column, width = part
        if home := self.homes.get(buffer):
            buffer, column = home.buffer, home.column + column
        return self.views.get(buffer, NOWHERE).columns(column, width)

    def sequence(self, steps: int, width: int) -> View:
        return self.queue.sequence(self.dtype, steps, self.batch, width)

    def each_element(self, name: str, steps: int, out: View, *arguments: object) -> None:
        """Launch a kernel of elementwise.cl."""
        variant = self.queue.device.fit(lambda limits: _elementwise(self.dtype, limits.group))
        groups = divide_up(steps * self.batch * out.width, variant.group)
        self.queue.launch(variant, name, groups, steps, self.batch, out, *arguments)


@cache
def _elementwise(dtype: np.dtype[Any], group: int) -> Variant:
    return specialise("elementwise", dtype, group)

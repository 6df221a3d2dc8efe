"""The stages that treat each step alone, with their weights on a device."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.opencl.device import Buffer, Device, View
from lstmext.backends.opencl.programs import Program, specialise
from lstmext.backends.opencl.queues import Queue
from lstmext.backends.opencl.tuning import Limits, dense_tile, divide_up
from lstmext.ir.spec import ELEMENTWISE_FUNCTIONS, Activation, Merge

SOFTMAX_GROUP = 32  # most heads are narrow
_MERGES = ("sum", "multiply", "average")  # as in elementwise.cl


@dataclass
class Call:
    """What the stages of one call share. Pooling changes the steps and the lengths."""

    queue: Queue
    dtype: np.dtype[Any]
    steps: int
    batch: int
    lengths: Buffer
    h0: View
    c0: View
    h: View
    c: View

    def sequence(self, width: int) -> View:
        return self.queue.sequence(self.dtype, self.steps, self.batch, width)

    def each_element(
        self, name: str, steps: int, out: View, *arguments: View | int | Buffer, program: Program | None = None
    ) -> None:
        """Launch a kernel of elementwise.cl."""
        program = program or self.queue.device.fit(lambda limits: _elementwise(self.dtype, limits.group))
        groups = divide_up(steps * self.batch * out.width, program.group)
        self.queue.launch(program, name, groups, steps, self.batch, out, *arguments)

    def merge(self, mode: Merge, out: View, first: View, second: View) -> None:
        self.each_element("merge", self.steps, out, first, second, _MERGES.index(mode))


@cache
def _elementwise(dtype: np.dtype[Any], group: int) -> Program:
    return specialise("elementwise", dtype, group)


@cache
def _dense(dtype: np.dtype[Any], group: int, rows_each: int) -> Program:
    return specialise("dense", dtype, group, ROWS_EACH=rows_each)


class DenseStage:
    def __init__(self, device: Device, packed: Array) -> None:
        self._weights = device.constant(packed)

    def __call__(self, call: Call, source: View, target: View, steps: int | None = None) -> None:
        steps = call.steps if steps is None else steps
        rows, groups = steps * call.batch, 0

        def choose(limits: Limits) -> Program:
            nonlocal groups
            rows_each, groups = dense_tile(limits, rows, target.width)
            return _dense(call.dtype, limits.group, rows_each)

        program = call.queue.device.fit(choose)
        call.queue.launch(program, "dense", groups, steps, call.batch, source, target, self._weights)


class EmbeddingStage:
    def __init__(self, device: Device, table: Array) -> None:
        self._table = device.constant(table)

    def __call__(self, call: Call, source: View, target: View) -> None:
        call.each_element("embed", call.steps, target, source, self._table)


class ActivationStage:
    def __init__(self, device: Device, activation: Activation, dtype: np.dtype[Any]) -> None:
        self._elementwise = activation.function in ELEMENTWISE_FUNCTIONS

        def choose(limits: Limits) -> Program:
            if self._elementwise:
                return specialise("elementwise", dtype, limits.group, ACTIVATION=activation)
            logarithm = activation.function == "log_softmax"
            return specialise("softmax", dtype, min(limits.group, SOFTMAX_GROUP), LOGARITHM=logarithm)

        self._program = device.fit(choose)

    def __call__(self, call: Call, source: View, target: View) -> None:
        if self._elementwise:
            call.each_element("apply", call.steps, target, source, program=self._program)
        else:
            call.queue.launch(self._program, "softmax", call.steps * call.batch, call.batch, target, source)

"""A model's stages on one device."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.opencl.device import NOWHERE, Device, View
from lstmext.backends.opencl.packing import pack_dense
from lstmext.backends.opencl.recurrent import RecurrentStage
from lstmext.backends.opencl.stages import ActivationStage, Call, DenseStage, EmbeddingStage
from lstmext.backends.opencl.tuning import DENSE_SIDE
from lstmext.errors import ModelError
from lstmext.ir.spec import Activation, Dense, Embedding, Pooling, Recurrent, Spec, width_given
from lstmext.ir.summary import parameter_count

Run = Callable[[Call, View, View], None]


class Chain:
    def __init__(self, spec: Spec, device: Device) -> None:
        dtype = np.dtype(spec.dtype)
        if dtype == np.float64 and not device.has_float64:
            raise ModelError(f"{device.name} has no float64; load the model with dtype='float32', or on the CPU")
        if device.limits.group < DENSE_SIDE:
            raise ModelError(f"{device.name} has no work-groups of {DENSE_SIDE}, the smallest that the kernels use")
        device.check_room(parameter_count(spec) * dtype.itemsize, device.memory, "the weights")

        self._body, self._pooled, self._final = spec.head_start, spec.pooled, Pooling("final") in spec.stages
        self._stages: list[tuple[Run, int]] = []  # in running order, with the widths that they give
        width, cells = spec.input_size, 0
        run: Run
        for stage in (spec.stages[index] for index in spec.running_order):
            match stage:
                case Embedding():
                    run = EmbeddingStage(device, stage.table)
                case Dense():
                    run = DenseStage(device, pack_dense(stage.weights.T, stage.bias))
                case Activation():
                    run = ActivationStage(device, stage, dtype)
                case Recurrent():
                    run = top = RecurrentStage(device, stage, cells)
                    cells += len(stage.cells)
                case Pooling():
                    run = top.keep_final if self._final else _keep_last
            width = width_given(stage) or width
            self._stages.append((run, width))

    def run(self, call: Call, x: View, y: View | None, profile: Array | None) -> None:
        """Queue the call. Without y, only the state is made."""
        stages = self._stages if y else self._stages[: self._body]
        source = x
        for place, (stage, width) in enumerate(stages, 1):
            start = time.perf_counter_ns()
            if place == self._body and (self._final or not y):
                target = NOWHERE
            elif y and place == len(stages):
                target = y
            else:
                steps = 1 if self._pooled and place > self._body else call.steps
                target = call.queue.sequence(call.dtype, steps, call.batch, width)
            stage(call, source, target)
            source = target
            if profile is not None:
                call.queue.commands.finish()
                profile[place - 1] += time.perf_counter_ns() - start
        if y and call.lengths is not None:
            call.each_element("zero_padding", call.steps, y, call.lengths)


def _keep_last(call: Call, source: View, target: View) -> None:
    call.each_element("keep_last", 1, target, source, call.lengths, call.steps)
    call.steps = 1

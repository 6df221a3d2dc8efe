"""Takes a long x to the device a piece at a time, so that T has no limit for a program that never looks ahead."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.layouts import Form, Layout
from lstmext.backends.opencl import tuning
from lstmext.backends.signature import Signature
from lstmext.ir.clocks import ONCE
from lstmext.ir.program import Program


class Arguments(NamedTuple):
    """A call's checked arguments. Each array is NumPy's, or one that the kernels can use where it lies."""

    layout: Layout
    x: Sequence[Any]
    lengths: Sequence[Array | None]  # empty if none were given
    state: Sequence[Any]  # h, c and the memory, each of which may be None


RunPiece = Callable[[Arguments], tuple[list[Any], list[Any]]]  # gives each y and the state, on the device


def widest_step(program: Program) -> int:
    parts = (part for one in program.passes for op in one.ops for _, part in op.parts())
    return max((part.buffer.width for part in parts if part.buffer.clock != ONCE), default=1)


def run_from_the_host(
    run: RunPiece, signature: Signature, widest: int, batch_first: bool, given: Arguments
) -> tuple[list[Array], list[Array]]:
    layout, (h, c, memory) = given.layout, given.state
    most = max(1, tuning.RUN_BYTES // (max(1, layout.rows) * widest * signature.dtype.itemsize))
    if signature.program.looks_ahead or max(layout.steps) <= most:
        y, state = run(given)
        return [part.get() for part in y], [part.get() for part in state]

    wholes: list[Array] = []
    state = [h, c, signature.default_memory(layout.rows) if memory is None else memory]
    for start in range(0, max(layout.steps), most):
        x = [part[_steps(form, start, most)] for part, form in zip(given.x, layout.x, strict=True)]
        lengths = [None if ends is None else np.clip(ends - start, 0, most) for ends in given.lengths]
        piece = signature.layout(tuple(part.shape for part in x), batch_first)
        y, state = run(Arguments(piece, x, lengths, (*state, None)[:3]))
        wholes = wholes or [np.empty(form.shape, signature.dtype) for form in layout.y[: len(y)]]
        for whole, form, part in zip(wholes, layout.y, y, strict=False):
            whole[_steps(form, start, most)] = part.get()
    return wholes, [part.get() for part in state[: 2 + (memory is not None)]]


def _steps(form: Form, start: int, count: int) -> tuple[slice, ...]:
    """Return the index of `count` steps from `start`. A vector has no steps, so its index takes all of it."""
    return () if form.time_axis is None else (slice(None),) * form.time_axis + (slice(start, start + count),)

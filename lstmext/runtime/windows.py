"""Runs windows of long sequences, each as a row of its own, some rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lstmext.arrays import Array
from lstmext.backends.layouts import Layout
from lstmext.runtime.core import Core

VALUES_IN_A_PIECE = 1 << 22  # these take some 16 MB, and hold enough rows to keep every core busy


class SlidingWindows:
    """The windows of `xs`, which holds each input's steps. They end at the steps `ends`, which must rise.

    An input that is a vector has some rows instead, and `owners` says which of those each window takes.
    """

    def __init__(self, core: Core, xs: Sequence[Array], window: int, ends: Array, owners: Array) -> None:
        self.core, self.xs, self.window, self.ends, self._owners = core, xs, window, ends, owners
        self._timed = [one.port.kind != "vector" for one in core.program.inputs]

    @property
    def layout(self) -> Layout:
        """Return the shapes of a call on all the windows at once."""
        pairs = zip(self.xs, self._timed, strict=True)
        shapes = tuple((len(self.ends), *[self.window] * timed, *x.shape[1:]) for x, timed in pairs)
        return self.core.signature.layout(shapes, True)

    def batches(self) -> Iterator[tuple[slice, list[Array]]]:
        """Yield the places of some windows at a time, with their batch-first inputs."""
        count, step = len(self.ends), self._rows_in_a_piece()
        for rows in (slice(first, min(first + step, count)) for first in range(0, count, step)):
            yield rows, [self._cut(number, rows) for number in range(len(self.xs))]

    def _cut(self, number: int, rows: slice) -> Array:
        """Return one input's windows, as a view if they are evenly spaced. Each step is converted only once."""
        x, ends = self.xs[number], self.ends[rows]
        if not self._timed[number]:
            return np.asarray(x[self._owners[rows]])
        span = self.core.signature.convert_input(number, x[ends[0] + 1 - self.window : ends[-1] + 1])
        views, hops = np.moveaxis(sliding_window_view(span, self.window, axis=0), -1, 1), np.diff(ends)
        if hops.size and (hops != hops[0]).any():
            return np.ascontiguousarray(views[ends - ends[0]])
        return views[:: hops[0] if hops.size else 1]

    def _rows_in_a_piece(self) -> int:
        program = self.core.program
        stored = [value.width for value in self.core.spec.values] if program.looks_ahead else []
        ends = [one.port.width for one in program.outputs if one.port.kind != "vector"]
        inputs = sum(one.port.width for one in program.inputs)
        hop = int(self.ends[-1] - self.ends[0]) // len(self.ends) + 1 if len(self.ends) else 1
        per_step = 2 * max(stored, default=0) + sum(ends) + inputs
        per_row = 2 * (program.cells * sum(program.state_widths) + program.memory.size) + hop * inputs
        return max(1, VALUES_IN_A_PIECE // (self.window * per_step + per_row))

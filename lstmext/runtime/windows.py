"""Runs every window of one long sequence as a row of its own, some rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lstmext.arguments import whole_number
from lstmext.arrays import Array
from lstmext.backends.signature import alone_or_all, each_output
from lstmext.errors import InputError, listed
from lstmext.runtime.core import Core
from lstmext.runtime.series import check_is_one_sequence

VALUES_IN_A_PIECE = 1 << 22  # enough rows to keep every core busy, in some 16 MB


class Windows:
    """`xs` are the inputs without a batch axis. A vector among them goes with every window."""

    def __init__(self, core: Core, xs: Sequence[Array], window: Any, hop: Any) -> None:
        self.core, self.xs = core, xs
        self.window, self.hop = whole_number("window", window, 1), whole_number("hop", hop, 1)
        self._timed = [one.port.kind != "vector" for one in core.program.inputs]
        check_is_one_sequence(core, xs, ". Windows are cut from that, or from each of a list")
        counts = {len(x) for x, timed in zip(xs, self._timed, strict=True) if timed}
        if len(counts) != 1:
            raise InputError(f"windows need sequences of one length, but x has {listed(sorted(counts)) or 'none'}")
        if (steps := counts.pop()) < self.window:
            raise InputError(f"there are {steps} steps, which is too few for a window of {self.window}")
        self.last_steps = range(self.window - 1, steps, self.hop)
        rows, pairs = len(self.last_steps), zip(xs, self._timed, strict=True)
        shapes = tuple((rows, self.window, *x.shape[1:]) if timed else (rows, *x.shape) for x, timed in pairs)
        self.layout = core.signature.layout(shapes, True)  # of all the windows

    def pieces(self, outs: Sequence[Array] | None = None, **options: Any) -> Iterator[tuple[Array, ...]]:
        """The outputs of some windows at a time, which are parts of `outs` if those are given."""
        count, step = len(self.last_steps), self._rows_in_a_piece()
        for rows in (slice(first, min(first + step, count)) for first in range(0, count, step)):
            x = alone_or_all([self._cut(number, rows) for number in range(len(self.xs))])
            out = outs and alone_or_all([whole[rows] for whole in outs])
            y, _ = self.core.run(x, batch_first=True, out=out, wants_memory=False, **options)
            yield each_output(y)

    def _cut(self, number: int, rows: slice) -> Array:
        """A view. The steps are converted before they overlap, so each is converted once."""
        x = self.xs[number]
        if not self._timed[number]:
            return np.broadcast_to(x, (rows.stop - rows.start, *x.shape))
        span = x[rows.start * self.hop : (rows.stop - 1) * self.hop + self.window]
        views = sliding_window_view(self.core.signature.convert_input(number, span), self.window, axis=0)
        return np.moveaxis(views[:: self.hop], -1, 1)

    def _rows_in_a_piece(self) -> int:
        program = self.core.program
        stored = [value.width for value in self.core.spec.values] if program.looks_ahead else []
        ends = [one.port.width for one in program.outputs if one.port.kind != "vector"]
        inputs = sum(one.port.width for one in program.inputs)
        per_step = 2 * max(stored, default=0) + sum(ends) + inputs
        per_row = 2 * (program.cells * sum(program.state_widths) + program.memory.size) + self.hop * inputs
        return max(1, VALUES_IN_A_PIECE // (self.window * per_step + per_row))

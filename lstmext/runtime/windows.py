"""Runs windows of long sequences, each as a row of its own, some rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lstmext.arrays import Array
from lstmext.backends.signature import alone_or_all, each_output
from lstmext.records import cached_property
from lstmext.runtime.compiling import SharedFront
from lstmext.runtime.core import Core

VALUES_IN_A_PIECE = 1 << 22  # these take some 16 MB, and hold enough rows to keep every core busy
FEWEST_REPEATED_STEPS = 200  # with fewer, a second call costs more than they do


class SlidingWindows:
    """The windows of `xs`, which holds each input's steps. They end at the steps `ends`, which must rise.

    An input that is a vector has some rows instead, and `owners` says which of those each window takes.
    """

    def __init__(self, core: Core, xs: Sequence[Array], window: int, ends: Array, owners: Array) -> None:
        self.core, self.xs, self.window, self.ends, self._owners = core, xs, window, ends, owners
        self._timed = [one.port.kind != "vector" for one in core.program.inputs]
        shapes = ((len(ends), *[window] * timed, *x.shape[1:]) for x, timed in zip(xs, self._timed, strict=True))
        self.layout = core.signature.layout(tuple(shapes), True)  # of a call on all the windows at once

    def pieces(self) -> Iterator[slice]:
        """Yield the places of as many windows at a time as should run together."""
        count, step = len(self.ends), self._rows_in_a_piece()
        return (slice(first, min(first + step, count)) for first in range(0, count, step))

    def inputs(self, rows: slice) -> list[Array]:
        """Return some windows as batch-first inputs."""
        spans = iter(self._spans(rows))
        return [
            self._cut(next(spans), rows) if timed else np.asarray(x[self._owners[rows]])
            for x, timed in zip(self.xs, self._timed, strict=True)
        ]

    def outputs(self, rows: slice, **options: Any) -> tuple[Array, ...]:
        """Run some windows, and return every output."""
        if not (shared := self._shared_front):
            return self.core.outputs_of(self.inputs(rows), **options)
        options |= {"batch_first": True, "wants_state": False}
        out = options.pop("out", None)
        spans = each_output(shared.front.run(alone_or_all(self._spans(rows)), **options)[0])
        vectors = [x[self._owners[rows]] for x, timed in zip(self.xs, self._timed, strict=True) if not timed]
        xs = [*(self._cut(span, rows) for span in spans), *vectors]
        return each_output(shared.back.run(alone_or_all(xs), out=out, **options)[0])

    @property
    def _hop(self) -> int:
        return int(self.ends[-1] - self.ends[0]) // len(self.ends) + 1 if len(self.ends) else 1

    @cached_property
    def _shared_front(self) -> SharedFront | None:
        repeated_steps = len(self.ends) * (self.window - self._hop) - self.window
        if 2 * self._hop > self.window or repeated_steps < FEWEST_REPEATED_STEPS or self.core.observers:
            return None
        return self.core.shared_front

    def _spans(self, rows: slice) -> list[Array]:
        """Return the steps that some windows cover, of each sequence. Each step is converted only once."""
        ends, convert = self.ends[rows], self.core.signature.convert_input
        steps = slice(ends[0] + 1 - self.window, ends[-1] + 1)
        return [convert(number, x[steps]) for number, x in enumerate(self.xs) if self._timed[number]]

    def _cut(self, span: Array, rows: slice) -> Array:
        """Return the windows of a span, as a view if they are evenly spaced. The front may have shortened them."""
        starts = self.ends[rows] - self.ends[rows.start]
        views, hops = np.moveaxis(sliding_window_view(span, len(span) - starts[-1], axis=0), -1, 1), np.diff(starts)
        if hops.size and (hops != hops[0]).any():
            return np.ascontiguousarray(views[starts])
        return views[:: hops[0] if hops.size else 1]

    def _rows_in_a_piece(self) -> int:
        program = self._shared_front.back.signature.program if self._shared_front else self.core.program
        stored = [value.width for value in self.core.spec.values] if program.looks_ahead else []
        ends = [one.port.width for one in program.outputs if one.port.kind != "vector"]
        inputs, given = (sum(one.port.width for one in of.inputs) for of in (program, self.core.program))
        per_step = 2 * max(stored, default=0) + sum(ends) + inputs
        per_row = 2 * (program.cells * sum(program.state_widths) + program.memory.size) + self._hop * given
        return max(1, VALUES_IN_A_PIECE // (self.window * per_step + per_row))

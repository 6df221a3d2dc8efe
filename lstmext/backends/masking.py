"""Keras's masks, kept out of the kernels: the visible steps are packed together and run with lengths."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from lstmext.arrays import Array, State
from lstmext.backends import cpu
from lstmext.backends.cpu import Workspace
from lstmext.ir.checks import prepare
from lstmext.ir.spec import Cell, Recurrent, Spec

if TYPE_CHECKING:
    from lstmext.backends import Engine


class MaskedEngine:
    """An engine whose hidden steps keep the state, and repeat the last output or give that of a zero h."""

    def __init__(self, spec: Spec, make_engine: Callable[[Spec], Engine]) -> None:
        assert spec.masking
        self._engine, self._masking = make_engine(spec), spec.masking
        self.signature = self._engine.signature
        self._reversed = spec.layers[-1].reverse_output
        self._blank = blank_output(spec)
        self._held: Array | None = None

    def for_stream(self, batch: int) -> MaskedEngine:
        """A copy that remembers each row's last output, for a chunk that starts with hidden steps."""
        engine = copy(self)
        engine._held = np.tile(self._blank, (batch, 1)) if self._held is None else self._held.copy()
        return engine

    def forget(self, rows: Array | slice) -> None:
        assert self._held is not None
        self._held[rows] = self._blank

    def run(
        self,
        x: Any,
        state: Any,
        lengths: Any,
        batch_first: bool | None,
        out: Array | None,
        workspace: Workspace | None,
        threads: int | None,
        wants_y: bool,
        profile: Array | None = None,
    ) -> tuple[Array, State]:
        if self._masking.value is None:
            y, final = self._engine.run(x, state, lengths, batch_first, out, workspace, threads, wants_y, profile)
            if wants_y and lengths is not None:
                self._fill_padding(y, lengths, batch_first)
            return y, final
        signature = self.signature
        rows_first = signature.is_batch_first(batch_first)
        x = signature.convert_x(x)
        y_shape, h_shape, _ = signature.output_shapes(x.shape, rows_first)
        if out is not None:
            signature.check_out(out, y_shape)
        batch = h_shape[1:-1]

        def by_row(array: Array) -> Array:
            """A view of the caller's array as (B, T, ...)."""
            return array[None] if not batch else array if rows_first else array.swapaxes(0, 1)

        rows = by_row(x)
        times = np.arange(rows.shape[1])
        ends = (
            np.full(len(rows), len(times)) if lengths is None else signature.convert_lengths(lengths, len(times), batch)
        )
        inside = times < ends[:, None]
        differs = rows != (self._masking.value if signature.tokens else signature.dtype.type(self._masking.value))
        visible = inside & (differs if signature.tokens else differs.any(axis=-1))
        counts = visible.sum(axis=1)

        packed = np.zeros((len(rows), counts.max(initial=0), *signature.features), x.dtype)
        packed[times[: packed.shape[1]] < counts[:, None]] = rows[visible]
        y, final = self._engine.run(
            packed if batch else packed[0], state, counts, True, None, workspace, threads, wants_y, profile
        )
        if not wants_y:
            return y, final
        out = np.empty(y_shape, signature.dtype) if out is None else out
        if signature.pooled:
            out[...] = y
            return out, final
        if self._reversed:
            visible = inside & np.take_along_axis(visible, np.maximum(ends[:, None] - 1 - times, 0), axis=1)
        by_row(out)[...] = self._spread(y if batch else y[None], visible, inside)
        return out, final

    def _fill_padding(self, y: Array, lengths: Any, batch_first: bool | None) -> None:
        rows = y[None] if y.ndim == 2 else y if self.signature.is_batch_first(batch_first) else y.swapaxes(0, 1)
        ends = self.signature.convert_lengths(lengths, rows.shape[1], () if y.ndim == 2 else (len(rows),))
        rows[np.arange(rows.shape[1]) >= ends[:, None]] = self._blank

    def _spread(self, y: Array, visible: Array, inside: Array) -> Array:
        """Put the packed outputs back at their steps, and fill in between."""
        rows = np.arange(len(y))
        earlier = np.tile(self._blank, (len(y), 1)) if self._held is None else self._held
        choices = np.concatenate([earlier[:, None], y], axis=1)
        chosen = visible.cumsum(axis=1)
        if self._masking.output == "zero":
            chosen *= visible
        elif self._held is not None:
            self._held = choices[rows, visible.sum(axis=1)]
        return np.where(inside[..., None], choices[rows[:, None], chosen], 0)


def blank_output(spec: Spec) -> Array:
    """What the head makes of a zero h. It runs behind a cell that always gives zeros."""
    top = spec.layers[-1]
    silent = Cell(
        np.zeros((4, 1)), np.zeros((4, top.output_size)), np.zeros(4), projection=np.zeros((top.output_size, 1))
    )
    head = cpu.make_engine(prepare(Spec((Recurrent((silent,)), *spec.stages[spec.head_start :]), spec.dtype)), "simd")
    return head.run(np.zeros((1, 1)), None, None, None, None, None, 1, True)[0].ravel()

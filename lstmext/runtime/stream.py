"""Runs a model that never looks ahead, a step or a chunk at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lstmext.arguments import integers, whole_number
from lstmext.arrays import Array, State, real_array
from lstmext.backends import Engine
from lstmext.backends.cpu.engine import Stepper
from lstmext.backends.signature import alone_or_all
from lstmext.errors import InputError
from lstmext.runtime.core import Core


class Stream(Stepper):
    """A model and the state of a batch of running sequences. Make one with `LSTM.stream`.

    `_state` is h and c, and then the program's memory if it has any. A call replaces it whole, as its last act.
    """

    __slots__ = ("_batch", "_core")
    _batch: int
    _core: Core
    _engine: Engine

    def __init__(self, *args: object, **options: object) -> None:
        raise TypeError("make a Stream with model.stream()")

    def _with_default_memory(self, state: State) -> tuple[Array, ...]:
        memory = self._core.signature.default_memory(self._batch)
        return state if memory is None else (*state, memory)

    def _adopt(self, state: Sequence[ArrayLike]) -> State:
        """Copy a state, which for one row may lack the batch axis, as the state of a single sequence does."""
        is_pair = isinstance(state, tuple | list) and len(state) == 2
        single = self._batch == 1 and is_pair and real_array("state h", state[0], InputError).ndim == 2
        h, c = self._core.signature.convert_state(state, () if single else (self._batch,))
        return (h[:, None].copy(), c[:, None].copy()) if single else (h.copy(), c.copy())

    def _options(self) -> dict[str, Any]:
        memory = self._state[2] if len(self._state) > 2 else None
        return {"workspace": self._workspace, "threads": self._threads, "memory": memory}

    def _step_as_a_run(self, x_t: Any, out: Any) -> Any:
        """`step`, for an engine that has no path of its own. The state stays wherever the engine leaves it."""
        signature, program = self._core.signature, self._core.program
        inputs = signature.convert_x(x_t, timed=False)
        layout = signature.step_layout(tuple(x.shape for x in inputs), self._batch)
        # The axes that make each array time-major, with a batch.
        x_axes, y_axes = (
            [(None,) * ((not layout.batch) + (one.port.kind != "vector")) for one in ports]
            for ports in (program.inputs, program.outputs)
        )
        x = alone_or_all([part[axes] for part, axes in zip(inputs, x_axes, strict=True)])
        outs = None if out is None else signature.each_out(out, layout)
        views = outs and alone_or_all([part[axes] for part, axes in zip(outs, y_axes, strict=True)])
        y, state = self._engine.run(x, self._state[:2], batch_first=False, out=views, **self._options())
        parts = y if len(y_axes) > 1 else (y,)
        result = alone_or_all(outs or [part[(0,) * len(axes)] for part, axes in zip(parts, y_axes, strict=True)])
        self._state = state
        return result

    def feed(self, chunk: Any, *, lengths: Any = None, out: Any = None) -> Any:
        """Advance over a chunk, shaped as for the model's call, and return its y."""
        core = self._core
        inputs = core.signature.convert_x(chunk)
        layout = core.signature.layout(tuple([x.shape for x in inputs]), core.signature.batch_first)
        if layout.rows != self._batch:
            shape = alone_or_all([x.shape for x in inputs])
            raise InputError(f"a chunk of shape {shape} has {layout.rows} rows, but this stream has {self._batch}")
        if core.may_warn and layout.batch:
            core.warn_of_layout()
        with self._guard:
            state = self._state[:2] if layout.batch else (self._state[0][:, 0], self._state[1][:, 0])
            y, final = core.run(alone_or_all(inputs), state, lengths=lengths, out=out, **self._options())
            self._state = final if layout.batch else (final[0][:, None], final[1][:, None], *final[2:])
        return y

    @property
    def state(self) -> State:
        """A copy of (h, c), each with a batch axis."""
        with self._guard:
            h, c = _copied(self._state[:2])
        return h, c

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Return to the model's default state: every row, or those given by index or by a boolean mask."""
        chosen = slice(None) if rows is None else self._read_rows(rows)
        default = self._with_default_memory(self._core.signature.default_state((self._batch,)))
        with self._guard:
            state = _copied(self._state)
            for part, fresh in zip(state, default, strict=True):
                part[..., chosen, :] = fresh[..., chosen, :]
            self._state = state

    def __copy__(self) -> Stream:
        """A branch: it starts from this stream's state, and then goes its own way."""
        with self._guard:
            state = _copied(self._state)
        branch = open_stream(self._core, self._batch, state[:2], self._threads)
        branch._state = state
        return branch

    def __deepcopy__(self, memo: object) -> Stream:
        return self.__copy__()

    def _read_rows(self, rows: ArrayLike) -> Array:
        given = real_array("rows", rows, InputError)
        if given.dtype == np.bool_ and given.shape == (self._batch,):
            return given
        indices = integers("rows", given).reshape(-1)
        if (wrong := indices[(indices < -self._batch) | (indices >= self._batch)]).size:
            raise InputError(f"rows holds {wrong[0]}, but this stream has rows 0..{self._batch - 1}")
        return indices


def open_stream(core: Core, batch: int, state: Sequence[ArrayLike] | None, threads: int | None) -> Stream:
    core.check_streams()
    stream = Stream.__new__(Stream)
    stream._core, stream._engine, stream._batch = core, core.engine, whole_number("batch", batch, 0)
    stream._threads = None if threads is None else whole_number("threads", threads, 1)
    start = core.signature.default_state((stream._batch,)) if state is None else stream._adopt(state)
    stream._state = stream._with_default_memory(start)
    return stream


def _copied(state: Sequence[Any]) -> tuple[Array, ...]:
    return tuple(real_array("state", part, InputError).copy() for part in state)

"""Runs a model that never looks ahead, a step or a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lstmext.arguments import check_flag, distinct_rows, integers, row_numbers, whole_number
from lstmext.arrays import Array, on_device, real_array
from lstmext.backends import Engine
from lstmext.backends.cpu.engine import Stepper
from lstmext.backends.layouts import check_chunk
from lstmext.backends.signature import alone_or_all, each_output
from lstmext.errors import InputError, ModelError
from lstmext.model import _unpickle_stream as _unpickle  # released pickles look for it here, by this name
from lstmext.runtime.core import Core
from lstmext.state import State, parts_of, state_of


class Stream(Stepper):
    """A model and the state of a batch of running sequences. Make one with `LSTM.stream`.

    `_state` is h and c, and then the program's memory if it has any. They are the stream's own, and
    contiguous. The CPU's engine updates them in place; any other run replaces them, or their rows, as its last act.
    """

    __slots__ = ()
    _core: Core
    _engine: Engine

    def __init__(self, *args: object, **options: object) -> None:
        raise TypeError("make a Stream with model.stream()")

    def _default(self, rows: Array | None = None) -> tuple[Array, ...]:
        """Return the state that these rows, or all rows, hold before their first step."""
        signature, count = self._core.signature, self._batch if rows is None else len(rows)
        stored, memory = signature.stored_state, signature.default_memory(count)
        if rows is not None and stored and stored[0].shape[1] == self._batch:
            start = _taken(stored, rows)
        else:
            start = signature.default_state((self._batch if stored and stored[0].shape[1] > 1 else count,))
        return start if memory is None else (*start, memory)

    def _adopt(self, state: Sequence[ArrayLike]) -> tuple[Array, ...]:
        """Copy a state, which for one row may lack the batch axis, as the state of a single sequence does."""
        signature, is_pair = self._core.signature, isinstance(state, tuple | list) and len(state) == 2
        single = self._batch == 1 and is_pair and real_array("state h", state[0], InputError).ndim == 2
        h, c = signature.convert_state(state, () if single else (self._batch,))
        parts = [h[:, None], c[:, None]] if single else [h, c]
        if signature.program.carries_memory:
            memory = signature.memory_in(state, self._batch)
            parts.append(signature.convert_memory(signature.default_memory(self._batch) if memory is None else memory))
        return _copied(parts)

    def _state_on_the_host(self) -> tuple[Array, ...]:
        if any(map(on_device, self._state)):
            self._state = _copied(self._state)
        return self._state

    def _run(self, run: Callable[..., Any], x: Any, rows: Array | None, has_batch_axis: bool) -> Any:
        """Run from the state, or from some rows of it, leave the state advanced, and return y."""
        h, c, *memory = self._state if rows is None else _taken(self._state_on_the_host(), rows)
        state = state_of([h, c, *memory] if has_batch_axis else [h[:, 0], c[:, 0], *memory])
        y, ended = run(x, state, workspace=self._workspace, threads=self._threads)
        final = parts_of(ended)
        final = final if has_batch_axis else (final[0][:, None], final[1][:, None], *final[2:])
        if rows is None:
            self._state = final
        else:
            self._put(rows, _copied(final))
        return y

    def _step_as_a_run(self, x_t: Any, rows: ArrayLike | None, out: Any) -> Any:
        """Do `step` on an engine that has no path of its own for it. The state stays wherever the engine leaves it."""
        signature, program = self._core.signature, self._core.program
        chosen = None if rows is None else distinct_rows(rows, self._batch)
        inputs = signature.convert_x(x_t, timed=False)
        layout = signature.step_layout(tuple(x.shape for x in inputs), self._batch if chosen is None else len(chosen))
        # These indices add the axes that make each array a time-major batch.
        x_axes, y_axes = (
            [(None,) * ((not layout.batch) + (one.port.kind != "vector")) for one in ports]
            for ports in (program.inputs, program.outputs)
        )
        x = alone_or_all([part[axes] for part, axes in zip(inputs, x_axes, strict=True)])
        outs = None if out is None else signature.each_out(out, layout)
        views = outs and alone_or_all([part[axes] for part, axes in zip(outs, y_axes, strict=True)])

        def run(*arguments: Any, **options: Any) -> tuple[Any, Any]:
            y, final = self._engine.run(*arguments, batch_first=False, out=views, **options)
            parts = zip(each_output(y), y_axes, strict=True)
            return alone_or_all(outs or [part[(0,) * len(axes)] for part, axes in parts]), final

        return self._run(run, x, chosen, True)

    def _feed_as_a_run(
        self, chunk: Any, rows: ArrayLike | None, lengths: Any, batch_first: bool | None, out: Any
    ) -> Any:
        """Do `feed` on an engine that has no path of its own for it, or when there are observers."""
        core = self._core
        chosen = None if rows is None else distinct_rows(rows, self._batch)
        inputs = core.signature.convert_x(chunk)
        layout = core.signature.layout(tuple([x.shape for x in inputs]), check_flag("batch_first", batch_first))
        check_chunk(layout, self._batch if chosen is None else len(chosen), chosen is not None)
        run = partial(core.run, lengths=lengths, batch_first=batch_first, out=out)
        return self._run(run, alone_or_all(inputs), chosen, bool(layout.batch))

    @property
    def state(self) -> State:
        """Give a copy of the state, with a batch axis. Writing to it changes nothing, so assign it back.

        Assigning a plain (h, c) starts a new sequence.
        """
        with self._guard:
            return state_of(_copied(self._state))

    @state.setter
    def state(self, state: Sequence[ArrayLike]) -> None:
        adopted = self._adopt(state)
        with self._guard:
            self._state = adopted

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Return to the model's default state: every row, or those given by index or by a boolean mask."""
        if rows is None:
            default = self._default()
            with self._guard:
                self._state = default
            return
        given = real_array("rows", rows, InputError)
        chosen = row_numbers(given if given.dtype == np.bool_ else integers("rows", given).reshape(-1), self._batch)
        default = self._default(chosen)
        with self._guard:
            self._state_on_the_host()
            self._put(chosen, default)

    def take(self, rows: ArrayLike) -> Stream:
        """Return a new stream of these rows, in this order, with all that they carry. A row may be named many times."""
        chosen = row_numbers(rows, self._batch)
        branch = _without_state(self._core, len(chosen), self._threads)
        with self._guard:
            branch._state = _taken([real_array("state", part, InputError) for part in self._state], chosen)
        return branch

    def __copy__(self) -> Stream:
        """Return a branch, which starts from this stream's state and then goes its own way."""
        return self.take(np.arange(self._batch))

    def __deepcopy__(self, memo: object) -> Stream:
        return self.__copy__()

    def __reduce__(self) -> tuple[Callable[..., Stream], tuple[object, ...]]:
        with self._guard:
            return _unpickle, (self._core, _copied(self._state), self._threads)

    @staticmethod
    def _restored(core: Core, state: Sequence[Array], threads: int | None) -> Stream:
        stream = open_stream(core, state[0].shape[1], state[:2], threads)
        if [part.shape for part in state] != [part.shape for part in stream._state]:
            raise ModelError("this stream was pickled by a version of lstmext that lays its memory out differently")
        stream._put(np.arange(stream._batch), state)
        return stream


def open_stream(core: Core, batch: int, state: Sequence[ArrayLike] | None, threads: int | None) -> Stream:
    if reason := core.program.looks_ahead:
        raise ModelError(f"this model {reason}, so it can't stream; call it on whole sequences")
    batch = whole_number("batch", batch, 0)
    stream = _without_state(core, batch, None if threads is None else whole_number("threads", threads, 1))
    stream._state = stream._default() if state is None else stream._adopt(state)
    return stream


def _without_state(core: Core, batch: int, threads: int | None) -> Stream:
    stream = Stream.__new__(Stream)
    stream._core, stream._engine, stream._batch, stream._threads = core, core.engine, batch, threads
    return stream


def _taken(state: Sequence[Array], rows: Array) -> tuple[Array, ...]:
    return tuple(part.take(rows, axis=-2) for part in state)


def _copied(state: Sequence[Any]) -> tuple[Array, ...]:
    return tuple(real_array("state", part, InputError).copy() for part in state)

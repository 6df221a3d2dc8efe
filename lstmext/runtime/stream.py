"""Runs a model that never looks ahead, a step or a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lstmext.arguments import distinct_rows, integers, row_numbers, whole_number
from lstmext.arrays import Array, State, on_device, real_array
from lstmext.backends import Engine
from lstmext.backends.cpu.engine import Stepper
from lstmext.backends.layouts import check_chunk
from lstmext.backends.signature import alone_or_all
from lstmext.errors import InputError, ModelError
from lstmext.runtime.core import Core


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

    def _with_default_memory(self, state: State) -> tuple[Array, ...]:
        memory = self._core.signature.default_memory(self._batch)
        return state if memory is None else (*state, memory)

    def _adopt(self, state: Sequence[ArrayLike]) -> State:
        """Copy a state, which for one row may lack the batch axis, as the state of a single sequence does."""
        is_pair = isinstance(state, tuple | list) and len(state) == 2
        single = self._batch == 1 and is_pair and real_array("state h", state[0], InputError).ndim == 2
        h, c = self._core.signature.convert_state(state, () if single else (self._batch,))
        return (h[:, None].copy(), c[:, None].copy()) if single else (h.copy(), c.copy())

    def _state_on_the_host(self) -> tuple[Array, ...]:
        if any(map(on_device, self._state)):
            self._state = _copied(self._state)
        return self._state

    def _run(self, run: Callable[..., Any], x: Any, rows: Array | None, has_batch_axis: bool, **options: Any) -> Any:
        """y of a run that starts from the state, or from some rows of it, and leaves it advanced."""
        h, c, *memory = self._state if rows is None else _taken(self._state_on_the_host(), rows)
        state = (h, c) if has_batch_axis else (h[:, 0], c[:, 0])
        y, final = run(
            x, state, memory=next(iter(memory), None), workspace=self._workspace, threads=self._threads, **options
        )
        final = final if has_batch_axis else (final[0][:, None], final[1][:, None], *final[2:])
        if rows is None:
            self._state = final
        else:
            self._put(rows, _copied(final))
        return y

    def _step_as_a_run(self, x_t: Any, rows: ArrayLike | None, out: Any) -> Any:
        """`step`, for an engine that has no path of its own. The state stays wherever the engine leaves it."""
        signature, program = self._core.signature, self._core.program
        chosen = None if rows is None else distinct_rows(rows, self._batch)
        inputs = signature.convert_x(x_t, timed=False)
        layout = signature.step_layout(tuple(x.shape for x in inputs), self._batch if chosen is None else len(chosen))
        # The axes that make each array time-major, with a batch.
        x_axes, y_axes = (
            [(None,) * ((not layout.batch) + (one.port.kind != "vector")) for one in ports]
            for ports in (program.inputs, program.outputs)
        )
        x = alone_or_all([part[axes] for part, axes in zip(inputs, x_axes, strict=True)])
        outs = None if out is None else signature.each_out(out, layout)
        views = outs and alone_or_all([part[axes] for part, axes in zip(outs, y_axes, strict=True)])

        def run(*arguments: Any, **options: Any) -> tuple[Any, Any]:
            y, final = self._engine.run(*arguments, batch_first=False, out=views, **options)
            parts = zip(y if len(y_axes) > 1 else (y,), y_axes, strict=True)
            return alone_or_all(outs or [part[(0,) * len(axes)] for part, axes in parts]), final

        return self._run(run, x, chosen, True)

    def _feed_as_a_run(self, chunk: Any, rows: ArrayLike | None, lengths: Any, out: Any) -> Any:
        """`feed`, for such an engine, and for observers."""
        core = self._core
        chosen = None if rows is None else distinct_rows(rows, self._batch)
        inputs = core.signature.convert_x(chunk)
        layout = core.signature.layout(tuple([x.shape for x in inputs]), core.signature.batch_first)
        check_chunk(layout, self._batch if chosen is None else len(chosen), chosen is not None)
        if layout.batch:
            core.warn_of_layout()
        return self._run(core.run, alone_or_all(inputs), chosen, bool(layout.batch), lengths=lengths, out=out)

    @property
    def state(self) -> State:
        """A copy of (h, c), each with a batch axis. Writing to it changes nothing: assign `stream.state = (h, c)`."""
        with self._guard:
            h, c = _copied(self._state[:2])
        return h, c

    @state.setter
    def state(self, state: Sequence[ArrayLike]) -> None:
        adopted = self._adopt(state)
        with self._guard:
            self._state = (*adopted, *_copied(self._state[2:]))

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Return to the model's default state: every row, or those given by index or by a boolean mask."""
        default = self._with_default_memory(self._core.signature.default_state((self._batch,)))
        if rows is None:
            with self._guard:
                self._state = default
            return
        given = real_array("rows", rows, InputError)
        chosen = row_numbers(given if given.dtype == np.bool_ else integers("rows", given).reshape(-1), self._batch)
        with self._guard:
            self._state_on_the_host()
            self._put(chosen, _taken(default, chosen))

    def take(self, rows: ArrayLike) -> Stream:
        """A new stream of these rows, in this order, with all that they carry. A row may be named many times."""
        chosen = row_numbers(rows, self._batch)
        with self._guard:
            state = _taken([real_array("state", part, InputError) for part in self._state], chosen)
        return _resumed(self._core, state, self._threads)

    def __copy__(self) -> Stream:
        """A branch: it starts from this stream's state, and then goes its own way."""
        return self.take(np.arange(self._batch))

    def __deepcopy__(self, memo: object) -> Stream:
        return self.__copy__()

    def __reduce__(self) -> tuple[Callable[..., Stream], tuple[object, ...]]:
        with self._guard:
            return _unpickle, (self._core, _copied(self._state), self._threads)


def open_stream(core: Core, batch: int, state: Sequence[ArrayLike] | None, threads: int | None) -> Stream:
    core.check_streams()
    batch = whole_number("batch", batch, 0)
    stream = _without_state(core, batch, None if threads is None else whole_number("threads", threads, 1))
    start = core.signature.default_state((batch,)) if state is None else stream._adopt(state)
    stream._state = stream._with_default_memory(start)
    return stream


def _without_state(core: Core, batch: int, threads: int | None) -> Stream:
    stream = Stream.__new__(Stream)
    stream._core, stream._engine, stream._batch, stream._threads = core, core.engine, batch, threads
    return stream


def _resumed(core: Core, state: tuple[Array, ...], threads: int | None) -> Stream:
    stream = _without_state(core, state[0].shape[1], threads)
    stream._state = state
    return stream


def _unpickle(core: Core, state: Sequence[Array], threads: int | None) -> Stream:
    """Pickles name this function."""
    stream = open_stream(core, state[0].shape[1], state[:2], threads)
    if [part.shape for part in state] != [part.shape for part in stream._state]:
        raise ModelError("this stream was pickled by a version of lstmext that lays its memory out differently")
    stream._put(np.arange(stream._batch), state)
    return stream


def _taken(state: Sequence[Array], rows: Array) -> tuple[Array, ...]:
    return tuple(part.take(rows, axis=-2) for part in state)


def _copied(state: Sequence[Any]) -> tuple[Array, ...]:
    return tuple(real_array("state", part, InputError).copy() for part in state)

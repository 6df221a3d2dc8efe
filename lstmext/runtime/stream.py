"""Runs a forward model a step or a chunk at a time."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from lstmext.arrays import Array, State, real_array
from lstmext.backends.cpu.engine import Stepper
from lstmext.backends.masking import MaskedEngine
from lstmext.backends.signature import integers, whole_number
from lstmext.errors import InputError

if TYPE_CHECKING:
    from lstmext.backends import Engine
    from lstmext.runtime.model import LSTM


class Stream(Stepper):
    """A model and the state of a batch of running sequences. Make one with `LSTM.stream`."""

    __slots__ = ("_batch", "_model")
    _batch: int
    _engine: Engine
    _model: LSTM

    def __init__(self, *args: object, **options: object) -> None:
        raise TypeError("make a Stream with model.stream()")

    @classmethod
    def _open(
        cls,
        model: LSTM,
        engine: Engine,
        batch: int,
        state: Sequence[ArrayLike] | None,
        threads: int | None,
    ) -> Stream:
        stream = cls.__new__(cls)
        stream._model = model
        stream._batch = whole_number("batch", batch, 0)
        stream._engine = engine.for_stream(batch) if isinstance(engine, MaskedEngine) else engine
        stream._threads = None if threads is None else whole_number("threads", threads, 1)
        stream._state = engine.signature.default_state((batch,)) if state is None else stream._adopt(state)
        return stream

    def _adopt(self, state: Sequence[ArrayLike]) -> State:
        """Copy a state, which for one row may lack the batch axis, as the state of a single sequence does."""
        is_pair = isinstance(state, tuple | list) and len(state) == 2
        single = self._batch == 1 and is_pair and real_array("state h", state[0], InputError).ndim == 2
        h, c = self._engine.signature.convert_state(state, () if single else (self._batch,))
        return (h[:, None].copy(), c[:, None].copy()) if single else (h.copy(), c.copy())

    def _trial_engine(self) -> Engine:
        """A mask's held output is state too. So a call runs on a copy, and keeps it, with h and c, as its last act."""
        return copy(self._engine) if isinstance(self._engine, MaskedEngine) else self._engine

    def _step_as_a_run(self, x_t: ArrayLike, out: Array | None) -> Array:
        """`step`, for an engine that has no path of its own. The state stays wherever the engine leaves it."""
        signature, batch = self._engine.signature, self._batch
        x = signature.convert_x(x_t)
        if x.shape != (batch, *signature.features) and (batch, x.shape) != (1, signature.features):
            signature.refuse_step(x.shape, batch)
        single = x.shape == signature.features
        if out is not None:
            signature.check_out(out, (signature.output_size,) if single else (batch, signature.output_size))
        # An array of one step, as the call takes and gives it.
        axes = (None,) * (1 + single)
        y_axes = axes[signature.pooled :]
        engine = self._trial_engine()
        y, state = engine.run(
            x[axes],
            self._state,
            None,
            False,
            None if out is None else out[y_axes],
            self._workspace,
            self._threads,
            True,
        )
        y = y[(0,) * len(y_axes)] if out is None else out
        self._engine, self._state = engine, state
        return y

    def feed(self, chunk: ArrayLike, *, lengths: ArrayLike | None = None, out: Array | None = None) -> Array:
        """Advance over a chunk, shaped as for the model's call, and return its y."""
        signature = self._engine.signature
        x = signature.convert_x(chunk)
        rows = signature.output_shapes(x.shape, signature.batch_first)[1][1:-1]
        if (rows or (1,)) != (self._batch,):
            raise InputError(f"a chunk of shape {x.shape} has {(*rows, 1)[0]} rows, but this stream has {self._batch}")
        with self._guard:
            state = self._state if rows else (self._state[0][:, 0], self._state[1][:, 0])
            engine = self._trial_engine()
            y, (h, c) = self._model._run(engine, x, state, lengths, None, out, self._workspace, self._threads, True)
            self._engine, self._state = engine, (h, c) if rows else (h[:, None], c[:, None])
        return y

    @property
    def state(self) -> State:
        """A copy of (h, c), each with a batch axis."""
        with self._guard:
            return self._copy_state()

    def _copy_state(self) -> State:
        h, c = (real_array("state", part, InputError).copy() for part in self._state)
        return h, c

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Return to the model's default state: every row, or those given by index or by a boolean mask."""
        chosen = slice(None) if rows is None else self._read_rows(rows)
        default = self._engine.signature.default_state((self._batch,))
        with self._guard:
            engine, state = self._engine, self._copy_state()
            for part, fresh in zip(state, default, strict=True):
                part[:, chosen] = fresh[:, chosen]
            if isinstance(engine, MaskedEngine):
                engine = engine.for_stream(self._batch)
                engine.forget(chosen)
            self._engine, self._state = engine, state

    def __copy__(self) -> Stream:
        """A branch: it starts from this stream's state, and then goes its own way."""
        return self._open(self._model, self._engine, self._batch, self.state, self._threads)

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

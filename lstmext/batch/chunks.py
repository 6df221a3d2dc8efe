"""Runs one input and writes its y, a chunk at a time if they are large, so that neither has to fit in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np

from lstmext import npy
from lstmext.arrays import Array, State
from lstmext.batch.inputs import Call, OnDisk
from lstmext.model import LSTM

CHUNK_BYTES = 8 << 20  # of x and y together


def steps_in_a_chunk(model: LSTM) -> int:
    """Of one row."""
    return max(1, CHUNK_BYTES // ((model.input_size + model.output_size) * model.dtype.itemsize))


def write_y(
    model: LSTM, call: Call, file: IO[bytes], threads: int | None, pause: Callable[[], None] = lambda: None
) -> State:
    """Write y as a .npy and return the final state. `pause` is called between chunks, and may raise to stop."""
    x, signature = call.x, model._engine.signature
    axes = x.shape[: len(x.shape) - len(signature.features)]
    in_order = isinstance(x, OnDisk) and not x.header.fortran_order
    if not (in_order and model._spec.forward and math.prod(axes) > steps_in_a_chunk(model)):
        y, final = model(call.whole_x(), call.state, lengths=call.lengths, threads=threads)
        npy.write(file, y)
        return final

    y_shape, h_shape, _ = model.output_shapes(x.shape)
    batch, steps = h_shape[1:-1], axes[-1] if model.batch_first else axes[0]
    state = signature.default_state(batch) if call.state is None else signature.convert_state(call.state, batch)
    h, c = (part.reshape(len(part), -1, part.shape[-1]).copy() for part in state)
    lengths = (
        np.full(batch or 1, steps) if call.lengths is None else signature.convert_lengths(call.lengths, steps, batch)
    )
    file.write(npy.header_bytes(y_shape, model.dtype))
    assert isinstance(x, OnDisk)
    for y in _chunks_of_y(model, x, steps, (h, c), lengths, threads):
        file.write(y.data)
        pause()
    return h.reshape(state[0].shape), c.reshape(state[1].shape)


def _chunks_of_y(
    model: LSTM, x: OnDisk, steps: int, state: State, lengths: Array, threads: int | None
) -> Iterator[Array]:
    """In the order of both files: all rows by runs of steps if time-major, else groups of rows. Updates `state`."""
    room, signature, (h, c) = steps_in_a_chunk(model), model._engine.signature, state
    group = max(1, room // steps) if model.batch_first else len(lengths)
    run = max(1, room // group)
    for first in range(0, len(lengths), group):
        rows = slice(first, first + group)
        count = len(lengths[rows])
        stream, pooled = model.stream(count, (h[:, rows], c[:, rows]), threads=threads), None
        for start in range(0, steps, run):
            taken = min(run, steps - start)
            chunk = x.read(((count, taken) if model.batch_first else (taken, count)) + signature.features)
            left = np.clip(lengths[rows] - start, 0, taken)
            y = stream.feed(chunk, lengths=left)
            if signature.pooled:
                pooled = y if pooled is None else np.where(left[:, None] > 0, y, pooled)
            yield y[:0] if signature.pooled else y
        if pooled is not None:
            yield pooled
        h[:, rows], c[:, rows] = stream.state

"""Runs one input and writes its y, a chunk at a time if they are large, so that neither has to fit in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np

from lstmext.arrays import Array, State
from lstmext.batch.inputs import Call, OnDisk
from lstmext.io import npy
from lstmext.runtime.model import LSTM
from lstmext.runtime.stream import Stream

CHUNK_BYTES = 8 << 20  # of x and y together


def steps_in_a_chunk(model: LSTM) -> int:
    """Of one row."""
    return max(1, CHUNK_BYTES // ((model.input_size + model.output_size) * model.dtype.itemsize))


def write_y(
    model: LSTM,
    call: Call,
    file: IO[bytes],
    threads: int | None,
    keep_state: bool = False,
    pause: Callable[[], None] | None = None,
) -> State | None:
    """Write y as a .npy, and return the final state if it is to be kept. `pause` may raise, between chunks, to stop."""
    x, signature = call.x, model._engine.signature
    axes = x.shape[: len(x.shape) - len(signature.features)]
    in_order = isinstance(x, OnDisk) and not x.header.fortran_order
    if not (in_order and model._spec.forward and math.prod(axes) > steps_in_a_chunk(model)):
        y, final = model(call.whole_x(), call.state, lengths=call.lengths, threads=threads)
        npy.write(file, y)
        return final if keep_state else None

    assert isinstance(x, OnDisk)
    y_shape, h_shape, c_shape = model.output_shapes(x.shape)
    batch, steps = h_shape[1:-1], axes[-1] if model.batch_first else axes[0]
    lengths = np.broadcast_to(steps, batch or 1)
    if call.lengths is not None:
        lengths = signature.convert_lengths(call.lengths, steps, batch)
    h0, c0 = _initial_state(model, call.state, batch)
    file.write(npy.header_bytes(y_shape, model.dtype))

    # In the order of both files: groups of rows if batch-first, else all rows by runs of steps.
    room, finals = steps_in_a_chunk(model), []
    rows_with_room = CHUNK_BYTES // (h0[:, 0].nbytes + c0[:, 0].nbytes)
    group = max(1, min(room // steps, rows_with_room)) if model.batch_first else len(lengths)
    for rows in (slice(first, first + group) for first in range(0, len(lengths), group)):
        stream = model.stream(len(lengths[rows]), (h0[:, rows], c0[:, rows]), threads=threads)
        for y in _feed(model, stream, x, steps, max(1, room // group), lengths[rows]):
            file.write(y.data)
            if pause:
                pause()
        finals += [stream.state] if keep_state else []
    if not keep_state:
        return None
    h, c = (np.concatenate(parts, axis=1) for parts in zip(*finals, strict=True))
    return h.reshape(h_shape), c.reshape(c_shape)


def _initial_state(model: LSTM, given: State | None, batch: tuple[int, ...]) -> State:
    """With a batch axis. Rows that start alike take the memory of one."""
    signature, stored = model._engine.signature, model._spec.initial_h
    if given is not None:
        state = signature.convert_state(given, batch)
    else:
        state = signature.default_state(batch if stored is not None and stored.shape[1] > 1 else ())
    h, c = (part.reshape(len(part), -1, part.shape[-1]) for part in state)
    h, c = (np.broadcast_to(part, (len(part), math.prod(batch), part.shape[-1])) for part in (h, c))
    return h, c


def _feed(model: LSTM, stream: Stream, x: OnDisk, steps: int, run: int, lengths: Array) -> Iterator[Array]:
    """The pieces of y for the stream's rows. A pooled y comes at the end, with nothing for each chunk before it."""
    signature, pooled = model._engine.signature, None
    for start in range(0, steps, run):
        taken = min(run, steps - start)
        chunk = x.read(((len(lengths), taken) if model.batch_first else (taken, len(lengths))) + signature.features)
        left = np.clip(lengths - start, 0, taken)
        y = stream.feed(chunk, lengths=left)
        if signature.pooled:
            pooled = y if pooled is None else np.where(left[:, None] > 0, y, pooled)
        yield y[:0] if signature.pooled else y
    if pooled is not None:
        yield pooled

"""Runs one input and writes its y, a chunk at a time if they are large, so that neither has to fit in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.layouts import Layout, features_of
from lstmext.backends.signature import each_output
from lstmext.batch.inputs import CallInput, OnDisk
from lstmext.io import npy
from lstmext.runtime.core import Core, Pause
from lstmext.state import parts_of, state_of

CHUNK_BYTES = 8 << 20  # x and y share these

StateParts = tuple[Array, ...]  # h, c and maybe the memory


def steps_in_a_chunk(core: Core) -> int:
    """Return how many steps of one row fit in a chunk."""
    program = core.program
    width = program.input_size + sum(one.port.width for one in program.outputs)
    return max(1, CHUNK_BYTES // (width * core.signature.dtype.itemsize))


def run_whole(core: Core, call: CallInput, threads: int | None) -> tuple[tuple[Array, ...], StateParts]:
    y, final = core.run(call.whole_x(), call.state, lengths=call.lengths, threads=threads)
    return each_output(y), parts_of(final)


def is_worth_chunks(core: Core, call: CallInput) -> bool:
    x, program = call.x[0], core.program
    if not isinstance(x, OnDisk) or x.header.fortran_order or program.looks_ahead or len(program.outputs) > 1:
        return False
    layout = core.layout_of(call.x)
    return layout.rows * layout.steps[0] > steps_in_a_chunk(core)


def write_in_chunks(
    core: Core, call: CallInput, file: IO[bytes], threads: int | None, keep_state: bool, pause: Pause
) -> StateParts:
    """Write y as a .npy, and return the final state if it is to be kept."""
    layout = core.layout_of(call.x)
    lengths: Any = np.broadcast_to(layout.steps[0], layout.rows)
    if call.lengths is not None:
        (lengths,) = core.signature.convert_lengths(call.lengths, layout)
    start = _initial_state(core, call, layout)
    file.write(npy.header_bytes(layout.y[0].shape, core.signature.dtype))

    # Follow the order of both files: groups of rows if they are batch-first, and else runs of steps of all rows.
    room, finals = steps_in_a_chunk(core), []
    rows_with_room = CHUNK_BYTES // sum(part[..., 0, :].nbytes for part in start)
    group = max(1, min(room // layout.steps[0], rows_with_room)) if core.signature.batch_first else layout.rows
    for rows in (slice(first, first + group) for first in range(0, layout.rows, group)):
        state = [np.ascontiguousarray(part[..., rows, :]) for part in start]
        run = max(1, room // group)
        for number, y in enumerate(_feed(core, call, state, layout.steps[0], run, lengths[rows], threads), 1):
            file.write(y.data)
            pause((rows.start + len(lengths[rows]) * min(1, number * run / layout.steps[0])) / layout.rows)
        finals += [state] if keep_state else []
    if not keep_state:
        return ()
    h, c, *memory = (np.concatenate(parts, axis=-2) for parts in zip(*finals, strict=True))
    return h.reshape(layout.h), c.reshape(layout.c), *memory


def _initial_state(core: Core, call: CallInput, layout: Layout) -> list[Array]:
    """Return the parts of the state, each with a batch axis. Rows that start alike share their memory."""
    signature, stored = core.signature, core.program.initial_h
    if call.state is not None:
        state = signature.convert_state(call.state, layout.batch)
    else:
        state = signature.default_state(layout.batch if stored is not None and stored.shape[1] > 1 else ())
    parts = [part.reshape(len(part), -1, part.shape[-1]) for part in state]
    if core.program.carries_memory:
        memory = signature.memory_in(call.state, layout.rows)
        parts.append(core.program.memory[None] if memory is None else signature.convert_memory(memory))
    return [np.broadcast_to(part, (*part.shape[:-2], math.prod(layout.batch), part.shape[-1])) for part in parts]


def _feed(
    core: Core, call: CallInput, state: list[Array], steps: int, run: int, lengths: Array, threads: int | None
) -> Iterator[Array]:
    """Yield some rows' y a chunk at a time, and update their `state`. A vector y is empty until the last chunk."""
    (x,), program, batch_first, latest = call.x, core.program, core.signature.batch_first, None
    assert isinstance(x, OnDisk)
    for start in range(0, steps, run):
        taken = min(run, steps - start)
        axes = (len(lengths), taken) if batch_first else (taken, len(lengths))
        chunk, left = x.read(axes + features_of(program.inputs[0].port)), np.clip(lengths - start, 0, taken)
        y, final = core.run(chunk, state_of(state), lengths=left, batch_first=batch_first, threads=threads)
        state[:] = parts_of(final)
        if program.outputs[0].port.kind == "vector":
            latest = y if latest is None or program.takes_lengths else np.where(left[:, None] > 0, y, latest)
        yield y if latest is None else y[:0]
    if latest is not None:
        yield latest

"""A task: some files, run by one worker.

Short single sequences go through the model together, as ragged batches. Every other file runs alone, and so does one
with which anything goes wrong on that path, so that running alone is the one place where failures are described.
"""

from __future__ import annotations

import io
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.layouts import features_of
from lstmext.batch import chunks, data_files, outputs
from lstmext.batch.inputs import opened, read_call
from lstmext.batch.labelling import Scores
from lstmext.errors import InputError, ModelError, collecting_warnings
from lstmext.io import atomic, npy
from lstmext.io.files import replacing
from lstmext.ir.program import Program
from lstmext.locks import ForkSafeLock
from lstmext.options import Options
from lstmext.runtime.core import Core, Pause
from lstmext.runtime.model import LSTM, core_of

FEWEST_IN_A_BATCH = 8  # a sequence is short if a chunk has room for this many like it

# A file that fails in one of these ways is left to run alone.
_BAD_FILE = (InputError, ModelError, OSError, MemoryError)

Failures = dict[int, Exception]  # by place in the task


class Ended(NamedTuple):
    failures: Failures
    warnings: list[str]  # a worker may have no user to show them to
    scores: dict[int, Scores]


Outcome = Ended | Exception  # the latter if the task was lost, maybe after it wrote some files

_loading = ForkSafeLock()
_per_thread = threading.local()


class Item(NamedTuple):
    source: str
    output: str
    size: int  # of the source; zero unless it is a plain file
    origin: str  # what its output is made from, as the ledger has it
    done: bool  # the output is there, and was made from just that
    earlier: tuple[int, int] | None  # the output's version before the job
    options: Options | None  # None for an array that runs as it is


class SavedModel(NamedTuple):
    """A bundle on the shared file system, which each worker process loads once."""

    path: str
    backend: str

    def keep_fresh(self) -> None:
        """Where there are no locks, this tells it from a leftover."""
        with suppress(OSError):
            os.utime(self.path)

    def check_wanted(self) -> None:
        """A worker can outlive its job, as when a scheduler is lost, and must not write after the job has counted."""
        if not os.path.exists(self.path):
            raise RuntimeError("the job's hidden copy of the model is gone from the output folder")


class _Short(NamedTuple):
    place: int
    x: Array  # (T, ...) without a batch axis
    y_shape: tuple[int, ...]


@lru_cache(maxsize=1)
def _loaded(saved: SavedModel) -> Core:
    with open(saved.path, "rb") as file:
        return core_of(LSTM.from_arrays(npy.read_archive(file, ModelError), backend=saved.backend))


def run_task(
    core: Core | SavedModel, items: Sequence[Item], threads: int | None, stop: threading.Event | None
) -> Ended:
    with collecting_warnings() as warnings:
        failures, scores = _run_all(core, items, threads, stop)
    return Ended(failures, warnings, scores)


def _run_all(
    core: Core | SavedModel, items: Sequence[Item], threads: int | None, stop: threading.Event | None
) -> tuple[Failures, dict[int, Scores]]:
    saved = None
    if isinstance(core, SavedModel):
        core.keep_fresh()
        with _loading:
            saved, core = core, _loaded(core)

    def check_stop() -> None:
        if stop and stop.is_set():
            raise KeyboardInterrupt  # passed on from the thread that waits for this one
        if saved:
            saved.check_wanted()

    written: set[int] = set()
    for batch in _batches(_read_shorts(core, items), chunks.steps_in_a_chunk(core)):
        check_stop()
        written.update(_run_together(core, batch, items, threads, check_stop))

    failures, scores = Failures(), {}
    for place in sorted(set(range(len(items))) - written):
        check_stop()
        try:
            scores[place] = _run_alone(core, items[place], threads, lambda done: check_stop())
        except Exception as error:
            error.__cause__ = error.__context__ = None  # tracebacks would keep the file's arrays alive
            failures[place] = error.with_traceback(None)
    return failures, {place: one for place, one in scores.items() if one}


def _run_alone(core: Core, item: Item, threads: int | None, pause: Pause) -> Scores:
    if item.options:
        return data_files.run(core, item.source, item.output, item.options, threads, pause)
    with opened(item.source) as (file, size):
        call = read_call(file, size, core.program)
        with replacing(item.output) as output:
            contents: outputs.Contents = "y" if len(core.program.outputs) == 1 else "outputs"
            outputs.run_and_write(core, call, output, contents, threads, pause)
            pause(1)
    return {}


def _can_share_a_batch(program: Program) -> bool:
    """Whether a row, cut to its length, gives all of one .npy just as it would alone."""
    one_each = len(program.inputs) == len(program.outputs) == 1
    return one_each and program.inputs[0].port.kind != "vector" and not program.takes_lengths


def _read_shorts(core: Core, items: Sequence[Item]) -> Iterator[_Short]:
    if not _can_share_a_batch(core.program):
        return
    most_bytes = chunks.CHUNK_BYTES // FEWEST_IN_A_BATCH
    most_steps, features = chunks.steps_in_a_chunk(core) // FEWEST_IN_A_BATCH, features_of(core.program.inputs[0].port)
    for place, item in enumerate(items):
        if item.options or not 0 < item.size <= most_bytes:
            continue
        with suppress(*_BAD_FILE):
            with open(item.source, "rb", buffering=0) as file:
                call = read_call(io.BytesIO(file.read(item.size)), item.size, core.program)
            layout = chunks.layout_of(core, call)
            if call.state is None and call.lengths is None and layout.rows == 1 and layout.steps[0] <= most_steps:
                x = core.signature.convert_input(0, call.whole_x()).reshape(layout.steps[0], *features)
                yield _Short(place, x, layout.y[0].shape)


def _batches(shorts: Iterator[_Short], room: int) -> Iterator[list[_Short]]:
    """Groups that have at most `room` steps once they are padded."""
    batch: list[_Short] = []
    longest = 0
    for short in shorts:
        longest = max(longest, len(short.x))
        if longest * (len(batch) + 1) > room:
            yield batch
            batch, longest = [], len(short.x)
        batch.append(short)
    if batch:
        yield batch


def _reused(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Room for a batch's y. Fresh pages would cost a tenth as much as a small model's arithmetic."""
    size = math.prod(shape) * dtype.itemsize
    if size > chunks.CHUNK_BYTES:
        return np.empty(shape, dtype)
    if not hasattr(_per_thread, "memory"):
        _per_thread.memory = np.empty(chunks.CHUNK_BYTES, np.uint8)
    return np.ndarray(shape, dtype, _per_thread.memory)


def _run_together(
    core: Core, batch: list[_Short], items: Sequence[Item], threads: int | None, check_stop: Callable[[], None]
) -> list[int]:
    """Returns the places of the files that were written."""
    lengths, first = [len(short.x) for short in batch], batch[0].x
    try:
        x = np.empty((len(batch), max(lengths), *first.shape[1:]), first.dtype)
        for row, short in zip(x, batch, strict=True):
            row[: len(short.x)] = short.x
        # Each is a single sequence, so a state stored for several rows fits none, whatever their number.
        state = [np.repeat(part, len(x), axis=1) for part in core.signature.default_state((1,))]
        y = _reused(core.signature.layout((x.shape,), True).y[0].shape, core.signature.dtype)
        core.run(x, state, lengths=lengths, batch_first=True, out=y, threads=threads, wants_memory=False)
    except _BAD_FILE:
        return []
    check_stop()
    files = []
    for row, short in zip(y, batch, strict=True):
        values = row.ravel()[: math.prod(short.y_shape)]
        files.append((items[short.place].output, npy.header_bytes(short.y_shape, y.dtype), values.view("u1")))
    return [short.place for short, done in zip(batch, atomic.write_all(files), strict=True) if done]

"""A task: some files, run by one worker.

Short single sequences go through the model together, as ragged batches. Every other file runs alone, and so does one
with which anything goes wrong on that path, so that running alone is the one place where failures are described.
"""

from __future__ import annotations

import io
import math
import os
import threading
import traceback
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.layouts import features_of
from lstmext.batch import chunks, data_files, outputs
from lstmext.batch.inputs import opened, read_call
from lstmext.batch.labelling import Scores
from lstmext.errors import InputError, ModelError, collecting_warnings, our_fault
from lstmext.io import atomic, npy
from lstmext.io.files import replacing
from lstmext.ir.program import Program
from lstmext.locks import ForkSafeLock
from lstmext.options import Options
from lstmext.runtime import ragged
from lstmext.runtime.core import Core, Pause
from lstmext.runtime.model import LSTM, core_of

FEWEST_IN_A_BATCH = 8  # a sequence is short if a chunk has room for this many like it

# A bad file, or a lack of disk or memory, raises one of these. Any other error is a bug in lstmext.
_BAD_FILE = (InputError, ModelError, OSError, MemoryError)


class TaskReport(NamedTuple):
    failures: dict[int, Exception]  # by place in the task
    warnings: list[str]  # a worker may have no user to show them to
    scores: dict[int, Scores]


_loading = ForkSafeLock()
_per_thread = threading.local()


class Item(NamedTuple):
    source: str
    output: str
    size: int  # the source's bytes, or zero unless it is a plain file
    origin: str  # what its output is made from, as the ledger has it
    done: bool  # the output exists, and was made from this same origin
    earlier: tuple[int, int] | None  # the output's version before the job
    options: Options | None  # this is None for an array that runs as it is


# Each task comes with its report, or with an error if it was lost, maybe after it wrote some files.
Outcomes = Generator[tuple[list[Item], TaskReport | Exception], None, None]


class SavedModel(NamedTuple):
    """A bundle on the shared file system, which each worker process loads once."""

    path: str
    backend: str

    def load(self) -> Core:
        self.keep_fresh()
        with _loading:
            return _loaded(self)

    def keep_fresh(self) -> None:
        """Touch the file, because on a file system without locks an old partial file is removed as a leftover."""
        with suppress(OSError):
            os.utime(self.path)

    def check_wanted(self) -> None:
        """A worker can outlive its job, as when a scheduler is lost, and must not write after the job has counted."""
        if not os.path.exists(self.path):
            raise FileNotFoundError("the job's hidden copy of the model is gone from the output folder")


class _Short(NamedTuple):
    place: int
    x: Array  # (T, ...) without a batch axis
    y_shape: tuple[int, ...]


@lru_cache(maxsize=1)
def _loaded(saved: SavedModel) -> Core:
    with open(saved.path, "rb") as file:
        return core_of(LSTM.from_arrays(npy.read_archive(file, ModelError), backend=saved.backend))


class _OurFault(RuntimeError):
    """A bug in lstmext stopped the work. Its cause is the original error."""


@contextmanager
def _admitting_bugs() -> Iterator[None]:
    """Report as ours any error that a bad file does not explain."""
    try:
        yield
    except _BAD_FILE:
        raise
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # the frames' variables would keep the file's arrays alive
        raise _OurFault(our_fault(error)) from error


def run_task(
    core: Core | SavedModel, items: Sequence[Item], threads: int | None, stop: threading.Event | None
) -> TaskReport:
    def check_stop(share_done: float = 0) -> None:
        if stop and stop.is_set():
            raise KeyboardInterrupt  # the thread that waits for this one was interrupted
        if isinstance(core, SavedModel):
            core.check_wanted()

    with collecting_warnings() as warnings:
        with _admitting_bugs():
            loaded = core.load() if isinstance(core, SavedModel) else core
            written = _run_short_files(loaded, items, threads, check_stop)
        report = TaskReport({}, warnings, {})
        for place in sorted(set(range(len(items))) - written):
            check_stop()
            try:
                with _admitting_bugs():
                    if scores := _run_alone(loaded, items[place], threads, check_stop):
                        report.scores[place] = scores
            except _OurFault as error:
                report.failures[place] = error
            except _BAD_FILE as error:
                error.__cause__ = error.__context__ = None  # tracebacks would keep the file's arrays alive
                report.failures[place] = error.with_traceback(None)
    return report


def _run_alone(core: Core, item: Item, threads: int | None, pause: Pause) -> Scores:
    if item.options:
        return data_files.run(core, item.source, item.output, item.options, threads, pause)
    with opened(item.source) as (file, size):
        call = read_call(file, size, core.program)
        with replacing(item.output) as output:
            contents: outputs.OutputContents = "y" if len(core.program.outputs) == 1 else "outputs"
            outputs.run_and_write(core, call, output, contents, threads, pause)
            pause(1)
    return {}


def _can_share_a_batch(program: Program) -> bool:
    """Return whether a row of a batch, cut to its length, gives just the .npy that it would give alone."""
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
            layout = core.layout_of(call.x)
            if call.state is None and call.lengths is None and layout.rows == 1 and layout.steps[0] <= most_steps:
                x = core.signature.convert_input(0, call.whole_x()).reshape(layout.steps[0], *features)
                yield _Short(place, x, layout.y[0].shape)


def _run_short_files(core: Core, items: Sequence[Item], threads: int | None, pause: Pause) -> set[int]:
    """Return the places of the files that were written."""
    shorts, written = list(_read_shorts(core, items)), set[int]()
    for group in ragged.groups([len(short.x) for short in shorts], chunks.steps_in_a_chunk(core)):
        pause(0)
        written.update(_run_together(core, [shorts[number] for number in group], items, threads, pause))
    return written


def _reused(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return room for a batch's y. Fresh pages would cost a tenth as much as a small model's arithmetic."""
    size = math.prod(shape) * dtype.itemsize
    if size > chunks.CHUNK_BYTES:
        return np.empty(shape, dtype)
    if not hasattr(_per_thread, "memory"):
        _per_thread.memory = np.empty(chunks.CHUNK_BYTES, np.uint8)
    return np.ndarray(shape, dtype, _per_thread.memory)


def _run_together(
    core: Core, batch: list[_Short], items: Sequence[Item], threads: int | None, pause: Pause
) -> list[int]:
    """Return the places of the files that were written."""
    try:
        x, lengths = ragged.padded([short.x for short in batch])
        # Each file is a single sequence, so a state stored for several rows must be refused, whatever their number.
        state = [np.repeat(part, len(x), axis=1) for part in core.signature.default_state((1,))]
        y = _reused(core.signature.layout((x.shape,), True).y[0].shape, core.signature.dtype)
        core.run(x, state, lengths=lengths, batch_first=True, out=y, threads=threads, wants_state=False)
    except _BAD_FILE:
        return []
    pause(1)
    written = []
    for row, short in zip(y, batch, strict=True):
        contents = npy.header_bytes(short.y_shape, y.dtype) + row.ravel()[: math.prod(short.y_shape)].tobytes()
        if atomic.write_small(items[short.place].output, contents):
            written.append(short.place)
    return written

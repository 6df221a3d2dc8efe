"""Batch jobs: one model over many files."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lstmext.arguments import whole_number
from lstmext.backends.cpu import threads as cpu_threads
from lstmext.batch import planning
from lstmext.batch.labelling import Scores
from lstmext.batch.ledger import Ledger
from lstmext.batch.sounds import core_for
from lstmext.batch.tasks import Item, TaskOutcome, run_task
from lstmext.errors import InputError, errors_go_to_a_terminal, warn
from lstmext.io import atomic
from lstmext.io.files import FilePath, check_folder
from lstmext.options import Options, options_of
from lstmext.runtime.core import Core
from lstmext.runtime.model import LSTM, core_of

if TYPE_CHECKING:
    from concurrent.futures import Executor


@dataclass(frozen=True)
class Report:
    written: list[Path]  # outputs
    skipped: list[Path]  # inputs whose outputs the same job had made already
    failed: dict[Path, Exception]  # by input; files that were lost to one cause share one error
    ignored: list[Path]  # what the folders hold that is no input: other kinds of file, and folders
    scores: dict[Path, Scores]  # by input, for the tables that were run with a target


def run_files(
    model: LSTM,
    inputs: FilePath | Iterable[FilePath],
    out_dir: FilePath,
    *,
    jobs: int | None = None,
    executor: Executor | None = None,
    resume: bool = False,
    progress: bool = False,
    **options: Any,
) -> Report:
    """Run a model on arrays, tables or sounds, or folders of them, and write each y to `out_dir`.

    An array gives `STEM.npy`, or `STEM.npz` of several outputs. A table gives `STEM.csv`, and a sound gives a sound if
    the model makes one, and else `STEM.csv`. The other options are lstm-run's for tables and sounds.

    The work goes to `jobs` threads, by default one for each core, or to `executor`, whose workers must share this file
    system. A bad file is reported and the rest go on. `resume` skips an input whose output was made from
    the same input, model and options.
    """
    ended = run_job(model, inputs, out_dir, jobs, executor, resume, progress, None, options_of(options))
    written, skipped, ignored = ([*map(Path, names)] for names in (ended.written, ended.skipped, ended.ignored))
    failed = {Path(name): error for name, error in ended.failed.items()}
    return Report(written, skipped, failed, ignored, {Path(name): one for name, one in ended.scores.items()})


class PlainReport(NamedTuple):
    """In strings, which cost less than Paths."""

    written: list[str]
    skipped: list[str]
    failed: dict[str, Exception]
    ignored: list[str]
    scores: dict[str, Scores]


def run_job(
    model: LSTM,
    inputs: FilePath | Iterable[FilePath],
    out_dir: FilePath,
    jobs: int | None,
    executor: Executor | None,
    resume: bool,
    progress: bool,
    threads: int | None,
    options: Options,
    also_read: Sequence[str] = (),
) -> PlainReport:
    """`run_files`, with a bound on the threads of each call."""
    import click

    core = core_of(model)
    check_folder(out_dir)
    if isinstance(executor, type) or not (executor is None or hasattr(executor, "submit")):
        raise InputError(f"executor must be an instance of concurrent.futures.Executor, not {executor!r}")
    workers = cpu_threads.default_count() if jobs is None else whole_number("jobs", jobs, 1)
    ledger = Ledger(os.fspath(out_dir))
    items, ignored = planning.plan(inputs, os.fspath(out_dir), core, options, ledger, also_read)
    todo = [item for item in items if not (resume and item.done)]
    os.makedirs(out_dir, exist_ok=True)
    atomic.sweep(out_dir)  # the work may need the room
    ledger.tidy()

    by_core: dict[Core, list[Item]] = {}
    for item in todo:
        by_core.setdefault(core_for(core, item.source, options), []).append(item)
    work = {one: planning.cut_tasks(own, workers) for one, own in by_core.items()}
    tasks = [task for own in work.values() for task in own]
    scores: dict[str, Scores] = {}
    failures: dict[str, Exception] = {}
    lost: list[tuple[list[Item], Exception]] = []
    threads = threads or max(1, cpu_threads.default_count() // max(1, min(workers, len(tasks))))
    hidden = not (progress and errors_go_to_a_terminal())
    unrecorded = {id(task): task for task in tasks}
    try:
        with (
            click.progressbar(length=len(todo), show_pos=True, file=sys.stderr, hidden=hidden) as bar,
            closing(_outcomes(work, out_dir, workers, executor, threads)) as outcomes,
        ):
            for task, outcome in outcomes:
                if isinstance(outcome, Exception):
                    lost.append((task, outcome))
                else:
                    failures |= {task[place].source: error for place, error in outcome.failures.items()}
                    ledger.record((item.output, item.origin) for item in task if item.source not in failures)
                    scores |= {task[place].source: one for place, one in outcome.scores.items()}
                    del unrecorded[id(task)]
                    for message in outcome.warnings:
                        warn(message)
                bar.update(len(task))
    finally:  # a task that was lost or stopped may have written some of its files
        written = (item for task in unrecorded.values() for item in task if planning.was_written(item))
        ledger.record((item.output, item.origin) for item in written)
    atomic.sweep(out_dir)  # a worker may have been killed
    failures |= _unwritten(lost)
    return PlainReport(
        [item.output for item in todo if item.source not in failures],
        [item.source for item in items if resume and item.done],
        {item.source: failures[item.source] for item in todo if item.source in failures},
        ignored,
        {item.source: scores[item.source] for item in todo if item.source in scores},
    )


def _unwritten(lost: list[tuple[list[Item], Exception]]) -> dict[str, Exception]:
    """Only the folder knows how far a lost task got. Like errors become one, so that a cause can be told once."""
    causes: dict[tuple[type, str], Exception] = {}
    return {
        item.source: causes.setdefault((type(error), str(error)), error)
        for task, error in lost
        for item in task
        if not planning.was_written(item)
    }


def _outcomes(
    work: dict[Core, list[list[Item]]], out_dir: FilePath, workers: int, executor: Executor | None, threads: int
) -> Generator[tuple[list[Item], TaskOutcome], None, None]:
    for core, tasks in work.items():
        if not tasks or (executor is None and min(workers, len(tasks)) == 1):
            yield from ((task, run_task(core, task, threads, None)) for task in tasks)
        else:
            from lstmext.batch import dispatch  # concurrent.futures is slow to import

            yield from dispatch.outcomes(core, tasks, out_dir, workers, executor, threads)

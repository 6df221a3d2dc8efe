"""Batch jobs: one model over many files."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from lstmext.arguments import whole_number
from lstmext.backends.cpu import threads as cpu_threads
from lstmext.batch import planning
from lstmext.batch.labelling import Scores
from lstmext.batch.ledger import Ledger
from lstmext.batch.sounds import core_for
from lstmext.batch.tasks import Item, Outcomes, run_task
from lstmext.errors import InputError, errors_go_to_a_terminal, warn
from lstmext.io import atomic
from lstmext.io.files import FilePath, check_folder
from lstmext.options import Options, options_of
from lstmext.runtime.core import Core
from lstmext.runtime.model import LSTM, core_of

if TYPE_CHECKING:
    from concurrent.futures import Executor


Name = TypeVar("Name", Path, str)  # the command keeps to strings, which cost less than Paths


@dataclass(frozen=True)
class Report(Generic[Name]):
    written: list[Name]  # outputs
    skipped: list[Name]  # inputs whose outputs the same job had made already
    failed: dict[Name, Exception]  # by input; files that were lost to one cause share one error
    ignored: list[Name]  # the folders' other files, and their subfolders
    scores: dict[Name, Scores]  # by input, for the tables that were run with a target


class Job(NamedTuple):
    """The arguments of `run_files`, besides the model."""

    inputs: FilePath | Iterable[FilePath]
    out_dir: FilePath
    options: Options
    jobs: int | None
    executor: Executor | None
    resume: bool
    progress: bool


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
) -> Report[Path]:
    """Run a model on arrays, tables or sounds, or folders of them, and write each y to `out_dir`.

    An array gives `STEM.npy`, or `STEM.npz` of several outputs. A table gives `STEM.csv`, and a sound gives a sound if
    the model makes one, and else `STEM.csv`. The other options are lstm-run's for tables and sounds.

    The work goes to `jobs` threads, by default one for each core, or to `executor`, whose workers must share this file
    system. A bad file is reported and the rest go on. `resume` skips an input whose output was made from
    the same input, model and options.
    """
    ended = run_job(model, Job(inputs, out_dir, options_of(options), jobs, executor, resume, progress))
    written, skipped, ignored = ([*map(Path, names)] for names in (ended.written, ended.skipped, ended.ignored))
    failed = {Path(name): error for name, error in ended.failed.items()}
    return Report(written, skipped, failed, ignored, {Path(name): one for name, one in ended.scores.items()})


def run_job(model: LSTM, job: Job, threads: int | None = None, also_read: Sequence[FilePath] = ()) -> Report[str]:
    """`threads` bounds the threads of each call, and `also_read` are files that the job must not run or replace."""
    core, executor = core_of(model), job.executor
    check_folder(job.out_dir)
    if isinstance(executor, type) or not (executor is None or hasattr(executor, "submit")):
        raise InputError(f"executor must be an instance of concurrent.futures.Executor, not {executor!r}")
    workers = cpu_threads.default_count() if job.jobs is None else whole_number("jobs", job.jobs, 1)
    out_dir = os.fspath(job.out_dir)
    ledger = Ledger(out_dir)
    items, ignored = planning.plan(job.inputs, out_dir, core, job.options, ledger, also_read)
    todo = [item for item in items if not (job.resume and item.done)]
    os.makedirs(out_dir, exist_ok=True)
    atomic.sweep(out_dir)  # the work may need the room
    ledger.tidy()

    failures, scores = _collect(_outcomes(core, todo, job, workers, threads), todo, ledger, job.progress)
    atomic.sweep(out_dir)  # a worker may have been killed
    return Report(
        [item.output for item in todo if item.source not in failures],
        [item.source for item in items if job.resume and item.done],
        {item.source: failures[item.source] for item in todo if item.source in failures},
        ignored,
        {item.source: scores[item.source] for item in todo if item.source in scores},
    )


def _collect(
    outcomes: Outcomes, todo: list[Item], ledger: Ledger, progress: bool
) -> tuple[dict[str, Exception], dict[str, Scores]]:
    """Record each task as it ends, and return the failures and the scores by input."""
    import click

    failures: dict[str, Exception] = {}
    scores: dict[str, Scores] = {}
    lost: list[tuple[Item, Exception]] = []
    unrecorded = {item.source: item for item in todo}
    has_bar = progress and errors_go_to_a_terminal()
    try:
        with (
            click.progressbar(length=len(todo), show_pos=True, file=sys.stderr, hidden=not has_bar) as bar,
            closing(outcomes),
        ):
            for task, outcome in outcomes:
                if isinstance(outcome, Exception):
                    lost += [(item, outcome) for item in task]
                else:
                    failures |= {task[place].source: error for place, error in outcome.failures.items()}
                    scores |= {task[place].source: one for place, one in outcome.scores.items()}
                    ledger.record((item.output, item.origin) for item in task if item.source not in failures)
                    for item in task:
                        del unrecorded[item.source]
                    for message in outcome.warnings:
                        warn(message)
                bar.update(len(task))
    finally:  # a task that was lost or stopped may have written some of its files
        ledger.record((item.output, item.origin) for item in unrecorded.values() if planning.was_written(item))

    # Only the folder knows how far a lost task got. Equal errors become one, so that the command prints each once.
    causes: dict[tuple[type, str], Exception] = {}
    for item, error in lost:
        if not planning.was_written(item):
            failures[item.source] = causes.setdefault((type(error), str(error)), error)
    return failures, scores


def _outcomes(core: Core, todo: list[Item], job: Job, workers: int, threads: int | None) -> Outcomes:
    """Cut the work into tasks, and yield each as it ends. Sounds at 8 kHz may need a model of their own."""
    by_core: dict[Core, list[Item]] = {}
    for item in todo:
        by_core.setdefault(core_for(core, item.source, job.options), []).append(item)
    work = {one: planning.cut_tasks(items, workers) for one, items in by_core.items()}
    busy_workers = max(1, min(workers, sum(map(len, work.values()))))
    threads = threads or max(1, cpu_threads.default_count() // busy_workers)
    for one, tasks in work.items():
        if job.executor is None and min(workers, len(tasks)) == 1:
            yield from ((task, run_task(one, task, threads, None)) for task in tasks)
        else:
            from lstmext.batch import dispatch  # concurrent.futures is slow to import

            yield from dispatch.outcomes(one, tasks, job.out_dir, workers, job.executor, threads)

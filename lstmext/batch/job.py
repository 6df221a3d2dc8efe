"""Batch jobs: one model over many files."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lstmext.batch import planning
from lstmext.batch.tasks import Failures, Item, SavedModel, run_task
from lstmext.cpu import threads as cpu_threads
from lstmext.errors import InputError
from lstmext.files import FilePath, check_folder, remove_partials
from lstmext.model import LSTM, check_model
from lstmext.signature import whole_number

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future


@dataclass(frozen=True)
class Report:
    written: list[Path]  # outputs
    skipped: list[Path]  # inputs whose outputs were there already
    failed: dict[Path, Exception]  # by input


def run_files(
    model: LSTM,
    inputs: FilePath | Iterable[FilePath],
    out_dir: FilePath,
    *,
    jobs: int | None = None,
    executor: Executor | None = None,
    resume: bool = False,
    progress: bool = False,
) -> Report:
    """Run a model on .npy and .npz files, or folders of them, and write each y to `out_dir/STEM.npy`.

    The work goes to `jobs` threads, by default one for each core, or to `executor`, whose workers must share this file
    system. A bad file is reported and the rest go on. `resume` skips inputs whose outputs exist.
    """
    written, skipped, failed = run_job(model, inputs, out_dir, jobs, executor, resume, progress, None)
    return Report([*map(Path, written)], [*map(Path, skipped)], {Path(name): failed[name] for name in failed})


def run_job(
    model: LSTM,
    inputs: FilePath | Iterable[FilePath],
    out_dir: FilePath,
    jobs: int | None,
    executor: Executor | None,
    resume: bool,
    progress: bool,
    threads: int | None,
) -> tuple[list[str], list[str], dict[str, Exception]]:
    """`run_files`, with a bound on the threads of each call. The report is in strings, which cost less than Paths."""
    import click

    check_model(model)
    check_folder(out_dir)
    if isinstance(executor, type) or not (executor is None or hasattr(executor, "submit")):
        raise InputError(f"executor must be an instance of concurrent.futures.Executor, not {executor!r}")
    workers = cpu_threads.default_count() if jobs is None else whole_number("jobs", jobs, 1)
    items = planning.plan(inputs, os.fspath(out_dir), model._path)
    todo = [item for item in items if not (resume and item.done)]
    os.makedirs(out_dir, exist_ok=True)

    tasks = planning.cut_tasks(todo, workers)
    failures: dict[str, Exception] = {}
    threads = threads or max(1, cpu_threads.default_count() // max(1, min(workers, len(tasks))))
    hidden = not (progress and sys.stderr.isatty())
    with (
        click.progressbar(length=len(todo), show_pos=True, file=sys.stderr, hidden=hidden) as bar,
        closing(_outcomes(model, tasks, Path(out_dir), workers, executor, threads)) as outcomes,
    ):
        for task, failed in outcomes:
            failures |= {task[place].source: error for place, error in failed.items()}
            bar.update(len(task))
    remove_partials(Path(out_dir), (os.path.basename(item.output) for item in items))
    return (
        [item.output for item in todo if item.source not in failures],
        [item.source for item in items if resume and item.done],
        {item.source: failures[item.source] for item in todo if item.source in failures},
    )


def _outcomes(
    model: LSTM, tasks: list[list[Item]], out_dir: Path, workers: int, executor: Executor | None, threads: int
) -> Generator[tuple[list[Item], Failures], None, None]:
    """Each task and its failures, as it ends."""
    if not tasks or (executor is None and min(workers, len(tasks)) == 1):
        yield from ((task, run_task(model, task, threads, None)) for task in tasks)
        return
    from concurrent.futures import BrokenExecutor, ThreadPoolExecutor  # slow to import
    from queue import SimpleQueue

    with ExitStack() as stack:
        executor = executor or stack.enter_context(ThreadPoolExecutor(workers))
        sent: LSTM | SavedModel = model
        stop = None
        if isinstance(executor, ThreadPoolExecutor):
            stop = threading.Event()
            stack.callback(stop.set)
        else:
            bundle = out_dir.absolute() / f".lstmext-model-{os.urandom(8).hex()}.npz"
            stack.callback(bundle.unlink, missing_ok=True)
            model.save(bundle)
            sent = SavedModel(str(bundle), model._requested_backend)

        futures: dict[Future[Failures], list[Item]] = {}
        ended: SimpleQueue[Future[Failures]] = SimpleQueue()
        stack.callback(lambda: [future.cancel() for future in futures])
        for task in tasks:
            try:
                futures[executor.submit(run_task, sent, task if stop else _absolute(task), threads, stop)] = task
            except BrokenExecutor as error:
                yield task, dict.fromkeys(range(len(task)), error)
        for future in futures:
            future.add_done_callback(ended.put)  # unlike as_completed, this hears of an executor's own cancelling
        for future in (ended.get() for _ in futures):
            try:
                failures = future.result()
            except Exception as error:  # the task was cancelled, or its worker died or could not load the model
                failures = dict.fromkeys(range(len(futures[future])), error)
            yield futures[future], failures


def _absolute(task: list[Item]) -> list[Item]:
    """For a worker whose working folder may differ."""
    here = os.getcwd()
    return [
        item._replace(source=os.path.join(here, item.source), output=os.path.join(here, item.output)) for item in task
    ]

"""`lstm-run` on many inputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lstmext import LSTM
from lstmext.batch.job import Job, run_job
from lstmext.batch.labelling import describe
from lstmext.errors import listed
from lstmext.io.extras import require
from lstmext.options import Options

from .common import echo, in_words, note
from .settings import Files, JobSettings

if TYPE_CHECKING:
    from concurrent.futures import Executor

SECONDS_TO_CONNECT = 10


def run_many(
    model: LSTM, files: Files, options: Options, settings: JobSettings, threads: int | None, scalers: list[Path]
) -> bool:
    """Return whether every file succeeded."""
    assert files.output
    with _cluster(settings.scheduler) as (executor, workers):
        threads = threads or (1 if executor else None)
        job = Job(files.sources, files.output, options, settings.jobs or workers, executor, settings.resume, True)
        report = run_job(model, job, threads, also_read=scalers)
    for source, scores in report.scores.items():
        for line in describe(scores):
            echo(f"{source}: {line}", err=True)
    _print_failures(report.failed)
    counts = f"{len(report.written)} written, {len(report.skipped)} skipped, {len(report.failed)} failed"
    if report.ignored:
        note(f"these are not inputs of this job, and were ignored: {listed(report.ignored, 6)}")
        counts += f", {len(report.ignored)} ignored"
    click.echo(counts)
    return not report.failed


def _print_failures(failed: dict[str, Exception]) -> None:
    by_cause: dict[int, list[str]] = {}
    for source, error in failed.items():
        by_cause.setdefault(id(error), []).append(source)
    for sources in by_cause.values():
        error = failed[sources[0]]
        echo(f"Error: {listed(sources, 3)}: {in_words(error) or type(error).__name__}", err=True)


@contextmanager
def _without_logs() -> Iterator[None]:
    """Dask and its event loop log tracebacks for a lost scheduler, which the job reports in one line."""
    import logging

    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _cluster(address: str | None) -> Iterator[tuple[Executor | None, int | None]]:
    """Yield a Dask cluster's executor and its number of threads, or two Nones if there is no address."""
    if address is None:
        yield None, None
        return
    require("--scheduler", "dask", "distributed")
    from distributed import Client

    try:
        client = Client(address, timeout=SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"can't reach a Dask scheduler at {address}: {error}") from error
    with _without_logs(), client:
        if not (workers := sum(client.nthreads().values())):
            note("the cluster has no workers yet; the job will wait for them.")
        yield client.get_executor(pure=False), workers or None

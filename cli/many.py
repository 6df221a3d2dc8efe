"""`lstm-run` on many inputs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lstmext import LSTM
from lstmext.batch.job import run_job
from lstmext.batch.labelling import describe
from lstmext.errors import listed
from lstmext.options import Options

from .common import echo, note

if TYPE_CHECKING:
    from concurrent.futures import Executor

SECONDS_TO_CONNECT = 10


def run_many(
    model: LSTM,
    sources: list[Path],
    folder: Path,
    jobs: int | None,
    scheduler: str | None,
    resume: bool,
    threads: int | None,
    options: Options,
    scalers: list[Path | None],
) -> bool:
    """Returns whether every file succeeded."""
    with _cluster(scheduler) as (executor, workers):
        written, skipped, failed, ignored, scores = run_job(
            model,
            sources,
            folder,
            jobs or workers,
            executor,
            resume,
            True,
            threads or (1 if executor else None),
            options,
            [os.fspath(path) for path in scalers if path],
        )
    for source, line in ((source, line) for source, one in scores.items() for line in describe(one)):
        echo(f"{source}: {line}", err=True)
    _print_failures(failed)
    if ignored:
        note(f"these are not inputs of this job, and were ignored: {listed(ignored, 6)}")
    counts = f"{len(written)} written, {len(skipped)} skipped, {len(failed)} failed"
    click.echo(counts + f", {len(ignored)} ignored" * bool(ignored))
    return not failed


def _print_failures(failed: dict[str, Exception]) -> None:
    by_cause: dict[int, list[str]] = {}
    for source, error in failed.items():
        by_cause.setdefault(id(error), []).append(source)
    for sources in by_cause.values():
        error = failed[sources[0]]
        echo(f"Error: {listed(sources, 3)}: {str(error) or type(error).__name__}", err=True)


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
    """A Dask cluster's executor and its number of threads."""
    if address is None:
        yield None, None
        return
    if not find_spec("distributed"):
        raise click.ClickException("--scheduler needs lstmext's dask extra: pip install distributed")
    from distributed import Client

    try:
        client = Client(address, timeout=SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"can't reach a Dask scheduler at {address}: {error}") from error
    with _without_logs(), client:
        if not (workers := sum(client.nthreads().values())):
            note("the cluster has no workers yet; the job will wait for them.")
        yield client.get_executor(pure=False), workers or None

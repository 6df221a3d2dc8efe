"""Jobs whose executor breaks."""

import subprocess
import sys
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from lstmext import run_files
from lstmext.batch.tasks import run_task

from builders import normal, outputs_in, torch_model, torch_weights, wait_until

NAMES = [f"{number}.npy" for number in range(40)]

SCHEDULER = """
import asyncio, sys
from distributed import Scheduler
async def serve():
    async with Scheduler(port=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as scheduler:
        print(scheduler.address, flush=True)
        await asyncio.to_thread(sys.stdin.readline)
asyncio.run(serve())
"""

WORKER = """
import asyncio, sys
from distributed import Worker
async def work():
    async with Worker(sys.argv[1], nthreads=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as worker:
        await worker.finished()
asyncio.run(work())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    for name in NAMES:
        np.save(name, normal(1500, 5))


class Breaking(Executor):
    """Breaks three files into its first task, cancels or fails the second too, and refuses the rest."""

    def __init__(self, cancels):
        self.cancels, self.submitted = cancels, 0

    def submit(self, function, model, items, *rest):
        self.submitted += 1
        if self.submitted > 2:
            raise RuntimeError("shut down")
        if self.submitted == 1:
            function(model, items[:3], *rest)
        self.last = model, items, *rest
        future = Future()
        future.cancel() if self.cancels else future.set_exception(BrokenExecutor("it broke"))
        return future


@pytest.mark.parametrize(("cancels", "cause"), [(False, "it broke"), (True, "the executor cancelled the work")])
def test_a_broken_executor_gives_true_counts_and_each_cause_once(cancels, cause):
    for name in ("1.npy", "5.npy"):
        Path("out", name).write_bytes(b"from an earlier job")
    executor = Breaking(cancels)
    report = run_files(torch_model(), NAMES, "out", jobs=1, executor=executor)
    assert report.written == [Path("out", name) for name in NAMES[:3]]
    assert list(report.failed) == [Path(name) for name in NAMES[3:]]
    assert sorted(map(str, set(report.failed.values()))) == sorted([cause, "shut down"])
    with pytest.raises(FileNotFoundError, match="model is gone"):
        run_task(*executor.last)  # as a worker that outlives the job does
    assert len(outputs_in("out")) == 4


@contextmanager
def started(*command, **options):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("is_killed", [True, False])
def test_the_command_reports_a_lost_dask_scheduler_once(is_killed):
    np.savez("slow.npz", **torch_weights(hidden=400))
    with started(sys.executable, "-c", SCHEDULER, stdin=subprocess.PIPE) as scheduler:
        address = scheduler.stdout.readline().strip()
        command = Path(sys.executable).with_name("lstm-run"), "slow.npz", *NAMES, "-o", "out", "--time-major"
        with (
            started(sys.executable, "-c", WORKER, address),
            started(*command, "--scheduler", address, stderr=subprocess.PIPE) as job,
        ):
            wait_until(lambda: any(Path("out").glob("[0-9]*.npy")))
            scheduler.kill() if is_killed else scheduler.stdin.close()
            counts, errors = job.communicate(timeout=60)
    written = len(list(Path("out").glob("[0-9]*.npy")))
    assert 0 < written < 40 and (job.returncode, counts) == (
        1,
        f"{written} written, 0 skipped, {40 - written} failed\n",
    )
    assert errors.count("\n") - errors.count("no workers yet") == 1, errors
    assert errors.endswith(" more: the connection to the Dask scheduler was lost\n")


def test_a_dask_future_that_never_ends_does_not_hang_the_job(monkeypatch):
    """Dask leaves a future open if the scheduler goes while its result is being fetched."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        executor = client.get_executor()
        monkeypatch.setattr(executor, "submit", lambda *_: Future())
    (error,) = set(run_files(torch_model(), NAMES, "out", executor=executor).failed.values())
    assert "scheduler was lost" in str(error)

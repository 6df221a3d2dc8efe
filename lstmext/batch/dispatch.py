"""Hands a job's tasks to an executor, and hears how each one ends, even if the executor breaks."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from queue import Empty, SimpleQueue

import numpy as np

from lstmext.batch.tasks import Item, Outcomes, SavedModel, TaskReport, run_task
from lstmext.formats import bundle
from lstmext.io.atomic import Partial
from lstmext.io.files import FilePath, writing
from lstmext.runtime.core import Core

SECONDS_BETWEEN_CHECKS = 1


def outcomes(
    core: Core, tasks: list[list[Item]], out_dir: FilePath, workers: int, executor: Executor | None, threads: int
) -> Outcomes:
    """Yield each task as it ends. Closing the generator tells the workers to stop."""
    with ExitStack() as stack:
        executor = executor or stack.enter_context(ThreadPoolExecutor(workers))
        sent: Core | SavedModel = core
        stop = None
        if isinstance(executor, ThreadPoolExecutor):
            stop = threading.Event()
            stack.callback(stop.set)
        else:
            sent = stack.enter_context(_saved(core, out_dir))

        pending: dict[Future[TaskReport], list[Item]] = {}
        ended: SimpleQueue[Future[TaskReport]] = SimpleQueue()
        stack.callback(lambda: _lost_scheduler(executor) or [future.cancel() for future in pending])
        for task in tasks:
            items = task if stop else _absolute(task)
            try:
                future = executor.submit(run_task, sent, items, threads, stop)
            except Exception as error:  # the executor is the user's, and can refuse work in any way
                yield task, _lost_scheduler(executor) or error
            else:
                pending[future] = task
                future.add_done_callback(ended.put)  # unlike as_completed, this hears of an executor's own cancelling
        while pending:
            try:
                future = ended.get(timeout=SECONDS_BETWEEN_CHECKS)
            except Empty:
                if lost := _lost_scheduler(executor):  # a result that was on its way leaves its future open for ever
                    yield from ((task, lost) for task in pending.values())
                    return
                if isinstance(sent, SavedModel):
                    sent.keep_fresh()
            else:
                yield pending.pop(future), _outcome(future, executor)


def _outcome(future: Future[TaskReport], executor: Executor) -> TaskReport | Exception:
    try:
        return future.result()
    except CancelledError:
        return _lost_scheduler(executor) or CancelledError("the executor cancelled the work")
    except Exception as error:  # the worker died, or `run_task` raised an error that describes itself
        return _lost_scheduler(executor) or error


def _lost_scheduler(executor: Executor) -> Exception | None:
    """Dask's executor gives no reason for what it drops, so ask its client."""
    if type(executor).__module__.startswith("distributed.") and vars(executor)["_client"].status != "running":
        return BrokenExecutor("the connection to the Dask scheduler was lost")
    return None


@contextmanager
def _saved(core: Core, out_dir: FilePath) -> Iterator[SavedModel]:
    """Save the model for the workers in a partial file that is never committed, so it lasts only as long as the job."""
    name = os.path.join(os.getcwd(), out_dir, f"lstmext-model-{os.urandom(8).hex()}.npz")
    with Partial(name) as partial:
        with writing(partial, out_dir) as file:
            np.savez(file, **bundle.to_arrays(core.spec))
        partial.admit_readers()
        yield SavedModel(partial.path, core.requested_backend)


def _absolute(task: list[Item]) -> list[Item]:
    """Make the paths absolute, since a worker may have another working folder."""
    here = os.getcwd()
    return [
        item._replace(source=os.path.join(here, item.source), output=os.path.join(here, item.output)) for item in task
    ]

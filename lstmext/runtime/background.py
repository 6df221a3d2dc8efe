"""Runs calls on a shared pool of threads. A call that waits for another holds no thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from lstmext import system
from lstmext.backends.cpu import threads

Result = TypeVar("Result")


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads.default_count(), "lstmext")


system.after_fork(_pool.cache_clear)  # a child has none of its threads


def submit(call: Callable[[Any], Result], x: Any) -> Future[Result]:
    """Start `call(x)` and return its future. If x is another call's future, wait for it and use its y."""
    future: Future[Result] = Future()

    def run() -> None:
        if isinstance(x, Future) and x.cancelled():
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                earlier = x.result() if isinstance(x, Future) else None
                future.set_result(call(x if earlier is None else earlier[0] if isinstance(earlier, tuple) else earlier))
            except BaseException as error:
                future.set_exception(error)

    def start(_: object = None) -> None:
        try:
            _pool().submit(run)
        except RuntimeError:  # Python is exiting, and waits for this thread
            run()

    if isinstance(x, Future):
        x.add_done_callback(start)
    else:
        start()
    return future

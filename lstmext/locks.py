"""A lock for a whole process, which a forked child does not inherit held."""

import threading

from lstmext import system


class ForkSafeLock:
    def __init__(self) -> None:
        self._renew()
        system.after_fork(self._renew)  # the thread that held it does not exist there

    def _renew(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

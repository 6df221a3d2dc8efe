"""How many threads this process should use."""

import os

from lstmext import system
from lstmext.backends.cpu.engine import core_count, has_openmp


def default_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(requested) if requested.isdecimal() and int(requested) > 0 else available_cores()


def budget() -> int:
    """Return the threads that concurrent calls share. A forked child gets one, because libgomp would hang on more."""
    return 1 if system.is_forked() else max(default_count(), available_cores())


def available_cores() -> int:
    return min([_allowed_cores(), *system.core_quotas()])


def _allowed_cores() -> int:
    if has_openmp():
        return core_count()  # OMP_PROC_BIND may have pinned this thread, and OpenMP knows what was allowed before
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

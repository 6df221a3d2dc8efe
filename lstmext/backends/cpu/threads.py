"""How many threads this process should use."""

import math
import os
from pathlib import Path

from lstmext.backends.cpu.engine import core_count, has_openmp

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags of /proc/PID/stat


def default_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(requested) if requested.isdecimal() and int(requested) > 0 else available_cores()


def budget() -> int:
    """Return the threads that concurrent calls share. A forked child gets one, because libgomp would hang on more."""
    fields = _read(Path("/proc/self/stat")).rpartition(")")[2].split()
    if fields and int(fields[6]) & _FORKED_WITHOUT_EXEC:
        return 1
    return max(default_count(), available_cores())


def available_cores() -> int:
    return min([_allowed_cores(), *cgroup_quotas(_read(Path("/proc/self/cgroup")), Path("/sys/fs/cgroup"))])


def _allowed_cores() -> int:
    if has_openmp():
        return core_count()  # OMP_PROC_BIND may have pinned this thread, and OpenMP knows what was allowed before
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cgroup_quotas(memberships: str, root: Path) -> list[int]:
    """Return the CPU quota, rounded up to cores, of each of the process's cgroups and their ancestors that has one."""
    quotas = []
    for line in memberships.splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                limit = _read(root / folder / "cpu.max").split()
            elif "cpu" in controllers.split(","):
                limit = [_read(root / "cpu" / folder / f"cpu.cfs_{part}_us").strip() for part in ("quota", "period")]
            else:
                break
            if limit and limit[0].isdecimal():
                quotas.append(math.ceil(int(limit[0]) / int(limit[1])))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""

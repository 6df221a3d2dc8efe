"""All that differs between Linux, macOS and Windows."""

from __future__ import annotations

import errno
import io
import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

IGNORES_CASE = sys.platform in ("darwin", "win32")  # This is so of their usual file systems.
_FORKED_WITHOUT_EXEC = 0x40  # This is PF_FORKNOEXEC, in the flags of /proc/PID/stat.


def is_forked() -> bool:
    """Return whether this process is a copy of its parent, as far as the system tells."""
    fields = _read(Path("/proc/self/stat")).rpartition(")")[2].split() if sys.platform == "linux" else []
    return bool(fields and int(fields[6]) & _FORKED_WITHOUT_EXEC)


def core_quotas() -> list[int]:
    return cgroup_quotas(_read(Path("/proc/self/cgroup")), Path("/sys/fs/cgroup")) if sys.platform == "linux" else []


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


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _kernel, _security = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))
    _kernel.CreateFileW.restype = wintypes.HANDLE
    _READ_AND_WRITE, _SHARE_ALL, _CREATE_NEW, _OPEN_EXISTING, _NO_LINK = 0xC000_0000, 7, 1, 3, 0x20_0000
    _EXCLUSIVE_AT_ONCE, _LOCK_VIOLATION, _ACCESS_LIST, _READ_ATTRIBUTES = 3, 33, 4, 0x80

    class _Overlapped(ctypes.Structure):
        _fields_ = (("internal", ctypes.c_size_t * 2), ("offset", ctypes.c_uint64), ("event", wintypes.HANDLE))

    def after_fork(function: Callable[[], object]) -> None:
        """Windows has no fork."""

    def _open(path: str, disposition: int, access: int = _READ_AND_WRITE, flags: int = _NO_LINK) -> int:
        """Unlike os.open, this lets the file be renamed or removed while it is open, and so while it is locked."""
        handle = _kernel.CreateFileW(path, access, _SHARE_ALL, None, disposition, flags, None)
        if handle == wintypes.HANDLE(-1).value:
            raise OSError(None, ctypes.FormatError(code := ctypes.get_last_error()), path, code)
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)

    def create(path: str, mode: int) -> int:
        return _open(path, _CREATE_NEW)

    def open_to_lock(path: str) -> int:
        return _open(path, _OPEN_EXISTING)

    def lock(file: int) -> bool | None:
        """A lock keeps others from reading what it covers, so this is on a byte that no file reaches."""
        handle, place = wintypes.HANDLE(msvcrt.get_osfhandle(file)), _Overlapped(offset=1 << 62)
        if _kernel.LockFileEx(handle, _EXCLUSIVE_AT_ONCE, 0, 1, 0, ctypes.byref(place)):
            return True
        return False if ctypes.get_last_error() == _LOCK_VIOLATION else None

    def changed_at(path: str, status: os.stat_result) -> int:
        """Here st_ctime is when the file was made. The time of its last change is the fourth of FILE_BASIC_INFO."""
        facts = (ctypes.c_int64 * 5)()
        with suppress(OSError), os.fdopen(_open(path, _OPEN_EXISTING, _READ_ATTRIBUTES, 0), "rb", 0) as file:
            handle = wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno()))
            _kernel.GetFileInformationByHandleEx(handle, 0, facts, ctypes.sizeof(facts))
        return int(facts[3]) or status.st_ctime_ns

    def admit_readers(file: int) -> None:
        """The lock keeps no reader out."""

    def copy_permissions(old_path: str, old: os.stat_result, path: str, file: int) -> None:
        size = wintypes.DWORD()
        _security.GetFileSecurityW(old_path, _ACCESS_LIST, None, 0, ctypes.byref(size))
        descriptor = ctypes.create_string_buffer(size.value)
        if size.value and _security.GetFileSecurityW(old_path, _ACCESS_LIST, descriptor, size, ctypes.byref(size)):
            _security.SetFileSecurityW(path, _ACCESS_LIST, descriptor)

    def replace(path: str, target: str) -> None:
        """A file that is open can't be replaced, and a virus scanner or another writer may have it for a moment."""
        for pause in (0.001, 0.004, 0.015, 0.06, 0.2, 0.7):
            with suppress(PermissionError):
                return os.replace(path, target)
            time.sleep(pause)
        try:
            return os.replace(path, target)
        except PermissionError as cause:
            raise OSError(errno.EACCES, "it can't be replaced; another program may have it open") from cause

    def write_unnamed(target: str, contents: bytes) -> bool:
        return False

    def for_a_library(file: int) -> int | str:
        """A DLL with a C library of its own does not know our descriptors, so it gets the file's path."""
        path, handle = ctypes.create_unicode_buffer(1 << 15), wintypes.HANDLE(msvcrt.get_osfhandle(file))
        if not _kernel.GetFinalPathNameByHandleW(handle, path, len(path), 0):
            raise ctypes.WinError(ctypes.get_last_error())
        return path.value

    def is_broken_pipe(error: OSError) -> bool:
        return error.errno in (errno.EPIPE, errno.EINVAL) and error.filename is None

    def write_any_text(stream: io.TextIOWrapper) -> None:
        """A pipe or a file would get the old code page, which lacks most of the world's letters."""
        if not os.environ.get("PYTHONIOENCODING"):
            stream.reconfigure(encoding="utf-8")

    def libraries_behind(extension: str) -> list[str]:
        """A look-up in a DLL does not search those that it links to, which a wheel keeps in PACKAGE.libs."""
        folder = f"{os.path.dirname(os.path.dirname(extension))}.libs"
        return (
            [os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".dll")]
            if os.path.isdir(folder)
            else []
        )

    def end_process_after(seconds: float) -> None:
        """There is no timer of a process's own time, so this leaves room for a busy machine.

        The timer calls TerminateProcess itself. That needs no GIL, and unlike _exit it waits for no DLL to clean up.
        """
        timer, this_process, milliseconds = wintypes.HANDLE(), wintypes.HANDLE(-1), round(5000 * seconds)
        if not _kernel.CreateTimerQueueTimer(
            ctypes.byref(timer), None, _kernel.TerminateProcess, this_process, milliseconds, 0, 0
        ):
            raise ctypes.WinError(ctypes.get_last_error())

else:
    import fcntl

    def after_fork(function: Callable[[], object]) -> None:
        os.register_at_fork(after_in_child=function)

    def create(path: str, mode: int) -> int:
        """Open a file that does not exist yet, or raise FileExistsError."""
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)

    def open_to_lock(path: str) -> int:
        access = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY  # NFS locks only what is open for writing.
        return os.open(path, access | os.O_NOFOLLOW | os.O_NONBLOCK)

    def lock(file: int) -> bool | None:
        """Return whether the lock was free, or None where the file system has no locks."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return False if error.errno == errno.EAGAIN else None
        return True

    def changed_at(path: str, status: os.stat_result) -> int:
        """Return when a file or its attributes last changed."""
        return status.st_ctime_ns

    def admit_readers(file: int) -> None:
        """Share the lock, since on SMB a writer's lock keeps readers out."""
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def copy_permissions(old_path: str, old: os.stat_result, path: str, file: int) -> None:
        """Only the superuser may give a file away, but others may keep its group."""
        mode = old.st_mode & 0o707 | (old.st_mode & 0o7) << 3  # If the group changes, it gets only what anyone had.
        for owner in (old.st_uid, -1):
            with suppress(OSError):
                os.fchown(file, owner, old.st_gid)
                mode = old.st_mode
        with suppress(OSError):
            os.fchmod(file, mode)

    replace = os.replace

    def write_unnamed(target: str, contents: bytes) -> bool:
        """Fill a file that has no name, which can leave nothing over, and then name it. Only Linux can."""
        with suppress(OSError):
            file = os.open(os.path.dirname(target) or ".", os.O_WRONLY | getattr(os, "O_TMPFILE", 0), 0o666)
            try:
                if os.write(file, contents) == len(contents):
                    os.link(f"/proc/self/fd/{file}", target, src_dir_fd=file)  # Any dir_fd makes it follow that link.
                    return True
            finally:
                os.close(file)
        return False

    def for_a_library(file: int) -> int | str:
        """Return what a C library can open the file by. It gets a descriptor of its own, which it closes."""
        return os.dup(file)

    def is_broken_pipe(error: OSError) -> bool:
        return error.errno == errno.EPIPE

    def write_any_text(stream: io.TextIOWrapper) -> None:
        """The locale says how a standard stream is encoded."""

    def libraries_behind(extension: str) -> list[str]:
        """Return the files in which to look for a function that a Python extension links to."""
        return [extension]

    def end_process_after(seconds: float) -> None:
        """Have the process killed once it has used so much CPU time, even if it never lets go of the GIL."""
        import signal

        signal.setitimer(signal.ITIMER_PROF, seconds)

"""All that differs between Linux, macOS and Windows."""

from __future__ import annotations

import errno
import io
import math
import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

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


# The first branch says what each function does, and the second why Windows differs.
if sys.platform != "win32":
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

    def is_at(file: int, path: str) -> bool:
        """Return whether an open file is the one that has this name now."""
        return os.path.samestat(os.fstat(file), os.lstat(path))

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

    def for_a_library(file: IO[bytes]) -> int | str:
        """Return what a C library can open the file by. It gets a descriptor of its own, which it closes."""
        return os.dup(file.fileno())

    def matching(pattern: Path) -> list[Path]:
        """Return the files that a command's argument stands for. The shell has expanded any wildcards."""
        return [pattern]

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

else:
    import ctypes
    import glob
    import msvcrt
    from ctypes import wintypes
    from functools import partial

    _kernel, _security = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))
    _kernel.CreateFileW.restype = wintypes.HANDLE
    _GENERIC_READ_AND_WRITE = 0xC000_0000
    _FILE_READ_ATTRIBUTES = 0x80
    _FILE_SHARE_ALL = 7
    _CREATE_NEW, _OPEN_EXISTING = 1, 3
    _OPEN_REPARSE_POINT = 0x20_0000
    _LOCKFILE_EXCLUSIVE_IMMEDIATELY = 3
    _ERROR_LOCK_VIOLATION = 33
    _DACL_SECURITY_INFORMATION = 4

    class _Overlapped(ctypes.Structure):
        _fields_ = (("internal", ctypes.c_size_t * 2), ("offset", ctypes.c_uint64), ("event", wintypes.HANDLE))

    def after_fork(function: Callable[[], object]) -> None:
        """Windows has no fork."""

    def _open(
        path: str, disposition: int, access: int = _GENERIC_READ_AND_WRITE, flags: int = _OPEN_REPARSE_POINT
    ) -> int:
        """Unlike os.open, this lets the file be renamed or removed while it is open, and so while it is locked."""
        handle = _kernel.CreateFileW(path, access, _FILE_SHARE_ALL, None, disposition, flags, None)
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
        if _kernel.LockFileEx(handle, _LOCKFILE_EXCLUSIVE_IMMEDIATELY, 0, 1, 0, ctypes.byref(place)):
            return True
        return False if ctypes.get_last_error() == _ERROR_LOCK_VIOLATION else None

    def is_at(file: int, path: str) -> bool:
        """Some network drives give a file a new number each time. There, the lock alone must do."""
        named = os.lstat(path)
        return os.path.samestat(os.fstat(file), named) or not os.path.samestat(named, os.lstat(path))

    def changed_at(path: str, status: os.stat_result) -> int:
        """Here st_ctime is when the file was made. The time of its last change is the fourth of FILE_BASIC_INFO."""
        facts = (ctypes.c_int64 * 5)()
        with suppress(OSError), os.fdopen(_open(path, _OPEN_EXISTING, _FILE_READ_ATTRIBUTES, 0), "rb", 0) as file:
            handle = wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno()))
            _kernel.GetFileInformationByHandleEx(handle, 0, facts, ctypes.sizeof(facts))
        return int(facts[3]) or status.st_ctime_ns

    def admit_readers(file: int) -> None:
        """The lock keeps no reader out."""

    def copy_permissions(old_path: str, old: os.stat_result, path: str, file: int) -> None:
        size = wintypes.DWORD()
        read = partial(_security.GetFileSecurityW, old_path, _DACL_SECURITY_INFORMATION)
        read(None, 0, ctypes.byref(size))
        descriptor = ctypes.create_string_buffer(size.value)
        if size.value and read(descriptor, size, ctypes.byref(size)):
            _security.SetFileSecurityW(path, _DACL_SECURITY_INFORMATION, descriptor)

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

    def for_a_library(file: IO[bytes]) -> int | str:
        """A DLL with a C library of its own does not know our descriptors, so it gets the file's path."""
        return file.name

    def matching(pattern: Path) -> list[Path]:
        """The shell leaves * and ? to the program. No name can hold those, but one can hold brackets."""
        if not set("*?") & set(str(pattern).removeprefix(pattern.drive)):
            return [pattern]
        if not (names := glob.glob(str(pattern).replace("[", "[[]"))):
            raise OSError(errno.ENOENT, "no file matches", str(pattern))
        return sorted(map(Path, names))

    def is_broken_pipe(error: OSError) -> bool:
        """A write to a closed pipe gives EINVAL, but so does many another failure, so this asks the pipe."""
        if error.errno == errno.EINVAL and error.filename is None and stat.S_ISFIFO(os.fstat(1).st_mode):
            written, handle = wintypes.DWORD(), wintypes.HANDLE(msvcrt.get_osfhandle(1))
            return not _kernel.WriteFile(handle, b"", 0, ctypes.byref(written), None)
        return error.errno == errno.EPIPE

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

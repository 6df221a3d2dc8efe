"""The one atomic write: fill a hidden partial file, then rename it.

A writer locks its partial file, and the lock dies with its process, so a file that can be locked is a leftover. Only
the holder of a file's lock may rename or remove it. A target's partial files are numbered from zero, and a writer takes
the first that is free, so leftovers are found without listing a folder that may be huge.
"""

import errno
import os
import re
import stat
import time
import zlib
from contextlib import suppress
from itertools import count

from lstmext import system

_NUMBERS_SEARCHED = 8  # More killed writers of one target than this leave files that only a sweep finds.
_MOST_LOSSES = 20  # No race is lost so often.
_SECONDS_TO_EXPIRE = 24 * 60 * 60  # Where there are no locks, age is the only sign of a leftover.
_PARTIAL_NAME = re.compile(r"\..*\.[0-9a-f]{8}\.[0-9a-f]+\.partial", re.DOTALL)


class Partial:
    """A locked file beside `target`. Unless it is committed, it is removed at the end of its `with` block."""

    _file = -1
    _losses = 0

    def __init__(self, target: str, is_swept: bool = False) -> None:
        """`is_swept` says that the folder has just been cleared of leftovers, so that none need be looked for."""
        self._target = target
        folder, name = os.path.split(target)
        # The checksum keeps apart long names that begin alike.
        stem = os.path.join(folder, f".{name[:40]}.{zlib.crc32(os.fsencode(name)):08x}")
        for number in range(0 if is_swept else _NUMBERS_SEARCHED):
            _remove_if_left_over(f"{stem}.{number}.partial")
        try:
            old = _check_replaceable(target)
            for number in count():
                self.path = f"{stem}.{number}.partial"
                if self._create(0o600 if old else 0o666):
                    break
        except OSError as cause:
            raise OSError(cause.errno, cause.strerror, target) from None
        if old:
            system.copy_permissions(target, old, self.path, self._file)

    def _create(self, mode: int) -> bool:
        """Create and lock the file at `path`. Return False if that name is another writer's."""
        try:
            self._file = system.create(self.path, mode)
        except FileExistsError:
            return _remove_if_left_over(self.path) and self._create(mode)
        if system.lock(self._file) is False or not _is_at(self._file, self.path):
            self._close()  # Another writer took it for a leftover before we could lock it.
            self._losses += 1
            if self._losses > _MOST_LOSSES:
                raise OSError(errno.EIO, "this file system does not say which file is which, so no write is safe")
        return self._file >= 0

    def fileno(self) -> int:
        return self._file

    def admit_readers(self) -> None:
        system.admit_readers(self._file)

    def commit(self) -> None:
        try:
            if os.path.lexists(self._target):
                _flush(self._file)
            os.close(os.dup(self._file))  # NFS reports a failed write at a close. The original keeps the lock.
            if not _is_at(self._file, self.path):  # It was removed, and the name may now be another writer's.
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
            system.replace(self.path, self._target)
        except OSError as cause:
            raise OSError(cause.errno, cause.strerror, self._target) from None
        self._close()

    def _close(self) -> None:
        file, self._file = self._file, -1
        os.close(file)

    def __enter__(self) -> "Partial":
        return self

    def __exit__(self, *error: object) -> None:
        if self._file >= 0:
            with suppress(OSError):
                if _is_at(self._file, self.path):
                    os.unlink(self.path)
            with suppress(OSError):
                self._close()

    __del__ = __exit__  # Ctrl-C can come before the block is entered.


def write_small(target: str, contents: bytes) -> bool:
    """Write one of many files in a folder that has just been swept, and return whether that worked.

    Each system call hands the GIL to another thread, and a Partial makes a dozen. Linux needs only four for a new file.
    """
    if system.write_unnamed(target, contents):
        return True
    with suppress(OSError), Partial(target, is_swept=True) as partial:
        if os.write(partial.fileno(), contents) == len(contents):
            partial.commit()
            return True
    return False


def sweep(folder: str | os.PathLike[str]) -> None:
    """Remove what killed writers left in a folder, whatever their targets."""
    for name in filter(_PARTIAL_NAME.fullmatch, os.listdir(folder)):
        _remove_if_left_over(os.path.join(folder, name))


def _check_replaceable(target: str) -> os.stat_result | None:
    """Return the status of the file that is there now, if there is one."""
    try:
        old = os.lstat(target)
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
    # A rename would replace even a read-only file, and so would the superuser's write.
    if not old.st_mode & 0o222 or not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return old


def _flush(file: int) -> None:
    """After a power cut, a rename may have reached the disk before the contents, and then both versions are lost."""
    try:
        os.fsync(file)
    except OSError as error:
        if error.errno != errno.EINVAL:  # This file system has no fsync.
            raise


def _is_at(file: int, path: str) -> bool:
    try:
        return system.is_at(file, path)
    except OSError:
        return False


def _remove_if_left_over(path: str) -> bool:
    with suppress(OSError):
        file = system.open_to_lock(path)
        try:
            is_free = system.lock(file)
            is_expired = is_free is None and time.time() - os.fstat(file).st_mtime > _SECONDS_TO_EXPIRE
            if (is_free or is_expired) and _is_at(file, path):
                os.unlink(path)
                return True
        finally:
            os.close(file)
    return False

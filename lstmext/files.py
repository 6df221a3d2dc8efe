"""Opening files with clear errors, and writing them whole or not at all."""

import os
import random
import re
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

from lstmext import limits
from lstmext.errors import InputError

FilePath = str | os.PathLike[str]

_PARTIAL = re.compile(r"(.*)\.[0-9a-f]{16}\.partial", re.DOTALL)
_names = random.Random()  # os.urandom would release the GIL for each name
os.register_at_fork(after_in_child=_names.seed)


def check_start(start: bytes, error: type[ValueError]) -> None:
    """Raise `error` with the plain reasons that a file which begins so holds nothing to read."""
    if not start:
        raise error("the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise error("the file is only a Git LFS pointer; fetch its contents with: git lfs pull")


def check_archive(file: IO[bytes], error: type[ValueError]) -> None:
    """Hold a zip file to the limits, by what its directory declares."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    limits.check("the number of members", len(members), limits.MOST_ENTRIES, error)
    limits.check("the unpacked size in bytes", sum(member.file_size for member in members), limits.MOST_BYTES, error)


def check_folder(out_dir: object) -> None:
    if not isinstance(out_dir, str | os.PathLike) or not os.fspath(out_dir) or os.path.isfile(out_dir):
        raise InputError(f"the results need a folder, which {str(out_dir)!r} is not")


def _partial_stem(name: str) -> str:
    """Hidden, never too long, and different for names that begin alike."""
    return f".{name[:40]}.{zlib.crc32(os.fsencode(name)):08x}"


def partial_path(path: str) -> str:
    """Where to write a file until it is complete."""
    folder, separator, name = path.rpartition(os.sep)
    return f"{folder}{separator}{_partial_stem(name)}.{_names.getrandbits(64):016x}.partial"


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete."""
    target, mode = os.fspath(path), None
    with suppress(FileNotFoundError):
        if stat.S_ISLNK(mode := os.lstat(target).st_mode):
            target, mode = os.path.realpath(target), None
            mode = os.stat(path).st_mode
    if mode and not stat.S_ISREG(mode):  # a pipe or a device can't be replaced
        with open(path, "wb") as file:
            yield file
        return
    partial = partial_path(target)
    try:
        with open(partial, "xb") as file:
            if mode:
                os.chmod(file.fileno(), mode)
            yield file
        os.replace(partial, target)
    except BaseException as cause:
        with suppress(OSError):
            os.unlink(partial)
        if isinstance(cause, OSError) and cause.filename in (None, partial):
            raise OSError(cause.errno, cause.strerror or str(cause), os.fspath(path)) from cause
        raise


def remove_partials(folder: Path, names: Iterable[str]) -> None:
    """Clear what killed writers of these files left behind."""
    partials = [match for entry in os.listdir(folder) if entry[0] == "." and (match := _PARTIAL.fullmatch(entry))]
    stems = set(map(_partial_stem, names)) if partials else set()
    for match in partials:
        if match[1] in stems:
            (folder / match[0]).unlink(missing_ok=True)

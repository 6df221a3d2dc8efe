"""Opening files with clear errors, and writing them whole or not at all."""

import io
import os
import stat
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, BinaryIO, cast

from lstmext import limits
from lstmext.errors import InputError
from lstmext.io.atomic import Partial

FilePath = str | os.PathLike[str]
Identity = tuple[int, int] | str


def check_start(start: bytes, error: type[ValueError]) -> None:
    """Raise `error` if a file's first bytes show that it is empty, or only a Git LFS pointer."""
    if not start:
        raise error("the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise error("the file is only a Git LFS pointer; fetch its contents with: git lfs pull")


def check_archive(file: IO[bytes], error: type[ValueError]) -> None:
    """Refuse a zip file whose directory declares too many members or bytes."""
    import zipfile  # it is slow to import, and a run on a .npy does not need it

    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    limits.check("the number of members", len(members), limits.MOST_ENTRIES, error)
    limits.check("the unpacked size in bytes", sum(member.file_size for member in members), limits.MOST_BYTES, error)


@contextmanager
def blaming_the_file(error: type[ValueError], message: str) -> Iterator[None]:
    """Turn a library's failure on a damaged file into `error`, with the reason in place of the {} in `message`.

    Libraries fail in too many ways to list, so an error is judged by where it was raised. One from our own code passes.
    """
    try:
        yield
    except Exception as cause:
        *_, (innermost, _line) = traceback.walk_tb(cause.__traceback__)
        if isinstance(cause, MemoryError) or innermost.f_globals.get("__name__", "").startswith("lstmext."):
            raise
        raise error(message.format(cause)) from cause


def identity(path: FilePath, status: os.stat_result) -> Identity:
    """Return what is equal only for one file, by whatever name. Some network drives give every file the number 0."""
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.normcase(os.path.realpath(path))


def check_folder(out_dir: object) -> None:
    if not isinstance(out_dir, str | os.PathLike) or not os.fspath(out_dir) or os.path.isfile(out_dir):
        raise InputError(f"the results need a folder, which {str(out_dir)!r} is not")


@contextmanager
def writing(partial: Partial, shown: FilePath) -> Iterator[BinaryIO]:
    """Open a partial file for writing. Errors name `shown`, since users never see the partial file's name."""
    try:
        with open(partial.fileno(), "wb", closefd=False) as file:
            cast(io.FileIO, file.raw).name = partial.path
            yield file
    except OSError as cause:
        if cause.filename is not None:
            raise
        raise OSError(cause.errno, cause.strerror or str(cause), os.fspath(shown)) from cause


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
    with Partial(target) as partial:
        with writing(partial, path) as file:
            yield file
        partial.commit()

"""NumPy's .npy and .npz files, read with their declared sizes checked first. Nothing is ever unpickled."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from lstmext.arrays import Array
from lstmext.io.files import blaming_the_file, check_archive, check_start

MAGIC = npy_format.MAGIC_PREFIX
_DAMAGED = "the file is truncated or damaged: {}"
_NOT_PLAIN = (
    "the file is not a .npy or .npz, or it holds pickled objects, which are never loaded. "
    "Save plain arrays, with numpy.save(path, array) or numpy.savez(path, **arrays)"
)


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@lru_cache(maxsize=4096)
def _parse(text: bytes) -> NpyHeader:
    """The result is cached, because parsing a header takes longer than reading a small file."""
    file = io.BytesIO(text)
    is_first_version = npy_format.read_magic(file) == (1, 0)
    return NpyHeader(
        *(npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0)(file)
    )


def read_header(file: IO[bytes], size: int, error: type[ValueError]) -> NpyHeader:
    """Read up to the data of a .npy that is `size` bytes long."""
    start = file.read(10)
    if not start.startswith(MAGIC):
        check_start(start + file.read(64), error)
        raise error(_NOT_PLAIN)
    start += b"" if start[6:7] == b"\1" else file.read(2)  # after version 1, the header's length has four bytes
    text = start + file.read(min(int.from_bytes(start[8:], "little"), 1 << 16))
    try:
        header = _parse(text)
    except Exception as cause:  # NumPy's parser has errors of many kinds
        raise error(_DAMAGED.format(cause)) from cause
    if header.dtype.hasobject or header.dtype.subdtype:
        raise error(_NOT_PLAIN)
    if min(header.shape, default=0) < 0 or header.nbytes > size - len(text):
        raise error(_DAMAGED.format(f"it declares {header.shape} of {header.dtype} in {size:,} bytes"))
    return header


def read_values(file: IO[bytes], header: NpyHeader, error: type[ValueError]) -> Array:
    try:
        return np.ndarray(
            header.shape, header.dtype, file.read(header.nbytes), order="F" if header.fortran_order else "C"
        )
    except (TypeError, ValueError) as cause:
        raise error(_DAMAGED.format(cause)) from cause


def read_archive(file: IO[bytes], error: type[ValueError]) -> dict[str, Array]:
    import zipfile  # it is slow to import

    arrays = {}
    with blaming_the_file(error, _DAMAGED):
        check_archive(file, error)
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                with archive.open(member) as stream:
                    header = read_header(stream, member.file_size, error)
                    arrays[member.filename.removesuffix(".npy")] = read_values(stream, header, error)
    return arrays


def is_archive(file: IO[bytes]) -> bool:
    start = file.read(2)
    file.seek(0)
    return start == b"PK"


@lru_cache(maxsize=4096)
def header_bytes(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """Return the bytes that come before the values of a C-ordered array."""
    file = io.BytesIO()
    npy_format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return file.getvalue()


def write_growing(file: IO[bytes], parts: Iterator[Array]) -> None:
    """Write an array that comes in parts along its first axis. NumPy's header has room for that axis to grow."""
    if not file.seekable():
        write(file, np.concatenate(list(parts)))
        return
    write(file, first := next(parts))
    rows = len(first)
    for part in parts:
        file.write(np.ascontiguousarray(part).data)
        rows += len(part)
    file.seek(0)
    file.write(header_bytes((rows, *first.shape[1:]), first.dtype))


def write(file: IO[bytes], array: Array) -> None:
    file.write(header_bytes(array.shape, array.dtype))
    file.write(np.ascontiguousarray(array).data)

"""Input files: a .npy that is x, or an .npz with x and maybe h0, c0 and lengths; and lengths or a state apart."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from lstmext.arrays import Array, State
from lstmext.errors import InputError, listed
from lstmext.io import npy
from lstmext.io.files import FilePath


@dataclass
class OnDisk:
    """An x that has not been read yet. Its file is open at the first value."""

    file: IO[bytes]
    header: npy.Header

    @property
    def shape(self) -> tuple[int, ...]:
        return self.header.shape

    def read(self, shape: tuple[int, ...]) -> Array:
        """The next values, in this shape."""
        return npy.read_values(self.file, npy.Header(shape, *self.header[1:]), InputError)


@dataclass
class Call:
    x: Array | OnDisk
    state: State | None = None
    lengths: Array | None = None

    def whole_x(self) -> Array:
        if isinstance(self.x, OnDisk):
            self.x = self.x.read(self.x.shape)
        return self.x


@contextmanager
def opened(path: FilePath) -> Iterator[tuple[IO[bytes], int]]:
    """A file and its size."""
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as cause:
        raise InputError(cause.strerror) from cause
    with file:
        yield file, os.fstat(file.fileno()).st_size


def read_call(file: IO[bytes], size: int) -> Call:
    if not npy.is_archive(file):
        return Call(OnDisk(file, npy.read_header(file, size, InputError)))
    arrays = npy.read_archive(file, InputError)
    if "x" not in arrays or arrays.keys() - {"x", "h0", "c0", "lengths"}:
        raise InputError(f"it holds {listed(arrays) or 'nothing'}, but an input holds x and maybe h0, c0, lengths")
    return Call(arrays["x"], _state_in(arrays) if arrays.keys() & {"h0", "c0"} else None, arrays.get("lengths"))


def read_lengths(file: IO[bytes], size: int) -> Array:
    if not npy.is_archive(file):
        return npy.read_values(file, npy.read_header(file, size, InputError), InputError)
    arrays = npy.read_archive(file, InputError)
    if "lengths" in arrays:
        return arrays["lengths"]
    if len(arrays) != 1:
        raise InputError(f"it holds {listed(arrays) or 'nothing'}, but needs just one array, or one named lengths")
    return arrays.popitem()[1]


def read_state(file: IO[bytes], size: int) -> State:
    if not npy.is_archive(file):
        shape = npy.read_header(file, size, InputError).shape
        raise InputError(
            f"it is a .npy, with one array of shape {shape}, but a state is h and c; use numpy.savez(path, h=h, c=c)"
        )
    return _state_in(npy.read_archive(file, InputError))


def _state_in(arrays: dict[str, Array]) -> State:
    pairs = [(arrays[h], arrays[c]) for h, c in (("h", "c"), ("h0", "c0")) if h in arrays and c in arrays]
    if len(pairs) != 1:
        raise InputError(f"it holds {listed(arrays) or 'no named arrays'}, but a state is h and c, or else h0 and c0")
    return pairs[0]

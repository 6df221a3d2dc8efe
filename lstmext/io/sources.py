"""Where a model comes from: a path, or bytes that never touch the disk."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import IO

from lstmext.errors import InputError

Given = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]


class InMemory:
    """Bytes, with those of a Path's methods that read them. They have no suffix, and no files beside them."""

    suffix = ""

    def __init__(self, data: bytes, name: str = "the model's bytes") -> None:
        self._data, self._name = data, name

    def open(self, mode: str) -> IO[bytes]:
        return io.BytesIO(self._data)

    def read_bytes(self) -> bytes:
        return self._data

    def __str__(self) -> str:
        return self._name


Source = Path | InMemory


def source_of_model(given: Given) -> Source:
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if isinstance(given, bytes | bytearray | memoryview):
        return InMemory(bytes(given))
    if isinstance(given, io.TextIOBase):
        raise InputError("the model's file is open as text; open it with the mode 'rb'")
    if not hasattr(given, "read"):
        kind = type(given).__name__
        raise InputError(f"a model is a path, bytes or an open file, not a {kind}; LSTM.from_arrays takes a mapping")
    if not (data := given.read()):
        raise InputError("nothing is left to read in the model's file; if you have just written it, call seek(0)")
    return InMemory(data, str(getattr(given, "name", "the model's file")))


def size_in_bytes(source: Source) -> int:
    return source.stat().st_size if isinstance(source, Path) else len(source.read_bytes())


def start_of(source: Source, count: int) -> bytes:
    with source.open("rb") as file:
        return file.read(count)

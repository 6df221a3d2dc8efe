"""Input files: a .npy that holds x, or an .npz that holds x (or x0, x1...) and maybe the lengths and a state."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.layouts import label
from lstmext.backends.signature import alone_or_all
from lstmext.errors import InputError, listed
from lstmext.io import npy
from lstmext.io.files import FilePath
from lstmext.io.kinds import check_is_read
from lstmext.ir.program import Program
from lstmext.state import State, state_of


@dataclass
class OnDisk:
    """An x that has not been read yet. Its file is open at the first value."""

    file: IO[bytes]
    header: npy.NpyHeader

    @property
    def shape(self) -> tuple[int, ...]:
        return self.header.shape

    def read(self, shape: tuple[int, ...]) -> Array:
        """Read the file's next values, as an array of this shape."""
        return npy.read_values(self.file, npy.NpyHeader(shape, *self.header[1:]), InputError)


@dataclass
class CallInput:
    x: tuple[Array | OnDisk, ...]
    state: State | None = None
    lengths: Array | tuple[Array | None, ...] | None = None

    def whole_x(self) -> Any:
        """Read what is still on disk, and return x in the form that a model takes."""
        self.x = tuple(part.read(part.shape) if isinstance(part, OnDisk) else part for part in self.x)
        return alone_or_all(self.x)


@contextmanager
def opened(path: FilePath) -> Iterator[tuple[IO[bytes], int]]:
    """Yield the open file and its size in bytes."""
    check_is_read(path)
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as cause:
        raise InputError(cause.strerror) from cause
    with file:
        yield file, os.fstat(file.fileno()).st_size


def read_call(file: IO[bytes], size: int, program: Program) -> CallInput:
    count = len(program.inputs)
    if not npy.is_archive(file):
        header = npy.read_header(file, size, InputError)
        if count > 1:
            raise InputError(f"it is one array, but this model has {count} inputs; save an .npz of {_names(program)}")
        return CallInput((OnDisk(file, header),))
    arrays = npy.read_archive(file, InputError)
    xs, each_lengths = ([label(stem, number, count) for number in range(count)] for stem in ("x", "lengths"))
    names = [one.port.name for one in program.inputs]
    if count > 1 and arrays.keys() >= set(names) and arrays.keys().isdisjoint(xs):
        arrays = {dict(zip(names, xs, strict=True)).get(name, name): array for name, array in arrays.items()}
    if not set(xs) <= arrays.keys() <= {*xs, *each_lengths, "h0", "c0", "lengths"}:
        raise InputError(
            f"it holds {listed(arrays) or 'nothing'}, but an input holds {_names(program)} and maybe h0, c0, lengths"
        )
    state = State(_state_in(arrays)) if arrays.keys() & {"h0", "c0"} else None
    return CallInput(tuple(arrays[name] for name in xs), state, _lengths_in(arrays, count))


def _names(program: Program) -> str:
    inputs = program.inputs
    return "x" if len(inputs) == 1 else listed((f"x{n} ({one.port.name})" for n, one in enumerate(inputs)), len(inputs))


def _lengths_in(arrays: dict[str, Array], count: int) -> Array | tuple[Array | None, ...] | None:
    each = tuple(arrays.get(f"lengths{number}") for number in range(count))
    if count == 1 or all(part is None for part in each):
        return arrays.get("lengths")
    if "lengths" in arrays:
        raise InputError("it holds both lengths for every input and lengths for one; give only one kind")
    return each


def read_lengths(file: IO[bytes], size: int, program: Program) -> Array | tuple[Array | None, ...]:
    if not npy.is_archive(file):
        return npy.read_values(file, npy.read_header(file, size, InputError), InputError)
    arrays = npy.read_archive(file, InputError)
    if (lengths := _lengths_in(arrays, len(program.inputs))) is not None:
        return lengths
    if len(arrays) != 1:
        raise InputError(f"it holds {listed(arrays) or 'nothing'}, but needs just one array, or one named lengths")
    return arrays.popitem()[1]


def read_state(file: IO[bytes], size: int, program: Program) -> State:
    """Read a state. The names h0 and c0 start a new sequence, while h and c must carry one on exactly."""
    if not npy.is_archive(file):
        shape = npy.read_header(file, size, InputError).shape
        raise InputError(
            f"it is a .npy, with one array of shape {shape}, but a state is h and c; use numpy.savez(path, h=h, c=c)"
        )
    arrays = npy.read_archive(file, InputError)
    state = _state_in(arrays)
    if state[0] is not arrays.get("h"):
        return State(state)
    rows = state[0].shape[1] if state[0].ndim == 3 else 1
    return state_of([*state, _memory_to_carry_on(program, arrays.get("memory"), rows)])


def _memory_to_carry_on(program: Program, saved: Array | None, rows: int) -> Array | None:
    way_out = "to start a new sequence from these h and c, name them h0 and c0"
    if program.looks_ahead:
        raise InputError(f"this model {program.looks_ahead}, so one run can't carry on from another; {way_out}")
    shape = (rows, program.memory.size)
    if saved is not None:
        if saved.shape != shape:
            raise InputError(f"its memory has shape {saved.shape}, but this model's has {shape}")
        return saved
    if program.implied_memory is None:
        raise InputError(
            "this model carries more than h and c, such as a convolution's history; "
            f"use the .npz that -o wrote, which holds that as memory, or, {way_out}"
        )
    return np.tile(program.implied_memory, (rows, 1)) if program.memory.size else None


def _state_in(arrays: dict[str, Array]) -> tuple[Array, Array]:
    pairs = [(arrays[h], arrays[c]) for h, c in (("h", "c"), ("h0", "c0")) if h in arrays and c in arrays]
    if len(pairs) != 1:
        raise InputError(f"it holds {listed(arrays) or 'no named arrays'}, but a state is h and c, or else h0 and c0")
    return pairs[0]

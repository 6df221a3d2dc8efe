"""The array files of `lstm-run`: reading inputs, states and lengths, and writing results."""

import io
import sys
from pathlib import Path
from typing import Any

import numpy as np

from lstmext import InputError
from lstmext.arrays import Array, State
from lstmext.errors import listed
from lstmext.files import check_readable, read_numpy, replacing

STANDARD_STREAM = Path("-")


def read_call(source: Path, lengths_path: Path | None, state_path: Path | None) -> dict[str, Any]:
    """Return the model call's x, state and lengths."""
    loaded = _read(source)
    arrays = loaded if isinstance(loaded, dict) else {"x": loaded}
    if "x" not in arrays or arrays.keys() - {"x", "h0", "c0", "lengths"}:
        raise InputError(
            f"{source} holds {listed(arrays) or 'nothing'}, but an input holds x and maybe h0, c0, lengths"
        )
    call: dict[str, Any] = {"x": arrays["x"], "lengths": arrays.get("lengths"), "state": None}
    if arrays.keys() & {"h0", "c0"}:
        call["state"] = _state_in(arrays, source)
    for name, path in (("lengths", lengths_path), ("state", state_path)):
        if path and call[name] is not None:
            raise InputError(f"{source} holds its own {name}, so --{name} would be ambiguous; give only one")
    if lengths_path:
        call["lengths"] = _read(lengths_path)
    if state_path:
        call["state"] = _state_in(_read(state_path), state_path)
    return call


def _read(path: Path) -> Array | dict[str, Array]:
    try:
        if path == STANDARD_STREAM or path.is_fifo():  # NumPy needs to seek
            data = sys.stdin.buffer.read() if path == STANDARD_STREAM else path.read_bytes()
            return read_numpy(io.BytesIO(data), InputError)
        check_readable(path, InputError)
        with path.open("rb") as file:
            return read_numpy(file, InputError)
    except InputError as error:
        raise InputError(f"{'standard input' if path == STANDARD_STREAM else path}: {error}") from error


def _state_in(arrays: Array | dict[str, Array], path: Path) -> State:
    names = list(arrays) if isinstance(arrays, dict) else []
    pairs = [(h, c) for h, c in (("h", "c"), ("h0", "c0")) if h in names and c in names]
    if len(pairs) != 1:
        raise InputError(f"{path} holds {listed(names) or 'one array'}, but a state is h and c, or else h0 and c0")
    return arrays[pairs[0][0]], arrays[pairs[0][1]]


def write_result(path: Path, y: Array, state: State) -> None:
    if path == STANDARD_STREAM:
        buffer = io.BytesIO()  # NumPy would ask a pipe for its position
        np.save(buffer, y)
        sys.stdout.buffer.write(buffer.getbuffer())
        return
    with replacing(path) as file:
        if path.suffix.lower() == ".npz":
            np.savez(file, y=y, h=state[0], c=state[1])
        else:
            np.save(file, y)

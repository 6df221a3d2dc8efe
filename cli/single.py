"""`lstm-run` on one input."""

import io
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import click
import numpy as np

from lstmext import LSTM, InputError
from lstmext.arrays import Array, State
from lstmext.batch import chunks, inputs
from lstmext.batch.inputs import Call
from lstmext.io import npy
from lstmext.io.files import replacing

from . import plot
from .common import note

STANDARD_STREAM = Path("-")


def run_one(
    model: LSTM,
    source: Path,
    output: Path | None,
    lengths: Path | None,
    state: Path | None,
    picture: Path | None,
    threads: int | None,
) -> None:
    with ExitStack() as stack:
        with _naming(source):
            call = inputs.read_call(*stack.enter_context(_opened(source)))
        _add_files(call, source, lengths, state)
        assumption = _assumed_layout(model, call.x.shape)
        try:
            if output and not picture:
                _write(output, lambda file: chunks.write_y(model, call, file, threads, output.suffix.lower() == ".npz"))
            else:
                _run_whole(model, call, output, picture, source.name, threads)
        except InputError as error:
            raise InputError(f"{error}; {assumption}" if assumption else error) from error
    if assumption:
        note(assumption)


def _run_whole(
    model: LSTM, call: Call, output: Path | None, picture: Path | None, title: str, threads: int | None
) -> None:
    x, start = call.whole_x(), time.perf_counter()
    y, final = model(x, call.state, lengths=call.lengths, threads=threads)
    seconds = time.perf_counter() - start

    def write_y(file: IO[bytes]) -> State:
        npy.write(file, y)
        return final

    if output:
        _write(output, write_y)
    else:
        _print_summary(model, x, y, final, seconds)
    if picture:
        plot.draw(model, y, title, picture)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], int]]:
    if path == STANDARD_STREAM and sys.stdin is None:
        raise InputError("it is closed")
    if path == STANDARD_STREAM or path.is_fifo():  # an .npz can't be read without seeking
        data = sys.stdin.buffer.read() if path == STANDARD_STREAM else path.read_bytes()
        yield io.BytesIO(data), len(data)
    else:
        with inputs.opened(path) as opened:
            yield opened


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{'standard input' if path == STANDARD_STREAM else path}: {error}") from error


def _add_files(call: Call, source: Path, lengths: Path | None, state: Path | None) -> None:
    for name, path in (("lengths", lengths), ("state", state)):
        if path and getattr(call, name) is not None:
            raise InputError(f"{source} holds its own {name}, so --{name} would be ambiguous; give only one")
    if lengths:
        with _naming(lengths), _opened(lengths) as (file, size):
            call.lengths = inputs.read_lengths(file, size)
    if state:
        with _naming(state), _opened(state) as (file, size):
            call.state = inputs.read_state(file, size)


def _write(output: Path, write_y: Callable[[IO[bytes]], State | None]) -> None:
    if output == STANDARD_STREAM:
        if sys.stdout is None:
            raise click.ClickException("standard output is closed")
        write_y(sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return
    with replacing(output) as file:
        if output.suffix.lower() == ".npy":
            write_y(file)
            return
        with zipfile.ZipFile(file, "w") as archive:
            with archive.open("y.npy", "w", force_zip64=True) as member:
                final = write_y(member)
            for name, part in zip("hc", final or (), strict=True):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write(member, part)


def _assumed_layout(model: LSTM, shape: tuple[int, ...]) -> str | None:
    if model._spec.batch_first is not None or len(shape) != (2 if model._spec.tokens else 3):
        return None
    return (
        f"the model records no layout, so x was read as time-major: {shape[0]} steps of a batch of {shape[1]}. "
        "Pass --batch-first or --time-major to choose."
    )


def _print_summary(model: LSTM, x: Array, y: Array, state: State, seconds: float) -> None:
    click.echo(f"x {x.shape} -> y {y.shape}, h {state[0].shape}, c {state[1].shape}")
    click.echo(f"{seconds * 1e3:.3f} ms on {model.backend} in {model.dtype}")
    click.echo("y = " + np.array2string(y, precision=4, suppress_small=True, threshold=48, edgeitems=2, prefix="y = "))

"""`lstm-run` on one input."""

import io
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import click
import numpy as np

from lstmext import LSTM, InputError
from lstmext.arguments import naming
from lstmext.arrays import Array
from lstmext.backends.layouts import label
from lstmext.batch import chunks, inputs, outputs
from lstmext.batch.inputs import CallInput
from lstmext.io.files import replacing
from lstmext.runtime.core import Core
from lstmext.runtime.model import core_of

from . import plot
from .common import STANDARD_STREAM, progress
from .settings import Files


def run_one(model: LSTM, files: Files, threads: int | None) -> None:
    core, output = core_of(model), files.output
    contents: outputs.OutputContents = "outputs and state" if output and output.suffix.lower() == ".npz" else "y"
    if output and contents == "y" and len(model.outputs) > 1:
        raise InputError(f"this model has {len(model.outputs)} outputs, which need an .npz: -o results.npz")
    with opened_call(core, files) as call:
        if output and not files.picture:
            with written(output) as file, progress() as advance:
                outputs.run_and_write(core, call, file, contents, threads, advance)
            return
        call.whole_x()  # reading is no part of the time that is shown
    start = time.perf_counter()
    ys, final = chunks.run_whole(core, call, threads)
    if output:
        with written(output) as file:
            outputs.write(file, contents, ys, final)
    else:
        _print_summary(core, call, ys, final, time.perf_counter() - start)
    if files.picture:
        plot.draw(model, ys[0], files.source.name, files.picture)


@contextmanager
def opened_call(core: Core, files: Files) -> Iterator[CallInput]:
    """Read the input, with any lengths and state. Its file stays open, since a large x is read in chunks."""
    with ExitStack() as stack:
        with naming(_shown(files.source)):
            call = inputs.read_call(*stack.enter_context(_opened(files.source)), core.program)
        for name, read in (("lengths", inputs.read_lengths), ("state", inputs.read_state)):
            if not (path := getattr(files, name)):
                continue
            if getattr(call, name) is not None:
                raise InputError(f"{files.source} holds its own {name}, so --{name} would be ambiguous; give only one")
            with naming(_shown(path)), _opened(path) as (file, size):
                setattr(call, name, read(file, size, core.program))
        yield call


def _shown(path: Path) -> str:
    return "standard input" if path == STANDARD_STREAM else str(path)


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
def written(output: Path) -> Iterator[IO[bytes]]:
    if output != STANDARD_STREAM:
        with replacing(output) as file:
            yield file
        return
    if sys.stdout is None:
        raise click.ClickException("standard output is closed")
    yield sys.stdout.buffer
    sys.stdout.buffer.flush()


def _print_summary(
    core: Core, call: CallInput, ys: tuple[Array, ...], final: chunks.StateParts, seconds: float
) -> None:
    def shapes(letter: str, parts: Sequence[Array | inputs.OnDisk]) -> str:
        return ", ".join(f"{label(letter, number, len(parts))} {part.shape}" for number, part in enumerate(parts))

    click.echo(f"{shapes('x', call.x)} -> {shapes('y', ys)}, h {final[0].shape}, c {final[1].shape}")
    click.echo(f"{seconds * 1e3:.3f} ms on {core.arithmetic}")
    for number, y in enumerate(ys):
        click.echo(preview(label("y", number, len(ys)), y))


def preview(name: str, y: Array) -> str:
    prefix = f"{name} = "
    return prefix + np.array2string(y, precision=4, suppress_small=True, threshold=48, edgeitems=2, prefix=prefix)

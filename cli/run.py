"""`lstm-run`, which is also `lstmext run`."""

import time
from pathlib import Path

import click
import numpy as np

import lstmext
from lstmext.arrays import Array, State

from .arrays import STANDARD_STREAM, read_call, write_result
from .common import (
    Command,
    backend_option,
    layout_option,
    model_argument,
    note,
    refuse_to_replace,
    select_option,
    threads_option,
)

PATH = click.Path(path_type=Path, allow_dash=True)


@click.command(cls=Command, short_help="Run a model on an input.")
@model_argument
@click.argument("source", metavar="INPUT", type=PATH)
@click.option("-o", "--output", type=PATH, help="y.npy gets y, r.npz gets y, h and c, and - is standard output.")
@select_option
@layout_option
@click.option("--lengths", type=PATH, metavar="F.npy", help="The number of steps in each row.")
@click.option("--state", type=PATH, metavar="F.npz", help="The h and c to start from, such as an earlier -o F.npz.")
@backend_option
@threads_option
@click.version_option(lstmext.__version__, message="lstmext %(version)s")
def run(
    model_path: Path,
    source: Path,
    output: Path | None,
    select: str | None,
    batch_first: bool | None,
    lengths: Path | None,
    state: Path | None,
    backend: str,
    threads: int | None,
) -> None:
    """Run the LSTM in MODEL on INPUT.

    INPUT is a .npy, a .npz with x and maybe h0, c0 and lengths, or - for a .npy on standard input.
    Without -o, this prints the shapes, the time and a preview, and writes nothing.

    \b
    Examples:
      lstm-run weights.npz input.npy
      lstm-run weights.npz input.npy --batch-first -o y.npy
    """
    if output:
        _check_output(output, [model_path, source, lengths])
    model = lstmext.load(model_path, select=select, batch_first=batch_first, backend=backend)
    call = read_call(source, lengths, state)
    assumption = _assumed_layout(model, call["x"])

    start = time.perf_counter()
    try:
        y, final = model(**call, threads=threads)
    except lstmext.InputError as error:
        raise lstmext.InputError(f"{error}; {assumption}" if assumption else error) from error
    seconds = time.perf_counter() - start
    if output:
        write_result(output, y, final)
    else:
        _print_summary(model, call["x"], y, final, seconds)
    if assumption:
        note(assumption)


def _assumed_layout(model: lstmext.LSTM, x: Array) -> str | None:
    if model._spec.batch_first is not None or x.ndim != (2 if model._spec.tokens else 3):
        return None
    return (
        f"the model records no layout, so x was read as time-major: {x.shape[0]} steps of a batch of {x.shape[1]}. "
        "Pass --batch-first or --time-major to choose."
    )


def _check_output(output: Path, sources: list[Path | None]) -> None:
    if output == STANDARD_STREAM:
        return
    if output.suffix.lower() not in (".npy", ".npz"):
        raise click.BadParameter(f"{output} must end in .npy or .npz, or be - for standard output", param_hint="-o")
    refuse_to_replace(output, sources)


def _print_summary(model: lstmext.LSTM, x: Array, y: Array, state: State, seconds: float) -> None:
    click.echo(f"x {x.shape} -> y {y.shape}, h {state[0].shape}, c {state[1].shape}")
    click.echo(f"{seconds * 1e3:.3f} ms on {model.backend} in {model.dtype}")
    click.echo("y = " + np.array2string(y, precision=4, suppress_small=True, threshold=48, edgeitems=2, prefix="y = "))

"""`lstm-run`, which is also `lstmext run`."""

import os
from pathlib import Path

import click

import lstmext
from lstmext.formats import Constants
from lstmext.runtime.observers import Event
from lstmext.runtime.precisions import Request

from . import plot
from .common import (
    PATH,
    Command,
    backend_option,
    layout_option,
    lengths_option,
    model_argument,
    precision_option,
    refuse_to_replace,
    select_option,
    set_option,
    state_option,
    threads_option,
)
from .profile import print_profile
from .single import STANDARD_STREAM, run_one


@click.command(cls=Command, short_help="Run a model on an input.")
@model_argument
@click.argument("sources", metavar="INPUT...", type=PATH, nargs=-1, required=True)
@click.option("-o", "--output", metavar="OUT", help="y.npy, r.npz for y, h and c, - for standard output, or a folder.")
@select_option
@set_option
@layout_option
@lengths_option
@state_option
@backend_option
@precision_option
@threads_option
@click.option("--jobs", type=click.IntRange(min=1), metavar="N", help="Threads for many inputs; by default, the cores.")
@click.option("--scheduler", metavar="ADDRESS", help="Run many inputs on this Dask cluster.")
@click.option("--resume", is_flag=True, help="Skip inputs whose outputs are in the folder already.")
@click.option("--profile", is_flag=True, help="Print each stage's time and GFLOP/s on standard error.")
@click.option("--plot", "picture", type=PATH, metavar="F.png", help="Draw y over time.")
@click.version_option(lstmext.__version__, message="lstmext %(version)s")
def run(
    model_path: Path,
    sources: tuple[Path, ...],
    output: str | None,
    select: str | None,
    constants: Constants,
    batch_first: bool | None,
    lengths: Path | None,
    state: Path | None,
    backend: str,
    precision: Request | None,
    threads: int | None,
    jobs: int | None,
    scheduler: str | None,
    resume: bool,
    profile: bool,
    picture: Path | None,
) -> None:
    """Run the LSTM in MODEL on each INPUT.

    An INPUT is a .npy, a .npz with x (or x0, x1...) and maybe h0, c0 and lengths, a folder of those, or - for a .npy
    on standard input. Many inputs need a folder for -o, which gets STEM.npy for each. Without -o, this prints the
    shapes, the time and a preview, and writes nothing.

    \b
    Examples:
      lstm-run weights.npz input.npy
      lstm-run weights.npz input.npy --batch-first -o y.npy
      lstm-run model.onnx recordings/ -o results/ --jobs 8 --resume
    """
    if "" in (output, scheduler):
        raise click.UsageError(f"{'-o' if output == '' else '--scheduler'} is empty")
    target = Path(output) if output else None
    to_folder = output is not None and (output.endswith(os.sep) or Path(output).is_dir())
    many = to_folder or len(sources) > 1 or sources[0].is_dir() or resume or bool(scheduler)
    if many:
        one_only = {"--lengths": lengths, "--state": state, "--plot": picture, "-": STANDARD_STREAM in sources}
        _check_many(target, to_folder, [name for name, given in one_only.items() if given], profile and bool(scheduler))
    else:
        _check_one(target, picture, [model_path, *sources, lengths])
    if many or threads:
        os.environ["OPENBLAS_NUM_THREADS"] = str(1 if many else threads)  # SciPy reads it when blas is first used

    model = lstmext.load(
        model_path, select=select, constants=constants, batch_first=batch_first, backend=backend, precision=precision
    )
    events: list[Event] = []
    if profile:
        model.add_observer(events.append)
    succeeded = True
    if many and target:
        from .many import run_many

        succeeded = run_many(model, list(sources), target, jobs, scheduler, resume, threads)
    else:
        run_one(model, sources[0], target, lengths, state, picture, threads)
    if profile:
        print_profile(events)
    if not succeeded:
        raise click.exceptions.Exit(1)


def _check_many(folder: Path | None, is_folder: bool, one_only: list[str], remote_profile: bool) -> None:
    if not is_folder and (not folder or folder == STANDARD_STREAM or folder.suffix.lower() in (".npy", ".npz")):
        raise click.UsageError(
            "many inputs, --resume and --scheduler need a folder for the results: -o FOLDER. "
            "A model with several inputs takes one .npz, with x0, x1 and so on"
        )
    if one_only:
        raise click.UsageError(f"{one_only[0]} goes with one input and one output file, not with a folder")
    if remote_profile:
        raise click.UsageError("--profile can't see a cluster's workers; leave out --scheduler")


def _check_one(output: Path | None, picture: Path | None, sources: list[Path | None]) -> None:
    if output and output != STANDARD_STREAM:
        if output.suffix.lower() not in (".npy", ".npz"):
            raise click.BadParameter(
                f"{output} must end in .npy or .npz, or in / for a folder, or be -", param_hint="-o"
            )
        refuse_to_replace(output, sources)
    if picture:
        plot.check_possible(picture)
        refuse_to_replace(picture, sources)

"""`lstm-run`, which is also `lstmext run`."""

import os
from pathlib import Path
from typing import Any

import click

import lstmext
from lstmext.errors import printable
from lstmext.formats import Constants
from lstmext.io.kinds import ARRAY_SUFFIXES, WRITTEN_SOUNDS, source_of
from lstmext.io.tables import WRITTEN_SUFFIXES
from lstmext.options import Options, Source, options_of
from lstmext.runtime.observers import Event
from lstmext.runtime.precisions import Request

from . import plot
from .common import (
    PATH,
    STANDARD_STREAM,
    Command,
    backend_option,
    grouped,
    layout_option,
    lengths_option,
    model_argument,
    precision_option,
    refuse_to_replace,
    scalers,
    select_option,
    set_option,
    state_option,
    threads_option,
)
from .data_options import COUNT, scaler_options, sound_options, table_options
from .profile import print_profile
from .single import run_one

OUTPUTS: dict[Source, tuple[str, ...]] = {
    "array": (*ARRAY_SUFFIXES, *WRITTEN_SUFFIXES),
    "table": (*WRITTEN_SUFFIXES, ".npy"),
    "sound": (*WRITTEN_SOUNDS, *WRITTEN_SUFFIXES, ".npy"),
}
FILE_SUFFIXES = {suffix for suffixes in OUTPUTS.values() for suffix in suffixes}


@click.command(cls=Command, short_help="Run a model on an input.")
@model_argument
@click.argument("sources", metavar="INPUT...", type=PATH, nargs=-1, required=True)
@grouped(
    "Results",
    click.option("-o", "--output", metavar="OUT", help="A .csv, .wav or .npy; an .npz for y, h and c; -; or a folder."),
    click.option("--plot", "picture", type=PATH, metavar="F.png", help="Draw the results."),
)
@table_options
@scaler_options
@sound_options
@grouped("Arrays", layout_option, lengths_option, state_option)
@grouped("The model", select_option, set_option)
@grouped(
    "Many inputs",
    click.option("--jobs", type=COUNT, metavar="N", help="Threads for many inputs; by default, the cores."),
    click.option("--scheduler", metavar="ADDRESS", help="Run many inputs on this Dask cluster."),
    click.option("--resume", is_flag=True, help="Skip inputs whose outputs this same job has made already."),
)
@grouped(
    "Speed",
    backend_option,
    precision_option,
    click.option(
        "--dtype", type=click.Choice(["float32", "float64"]), help="The type to compute in, if not the file's."
    ),
    threads_option,
    click.option("--profile", is_flag=True, help="Print each stage's time and GFLOP/s on standard error."),
)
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
    dtype: str | None,
    threads: int | None,
    jobs: int | None,
    scheduler: str | None,
    resume: bool,
    profile: bool,
    picture: Path | None,
    scale_x: Path | None,
    scale_y: Path | None,
    allow_pickle: bool,
    **given: Any,
) -> None:
    """Run the LSTM in MODEL on each INPUT.

    An INPUT is a table (.csv, .tsv, .txt, .xlsx, .parquet), a sound (.wav, .flac, .mp3, .ogg and more), a .npy, a .npz
    with x (or x0, x1...) and maybe h0, c0 and lengths, a folder of those, or - for a .npy on standard input. Many
    inputs need a folder for -o, which gets a file for each. Without -o, this prints a preview, and writes nothing.

    \b
    Examples:
      lstm-run model.keras prices.csv --columns Close --forecast 30 -o next.csv
      lstm-run model.onnx shops.csv --id Shop --target Sales -o fitted.csv
      lstm-run amp.nam take.wav -o out.wav
      lstm-run silero_vad.onnx talk.mp3 --segments -o speech.csv
      lstm-run weights.npz input.npy --batch-first -o y.npy
      lstm-run model.onnx recordings/ -o results/ --jobs 8 --resume
    """
    if "" in (output, scheduler):
        raise click.UsageError(f"{'-o' if output == '' else '--scheduler'} is empty")
    options = options_of(given)
    target = Path(output) if output else None
    to_folder = output is not None and (output.endswith(os.sep) or Path(output).is_dir())
    many = to_folder or len(sources) > 1 or sources[0].is_dir() or resume or bool(scheduler)
    if many:
        one_only = {"--lengths": lengths, "--state": state, "--plot": picture, "-": STANDARD_STREAM in sources}
        _check_many(target, to_folder, [name for name, one in one_only.items() if one], profile and bool(scheduler))
    else:
        _check_one(
            source_of(sources[0].name), target, picture, [model_path, *sources, lengths, state, scale_x, scale_y]
        )
    is_data = not many and _is_data(sources[0], target, options, {"--lengths": lengths, "--state": state})
    if many or threads:
        os.environ["OPENBLAS_NUM_THREADS"] = str(1 if many else threads)  # SciPy reads it when blas is first used

    model = lstmext.load(
        model_path,
        select=select,
        constants=constants,
        batch_first=batch_first,
        backend=backend,
        precision=precision,
        dtype=dtype,
    )
    if scale_x or scale_y:
        from lstmext.batch import data_files, planning

        table = planning.first_table(sources) if scale_y else None
        model, options = data_files.with_scalers(model, scalers(scale_x, scale_y, allow_pickle), options, table)
    events: list[Event] = []
    if profile:
        model.add_observer(events.append)
    succeeded = True
    if many and target:
        from .many import run_many

        succeeded = run_many(
            model, list(sources), target, jobs, scheduler, resume, threads, options, [scale_x, scale_y]
        )
    elif is_data:
        from .data import run_data

        run_data(model, sources[0], target, options, picture, threads)
    else:
        run_one(model, sources[0], target, lengths, state, picture, threads)
    if profile:
        print_profile(events)
    if not succeeded:
        raise click.exceptions.Exit(1)


def _check_many(folder: Path | None, is_folder: bool, one_only: list[str], remote_profile: bool) -> None:
    if not is_folder and (not folder or folder == STANDARD_STREAM or folder.suffix.lower() in FILE_SUFFIXES):
        raise click.UsageError(
            "many inputs, --resume and --scheduler need a folder for the results: -o FOLDER. "
            "A model with several inputs takes one .npz, with x0, x1 and so on"
        )
    if one_only:
        raise click.UsageError(f"{one_only[0]} goes with one input and one output file, not with a folder")
    if remote_profile:
        raise click.UsageError("--profile can't see a cluster's workers; leave out --scheduler")


def _is_data(source: Path, output: Path | None, options: Options, for_arrays: dict[str, Path | None]) -> bool:
    """Whether the run is one of a table or a sound, or treats an array as a table."""
    to_table = output is not None and source_of(output.name) == "table"
    if not (options.given or to_table or source_of(source.name) != "array"):
        return False
    given = {**for_arrays, "an .npz output": output and output.suffix.lower() == ".npz", "-": source == STANDARD_STREAM}
    if names := [name for name in given if given[name]]:
        raise click.UsageError(f"{names[0]} goes with arrays alone, and not with tables, sounds, windows or forecasts")
    return True


def _check_one(source: Source, output: Path | None, picture: Path | None, sources: list[Path | None]) -> None:
    if output and output != STANDARD_STREAM:
        if output.suffix.lower() not in (suffixes := OUTPUTS[source]):
            endings = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
            raise click.BadParameter(
                f"{printable(output)} must end in {endings}, or in / for a folder, or be -", param_hint="-o"
            )
        refuse_to_replace(output, sources)
    if picture:
        plot.check_possible(picture)
        refuse_to_replace(picture, sources)

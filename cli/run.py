"""`lstm-run`, which is also `lstmext run`."""

import os
from pathlib import Path
from typing import Any

import click

import lstmext
from lstmext import system
from lstmext.errors import printable
from lstmext.io.kinds import ARRAY_SUFFIXES, WRITTEN_SOUNDS, source_of
from lstmext.io.tables import WRITTEN_SUFFIXES
from lstmext.options import InputKind, options_of
from lstmext.runtime.observers import Event

from . import flags, plot
from .common import STANDARD_STREAM, Command, refuse_to_replace
from .profile import print_profile
from .settings import Files, JobSettings, ModelFile, Scalers, take
from .single import run_one

OUTPUTS: dict[InputKind, tuple[str, ...]] = {
    "array": (*ARRAY_SUFFIXES, *WRITTEN_SUFFIXES),
    "table": (*WRITTEN_SUFFIXES, ".npy"),
    "sound": (*WRITTEN_SOUNDS, *WRITTEN_SUFFIXES, ".npy"),
}
FILE_SUFFIXES = {suffix for suffixes in OUTPUTS.values() for suffix in suffixes}


@click.command(cls=Command, short_help="Run a model on an input.")
@flags.model_argument
@click.argument("sources", metavar="INPUT...", type=flags.PATH, nargs=-1, required=True)
@flags.grouped(
    "Results",
    click.option("-o", "--output", metavar="OUT", help="A .csv, .wav or .npy; an .npz for y, h and c; -; or a folder."),
    click.option("--plot", "picture", type=flags.PATH, metavar="F.png", help="Draw the results."),
)
@flags.table_options
@flags.scaler_options
@flags.sound_options
@flags.grouped("Arrays", flags.layout_option, flags.lengths_option, flags.state_option)
@flags.grouped("The model", *flags.FILE_OPTIONS)
@flags.grouped(
    "Many inputs",
    click.option("--jobs", type=flags.COUNT, metavar="N", help="Threads for many inputs; by default, the cores."),
    click.option("--scheduler", metavar="ADDRESS", help="Run many inputs on this Dask cluster."),
    click.option("--resume", is_flag=True, help="Skip inputs whose outputs this same job has made already."),
)
@flags.grouped(
    "Speed",
    flags.backend_option,
    flags.precision_option,
    click.option(
        "--dtype", type=click.Choice(["float32", "float64"]), help="The type to compute in, if not the file's."
    ),
    flags.threads_option,
    click.option("--profile", is_flag=True, help="Print each stage's time and GFLOP/s on standard error."),
)
@click.version_option(lstmext.__version__, message="lstmext %(version)s")
def run(output: str | None, threads: int | None, profile: bool, **given: Any) -> None:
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
    model_file, scalers, job = take(ModelFile, given), take(Scalers, given), take(JobSettings, given)
    if "" in (output, job.scheduler):
        raise click.UsageError(f"{'-o' if output == '' else '--scheduler'} is empty")
    files = take(Files, given)
    sources = tuple(path for pattern in files.sources for path in system.matching(pattern))
    files = files._replace(sources=sources, output=Path(output) if output else None)
    options = options_of(given)
    to_folder = output is not None and (output.endswith(("/", os.sep)) or Path(output).is_dir())
    is_job = to_folder or len(files.sources) > 1 or files.source.is_dir() or job.resume or bool(job.scheduler)
    if is_job:
        _check_many(files, to_folder, profile and bool(job.scheduler))
    else:
        _check_one(files, [model_file.path, files.source, files.lengths, files.state, *scalers.paths])
    is_data = not is_job and files.are_data(options)
    if is_job or threads:
        os.environ["OPENBLAS_NUM_THREADS"] = str(1 if is_job else threads)  # SciPy reads it when blas is first used

    model, options = scalers.apply(model_file.load(), options, files.sources)
    events: list[Event] = []
    if profile:
        model.add_observer(events.append)
    succeeded = True
    if is_job:
        from .many import run_many

        succeeded = run_many(model, files, options, job, threads, scalers.paths)
    elif is_data:
        from .data import run_data

        run_data(model, files, options, threads)
    else:
        run_one(model, files, threads)
    if profile:
        print_profile(events)
    if not succeeded:
        raise click.exceptions.Exit(1)


def _check_many(files: Files, is_folder: bool, remote_profile: bool) -> None:
    folder = files.output
    if not is_folder and (not folder or folder == STANDARD_STREAM or folder.suffix.lower() in FILE_SUFFIXES):
        raise click.UsageError(
            "many inputs, --resume and --scheduler need a folder for the results: -o FOLDER. "
            "A model with several inputs takes one .npz, with x0, x1 and so on"
        )
    reads_a_pipe = STANDARD_STREAM in files.sources
    for_one = {"--lengths": files.lengths, "--state": files.state, "--plot": files.picture, "-": reads_a_pipe}
    if name := next(filter(for_one.get, for_one), None):
        raise click.UsageError(f"{name} goes with one input and one output file, not with a folder")
    if remote_profile:
        raise click.UsageError("--profile can't see a cluster's workers; leave out --scheduler")


def _check_one(files: Files, read: list[Path | None]) -> None:
    output, suffixes = files.output, OUTPUTS[source_of(files.source.name)]
    if output and output != STANDARD_STREAM:
        if output.suffix.lower() not in suffixes:
            endings = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
            raise click.BadParameter(
                f"{printable(output)} must end in {endings}, or in / for a folder, or be -", param_hint="-o"
            )
        refuse_to_replace(output, read)
    if files.picture:
        plot.check_possible(files.picture)
        refuse_to_replace(files.picture, read)

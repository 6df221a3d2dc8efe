"""`lstmext compare`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from lstmext.arguments import naming
from lstmext.backends.layouts import label
from lstmext.backends.signature import alone_or_all
from lstmext.ir.quantising import has_quantised_matrices
from lstmext.options import options_of
from lstmext.runtime import comparing
from lstmext.runtime.comparing import Trial
from lstmext.runtime.core import Core
from lstmext.runtime.model import core_of

from . import flags
from .common import Command, note, time_unit
from .settings import Files, ModelFile, Scalers, take
from .single import opened_call

LARGE_SHARE = 0.03  # an RMS error above this share of the output's RMS gets a note


@click.command(cls=Command, short_help="Show each precision's speed and error on your data.")
@flags.model_argument
@click.argument("source", metavar="INPUT", type=flags.PATH)
@flags.file_options
@flags.layout_option
@flags.lengths_option
@flags.state_option
@flags.threads_option
@flags.seconds_option
@flags.table_options
@flags.scaler_options
@flags.sound_options
def compare(source: Path, threads: int | None, seconds: float, **given: Any) -> None:
    """Run MODEL on INPUT at full precision, in int16 and in int8, and show the time, size and error of each.

    INPUT is as for lstm-run. Of a long table or sound, the first part is used.

    \b
    Example:
      lstmext compare model.onnx input.npy --threads 1
    """
    from lstmext.batch import data_files

    model_file, scalers = take(ModelFile, given), take(Scalers, given)
    files = Files((source,), given.pop("lengths"), given.pop("state"))
    options = options_of(given)
    is_data = files.are_data(options)
    model = model_file._replace(batch_first=is_data or model_file.batch_first).load()
    model, options = scalers.apply(model, options, files.sources)
    core = core_of(model)
    if is_data:
        with naming(source):
            run = data_files.start(core, str(source), options, threads, lambda done: None)
            core, x = run.core, alone_or_all(run.sample())
        trials = comparing.compare(core, x, seconds=seconds, threads=threads)
    else:
        with opened_call(core, files) as call:
            x = call.whole_x()
            trials = comparing.compare(core, x, call.state, lengths=call.lengths, seconds=seconds, threads=threads)
    for line in _table(trials):
        click.echo(line)
    for remark in _remarks(core, trials):
        note(remark)


def _table(trials: Sequence[Trial]) -> Iterator[str]:
    """A model's second output and those after it each add a row to every precision."""
    titles = ["precision", "time", "speed-up", "weight bytes", "output", "its RMS"]
    rows = [[*titles, "largest error", "RMS error", "arg-max differs"]]
    scale, unit = time_unit(trials[0].seconds)
    for trial in trials:
        time = f"{trial.seconds * scale:.2f} {unit}"
        first = [trial.precision, time, f"{trial.speed_up:.2f}", f"{trial.weight_bytes:,}"]
        for number, errors in enumerate(trial.errors):
            sizes = ["-" if one is None else f"{one:.3g}" for one in (errors.size, errors.largest, errors.rms)]
            share = "-" if errors.argmax_differs is None else f"{100 * errors.argmax_differs:.3g}%"
            rows.append(
                [*([""] * len(first) if number else first), label("y", number, len(trial.errors)), *sizes, share]
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *fields in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, fields, widths[1:])])


def _remarks(core: Core, trials: Sequence[Trial]) -> Iterator[str]:
    if has_quantised_matrices(core.spec):
        yield (
            f"this bundle's weights are {core.spec.precision} already, and full precision is those widened, so the "
            "errors leave out what rounding them cost. Compare the original file to see all of it."
        )
    if core.spec.dtype != "float32":
        yield f"full precision is {core.spec.dtype} here. To quantise it, load it in Python with dtype='float32'."
    if idle := [trial.precision for trial in trials[1:] if not trial.is_quantised]:
        yield f"no stage is quantised in {' or '.join(idle)}, since no matrix has a size that gains by it."
    for number, outlet in enumerate(core.program.outputs):
        name, full = label("y", number, len(core.program.outputs)), trials[0].errors[number]
        if outlet.port.width == 1:
            yield f"{name} has one feature, so its arg-max means nothing."
        if full.left_out:
            yield f"{full.left_out:,} values of {name} are NaN or infinite at full precision, and are left out."
        for trial in trials:
            if (rms := trial.errors[number].rms) and full.size and rms > LARGE_SHARE * full.size:
                yield (
                    f"{trial.precision}'s RMS error is {rms / full.size:.0%} of {name}'s RMS. "
                    "Features of very different sizes, as in a spectrum or unscaled data, are the usual cause."
                )
            if lost := trial.errors[number].lost:
                yield (
                    f"{lost:,} values of {name} are NaN or infinite in {trial.precision}, but not at full precision; "
                    "its largest and RMS errors leave them out."
                )

"""`lstmext compare`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

import lstmext
from lstmext.backends.layouts import label
from lstmext.backends.signature import alone_or_all
from lstmext.formats import Constants
from lstmext.io.kinds import source_of
from lstmext.ir.quantising import has_narrow_matrices
from lstmext.options import options_of
from lstmext.runtime import comparing
from lstmext.runtime.comparing import Trial
from lstmext.runtime.core import Core
from lstmext.runtime.model import core_of

from .common import (
    PATH,
    Command,
    layout_option,
    lengths_option,
    model_argument,
    note,
    scalers,
    seconds_option,
    select_option,
    set_option,
    state_option,
    threads_option,
    time_unit,
)
from .data_options import scaler_options, sound_options, table_options
from .single import naming, opened_call

LARGE_SHARE = 0.03  # of an output, for an error to be remarked on


@click.command(cls=Command, short_help="Show each precision's speed and error on your data.")
@model_argument
@click.argument("source", metavar="INPUT", type=PATH)
@select_option
@set_option
@layout_option
@lengths_option
@state_option
@threads_option
@seconds_option
@table_options
@scaler_options
@sound_options
def compare(
    model_path: Path,
    source: Path,
    select: str | None,
    constants: Constants,
    batch_first: bool | None,
    lengths: Path | None,
    state: Path | None,
    threads: int | None,
    seconds: float,
    scale_x: Path | None,
    scale_y: Path | None,
    allow_pickle: bool,
    **given: Any,
) -> None:
    """Run MODEL on INPUT at full precision, in int16 and in int8, and show the time, size and error of each.

    INPUT is as for lstm-run. Of a long table or sound, the first part is used.

    \b
    Example:
      lstmext compare model.onnx input.npy --threads 1
    """
    from lstmext.batch import data_files, planning

    from .data import started

    options = options_of(given)
    is_data = bool(options.given) or source_of(source.name) != "array"
    if is_data and (lengths or state):
        raise click.UsageError("--lengths and --state go with arrays alone, and not with tables, sounds or windows")
    model = lstmext.load(model_path, select=select, constants=constants, batch_first=is_data or batch_first)
    table = planning.first_table([source])
    model, options = data_files.with_scalers(model, scalers(scale_x, scale_y, allow_pickle), options, table)
    if is_data:
        with naming(source):
            run = started(model, source, options, threads, lambda done: None)
            core, x = run.core, alone_or_all(run.sample())
        trials = comparing.compare(core, x, seconds=seconds, threads=threads)
    else:
        with opened_call(core := core_of(model), source, lengths, state) as call:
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
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])


def _remarks(core: Core, trials: Sequence[Trial]) -> Iterator[str]:
    if has_narrow_matrices(core.spec):
        yield (
            f"this bundle's weights are {core.spec.precision} already, and full precision is those widened, so the "
            "errors leave out what rounding them cost. Compare the original file to see all of it."
        )
    if core.spec.dtype != "float32":
        yield f"full precision is {core.spec.dtype} here. To run it narrow, load it in Python with dtype='float32'."
    if idle := [trial.precision for trial in trials[1:] if not trial.is_narrow]:
        yield f"no stage goes narrow in {' or '.join(idle)}, since no matrix has a size that gains by it."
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

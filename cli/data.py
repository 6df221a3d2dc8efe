"""`lstm-run` on one table or sound, or on an array that is cut into windows or forecast."""

import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lstmext import LSTM
from lstmext.arrays import Array
from lstmext.batch import tabular
from lstmext.batch.recipe import Recipe, source_of
from lstmext.batch.results import Piece
from lstmext.batch.sounds import SoundRun
from lstmext.io import npy, sound
from lstmext.runtime.core import Core
from lstmext.runtime.model import core_of

from . import plot
from .common import echo
from .single import naming, preview, written


def run_data(
    model: LSTM, source: Path, output: Path | None, recipe: Recipe, picture: Path | None, threads: int | None
) -> None:
    run = _run_sound if source_of(source.name) == "sound" else _run_table
    with naming(source):
        run(core_of(model), source, output, recipe, picture, threads)


def _run_table(
    core: Core, source: Path, output: Path | None, recipe: Recipe, picture: Path | None, threads: int | None
) -> None:
    table = tabular.read(core, str(source), recipe)
    pieces: Iterable[Piece] = tabular.results(core, table, recipe, threads)
    if picture or not _is_written_in_pieces(output):
        pieces = [whole := _whole(core, pieces, output, f"{len(table.values)} rows of {', '.join(table.names) or 'x'}")]
        if picture:
            plot.draw_with_table(table, whole, bool(recipe.forecast), source.name, picture)
    if output and _is_written_in_pieces(output):
        with written(output) as file:
            tabular.write_csv(file, output.name, table, pieces, recipe)


def _run_sound(
    core: Core, source: Path, output: Path | None, recipe: Recipe, picture: Path | None, threads: int | None
) -> None:
    with sound.opened(str(source)) as opened:
        run = SoundRun(core, opened, recipe, threads)
        pieces: Iterable[Piece] = run.results()
        if picture or not _is_written_in_pieces(output):
            seen = (
                f"{opened.frames / opened.samplerate:.2f} s in {opened.channels} channel{'s' * (opened.channels > 1)}"
            )
            pieces = [whole := _whole(core, pieces, output, seen)]
            if picture:
                title = source.name + f", channel 1 of {opened.channels}" * (opened.channels > 1)
                plot.draw_over(whole.y[:, 0], run.seconds(whole.rows), "seconds", title, picture)
        if output and _is_written_in_pieces(output):
            with written(output) as file:
                run.write(file, str(output), pieces)


def _is_written_in_pieces(output: Path | None) -> bool:
    return output is not None and output.suffix.lower() != ".npy"


def _whole(core: Core, pieces: Iterable[Piece], output: Path | None, seen: str) -> Piece:
    """All the results, which are shown if there is no output, and saved if that is a .npy."""
    start = time.perf_counter()
    whole = Piece(*map(np.concatenate, zip(*pieces, strict=True)))
    y = _in_the_models_layout(core, whole.y)
    if output is None:
        echo(f"{seen} -> y {y.shape}\n{(time.perf_counter() - start) * 1e3:.3f} ms on {core.arithmetic}")
        echo(preview("y", y))
    elif not _is_written_in_pieces(output):
        with written(output) as file:
            npy.write(file, y)
    return whole


def _in_the_models_layout(core: Core, y: Array) -> Array:
    """A sound's results have an axis of channels, which one channel does without."""
    if y.ndim == 2:
        return y
    return y[:, 0] if y.shape[1] == 1 else y.swapaxes(0, 1) if core.signature.batch_first else y

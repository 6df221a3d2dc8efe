"""`lstm-run` on one table or sound, or on an array that is cut into windows or forecast."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from lstmext import LSTM
from lstmext.arguments import naming
from lstmext.batch import data_files
from lstmext.batch.labelling import describe
from lstmext.batch.results import ResultPiece
from lstmext.batch.sounds import SoundRun
from lstmext.batch.tabular import TableRun
from lstmext.options import Options
from lstmext.runtime.model import core_of

from .common import echo, progress
from .settings import Files
from .single import preview, written

ROWS_IN_A_PREVIEW = 10


def run_data(model: LSTM, files: Files, options: Options, threads: int | None) -> None:
    source, output, picture = files.source, files.output, files.picture
    lines = list[str]()
    with naming(source), progress() as advance:
        run = data_files.start(core_of(model), str(source), options, threads, advance)
        if picture and isinstance(run, TableRun):
            run.keep()
        if output:
            with written(output) as file:
                run.write(file, str(output))
        else:
            lines = _preview(run)
        if picture:
            from . import pictures

            pictures.draw(run, source.name, picture)
    for line in lines:
        echo(line)
    for line in describe(run.labeller.scores) if isinstance(run, TableRun) else ():
        echo(line, err=True)


def _preview(run: TableRun | SoundRun) -> list[str]:
    start = time.perf_counter()
    if isinstance(run, SoundRun):
        channels = f"{run.header.channels} channel{'s' * (run.header.channels > 1)}"
        seen = f"{run.header.samples / run.header.rate:.2f} s in {channels}"
        shape, shown = _of_frames(run.frames(run.pieces())) if run.options.segments else _of_arrays(run, run.pieces())
    else:
        series = f" in {len(run.table.bounds) - 1} series" * bool(run.table.ids)
        seen = f"{len(run.table.values)} rows of {', '.join(run.table.names) or 'x'}{series}"
        shape, shown = (
            _of_frames(run.labeller.frames(run.pieces())) if run.table.names else _of_arrays(run, run.pieces())
        )
    return [f"{seen} -> {shape}", f"{(time.perf_counter() - start) * 1e3:.3f} ms on {run.core.arithmetic}", shown]


def _of_frames(frames: Iterable[Any]) -> tuple[str, str]:
    import pandas as pd

    whole = pd.concat(frames, ignore_index=True)
    text = whole.to_string(index=False, max_rows=ROWS_IN_A_PREVIEW, max_cols=10, na_rep="") if len(whole) else ""
    return f"{len(whole)} result{'s' * (len(whole) != 1)}", text


def _of_arrays(run: TableRun | SoundRun, pieces: Iterable[ResultPiece]) -> tuple[str, str]:
    """Return y's shape and a preview. Only the ends are shown, so only they are kept."""
    count, kept = 0, None
    for y, _ in pieces:
        count, kept = count + len(y), y if kept is None else np.concatenate([kept, y])
        kept = np.concatenate([kept[:50], kept[-50:]]) if len(kept) > 100 else kept
    assert kept is not None
    shape = [count, *kept.shape[1:]]
    if kept.ndim == 3 and shape[1] == 1:  # one channel does without its axis
        kept, shape = kept[:, 0], shape[::2]
    elif kept.ndim == 3 and run.core.signature.batch_first:
        kept, shape = kept.swapaxes(0, 1), [shape[1], *shape[::2]]
    return f"y {tuple(shape)}", preview("y", kept)

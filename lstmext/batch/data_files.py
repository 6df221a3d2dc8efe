"""One table or sound, from its source to its results. The command, batch jobs and `run_table` all come this way."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lstmext.batch.labelling import Scores
from lstmext.batch.sounds import SoundRun, core_for
from lstmext.batch.tabular import TableRun, features_in
from lstmext.errors import InputError
from lstmext.io.files import FilePath, replacing
from lstmext.io.kinds import source_of
from lstmext.options import Options, options_of
from lstmext.runtime.core import Core, Pause
from lstmext.runtime.model import LSTM, core_of, scaled
from lstmext.runtime.series import is_frame


def start(core: Core, source: str, options: Options, threads: int | None, pause: Pause) -> TableRun | SoundRun:
    if source_of(source) == "sound":
        return SoundRun(core_for(core, source, options), source, options, threads, pause)
    return TableRun(core, source, options, threads, pause)


def run(core: Core, source: str, output: str, options: Options, threads: int | None, pause: Pause) -> Scores:
    running = start(core, source, options, threads, pause)
    with replacing(output) as file:
        running.write(file, output)
        pause(1)
    return running.labeller.scores if isinstance(running, TableRun) else {}


def with_scalers(model: LSTM, scalers: Sequence[Any], options: Options, table: Any) -> tuple[LSTM, Options]:
    """Add scalers to a model. Cutting y's scaler to the targets may need the features' names from `table`."""
    if all(scaler is None for scaler in scalers):
        return model, options
    from lstmext.runtime.scaling import UnnamedFeatures

    x, y = scalers
    try:
        return scaled(model, x, y, options), options
    except UnnamedFeatures:
        if table is None:
            raise
    options = options._replace(columns=features_in(core_of(model), table, options))
    return scaled(model, x, y, options), options


def run_table(
    model: LSTM,
    table: FilePath | Any,
    *,
    scale_x: Any = None,
    scale_y: Any = None,
    allow_pickle: bool = False,
    threads: int | None = None,
    **options: Any,
) -> Any:
    """Run a model on a table, which is a path or a frame of pandas, Polars or Arrow, and return a pandas frame.

    The options are those of lstm-run, and the result is what that writes. A scaler is a path, or what `with_scaling`
    takes. With a `target`, the frame's `attrs["scores"]` has the errors.
    """
    from lstmext.io.scalers import read_scaler

    core_of(model)
    source = os.fspath(table) if isinstance(table, str | os.PathLike) else table
    if not (source_of(source) == "table" if isinstance(source, str) else is_frame(source)):
        given = source if isinstance(source, str) else f"a {type(source).__name__}"
        raise InputError(f"run_table takes a data frame, or the path of a table such as a .csv, and not {given}")
    scalers = [
        read_scaler(Path(one), allow_pickle) if isinstance(one, str | os.PathLike) else one
        for one in (scale_x, scale_y)
    ]
    model, given_options = with_scalers(model, scalers, options_of(options), source)
    running = TableRun(core_of(model), source, given_options, threads, lambda done: None)
    import pandas as pd

    frame = pd.concat(running.labeller.frames(running.pieces()), ignore_index=True)
    frame.attrs = {"scores": scores} if (scores := running.labeller.scores) else {}
    return frame

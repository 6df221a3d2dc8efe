"""Runs a model on a table, or on an array that is treated as one: whole, by windows, or as a forecast."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.signature import each_output
from lstmext.batch import inputs
from lstmext.batch.recipe import Recipe, source_of
from lstmext.batch.results import Piece, at_the_end, by_step, writer_for
from lstmext.errors import InputError, warn
from lstmext.io.extras import require
from lstmext.io.tables.columns import Column, Table, in_order
from lstmext.runtime.core import Core
from lstmext.runtime.forecasting import check_feeds_back, check_size, forecast, is_stepped, own_window
from lstmext.runtime.series import arrays_of, check_is_one_sequence, steps_for
from lstmext.runtime.stream import open_stream
from lstmext.runtime.windows import Windows

VALUES_WRITTEN_AT_ONCE = 1 << 16


def read(core: Core, path: str, recipe: Recipe) -> Table:
    recipe.check_for(source_of(path), core.program)
    if recipe.forecast:
        check_feeds_back(core)
        check_size(core, recipe.forecast)
    if source_of(path) == "table":
        require("reading tables", "tables", "pandas")
        from lstmext.io.tables.files import read_table

        table = read_table(path, core.program.inputs[0].port.width, recipe.columns, recipe.decimal)
        return in_order(table, core.spec.columns, recipe.columns is not None)
    with inputs.opened(path) as (file, size):
        call = inputs.read_call(file, size, core.program)
        (x,) = arrays_of(core, call.whole_x())
    check_is_one_sequence(core, [x], ". Windows, forecasts and CSV need that")
    if call.state or call.lengths is not None:
        raise InputError("windows, forecasts and CSV need one sequence, with no state or lengths")
    return Table(x if x.ndim == 2 else x[:, None], [])


def results(
    core: Core, table: Table, recipe: Recipe, threads: int | None, pause: Callable[[], None] = lambda: None
) -> Iterator[Piece]:
    """`pause` may raise, between pieces of the work, to stop."""
    x = steps_for(core.program.inputs[0].port, table.values)
    if recipe.forecast:
        y = forecast(core, x, recipe.forecast, recipe.window, threads=threads, pause=pause)
        _warn_if_unscaled(x, y)
        yield Piece(y, len(x) + np.arange(len(y)))
    elif window := recipe.window or (own_window(core) if core.program.is_summary else None):
        windows, done = Windows(core, [x], window, recipe.hop or 1), 0
        for ys in windows.pieces(threads=threads):
            pause()
            y = at_the_end(core.program, ys)
            yield Piece(y, np.array(windows.last_steps[done : done + len(y)]))
            done += len(y)
    elif recipe.hop:
        raise InputError("--hop is the distance between windows, so it needs --window")
    elif is_stepped(core) and core.program.is_summary:
        stream = open_stream(core, 1, None, threads)
        each = []
        for step in x:
            pause()
            each.append(at_the_end(core.program, each_output(stream.step(step[None]))))
        yield Piece(np.concatenate(each), np.arange(len(x)))
    else:
        y, _ = core.run(x, threads=threads)
        rows, last_seen = by_step(core, [part[None] for part in each_output(y)], len(x))
        yield Piece(rows[0], last_seen)


def _warn_if_unscaled(history: Array, ahead: Array) -> None:
    least, most = np.abs(history[-100:]).max(1).min(), np.abs(ahead).max()
    if least > 20 * max(most, 1):
        warn(f"the last rows are {least:.4g} or more, but the forecast stays within {most:.2g}; is a scaler missing?")


def write_csv(
    file: IO[bytes],
    name: str,
    table: Table,
    pieces: Iterable[Piece],
    recipe: Recipe,
    pause: Callable[[], None] = lambda: None,
) -> None:
    label, labels, first = table.label, table.labels, 0
    if recipe.forecast:
        label, labels, first = *_labels_ahead(table, recipe.forecast), len(table.values)
    writer = writer_for(file, name, label and (label.name or ("date" if label.role == "dates" else "label")))
    for y, rows in pieces:
        step = max(1, VALUES_WRITTEN_AT_ONCE // y.shape[1])
        for start in range(0, max(1, len(y)), step):
            pause()
            places = rows[start : start + step] - first
            writer.write(y[start : start + step], [labels[place] for place in places.tolist()] if label else ())


def _labels_ahead(table: Table, steps: int) -> tuple[Column | None, Sequence[Any]]:
    if table.label is None:
        return None, ()
    from lstmext.io.tables import dates

    ahead = dates.following(table, steps)
    return (None, ()) if ahead is None else (table.label, list(ahead.astype(str)))

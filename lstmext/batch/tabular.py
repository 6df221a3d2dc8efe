"""Runs a model on a table, or on an array that is treated as one: whole, by windows, or as a forecast."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.batch import inputs
from lstmext.batch.recipe import Recipe, source_of
from lstmext.errors import InputError
from lstmext.io.extras import require
from lstmext.io.tables.columns import Column, Table
from lstmext.ir.clocks import Clock
from lstmext.ir.program import Program
from lstmext.runtime.core import Core
from lstmext.runtime.forecasting import check_feeds_back, forecast
from lstmext.runtime.series import arrays_of, check_is_one_sequence, steps_for
from lstmext.runtime.windows import Windows

if TYPE_CHECKING:
    from lstmext.io.tables.files import CsvWriter

VALUES_WRITTEN_AT_ONCE = 1 << 16


class Piece(NamedTuple):
    y: Array  # (results, every output's features)
    rows: Array  # of the table: the last that each result saw, or those past its end for a forecast


def read(core: Core, path: str, recipe: Recipe) -> Table:
    recipe.check_for(source_of(path), core.program)
    if recipe.forecast:
        check_feeds_back(core)
    if source_of(path) == "table":
        require("reading tables", "tables", "pandas")
        from lstmext.io.tables.files import read_table

        return read_table(path, core.program.inputs[0].port.width, recipe.columns, recipe.decimal)
    with inputs.opened(path) as (file, size):
        call = inputs.read_call(file, size, core.program)
        (x,) = arrays_of(core, call.whole_x())
    check_is_one_sequence(core, [x], ". Windows, forecasts and CSV need that")
    if call.state or call.lengths is not None:
        raise InputError("windows, forecasts and CSV need one sequence, with no state or lengths")
    return Table(x if x.ndim == 2 else x[:, None], [])


def results(core: Core, table: Table, recipe: Recipe, threads: int | None) -> Iterator[Piece]:
    x = steps_for(core.program.inputs[0].port, table.values)
    if recipe.forecast:
        y = forecast(core, x, recipe.forecast, recipe.window, threads)
        yield Piece(y, len(x) + np.arange(len(y)))
    elif window := recipe.window or _own_window(core.program):
        windows, done = Windows(core, [x], window, recipe.hop or 1), 0
        for ys in windows.pieces(threads=threads):
            y = at_the_end(core.program, ys)
            yield Piece(y, np.array(windows.last_steps[done : done + len(y)]))
            done += len(y)
    elif recipe.hop:
        raise InputError("--hop is the distance between windows, so it needs --window")
    else:
        y, _ = core.run(x, threads=threads)
        rows, last_seen = by_step(core.program, [part[None] for part in (y if isinstance(y, tuple) else (y,))], len(x))
        yield Piece(rows[0], last_seen)


def _own_window(program: Program) -> int | None:
    """A model that gives one result for a whole sequence was trained on those of the length that it records."""
    return program.inputs[0].port.steps if all(one.clock.input is None for one in program.outputs) else None


def at_the_end(program: Program, ys: Sequence[Array]) -> Array:
    """(rows, features): what each row gives after all its steps. A y of a fixed length, a horizon, is all of that."""
    pairs = zip(ys, program.outputs, strict=True)
    return np.hstack([y.reshape(len(y), -1) if one.clock.input is None else y[:, -1] for y, one in pairs])


def by_step(program: Program, ys: Sequence[Array], steps: int) -> tuple[Array, Array]:
    """Batch-first outputs as (rows, results, features), and the last step of x that each result saw."""
    clocks = {one.clock for one in program.outputs}
    if all(clock.input is None for clock in clocks):
        return at_the_end(program, ys)[:, None], np.array([steps - 1])
    if len({y.shape[:-1] for y in ys}) > 1:
        raise InputError("this model's outputs differ in their steps, so they make no table; use .npy and .npz files")
    clock: Clock = clocks.pop()
    needed = (np.arange(ys[0].shape[1]) + 1) * clock.stride - clock.offset  # the steps of x that make each result
    return ys[0] if len(ys) == 1 else np.concatenate(ys, axis=-1), np.clip(needed - 1, 0, steps - 1)


def writer_for(file: IO[bytes], name: str, label: str | None) -> CsvWriter:
    require("writing tables", "tables", "pandas")
    from lstmext.io.tables.files import CsvWriter

    return CsvWriter(file, label, "\t" if name.lower().endswith(".tsv") else ",")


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

"""Runs a model on a table, or on an array that is treated as one: whole, by windows, or as a forecast."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import IO, Any

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.signature import alone_or_all, each_output
from lstmext.batch import inputs
from lstmext.batch.labelling import Labeller
from lstmext.batch.results import ResultPiece, at_the_end, by_step
from lstmext.errors import InputError, listed, warn
from lstmext.io import npy
from lstmext.io.extras import require
from lstmext.io.kinds import source_of
from lstmext.io.tables.columns import Sheet
from lstmext.io.tables.table import Table, of_array
from lstmext.io.tables.writing import write_csv
from lstmext.ir import scaling
from lstmext.options import Options
from lstmext.runtime import forecasting, ragged
from lstmext.runtime.core import Core, Pause
from lstmext.runtime.feeding import Feed, is_stepped
from lstmext.runtime.series import arrays_of, check_is_one_sequence
from lstmext.runtime.stream import open_stream
from lstmext.runtime.windows import SlidingWindows


class TableRun:
    """One run of a model on a table. `source` is a path or a data frame."""

    def __init__(self, core: Core, source: Any, options: Options, threads: int | None, pause: Pause) -> None:
        is_array = isinstance(source, str) and source_of(source) == "array"
        self.core, self._threads, self._pause = core, threads, pause
        self.options = options = options.over(core.spec.options, "array" if is_array else "table")
        self._feed, self._name = Feed(core, options), f"{source}: " if isinstance(source, str) else ""
        if options.lead is not None and not options.target:
            raise InputError("--lead says where a target lies, so it needs --target")
        forecasting.check_size(core, options.forecast or 0)
        self.table = _array(self._feed, source) if is_array else _table(self._feed, source)
        self.labeller, self._kept = Labeller(self.table, options), list[ResultPiece]()

    def keep(self) -> None:
        """Run now and keep the results, so that asking for them twice does not run the model twice."""
        self._kept = list(self.pieces())

    def pieces(self) -> Iterator[ResultPiece]:
        if self._kept:
            return iter(self._kept)
        options, is_summary = self.options, self.core.program.is_summary
        if options.forecast:
            return self._forecast(options.forecast)
        if windows := self._windows():
            return self._of_windows(windows)
        if options.hop or options.score:
            reason = "--hop is the distance between windows" if options.hop else "a score is of a window"
            raise InputError(f"{reason}, so it needs --window")
        if self.table.targets and is_summary and self.labeller.lead and not is_stepped(self.core):
            raise InputError(
                "the model gives one result for a sequence, so a back-test needs the --window of its training"
            )
        self.table.check_read()
        return self._at_each_step() if is_summary and is_stepped(self.core) else self._whole()

    def write(self, file: IO[bytes], name: str) -> None:
        pieces = self.pieces()
        if name.lower().endswith(".npy"):
            npy.write(file, np.concatenate([self.labeller.scored(piece).y for piece in pieces]))
        else:
            write_csv(file, name, self.labeller.frames(pieces))

    def sample(self) -> list[Array]:
        """Return the batch-first inputs of this run's first call."""
        if windows := self._windows():
            return windows.inputs(next(windows.pieces()))
        self.table.check_read()
        x = self._feed.steps(self.table.values[None, self.table.series[0]])
        return self._feed.inputs(x, self._static(slice(1)))

    def _static(self, series: Any) -> Array | None:
        return None if self.table.static is None else self.table.static[series]

    def _forecast(self, steps: int) -> Iterator[ResultPiece]:
        table, starts = self.table, forecasting.starts_of(self.table)
        y = forecasting.forecast(self._feed, table, steps, self._threads, self._pause)
        fed = [feature for feature in table.fed or range(table.values.shape[1]) if feature is not None]
        if fed and not scaling.x_scaler(self.core.spec, self._feed.main):
            recent = table.covered(np.maximum(starts - 100, table.bounds[:-1]), starts)
            lows = np.minimum.reduceat(np.where(recent, np.abs(table.values[:, fed]).max(1), np.inf), table.bounds[:-1])
            least, most = np.median(lows), np.abs(y).max()
            if least > 20 * max(most, 1):
                raise InputError(
                    f"the last rows are {least:.4g} or more, but the forecast stays within {most:.2g}, so a scaler is "
                    "missing; give the one from training, as --scale-x and --scale-y"
                )
        yield ResultPiece(y.reshape(-1, y.shape[2]), starts)

    def _windows(self) -> SlidingWindows | None:
        table, options = self.table, self.options
        if not (window := self._feed.window(self.core.program.is_summary or bool(options.score))):
            return None
        lengths = np.diff(table.bounds)
        if (longest := lengths.max()) < window:
            steps = f"{longest} steps{' at most' * (len(lengths) > 1)}"
            raise InputError(f"there are {steps}, which is too few for a window of {window}")
        if short := listed(map(table.title, np.flatnonzero(lengths < window).tolist()), 6):
            warn(f"{self._name}these series are shorter than a window of {window}, and have no results: {short}")
        places = np.arange(len(table.values)) - np.repeat(table.bounds[:-1], lengths) - (window - 1)
        ends = np.flatnonzero((places >= 0) & (places % (options.hop or 1) == 0))
        table.check_read(table.covered(ends + 1 - window, ends + 1))
        return self._feed.windows(table, window, ends)

    def _of_windows(self, windows: SlidingWindows) -> Iterator[ResultPiece]:
        for rows in windows.pieces():
            self._pause(rows.start / len(windows.ends))
            ys = windows.outputs(rows, threads=self._threads)
            if self.options.score:
                y = self._scores(windows.inputs(rows)[self._feed.main], ys)
            else:
                y = at_the_end(self.core.program, ys)
            yield ResultPiece(y, windows.ends[rows])

    def _scores(self, x: Array, ys: tuple[Array, ...]) -> Array:
        if len(ys) > 1 or ys[0].size != x.size:
            given = " and ".join(str(y.shape[1:]) for y in ys)
            raise InputError(
                f"--score needs a y that rebuilds each window, {x.shape[1:]}, but this model gives {given}"
            )
        x, y = scaling.in_scaled_units(self.core.spec, self._feed.main, x, ys[0])
        return np.asarray(np.abs(y.reshape(x.shape) - x).reshape(len(x), -1).mean(1, keepdims=True))

    def _at_each_step(self) -> Iterator[ResultPiece]:
        """Run a stateful model one row at a time, since it gives only one result for each call."""
        table, lengths, ys, rows = self.table, np.diff(self.table.bounds), [], []
        stream = open_stream(self.core, len(lengths), None, self._threads)
        for step in range(longest := lengths.max()):
            self._pause(step / longest)
            running = np.flatnonzero(lengths > step)
            rows.append(table.bounds[running] + step)
            xs = self._feed.inputs(self._feed.steps(table.values[rows[-1]]), self._static(running))
            ys.append(at_the_end(self.core.program, each_output(stream.step(alone_or_all(xs), rows=running))))
        yield ResultPiece(np.concatenate(ys)[np.concatenate(rows).argsort()], np.arange(len(table.values)))

    def _whole(self) -> Iterator[ResultPiece]:
        """Run each series whole. Short ones share batches, and a long one runs in parts if the model can stream."""
        core, table, room = self.core, self.table, ragged.steps_in_a_batch(self.core)
        can_stream = not core.program.looks_ahead and not core.program.is_summary
        for _, group in groupby(enumerate(table.series), lambda pair: (pair[1].start // room, pair[1].stop // room)):
            numbers, series = map(list, zip(*group, strict=True))
            if can_stream and len(series) == 1:
                yield from self._in_parts(series[0], self._static(numbers), room)
                continue
            self._pause(series[0].start / len(table.values))
            xs = [
                core.signature.convert_input(self._feed.main, self._feed.steps(table.values[rows])) for rows in series
            ]
            results = zip(ragged.of_each(core, xs, self._static(numbers), threads=self._threads), series, strict=True)
            pieces = [self._piece([y[None] for y in ys], rows) for ys, rows in results]
            yield ResultPiece(*map(np.concatenate, zip(*pieces, strict=True)))

    def _in_parts(self, series: slice, static: Array | None, room: int) -> Iterator[ResultPiece]:
        state = None
        for rows in (slice(start, min(start + room, series.stop)) for start in range(series.start, series.stop, room)):
            self._pause(rows.start / len(self.table.values))
            x = alone_or_all(self._feed.inputs(self._feed.steps(self.table.values[None, rows]), static))
            y, state = self.core.run(x, state, batch_first=True, threads=self._threads)
            yield self._piece(each_output(y), rows)

    def _piece(self, ys: Any, rows: slice) -> ResultPiece:
        y, last_seen = by_step(self.core, ys, rows.stop - rows.start)
        return ResultPiece(y[0], rows.start + last_seen)


def _sheet(source: Any, options: Options) -> Sheet:
    require("reading tables", "tables", "pandas")
    from lstmext.io.tables.files import sheet_of
    from lstmext.io.tables.frames import FrameSheet

    return sheet_of(source, options.decimal) if isinstance(source, str) else FrameSheet(source)


def _table(feed: Feed, source: Any) -> Table:
    sheet = _sheet(source, feed.options)
    from lstmext.io.tables.assembling import Wanted, table_of

    return table_of(sheet, Wanted(feed.widths, feed.core.spec.columns, feed.options))


def features_in(core: Core, source: Any, options: Options) -> tuple[str, ...]:
    """Return the names of the columns that a run on this table would take."""
    feed = Feed(core, options.over(core.spec.options, "table"))
    sheet = _sheet(source, feed.options)
    from lstmext.io.tables.assembling import Wanted, choose

    return tuple(sheet.columns[place].name for place in choose(sheet, Wanted(feed.widths, (), feed.options)).features)


def _array(feed: Feed, path: str) -> Table:
    with inputs.opened(path) as (file, size):
        call = inputs.read_call(file, size, feed.core.program)
        x = call.whole_x()
    if call.state or call.lengths is not None:
        raise InputError("windows, forecasts and CSV need one sequence, with no state or lengths")
    is_rows = feed.port.kind == "vector" and x.shape[1:] == (feed.port.width,)
    is_lagged = feed.may_lag and x.shape[1:] in ((), (1,))
    if not (is_rows or is_lagged):
        check_is_one_sequence(feed.core, xs := arrays_of(feed.core, x), ". Windows, forecasts and CSV need that")
        x = xs[0]
    if not x.size:
        raise InputError("it has no steps")
    return of_array(x)

"""Forecasts: a model is fed its own output, for all of a table's series in one batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lstmext import limits
from lstmext.arguments import whole_number
from lstmext.arrays import Array
from lstmext.backends.signature import alone_or_all
from lstmext.errors import InputError, listed
from lstmext.io.tables.table import Table, of_array
from lstmext.ir import scaling
from lstmext.options import Options, options_of
from lstmext.runtime import series
from lstmext.runtime.core import Core, Pause
from lstmext.runtime.feeding import Feed, horizon_of, lead_of
from lstmext.runtime.stream import open_stream


def forecast_of(core: Core, history: Any, steps: int, window: int | None, columns: series.Columns) -> Array:
    """Do the work of `LSTM.forecast`."""
    stored, steps = core.spec.options, whole_number("steps", steps, 0)
    is_frame = series.is_frame(history)
    kept = Options(target=stored.target, lead=stored.lead) if is_frame else Options()
    feed = Feed(core, options_of({"window": window, "columns": columns}).over(kept._replace(window=stored.window)))
    check_size(core, steps)
    if is_frame:
        table = series.table_in(core, history, feed.widths, feed.options)
    elif feed.may_lag and np.ndim(history) in (1, 2) and np.shape(history)[1:] in ((), (1,)):
        table = of_array(np.asarray(history, float))
    else:
        series.check_is_one_sequence(core, xs := series.arrays_of(core, history, columns))
        table = of_array(xs[0])
    return np.asarray(forecast(feed, table, steps)[0])


def check_size(core: Core, steps: int, count: int = 1) -> None:
    limits.check("the number of steps to forecast", steps, limits.MOST_FORECAST, InputError)
    size = count * steps * core.program.inputs[0].port.width * core.signature.dtype.itemsize
    limits.check("the forecast's size in bytes", size, limits.MOST_BYTES, InputError)


def starts_of(table: Table) -> Array:
    """Return each series' first row to forecast, which is the one after its last known target."""
    if not table.targets:
        return table.bounds[1:]
    is_known = ~np.isnan(np.array(list(table.targets.values()))).all(axis=0)
    last = np.maximum.reduceat(np.where(is_known, np.arange(len(is_known)), -1), table.bounds[:-1])
    return np.asarray(np.maximum(last + 1, table.bounds[:-1]))


def forecast(
    feed: Feed, table: Table, steps: int, threads: int | None = None, pause: Pause = lambda done: None
) -> Array:
    """Return the forecast, as (series, steps, targets). Without targets, y predicts all the features."""
    core, features = feed.core, table.values.shape[1]
    fed, lead = table.fed or range(features), lead_of(table, feed.options)
    _check_feeds_back(feed, table, lead)
    check_size(core, steps, count := len(table.bounds) - 1)
    if (window := feed.window(keeps_length=True)) == 1 and not feed.options.window and feed.port.kind != "vector":
        raise InputError(
            "the file was built for one step, and does not say whether its state was carried in training. If it was "
            "not, pass window=1 or --window 1; if it was, feed model.stream() its own output"
        )
    if not window and core.program.looks_ahead:
        raise InputError(
            f"this model {core.program.looks_ahead}, so it can't carry its state; give the window of its training"
        )
    known = (window or 1) + lead - 1  # the first prediction reaches back over this many rows
    rows = _rows_around(table, known, steps, lead, is_all_read=not window)
    x = np.where((rows < table.bounds[1:, None])[..., None], table.values[rows % len(table.values)], np.nan)
    x = x.astype(core.signature.dtype)
    predict = _by_windows(feed, table, x, window, threads) if window else _carrying(feed, table, x, rows[:, 0], threads)

    ahead, done = np.empty((count, steps, len(fed)), core.signature.dtype), 0
    while done < steps:
        pause(done / steps)
        y = predict(known + done - lead + 1)
        # A y of a fixed length is that many steps ahead. Any other ends with the one next step.
        y = (y if core.program.is_summary else y[:, -1]).reshape(count, -1, len(fed))[:, : steps - done]
        ahead[:, done : done + y.shape[1]] = y
        for target, feature in enumerate(fed):
            if feature is not None:
                x[:, known + done : known + done + y.shape[1], feature] = y[..., target]
        done += y.shape[1]
    return ahead


def _check_feeds_back(feed: Feed, table: Table, lead: int) -> None:
    (port, *_), *others = feed.core.program.outputs
    if others or feed.port.kind == "tokens":
        raise InputError("a forecast feeds y back as x, so it needs a model of one sequence of numbers and one output")
    if not table.targets and port.width != table.values.shape[1]:
        raise InputError(
            f"a forecast feeds y back as x, but this model takes {table.values.shape[1]} features and gives "
            f"{port.width}. Name the columns that y predicts with --target, or with target= in lstmext.run_table"
        )
    horizon_of(port.width, len(table.targets) or 1)
    if set(table.fed) == {None}:
        return
    if not lead:
        raise InputError(
            "a target that is a feature can't be forecast with --lead 0, since its own row would be needed"
        )
    if bool(has_x := scaling.x_scaler(feed.core.spec, feed.main)) != bool(scaling.y_scaler(feed.core.spec, 0)):
        raise InputError(
            f"a forecast feeds y back as x, but only {'x' if has_x else 'y'} has a scaler. Give both, as --scale-x and "
            "--scale-y; one that changes nothing has offset 0 and scale 1"
        )


def _rows_around(table: Table, known: int, steps: int, lead: int, is_all_read: bool) -> Array:
    """Return the `known` rows before each forecast and its `steps` rows, which may lie past its series' end."""
    starts, firsts, ends = starts_of(table), table.bounds[:-1], table.bounds[1:]
    for short in np.flatnonzero(starts - firsts < max(known, 1))[:1]:
        name = table.title(short) if table.ids else "the history"
        raise InputError(
            f"{name} has {starts[short] - firsts[short]} steps, but the first prediction needs {max(known, 1)}"
            + "; take its rows out of the table" * bool(table.ids)
        )
    reach = steps - lead  # the predictions read this many rows from the start on
    table.check_read(table.covered(firsts if is_all_read else starts - known, starts + min(reach, 0)))
    if reach > 0 and table.targets and (others := sorted(set(range(len(table.names))) - set(table.fed))):
        for short in np.flatnonzero(ends - starts < reach)[:1]:
            raise InputError(
                f"a forecast of {steps} steps needs {listed(table.names[at] for at in others)} for those steps, but "
                f"{table.title(short)} ends in {ends[short] - starts[short]} rows whose target is empty; "
                f"make that {steps}"
            )
        table.check_read(table.covered(starts, starts + reach), others)
    return np.asarray(starts[:, None] + np.arange(-known, steps))


def _by_windows(feed: Feed, table: Table, x: Array, window: int, threads: int | None) -> Callable[[int], Array]:
    """Return a function that gives y for the window that stops just before a given step of x."""
    is_lagged = x.shape[2] != feed.port.width

    def predict(stop: int) -> Array:
        steps = x[:, stop - window : stop]
        steps = steps.swapaxes(1, 2) if is_lagged else steps
        xs = feed.inputs(steps.reshape(len(x), -1) if feed.port.kind == "vector" else steps, table.static)
        return feed.core.outputs_of(xs, threads=threads)[0]

    return predict


def _carrying(feed: Feed, table: Table, x: Array, firsts: Array, threads: int | None) -> Callable[[int], Array]:
    """Return a function like that of `_by_windows`, but which carries the state. x begins at the rows `firsts`."""
    stream, taken = open_stream(feed.core, len(x), None, threads), 0
    for number, rows in enumerate(map(slice, table.bounds[:-1], firsts)):
        static = None if table.static is None else table.static[number, None]
        stream.feed(alone_or_all(feed.inputs(table.values[None, rows], static)), rows=[number], batch_first=True)

    def predict(stop: int) -> Array:
        nonlocal taken
        steps, taken = x[:, taken:stop], stop
        return np.asarray(stream.feed(alone_or_all(feed.inputs(steps, table.static)), batch_first=True))

    return predict

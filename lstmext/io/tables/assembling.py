"""From a sheet to a table: its features by name, its series apart, its rows in time, and its gaps filled."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd

from lstmext.arrays import Array
from lstmext.errors import InputError
from lstmext.io.tables import columns, timeline
from lstmext.io.tables.columns import Fields, Finder, Sheet
from lstmext.io.tables.table import Table
from lstmext.io.tables.timeline import KEEP_ORDER, Repeats, TimeColumns, Timeline
from lstmext.options import Options

_ID = re.compile(r"(.*[ _])?id|series|store|shop|item|sku|unit|engine|station|ticker|symbol", re.IGNORECASE)


class Wanted(NamedTuple):
    """What a model takes from a table."""

    widths: Sequence[int]  # the numbers of columns that will do, the usual one first
    known: Sequence[str]  # the features' names, if the model knows them
    options: Options


class Choice(NamedTuple):
    """The places, among a sheet's columns, of those that have each job."""

    features: list[int]
    targets: list[int]
    ids: list[int]
    static: list[int]


def choose(sheet: Sheet, wanted: Wanted) -> Choice:
    options, find = wanted.options, Finder(sheet)
    targets, ids, static = find(options.target), find(options.id), find(options.static)
    if names := options.columns or wanted.known:
        columns.check_count(names, wanted.widths)
        advice = ". The model was made for that column; if it has another name here, give them all with --columns"
        return Choice(find(names, advice * (not options.columns)), targets, ids, static)
    free = [
        column._replace(role="empty") if at in (*ids, *static) else column for at, column in enumerate(sheet.columns)
    ]
    time = timeline.time_columns(sheet, ())
    doubtful = [{0}] if sheet.starts_with_a_count else [time.places if time else set(), set(targets)]
    features = columns.numeric_features(free, wanted.widths, doubtful)
    counters = [0] if sheet.starts_with_a_count else [time.main] if time and time.kind == "count" else []
    if len(features) > 1 and (counter := next((at for at in counters if at in features), None)) is not None:
        raise InputError(
            f"the model takes {len(features)} features, and the table has as many only with column "
            f"{sheet.columns[counter].name}, which counts the rows. If that is a feature, name them all with --columns"
        )
    return Choice(features, targets, ids, static)


def table_of(sheet: Sheet, wanted: Wanted, may_sort: bool = True) -> Table:
    options, choice = wanted.options, choose(sheet, wanted)
    taken = {place for places in choice for place in places}
    time = timeline.time_columns(sheet, taken)
    fields = sheet.fields(
        {*choice.features, *choice.targets, *choice.static}, {*choice.ids, *(time.places if time else ())}
    )
    if not len(fields.row_names):
        raise InputError("the table has no rows")
    series, ids = _series_of(sheet, fields, choice.ids)
    times = time and _timeline(time, sheet, fields, series, bool(options.keep_order), may_sort)
    if not (ids or options.keep_order or (time and time.kind in ("dates", "split", "count"))):
        _check_is_one_series(sheet, taken, may_sort)
    order = times.order if times else np.argsort(series, kind="stable")
    bounds = np.searchsorted(series[order], np.arange(series.max() + 2))

    def numbers(places: Sequence[int]) -> Array:
        values = np.stack([fields.numbers[place][order] for place in places], axis=1)
        return np.where(np.isfinite(values), values, np.nan)

    names = [sheet.columns[place].name for place in choice.features]
    targets = {
        str(name): numbers([place])[:, 0] for name, place in zip(options.target or (), choice.targets, strict=True)
    }
    fed = [choice.features.index(place) if place in choice.features else None for place in choice.targets]
    table = Table(numbers(choice.features), bounds, names, fields.row_names[order], times, ids, None, targets, fed)
    _check_spellings(table)
    if choice.static:
        table = table._replace(static=_constant(table, numbers(choice.static), options.static or ()))
    return table._replace(values=_filled(table, options.fill)) if options.fill else table


def _series_of(sheet: Sheet, fields: Fields, places: Sequence[int]) -> tuple[Array, dict[str, Array]]:
    """Number each row's series in the order of the ids, and return each id's values. Numeric ids sort as numbers."""
    series = np.zeros(len(fields.row_names), np.int64)
    for place in places:
        codes, distinct = fields.others[place].factorize()
        if (codes < 0).any():
            raise InputError(f"row {fields.row_names[codes.argmin()]} has no {sheet.columns[place].name}; fill it in")
        texts, alike = np.unique(np.asarray(distinct.astype(str).str.normalize("NFC"), str), return_inverse=True)
        ranks = np.lexsort((texts, pd.to_numeric(texts.astype(object), errors="coerce"))).argsort()[alike]
        series = np.unique(series * len(distinct) + ranks[codes], return_inverse=True)[1]
    firsts = np.unique(series, return_index=True)[1] if places else series[:0]
    return series, {sheet.columns[place].name: fields.others[place].to_numpy()[firsts] for place in places}


def _check_spellings(table: Table) -> None:
    """Refuse ids such as "north" and "North.", which are one series spelt two ways unless their times overlap."""
    seen, moments = dict[tuple[str, ...], int](), table.times.moments if table.times else None
    for number, ids in enumerate(zip(*table.ids.values(), strict=True)):
        other = seen.setdefault(tuple(columns.folded(normalize("NFKC", str(one))).rstrip(".") for one in ids), number)
        if other != number and moments is not None:
            first, second = (moments[table.bounds[at] : table.bounds[at + 1]] for at in (other, number))
            if not np.isin(first, second).any():
                raise InputError(
                    f"{table.title(other)!a} and {table.title(number)!a} may be one series; spell them alike if they "
                    "are, and further apart if not"
                )


def _timeline(
    time: TimeColumns, sheet: Sheet, fields: Fields, series: Array, keeps_order: bool, may_sort: bool
) -> Timeline | None:
    if time.kind == "words" and not pd.MultiIndex.from_arrays([series, fields.others[time.main]]).is_unique:
        return None  # words that repeat are categories, and do not label the rows
    try:
        times = _by_any_column(time, sheet, fields, series, keeps_order)
    except Repeats as repeats:
        others = [at for at, column in enumerate(sheet.columns) if at not in time.places and column.role != "empty"]
        place = timeline.likely_id(sheet.columns, sheet.fields((), others), repeats.keys, series)
        if repeats.is_certain or (place is not None and sheet.columns[place].role == "text"):
            raise InputError(f"{repeats}. {_advice(sheet, place, bool(series.any()), may_sort)}") from None
        return Timeline(time, sheet, fields, series, keeps_order=True)
    except InputError as error:
        raise error if may_sort else InputError(str(error).replace(f"; or {KEEP_ORDER}", "")) from None
    if not may_sort and (moved := np.flatnonzero(np.diff(times.order) < 0)).size:
        row = fields.row_names[times.order[moved[0]]]
        raise InputError(
            f"the rows are not in the order of their {times.name}, as at row {row}. "
            "Sort them from the oldest, or use lstmext.run_table, which does"
        )
    return times


def _by_any_column(time: TimeColumns, sheet: Sheet, fields: Fields, series: Array, keeps_order: bool) -> Timeline:
    """If several columns hold dates, prefer one by which the rows are already sorted."""
    for main in (time.main, *time.others) if time.others and not keeps_order else ():
        with suppress(InputError):
            if (times := Timeline(time._replace(main=main), sheet, fields, series, keeps_order)).runs_one_way:
                return times
    return Timeline(time, sheet, fields, series, keeps_order)


def _check_is_one_series(sheet: Sheet, taken: Collection[int], is_command: bool) -> None:
    """Refuse a table with a column that looks like an id. With no times to repeat, nothing else shows that."""
    named = [at for at, column in enumerate(sheet.columns) if at not in taken and _ID.fullmatch(column.name)]
    for place, texts in sheet.fields((), named).others.items() if named and sheet.has_names else ():
        if 1 < (count := texts.nunique()) <= len(texts) / 2:
            raise InputError(
                f"column {sheet.columns[place].name} has {count} values. {_advice(sheet, place, False, is_command)}"
            )


def _advice(sheet: Sheet, place: int | None, has_ids: bool, is_command: bool) -> str:
    name = "COLUMN" if place is None else sheet.columns[place].name
    if not is_command:
        return f"If it holds several series, use lstmext.run_table with id={name!r}"
    option = (
        f"add {name} to --id, after a comma"
        if has_ids
        else f"say which column tells them apart, as in --id {shlex.quote(name)}"
    )
    alone = f"If it is one, remove any repeats, such as a change of the clocks makes; or {KEEP_ORDER}"
    return f"If the table holds several series, {option}. {alone}"


def _constant(table: Table, values: Array, names: Sequence[Any]) -> Array:
    """Return each series' one value in each column, as (series, columns). It need stand in only one of the rows."""
    low, high = (extreme.reduceat(values, table.bounds[:-1]) for extreme in (np.fmin, np.fmax))
    for series, column in np.argwhere(low != high)[:1]:
        problem = (
            "has no value"
            if np.isnan(low[series, column])
            else f"runs from {low[series, column]:g} to {high[series, column]:g}"
        )
        raise InputError(
            f"column {names[column]} {problem} in {table.title(series)}, but --static needs one value for each series"
        )
    return np.asarray(low)


def _filled(table: Table, how: str) -> Array:
    """Fill each gap from the values of its own series. A gap stays if a value that it needs is missing."""
    values, rows = table.values, np.arange(len(table.values))[:, None]
    is_known, series = ~np.isnan(values), table.series_of(rows)
    before = np.maximum.accumulate(np.where(is_known, rows, -1))
    filled = np.where(before >= table.bounds[series], np.take_along_axis(values, before, 0), np.nan)
    if how == "last":
        return filled
    after = np.minimum.accumulate(np.where(is_known, rows, len(rows))[::-1])[::-1]
    later = np.where(after < table.bounds[series + 1], np.take_along_axis(values, after % len(rows), 0), np.nan)
    return np.asarray(filled + (later - filled) * (rows - before) / np.maximum(after - before, 1))

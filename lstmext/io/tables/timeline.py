"""Which columns say when each row is, and so in what order the rows of each series run."""

from __future__ import annotations

import calendar
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from lstmext.arrays import Array
from lstmext.errors import InputError
from lstmext.io.tables import dates, future
from lstmext.io.tables.columns import Column, Fields, Sheet, folded, with_role
from lstmext.io.tables.dates import ParsedDates
from lstmext.io.tables.fields import shown

KEEP_ORDER = "--keep-order takes the rows as they stand"
_DAY_UNITS = {"year": "yr", "quarter": "qtr", "month": "mo|mon|mnth", "week": "wk", "doy": "day ?of ?year", "day": "dy"}
_CLOCK_UNITS = {"hour": "hr", "minute": "min|mn", "second": "sec"}
_UNITS = _DAY_UNITS | _CLOCK_UNITS
_OF_TIME = re.compile(
    rf"(.*[ _])?({'|'.join([*_UNITS, *_UNITS.values()])}|time|date|weekday|day_?of_?week|dow)s?([ _(].*)?"
)
_COUNT = re.compile(
    r"(t|time|(time[ _]?)?(step|idx|index)|(time[ _](in[ _])?)?cycles?|period|year|seconds)( ?[(\[].*)?"
)
# These units go round: they start again in each larger one.
_ROUND = re.compile(r"(quarter|month|week|day|hour|minute|second)s?( ?[(\[].*)?")
_MONTHS = {name.lower(): number for number, name in enumerate(calendar.month_abbr)}

# A date or a count gives the rows their order. A round, such as the hour alone, and words only label them.
TimeKind = Literal["dates", "split", "count", "round", "words"]


class TimeColumns(NamedTuple):
    kind: TimeKind
    main: int
    parts: Mapping[str, int] = {}  # the year, the month and so on; or a "time" of day
    others: Sequence[int] = ()  # further columns of dates

    @property
    def places(self) -> set[int]:
        return {self.main, *self.parts.values(), *self.others}


def time_columns(sheet: Sheet, taken: Collection[int]) -> TimeColumns | None:
    """Find the columns that say when each row is. One that is `taken` for another job must be a date or its part."""
    named = [(at, folded(one.name)) for at, one in enumerate(sheet.columns) if sheet.has_names and one.role != "empty"]
    parts = {
        unit: at for unit, short in _UNITS.items() for at, name in named[::-1] if re.fullmatch(f"{unit}|{short}", name)
    }
    times, dated = with_role(sheet.columns, "times of day"), with_role(sheet.columns, "dates")
    times += [place for place, name in named if name == "time" and place in dated[1:]]  # 18.00.00 looks like a date
    clock = {"time": times[0]} if times else {unit: parts[unit] for unit in _CLOCK_UNITS if unit in parts}
    if dated:
        return TimeColumns("dates", dated[0], clock, [place for place in dated[1:] if place not in times])
    if "year" in parts and parts.keys() & {"quarter", "month", "week", "doy"}:
        return TimeColumns("split", parts["year"], parts | clock)
    return _without_dates(sheet, named, times, taken)


def _without_dates(
    sheet: Sheet, named: list[tuple[int, str]], times: list[int], taken: Collection[int]
) -> TimeColumns | None:
    """Find the column that best counts or labels the rows. `times` are the columns that hold times of day."""
    numbers = [(at, name) for at, name in named if at not in taken and sheet.columns[at].role in ("numbers", "index")]
    candidates: dict[TimeKind, list[int]] = {
        "count": [place for place, name in numbers if _COUNT.fullmatch(name) and name != "index"],
        "round": times + [place for place, name in numbers if _ROUND.fullmatch(name)],
        "words": [place for place in with_role(sheet.columns, "text") if place not in taken],
    }
    return next((TimeColumns(kind, places[0]) for kind, places in candidates.items() if places), None)


class Repeats(InputError):
    """Two rows of a series have the same time. `keys` has each row's time, which helps to find a missing id."""

    keys: Array
    is_certain: bool  # if this is false, the times may simply have come round again


class Timeline:
    """The rows' labels and moments, sorted by `order`. `series` numbers the series of each row as it stands."""

    def __init__(self, found: TimeColumns, sheet: Sheet, fields: Fields, series: Array, keeps_order: bool) -> None:
        self._found, self._cells, self._series, self._columns = found, fields, series, sheet.columns
        self.name = "Date" if found.kind == "split" else sheet.columns[found.main].name * sheet.has_names
        self.name = self.name or ("date" if found.kind == "dates" else "label")
        self._texts = fields.others[found.main]
        self._form: str | None = None
        self._ahead: dict[tuple[bytes, int, bool], tuple[Array, Array] | None] = {}
        self.moments: Array | None = None
        self.runs_one_way = True  # the table's rows are already sorted, forwards or backwards
        self.order = np.argsort(series, kind="stable")
        try:
            self._read(keeps_order)
        except InputError:
            if not keeps_order:
                raise
        self.labels: Array = np.asarray(self._texts.to_numpy())[self.order]
        self.moments = None if self.moments is None else self.moments[self.order]

    def _read(self, keeps_order: bool) -> None:
        kind = self._found.kind
        if kind == "words":
            return
        readings = [self._of_parts()] if kind == "split" else self._of_main()
        if kind in ("dates", "split") and self._found.parts and readings[0].moments.dtype.kind == "M":
            readings = self._with_clock(readings)
        readings, orders = self._likeliest(readings)
        keys = readings[0].moments
        if all(np.array_equal(other.moments, keys) for other in readings[1:]):
            self.moments, self._form = readings[0]
        if keeps_order:
            return
        if any(not np.array_equal(order, orders[0]) for order in orders[1:]):
            raise InputError(
                f"the dates of column {self.name} can be read with the day or the month first, and their order depends "
                f"on that. Write them as 2024-03-14; or {KEEP_ORDER}"
            )
        self._check_distinct(keys, orders[0])
        self.runs_one_way = self._runs_one_way(keys)
        is_doubtful = kind == "count" or readings[0].form == dates.MONTH_AND_YEAR
        if self.runs_one_way or (kind != "round" and (not is_doubtful or self._is_even(keys, orders[0]))):
            self.order = orders[0]
        elif is_doubtful:
            raise InputError(
                f"column {self.name} seems to count time, but it goes up and down. Sort the rows; or {KEEP_ORDER}"
            )

    def _of_main(self) -> list[ParsedDates]:
        texts = self._texts
        if self._columns[self._found.main].role == "times of day":
            return [ParsedDates(self._clock(self._found.main) / np.timedelta64(1, "s"))]
        if texts.isna().any() or not (found := dates.readings(texts)):
            wrong = int(texts.isna().argmax()) if texts.isna().any() else dates.first_unreadable(texts)
            problem = (
                "is empty"
                if pd.isna(texts.iloc[wrong])
                else f"holds {shown(texts.iloc[wrong])}, which is not a date like the others"
            )
            raise InputError(
                f"row {self._cells.row_names[wrong]} of column {self.name} {problem}. "
                f"Correct it, or remove the row; or {KEEP_ORDER}"
            )
        return found

    def _part(self, unit: str) -> Any:
        texts = self._cells.others[self._found.parts[unit]]
        numbers = pd.to_numeric(texts, errors="coerce")
        if unit == "month" and numbers.isna().any():
            numbers = numbers.fillna(texts.astype(str).str[:3].str.lower().map(_MONTHS))
        if numbers.isna().any():
            row = self._cells.row_names[numbers.isna().argmax()]
            raise InputError(
                f"row {row} has no {unit} that can be read. Correct it, or remove the row; or {KEEP_ORDER}"
            )
        return numbers

    def _of_parts(self) -> ParsedDates:
        """Join the year, month and so on. A fiscal year, which starts after January, is moved so its dates rise."""
        known, year = self._found.parts, self._part("year")
        year = year if (year > 99).any() else pd.Series(dates.full_years(year.to_numpy()), year.index)
        unit = next(unit for unit in ("doy", "month", "week", "quarter") if unit in known)
        month: Any = self._part(unit) if unit == "month" else 3 * self._part(unit) - 2 if unit == "quarter" else 1
        day = self._part("day") if unit == "month" and "day" in known else 1
        if unit == "month" and "day" not in known and (month.diff()[1:] % 12 == 1).all():
            year = year + (month < month.iloc[np.argmax(year.diff() > 0)]) * bool(
                (month.diff()[year.diff() == 0] < 0).any()
            )
        moments = pd.to_datetime(pd.DataFrame({"year": year, "month": month, "day": day}), errors="coerce")
        if unit == "doy":
            moments += pd.to_timedelta(self._part(unit) - 1, unit="D")
        elif unit == "week":  # a week is dated by its Monday, as ISO counts weeks
            moments += pd.to_timedelta(7 * self._part(unit) - 4 - (moments.dt.day_of_week + 3) % 7, unit="D")
        if moments.isna().any():
            row = self._cells.row_names[moments.isna().argmax()]
            raise InputError(f"the year, month and day of row {row} are no date. Correct them; or {KEEP_ORDER}")
        self._texts = moments.astype(str)
        return ParsedDates(moments.to_numpy(), dates.ISO)

    def _with_clock(self, readings: list[ParsedDates]) -> list[ParsedDates]:
        """Where the dates alone repeat, other columns may have the time of day."""
        parts, days = self._found.parts, readings[0].moments
        clock = np.zeros(len(days), "m8[s]")
        for unit in (unit for unit in ("time", *_CLOCK_UNITS) if unit in parts):
            if self._repeated(days + clock, self._sorted(days + clock)).size:
                clock = clock + (self._clock(parts[unit]) if unit == "time" else self._spans(unit))
        if not clock.any():
            return readings
        readings, _ = self._likeliest([ParsedDates(one.moments + clock, dates.ISO) for one in readings])
        self._texts = (
            self._texts.astype(str) + " " + pd.Series(np.datetime64("2000-01-01") + clock).dt.strftime("%H:%M:%S")
        )
        return readings

    def _clock(self, place: int) -> Array:
        try:
            return dates.since_midnight(self._cells.others[place])
        except ValueError as error:
            name = self._columns[place].name
            raise InputError(
                f"column {name} holds what is no time of day ({error}). Correct it; or {KEEP_ORDER}"
            ) from None

    def _spans(self, unit: str) -> Array:
        """Hours may be written with their minutes, as 1330."""
        numbers = self._part(unit)
        if unit == "hour" and numbers.max() > 25:
            numbers, unit = numbers // 100 * 60 + numbers % 100, "minute"
        return np.asarray(pd.to_timedelta(numbers, unit=unit).to_numpy())

    def _likeliest(self, readings: list[ParsedDates]) -> tuple[list[ParsedDates], list[Array]]:
        """Keep the readings that have an even pace, and then those that run one way. Return each one's order too."""
        pairs = [(reading, self._sorted(reading.moments)) for reading in readings]
        if len(pairs) > 1:
            pairs = [pair for pair in pairs if self._is_even(pair[0].moments, pair[1])] or pairs
            pairs = [pair for pair in pairs if self._runs_one_way(pair[0].moments)] or pairs
        return [reading for reading, _ in pairs], [order for _, order in pairs]

    def _sorted(self, keys: Array) -> Array:
        is_sorted = not self._series.any() and (keys[1:] >= keys[:-1]).all()
        return np.arange(len(keys)) if is_sorted else np.lexsort((keys, self._series))

    def _neighbours(self, keys: Array, order: Array) -> tuple[Array, Array, Array]:
        """Return the key of each row, the key of the next row in its series, and the place of that next row."""
        same = self._series[order[1:]] == self._series[order[:-1]]
        return keys[order[:-1][same]], keys[order[1:][same]], order[1:][same]

    def _repeated(self, keys: Array, order: Array) -> Array:
        earlier, later, places = self._neighbours(keys, order)
        return np.asarray(places[earlier == later])

    def _runs_one_way(self, keys: Array) -> bool:
        earlier, later, _ = self._neighbours(keys, np.argsort(self._series, kind="stable"))
        return bool((earlier <= later).all() or (earlier >= later).all())

    def _is_even(self, keys: Array, order: Array) -> bool:
        """Return whether both the start and the end of the last series have an even pace."""
        last = np.unique(keys[order][self._series[order] == self._series.max()])
        return all(dates.pace_of(part) is not None for part in (last, last[: dates.ROWS_THAT_SHOW_THE_PACE]))

    def _check_distinct(self, keys: Array, order: Array) -> None:
        if (repeated := self._repeated(keys, order)).size:
            row = int(repeated.min())
            error = Repeats(
                f"row {self._cells.row_names[row]} repeats the {self.name} {self._texts.iloc[row]} of an earlier row"
            )
            error.keys, error.is_certain = keys, self._found.kind != "round"
            raise error

    def following(self, series: slice, steps: int, as_written: bool) -> tuple[Array, Array] | None:
        """Return the labels and moments after these rows, if their pace is even. Equal endings share the work."""
        if self.moments is None or self._found.kind == "round":
            return None
        recent = slice(max(series.start, series.stop - dates.ROWS_THAT_SHOW_THE_PACE), series.stop)
        if (key := (self.moments[recent].tobytes(), steps, as_written)) not in self._ahead:
            self._ahead[key] = future.after(self.labels[recent], self.moments[recent], steps, self._form, as_written)
        return self._ahead[key]


def likely_id(columns: Sequence[Column], fields: Fields, keys: Array, series: Array) -> int | None:
    """Return the place of a column that has few values, and tells apart the rows that have the same time."""
    times, ranks = pd.factorize(keys)[0] * (series.max() + 1) + series, {}
    for place, texts in fields.others.items():
        codes, distinct = texts.factorize()
        if _OF_TIME.fullmatch(folded(columns[place].name)):
            continue
        if 2 * len(distinct) <= len(codes) and pd.Series(times * (len(distinct) + 1) + codes).is_unique:
            ranks[place] = (
                len(distinct),
                columns[place].role != "text",
                any("." in str(one) for one in distinct[:20]),
                place,
            )
    return min(ranks, key=ranks.__getitem__, default=None)

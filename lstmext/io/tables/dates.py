"""A table's dates: whether they run forwards, and which come next. No result depends on them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from lstmext.errors import warn
from lstmext.io.tables.columns import Table

ROWS_THAT_SHOW_THE_PACE = 30
ROWS_AT_A_TIME = 1 << 16
_ZONE = r"(?<=:\d\d)(\.\d+)?\s?(Z|UTC|[-+]\d\d:?\d\d)$"
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_SHORT_YEARS = ("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%y", "%b-%y", "%b %Y")  # which pandas does not guess


def check_order(table: Table, source: str) -> None:
    """Warns only if they run backwards however they are read."""
    if not table.label or table.label.role != "dates":
        return
    readings = _readings(table.labels, keep_zone=True) or _as_counts(table.labels)
    falls = [np.flatnonzero(reading[1:] < reading[:-1]) for reading in readings]
    if falls and all(map(len, falls)):
        first = min(falls, key=len)[0]
        warn(
            f"{source}: the dates run backwards, from {table.labels[first]} to {table.labels[first + 1]}. "
            "Rows are steps in the order given, so sort them from the oldest if the model was trained so"
        )


def moments(table: Table, last: int | None = None) -> pd.DatetimeIndex | None:
    """Of all the rows, or of the last few, in local time. None if they are no dates, or could be read in two ways."""
    if not table.label or table.label.role != "dates":
        return None
    readings = _readings(table.labels[-max(last, 400) :] if last else table.labels, keep_zone=False)
    forwards = [reading for reading in readings if reading.is_monotonic_increasing] or readings
    # Within one month, 01/02 and 02/02 can be days or months, but only one reading keeps its pace beyond that.
    even = [one for one in forwards if _pace(one[-ROWS_THAT_SHOW_THE_PACE:])] or forwards
    return even[0][-(last or 0) :] if even and all(one.equals(even[0]) for one in even) else None


def following(table: Table, steps: int) -> pd.DatetimeIndex | None:
    """The dates of the next steps, if the last rows keep a pace."""
    recent = moments(table, ROWS_THAT_SHOW_THE_PACE)
    if recent is None or not (pace := _pace(recent)):
        return None
    with suppress(ValueError, OverflowError):  # past the last date that pandas can hold
        return pd.date_range(recent[-1], periods=steps + 1, freq=pace)[1:]
    return None


def _pace(recent: pd.DatetimeIndex) -> str | None:
    if len(recent) < 3 or not (recent.is_monotonic_increasing and recent.is_unique):
        return None
    gaps = recent[1:] - recent[:-1]
    are_trading_days = (recent.day_of_week < 5).all() and gaps.median() == pd.Timedelta(days=1) and gaps.max().days < 6
    _silence_pandas()  # that it will give an offset instead of its name; either will do
    return pd.infer_freq(recent) or ("B" if are_trading_days else None)


def _as_counts(labels: Sequence[Any]) -> list[Any]:
    """Such as seconds since 1970."""
    with suppress(ValueError, TypeError):
        return [np.fromiter(map(float, labels), np.float64, len(labels))]
    return []


def _readings(labels: Sequence[Any], keep_zone: bool) -> list[pd.DatetimeIndex]:
    """Each way in which all can be read. Where a zone is kept, they are in UTC."""
    if not len(labels):
        return []
    if isinstance(labels, pd.arrays.DatetimeArray):
        return [pd.DatetimeIndex(labels) if keep_zone else pd.DatetimeIndex(labels).tz_localize(None)]

    def text(start: int) -> Any:
        part = pd.Index(labels[start : start + ROWS_AT_A_TIME], dtype=object).astype(str)
        return part if keep_zone else part.str.replace(_ZONE, r"\1", regex=True)

    readings = []
    for form in _forms(text(0)[0]):
        with suppress(ValueError, OverflowError):
            starts = range(0, len(labels), ROWS_AT_A_TIME)
            first, *rest = (pd.to_datetime(text(start), format=form, utc=keep_zone) for start in starts)
            readings.append(first.append(rest))
    return readings


def _forms(example: str) -> list[str]:
    if example[:4].isdecimal() and example[4:5] == "-":
        return ["ISO8601"]
    _silence_pandas()  # that the example does not fit the order asked for
    orders = (False,) if example[:4].isdecimal() else (False, True)
    guesses = list(filter(None, (guess_datetime_format(example, dayfirst=dayfirst) for dayfirst in orders)))
    guesses += [guess.replace("%B", "%b") for guess in guesses]  # May is both
    others = [date + time for date in (*_SHORT_YEARS, "%m/%d/%Y", "%d/%m/%Y") for time in _TIMES]
    return list(dict.fromkeys(guesses + [form for form in others if _fits(example, form)]))


def _fits(example: str, form: str) -> bool:
    return not pd.isna(pd.to_datetime(example, format=form, errors="coerce"))


def _silence_pandas() -> None:
    """For calls from this module alone. catch_warnings would also hide the warnings of other threads."""
    warnings.filterwarnings("ignore", module=__name__)

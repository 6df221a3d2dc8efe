"""The ways in which a column of dates can be read, and the pace that they keep."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from lstmext.arrays import Array

ROWS_THAT_SHOW_THE_PACE = 30
ISO = "ISO8601"
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
# pandas guesses none of these, or only one of the two that fit.
_DAYS = (
    *(mark.join(order) for mark in "/-." for order in (("%d", "%m", "%y"), ("%m", "%d", "%y"), ("%y", "%m", "%d"))),
    *("%m/%d/%Y", "%d/%m/%Y", "%d-%b-%y", "%d %b %y"),
)
_REWRITINGS = {
    r" ?UTC$": "Z",
    r"^Q(\d)[- ](\d{4})$": r"\2Q\1",
    r"^(\d{4})[- ]?M(\d\d)$": r"\1-\2",
    r"^(\d{4}) ?[年년] ?(\d+) ?[月월] ?(\d+) ?[日일]": r"\1-\2-\3",
    r"^(\d{4}) ?[年년] ?(\d+) ?[月월]$": r"\1-\2",
}
MONTH_AND_YEAR = "%b-%y"  # a day without its year, such as Mar-14, looks the same
_MONTHS = (MONTH_AND_YEAR, "%b %Y", "%Y %b", "%Y-%b", "%m/%Y", "%m-%Y", "%Y/%m")
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


class ParsedDates(NamedTuple):
    moments: Array  # datetime64, in UTC if the dates have zones; or numbers, such as seconds since 1970
    form: str | None = None  # the format in which they were written, if they were text


def readings(labels: Any) -> list[ParsedDates]:
    """Return each way in which the whole of a Series can be read as dates, or else as numbers."""
    if isinstance(labels.dtype, pd.PeriodDtype):
        return [ParsedDates(labels.dt.to_timestamp().to_numpy())]
    if labels.dtype.kind == "m":
        return [ParsedDates(labels.dt.total_seconds().to_numpy())]
    if labels.dtype.kind == "M":
        return [ParsedDates(_in_utc(labels))]
    texts, found = _in_usual_words(labels if isinstance(labels.iloc[0], str) else labels.astype(str)), []
    for form in forms_of(texts.iloc[0]):
        with suppress(ValueError, OverflowError):
            found.append(ParsedDates(_parsed(texts, form), form))
    with suppress(ValueError, TypeError):
        return found or [ParsedDates(pd.to_numeric(labels).to_numpy())]
    return []


def first_unreadable(labels: Any) -> int:
    """Return the place of the first label that is not written as those before it are."""
    forms = forms_of((texts := _in_usual_words(labels.astype(str))).iloc[0])
    failures = [pd.to_datetime(texts, format=form, utc=True, errors="coerce").isna() for form in forms]
    return max(int(failed.argmax()) for failed in [*failures, pd.to_numeric(texts, errors="coerce").isna()])


def _in_usual_words(texts: Any) -> Any:
    """Rewrite the forms that pandas does not read, and put back the midnight that a spreadsheet leaves out."""
    for pattern, usual in _REWRITINGS.items():
        if re.search(pattern, texts.iloc[0]):
            texts = texts.str.replace(pattern, usual, regex=True)
    for quarter in range(4) if re.fullmatch(r"\d{4}[- ]?Q\d", texts.iloc[0]) else ():
        texts = texts.str.replace(f"[- ]?Q{quarter + 1}", f"-{3 * quarter + 1:02}", regex=True)
    times = (re.search(r" \d\d?:\d\d(:\d\d)?$", text) for text in texts.iloc[:2])
    if (time := next(filter(None, times), None)) and not (has_time := texts.str.contains(":", regex=False)).all():
        return texts.where(has_time, texts + " 00:00" + ":00" * bool(time[1]))
    return texts


def _parsed(texts: Any, form: str) -> Array:
    """Parse days and times of day apart, since both repeat often and pandas refuses the time 24:00."""
    day, _, time = form.partition(" ")
    if time in ("%H:%M", "%H:%M:%S") or (form == ISO and texts.str.contains(" 24:00", regex=False).any()):
        codes, days = texts.str.replace(" .*", "", regex=True).factorize()
        return np.asarray(
            _parsed(pd.Series(days), day)[codes] + since_midnight(texts.str.replace("^[^ ]* +", "", regex=True))
        )
    moments = _in_utc(texts, form)
    if "%y" not in form:
        return moments
    index = pd.DatetimeIndex(moments)
    shifts = full_years(index.year.to_numpy() % 100) - index.year.to_numpy()
    for years in np.unique(shifts).tolist():
        moments = np.where(shifts == years, index + pd.DateOffset(years=years), moments)
    return moments


def full_years(years: Array) -> Array:
    """Give two-digit years their century. They are taken to start after their widest gap, and end before 2050."""
    distinct = np.unique(years)
    last = distinct[np.diff(distinct, append=distinct[0] + 100).argmax()]
    return np.asarray(years + (2000 if last < 50 else 1900) - 100 * (years > last))


def since_midnight(texts: Any) -> Array:
    """Convert times of day to spans of time. Raise ValueError if one is no time of day."""
    codes, distinct = texts.astype(str).factorize()
    distinct = distinct.str.replace(r"^(\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3", regex=True)
    if distinct.str.fullmatch(r"\d\d?:\d\d(:\d\d)?").all():
        spans = pd.to_timedelta(distinct.where(distinct.str.len() > 5, distinct + ":00"))
    else:
        spans = pd.to_datetime("2000-01-01 " + distinct, format="mixed") - pd.Timestamp("2000-01-01")
    if spans.isna().any() or (codes < 0).any():
        raise ValueError("one is empty")
    return np.asarray(spans.to_numpy()[codes])


def _in_utc(values: Any, form: str | None = None) -> Array:
    return np.asarray(pd.DatetimeIndex(pd.to_datetime(values, format=form, utc=True)).tz_localize(None).to_numpy())


def forms_of(example: str) -> list[str]:
    if example.isdecimal():
        return [_COMPACT[len(example)]] if len(example) in _COMPACT and example[:2] in ("19", "20") else []
    if example[:4].isdecimal() and example[4:5] == "-" and example[5:6].isdecimal():
        return [ISO]
    guesses = list(filter(None, (guess_datetime_format(example, dayfirst=first) for first in _day_orders(example))))
    guesses += [guess.replace("%B", "%b") for guess in guesses]  # "May" is both a full name and a short one
    others = [*(day + time for day in _DAYS for time in _TIMES), *_MONTHS]
    fitting = (form for form in others if not pd.isna(pd.to_datetime(example, format=form, errors="coerce")))
    return list(dict.fromkeys([*guesses, *fitting]))


def _day_orders(example: str) -> tuple[bool, ...]:
    """Return the values of pandas' `dayfirst` that can fit this date.

    pandas warns of one that does not fit, and a warning can't be silenced without changing the filters of every thread.
    """
    numbers = re.search(r"(?<![\d:])(\d\d?)[-/., ]+(\d\d?)(?![\d:])", example)
    first, second = map(int, numbers.groups()) if numbers else (0, 0)
    if example[:4].isdecimal() or (first <= 12 < second):
        return (False,)
    return (True,) if first > 12 else (False, True)


def pace_of(moments: Array) -> Any:
    """Return the spacing of the last few sorted moments, as a frequency or a number, or None if it is uneven."""
    recent = moments[-ROWS_THAT_SHOW_THE_PACE:]
    if len(recent) < 3 or not (recent[1:] > recent[:-1]).all():
        return None
    if recent.dtype.kind != "M":
        return recent[-1] - recent[-2] if np.allclose(np.diff(recent), recent[-1] - recent[-2], atol=0) else None
    days, gaps = pd.DatetimeIndex(recent, freq="infer"), pd.TimedeltaIndex(np.diff(recent))
    are_trading_days = (days.day_of_week < 5).all() and gaps.median() == pd.Timedelta(days=1) and gaps.max().days < 6
    return days.freq or ("B" if are_trading_days else None)

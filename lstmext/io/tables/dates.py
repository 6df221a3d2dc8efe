"""The ways in which a column of dates can be read, and the dates that come after some."""

from __future__ import annotations

import warnings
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
_MONTHS = ("%b-%y", "%b %Y", "%m/%Y", "%m-%Y", "%Y/%m")
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


class Reading(NamedTuple):
    moments: Array  # datetime64, in UTC if the dates have zones; or numbers, such as seconds since 1970
    form: str | None = None  # in which they were written, if they were text


def readings(labels: Any) -> list[Reading]:
    """Each way in which all of a Series can be read."""
    if isinstance(labels.dtype, pd.PeriodDtype):
        return [Reading(labels.dt.to_timestamp().to_numpy())]
    if labels.dtype.kind == "M":
        return [Reading(_in_utc(labels))]
    texts = labels if isinstance(labels.iloc[0], str) else labels.astype(str)
    found = []
    for form in forms_of(texts.iloc[0]):
        with suppress(ValueError, OverflowError):
            found.append(Reading(_in_utc(texts, form), form))
    with suppress(ValueError, TypeError):
        return found or [Reading(pd.to_numeric(labels).to_numpy())]
    return []


def first_unreadable(labels: Any) -> int:
    """The place of the first that is not written as those before it are."""
    texts, forms = labels.astype(str), forms_of(str(labels.iloc[0]))
    failures = [pd.to_datetime(texts, format=form, utc=True, errors="coerce").isna() for form in forms]
    return max(int(failed.argmax()) for failed in [*failures, pd.to_numeric(texts, errors="coerce").isna()])


def _in_utc(values: Any, form: str | None = None) -> Array:
    return np.asarray(pd.DatetimeIndex(pd.to_datetime(values, format=form, utc=True)).tz_localize(None).to_numpy())


def forms_of(example: str) -> list[str]:
    if example.isdecimal():
        return [_COMPACT[len(example)]] if len(example) in _COMPACT and example[:2] in ("19", "20") else []
    if example[:4].isdecimal() and example[4:6].lstrip("-")[:1] == "Q":
        return ["mixed"]
    if example[:4].isdecimal() and example[4:5] == "-" and example[5:6].isdecimal():
        return [ISO]
    _silence_pandas()  # that the example does not fit the order asked for
    orders = (False,) if example[:4].isdecimal() else (False, True)
    guesses = list(filter(None, (guess_datetime_format(example, dayfirst=dayfirst) for dayfirst in orders)))
    guesses += [guess.replace("%B", "%b") for guess in guesses]  # May is both
    others = [*(day + time for day in _DAYS for time in _TIMES), *_MONTHS]
    fitting = (form for form in others if not pd.isna(pd.to_datetime(example, format=form, errors="coerce")))
    return list(dict.fromkeys([*guesses, *fitting]))


def pace_of(moments: Array) -> Any:
    """What parts the last few of some that are in order, if it is always the same: a frequency, or a number."""
    recent = moments[-ROWS_THAT_SHOW_THE_PACE:]
    if len(recent) < 3 or not (recent[1:] > recent[:-1]).all():
        return None
    if recent.dtype.kind != "M":
        return recent[-1] - recent[-2] if np.allclose(np.diff(recent), recent[-1] - recent[-2], atol=0) else None
    days, gaps = pd.DatetimeIndex(recent), pd.TimedeltaIndex(np.diff(recent))
    are_trading_days = (days.day_of_week < 5).all() and gaps.median() == pd.Timedelta(days=1) and gaps.max().days < 6
    _silence_pandas()  # that it will give an offset instead of its name; either will do
    return pd.infer_freq(days) or ("B" if are_trading_days else None)


def following(moments: Array, steps: int) -> Array | None:
    """Those of the next steps, if the last keep a pace."""
    if (pace := pace_of(moments)) is None:
        return None
    if moments.dtype.kind != "M":
        return np.asarray(moments[-1] + pace * np.arange(1, steps + 1))
    with suppress(ValueError, OverflowError):  # past the last date that pandas can hold
        return np.asarray(pd.date_range(moments[-1], periods=steps + 1, freq=pace)[1:].to_numpy())
    return None


def _silence_pandas() -> None:
    """For calls from this module alone. catch_warnings would also hide the warnings of other threads."""
    warnings.filterwarnings("ignore", module=__name__)

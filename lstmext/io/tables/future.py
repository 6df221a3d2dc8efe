"""The times that come after a table's last rows, labelled as those are."""

from __future__ import annotations

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from lstmext.arrays import Array
from lstmext.io.tables import dates

_ZONE = re.compile(r"(?<=:\d\d)(\.\d+)?\s?(Z|UTC|[-+]\d\d:?\d\d)$")


def after(labels: Array, moments: Array, steps: int, form: str | None, as_written: bool) -> tuple[Array, Array] | None:
    """Return the next labels and moments, if the pace is even. Text has the ISO form, or `form` if `as_written`."""
    last = labels[-1]
    if moments.dtype.kind != "M":
        if (pace := dates.pace_of(moments)) is None:
            return None
        numbers = moments[-1] + pace * np.arange(1, steps + 1)
        if labels.dtype.kind == "m":
            return pd.to_timedelta(numbers, "s").to_numpy(), numbers
        return numbers.round(12).astype(str).astype(object) if isinstance(last, str) else numbers, numbers
    zone = pd.Timestamp(last).tzinfo if isinstance(last, str) and _ZONE.search(last) else getattr(last, "tzinfo", None)
    # Days keep their pace by the clock on the wall, and hours by UTC.
    by_the_wall = zone is not None and len(moments) > 1 and np.diff(moments).min() > np.timedelta64(22, "h")
    past = np.array([pd.Timestamp(one).tz_localize(None).to_datetime64() for one in labels]) if by_the_wall else moments
    if (index := _following(past, steps)) is None:
        return None
    ahead = index.to_numpy()
    if by_the_wall:
        index = index.tz_localize(zone, np.zeros(steps, bool), "shift_forward")
    elif zone:
        index = index.tz_localize("UTC").tz_convert(zone)
    if form is None:
        return (index.to_period(last.freq) if isinstance(last, pd.Period) else index).to_numpy(), ahead
    if as_written and (own := form if form != dates.ISO else "%Y-%m" * (len(str(last)) == 7)):
        return index.strftime(own).to_numpy(object), ahead
    return (index.map(str) if ":" in str(last) and form == dates.ISO else index.astype(str)).to_numpy(object), ahead


def _following(moments: Array, steps: int) -> pd.DatetimeIndex | None:
    with suppress(ValueError, OverflowError):  # the steps may pass the last date that pandas can hold
        if (pace := dates.pace_of(moments)) is not None:
            return pd.date_range(moments[-1], periods=steps + 1, freq=pace)[1:]
    return None

"""A DataFrame or a Series as a table."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from lstmext.arrays import Array
from lstmext.errors import InputError
from lstmext.io.tables import cells, columns, dates
from lstmext.io.tables.columns import Column, Role, Table


def table_of(data: Any, width: int, asked: Any, source: str = "x") -> Table:
    frame = data.to_frame(data.name if data.name is not None else 0) if isinstance(data, pd.Series) else data
    series = [frame.iloc[:, place] for place in range(frame.shape[1])]
    found = [_column(one) for one in series]
    if isinstance(data, pd.Series):
        found = [found[0]._replace(role="numbers")]
    chosen = columns.features(found, width, asked)
    if not isinstance(frame.index, pd.MultiIndex):
        index = frame.index.to_series()
        series, found, chosen = [index, *series], [_column(index), *found], [at + 1 for at in chosen]
    values = np.stack([_numbers(series[place], found[place].name) for place in chosen], axis=1)
    names = [found[place].name for place in chosen]
    if (label := columns.label(found, chosen)) is None:
        return Table(values, names)
    table = Table(values, names, found[label], series[label].array)
    dates.check_order(table, source)
    return table


def _column(series: Any) -> Column:
    name = "" if series.name is None else series.name
    role: Role = "text"
    if pd.api.types.is_numeric_dtype(series):
        role = columns.role_of_numbers(str(name), pd.api.types.is_integer_dtype(series))
    elif kinds := [cells.kind_of(str(value).strip()) for value in series.head(200).dropna()]:
        role = "dates" if 2 * kinds.count("date") > len(kinds) else role
        role = "numbers" if 2 * kinds.count("number") > len(kinds) else role
    return Column((*name, name) if isinstance(name, tuple) else (name,), role)


def _numbers(series: Any, name: str) -> Array:
    if series.dtype.kind in "mMc":
        raise InputError(f"column {name} holds {series.dtype}, which are not real numbers")
    values: Array = pd.to_numeric(series, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if (wrong := np.flatnonzero(~np.isfinite(values))).size:
        cell = series.iloc[wrong[0]]
        problem = "is empty" if pd.isna(cell) else f"holds {str(cell)!r}, which is not a number"
        raise InputError(f"row {series.index[wrong[0]]} of column {name} {problem}; fill it in, or remove the row")
    return values

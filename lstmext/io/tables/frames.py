"""A data frame or a series, of pandas, Polars or Arrow, as a sheet."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from lstmext.arrays import Array
from lstmext.errors import InputError
from lstmext.io.tables import fields
from lstmext.io.tables.columns import Column, ColumnRole, Fields, named_by, role_of_numbers

ROWS_IN_A_SAMPLE = 50


class FrameSheet:
    has_names, starts_with_a_count = True, False

    def __init__(self, data: Any) -> None:
        data = data.collect() if hasattr(type(data), "collect") else data
        data = data if isinstance(data, pd.DataFrame | pd.Series) else data.to_pandas()
        self.is_one_series = isinstance(data, pd.Series)
        frame = data.to_frame(0 if data.name is None else data.name) if self.is_one_series else data
        self._frame, index = frame, frame.index
        levels = [] if isinstance(index, pd.RangeIndex) and index.name is None else range(index.nlevels)
        self._levels = [index.get_level_values(level).to_series().reset_index(drop=True) for level in levels]
        self.columns = [_column(series) for _, series in frame.head(ROWS_IN_A_SAMPLE).items()]
        if self.is_one_series:
            self.columns[0] = self.columns[0]._replace(role="numbers")
        for level in self._levels:  # an index may hold dates or ids, but is a feature only if it is asked for
            column = _column(level.head(ROWS_IN_A_SAMPLE))
            self.columns.append(column._replace(role="index") if column.role == "numbers" else column)

    def fields(self, numbers: Collection[int], others: Collection[int]) -> Fields:
        values = {place: self._numbers(place) for place in numbers}
        return Fields(self._frame.index, values, {place: self._series(place) for place in others})

    def _series(self, place: int) -> Any:
        own = self._frame.shape[1]
        return self._frame.iloc[:, place].reset_index(drop=True) if place < own else self._levels[place - own]

    def _numbers(self, place: int) -> Array:
        series, name = self._series(place), self.columns[place].name
        if series.dtype.kind in "mMc":
            raise InputError(f"column {name} holds {series.dtype}, which are not real numbers")
        if pd.api.types.is_numeric_dtype(series):
            return np.asarray(series.to_numpy(np.float64, na_value=np.nan))
        texts = series.astype(object)
        if any("," in str(field) for field in texts.unique()):
            raise InputError(
                f"column {name} holds text with commas, which may mark decimals or thousands; make it numbers"
            )
        return fields.numbers_in(texts, ".", name, self._frame.index)


def _column(sample: Any) -> Column:
    words = sample.name if isinstance(sample.name, tuple) else ["" if sample.name is None else sample.name]
    name, role = " ".join(map(str, words)), _role_by_type(sample)
    if role is None:
        texts = [str(value).strip() for value in sample.dropna()]
        role = fields.role_of(name, fields.usual_kind(map(fields.kind_of, texts)), texts)
    elif role == "numbers":
        role = role_of_numbers(name, list(map(str, sample.tolist())))
    return named_by(words, role)


def _role_by_type(sample: Any) -> ColumnRole | None:
    if sample.dtype.kind in "mM" or isinstance(sample.dtype, pd.PeriodDtype):
        return "dates"
    return "numbers" if pd.api.types.is_numeric_dtype(sample) else None

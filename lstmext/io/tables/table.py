"""One or more series, as a model runs on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import InputError

if TYPE_CHECKING:
    from lstmext.io.tables.timeline import Timeline


class Table(NamedTuple):
    values: Array  # (rows, features), series by series and in time; a gap is NaN
    bounds: Array  # where each series starts, and where the last ends
    names: Sequence[str] = ()  # the features' names
    row_names: Any = None  # for messages: each row's number in its file, or its label in a frame's index
    times: Timeline | None = None
    ids: Mapping[str, Array] = {}  # for each column that tells the series apart, its value in each
    static: Array | None = None  # (series, features)
    targets: Mapping[str, Array] = {}  # each target's column, with its gaps
    fed: Sequence[int | None] = ()  # each target's place among the features

    @property
    def series(self) -> list[slice]:
        return list(map(slice, self.bounds[:-1].tolist(), self.bounds[1:].tolist()))

    def series_of(self, rows: Array) -> Array:
        return np.searchsorted(self.bounds, rows, "right") - 1

    def title(self, series: int) -> str:
        return ", ".join(f"{name} {values[series]}" for name, values in self.ids.items()) or "the table"

    def covered(self, starts: Array, stops: Array) -> Array:
        """Return, for each row, whether it lies in one of these stretches."""
        size = len(self.values) + 1
        edges = np.bincount(starts, minlength=size) - np.bincount(np.maximum(starts, stops), minlength=size)
        return np.asarray(edges.cumsum()[:-1] > 0)

    def check_read(self, is_read: Array | bool = True, features: Sequence[int] | slice = slice(None)) -> None:
        """Refuse a gap in a row that some result reads. An array, which has no row names, may hold NaN."""
        if self.row_names is None:
            return
        is_gap = np.isnan(self.values[:, features])
        if (gaps := np.flatnonzero(is_gap.any(axis=1) & is_read)).size:
            name = np.array(self.names)[features][is_gap[gaps[0]].argmax()]
            others = f", as have {gaps.size - 1:,} more of the rows that are read" * (gaps.size > 1)
            raise InputError(
                f"row {self.row_names[gaps[0]]} of column {name} has no value{others}. Fill it in or remove the row; "
                "--fill linear fills a gap between two values, and --fill last one after a value"
                + ". Last rows that lack only their target are for --forecast"
                * bool(self.targets)
            )


def of_array(values: Array) -> Table:
    return Table(values if values.ndim == 2 else values[:, None], np.array([0, len(values)]))

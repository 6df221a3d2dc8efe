"""Results as the table that users get: each beside its series, its date and the value that it predicts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.batch.results import ResultPiece, frame_of, names_for
from lstmext.io.tables.table import Table
from lstmext.options import Options
from lstmext.runtime.feeding import horizon_of, lead_of

VALUES_IN_A_FRAME = 1 << 17

Scores = dict[str, dict[str, float]]  # for each column of predictions: rows, mae, rmse, last_mae and last_rmse


class Labeller:
    def __init__(self, table: Table, options: Options) -> None:
        self.table, self._options = table, options
        self.lead = lead_of(table, options) if table.targets else 0
        # Each holds the count, absolute error and squared error, in a row for the model and one for the last value.
        self._sums: dict[str, Array] = {}

    @property
    def scores(self) -> Scores:
        """Return the errors of all the pieces that have been scored so far."""
        found: Scores = {}
        for name, ((rows, *ours), (others, *last)) in self._sums.items():
            found[name] = {"rows": int(rows), "mae": ours[0] / rows, "rmse": (ours[1] / rows) ** 0.5} if rows else {}
            found[name] |= {"last_mae": last[0] / others, "last_rmse": (last[1] / others) ** 0.5} if others else {}
        return {name: figures for name, figures in found.items() if figures}

    def names(self, width: int) -> list[str]:
        if not (targets := list(self.table.targets)):
            return ["score"] if self._options.score else names_for(width)
        steps = horizon_of(width, len(targets))
        return targets if steps == 1 else [f"{name}+{step + 1}" for step in range(steps) for name in targets]

    def scored(self, piece: ResultPiece) -> ResultPiece:
        """Add a piece's errors to the scores, beside those of repeating the latest value that the model saw."""
        targets = list(self.table.targets.values()) * (not self._options.forecast)
        for column, name in enumerate(self.names(piece.y.shape[1]) if targets else ()):
            step, target = divmod(column, len(targets))
            actual = self._beside(targets[target], piece.rows, self.lead + step)
            last = self._beside(targets[target], piece.rows, -(self.lead + step == 0))
            is_known, sums = ~np.isnan(actual), self._sums.setdefault(name, np.zeros((2, 3)))
            for row, errors in zip(
                sums,
                ((piece.y[:, column] - actual)[is_known], (last - actual)[is_known & ~np.isnan(last)]),
                strict=True,
            ):
                row += len(errors), np.abs(errors).sum(), np.square(errors).sum()
        return piece

    def frames(self, pieces: Iterable[ResultPiece]) -> Iterator[Any]:
        for piece in map(self.scored, pieces):
            series, rows = self.places(piece)
            labels = self.times_at(series, rows, "labels")
            counts_steps = self._options.forecast and self.table.ids and (labels is None or _has_gaps(labels))
            step = max(1, VALUES_IN_A_FRAME // piece.y.shape[1])
            for part in (slice(start, start + step) for start in range(0, max(1, len(rows)), step)):
                columns = [(name, values[series[part]]) for name, values in self.table.ids.items()]
                columns += [(self.table.times.name, labels[part])] if self.table.times and labels is not None else []
                if counts_steps:
                    columns.append(("step", np.arange(len(rows))[part] % (self._options.forecast or 1) + 1))
                actual = {} if self._options.forecast else self.table.targets
                for name, y in zip(self.names(piece.y.shape[1]), piece.y[part].T, strict=True):
                    columns.append((name, y))
                    if (target := name if name in actual else name.removesuffix("+1")) in actual:
                        columns.append((f"{target}_actual", self._beside(actual[target], piece.rows[part], self.lead)))
                yield frame_of(columns)

    def places(self, piece: ResultPiece) -> tuple[Array, Array]:
        """Return each result's series, and the row that dates it, which may lie past the end of that series."""
        if not (steps := self._options.forecast):
            return self.table.series_of(piece.rows), piece.rows + self.lead
        return np.arange(len(piece.rows)).repeat(steps), (piece.rows[:, None] + np.arange(steps)).ravel()

    def times_at(self, series: Array, rows: Array, what: str) -> Array | None:
        """Return these rows' "labels" or "moments". A row past its series' end has none, unless the pace is even."""
        table = self.table
        if table.times is None or (known := getattr(table.times, what)) is None:
            return None
        beyond = rows - table.bounds[series + 1]
        found, late = known[np.minimum(rows, len(known) - 1)], np.flatnonzero(beyond >= 0)
        # Dates that stand beside none of the table's own need not keep their form.
        is_alone = bool(self._options.forecast) and len(late) == len(rows)
        undated = list[Array]()
        for places in np.split(late, np.flatnonzero(np.diff(series[late])) + 1) if late.size else ():
            own = slice(*table.bounds[series[places[0]] :][:2])
            if ahead := table.times.following(own, int(beyond[places].max()) + 1, as_written=not is_alone):
                found[places] = ahead[what == "moments"][beyond[places]]
            else:
                undated.append(places)
        if undated and is_alone and sum(map(len, undated)) == len(rows):
            return None
        if undated:
            found = found if found.dtype.kind in "fmMO" else found.astype(object)
            found[np.concatenate(undated)] = None
        return np.asarray(found)

    def _beside(self, values: Array, rows: Array, shift: int) -> Array:
        """Return the values that lie `shift` rows after `rows`, or NaN where that is outside the row's series."""
        bounds, series = self.table.bounds, self.table.series_of(rows)
        is_inside = (rows + shift >= bounds[series]) & (rows + shift < bounds[series + 1])
        return np.asarray(np.where(is_inside, values[(rows + shift) % len(values)], np.nan))


def _has_gaps(labels: Array) -> bool:
    return bool(frame_of([("", labels)]).isna().any(axis=None))


def describe(scores: Scores) -> Iterator[str]:
    for name, one in scores.items():
        last = (
            f"; repeating the last value: MAE {one['last_mae']:.5g}, RMSE {one['last_rmse']:.5g}"
            if "last_mae" in one
            else ""
        )
        yield f"{name}, over {one['rows']:,} rows: MAE {one['mae']:.5g}, RMSE {one['rmse']:.5g}{last}"

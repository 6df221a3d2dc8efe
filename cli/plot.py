"""`--plot`: a picture of y."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from lstmext import LSTM
from lstmext.arrays import Array
from lstmext.errors import printable
from lstmext.io.files import replacing

if TYPE_CHECKING:
    from lstmext.batch.results import Piece
    from lstmext.io.tables.columns import Table

MOST_LINES = 8
LEAST_HISTORY, HISTORY_PER_STEP = 100, 8  # the rows shown before a forecast, which more would dwarf
FORMATS = (".png", ".svg", ".pdf")


def check_possible(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise click.BadParameter(f"{printable(path)} must end in {', '.join(FORMATS)}", param_hint="--plot")
    if not find_spec("matplotlib"):
        raise click.ClickException("--plot needs lstmext's plot extra: pip install matplotlib")


def draw(model: LSTM, y: Array, title: str, path: Path) -> None:
    """The first row over time. A pooled y has no time, so show its rows."""
    pooled = model.outputs[0].kind == "vector"
    title += ", y0" * (len(model.outputs) > 1)
    if y.ndim == 3 and y.size:
        rows = y if model.batch_first else y.swapaxes(0, 1)
        y, title = rows[0], f"{title}, row 0 of {len(rows)}"
    y = y.reshape(-1, model.output_size)
    draw_over(y, np.arange(len(y)), "row" if pooled else "step", title, path, as_dots=pooled)


def draw_over(y: Array, times: Any, unit: str, title: str, path: Path, as_dots: bool = False) -> None:
    """Lines for a few outputs, else a heat map."""
    with _axes(title, unit, path) as axes:
        if y.shape[1] <= MOST_LINES or not y.size:
            axes.plot(times, y, "o" if as_dots or len(y) == 1 else "-", linewidth=1)
            axes.set_ylabel("y")
            _add_legend(axes, [f"y[{index}]" for index in range(min(y.shape[1], MOST_LINES))])
            return
        limit = float(np.abs(y[np.isfinite(y)]).max(initial=0)) or 1
        colours = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit} if (y < 0).any() else {}
        ends = (times[0], times[-1]) if len(y) > 1 else (-0.5, 0.5)
        image = axes.imshow(y.T, aspect="auto", origin="lower", extent=(*ends, -0.5, y.shape[1] - 0.5), **colours)
        axes.figure.colorbar(image, label="y")
        axes.set_ylabel("output")


def draw_with_table(table: "Table", results: "Piece", is_forecast: bool, title: str, path: Path) -> None:
    """Against the table's dates, if it has any. A forecast comes after the end of its history."""
    times, unit = _times(table, len(results.y) * is_forecast)
    if not is_forecast:
        draw_over(results.y, times[results.rows], unit, title, path)
        return
    end, names = len(table.values), table.names or [f"x[{index}]" for index in range(results.y.shape[1])]
    start = max(0, end - max(LEAST_HISTORY, HISTORY_PER_STEP * len(results.y)))
    with _axes(title, unit, path) as axes:
        for past, ahead in zip(table.values.T[:MOST_LINES], results.y.T, strict=False):
            (line,) = axes.plot(times[start:end], past[start:], linewidth=1)
            axes.plot(times[end - 1 :], [past[-1], *ahead], "--", color=line.get_color(), linewidth=1.5)
        _add_legend(axes, [text for name in names[:MOST_LINES] for text in (name, f"{name}, forecast")])


def _times(table: "Table", ahead: int) -> tuple[Array, str]:
    """Of each row, and of some steps past the last."""
    if table.label:
        from lstmext.io.tables import dates

        past, future = dates.moments(table), dates.following(table, ahead)
        if past is not None and (future is not None or not ahead):
            return (past.append(future) if ahead else past).to_numpy(), "date"
    return np.arange(len(table.values) + ahead), "step"


def _add_legend(axes: Any, names: list[str]) -> None:
    for text in axes.figure.legend(axes.lines, list(map(printable, names)), loc="outside right upper").get_texts():
        text.set_parse_math(False)


@contextmanager
def _axes(title: str, unit: str, path: Path) -> Iterator[Any]:
    """Saved once they have been drawn on."""
    from matplotlib import dates, ticker
    from matplotlib.figure import Figure

    figure = Figure((9, 4), layout="constrained")
    axes = figure.subplots()
    yield axes
    if unit == "date":
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(axes.xaxis.get_major_locator()))
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=unit != "seconds"))
    axes.set_xlabel(unit)
    axes.set_title(printable(title), parse_math=False)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)

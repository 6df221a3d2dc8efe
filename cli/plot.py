"""`--plot`: a picture of y, and the figure that every picture is drawn on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np

from lstmext import LSTM
from lstmext.arrays import Array
from lstmext.errors import printable
from lstmext.io.extras import require
from lstmext.io.files import replacing

MOST_LINES = 8
FORMATS = (".png", ".svg", ".pdf")


def check_possible(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise click.BadParameter(f"{printable(path)} must end in {', '.join(FORMATS)}", param_hint="--plot")
    require("--plot", "plot", "matplotlib")


def draw(model: LSTM, y: Array, title: str, path: Path) -> None:
    """Draw the first row of y over time. A pooled y has no time, so draw its rows instead."""
    pooled = model.outputs[0].kind == "vector"
    title += ", y0" * (len(model.outputs) > 1)
    if y.ndim == 3 and y.size:
        rows = y if model.batch_first else y.swapaxes(0, 1)
        y, title = rows[0], f"{title}, row 0 of {len(rows)}"
    y = y.reshape(-1, model.output_size)
    with panels(1, title, "row" if pooled else "step", path) as (axes,):
        draw_over(axes, np.arange(len(y)), y, as_dots=pooled)


def draw_over(axes: Any, times: Any, y: Array, names: Sequence[str] = (), as_dots: bool = False) -> None:
    """Draw a line for each of a few outputs, or a heat map of many."""
    if y.shape[1] <= MOST_LINES or not y.size:
        for values, name in zip(y.T[:MOST_LINES], names or [f"y[{at}]" for at in range(y.shape[1])], strict=False):
            line(axes, times, values, name, "o" if as_dots or len(y) == 1 else "-")
        return
    limit = float(np.abs(y[np.isfinite(y)]).max(initial=0)) or 1
    colours = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit} if (y < 0).any() else {}
    ends = (times[0], times[-1]) if len(y) > 1 else (-0.5, 0.5)
    image = axes.imshow(y.T, aspect="auto", origin="lower", extent=(*ends, -0.5, y.shape[1] - 0.5), **colours)
    axes.figure.colorbar(image, ax=axes, label="y")
    axes.set_ylabel("output")


def line(axes: Any, times: Any, values: Any, name: str, style: str = "-", **options: Any) -> Any:
    """Draw a line. Its name is kept apart from its label, which a legend would hide if it began with an underscore."""
    (drawn,) = axes.plot(times, values, style, **{"linewidth": 1} | options)
    vars(drawn)["legend"] = printable(name)
    return drawn


@contextmanager
def panels(count: int, title: str, unit: str, path: Path) -> Iterator[list[Any]]:
    """Yield axes that stand one above the other, and save the figure once they have been drawn on."""
    from matplotlib import dates, ticker
    from matplotlib.figure import Figure

    figure = Figure((10, max(4, 1 + 1.9 * count)), layout="constrained")
    column = list(figure.subplots(count, sharex=True, squeeze=False)[:, 0])
    yield column
    if unit == "date":
        column[-1].xaxis.set_major_formatter(dates.ConciseDateFormatter(column[-1].xaxis.get_major_locator()))
    else:
        column[-1].xaxis.set_major_locator(ticker.MaxNLocator(integer=unit in ("step", "row")))
    column[-1].set_xlabel(printable(unit), parse_math=False)
    figure.suptitle(printable(title), parse_math=False)
    if named := {one.legend: one for axes in column for one in axes.get_children() if "legend" in vars(one)}:
        for text in figure.legend(named.values(), named, loc="outside right center").get_texts():
            text.set_parse_math(False)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)

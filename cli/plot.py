"""`--plot`: a picture of y."""

from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np

from lstmext import LSTM
from lstmext.arrays import Array
from lstmext.io.files import replacing

MOST_LINES = 8
FORMATS = (".png", ".svg", ".pdf")


def check_possible(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise click.BadParameter(f"{path} must end in {', '.join(FORMATS)}", param_hint="--plot")
    if not find_spec("matplotlib"):
        raise click.ClickException("--plot needs lstmext's plot extra: pip install matplotlib")


def draw(model: LSTM, y: Array, title: str, path: Path) -> None:
    """The first row over time: lines for a few outputs, else a heat map. A pooled y has no time, so show its rows."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    pooled = model.outputs[0].kind == "vector"
    title += ", y0" * (len(model.outputs) > 1)
    if y.ndim == 3 and y.size:
        rows = y if model.batch_first else y.swapaxes(0, 1)
        y, title = rows[0], f"{title}, row 0 of {len(rows)}"
    y = y.reshape(-1, model.output_size)
    figure = Figure((9, 4), layout="constrained")
    axes = figure.subplots()
    if y.shape[1] <= MOST_LINES or not y.size:
        axes.plot(y, "o" if pooled or len(y) == 1 else "-", linewidth=1)
        axes.set_ylabel("y")
        figure.legend([f"y[{index}]" for index in range(min(y.shape[1], MOST_LINES))], loc="outside right upper")
    else:
        limit = float(np.abs(y[np.isfinite(y)]).max(initial=0)) or 1
        colours = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit} if (y < 0).any() else {}
        figure.colorbar(axes.imshow(y.T, aspect="auto", origin="lower", **colours), label="y")
        axes.set_ylabel("output")
    axes.set_xlabel("row" if pooled else "step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_title(title, parse_math=False)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)

"""`--plot` for tables and sounds: the results beside what they were made from."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.batch.results import ResultPiece
from lstmext.batch.sounds import SoundRun, gives_sound
from lstmext.batch.tabular import TableRun
from lstmext.errors import printable

from .plot import MOST_LINES, draw_over, line, panels

MOST_PANELS = 4
LEAST_HISTORY, HISTORY_PER_STEP = 100, 8  # a longer history would dwarf the forecast
BINS = 2000  # a sound is drawn in more bins than a picture has pixels
GREY = "0.55"
# These differ from the colours in which the features are drawn.
RESULT_COLOURS = ["black", "teal", "crimson", "navy", "olive", "orchid", "peru", "slategrey"]


def draw(run: TableRun | SoundRun, title: str, path: Path) -> None:
    """A sound is run again, since its results may be too long to keep."""
    if isinstance(run, SoundRun):
        _draw_sound(run, title + f", channel 1 of {run.channels}" * (run.channels > 1), path)
    else:
        _draw_table(run, title, path)


def _draw_table(run: TableRun, title: str, path: Path) -> None:
    table, labeller, options = run.table, run.labeller, run.options
    whole = ResultPiece(*map(np.concatenate, zip(*run.pieces(), strict=True)))
    series, rows = labeller.places(whole)
    times, moments = labeller.times_at(series, rows, "moments"), table.times.moments if table.times else None
    if times is None or moments is None or times.dtype.kind == "O" or table.times is None:
        starts = table.bounds[table.series_of(everything := np.arange(len(table.values)))]
        times, moments, unit = rows - table.bounds[series], everything - starts, "step"
    else:
        unit = "date" if times.dtype.kind == "M" else table.times.name
    features = dict(
        zip(table.names or [f"x[{at}]" for at in range(table.values.shape[1])], table.values.T, strict=True)
    )
    actual = table.targets or (features if options.forecast else {})
    # Each of the first series, or else each column, gets a panel. Results with no target go under the features.
    shown, count = np.unique(series)[: MOST_PANELS if actual else MOST_PANELS // 2], len(table.bounds) - 1
    columns = list(enumerate(actual))[: max(1, MOST_PANELS // len(shown))]
    title += f", {len(shown)} of {count} series" * (len(shown) < count)
    with panels(len(shown) * (len(columns) or 2), title, unit, path) as column:
        free = iter(column)
        for number in shown:
            own, mine = table.series[number], series == number
            if options.forecast:
                first = rows[mine][0]
                own = slice(max(own.start, first - max(LEAST_HISTORY, HISTORY_PER_STEP * options.forecast)), first)
            for place, name in columns:
                axes = _titled(next(free), table.title(number) * bool(table.ids), name)
                line(axes, moments[own], actual[name][own], "actual", color=GREY)
                line(
                    axes,
                    times[mine],
                    whole.y[mine, place],
                    "forecast" if options.forecast else "predicted",
                    "-" if mine.sum() > 1 else "o",
                    color="C3",
                )
            if not columns:
                above = _titled(next(free), table.title(number) * bool(table.ids), "standardised" * (len(features) > 1))
                for name, values in list(features.items())[:MOST_LINES]:
                    line(above, moments[own], _standardised(values[own]) if len(features) > 1 else values[own], name)
                below = _titled(next(free), "", "score" if options.score else "y")
                below.set_prop_cycle(color=RESULT_COLOURS)
                draw_over(below, times[mine], whole.y[mine], labeller.names(whole.y.shape[1]))


def _standardised(values: Array) -> Array:
    return np.asarray((values - np.nanmean(values)) / (np.nanstd(values) or 1))


def _titled(axes: Any, title: str, label: str) -> Any:
    axes.set_title(printable(title), loc="left", fontsize="medium", parse_math=False)
    axes.set_ylabel(printable(label), parse_math=False)
    return axes


def _draw_sound(run: SoundRun, title: str, path: Path) -> None:
    seconds = run.header.samples / run.header.rate
    with panels(2, title, "seconds", path) as (above, below):
        _outline(above, (block[:, :1] for block in run.blocks()), seconds, run.rate, "input", GREY)
        if gives_sound(run.core.program, run.options):
            _outline(below, (y[:, 0].reshape(-1, 1) for y, _ in run.pieces()), seconds, run.rate, "output", "C0")
            return
        stride = 1 if run.options.segments else max(1, round(seconds * run.rate / run.hop) // (10 * BINS))
        pieces = [ResultPiece(y[::stride, :1].copy(), steps[::stride].copy()) for y, steps in run.pieces()]
        y, steps = map(np.concatenate, zip(*pieces, strict=True))
        draw_over(below, run.seconds(steps), y[:, 0], ["probability"] * bool(run.options.segments))
        if run.options.segments:
            below.axhline(run.options.segments, color=GREY, linestyle=":")
            spans = [(start, end - start) for start, end in run.segments(pieces)[0]]
            shading = above.broken_barh(
                spans, (0, 1), transform=above.get_xaxis_transform(), color="C2", alpha=0.3, zorder=0
            )
            vars(shading)["legend"] = "segment"


def _outline(axes: Any, blocks: Iterable[Array], seconds: float, rate: int, name: str, colour: str) -> None:
    """Draw the lowest and highest sample in each bin."""
    size, done, times, extremes = max(1, round(seconds * rate) // BINS), 0, [], []
    for block in filter(len, blocks):
        starts = np.arange(0, len(block), size)
        times.append((done + starts) / rate)
        extremes.append(np.hstack([extreme.reduceat(block, starts) for extreme in (np.minimum, np.maximum)]))
        done += len(block)
    line(axes, np.concatenate(times).repeat(2), np.concatenate(extremes).ravel(), name, color=colour, linewidth=0.6)

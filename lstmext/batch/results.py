"""A model's outputs as the rows of a table, each with the step of x that it belongs beside."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.layouts import label
from lstmext.errors import InputError
from lstmext.io.extras import require
from lstmext.ir.program import Program
from lstmext.ir.spec import Spec
from lstmext.ir.stages import Convolution, Crop, Pad, Pool, Window
from lstmext.runtime.core import Core


class ResultPiece(NamedTuple):
    y: Array  # (results, every output's features)
    rows: Array  # the table's last row that each result saw, or the first row that a forecast predicts


def at_the_end(program: Program, ys: Sequence[Array]) -> Array:
    """Return each row's last step of y, as (rows, features). A y of a fixed length, a horizon, is kept whole."""
    pairs = zip(ys, program.outputs, strict=True)
    return np.hstack([y.reshape(len(y), -1) if one.clock.input is None else y[:, -1] for y, one in pairs])


def by_step(core: Core, ys: Sequence[Array], steps: int) -> tuple[Array, Array]:
    """Join batch-first outputs as (rows, results, features), and find the last step of x that each result saw."""
    if core.program.is_summary:
        return at_the_end(core.program, ys)[:, None], np.array([steps - 1])
    if len({y.shape[:-1] for y in ys}) > 1:
        raise InputError("this model's outputs differ in their steps, so they make no table; use .npy and .npz files")
    last_seen = _last_seen(core.spec, np.arange(ys[0].shape[1]), steps)
    return ys[0] if len(ys) == 1 else np.concatenate(ys, axis=-1), np.clip(last_seen, 0, steps - 1)


def _last_seen(spec: Spec, results: Array, steps: int) -> Array:
    """Follow the results' step numbers back to x, through each stage that moves steps."""
    places: Sequence[int] = [output.node for output in spec.outputs]
    while timed := [place for place in places if spec.values[place].clock.input is not None]:
        stage, places = spec.nodes[timed[0]]
        if isinstance(stage, Crop):
            results = results + range(spec.values[places[0]].clock.steps(steps))[stage.start : stage.stop].start
        elif isinstance(stage, Pad):
            results = results - stage.before
        elif isinstance(stage, Convolution | Pool) and not stage.window.positions:
            results = _ends_of_windows(stage.window, results, spec.values[places[0]].clock.steps(steps))
    return results


def _ends_of_windows(window: Window, results: Array, steps: int) -> Array:
    before, after = window.ends(steps)
    gives_each_step = window.stride == 1 and before + after == window.span - 1
    return results if gives_each_step else results * window.stride + window.span - 1 - before


def names_for(width: int) -> list[str]:
    return [label("y", number, width) for number in range(width)]


def frame_of(columns: Iterable[tuple[str, Any]]) -> Any:
    """Make a pandas frame. A column whose name is taken already gets an underscore."""
    require("a table of results", "tables", "pandas")
    import pandas as pd

    named: dict[str, Any] = {}
    for name, values in columns:
        while name in named:
            name += "_"
        named[name] = values
    return pd.DataFrame(named)

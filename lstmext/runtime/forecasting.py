"""`LSTM.forecast`: feeds a model its own output."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lstmext import limits
from lstmext.arguments import whole_number
from lstmext.arrays import Array
from lstmext.errors import InputError
from lstmext.runtime.core import Core
from lstmext.runtime.series import Columns, arrays_of, check_is_one_sequence
from lstmext.runtime.stream import open_stream


def forecast(
    core: Core,
    history: Any,
    steps: int,
    window: int | None,
    columns: Columns = None,
    threads: int | None = None,
    pause: Callable[[], None] = lambda: None,
) -> Array:
    """`pause` may raise, between steps, to stop."""
    check_feeds_back(core)
    steps = whole_number("steps", steps, 0)
    check_size(core, steps)
    (past,) = arrays_of(core, history, columns)
    check_is_one_sequence(core, [past])
    if window is None and (window := own_window(core)) == 1:
        raise InputError(
            "the file was built for one step, and does not say whether its state was carried in training. If it was "
            "not, pass window=1 or --window 1; if it was, feed model.stream() its own output"
        )
    least = 1 if window is None else whole_number("window", window, 1)
    if len(past) < least:
        raise InputError(f"the history has {len(past)} steps, but the first prediction needs {least}")
    if window is None:
        return _carrying_state(core, past, steps, threads, pause)
    return _by_windows(core, past[-least:], steps, threads, pause)


def check_size(core: Core, steps: int) -> None:
    limits.check("the number of steps to forecast", steps, limits.MOST_FORECAST, InputError)
    size = steps * core.program.outputs[0].port.width * core.signature.dtype.itemsize
    limits.check("the forecast's size in bytes", size, limits.MOST_BYTES, InputError)


def is_stepped(core: Core) -> bool:
    """Whether it was trained with its state carried from one stretch of a series to the next, and can run so."""
    return core.spec.stateful and not core.program.looks_ahead


def own_window(core: Core) -> int | None:
    """The length that the file was built for, unless that is only how far a stateful model moved on in one call."""
    if core.spec.stateful and core.program.looks_ahead:
        raise InputError(
            f"the model was trained with its state carried, but it {core.program.looks_ahead}, so lstmext can't carry "
            "that. To run each window from a fresh state, pass window= or --window"
        )
    return None if is_stepped(core) else core.program.inputs[0].port.steps


def check_feeds_back(core: Core) -> None:
    ports = [one.port for one in core.program.inputs] + [one.port for one in core.program.outputs]
    if len(ports) != 2 or ports[0].kind != "sequence":
        raise InputError("a forecast feeds y back as x, so it needs a model of one sequence of numbers and one output")
    if ports[0].width != ports[1].width:
        raise InputError(
            f"a forecast feeds y back as x, but this model takes {ports[0].width} features and gives {ports[1].width}. "
            "Run it without a forecast instead: the last result is its own prediction from the last window"
        )


def _by_windows(core: Core, past: Array, steps: int, threads: int | None, pause: Callable[[], None]) -> Array:
    window, done = len(past), 0
    series = np.empty((window + steps, past.shape[1]), core.signature.dtype)
    series[:window] = past
    while done < steps:
        pause()
        y, _ = core.run(series[done : done + window], threads=threads, wants_memory=False)
        # A y of a fixed length is that many steps ahead. Any other ends with the one next step.
        ahead = np.atleast_2d(y if core.program.outputs[0].clock.input is None else y[-1])[: steps - done]
        series[window + done :][: len(ahead)] = ahead
        done += len(ahead)
    return series[window:]


def _carrying_state(core: Core, past: Array, steps: int, threads: int | None, pause: Callable[[], None]) -> Array:
    if reason := core.program.looks_ahead:
        raise InputError(f"this model {reason}, so it can't carry its state; give the window that it was trained on")
    stream, ahead = open_stream(core, 1, None, threads), np.empty((steps, past.shape[1]), core.signature.dtype)
    stream.feed(past[:-1])
    latest = past[-1]
    for out in ahead:
        pause()
        latest = stream.step(latest, out=out)
    return ahead

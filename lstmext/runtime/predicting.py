"""`LSTM.predict`: y alone, from data in the forms that users hold it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.layouts import features_of
from lstmext.backends.signature import alone_or_all, each_output
from lstmext.errors import InputError, listed, warn
from lstmext.runtime.core import Core
from lstmext.runtime.forecasting import own_window
from lstmext.runtime.series import Columns, arrays_of, check_is_one_sequence, is_from_pandas
from lstmext.runtime.windows import VALUES_IN_A_PIECE, Windows

OPTIONS = ("state", "lengths", "batch_first", "out", "workspace", "threads")
MOST_CHANNELS = 8


def predict(core: Core, x: Any, window: int | None, hop: int, columns: Columns, options: dict[str, Any]) -> Any:
    if unknown := options.keys() - OPTIONS:
        raise TypeError(f"predict() takes no {listed(sorted(unknown))}; its other options are {listed(OPTIONS)}")
    if window is None and hop != 1:
        raise InputError("hop is the distance between windows, so it needs a window")
    options = {name: value for name, value in options.items() if value is not None}
    if _is_list_of_sequences(core, x):
        _refuse(options, "a list of sequences", "state", "lengths", "out")
        sequences = [_one_sequence(core, item, number, columns) for number, item in enumerate(x)]
        if window is None:
            return _of_each(core, sequences, options | {"batch_first": True})
        return [_of_windows(core, [sequence], window, hop, options) for sequence in sequences]
    xs = arrays_of(core, x, columns)
    if window is not None:
        return _of_windows(core, xs, window, hop, options)
    port = core.program.inputs[0].port
    if is_from_pandas(x) and core.program.is_summary and len(xs[0]) > (own := own_window(core) or len(xs[0])):
        warn(f"all {len(xs[0])} rows were run as one sequence, though the file was built for {own}; see window=")
    if len(xs) == 1 and (port.kind, port.width, xs[0].ndim) == ("sequence", 1, 2) and xs[0].shape[1] != 1:
        if core.spec.sample_rate and xs[0].shape[1] <= min(MOST_CHANNELS, len(xs[0]) - 1):
            warn(
                f"x was read as {len(xs[0]):,} rows of {xs[0].shape[1]} samples. If its columns are channels, pass x.T"
            )
        xs, options = [xs[0][..., None]], {"batch_first": True} | options
    y, (h, _) = core.run(alone_or_all(xs), **options)
    if h.ndim == 3 and "batch_first" not in options:
        core.warn_of_layout()
    return y


def _refuse(options: dict[str, Any], form: str, *names: str) -> None:
    if given := [name for name in names if name in options]:
        raise InputError(f"{given[0]} can't be given with {form}, whose rows lstmext makes itself")


def _of_windows(core: Core, xs: Sequence[Array], window: int, hop: int, options: dict[str, Any]) -> Any:
    _refuse(options, "a window", "state", "lengths")
    windows = Windows(core, xs, window, hop)
    if "out" in options:
        outs = core.signature.each_out(options["out"], windows.layout)
    else:
        outs = [np.empty(form.shape, core.signature.dtype) for form in windows.layout.y]
    deque(windows.pieces(outs, workspace=options.get("workspace"), threads=options.get("threads")), maxlen=0)
    return alone_or_all(outs)


def _is_list_of_sequences(core: Core, x: Any) -> bool:
    """Rather than the steps of one, or a model's several inputs. Whether their lengths differ plays no part."""
    (port, *_), *others = core.program.inputs
    if others or port.kind == "vector" or not isinstance(x, list | tuple):
        return False
    if not x:
        return True
    axes = np.ndim(x[0][:1] if isinstance(x[0], list | tuple) else x[0])
    if axes == 1 and port.kind == "sequence":
        return port.width == 1 and any(np.size(item) != 1 or hasattr(item, "shape") for item in x)
    return axes > 0


def _one_sequence(core: Core, item: Any, number: int, columns: Columns) -> Array:
    try:
        (x,) = arrays_of(core, item, columns)
        check_is_one_sequence(core, [x])
        return core.signature.convert_input(0, x)
    except InputError as error:
        raise InputError(f"sequence {number} of the list: {error}") from error


def _of_each(core: Core, sequences: list[Array], options: dict[str, Any]) -> list[Any]:
    """What each would give alone. Those of like length share a batch."""
    program, results = core.program, [None] * len(sequences)
    for group in _groups(core, [len(sequence) for sequence in sequences]):
        lengths = [len(sequences[place]) for place in group]
        x = np.zeros((len(group), lengths[0], *features_of(program.inputs[0].port)), sequences[0].dtype)
        for row, place in zip(x, group, strict=True):
            row[: len(sequences[place])] = sequences[place]
        y, _ = core.run(x, lengths=lengths, **options)
        ys = list(zip(each_output(y), program.outputs, strict=True))
        for row, (place, steps) in enumerate(zip(group, lengths, strict=True)):
            kept = [y[row] if one.port.kind == "vector" else y[row, : one.clock.steps(steps)] for y, one in ys]
            results[place] = alone_or_all([part.copy() for part in kept])
    return results


def _groups(core: Core, lengths: list[int]) -> Iterator[list[int]]:
    """Longest first. Where a file itself takes lengths, padding shows in its results, so there must be none."""
    room = VALUES_IN_A_PIECE // max(value.width for value in core.spec.values)
    group: list[int] = []
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        longest = lengths[group[0]] if group else 0
        if group and (longest * (len(group) + 1) > room or (core.program.takes_lengths and lengths[place] != longest)):
            yield group
            group = []
        group.append(place)
    if group:
        yield group

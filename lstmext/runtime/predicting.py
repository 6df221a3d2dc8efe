"""`LSTM.predict`: y alone, from data in the forms that users hold it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lstmext.arguments import check_flag
from lstmext.arrays import Array
from lstmext.backends.layouts import Layout, features_of, label
from lstmext.backends.signature import alone_or_all, each_output
from lstmext.errors import InputError, listed
from lstmext.ir.stages import AnyMask
from lstmext.runtime.core import Core
from lstmext.runtime.forecasting import is_stepped
from lstmext.runtime.series import Columns, arrays_of, check_is_one_sequence, is_from_pandas
from lstmext.runtime.windows import VALUES_IN_A_PIECE, Windows

OPTIONS = ("state", "lengths", "batch_first", "out", "workspace", "threads")
MOST_CHANNELS = 8


def predict(core: Core, x: Any, window: int | None, hop: int, columns: Columns, options: dict[str, Any]) -> Any:
    if unknown := options.keys() - OPTIONS:
        raise TypeError(f"predict() takes no {listed(sorted(unknown))}; its other options are {listed(OPTIONS)}")
    options = {name: value for name, value in options.items() if value is not None}
    is_list = _is_list_of_sequences(core, x)
    if window is None and _keeps_its_length(core) and all(map(is_from_pandas, x if is_list else [x])):
        window = core.program.inputs[0].port.steps
    if window is None and hop != 1:
        raise InputError("hop is the distance between windows, so it needs a window")
    if is_list:
        _refuse(options, "a list of sequences", "state", "lengths", "out")
        sequences = [_one_sequence(core, item, number, columns, window) for number, item in enumerate(x)]
        if window is None:
            return _of_each(core, sequences, options | {"batch_first": True, "wants_memory": False})
        return [_of_windows(core, [sequence], window, hop, options) for sequence in sequences]
    xs = arrays_of(core, x, columns)
    if window is not None:
        return _of_windows(core, xs, window, hop, options)
    port = core.program.inputs[0].port
    if len(xs) == 1 and (port.kind, port.width, xs[0].ndim) == ("sequence", 1, 2) and xs[0].shape[1] != 1:
        if core.spec.sample_rate and xs[0].shape[1] <= min(MOST_CHANNELS, len(xs[0]) - 1):
            raise InputError(
                f"x has shape {xs[0].shape}, but a sound is (channels, samples). Pass x.T if its columns are channels"
            )
        xs, options = [xs[0][..., None]], {"batch_first": True} | options
    _check_length(core, xs, options.get("batch_first"), options.get("lengths"))
    if (
        core.spec.stateful
        and "state" not in options
        and math.prod(_layout(core, xs, options.get("batch_first")).batch) > 1
    ):
        raise InputError(
            "the model is stateful, so the rows of x may be stretches of one series. Pass that series as one "
            "sequence; or, if each row starts afresh, use the plain call, model(x)"
        )
    y, _ = core.run(alone_or_all(xs), wants_memory=False, **options)
    return y


def _keeps_its_length(core: Core) -> bool:
    """Whether its framework would refuse any other, and one result comes from every step, padding included."""
    spec = core.spec
    has_mask = any(isinstance(stage, AnyMask) for stage, _ in spec.nodes) or any(one.masked for one in spec.layers)
    if spec.length_rule == "example" or has_mask or is_stepped(core):
        return False
    return core.program.is_summary and any(one.port.steps for one in core.program.inputs)


def _layout(core: Core, xs: Sequence[Array], batch_first: bool | None) -> Layout:
    shapes = (core.signature.flat_shape(number, x.shape) for number, x in enumerate(xs))
    return core.signature.layout(tuple(shapes), check_flag("batch_first", batch_first))


def _check_length(core: Core, xs: Sequence[Array], batch_first: bool | None, lengths: Any) -> None:
    if not _keeps_its_length(core):
        return
    layout = _layout(core, xs, batch_first)
    by_row = [None] * len(xs) if lengths is None else core.signature.convert_lengths(lengths, layout)
    for number, (inlet, steps, rows) in enumerate(zip(core.program.inputs, layout.steps, by_row, strict=True)):
        built, given = inlet.port.steps, {steps} if rows is None else {steps, *rows.tolist()}
        if built and (others := given - {built}):
            raise InputError(
                f"{label('x', number, len(xs))} has {min(others)} steps, but the model was built for {built}. Give a "
                f"shorter one the padding that it had in training, and pass window={built} to slide along one "
                "longer sequence. The plain call, model(x), runs any length whole"
            )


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


def _one_sequence(core: Core, item: Any, number: int, columns: Columns, window: int | None) -> Array:
    try:
        (x,) = arrays_of(core, item, columns)
        check_is_one_sequence(core, [x])
        if window is None:
            _check_length(core, [x], None, None)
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

"""`LSTM.predict`: y alone, from data in the forms that users hold it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from lstmext.arguments import naming, whole_number
from lstmext.arrays import Array
from lstmext.backends.layouts import label
from lstmext.backends.signature import alone_or_all
from lstmext.errors import InputError, listed
from lstmext.ir.stages import AnyMask
from lstmext.runtime.core import Core
from lstmext.runtime.feeding import is_stepped
from lstmext.runtime.ragged import of_each
from lstmext.runtime.series import Columns, arrays_of, check_is_one_sequence, is_frame
from lstmext.runtime.windows import SlidingWindows

MOST_CHANNELS = 8
MOST_SHAPES = 256  # that a model remembers
_UNCHECKED = frozenset({"out", "workspace", "threads"})  # These options play no part in the checks here.


def predict(core: Core, x: Any, window: int | None, hop: int | None, columns: Columns, **given: Any) -> Any:
    options = {name: value for name, value in given.items() if value is not None}
    is_plain = (
        type(x) is np.ndarray and window is None and hop is None and columns is None and _UNCHECKED.issuperset(options)
    )
    if is_plain and (x.shape, x.dtype) in core.checked_arrays:
        return core.run(x, wants_state=False, **options)[0]
    if isinstance(x, Mapping) and len(core.program.inputs) == 1:
        (x,) = core.signature.each_input(x)
    is_list = _is_list_of_sequences(core, x)
    window, hop = _window_and_hop(core, window, hop, all(map(is_frame, x if is_list else [x])))

    def read(steps: int) -> Array:
        """Mark the steps that some window reads, which leaves out any between the windows or after the last."""
        numbers, size = np.arange(steps), window or steps
        return np.asarray((numbers % hop < size) & (numbers < (steps - size) // hop * hop + size))

    if is_list:
        _refuse(options, "a list of sequences", "state", "lengths", "out")
        sequences = [_one_sequence(core, item, number, columns, window, read) for number, item in enumerate(x)]
        if window is None:
            return list(map(alone_or_all, of_each(core, sequences, **options)))
        return [_of_windows(core, [sequence], window, hop, options) for sequence in sequences]
    _check_samples(core, xs := arrays_of(core, x, columns, read))
    if window is not None:
        return _of_windows(core, xs, window, hop, options)
    xs, options = _as_a_batch(core, xs, options)
    if is_plain and xs[0].shape == x.shape and len(core.checked_arrays) < MOST_SHAPES:
        core.checked_arrays.add((x.shape, x.dtype))
    return core.run(alone_or_all(xs), wants_state=False, **options)[0]


def _window_and_hop(core: Core, window: int | None, hop: int | None, are_frames: bool) -> tuple[int | None, int]:
    """Check both. For frames, they default to what the model stores or was built for."""
    if window is None and are_frames:
        window = core.spec.options.window or (core.program.inputs[0].port.steps if _keeps_its_length(core) else None)
        hop = core.spec.options.hop if window and hop is None else hop
    hop = whole_number("hop", 1 if hop is None else hop, 1)
    if window is None and hop != 1:
        raise InputError("hop is the distance between windows, so it needs a window")
    return window if window is None else whole_number("window", window, 1), hop


def _as_a_batch(core: Core, xs: list[Array], options: dict[str, Any]) -> tuple[list[Array], dict[str, Any]]:
    """Return the checked inputs and options of a call."""
    port = core.program.inputs[0].port
    if len(xs) == 1 and (port.kind, port.width, xs[0].ndim) == ("sequence", 1, 2) and xs[0].shape[1] != 1:
        if (core.spec.rate or core.spec.is_plug_in) and xs[0].shape[1] <= min(MOST_CHANNELS, len(xs[0]) - 1):
            raise InputError(
                f"x has shape {xs[0].shape}, but a sound is (channels, samples). Pass x.T if its columns are channels"
            )
        xs, options = [xs[0][..., None]], {"batch_first": True} | options
    _check_length(core, xs, options.get("batch_first"), options.get("lengths"))
    if core.spec.stateful and "state" not in options and core.layout_of(xs, options.get("batch_first")).rows > 1:
        raise InputError(
            "the model is stateful, so the rows of x may be stretches of one series. Pass that series as one "
            "sequence; or, if each row starts afresh, use the plain call, model(x)"
        )
    return xs, options


def _check_samples(core: Core, xs: Sequence[Array]) -> None:
    if core.spec.rate and xs[0].dtype.kind in "iu" and core.program.inputs[0].port.kind != "tokens":
        raise InputError(
            f"x holds {xs[0].dtype}, but this model takes samples as floats in [-1, 1]. Read the sound with "
            "dtype='float32', or divide 16-bit samples by 32768"
        )


def _keeps_its_length(core: Core) -> bool:
    """Return whether the model's framework takes only one length, and every step of it shapes a single result."""
    spec = core.spec
    has_mask = any(isinstance(stage, AnyMask) for stage, _ in spec.nodes) or any(one.masked for one in spec.layers)
    if spec.length_rule == "example" or has_mask or is_stepped(core):
        return False
    return core.program.is_summary and any(one.port.steps for one in core.program.inputs)


def _check_length(core: Core, xs: Sequence[Array], batch_first: bool | None, lengths: Any) -> None:
    if not _keeps_its_length(core):
        return
    layout = core.layout_of(xs, batch_first)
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
    check_is_one_sequence(core, xs, ". Windows are cut from that, or from each of a list")
    timed = [one.port.kind != "vector" for one in core.program.inputs]
    if len(counts := set(map(len, compress(xs, timed)))) != 1:
        raise InputError(f"windows need sequences of one length, but x has {listed(sorted(counts)) or 'none'}")
    if (steps := counts.pop()) < window:
        raise InputError(f"there are {steps} steps, which is too few for a window of {window}")
    ends, xs = np.arange(window - 1, steps, hop), [x if has else x[None] for x, has in zip(xs, timed, strict=True)]
    windows = SlidingWindows(core, xs, window, ends, np.broadcast_to(0, ends.shape))
    if "out" in options:
        outs = core.signature.each_out(options["out"], windows.layout)
    else:
        outs = [np.empty(form.shape, core.signature.dtype) for form in windows.layout.y]
    for rows in windows.pieces():
        out = alone_or_all([whole[rows] for whole in outs])
        windows.outputs(rows, out=out, workspace=options.get("workspace"), threads=options.get("threads"))
    return alone_or_all(outs)


def _is_list_of_sequences(core: Core, x: Any) -> bool:
    """Tell a list of sequences from the steps of one, and from several inputs. Their lengths play no part."""
    (port, *_), *others = core.program.inputs
    if others or port.kind == "vector" or not isinstance(x, list | tuple):
        return False
    if not x:
        return True
    axes = np.ndim(x[0][:1] if isinstance(x[0], list | tuple) else x[0])
    if axes == 1 and port.kind == "sequence":
        return port.width == 1 and any(np.size(item) != 1 or hasattr(item, "shape") for item in x)
    return axes > 0


def _one_sequence(
    core: Core, item: Any, number: int, columns: Columns, window: int | None, read: Callable[[int], Array]
) -> Array:
    with naming(f"sequence {number} of the list"):
        (x,) = arrays_of(core, item, columns, read)
        _check_samples(core, [x])
        check_is_one_sequence(core, [x])
        if window is None:
            _check_length(core, [x], None, None)
        return core.signature.convert_input(0, x)

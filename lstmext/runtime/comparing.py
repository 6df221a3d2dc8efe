"""Runs one call in each precision, and measures what the quantised ones gain and lose."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.signature import alone_or_all, each_output
from lstmext.ir.checks import prepare
from lstmext.ir.quantising import has_quantised_matrices
from lstmext.runtime.core import Core
from lstmext.runtime.precisions import Request

FEWEST_ROUNDS = 3
TURNS = 30  # the precisions share this many turns, if the time allows


class Errors(NamedTuple):
    """One output's errors against full precision, without padding. A figure is None if no value counts for it."""

    largest: float | None
    rms: float | None
    argmax_differs: float | None  # a share of the steps or vectors; it is None for an output of one feature
    size: float | None  # the RMS of the values themselves, at full precision
    left_out: int  # values that are NaN or infinite at full precision
    lost: int  # values that are NaN or infinite only at this precision; `largest` and `rms` leave them out too


class Trial(NamedTuple):
    precision: Request
    is_quantised: bool  # at least one matrix holds integers
    seconds: float
    speed_up: float  # the median, over the rounds, of full precision's time divided by this one's
    weight_bytes: int
    errors: list[Errors]  # for each output


def compare(
    core: Core, x: Any, state: Any = None, *, lengths: Any = None, seconds: float = 1, **options: Any
) -> list[Trial]:
    """Run and time full precision, int16 and int8, for about `seconds` in all. Other options go to `Engine.run`."""
    in_float32 = core.spec if core.spec.dtype == "float32" else prepare(core.spec, "float32")
    cores: dict[Request, Core] = {
        "full": Core(core.spec, "auto", precision="full"),
        "int16": Core(in_float32, "auto", precision="int16"),
        "int8": Core(in_float32, "auto", precision="int8"),
    }
    calls = [_call(one, x, state, lengths=lengths, **options) for one in cores.values()]
    kept = _without_padding(cores["full"], x, lengths)
    wanted = kept(calls[0]()[0])
    errors = [list(map(errors_of, wanted, wanted))]
    errors += [list(map(errors_of, kept(call()[0]), wanted)) for call in calls[1:]]
    rounds = _in_turns(calls, seconds)
    times, speed_ups = np.median(rounds, axis=0), np.median(rounds[:, :1] / rounds, axis=0)
    return [
        Trial(name, has_quantised_matrices(one.spec), float(times[n]), float(speed_ups[n]), _bytes(one), errors[n])
        for n, (name, one) in enumerate(cores.items())
    ]


def errors_of(got: Array, wanted: Array) -> Errors:
    """Compare two arrays of shape (any number, features)."""
    counted = np.isfinite(wanted)
    both = counted & np.isfinite(got)
    differences = np.abs(np.subtract(got[both], wanted[both], dtype=np.float64))
    differs = (got.argmax(axis=1) != wanted.argmax(axis=1)) | np.isnan(got).any(axis=1)
    differs = differs[~np.isnan(wanted).any(axis=1)]
    return Errors(
        largest=float(differences.max()) if differences.size else None,
        rms=_rms(differences),
        argmax_differs=float(differs.mean()) if differs.size and wanted.shape[1] > 1 else None,
        size=_rms(wanted[counted]),
        left_out=wanted.size - int(counted.sum()),
        lost=int(counted.sum()) - differences.size,
    )


def _rms(values: Array) -> float | None:
    return math.sqrt(np.square(values, dtype=np.float64).mean()) if values.size else None


def _bytes(core: Core) -> int:
    return sum({id(array): array.nbytes for stage, _ in core.spec.nodes for array in stage.parameters}.values())


def _call(core: Core, x: Any, state: Any, **options: Any) -> Callable[[], tuple[Any, Any]]:
    """x is converted here, so that converting it is not timed."""
    converted = alone_or_all(core.signature.convert_x(x, True))
    return partial(core.run, converted, state, wants_state=False, **options)


def _without_padding(core: Core, x: Any, lengths: Any) -> Callable[[Any], list[Array]]:
    """Return a function that takes y to each output's real steps, since padding would flatter every figure."""
    signature = core.signature
    layout = core.layout_of(signature.convert_x(x, True))
    lengths = () if lengths is None else signature.convert_lengths(lengths, layout)
    masks = []
    for outlet, form in zip(core.program.outputs, layout.y, strict=True):
        steps = 1 if form.time_axis is None else form.shape[form.time_axis]
        is_real = np.arange(steps)[:, None] < np.broadcast_to(layout.count(outlet.filled, lengths), layout.rows)
        masks.append((is_real.T if form.batch_axis == 0 else is_real).reshape(form.shape[:-1]))
    return lambda y: [part[mask] for part, mask in zip(each_output(y), masks, strict=True)]


def _in_turns(calls: Sequence[Callable[[], object]], seconds: float) -> Array:
    """Return seconds, as (rounds, calls). The calls take turns, so that a noisy moment can't favour one."""
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < end:
        rounds.append([float(np.median(times_of(call, seconds / TURNS))) for call in calls])
    return np.array(rounds)


def times_of(call: Callable[[], object], seconds: float, fewest: int = 1) -> list[float]:
    """Repeat a call for about `seconds`, and return how long it took each time."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < fewest or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times

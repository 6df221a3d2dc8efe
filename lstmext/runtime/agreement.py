"""Compares a model with the framework that it came from, whose arrays may have another layout than ours."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.program import Inlet
from lstmext.ir.spec import Node, Spec
from lstmext.ir.stages import Input
from lstmext.runtime.model import LSTM, core_of

# This is a share of an output's largest value, or of 1. float32's rounding stays far below, and a wrong reading above.
TOLERANCE = 1e-4
CHANNELS_FIRST, ONE_STEP = 1, 2  # These are places among the readings.


def readings(model: LSTM, xs: Sequence[Array]) -> Iterator[list[Array]]:
    """Yield the inputs as the model takes them, for each layout that they may have, starting with ours."""
    timed = [port.kind == "sequence" for port in model.inputs]
    yield list(xs)
    yield [_features_last(x, inlet) for x, inlet in zip(xs, core_of(model).program.inputs, strict=True)]
    yield [x[None] if has else x for x, has in zip(xs, timed, strict=True)]  # Each call takes one step.
    yield [x[..., None] if has else x for x, has in zip(xs, timed, strict=True)]


def _features_last(x: Array, inlet: Inlet) -> Array:
    if inlet.port.kind != "sequence" or x.ndim < 3:
        return x
    moved = np.moveaxis(x, inlet.time_axis or 2, 1)
    return moved.reshape(*moved.shape[:2], -1)


def relative_error(y: Array, wanted: Array) -> float:
    """Return the least error over y's layouts, since ours has the features last and drops a final reshape.

    Only the finite values of `wanted` count.
    """
    if y.size != wanted.size:
        return np.inf
    forms = [y, y.swapaxes(1, 2), y.swapaxes(0, 1)] if y.ndim == 3 else [y]
    finite = np.isfinite(wanted.ravel())
    values = wanted.ravel()[finite]
    errors = (np.abs(form.ravel()[finite] - values).max(initial=0) for form in forms)
    return float(min(np.nan_to_num(error, nan=np.inf) for error in errors) / max(1, np.abs(values).max(initial=0)))


def with_steps(spec: Spec, steps: Mapping[str, int | None]) -> Spec:
    """Return a spec that was read with its length free, as one that was built for these lengths."""
    nodes = (
        Node(replace(stage, steps=steps.get(stage.name)) if isinstance(stage, Input) else stage, reads)
        for stage, reads in spec.nodes
    )
    return replace(spec, nodes=tuple(nodes))

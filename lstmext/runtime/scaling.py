"""`LSTM.with_scaling`: from users' scalers to stages."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lstmext.backends.layouts import label
from lstmext.errors import InputError, listed, warn
from lstmext.io.scalers import Scaler, scaler_of
from lstmext.ir.checks import prepare
from lstmext.ir.program import Port
from lstmext.ir.scaling import between_scalings
from lstmext.ir.spec import Spec
from lstmext.ir.stages import Scale

MOST_ROUNDING = 1e-4  # of a scale


def with_scaling(spec: Spec, x: Any, y: Any) -> Spec:
    """`spec` comes from `checks.prepare`, and so does the result."""
    if x is None and y is None:
        return spec
    inputs = [Port(one.name, one.kind, one.width, None) for one in spec.inputs]
    outputs = [Port(name, spec.values[at].kind, spec.values[at].width, None) for name, at in spec.outputs]
    before = _stages("x", x, inputs, lambda scaler: Scale(1 / scaler.scale, centre=scaler.offset))
    if spec.dtype == "float32":
        _warn_of_rounding(before)
    after = _stages("y", y, outputs, lambda scaler: Scale(scaler.scale, shift=scaler.offset))
    columns = tuple(map(str, getattr(x, "feature_names_in_", spec.columns)))
    return prepare(replace(between_scalings(spec, before, after), columns=columns))


def _warn_of_rounding(scalings: Sequence[Scale | None]) -> None:
    """x is rounded to float32 before the offset is taken from it."""
    ratios = (np.abs(one.centre * one.scale).max() for one in scalings if one and one.centre is not None)
    if (ratio := max(ratios, default=0)) * 2**-24 > MOST_ROUNDING:
        warn(
            f"the scaler's offset is {ratio:,.0f} times its scale, so in float32 a scaled x is off by up to "
            f"{ratio * 2**-24:.1g}. Load the model with --dtype float64 or dtype='float64'"
        )


def _stages(letter: str, given: Any, ports: Sequence[Port], stage: Callable[[Scaler], Scale]) -> list[Scale | None]:
    return [
        None if one is None else stage(_fitting(label(letter, number, len(ports)), one, ports[number]))
        for number, one in enumerate(_one_for_each(letter, given, ports))
    ]


def _one_for_each(letter: str, given: Any, ports: Sequence[Port]) -> Sequence[Any]:
    names = [port.name for port in ports]
    if given is None or len(ports) == 1:
        return [given] * len(ports)
    if isinstance(given, Mapping) and given.keys() <= set(names):
        return [given.get(name) for name in names]
    if isinstance(given, tuple | list) and not isinstance(given, Scaler) and len(given) == len(ports):
        return given
    raise InputError(
        f"this model's {letter} is {listed(names)}, so with_scaling needs a tuple with a scaler or None for each"
    )


def _fitting(name: str, given: Any, port: Port) -> Scaler:
    if port.kind == "tokens":
        raise InputError(f"{name} holds token numbers, which can't be scaled")
    try:
        scaler = scaler_of(given)
    except InputError as error:
        raise InputError(f"the scaler of {name}: {error}") from error
    if (features := max(map(len, scaler))) not in (1, port.width):
        advice = "; give the offset and scale of its own features alone, as (mean_[k], scale_[k]) for column k" * (
            features > port.width
        )
        raise InputError(f"the scaler of {name} is for {features} features, but {name} has {port.width}{advice}")
    return scaler

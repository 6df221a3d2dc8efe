"""`LSTM.with_scaling`: from users' scalers to stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lstmext.arguments import naming
from lstmext.backends.layouts import label
from lstmext.errors import InputError, listed
from lstmext.io.scalers import Scaler, scaler_of
from lstmext.io.tables.columns import folded
from lstmext.ir import scaling
from lstmext.ir.checks import prepare
from lstmext.ir.program import Port
from lstmext.ir.spec import Spec
from lstmext.ir.stages import Scale, Select, Stage
from lstmext.options import NO_OPTIONS, Options

LARGEST_OFFSET_IN_FLOAT32 = 256  # in scales; past it, rounding x would cost more than all of the network's rounding


class UnnamedFeatures(InputError):
    """A scaler can't be cut to the targets until the features have names."""


def with_scaling(spec: Spec, x: Any, y: Any, is_quantised: bool = False, options: Options = NO_OPTIONS) -> Spec:
    """Put scaling stages around a prepared spec, and prepare it again. `options` may name the targets and columns."""
    if x is None and y is None:
        return spec
    inputs = [Port(one.name, one.kind, one.width, None) for one in spec.inputs]
    outputs = [Port(name, spec.values[at].kind, spec.values[at].width, None) for name, at in spec.outputs]
    main = next((number for number, port in enumerate(inputs) if port.kind != "vector"), 0)
    is_one_sequence = sum(port.kind != "vector" for port in inputs) == 1
    xs = _scalers("x", x, inputs, main if is_one_sequence else None)
    columns = (xs[main].columns if main in xs else ()) or spec.columns
    before, after = [list[Stage]() for _ in inputs], [list[Stage]() for _ in outputs]
    for number, scaler in xs.items():
        _check_fits(label("x", number, len(inputs)), scaler, inputs[number], bool(scaling.x_scaler(spec, number)))
        before[number].append(Scale(1 / scaler.scale, centre=scaler.offset, is_scaler=True))
        before[number] += [] if scaler.order is None else [Select(scaler.order)]
    for number, scaler in _scalers("y", y, outputs, None).items():
        if len(outputs) == 1:
            scaler = _for_targets(scaler, options.over(spec.options), columns, inputs[main].width, outputs[0].width)
        _check_fits(label("y", number, len(outputs)), scaler, outputs[number], bool(scaling.y_scaler(spec, number)))
        after[number] += [] if scaler.order is None else [Select(scaler.order.argsort())]
        after[number].append(Scale(scaler.scale, shift=scaler.offset, is_scaler=True))
    scaled = replace(scaling.between_scalings(spec, before, after), columns=columns)
    return prepare(scaled, _exact_type(scaled, is_quantised))


def _exact_type(spec: Spec, is_quantised: bool) -> str | None:
    """Return "float64" if an offset is so large that float32 would lose x's changes before it is subtracted."""
    ratio = scaling.largest_offset(spec)
    if not (is_quantised or spec.precision):
        return "float64" if ratio > LARGEST_OFFSET_IN_FLOAT32 else None
    if ratio > scaling.ROUGH_IN_FLOAT32:
        raise InputError(
            f"the scaler's offset is {ratio:,.0f} times its scale, which needs float64; use full precision, "
            "or take the offset from the data yourself"
        )
    return None


def _scalers(letter: str, given: Any, ports: Sequence[Port], usual: int | None) -> dict[int, Scaler]:
    """Return the scalers by the number of their input or output. A lone scaler goes to the `usual` one."""
    names, scalers = [port.name for port in ports], {}
    if given is None or len(ports) == 1:
        each = {0: given}
    elif isinstance(given, Mapping) and given.keys() <= set(names):
        each = {names.index(name): one for name, one in given.items()}
    elif isinstance(given, tuple | list) and not isinstance(given, Scaler) and len(given) == len(ports):
        each = dict(enumerate(given))
    elif usual is not None and (isinstance(given, Scaler) or not isinstance(given, tuple | list)):
        each = {usual: given}
    else:
        raise InputError(
            f"this model's {letter} is {listed(names)}, so with_scaling needs a tuple with a scaler or None for each"
        )
    for number in (number for number in each if each[number] is not None):
        with naming(f"the scaler of {label(letter, number, len(ports))}"):
            scalers[number] = scaler_of(each[number])
    return scalers


def _for_targets(scaler: Scaler, options: Options, columns: Sequence[str], features: int, width: int) -> Scaler:
    """Cut a scaler that is as wide as x down to the targets, and repeat it for each step of a horizon."""
    targets = list(map(folded, options.target or ()))
    if not targets or (scaler.width == 1 and not scaler.columns) or width % len(targets):
        return scaler
    offset, scale = (np.broadcast_to(part, scaler.width) for part in (scaler.offset, scaler.scale))
    names = list(map(folded, scaler.columns))
    if not set(targets) <= set(names) and scaler.width == features != len(targets):
        if not (names := list(map(folded, options.columns or columns))):
            raise UnnamedFeatures(
                "the scaler of y is as wide as x, so name x's columns in order, with --columns or columns="
            )
        if missing := [name for name in options.target or () if folded(name) not in names]:
            raise InputError(
                f"the scaler of y is for the features, and the target {missing[0]} is none of them; give its own"
            )
    if names and set(names) <= set(map(folded, columns)) and not set(targets) <= set(names):
        raise InputError(
            f"the scaler of y is for {listed(scaler.columns)}, but the target is {listed(options.target or ())}"
        )
    if set(targets) <= set(names):
        places = [names.index(target) for target in targets]
        offset, scale = offset[places], scale[places]
    elif scaler.width != len(targets):
        return scaler
    return Scaler(np.tile(offset, width // len(targets)), np.tile(scale, width // len(targets)))


def _check_fits(name: str, scaler: Scaler, port: Port, has_one: bool) -> None:
    if port.kind == "tokens":
        raise InputError(f"{name} holds token numbers, which can't be scaled")
    if has_one:
        raise InputError(
            f"the model holds a scaler for {name} already, and a second would scale it twice; leave it out"
        )
    if scaler.width not in (1, port.width):
        advice = ". To use some of its columns, name them with --target, or first call with_options(target=...)"
        raise InputError(
            f"the scaler of {name} is for {scaler.width} features, but {name} has {port.width}"
            + advice * name.startswith("y")
        )

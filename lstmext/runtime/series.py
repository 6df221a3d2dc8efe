"""The forms in which users hold one sequence, as the arrays that a model takes."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from lstmext.arrays import Array, real_array
from lstmext.backends.layouts import features_of, label
from lstmext.errors import InputError
from lstmext.ir.program import Port
from lstmext.runtime.core import Core

Columns = str | Sequence[Any] | None


def is_from_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def arrays_of(core: Core, x: Any, columns: Columns = None) -> list[Array]:
    """For each input. An array is not copied, and keeps its type."""
    parts = core.signature.each_input(x)
    if columns is not None and not (len(parts) == 1 and is_from_pandas(x)):
        raise InputError("columns goes with an x that is one DataFrame; index any other x yourself")
    arrays = []
    for number, (part, (port, *_)) in enumerate(zip(parts, core.program.inputs, strict=True)):
        if is_from_pandas(part) and port.kind != "vector":
            from lstmext.io.tables.columns import in_order
            from lstmext.io.tables.frames import table_of

            table = in_order(table_of(part, port.width, columns), core.spec.columns, columns is not None)
            array = steps_for(port, table.values)
        else:
            array = real_array(label("x", number, len(parts)), part, InputError)
        if port.kind == "sequence" and port.width == array.ndim == 1:
            array = array[:, None]
        arrays.append(array.reshape(core.signature.flat_shape(number, array.shape)))
    return arrays


def check_is_one_sequence(core: Core, xs: Sequence[Array], advice: str = "") -> None:
    """Of any length, since windows may yet be cut from it."""
    for number, (x, (port, *_)) in enumerate(zip(xs, core.program.inputs, strict=True)):
        features, timed = features_of(port), port.kind != "vector"
        if x.ndim < timed or x.shape[timed:] != features:
            name, fits = label("x", number, len(xs)), ", ".join(["steps"] * timed + [str(n) for n in features])
            raise InputError(
                f"{name} has shape {x.shape}, but must be one sequence, with no batch axis: ({fits}){advice}"
            )


def steps_for(port: Port, values: Array) -> Array:
    """From (steps, columns). Tokens have no axis of features."""
    return values[:, 0] if port.kind == "tokens" else values

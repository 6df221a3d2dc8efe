"""The forms in which users hold one sequence, as the arrays that a model takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lstmext.arrays import Array, real_array
from lstmext.backends.layouts import features_of, label
from lstmext.errors import InputError
from lstmext.io.extras import require
from lstmext.io.tables.columns import folded
from lstmext.io.tables.table import Table
from lstmext.options import Options, options_of
from lstmext.runtime.core import Core

Columns = str | Sequence[Any] | None

_FRAMES = {"DataFrame", "LazyFrame", "Series", "Table", "RecordBatch"}


def is_frame(value: object) -> bool:
    """Return whether this is a table or a column of pandas, Polars or Arrow, without importing any of them."""
    return not isinstance(value, np.ndarray) and any(
        kind.__name__ in _FRAMES and kind.__module__.partition(".")[0] in ("pandas", "polars", "pyarrow")
        for kind in type(value).__mro__
    )


def table_in(core: Core, frame: Any, widths: Sequence[int], given: Options) -> Table:
    """Read a frame that holds one series in order. An array of results could show neither ids nor a new order."""
    require("reading a frame", "tables", "pandas")
    from lstmext.io.tables.assembling import Wanted, table_of
    from lstmext.io.tables.frames import FrameSheet

    sheet, stored = FrameSheet(frame), core.spec.options
    names = {folded(column.name) for column in sheet.columns}
    ids = tuple(name for name in stored.id or () if folded(name) in names) or None
    options = given.over(Options(stored.columns, id=ids, fill=stored.fill, keep_order=stored.keep_order))
    if sheet.is_one_series and 1 in widths:  # a Series is the one feature, whatever its name
        options = options._replace(columns=(sheet.columns[0].name,), target=options.target and (sheet.columns[0].name,))
    table = table_of(sheet, Wanted(widths, core.spec.columns, options), may_sort=False)
    if len(table.bounds) > 2:
        raise InputError(f"the frame holds {len(table.bounds) - 1} series; pass one, or use lstmext.run_table")
    return table


def arrays_of(core: Core, x: Any, columns: Columns = None, read: Callable[[int], Array] | None = None) -> list[Array]:
    """Return an array for each input, copying none. `read(steps)` marks the steps in which a gap is an error."""
    parts = core.signature.each_input(x)
    if columns is not None and not (len(parts) == 1 and is_frame(x)):
        raise InputError("columns goes with an x that is one DataFrame; index any other x yourself")
    arrays = []
    for number, (part, (port, *_)) in enumerate(zip(parts, core.program.inputs, strict=True)):
        if is_frame(part) and port.kind != "vector":
            table = table_in(core, part, [port.width], options_of({"columns": columns}))
            table.check_read(read(len(table.values)) if read else True)
            array = table.values[:, 0] if port.kind == "tokens" else table.values
        else:
            array = real_array(label("x", number, len(parts)), part, InputError)
        if port.kind == "sequence" and port.width == array.ndim == 1:
            array = array[:, None]
        arrays.append(array.reshape(core.signature.flat_shape(number, array.shape)))
    return arrays


def check_is_one_sequence(core: Core, xs: Sequence[Array], advice: str = "") -> None:
    """Refuse an x with a batch axis or the wrong features. Any length will do, since windows may be cut from it."""
    for number, (x, (port, *_)) in enumerate(zip(xs, core.program.inputs, strict=True)):
        features, timed = features_of(port), port.kind != "vector"
        if x.ndim < timed or x.shape[timed:] != features:
            name, fits = label("x", number, len(xs)), ", ".join(["steps"] * timed + [str(n) for n in features])
            raise InputError(
                f"{name} has shape {x.shape}, but must be one sequence, with no batch axis: ({fits}){advice}"
            )

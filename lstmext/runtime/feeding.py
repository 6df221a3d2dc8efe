"""How a table's columns reach a model's inputs: as steps, as a series' static vector, or as lags."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lstmext.arrays import Array
from lstmext.errors import InputError, listed
from lstmext.io.tables.columns import folded
from lstmext.io.tables.table import Table
from lstmext.ir import scaling
from lstmext.options import Options
from lstmext.runtime.core import Core
from lstmext.runtime.windows import SlidingWindows


class Feed:
    """The way from a table to a model's inputs. Making one checks that the model suits the options."""

    def __init__(self, core: Core, options: Options) -> None:
        self.core, self.options = core, options
        ports = [one.port for one in core.program.inputs]
        self.main = next((number for number, port in enumerate(ports) if port.kind != "vector"), 0)
        self.port, others = ports[self.main], ports[: self.main] + ports[self.main + 1 :]
        if [port.kind for port in others] not in ([], ["vector"]) or (others and self.port.kind == "vector"):
            raise InputError("it is one sequence, but this model takes other inputs; save an .npz of x0, x1 and so on")
        if (static := sum(port.width for port in others)) != len(options.static or ()):
            raise InputError(
                f"this model also takes a vector of {static} for each series; name that many columns with --static, "
                "or save an .npz of x0 and x1"
                if static
                else "--static is for a model with a second input, a vector, and this one has none"
            )
        stored, features = core.spec.options, set(map(folded, core.spec.columns or core.spec.options.columns or ()))
        new_targets = set(map(folded, options.target or ())) - set(map(folded, stored.target or options.target or ()))
        if new_targets & features and scaling.y_scaler(core.spec, 0):
            raise InputError(f"the model unscales y as {listed(stored.target or ())}, so it can't have another target")
        is_one_step = self.port.kind == "vector" or (self.port.kind, self.port.steps) == ("sequence", 1)
        self.may_lag = is_one_step and options.window == self.port.width > 1

    @property
    def widths(self) -> list[int]:
        """Return the numbers of columns that the model can take, with the usual one first."""
        return [self.port.width, *[1] * self.may_lag]

    def window(self, keeps_length: bool) -> int | None:
        """Return the window, if any. With `keeps_length`, it defaults to the length that the file was built for."""
        if self.options.window or self.port.kind == "vector":
            return self.options.window or 1
        if keeps_length and self.core.spec.stateful and self.core.program.looks_ahead:
            raise InputError(
                f"the model was trained with its state carried, but it {self.core.program.looks_ahead}, so lstmext "
                "can't carry that. To run each window from a fresh state, pass window= or --window"
            )
        # A stateful model's length is only how far it moved on in one call.
        return self.port.steps if keeps_length and not is_stepped(self.core) else None

    def steps(self, values: Array) -> Array:
        """Drop the axis of features if the model takes tokens, which have none."""
        return values[..., 0] if self.port.kind == "tokens" else values

    def inputs(self, x: Array, static: Array | None) -> list[Array]:
        return [x] if static is None else [static, x] if self.main else [x, static]

    def windows(self, table: Table, window: int, ends: Array) -> SlidingWindows:
        x = self.steps(table.values)
        if self.may_lag and table.values.shape[1] == 1:
            x, window = sliding_window_view(np.r_[np.zeros(window - 1, x.dtype), x[:, 0]], window), 1
        if self.port.kind == "vector" and window > 1:
            raise InputError(f"this model takes one row, so it takes no window but {self.port.width}, of one column")
        owners = ends if self.port.kind == "vector" else table.series_of(ends)
        return SlidingWindows(self.core, self.inputs(x, table.static), window, ends, owners)


def is_stepped(core: Core) -> bool:
    """Return whether the model was trained with its state carried between stretches of a series, and can run so."""
    return core.spec.stateful and not core.program.looks_ahead


def lead_of(table: Table, options: Options) -> int:
    """Return how many rows after a window's last row its target lies."""
    if options.lead is None and None in table.fed:
        raise InputError(
            f"the target {list(table.targets)[table.fed.index(None)]} is no feature, so say which row y predicts: "
            "--lead 0 for a window's last, or --lead 1 for the next"
        )
    return 1 if options.lead is None else options.lead


def horizon_of(width: int, targets: int) -> int:
    if width % targets:
        raise InputError(f"the model gives {width} values, which is no multiple of the {targets} targets")
    return width // targets

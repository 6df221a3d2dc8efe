"""Carries out a recurrent operator: its axes, its direction, its lengths and the states that it starts from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.errors import ModelError
from lstmext.formats.trace import time_axis
from lstmext.formats.trace.broadcasting import with_rows
from lstmext.formats.trace.network import Network
from lstmext.formats.trace.ops import array
from lstmext.formats.trace.ops.deferred import RecurrentOp
from lstmext.formats.trace.sizes import Axis, Span
from lstmext.formats.trace.tensors import (
    Operand,
    Tensor,
    constant,
    holds_size_of,
    is_constant,
    is_data,
    is_given,
    is_uniform,
    known,
    output_of,
)
from lstmext.ir.fields import weight
from lstmext.ir.spec import Node, Output, Spec
from lstmext.ir.stages import Cell, Final, Join, LengthMask, Recurrent, Total

AddLayer = Callable[[RecurrentOp], tuple[Tensor, Tensor, Tensor]]  # It gives y, h and c.


def layer_over(
    network: Network, layer: Recurrent, x: Array, time: Span, backward: bool, state: Sequence[Operand | None]
) -> RecurrentOp:
    """Return an operator for a cell that was spelled out, with these features as its x."""
    source = Tensor(x[None, None], ((time,), (network.batch,), ()), True, network, reversed=backward)
    return RecurrentOp(source, layer, "time-major", lambda *outputs: list(outputs), [(state[0], state[1])])


def time_major(operator: RecurrentOp) -> Tensor:
    x = known(operator.source)
    if operator.layout == "step":
        return x.unsqueeze([0])
    return x.transpose([1, 0, 2]) if operator.layout == "batch-first" and x.ndim == 3 else x


def fits(operator: RecurrentOp, network: Network, hints: bool) -> bool:
    """Return whether the data's axes are those that the operator takes. With `hints`, those of size 1 count too."""
    x, rows = time_major(operator), network.batch.size
    if x.ndim != 3 or x.shape[1:] != (rows, operator.layer.input_size) or x.labels(2):
        return False
    if hints and ("batch" in x.labels(0, hints=True) or Axis.TIME in x.labels(1, hints=True)):
        return False
    has_rows = x.labels(1) == [Axis.BATCH] or (not x.labels(1) and is_uniform(x.values, 1))
    return has_rows and (x.is_time(0) or not x.labels(0))


def misplaced(operator: RecurrentOp) -> ModelError:
    """Return the error for an operator that does not fit its data."""
    x = time_major(operator)
    has_more_rows = x.is_data and x.ndim == 3 and x.size(1) > x.network.batch.size
    if has_more_rows and x.size(2) == operator.layer.input_size and not x.labels(0):
        return ModelError("it runs along an axis inside each step, where a cell may run only along time")
    return ModelError("its input's time, batch and feature axes are not where the sequence has them")


def has_states_over_time(operator: RecurrentOp) -> bool:
    """States that have a time axis show a wrong layout, even where the data can't be followed."""
    states = (part for state in operator.states for part in state if isinstance(part, Tensor))
    return any(Axis.TIME in part.labels(axis) for part in states for axis in range(part.ndim))


class Layers:
    """Adds a trace's recurrent layers to its network."""

    def __init__(self, network: Network) -> None:
        self.stored: dict[Cell, tuple[Array, Array]] = {}
        self.takes_state = False  # It comes from an input, or from the call before.
        self.computes_state = False
        self._network = network
        self._counted: dict[int | None, str] = {}  # Each x has one input of lengths.

    def add(self, operator: RecurrentOp) -> tuple[Tensor, Tensor, Tensor]:
        """Add the layer of an operator that `fits`, and return its y, h and c."""
        network, x = self._network, time_major(operator)
        x = with_rows(x, 1, network) if not x.labels(1) else x
        x = time_axis.as_steps(x, 0) if x.values.shape[0] > 1 else x
        lengths = self._lengths(operator.lengths, x)
        x = time_axis.forwards(x) if lengths else x

        source = x.sequence()
        cells = tuple(replace(cell, backward=cell.backward != x.reversed) for cell in operator.layer.cells)
        masks = [self._mask(lengths, source)] if lengths else [] if operator.mask is None else [operator.mask]
        h, c = zip(*operator.states, strict=True)
        starts = {
            name: self._start(cells, name, parts) for name, parts in (("h", h), ("c", c)) if any(map(is_data, parts))
        }
        for cell, state in zip(cells, operator.states, strict=True):
            self.stored[cell] = stored_state(
                cell, [None if name in starts else part for name, part in zip("hc", state, strict=True)]
            )
        self.takes_state |= any(map(is_given, (*h, *c))) or operator.layout == "step"
        self.computes_state |= bool(starts)

        given: Any = "".join(starts)
        layer = Recurrent(cells, masked="zero" if lengths else operator.layer.masked, starts=given)
        place = network.add(layer, source, *masks, *starts.values())
        y = replace(output_of(network, place, network.span(place), network.batch), reversed=x.reversed)
        if operator.layout != "time-major":
            y = y.squeeze([0]) if operator.layout == "step" else y.transpose([1, 0, 2])
        finals = [network.add(Final(part), place) for part in ("h", "c")]
        has_state = starts or any(part.any() for cell in cells for part in self.stored[cell])
        if lengths and has_state and network.dialect.is_literal:  # ONNX Runtime gives zeros for a row with no steps.
            has_steps = network.add(Total("max"), masks[0])
            finals = [network.add(Join("multiply"), final, has_steps) for final in finals]
        return y, output_of(network, finals[0], network.batch), output_of(network, finals[1], network.batch)

    def _lengths(self, lengths: Operand | None, x: Tensor) -> str | None:
        """Return the name of the input that gives the lengths, or None if they change nothing."""
        if lengths is None:
            return None
        if isinstance(lengths, Tensor):
            if holds_size_of(lengths, x, 0):
                return None
            if lengths.is_data and (name := self._network.lengths.get(lengths.node())):
                return name
        raise ModelError("its sequence_lens are stored or computed in the file; pass lengths= to a selected LSTM")

    def _mask(self, lengths: str, source: int) -> int:
        mask = self._network.add(LengthMask(), source)
        x = self._network.builder.values[mask].clock.input
        if self._counted.setdefault(x, lengths) != lengths:
            raise ModelError(f"the inputs {self._counted[x]!r} and {lengths!r} both give the lengths of one sequence")
        assert x is not None
        return self._network.add(LengthMask(), x)

    def _start(self, cells: Sequence[Cell], name: str, parts: Sequence[Operand | None]) -> int:
        """Return the node that gives the cells' initial h or c, side by side."""
        rows, found = self._network.batch.size, []
        for width, part in zip(Recurrent(tuple(cells)).widths(name), parts, strict=True):
            state = constant(np.zeros((rows, width))) if part is None else known(part)
            if state.shape != (rows, width) or state.labels(1) or state.labels(0) not in ([], [Axis.BATCH]):
                raise ModelError(f"its initial {name} is not a vector of {width} for each row")
            found.append(with_rows(state, 0, self._network))
        return array.concatenate(found, 1).node()


def without_idle_masks(spec: Spec) -> Spec:
    """Where no result shows what the padding holds, each row may as well stop at its length, which is faster."""
    masks = [place for place, node in enumerate(spec.nodes) if isinstance(node.stage, LengthMask)]
    if len(masks) != 1 or len(spec.inputs) != 1:
        return spec
    (mask,), layers = masks, [place for place, node in enumerate(spec.nodes) if isinstance(node.stage, Recurrent)]
    are_stepwise = all(isinstance(stage, Recurrent | Final) or stage.reach == "step" for stage, _ in spec.nodes)
    ends = [place for _, place in spec.outputs if spec.values[place].kind == "sequence"]
    repeats = any(layer.masked == "repeat" for layer in spec.layers)
    if spec.readers[mask] != layers or repeats or not are_stepwise or not set(ends) <= set(layers):
        return spec
    nodes = tuple(
        Node(
            replace(stage, masked=None) if isinstance(stage, Recurrent) else stage,
            tuple(read - (read > mask) for read in reads if read != mask),
        )
        for stage, reads in spec.nodes[:mask] + spec.nodes[mask + 1 :]
    )
    return replace(spec, nodes=nodes, outputs=tuple(Output(name, at - (at > mask)) for name, at in spec.outputs))


def stored_state(cell: Cell, state: Sequence[Operand | None]) -> tuple[Array, Array]:
    """Return the h and c that the file stores for a cell, with zeros for what it takes as an input."""
    parts = []
    for name, value, width in zip(("h", "c"), state, (cell.output_size, cell.hidden_size), strict=True):
        name = f"the initial {name}"
        if isinstance(value, Tensor) and is_constant(value) and value.ndim == 2 and not value.values.strides[0]:
            value = array.slice_axis(value, 0, slice(1))  # Rows that repeat serve any batch size.
        parts.append(
            np.zeros((1, width))
            if value is None or is_given(value)
            else weight(name, value.stored(name), ("batch", width))
        )
    return parts[0], parts[1]

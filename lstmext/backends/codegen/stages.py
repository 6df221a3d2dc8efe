"""Writes each stage of a model as its packed weights, a function, and a call of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.codegen.literals import applied, initialiser, literal
from lstmext.backends.codegen.rendering import parts, render
from lstmext.ir.spec import ELEMENTWISE_FUNCTIONS, Activation, Cell, Dense, Embedding, Recurrent, Stage
from lstmext.ir.summary import describe_cell, describe_stage

PANEL = 16  # two vectors of AVX2, so that five panels or rows fill its registers
TILE = 5
UNIT_GRAIN = 8  # a gate's loop then has no scalar remainder


def round_up(size: int, grain: int) -> int:
    return size + -size % grain


def columns_of(cell: Cell) -> int:
    return round_up(cell.gates * round_up(cell.hidden_size, UNIT_GRAIN), PANEL)


def _padded(array: Array, grain: int) -> Array:
    """Along its first axis."""
    return np.pad(array, [(0, -len(array) % grain)] + [(0, 0)] * (array.ndim - 1))


def _panels(matrix: Array) -> Array:
    """From (outputs, inputs) to (panel, inputs, PANEL)."""
    return _padded(matrix, PANEL).reshape(-1, PANEL, matrix.shape[1]).swapaxes(1, 2)


def _by_gate(blocks: Array, cell: Cell) -> Array:
    return np.concatenate([_padded(block, UNIT_GRAIN) for block in np.split(blocks, len(blocks) // cell.hidden_size)])


class Rows(NamedTuple):
    """Where a stage's input is."""

    pointer: str
    buffer: str  # "even" or "odd", of the session's scratch; x counts as odd
    stride: int
    width: int


class StageWriter:
    def __init__(self, names: Mapping[str, object], rows: Rows, steps: int) -> None:
        self._names = names
        self.rows, self.steps = rows, steps  # of the next stage's input
        self.arrays: list[str] = []
        self.functions: list[str] = []
        self.room = {"even": 1, "odd": 1}  # floats
        self._calls: list[str] = []
        self._cells = 0

    def take_calls(self) -> str:
        calls, self._calls = self._calls, []
        return "\n".join(calls)

    def add_arrays(self, prefix: str, **arrays: Array | None) -> None:
        for name, array in arrays.items():
            if array is not None:
                self.arrays.append(
                    self._render("array", array=prefix + name, count=array.size, values=initialiser(array))
                )

    def add(self, number: int, stage: Stage) -> None:
        width, description = self.rows.width, describe_stage(stage)
        match stage:
            case Embedding(table=table):
                self.add_arrays(f"embedding{number}_", table=table)
                self._add_function("embedding", number, width, width, description=description)
            case Dense(weights=weights):
                bias = np.zeros(len(weights), np.float32) if stage.bias is None else stage.bias
                self.add_arrays(f"dense{number}_", matrix=_panels(weights), bias=_padded(bias, PANEL))
                columns = round_up(len(weights), PANEL)
                self._add_function(
                    "dense", number, columns, len(weights), description=description, inputs=width, columns=columns
                )
            case Activation(function=function):
                self._add_function(
                    "activation",
                    number,
                    width,
                    width,
                    description=description,
                    elementwise=function in ELEMENTWISE_FUNCTIONS,
                    value=applied(stage, "in[at]"),
                    logarithm=int(function == "log_softmax"),
                )
            case Recurrent():
                self._add_layer(number, stage)

    def add_merge(self, number: int, layer: Recurrent) -> None:
        if len(layer.cells) == 2 and layer.merge != "concat":
            modes = {mode: mode == layer.merge for mode in ("sum", "multiply", "average")}
            self._add_function("merge", number, layer.output_size, layer.output_size, mode=layer.merge, **modes)

    def take_final(self, layer: Recurrent) -> None:
        """Make the last layer's final h the next stage's input."""
        self._add_outputs(layer)
        for place, cell in enumerate(layer.cells):
            index = self._cells - len(layer.cells) + place
            self._calls.append(
                self._render("take_final", target=self._part(layer, place), index=index, width=cell.output_size)
            )

    def _render(self, part: str, **values: object) -> str:
        return render(parts("stages.c")[part], {**self._names, **values})

    def _add_output(self, stride: int, width: int) -> Rows:
        """Moves on to the other buffer, and returns the input."""
        source, buffer = self.rows, "even" if self.rows.buffer == "odd" else "odd"
        self.room[buffer] = max(self.room[buffer], self.steps * stride)
        self.rows = Rows(f"session->scratch.{buffer}", buffer, stride, width)
        return source

    def _add_outputs(self, layer: Recurrent) -> Rows:
        """The cells' outputs lie side by side."""
        width = sum(cell.output_size for cell in layer.cells)
        return self._add_output(width, width)

    def _part(self, layer: Recurrent, place: int) -> str:
        return self.rows.buffer + f" + {layer.cells[0].output_size}" * place

    def _add_function(self, kind: str, number: int, stride: int, width: int, **values: object) -> None:
        source, stage = self._add_output(stride, width), f"{kind}{number}"
        self.functions.append(self._render(kind, stage=stage, in_stride=source.stride, width=width, **values))
        self._calls.append(self._render("call", stage=stage, source=source.pointer, target=self.rows.buffer))

    def _add_layer(self, number: int, layer: Recurrent) -> None:
        source = self._add_outputs(layer)
        for place, cell in enumerate(layer.cells):
            stage = f"lstm{number}" + "ab"[place] * (len(layer.cells) == 2)
            self.add_arrays(f"{stage}_", **_cell_arrays(cell))
            self.functions.append(
                self._render(
                    "cell",
                    stage=stage,
                    index=self._cells,
                    in_stride=source.stride,
                    out_stride=self.rows.stride,
                    reverse_output=layer.reverse_output,
                    **_cell_values(cell),
                )
            )
            self._calls.append(
                self._render("call_cell", stage=stage, source=source.pointer, target=self._part(layer, place))
            )
            self._cells += 1


def _cell_arrays(cell: Cell) -> dict[str, Array | None]:
    """With layer norm, the bias is added after it."""
    bias, norm, projection = _padded(_by_gate(cell.bias, cell), PANEL), cell.norm_weights, cell.projection
    arrays: dict[str, Array | None] = {
        "input": _panels(_by_gate(cell.input_weights, cell)),
        "recurrent": _panels(_by_gate(cell.recurrent_weights, cell)),
        "bias": bias if norm is None else np.zeros_like(bias),
        "peepholes": None if cell.peepholes is None else _by_gate(cell.peepholes, cell),
    }
    if norm is not None:
        arrays |= {"norm_weights": _by_gate(norm, cell), "norm_bias": bias}
    if projection is not None:
        shift = np.zeros(len(projection), np.float32) if cell.projection_bias is None else cell.projection_bias
        arrays |= {"projection": _panels(projection), "projection_bias": _padded(shift, PANEL)}
    return arrays


def _cell_values(cell: Cell) -> dict[str, object]:
    padded = round_up(cell.hidden_size, UNIT_GRAIN)
    return {
        "description": f"{'Backward' if cell.backward else 'Forward'} LSTM: {describe_cell(cell)}",
        "inputs": cell.input_weights.shape[1],
        "hidden": cell.hidden_size,
        "padded": padded,
        "outputs": cell.output_size,
        "columns": columns_of(cell),
        "projection_columns": round_up(cell.output_size, PANEL),
        "backward": cell.backward,
        "peepholes": cell.peepholes is not None,
        "norm": cell.norm_weights is not None,
        "projected": cell.projection is not None,
        "derived": cell.derived_gate,
        "derives_input": cell.derived_gate == "input",
        "derives_forget": cell.derived_gate == "forget",
        "forget_at": (cell.gates - 3) * padded,
        "candidate_at": (cell.gates - 2) * padded,
        "output_at": (cell.gates - 1) * padded,
        "cell_clip": cell.cell_clip and literal(cell.cell_clip),
        "projection_clip": cell.projection_clip and literal(cell.projection_clip),
        **{
            f"{gate}_gate": applied(cell.gate_activation, f"{gate}[unit]", cell.gate_clip)
            for gate in ("input", "forget", "output")
        },
        "candidate": applied(cell.candidate_activation, "candidate[unit]", cell.gate_clip),
        "squashed_cell": applied(cell.output_activation, "c[unit]"),
    }

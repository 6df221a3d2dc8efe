"""Gives a spec a precision: quantises its matrices, or turns them back into floats."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from lstmext.arrays import Array
from lstmext.ir.fields import weight
from lstmext.ir.fourier import fourier_of
from lstmext.ir.lowering.folding import with_scalings_folded
from lstmext.ir.quantised import LARGEST, Precision, Quantised, quantised_matrix, repays
from lstmext.ir.spec import Node, Spec
from lstmext.ir.stages import Cell, Convolution, Dense, Recurrent, Scale, Stage

Matrix = Array | Quantised
Change = Callable[[Any, Stage | Cell], Matrix]  # It takes a matrix and its owner.
MOST_DRIFT = 0.5  # This is in units of the state, whose tanh goes from -1 to 1.


def with_precision(spec: Spec, precision: Precision | None) -> Spec:
    """Give a prepared spec this precision. A spec that has it already is returned as it is, and keeps its bits."""
    if spec.precision == precision:
        return spec
    wide = _widened(spec) if spec.precision else spec
    return _quantised(wide, precision) if precision else wide


def matrices_of(part: Stage | Cell) -> list[tuple[str, Matrix]]:
    """Return the matrices that could be quantised, each with the name of its field."""
    if isinstance(part, Recurrent):
        return [pair for cell in part.cells for pair in matrices_of(cell)]
    if isinstance(part, Cell):
        names = ("input_weights", "recurrent_weights", "projection")
        return [(name, matrix) for name in names if (matrix := getattr(part, name)) is not None]
    return [("weights", part.weights)] if isinstance(part, Dense | Convolution) else []


def has_quantised_matrices(spec: Spec) -> bool:
    return any(isinstance(matrix, Quantised) for stage, _ in spec.nodes for _, matrix in matrices_of(stage))


def _widened(spec: Spec) -> Spec:
    @cache
    def widened(matrix: Quantised) -> Array:
        with np.errstate(over="ignore"):
            return weight("a widened matrix", matrix.widened(), matrix.shape).astype(spec.dtype, copy=False)

    wide = _changed(spec, lambda matrix, _: widened(matrix) if isinstance(matrix, Quantised) else matrix)
    return replace(wide, precision=None, dequantised=spec.dequantised or has_quantised_matrices(spec))


def _quantised(spec: Spec, precision: Precision) -> Spec:
    made: dict[int, Matrix] = {}  # by identity, so that a shared matrix stays shared

    def quantise(matrix: Array, owner: Stage | Cell) -> Matrix:
        outputs = len(matrix) // (owner.groups if isinstance(owner, Convolution) else 1)
        units = owner.hidden_size if isinstance(owner, Cell) else None
        windows = math.prod(one.results for one in owner.inside) if isinstance(owner, Convolution) else 1
        kind = "int16" if isinstance(owner, Cell) and precision == "int8" and drifts(owner) else precision
        if not repays(outputs, matrix.size // len(matrix), kind, units, windows) or (not units and fourier_of(matrix)):
            return matrix
        if id(matrix) not in made:
            made[id(matrix)] = quantised_matrix(matrix, kind) or matrix
        return made[id(matrix)]

    drifts = cache(_drifts_in_int8)
    result = _changed(_folded(spec), quantise)
    return replace(result if has_quantised_matrices(result) else spec, precision=precision)


def _drifts_in_int8(cell: Cell) -> bool:
    """Return whether a typical unit remembers so long that its weights' rounding would add up in its state.

    That error is the same at each step while h changes slowly. A unit at rest keeps 1 + e^bias steps' worth of it.
    """
    if cell.kind == "rnn":
        return False
    gate = int(cell.kind == "lstm" and not cell.derived_gate)  # This one says how much is kept.
    bias = cell.bias.reshape(cell.gates, -1)[gate] * (-1 if cell.derived_gate == "forget" else 1)
    step = np.median(np.abs(cell.recurrent_weights).max(axis=1)) / LARGEST["int8"]
    error = step * math.sqrt(cell.output_size / 12)  # This is the RMS error of a sum, where every h is at its bound.
    return bool(error * (1 + math.exp(min(np.median(bias), 50))) > MOST_DRIFT)


def _folded(spec: Spec) -> Spec:
    """Fold scalings now, since none can be folded into integers. An empty Scale stays, so stages keep their names.

    A scaling before a product stays, because a large unscaled feature would round the small ones beside it to zero.
    """
    nodes = (
        Node(Scale() if isinstance(old, Scale) and new is not old else new, reads)
        for (old, reads), new in zip(spec.nodes, with_scalings_folded(spec, forwards=False), strict=True)
    )
    return replace(spec, nodes=tuple(nodes))


def _changed(spec: Spec, change: Change) -> Spec:
    def changed(part: Any) -> Any:
        if isinstance(part, Recurrent):
            return replace(part, cells=tuple(map(changed, part.cells)))
        return replace(part, **{name: change(matrix, part) for name, matrix in matrices_of(part)})

    return replace(spec, nodes=tuple(Node(changed(stage), reads) for stage, reads in spec.nodes))

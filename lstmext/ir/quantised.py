"""Weights as integers, and which products are worth that. docs/precision.md has the arithmetic."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from lstmext.arrays import Array
from lstmext.records import record

Precision = Literal["int16", "int8"]

# int16 leaves a bit spare, since some kernels add an input to a weight.
LARGEST = {"int8": 127, "int16": 16_383}
# A dot product is at most the product of the two vectors' lengths, and 46,340 squared fits an int32.
LONGEST_VECTOR = 46_340
# Past these, an int8 sum could overflow, and int16 values within that length would keep too few bits.
MOST_INPUTS = {"int8": 1 << 17, "int16": 1 << 12}

# Below these, rounding the inputs costs more than the integers save.
FEWEST_INPUTS, FEWEST_OUTPUTS = 16, 64
FEWEST_UNITS, FEWEST_INPUTS_OF_FEWER_UNITS = 48, 65

MANY_WINDOWS = 16  # With so many, reading the weights costs little.
_PIECE = 1 << 18  # weights that are held in float64 at once


@record(frozen=True, eq=False)
class Quantised:
    """Stands for the float32 array `scales[:, None] * values * input_scales`.

    The input scales even out the columns. A model fed features of very different sizes has weights that make up for it,
    and so its inputs, times these, are alike enough to share one scale.
    """

    values: Array  # (outputs, ...) of int8 or int16
    scales: Array  # (outputs,)
    input_scales: Array  # (inputs,), for the other axes flattened; each in 0..1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[np.float32]:
        return np.dtype(np.float32)

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes + self.input_scales.nbytes

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> Quantised:
        return replace(self, values=self.values[rows], scales=self.scales[rows])

    def reshape(self, *shape: int) -> Quantised:
        """Reshape the values. The first axis must stay as it is, because the scales follow it."""
        return replace(self, values=self.values.reshape(shape))

    def widened(self) -> Array:
        wide = self.values.reshape(len(self.values), -1) * self.input_scales
        wide *= self.scales[:, None]
        return wide.reshape(self.values.shape)


def repays(outputs: int, inputs: int, precision: Precision, units: int | None = None, windows: int = 1) -> bool:
    """Return whether a matrix is worth quantising. `units` is the H of the cell that it belongs to, if any.

    `windows` counts its uses in a step. Floats are read where they lie, but each window is copied out to be rounded.
    """
    tiny = units is not None and units < FEWEST_UNITS
    fewest_inputs = FEWEST_INPUTS_OF_FEWER_UNITS if tiny else FEWEST_INPUTS
    fewest_outputs = FEWEST_OUTPUTS * (2 if windows >= MANY_WINDOWS else 1)
    return outputs >= fewest_outputs and fewest_inputs <= inputs <= MOST_INPUTS[precision]


def quantised_matrix(weights: Array, precision: Precision) -> Quantised | None:
    """Quantise a matrix, or return None if a weight or a scale is not a finite float32."""
    matrix = weights.reshape(len(weights), -1)
    if not np.isfinite(matrix).all():
        return None
    rows = max(1, _PIECE // matrix.shape[1])
    pieces = [slice(first, first + rows) for first in range(0, len(matrix), rows)]
    shares = sum(_column_shares(matrix[piece]) for piece in pieces)
    input_scales = np.sqrt(_ratio(shares, np.max(shares))).astype(np.float32)
    values, scales = np.empty(matrix.shape, precision), np.empty(len(matrix), np.float32)
    for piece in pieces:
        even = _ratio(matrix[piece], input_scales)
        steps = _steps(even, precision)
        if steps.max() > np.finfo(np.float32).max:
            return None
        values[piece], scales[piece] = np.rint(_ratio(even, steps[:, None])), steps
    return Quantised(values.reshape(weights.shape), scales, input_scales)


def _ratio(above: Array | int, below: Array) -> Array:
    """Divide in float64, with 0 / 0 as 0. Wherever `below` is zero, `above` must be too."""
    return np.asarray(np.divide(above, np.where(below == 0, 1, below), dtype=np.float64))


def _column_shares(matrix: Array) -> Array:
    squares = np.square(matrix, dtype=np.float64)
    return np.asarray(_ratio(squares, squares.sum(axis=1, keepdims=True)).sum(axis=0))


def _steps(matrix: Array, precision: Precision) -> Array:
    steps = np.abs(matrix).max(axis=1) / LARGEST[precision]
    if precision == "int8":
        return np.asarray(steps)
    rounding = math.sqrt(matrix.shape[1]) / 2  # the most that rounding can lengthen a row
    return np.asarray(np.maximum(steps, np.linalg.norm(matrix, axis=1) / (LONGEST_VECTOR - rounding)))

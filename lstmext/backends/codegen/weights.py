"""Every weight becomes an array `weights_OWNER_PART` here, or a place in a file. Other code has only a pointer."""

from __future__ import annotations

import hashlib
from itertools import accumulate

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.codegen.literals import initialiser
from lstmext.ir.program import Product

PANEL = 16  # the widest vector, so that one layout serves every CPU
TILE = 5  # rows, whose sums for two vectors fill the registers of AVX2
MOST_DOTS = 2


def round_up(size: int, grain: int) -> int:
    return size + -size % grain


def padded(array: Array, grain: int) -> Array:
    """Pad the first axis with zeros to a multiple of `grain`."""
    return np.pad(array, [(0, -len(array) % grain)] + [(0, 0)] * (array.ndim - 1))


def is_dots(op: Product) -> bool:
    """Return whether a product has too few outputs to be worth a panel, and so is taken as dot products."""
    outputs, inputs = op.weights.shape
    return not op.windows and outputs <= MOST_DOTS and inputs >= 4 * outputs


class WeightArrays:
    def __init__(self, in_file: bool) -> None:
        self.in_file = in_file
        self._arrays: dict[str, Array] = {}
        self._matrices: dict[bytes, str] = {}

    def add(self, name: str, array: Array) -> str:
        """Keep an array, and return the C for a pointer to it."""
        self._arrays[name] = array
        return f"session->weights + {_place(name)}" if self.in_file else f"weights_{name}"

    def add_bias(self, name: str, bias: Array | None, outputs: int) -> str:
        return self.add(name, padded(np.zeros(outputs, np.float32) if bias is None else bias, PANEL))

    def add_matrix(self, name: str, matrix: Array) -> str:
        """Add an (outputs, inputs) matrix as (panel, inputs, PANEL). One that stages share is written once."""
        panels = padded(matrix, PANEL).reshape(-1, PANEL, matrix.shape[1]).swapaxes(1, 2)
        if self.in_file:  # two matrices that are equal in this model may differ in the next
            return self.add(name, panels)
        digest = hashlib.sha256(panels.tobytes()).digest()
        if digest not in self._matrices:
            self._matrices[digest] = self.add(name, panels)
        return self._matrices[digest]

    def floats(self) -> Array:
        """Return all the arrays end to end, for a weights file."""
        return np.concatenate([padded(array.ravel(), PANEL) for array in self._arrays.values()])

    def definitions(self) -> str:
        if self.in_file:
            starts = accumulate((round_up(array.size, PANEL) for array in self._arrays.values()), initial=0)
            return "\n".join(f"#define {_place(name)} {at}" for name, at in zip(self._arrays, starts, strict=False))
        return "\n\n".join(
            f"ALIGNED static const float weights_{name}[{array.size}] = {{\n{initialiser(array)}\n}};"
            for name, array in self._arrays.items()
        )


def _place(name: str) -> str:
    return f"AT_{name.upper()}"

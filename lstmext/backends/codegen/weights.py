"""Every weight becomes an array `weights_OWNER_PART` here, and the rest of the code has only the name."""

from __future__ import annotations

import hashlib

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.codegen.literals import initialiser

PANEL = 16  # two vectors of AVX2, so that five panels or rows fill its registers
TILE = 5


def round_up(size: int, grain: int) -> int:
    return size + -size % grain


def padded(array: Array, grain: int) -> Array:
    """Along its first axis."""
    return np.pad(array, [(0, -len(array) % grain)] + [(0, 0)] * (array.ndim - 1))


class Weights:
    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}
        self._matrices: dict[bytes, str] = {}

    def add(self, name: str, array: Array) -> str:
        """Returns the C for a pointer to it."""
        self._arrays[f"weights_{name}"] = array
        return f"weights_{name}"

    def add_bias(self, name: str, bias: Array | None, outputs: int) -> str:
        return self.add(name, padded(np.zeros(outputs, np.float32) if bias is None else bias, PANEL))

    def add_matrix(self, name: str, matrix: Array) -> str:
        """From (outputs, inputs) to (panel, inputs, PANEL). One that several stages share is written once."""
        panels = padded(matrix, PANEL).reshape(-1, PANEL, matrix.shape[1]).swapaxes(1, 2)
        digest = hashlib.sha256(panels.tobytes()).digest()
        if digest not in self._matrices:
            self._matrices[digest] = self.add(name, panels)
        return self._matrices[digest]

    def definitions(self) -> str:
        return "\n\n".join(
            f"ALIGNED static const float {name}[{array.size}] = {{\n{initialiser(array)}\n}};"
            for name, array in self._arrays.items()
        )

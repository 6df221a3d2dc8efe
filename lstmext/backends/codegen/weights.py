"""Every weight becomes an array `weights_OWNER_PART` here, or a place in a file. Other code has only a pointer."""

from __future__ import annotations

import hashlib
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.codegen.literals import initialiser
from lstmext.ir.program import Product
from lstmext.ir.quantised import Quantised

PANEL = 16  # the widest vector, so that one layout serves every CPU
TILE = 5  # rows, whose sums for two vectors fill the registers of AVX2
MOST_DOTS = 2
UNIT_GRAIN = 8  # a gate padded to this ends with a whole vector, or with half of the widest
# The C's `matrix` starts with these, in this order.
_FIELDS = ("floats", "int8s", "int16s", "scales", "input_scales")


def round_up(size: int, grain: int) -> int:
    return size + -size % grain


def padded(array: Array, grain: int) -> Array:
    """Pad the first axis with zeros to a multiple of `grain`."""
    return np.pad(array, [(0, -len(array) % grain)] + [(0, 0)] * (array.ndim - 1))


def is_dots(op: Product) -> bool:
    """Return whether a product has too few outputs to be worth a panel, and so is taken as dot products."""
    outputs, inputs = op.weights.shape
    return not op.windows and outputs <= MOST_DOTS and inputs >= 4 * outputs


def by_gate(blocks: Array, units: int) -> Array:
    """Pad each gate's block of `units` rows."""
    return np.concatenate([padded(block, UNIT_GRAIN) for block in np.split(blocks, len(blocks) // units)])


def floats_of(matrix: Array | Quantised) -> Array:
    return matrix.widened() if isinstance(matrix, Quantised) else matrix


class WeightArrays:
    """A target without vectors gets a compact form of each matrix, which has no padding and keeps any integers."""

    def __init__(self, in_file: bool) -> None:
        self.in_file = in_file
        self._arrays: dict[str, Array] = {}
        self._compact: dict[str, _Compact] = {}
        self._matrices: dict[bytes, str] = {}

    def add(self, name: str, array: Array) -> str:
        """Keep an array, and return the C for a pointer to it."""
        self._arrays[name] = array
        return f"session->weights + {_place(name)}" if self.in_file else f"weights_{name}"

    def add_bias(self, name: str, bias: Array | None, outputs: int) -> str:
        return self.add(name, padded(np.zeros(outputs, np.float32) if bias is None else bias, PANEL))

    def add_matrix(self, name: str, matrix: Array | Quantised, units: int | None = None) -> str:
        """Add an (outputs, inputs) matrix as (panel, inputs, PANEL). A cell's has `units` rows for each gate."""
        rows = by_gate(floats_of(matrix), units) if units else floats_of(matrix)
        panels = padded(rows, PANEL).reshape(-1, PANEL, rows.shape[1]).swapaxes(1, 2)
        if self.in_file:  # two matrices that are equal in this model may differ in the next
            return self.add(name, panels)
        width = units if units and units % UNIT_GRAIN else len(matrix)
        digest = hashlib.sha256(panels.tobytes() + repr((matrix.shape, width)).encode()).digest()
        if digest not in self._matrices:  # One that stages share is written once.
            self._matrices[digest], self._compact[name] = self.add(name, panels), _compact(matrix, width)
        return self._matrices[digest]

    def floats(self) -> Array:
        """Return all the arrays end to end, for a weights file."""
        return np.concatenate([padded(array.ravel(), PANEL) for array in self._arrays.values()])

    def size(self, is_compact: bool) -> int:
        """Return the bytes that the weights take."""
        compact = self._compact if is_compact else {}
        others = [array for name, array in self._arrays.items() if name not in compact]
        return sum(
            array.nbytes for array in (*others, *(part for one in compact.values() for part in one.parts.values()))
        )

    def definitions(self) -> str:
        if self.in_file:
            starts = accumulate((round_up(array.size, PANEL) for array in self._arrays.values()), initial=0)
            return "\n".join(f"#define {_place(name)} {at}" for name, at in zip(self._arrays, starts, strict=False))
        return "\n\n".join(self._defined(name, array) for name, array in self._arrays.items())

    def _defined(self, name: str, array: Array) -> str:
        if not (compact := self._compact.get(name)):
            return _definition(name, array)
        fields = [f"weights_{name}_{field}" if field in compact.parts else "NULL" for field in _FIELDS]
        fields += map(str, (compact.blocks, compact.width, round_up(compact.width, UNIT_GRAIN)))
        described = f"static const matrix weights_{name}[1] = {{{{\n    {', '.join(fields)}\n}}}};"
        if np.size(compact.parts.get("floats", ())) == array.size:  # Without padding, the two forms are one.
            lines = [_definition(f"{name}_floats", array), "#if COMPACT", described, "#else"]
            return "\n".join([*lines, f"#define weights_{name} weights_{name}_floats", "#endif"])
        parts = [_definition(f"{name}_{field}", part) for field, part in compact.parts.items()]
        return "\n".join(["#if COMPACT", *parts, described, "#else", _definition(name, array), "#endif"])


class _Compact(NamedTuple):
    parts: dict[str, Array]  # These go by the fields of the C's `matrix`.
    blocks: int
    width: int


def _compact(matrix: Array | Quantised, width: int) -> _Compact:
    """Each block of `width` outputs is (panel, inputs, PANEL), but its last panel has only the columns left."""
    values = matrix.values if isinstance(matrix, Quantised) else matrix
    blocks = np.split(values, len(values) // width)
    packed = np.concatenate([block[at : at + PANEL].T.ravel() for block in blocks for at in range(0, width, PANEL)])
    if not isinstance(matrix, Quantised):
        return _Compact({"floats": packed}, len(blocks), width)
    parts = {f"{values.dtype}s": packed, "scales": matrix.scales, "input_scales": matrix.input_scales}
    return _Compact(parts, len(blocks), width)


def _definition(name: str, array: Array) -> str:
    kind = "float" if array.dtype.kind == "f" else f"{array.dtype}_t"
    return f"ALIGNED static const {kind} weights_{name}[{array.size}] = {{\n{initialiser(array)}\n}};"


def _place(name: str) -> str:
    return f"AT_{name.upper()}"

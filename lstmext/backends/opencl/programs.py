"""Names a kernel with the constants that specialise it, and assembles its source."""

from __future__ import annotations

import math
from importlib import resources
from typing import Any, NamedTuple, get_args

import numpy as np

from lstmext.ir.program import Anchor
from lstmext.ir.stages import FUNCTIONS, Activation, Operation, PadMode
from lstmext.ir.stages.cell import CellKind

MacroValue = bool | int | float | Activation

# The kernels see each of these words as a macro, in capitals.
NUMBERS = {
    word: number
    for words in (FUNCTIONS, get_args(Operation), get_args(Anchor), get_args(PadMode), get_args(CellKind))
    for number, word in enumerate(words)
}


class Variant(NamedTuple):
    """The kernels of some files, as they are built for one type, work-group and set of constants."""

    files: tuple[str, ...]
    group: int
    definitions: str

    def source(self) -> str:
        folder = resources.files("lstmext.backends.opencl") / "kernels"
        words = "".join(f"#define {word.upper()} {number}\n" for word, number in NUMBERS.items())
        return words + self.definitions + "".join((folder / f"{name}.cl").read_text("utf-8") for name in self.files)


def in_type(dtype: np.dtype[Any], value: float) -> Any:
    with np.errstate(over="ignore"):
        return dtype.type(value)


def specialise(files: str, dtype: np.dtype[Any], group: int, **constants: MacroValue) -> Variant:
    """Return the variant of `files`, the .cl files that follow common.cl, for work-groups of size `group`."""

    def literal(value: MacroValue) -> str:
        if isinstance(value, Activation):
            return f"{value.function.upper()}, {literal(float(value.alpha))}, {literal(float(value.beta))}"
        if not isinstance(value, float):
            return str(int(value))
        number = float(in_type(dtype, value))
        return "-" * (number < 0) + "INFINITY" if math.isinf(number) else number.hex() + "f" * (dtype.itemsize == 4)

    constants |= {"REAL_BITS": 8 * dtype.itemsize, "GROUP": group}
    definitions = "".join(f"#define {name} {literal(value)}\n" for name, value in constants.items())
    return Variant(("common", *files.split()), group, definitions)

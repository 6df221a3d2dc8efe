"""Names a kernel with the constants that specialise it, and assembles its source."""

from __future__ import annotations

import math
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from lstmext.ir.spec import Activation

Constant = bool | int | float | Activation


class Program(NamedTuple):
    files: tuple[str, ...]
    group: int
    definitions: str

    def source(self) -> str:
        folder = resources.files("lstmext.backends.opencl") / "kernels"
        return self.definitions + "".join((folder / f"{name}.cl").read_text("utf-8") for name in self.files)


def specialise(files: str, dtype: np.dtype[Any], group: int, **constants: Constant) -> Program:
    """`files` are the .cl files that follow common.cl, and `group` is the size of a work-group."""

    def literal(value: Constant) -> str:
        if isinstance(value, Activation):
            return f"{value.function.upper()}, {literal(float(value.alpha))}, {literal(float(value.beta))}"
        if not isinstance(value, float):
            return str(int(value))
        return "INFINITY" if math.isinf(value) else float(dtype.type(value)).hex() + "f" * (dtype.itemsize == 4)

    constants |= {"REAL_BITS": 8 * dtype.itemsize, "GROUP": group}
    definitions = "".join(f"#define {name} {literal(value)}\n" for name, value in constants.items())
    return Program(("common", *files.split()), group, definitions)

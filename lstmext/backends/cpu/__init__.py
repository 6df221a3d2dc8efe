"""The two CPU back ends: our packed kernels (simd), and the same driver over SciPy's BLAS (blas)."""

import os

from lstmext import system
from lstmext.backends.signature import Signature
from lstmext.errors import InputError, listed
from lstmext.ir.program import Program

try:
    from lstmext.backends.cpu import threads
    from lstmext.backends.cpu.engine import Engine, Workspace, families, has_openmp, integer_sets, set_threads
except ModuleNotFoundError as error:
    raise ImportError(
        f"{__path__[0]} is source that has not been built; start Python in another folder, or run: pip install -e ."
    ) from error

__all__ = ["Engine", "Workspace", "families", "family", "has_openmp", "integer_set", "integer_sets", "make_engine"]

set_threads(threads.default_count(), threads.budget())
system.after_fork(lambda: set_threads(1, 1))


def family() -> str:
    """Return the kernel family to use: the one that LSTMEXT_ISA names, else the fastest that this CPU runs."""
    name = os.environ.get("LSTMEXT_ISA", "").lower() or families()[0]
    if name not in families():
        raise InputError(f"LSTMEXT_ISA is {name!r}, but this CPU runs only {listed(families())}")
    return name


def integer_set() -> str:
    """Return the fastest kernels for quantised products. All give the same sums, so there is no choice to offer."""
    return integer_sets(family())[0]


def make_engine(program: Program, backend: str) -> Engine:
    if backend == "simd":
        return Engine(Signature(program), family(), integer_set(), None)
    from lstmext.backends.cpu import blas  # importing SciPy takes longer than most runs

    return Engine(Signature(program), family(), integer_set(), blas.routines(program.dtype))

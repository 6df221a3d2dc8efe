"""Chooses a back end, and makes a program's engine on it. A back end reads a Program and nothing else."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol

from lstmext.backends import cpu
from lstmext.errors import InputError, ModelError, listed

if TYPE_CHECKING:
    from lstmext.arrays import Array
    from lstmext.backends.signature import Signature
    from lstmext.ir.program import Program

BACKENDS = ("auto", "simd", "blas", "opencl")


class Engine(Protocol):
    @property
    def signature(self) -> Signature: ...

    def run(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        batch_first: bool | None = None,
        out: Any = None,
        workspace: cpu.Workspace | None = None,
        threads: int | None = None,
        wants_y: bool = True,
        wants_state: bool = True,
        profile: Array | None = None,
    ) -> tuple[Any, Any]:
        """Return y and a State. The arguments are a user's, unchecked, and none is changed but `out`.

        Without `wants_state`, the State may be None, and steps that only it depends on may be skipped.
        `profile` gains the nanoseconds of each of the program's stages, and then each clock's steps in all rows.
        """


def choose_backend(backend: str, is_quantised: bool = False) -> str:
    """Check the name, and return the back end that it stands for. This opens no device."""
    if backend not in BACKENDS:
        raise InputError(f"backend is {backend!r}, but must be one of {listed(BACKENDS)}")
    if backend == "opencl":
        if not find_spec("pyopencl"):
            raise ModelError("this back end needs lstmext's opencl extra: pip install pyopencl")
        return backend
    has_kernels = cpu.family() != "generic"
    if backend != "auto":
        return backend
    return "simd" if has_kernels or is_quantised else "blas"


def make_engine(program: Program, backend: str) -> Engine:
    if backend == "opencl":
        from lstmext.backends.opencl import engine

        return engine.OpenCLEngine(program)
    return cpu.make_engine(program, backend)

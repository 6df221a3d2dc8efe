"""Chooses a back end, and makes a model's engine on it."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol

from lstmext.backends import cpu
from lstmext.backends.masking import MaskedEngine
from lstmext.errors import InputError, ModelError, listed

if TYPE_CHECKING:
    from lstmext.arrays import Array, State
    from lstmext.backends.signature import Signature
    from lstmext.ir.spec import Spec

BACKENDS = ("auto", "simd", "blas", "opencl")


class Engine(Protocol):
    @property
    def signature(self) -> Signature: ...

    def run(
        self,
        x: Any,
        state: Any,
        lengths: Any,
        batch_first: bool | None,
        out: Any,
        workspace: cpu.Workspace | None,
        threads: int | None,
        wants_y: bool,
        profile: Array | None = None,
        /,
    ) -> tuple[Array, State]:
        """y, (h, c). `profile` gains each stage's nanoseconds, in running order, and then the steps in all rows."""


def choose_backend(backend: str, dtype: str) -> str:
    """Opens no device."""
    if backend not in BACKENDS:
        raise InputError(f"backend is {backend!r}, but must be one of {listed(BACKENDS)}")
    if backend == "opencl":
        if not find_spec("pyopencl"):
            raise ModelError("this back end needs lstmext's opencl extra: pip install pyopencl")
        return backend
    has_kernels = cpu.family() != "generic"
    if backend != "auto":
        return backend
    return "simd" if dtype == "float32" and has_kernels else "blas"


def make_engine(spec: Spec, backend: str) -> Engine:
    if backend == "opencl":
        from lstmext.backends.opencl import engine, masking

        return masking.MaskedDeviceEngine(spec, engine.Engine) if spec.masking else engine.Engine(spec)
    make = partial(cpu.make_engine, backend=backend)
    return MaskedEngine(spec, make) if spec.masking else make(spec)

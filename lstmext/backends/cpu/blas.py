"""Finds SciPy's BLAS routines for the engine. Nothing else in the package imports SciPy."""

import ctypes
from typing import Any, NamedTuple

import scipy
from scipy.linalg import cython_blas

from lstmext import system

_THREAD_COUNTERS = (
    "scipy_openblas_get_num_threads",
    "scipy_openblas_get_num_threads64_",
    "openblas_get_num_threads",
    "MKL_Get_Max_Threads",
)


class Routines(NamedTuple):
    gemm: object  # a capsule whose name is the routine's C signature
    gemv: object
    thread_count: int  # the address of an `int (void)` function, or 0


def routines(dtype: str) -> Routines:
    gemm, gemv = (cython_blas.__pyx_capi__[("s" if dtype == "float32" else "d") + name] for name in ("gemm", "gemv"))
    return Routines(gemm, gemv, ctypes.cast(_thread_counter(), ctypes.c_void_p).value or 0)


def describe() -> str:
    build, counter = scipy.show_config(mode="dicts")["Build Dependencies"]["blas"], _thread_counter()
    return (
        f"{build['name']} {build['version']} from SciPy {scipy.__version__}, threads: {counter() if counter else '?'}"
    )


def _thread_counter() -> Any:
    libraries = map(ctypes.CDLL, system.libraries_behind(cython_blas.__file__))
    return next((one[name] for one in libraries for name in _THREAD_COUNTERS if hasattr(one, name)), None)

"""What `precision=` comes to, for a given model and back end."""

from __future__ import annotations

from typing import Literal, get_args

from lstmext.errors import InputError, listed
from lstmext.ir.quantised import Precision
from lstmext.ir.spec import Spec

Request = Literal["int16", "int8", "full"]
PRECISIONS: tuple[Request, ...] = get_args(Request)


def check_request(request: object) -> None:
    if request is not None and (not isinstance(request, str) or request not in PRECISIONS):
        raise InputError(f"precision is {request!r}, but must be None or one of {listed(PRECISIONS)}")


def choose_precision(spec: Spec, backend: str, request: Request | None) -> Precision | None:
    """Return the integer type, or None for floats. A bundle's own gives way where it can't run; a request raises."""
    if request is None:
        return spec.precision if spec.dtype == "float32" and backend in ("auto", "simd") else None
    check_request(request)
    if request == "full":
        return None
    if backend in ("blas", "opencl"):
        raise InputError(f"the {backend} back end has no {request} kernels; use simd, or leave the precision out")
    if spec.dtype != "float32":
        raise InputError(
            f"the precision {request} needs a float32 model, but this one computes in {spec.dtype}; "
            "load it in Python with dtype='float32' (its `save` writes such a bundle), or leave the precision out"
        )
    return request

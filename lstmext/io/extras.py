"""The message for an optional library that is missing."""

from importlib.util import find_spec

from lstmext.errors import InputError


def require(purpose: str, extra: str, *libraries: str) -> None:
    if missing := [library for library in libraries if not find_spec(library)]:
        raise InputError(f"{purpose} needs lstmext's {extra} extra: pip install {' '.join(missing)}")

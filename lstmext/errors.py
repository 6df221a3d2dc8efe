"""The package's two errors, and help in wording them."""

import inspect
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# Control codes, the marks that reorder text, and what UTF-8 or XML can't hold, such as a stray byte of a file's name.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
OUR_FAULT = "lstmext met an error of its own"

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


def printable(text: object) -> str:
    """Names come from files, so a terminal or a picture must get nothing that it would obey."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


class _Error(ValueError):
    def __str__(self) -> str:
        return printable(super().__str__())


class ModelError(_Error):
    """A file or a set of weights can't be run."""

    __module__ = "lstmext"


class InputError(_Error):
    """An argument of a call does not fit the model."""

    __module__ = "lstmext"


def our_fault(error: BaseException) -> str:
    """Describe an error that no check foresaw. It is a bug in lstmext, and must never be blamed on the user's file."""
    return f"{OUR_FAULT} ({type(error).__name__}: {error}). Please report it, with the file if you can"


def listed(names: Iterable[object], most: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def zipped(*parts: Collection[Any]) -> Iterator[Any]:
    """Zip lists that a file gives, which must be equally long."""
    if len(set(map(len, parts))) > 1:
        raise ModelError(f"it has lists of {listed(map(len, parts))} entries, which must be equally long")
    return zip(*parts, strict=True)


def errors_go_to_a_terminal() -> bool:
    return bool(sys.stderr) and not sys.stderr.closed and sys.stderr.isatty()


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package this is called."""
    if (collected := _collected.get()) is not None:
        collected.append(message)
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("lstmext."):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), stacklevel=level)


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Keep this thread's warnings, so that a worker can send them to the process that the user sees."""
    token = _collected.set(collected := list[str]())
    try:
        yield collected
    finally:
        _collected.reset(token)


@contextmanager
def located(where: object) -> Iterator[None]:
    """Say where in the user's material a ModelError arose."""
    try:
        yield
    except ModelError as error:
        error.args = (f"{where}: {error}",)
        raise

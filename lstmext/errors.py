"""The package's two errors, and help in wording them."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ModelError(ValueError):
    """A file or a set of weights can't be run."""

    __module__ = "lstmext"


class InputError(ValueError):
    """An argument of a call does not fit the model."""

    __module__ = "lstmext"


def listed(names: Iterable[object], most: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package this is called."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("lstmext."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@contextmanager
def located(where: object) -> Iterator[None]:
    """Say where in the user's material a ModelError arose."""
    try:
        yield
    except ModelError as error:
        error.args = (f"{where}: {error}",)
        raise

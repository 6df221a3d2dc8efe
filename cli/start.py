"""The commands' entry points. Starting Python's libraries is most of a short run, so these trim it."""

import gc
import os
from importlib import import_module

from . import streams

OBJECTS_PER_COLLECTION = 100_000  # a format's imports and a small model make fewer, so a short run never collects


def lstm_run() -> None:
    _start("run")


def lstmext() -> None:
    _start("main")


def _start(name: str) -> None:
    with streams.guarded():
        gc.disable()  # imports make no garbage, and freezing what they made spares the collection at exit too
        _import_numpy_without_threads()
        command = getattr(import_module(f"lstmext.cli.{name}"), name)
        gc.freeze()
        gc.set_threshold(OBJECTS_PER_COLLECTION)
        gc.enable()
        try:
            command(windows_expand_args=False)  # click would take `take[1].npy` for take1.npy, even after -o.
        finally:
            gc.freeze()


def _import_numpy_without_threads() -> None:
    """We never call NumPy's BLAS, whose threads would spin on the cores that we need."""
    wanted = os.environ.get("OPENBLAS_NUM_THREADS")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import_module("numpy")
    del os.environ["OPENBLAS_NUM_THREADS"]
    if wanted is not None:
        os.environ["OPENBLAS_NUM_THREADS"] = wanted

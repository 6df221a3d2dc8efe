"""Run a trained LSTM without the framework that made it.

The names in `__all__`, and `lstmext.onnxruntime`, are the whole public interface. Each is imported when it is first
used, so that the commands can set up their process before NumPy loads.
"""

from importlib import import_module
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING

from lstmext.errors import InputError, ModelError

__version__ = "0.1.0"
__all__ = [
    "LSTM",
    "InputError",
    "ModelError",
    "State",
    "Stream",
    "Workspace",
    "accelerate",
    "from_keras",
    "from_torch",
    "generate_c",
    "load",
    "onnx_lstm",
    "run_files",
    "run_table",
    "validate",
]

if TYPE_CHECKING:
    from lstmext.backends.cpu import Workspace
    from lstmext.batch.data_files import run_table
    from lstmext.batch.job import run_files
    from lstmext.keras.api import from_keras
    from lstmext.pytorch.api import accelerate, from_torch
    from lstmext.runtime.generating import generate_c
    from lstmext.runtime.model import LSTM, load, validate
    from lstmext.runtime.onnx_operator import onnx_lstm
    from lstmext.runtime.stream import Stream
    from lstmext.state import State
else:
    _HOMES = {
        "accelerate": "pytorch.api",
        "from_keras": "keras.api",
        "from_torch": "pytorch.api",
        "generate_c": "runtime.generating",
        "run_files": "batch.job",
        "run_table": "batch.data_files",
        "onnx_lstm": "runtime.onnx_operator",
        "State": "state",
        "Stream": "runtime.stream",
    }

    def __getattr__(name: str) -> object:
        if name == "onnxruntime":  # It is not in __all__, so that a star import can't hide the real one.
            return import_module("lstmext.onnxruntime")
        if name not in __all__:
            raise AttributeError(f"module 'lstmext' has no attribute {name!r}")
        if not PathFinder.find_spec("engine", [f"{__path__[0]}/backends/cpu"]):
            raise ImportError(
                f"lstmext was imported from {__path__[0]}, which is not built; start Python in another folder to use "
                "an installed copy, or build this one with pip install -e"
            )
        return globals().setdefault(name, getattr(import_module(f"lstmext.{_HOMES.get(name, 'runtime.model')}"), name))

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

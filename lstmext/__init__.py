"""Run a trained LSTM without the framework that made it.

The names in `__all__` are the whole public interface; submodules may change between releases.
"""

from lstmext.cpu import Workspace
from lstmext.errors import InputError, ModelError
from lstmext.model import LSTM, load, validate
from lstmext.onnx_operator import onnx_lstm
from lstmext.stream import Stream

__version__ = "0.1.0"
__all__ = ["LSTM", "InputError", "ModelError", "Stream", "Workspace", "load", "onnx_lstm", "validate"]

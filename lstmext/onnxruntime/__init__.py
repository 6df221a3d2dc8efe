"""ONNX Runtime's interface, for programs that were written for it: `from lstmext import onnxruntime`."""

from lstmext import __version__ as __version__
from lstmext.formats.onnx.metadata import ModelMetadata, NodeArg
from lstmext.onnxruntime.session import InferenceSession
from lstmext.onnxruntime.settings import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

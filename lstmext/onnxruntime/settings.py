"""The settings that programs give ONNX Runtime. Most have no meaning here, and are only accepted."""

from dataclasses import dataclass, field
from enum import IntEnum

PROVIDER = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


@dataclass(slots=True)
class SessionOptions:
    """Only the first two of these change anything."""

    intra_op_num_threads: int = 0  # This limits the threads of each run, and 0 leaves that to lstmext.
    dequantise: bool = False  # This is lstmext's own. A file that rounds its data then runs without that rounding.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


def get_available_providers() -> list[str]:
    return [PROVIDER]


get_all_providers = get_available_providers


def preload_dlls(*libraries: object, **options: object) -> None:
    """lstmext needs no library of CUDA's, so there is nothing to load."""


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """lstmext keeps no log, so there is nothing to set."""


set_default_logger_verbosity = set_default_logger_severity


def disable_telemetry_events() -> None:
    """lstmext sends no reports, so there is nothing to disable."""

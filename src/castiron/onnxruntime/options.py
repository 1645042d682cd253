"""ONNX Runtime's options, with its defaults. Most steer an interpreter, and mean nothing to compiled code."""

import enum
import operator
import os
from typing import Final

from castiron.errors import Error

PROVIDER: Final = "CPUExecutionProvider"
PRECISION_KEY: Final = "castiron.precision"
PRECISION_VARIABLE: Final = "CASTIRON_PRECISION"
PRECISIONS: Final = ("highest", "high", "medium")

seed: int | None = None


def set_seed(value: int) -> None:
    """For the random operators of the sessions that are made from now on."""
    global seed
    seed = operator.index(value)


def default_precision() -> str:
    """For the sessions that set none."""
    precision = os.environ.get(PRECISION_VARIABLE) or "highest"
    if precision not in PRECISIONS:
        fix = f"set it to one of {', '.join(PRECISIONS)}, or unset it"
        raise Error(f"{precision!r} is not a precision", where=PRECISION_VARIABLE, fix=fix)
    return precision


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class _Options:
    def __init__(self) -> None:
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self._entries: dict[str, str] = {}

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} does not have configuration with key: {key}")
        return self._entries[key]


class SessionOptions(_Options):
    def __init__(self) -> None:
        super().__init__()
        self.intra_op_num_threads = 0
        self.inter_op_num_threads = 0
        self.enable_cpu_mem_arena = True
        self.enable_mem_pattern = True
        self.enable_mem_reuse = True
        self.enable_profiling = False
        self.execution_mode = ExecutionMode.ORT_SEQUENTIAL
        self.execution_order = ExecutionOrder.DEFAULT
        self.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
        self.optimized_model_filepath = ""
        self.profile_file_prefix = "onnxruntime_profile_"
        self.use_deterministic_compute = False
        self.use_per_session_threads = True
        self._dims: dict[str, int] = {}

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims[name] = operator.index(size)


class RunOptions(_Options):
    def __init__(self) -> None:
        super().__init__()
        self.only_execute_path_to_fetches = False
        self.terminate = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

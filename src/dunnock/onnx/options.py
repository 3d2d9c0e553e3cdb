"""ONNX Runtime's options. Most tune its own optimiser, allocator or log, and so have no effect."""

from __future__ import annotations

import enum
from types import SimpleNamespace
from typing import Any, NoReturn

from dunnock.onnx import errors


class GraphOptimizationLevel(enum.IntEnum):
    """Accepted, with no effect: a session always optimises."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted, with no effect: threads divide each op, and ops run in turn."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Accepted, with no effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options(SimpleNamespace):
    logid = ""
    log_severity_level = -1
    log_verbosity_level = 0

    def _set_entry(self, key: str, value: str) -> None:
        vars(self).setdefault("_entries", {})[key] = value

    def _entry(self, key: str) -> str:
        entries: dict[str, str] = vars(self).get("_entries", {})
        if key not in entries:
            raise RuntimeError(f"The options have no entry {key!r}.")
        return entries[key]


class SessionOptions(_Options):
    """Takes any of ONNX Runtime's options. Two have an effect.

    A call uses at most `intra_op_num_threads`, where 0 leaves that to `dn.set_threads`. The model
    is written to `optimized_model_filepath`, as it is.
    """

    intra_op_num_threads = 0
    inter_op_num_threads = 0
    optimized_model_filepath = ""
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = True
    enable_profiling = use_deterministic_compute = False
    use_per_session_threads = True
    profile_file_prefix = "onnxruntime_profile_"

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keep a setting, which has no effect."""
        self._set_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        """A setting that was added."""
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        """A hint that has no effect: the axis stays open."""

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        """A hint that has no effect: the axis stays open."""

    def add_initializer(self, *arguments: Any) -> NoReturn:
        """Refused: a session takes its weights from the file."""
        raise errors.NotImplemented("A session takes its weights from its file, and no others.")

    add_external_initializers = add_initializer

    def register_custom_ops_library(self, path: str) -> NoReturn:
        """Refused: such a library needs ONNX Runtime itself."""
        raise errors.NotImplemented(f"The ops in {path} need ONNX Runtime itself.")


class RunOptions(_Options):
    """Takes any of ONNX Runtime's options for a run. With `terminate` set, no run starts."""

    terminate = only_execute_path_to_fetches = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Keep a setting, which has no effect."""
        self._set_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        """A setting that was added."""
        return self._entry(key)


def set_default_logger_severity(level: int) -> None:
    """Does nothing: there is no log."""


def set_default_logger_verbosity(level: int) -> None:
    """Does nothing: there is no log."""


def disable_telemetry_events() -> None:
    """Does nothing: there is no telemetry."""


def enable_telemetry_events() -> None:
    """Does nothing: there is no telemetry."""


def preload_dlls(*arguments: Any, **options: Any) -> None:
    """Does nothing: the GPU needs only NVIDIA's driver."""

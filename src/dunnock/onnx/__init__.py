"""ONNX Runtime's interface, so that a program written for it changes one import, or none.

It needs the `onnx` extra. Its exceptions are in `capi.onnxruntime_pybind11_state`, as they are
there.
"""

import sys

from dunnock.onnx import capi as capi
from dunnock.onnx.binding import IOBinding, OrtValue
from dunnock.onnx.descriptions import ModelMetadata, NodeArg
from dunnock.onnx.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from dunnock.onnx.providers import get_all_providers, get_available_providers, get_device
from dunnock.onnx.session import InferenceSession
from dunnock.system.pickling import publish

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
__version__ = "1.32.0"  # Programs compare this with ONNX Runtime's releases, so it is one of those.


def install() -> None:
    """Make `import onnxruntime` give this module. Call it before importing what uses that."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    for name in [name for name in sys.modules if f"{name}.".startswith(f"{__name__}.")]:
        sys.modules["onnxruntime" + name.removeprefix(__name__)] = sys.modules[name]


publish(__name__, globals())

"""ONNX files, in and out."""

import importlib
from typing import Any

# Each is imported when it is first used, since a session needs neither.
_MODULES = {"read": ".imports.model", "write": ".exports.model"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)

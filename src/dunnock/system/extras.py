"""Libraries that only some features need."""

from __future__ import annotations

import importlib
from typing import Any


def optional(module: str, *, extra: str) -> Any:
    """Import `module`, or say which of the package's extras brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}. Install it, or dunnock's `{extra}` extra."
        ) from error

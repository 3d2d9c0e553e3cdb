"""Which format a model's file name asks for."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

from dunnock.formats.record import Record
from dunnock.runtime.files import PathLike

# Each module has `read(path)` and `write(path, record)`, and is imported only when it is used.
_MODULES = {".safetensors": "dunnock.formats.native"}


def _format_of(path: PathLike) -> Any:
    suffix = Path(path).suffix.lower()
    if suffix not in _MODULES:
        raise ValueError(f"A model's file name ends in {' or '.join(_MODULES)}, unlike {path}.")
    return importlib.import_module(_MODULES[suffix])


def read_model(path: PathLike) -> Record:
    record: Record = _format_of(path).read(path)
    return record


def write_model(path: PathLike, record: Record) -> None:
    _format_of(path).write(path, record)

"""Which format a model's file name asks for."""

from __future__ import annotations

import importlib
import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

from dunnock.formats.table_models import require_exportable
from dunnock.graph.verify import require_any_batch
from dunnock.network.blueprint import Record
from dunnock.ops.custom_gradient import without_custom_gradients
from dunnock.runtime.staged import require_kernels
from dunnock.system.files import PathLike

# Each module has `read(path)` and `write(path, record)`, and is imported only when it is used.
_MODULES = {
    ".safetensors": "dunnock.formats.native",
    ".onnx": "dunnock.formats.onnx",
    ".kan": "dunnock.formats.kann",
    ".prototxt": "dunnock.formats.caffe",
    ".h5": "dunnock.formats.caffe",
}


def _format_of(path: PathLike) -> Any:
    suffix = Path(path).suffix.lower()
    if suffix not in _MODULES:
        raise ValueError(f"A model's file name ends in {' or '.join(_MODULES)}, unlike {path}.")
    return importlib.import_module(_MODULES[suffix])


def read_model(path: PathLike, **options: Any) -> Record:
    """`options` are the keywords of the format's own `read`. One that is `None` isn't given."""
    read = _format_of(path).read
    given = {name: value for name, value in options.items() if value is not None}
    if foreign := [name for name in given if name not in inspect.signature(read).parameters]:
        raise ValueError(f"A {Path(path).suffix} file takes no {foreign[0]}=.")
    record: Record = read(path, **given)
    return record


def write_model(path: PathLike, record: Record) -> None:
    write = _format_of(path).write
    if Path(path).suffix.lower() != ".safetensors":
        require_exportable(record.metadata)
        require_any_batch(record.blueprint.graph, "file in this format")
        require_kernels(record.blueprint.graph, "saved in this format")
        graph = without_custom_gradients(record.blueprint.graph)
        record = replace(record, blueprint=replace(record.blueprint, graph=graph))
    write(path, record)

"""ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from dunnock.formats.errors import reading
from dunnock.formats.importing.element_types import name_of
from dunnock.formats.onnx.imports.parsing import File, Port
from dunnock.formats.onnx.running.engine import Engine
from dunnock.system.files import PathLike

_PROVIDER = "CPUExecutionProvider"


class SessionOptions(SimpleNamespace):
    """Takes any of ONNX Runtime's options, and none has an effect. See `dn.set_threads`."""


def get_available_providers() -> list[str]:
    """The one provider, under ONNX Runtime's name for it."""
    return [_PROVIDER]


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A dynamic extent is its name, or `None` if it has none."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What the file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Runs an ONNX file, given as a path or as bytes, as ONNX Runtime's class of this name does.

    It compiles for the shapes that it meets, and for the values of any small inputs that decide
    shapes or branches, and keeps the latest 64. `sess_options` and `providers` have no effect.
    """

    def __init__(
        self,
        path_or_bytes: PathLike | bytes,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        backend: str = "native",
    ) -> None:
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        named = isinstance(source, Path)
        with reading(str(source), "an ONNX model") if named else contextlib.nullcontext():
            self._file = File(source)
            self._engine = Engine(self._file, backend)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The outputs named, or all of them, for a dict with an array for each input."""
        return self._engine.run(input_feed, output_names)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a feed must have."""
        graph = self._file.model.graph
        return [_described(x) for x in graph.input if x.name not in self._file.graph.stored]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run(None, feed)` gives them."""
        return [*map(_described, self._file.model.graph.output)]

    def get_providers(self) -> list[str]:
        """The one provider, under ONNX Runtime's name for it."""
        return [_PROVIDER]

    def get_modelmeta(self) -> ModelMetadata:
        """The file's own description, and its metadata."""
        m = self._file.model
        about = m.producer_name, m.graph.name, m.domain, m.doc_string, m.model_version
        return ModelMetadata(*about, dict(self._file.properties))


def _described(declared: Any) -> NodeArg:
    port = Port.of(declared)
    shape = [None if extent == "" else extent for extent in port.extents or ()]
    return NodeArg(port.name, _spelled(declared.type), shape)


def _spelled(kind: Any) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_spelled(kind.sequence_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({name_of(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
    return f"tensor({name_of(kind.tensor_type.elem_type)})"

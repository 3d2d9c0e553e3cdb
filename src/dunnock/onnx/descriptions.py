"""What a session tells of its file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dunnock.formats.importing.element_types import name_of
from dunnock.formats.onnx.imports.parsing import Port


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
    graph_description: str = ""


def described(declared: Any) -> NodeArg:
    port = Port.of(declared)
    shape = [None if extent == "" else extent for extent in port.extents or ()]
    return NodeArg(port.name, _spelled(declared.type), shape)


def _spelled(kind: Any) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_spelled(kind.sequence_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({name_of(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
    return f"tensor({name_of(kind.tensor_type.elem_type)})"

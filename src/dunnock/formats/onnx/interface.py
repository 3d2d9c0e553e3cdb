"""The names and axes of an imported file's inputs and outputs, which its export restores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

KEY = "onnx_interface"  # In a model's metadata.


class Placement(NamedTuple):
    """Where the file has the axes that a model has first. Without a batch, it has one sample."""

    name: str
    batch: int | None
    time: int | None


@dataclass(frozen=True)
class Interface:
    inputs: Sequence[Placement]
    outputs: Sequence[Placement]

    def as_metadata(self) -> dict[str, Any]:
        return {KEY: {side: [*map(list, ports)] for side, ports in vars(self).items()}}

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> Interface | None:
        if KEY not in metadata:
            return None
        sides = metadata[KEY]["inputs"], metadata[KEY]["outputs"]
        return cls(*([Placement(*port) for port in ports] for ports in sides))

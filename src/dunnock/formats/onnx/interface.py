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
    merged: bool = False  # The two are one axis, the first.

    def order(self, rank: int) -> list[int]:
        """The file's axis for each of the model's `rank`, but for a batch that the file lacks."""
        rows = [axis for axis in (self.batch, self.time) if axis is not None]
        return [*rows, *(axis for axis in range(rank) if axis not in rows)]


@dataclass(frozen=True)
class Interface:
    inputs: Sequence[Placement]
    outputs: Sequence[Placement]

    def as_metadata(self) -> dict[str, Any]:
        return {KEY: {side: [*map(list, ports)] for side, ports in vars(self).items()}}

    @classmethod
    def of(cls, metadata: Mapping[str, Any], inputs: int, outputs: int) -> Interface | None:
        """The one in a model's metadata, if it has one for this many inputs and outputs."""
        sides = [metadata.get(KEY, {}).get(side, ()) for side in ("inputs", "outputs")]
        if [*map(len, sides)] != [inputs, outputs]:
            return None
        return cls(*([Placement(*port) for port in ports] for ports in sides))

"""What ONNX's graph can't say, kept in metadata so that a model survives a round trip.

`Interface` goes in an imported model, and `Notes` in an exported file. The notes may hold our own
graph too: ONNX has no ragged batch, so an export spells sequences out in padding and masks, which
no importer can be sure to recognise. If the file's nodes are unchanged, that original graph is
loaded instead, with the weights that the file now has.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dunnock.formats import native
from dunnock.formats.serialize import decode
from dunnock.graph.types import Array, require
from dunnock.network.blueprint import Record

# For each weight: the tensor that holds it, and the order in which that has its axes.
Places = Mapping[str, tuple[str, Sequence[int]]]
KEY = "onnx_interface"  # In a model's metadata.


class Placement(NamedTuple):
    """Where the file has the axes that a model has first. Without a batch, it has one sample."""

    name: str
    batch: int | None
    time: int | None
    # In the file, the axis `first_merged` and the `merged` that follow it are one.
    merged: int = 0
    first_merged: int = 0

    def order(self, rank: int) -> list[int]:
        """The file's axis for each of the model's `rank`, but for a batch that the file lacks."""
        rows = [axis for axis in (self.batch, self.time) if axis is not None]
        return [*rows, *(axis for axis in range(rank) if axis not in rows)]


@dataclass(frozen=True)
class Interface:
    """The names and axes of an imported file's inputs and outputs, which its export restores."""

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


@dataclass
class Notes:
    named_inputs: bool = False
    outputs: Any = 0  # As in a blueprint.
    lengths: dict[str, str] = field(default_factory=dict)  # Length input -> sequence input.
    output_lengths: list[str] = field(default_factory=list)
    shortest: int = 1  # The graph pads a time axis to this, so that every window fits.
    frozen: list[str] = field(default_factory=list)
    original: dict[str, Any] = field(default_factory=dict)  # From `describe_original`.
    metadata: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Notes:
        given, defaults = json.loads(text), vars(cls())
        require(isinstance(given, dict), "Its dunnock metadata is damaged.")
        notes = cls(**{name: given.get(name, default) for name, default in defaults.items()})
        require(
            all(type(vars(notes)[n]) is type(defaults[n]) for n in set(defaults) - {"outputs"})
            and all(isinstance(name, str) for name in notes.lengths.values())
            and 0 < notes.shortest < 2**30,
            "Its dunnock metadata is damaged.",
        )
        return notes

    def text(self) -> str:
        return json.dumps(dataclasses.asdict(self))


def describe_original(record: Record, graph: Any, places: Places) -> dict[str, Any]:
    model = native.describe(dataclasses.replace(record, metadata={}))
    return {"model": model, "places": places, "digest": _digest(graph, places)}


def restore_original(
    original: Mapping[str, Any], graph: Any, read: Callable[[str], Array]
) -> Record | None:
    """The model that was exported, unless its nodes have been changed since."""
    kind = tuple[str, tuple[int, ...]]
    places = {name: decode(place, kind) for name, place in original["places"].items()}
    stored = {tensor.name for tensor in graph.initializer}
    if (
        original["digest"] != _digest(graph, places)
        or not {n for n, _ in places.values()} <= stored
    ):
        return None
    arrays = {
        name: read(held).transpose(np.argsort(order)) for name, (held, order) in places.items()
    }
    return native.from_description(original["model"], arrays)


def _digest(graph: Any, places: Places) -> str:
    weights = {name for name, _ in places.values()}
    others = [tensor for tensor in graph.initializer if tensor.name not in weights]
    digest = hashlib.sha256()
    for message in (*graph.input, *graph.output, *graph.node, *others):
        digest.update(message.SerializeToString(deterministic=True))
    return digest.hexdigest()

"""A model in our own format, which holds the graph beside the weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dunnock.formats.archive import read_archive, write_archive
from dunnock.formats.serialize import decode, encode
from dunnock.formats.versions import version_needed
from dunnock.graph.node import Graph
from dunnock.graph.types import Array, require
from dunnock.network.blueprint import Blueprint, LayerOutput, Record, Weight, as_tuples
from dunnock.network.names import numbered, places
from dunnock.ops.random import random_seed
from dunnock.system.files import PathLike


def write(path: PathLike, record: Record) -> None:
    description = describe(record)
    version = version_needed(record.blueprint.graph, description["graph"])
    write_archive(path, "model", description, record.values, version=version)


def read(path: PathLike) -> Record:
    with read_archive(path, "model") as (description, arrays):
        return from_description(description, arrays)


def describe(record: Record) -> dict[str, Any]:
    blueprint = record.blueprint
    balanced = [layer.name for layer in blueprint.layers if layer.balanced]
    return {
        "graph": encode(blueprint.graph),
        "dtype": blueprint.dtype,
        "inputs": encode(blueprint.inputs),
        "outputs": blueprint.outputs,
        "weights": [[weight.name, weight.trainable] for weight in blueprint.weights],
        **({"made": made} if (made := places(blueprint.weight_nodes)) else {}),
        "layers": [[layer.name, layer.kind] for layer in blueprint.layers],
        **({"balanced": balanced} if balanced else {}),
        "seed": record.seed,
        "metadata": dict(record.metadata),
    }


def from_description(description: Mapping[str, Any], arrays: Mapping[str, Array]) -> Record:
    weights = decode(description["weights"], tuple[tuple[str, bool], ...])
    layers = decode(description["layers"], tuple[tuple[str, str], ...])
    balanced = decode(description.get("balanced", []), tuple[str, ...])
    made = {name: decode(n, int) for name, n in dict(description.get("made", {})).items()}
    blueprint = Blueprint(
        decode(description["graph"], Graph),
        decode(description["dtype"], str),
        decode(description["inputs"], tuple[str, ...] | None),
        as_tuples(description["outputs"]),
        tuple(Weight(numbered(name, made.get(name)), trainable) for name, trainable in weights),
        tuple(LayerOutput(name, kind, name in balanced) for name, kind in layers),
    )
    types = {name: node.dtype for name, node in blueprint.weight_nodes.items()}
    require(
        all(array.dtype == types.get(name, blueprint.dtype) for name, array in arrays.items()),
        f"Its weights aren't all {blueprint.dtype}.",
    )
    require(isinstance(description["metadata"], dict), "Its metadata isn't a dict.")
    seed = random_seed(decode(description["seed"], int))
    return Record(blueprint, arrays, seed, description["metadata"])

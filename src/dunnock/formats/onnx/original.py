"""Our own graph, carried in an export beside ONNX's nodes.

ONNX has no ragged batch, so an export spells sequences out in padding and masks, and no importer
can be sure to recognise them all. If the nodes are as they were written, the original is used
instead, with the weights that the file now has.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.formats import native
from dunnock.formats.serialize import decode
from dunnock.graph.node import Graph, ancestors
from dunnock.graph.types import Array
from dunnock.network.blueprint import Record
from dunnock.ops import control

# For each weight: the tensor that holds it, and the order in which that has its axes.
Places = Mapping[str, tuple[str, Sequence[int]]]


def in_evaluation(record: Record) -> Record:
    """The record without its training mode, and without the weights and layers only that needs."""
    blueprint = record.blueprint
    graph = Graph(blueprint.graph.inputs, blueprint.graph.outputs)
    graph = control.bind(graph, training=False, key=control.Key()())
    inputs, outputs = len(blueprint.input_nodes), len(blueprint.output_nodes)
    needed = set(ancestors(graph.outputs[:outputs]))
    weights = {
        w: n for w, n in zip(blueprint.weights, graph.inputs[inputs:], strict=True) if n in needed
    }
    layers = {
        y: n for y, n in zip(blueprint.layers, graph.outputs[outputs:], strict=True) if n in needed
    }
    kept = Graph(
        (*graph.inputs[:inputs], *weights.values()), (*graph.outputs[:outputs], *layers.values())
    )
    return dataclasses.replace(
        record,
        blueprint=dataclasses.replace(
            blueprint, graph=kept, weights=(*weights,), layers=(*layers,)
        ),
        values={weight.name: record.values[weight.name] for weight in weights},
    )


def describe(record: Record, graph: Any, places: Places) -> dict[str, Any]:
    model = native.describe(dataclasses.replace(record, metadata={}))
    return {"model": model, "places": places, "digest": _digest(graph, places)}


def restore(original: Mapping[str, Any], graph: Any, read: Callable[[str], Array]) -> Record | None:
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

"""The values and weights of an import as a model's record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dunnock.formats.importing.calls import Context
from dunnock.formats.importing.values import MAXIMUM_TENSOR
from dunnock.graph.node import Graph
from dunnock.graph.types import require
from dunnock.network.blueprint import Blueprint, LayerOutput, Record, Weight
from dunnock.ops.primitive import View
from dunnock.ops.tensor import Tensor


def record_of(
    context: Context,
    inputs: Sequence[Tensor],
    names: tuple[str, ...] | None,
    outputs: Sequence[Tensor],
    nesting: Any,
    metadata: Mapping[str, Any],
) -> Record:
    """`names` and `nesting` are a blueprint's `inputs` and `outputs`."""
    weights, layers = context.weights, context.layers
    updated = [(w.value.tensor, w.updated) for w in weights.values() if w.updated is not None]
    graph = Graph(
        tuple(x.node for x in (*inputs, *(w.value.tensor for w in weights.values()))),
        tuple(y.node for y in (*outputs, *(y for _, y in layers.values()))),
        tuple((old.node, new.node) for old, new in updated),
    )
    require_small(graph)
    blueprint = Blueprint(
        graph,
        context.dtype,
        names,
        nesting,
        tuple(Weight(name, weight.trainable) for name, weight in weights.items()),
        tuple(LayerOutput(name, kind) for name, (kind, _) in layers.items()),
    )
    return Record(blueprint, {name: w.array for name, w in weights.items()}, metadata=metadata)


def require_small(graph: Graph) -> None:
    for node in graph.nodes:  # Such as the padding inside a pool, whose result is small.
        small = isinstance(node.op, View) or node.type.row_size <= MAXIMUM_TENSOR
        require(small, f"It needs a tensor of shape {node.shape}, which is too large.")

"""A blueprint as tensor code again, on other inputs and weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph import tree
from dunnock.graph.node import Graph, Node, ancestors
from dunnock.graph.rewrite import rebuild, rewrite, substitute
from dunnock.graph.types import FLOATS, BatchSize, Samples, ShapeError, Steps, require
from dunnock.graph.verify import uses_batch_size
from dunnock.network.blueprint import Blueprint, LayerOutput
from dunnock.network.row_groups import row_groups
from dunnock.network.scaling import normalised_outputs
from dunnock.ops import control, random, scope, sequences, shapes
from dunnock.ops.loop_rewrites import graph_with_rows, node_with_rows
from dunnock.ops.products import allow_bfloat16
from dunnock.ops.tensor import Tensor

NAMED = "Named"  # The kind of layer that `dn.named` lists.


@dataclass(frozen=True)
class Applied:
    output: Any
    normalised: Any  # The output before any scaling to the user's units: what a loss sees.
    layers: dict[str, Tensor]
    updates: dict[str, Tensor]


def apply_network(
    blueprint: Blueprint,
    inputs: Sequence[Tensor],
    weights: Mapping[str, Tensor],
    *,
    training: bool | None,
    edits: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
) -> Applied:
    """The network on other tensors, in one mode or, with `training=None`, in both.

    The inputs may have any kind of rows. `edits` change the outputs of the layers that they name.
    """
    inputs, graph = _match_rows(blueprint, inputs)
    training = False if scope.current().frozen else training
    # With a key from this call site, two uses of one network draw different numbers.
    graph = control.bind(graph, training=training, key=random.site_key())
    graph = rewrite(graph, allow_bfloat16) if blueprint.precision == "bfloat16" else graph
    given = [x.node for x in inputs] + [weights[weight.name].node for weight in blueprint.weights]
    known = dict(zip(graph.inputs, given, strict=True))

    count, edits = len(blueprint.output_nodes), edits or {}
    layers = dict(zip(blueprint.layer_nodes, graph.outputs[count:], strict=True))
    for name in edits:
        blueprint.layer(name)  # Raises if there is no such layer.
    for layer in blueprint.layers:
        if layer.name in edits:
            _edit(layer, layers[layer.name], edits[layer.name], graph.outputs[:count], known)
    roots = [*graph.outputs, *(value for _, value in graph.updates)]
    results = iter(map(Tensor, substitute(roots, known)))
    weight_names = dict(zip(graph.inputs[len(inputs) :], blueprint.weight_nodes, strict=True))
    outputs = [next(results) for _ in range(count)]
    activations = {name: next(results) for name in layers}
    return Applied(
        tree.refill(blueprint.outputs, outputs),
        tree.refill(blueprint.outputs, normalised_outputs(blueprint, outputs, activations)),
        activations,
        {weight_names[leaf]: next(results) for leaf, _ in graph.updates},
    )


def _edit(
    layer: LayerOutput,
    node: Node,
    edit: Callable[[Tensor], Tensor],
    outputs: Sequence[Node],
    known: dict[Node, Node],
) -> None:
    """Add to `known` the edited value of a layer's `node`, and of what later layers read."""
    read = node.inputs[0] if layer.balanced else node
    if layer.kind == NAMED and read not in ancestors(outputs):
        raise ValueError(
            f"Changing {layer.name!r} would have no effect: it is inside a cell, or the network "
            "doesn't use the tensor that dn.named returned."
        )
    edited = edit(Tensor(*substitute([node], known)))
    known[node] = edited.node
    if layer.balanced:
        known[read] = (edited * Tensor(node.inputs[1])).node


def _match_rows(blueprint: Blueprint, given: Sequence[Tensor]) -> tuple[list[Tensor], Graph]:
    """The inputs as the network takes them, and its graph with their kinds of rows."""
    given = [
        sequences.as_sequences(x)
        if isinstance(node.rows, Steps) and x.ndim > len(node.shape)
        else x
        for node, x in zip(blueprint.input_nodes, given, strict=True)
    ]
    pairs = dict(zip(blueprint.input_nodes, given, strict=True))
    for node, x in pairs.items():
        if x.shape[1:] != node.shape[1:] or not x.shape:
            raise ShapeError(f"The model takes a tensor of shape {node.shape}, not {x.shape}.")
    graph = blueprint.graph
    if _samples(pairs) is None:
        graph = _with_rows_by_group(graph, pairs)
    else:
        rows = _rows_for(graph, graph.nodes, pairs)
        graph = graph if all(a == b for a, b in rows.items()) else graph_with_rows(graph, rows)
    inputs = []
    for node, x in zip(graph.inputs, given, strict=False):
        shapes.common_extent([node.shape[0], x.shape[0]])  # Raises if two layouts must be one.
        inputs.append(_as_declared(shapes.with_leading(x, node.shape[0]), node.dtype))
    return inputs, graph


def _as_declared(x: Tensor, dtype: str) -> Tensor:
    """An id that the cast would change is refused, as it is by `predict`."""
    if dtype not in FLOATS and not np.can_cast(x.dtype, dtype):
        message = f"The model's input {{}} is not a whole number that fits {dtype}"
        x = control.check(x, x.astype(dtype) == x, message)
    return x.astype(dtype)


def _samples(inputs: Mapping[Node, Tensor]) -> Any:
    """What stands for the samples in all these inputs, or `None` if they disagree."""
    return shapes.common_extent(
        sequences.layout_of(x, "The model").samples if isinstance(node.rows, Steps) else x.shape[0]
        for node, x in inputs.items()
    )


def _rows_for(graph: Graph, nodes: Iterable[Node], inputs: Mapping[Node, Tensor]) -> dict[Any, Any]:
    """For each kind of rows among some nodes, the kind that it has when given these inputs."""
    if (samples := _samples(inputs)) is None:
        raise ShapeError(
            f"The model's inputs have different rows: {[x.shape for x in inputs.values()]}. They "
            "can only if the network neither combines them row by row nor counts its samples."
        )
    rows: dict[Any, Any] = {}
    for node, x in inputs.items():
        if isinstance(node.rows, Steps) and not node.rows.resizes:
            rows.setdefault(node.rows, x.rows)
    if any(isinstance(node.rows, Steps) for node in nodes):
        require(not isinstance(samples, Steps), "A model with sequences can't run on each step.")
        samples = Samples(samples) if isinstance(samples, int) else samples
    rows[Samples()] = samples
    if uses_batch_size(graph):
        require(
            not isinstance(samples, Steps), "A model that mixes samples can't run on each step."
        )
        rows[BatchSize()] = (
            scope.current().batch_size(samples) if isinstance(samples, Samples) else samples
        )
    return rows


def _with_rows_by_group(graph: Graph, inputs: Mapping[Node, Tensor]) -> Graph:
    """The graph for inputs with different numbers of samples, such as a PINN's sets of points."""
    rows_of: dict[Node, dict[Any, Any]] = {}
    for group in row_groups(graph):
        own = {node: x for node, x in inputs.items() if node in group}
        rows_of |= dict.fromkeys(group, _rows_for(graph, group, own))
    return rebuild(
        graph, lambda node, operands: node_with_rows(node, operands, rows_of.get(node, {}))
    )

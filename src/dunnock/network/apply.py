"""A blueprint as tensor code again, on other inputs and weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dunnock.graph import tree
from dunnock.graph.node import Graph, Node, ancestors
from dunnock.graph.rewrite import rewrite, substitute, with_rows
from dunnock.graph.types import BatchSize, Rows, Samples, ShapeError, Steps, require
from dunnock.graph.verify import uses_batch_size
from dunnock.network.blueprint import Blueprint, LayerOutput
from dunnock.network.scaling import normalised_outputs
from dunnock.ops import control, random, scope, sequences, shapes
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.leaves import Constant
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
        blueprint.layer(name)
        if LayerOutput(name, NAMED) in blueprint.layers and layers[name] not in ancestors(
            graph.outputs[:count]
        ):
            raise ValueError(
                f"Changing {name!r} would have no effect: it is inside a cell, or the network "
                "doesn't use the tensor that dn.named returned."
            )
    for name, node in layers.items():
        if name in edits:
            edited = edits[name](Tensor(*substitute([node], known)))
            known[node] = edited.node
            if blueprint.is_quantized and _is_balanced(node, graph):
                balanced, factors = node.inputs
                known[balanced] = (edited * Tensor(*substitute([factors], known))).node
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


def _is_balanced(layer: Node, graph: Graph) -> bool:
    """Whether the network goes on from this layer's value times the quantiser's channel factors."""
    if layer.op != Elementwise("divide") or graph.users[layer]:
        return False
    return isinstance(shapes.unbroadcast(layer.inputs[1]).op, Constant)


def _match_rows(blueprint: Blueprint, given: Sequence[Tensor]) -> tuple[list[Tensor], Graph]:
    """The inputs as the network takes them, and its graph with their kinds of rows."""
    given = [
        sequences.as_sequences(x)
        if isinstance(node.rows, Steps) and x.ndim > len(node.shape)
        else x
        for node, x in zip(blueprint.input_nodes, given, strict=True)
    ]
    rows: dict[Any, Any] = {}
    leading: list[Rows | int] = []
    for node, x in zip(blueprint.input_nodes, given, strict=True):
        if x.shape[1:] != node.shape[1:] or not x.shape:
            raise ShapeError(f"The model takes a tensor of shape {node.shape}, not {x.shape}.")
        if isinstance(node.rows, Steps):
            layout = sequences.layout_of(x, "The model")
            leading.append(layout.samples)
            if not node.rows.resizes:
                rows.setdefault(node.rows, layout)
        else:
            leading.append(x.shape[0])
    samples = shapes.common_extent(leading)
    require(samples is not None, f"The model's inputs have different rows: {leading}.")
    if blueprint.has_steps:
        require(not isinstance(samples, Steps), "A model with sequences can't run on each step.")
        samples = Samples(samples) if isinstance(samples, int) else samples
    rows[Samples()] = samples
    if uses_batch_size(blueprint.graph):
        require(
            not isinstance(samples, Steps), "A model that mixes samples can't run on each step."
        )
        rows[BatchSize()] = (
            scope.current().batch_size(samples) if isinstance(samples, Samples) else samples
        )

    unchanged = all(old == new for old, new in rows.items())
    graph = blueprint.graph if unchanged else with_rows(blueprint.graph, rows)
    inputs = []
    for node, x in zip(graph.inputs, given, strict=False):
        shapes.common_extent([node.shape[0], x.shape[0]])  # Raises if two layouts must be one.
        inputs.append(shapes.with_leading(x, node.shape[0]).astype(node.dtype))
    return inputs, graph

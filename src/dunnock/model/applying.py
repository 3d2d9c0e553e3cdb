"""`Model.apply`: the network as tensor code, on weights that the caller holds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from dunnock.data.fields import Shared
from dunnock.graph import tree
from dunnock.graph.types import Steps
from dunnock.model.inputs import given_tensors, in_order
from dunnock.model.weights import require_same_layers
from dunnock.network.apply import apply_network
from dunnock.network.blueprint import Blueprint
from dunnock.ops import arithmetic, leaves, sequences, shapes
from dunnock.ops.tensor import Tensor
from dunnock.runtime.variables import Variables


def applied(
    blueprint: Blueprint, own: Variables, weights: Mapping[str, Any], x: Any, *, training: bool
) -> Any:
    """The outputs and, in training, the new running statistics. `own` fills in missing weights."""
    blueprint.require_float("run on other weights")
    if not isinstance(weights, Mapping):
        raise TypeError(f"The weights are a dict by name, as get_weights gives, not {weights!r}.")
    given = {name: leaves.asarray(value, blueprint.dtype) for name, value in weights.items()}
    own.require_shapes(given)
    require_same_layers(own.arrays, weights)
    for weight in blueprint.weights:
        if weight.name in given and not weight.trainable:
            given[weight.name] = arithmetic.stop_gradient(given[weight.name])

    values = (v.array if isinstance(v, Shared) else v for v in in_order(x, blueprint.input_names))
    inputs = given_tensors(blueprint, [*values], {})
    is_fixed, axes = not any(each.rows for each in inputs), _batch_axes(blueprint, inputs)
    if axes is not None:
        inputs = [each.reshape(math.prod(axes), *each.shape[len(axes) :]) for each in inputs]
    result = apply_network(blueprint, inputs, own.tensors | given, training=training)

    outputs = []
    for node, y in zip(blueprint.output_nodes, tree.leaves(result.output), strict=True):
        y = _without_rows(y) if is_fixed else y
        outputs.append(y.reshape((*axes, *y.shape[1:])) if node.rows and axes is not None else y)
    output = tree.refill(result.output, outputs)
    return (output, result.updates) if training else output


def _batch_axes(blueprint: Blueprint, inputs: list[Tensor]) -> tuple[int, ...] | None:
    """The fixed axes that every input has before a sample's own. One sample has none."""
    found = set()
    for node, x in zip(blueprint.input_nodes, inputs, strict=True):
        count = x.ndim - len(node.type.row_shape) - isinstance(node.rows, Steps)
        if x.rows or count < 0 or x.shape[x.ndim - len(node.shape) + 1 :] != node.shape[1:]:
            return None
        found.add(x.shape[:count])
    return found.pop() if len(found) == 1 else None


def _without_rows(y: Tensor) -> Tensor:
    """An output of a network with sequences, in a fixed shape as its inputs were."""
    if isinstance(y.rows, Steps) and isinstance(y.rows.source, int):
        y = sequences.padded(y, y.rows.length(y.rows.source))
    return shapes.whole_batch(y)

"""The gradient of `sum(dy * output)`, with respect to a model's inputs and its weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dunnock.autodiff.modes import gradients, independent
from dunnock.data.fields import Field
from dunnock.graph import tree
from dunnock.graph.types import ShapeError
from dunnock.model.inference import Inference
from dunnock.network.apply import apply_network
from dunnock.network.scaling import ports
from dunnock.ops import leaves, shapes
from dunnock.ops.tensor import Tensor
from dunnock.runtime.function import Function
from dunnock.runtime.variant import Signature, Traced


def pullback(inference: Inference, *, with_weights: bool) -> Function:
    """A function of `(x, dy)` that gives `dx`, or `(dx, the weights' flat gradient)`.

    An output whose `dy` is `None`, or left out of a dict, adds nothing.
    """
    blueprint, count = inference.blueprint, len(inference.fields)
    fields = [Field.like(f"dy of {y}", y.node.type) for y in ports(blueprint, "output")]

    def describe(x: Any, dy: Any) -> tuple[Signature, list[Any]]:
        blueprint.require_float("give gradients")
        given = _by_number(blueprint.outputs, dy)
        if not given:
            raise ValueError("backward needs a dy for at least one output.")
        signature = Signature((*inference.fields, *(fields[n] for n in given)), tuple(given))
        return signature, [*inference.in_order(x), *given.values()]

    def body(numbers: tuple[int, ...], *tensors: Tensor) -> Traced:
        inputs, live = [independent(x) for x in tensors[:count]], inference.weights.tensors
        weights = {w.name: independent(live[w.name]) for w in blueprint.weights if w.trainable}
        output = apply_network(blueprint, inputs, live | weights, training=False).output
        pairs = zip(numbers, tensors[count:], strict=True)
        total = sum((tree.leaves(output)[number] * dy).sum() for number, dy in pairs)
        found = gradients(leaves.asarray(total, blueprint.dtype), [*inputs, *weights.values()])
        dx = [gradient if gradient.is_float else None for gradient in found[:count]]
        named = dict(zip(blueprint.inputs, dx, strict=True)) if blueprint.inputs else dx[0]
        results = (named, flattened(found[count:], blueprint.dtype)) if with_weights else named
        return Traced(results, key=inference.draws.latest_key)

    return inference.function(describe, body)


def _by_number(outputs: Any, dy: Any) -> dict[int, Any]:
    """The parts of `dy`, which is nested as the outputs are, by the number of their output."""
    if dy is None or outputs is None:
        return {}
    if isinstance(outputs, int):
        return {outputs: dy}
    if isinstance(outputs, dict) and isinstance(dy, dict) and dy.keys() <= outputs.keys():
        pairs = [(item, dy.get(key)) for key, item in outputs.items()]
    elif isinstance(outputs, tuple) and isinstance(dy, tuple | list) and len(dy) == len(outputs):
        pairs = list(zip(outputs, dy, strict=True))
    else:
        wanted = f"a dict of {list(outputs)}" if isinstance(outputs, dict) else len(outputs)
        raise ShapeError(f"dy must be nested as the outputs are, and they are {wanted}.")
    return {number: part for pair in pairs for number, part in _by_number(*pair).items()}


def flattened(tensors: Sequence[Tensor], dtype: str) -> Tensor:
    """A tensor for each weight, as one vector in the order of `Model.get_flat`."""
    return shapes.concatenate([x.reshape(-1) for x in tensors] or [leaves.zeros(0, dtype)])

"""A model's derivatives: the gradient of `sum(dy * output)`, and the rows of its Jacobian."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dunnock.autodiff.batching import batched
from dunnock.autodiff.modes import gradients, independent, reverse
from dunnock.data.fields import Field
from dunnock.graph import tree
from dunnock.graph.types import ShapeError, Steps, Type
from dunnock.model.inference import Inference
from dunnock.network.apply import apply_network
from dunnock.network.scaling import ports
from dunnock.ops import leaves, sequences, shapes
from dunnock.ops.loop import stacked_shape
from dunnock.ops.primitive import or_zeros
from dunnock.ops.tensor import Tensor
from dunnock.runtime.function import Function
from dunnock.runtime.variant import Signature, Traced

_MOST_ROWS = 16  # Of a Jacobian, in one call. Each takes the memory of a backward pass.


def pullback(inference: Inference) -> Function:
    """A function of `(x, dy)` that gives `(dx, the weights' flat gradient)`.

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
        results = named, flattened(found[count:], blueprint.dtype)
        return Traced(results, key=inference.draws.latest_key)

    return inference.function(describe, body)


def jacobian_rows(inference: Inference) -> Function:
    """A function of `(x, an output's number, first)` that gives rows of each sample's Jacobian.

    They are for that output's values from `first` on, and lie on axis 1 of an array for each float
    input. Samples are independent, so one backward pass gives the same row for all of them.
    """
    fields = (*inference.fields, Field("the first row", Type("int32", ())))

    def describe(x: Any, number: int, first: int) -> tuple[Signature, list[Any]]:
        inference.blueprint.require_float("give gradients")
        return Signature(fields, int(number)), [*inference.in_order(x), first]

    def body(number: int, *tensors: Tensor) -> Traced:
        inputs, first = [*map(independent, tensors[:-1])], tensors[-1]
        y = tree.leaves(inference.apply(inputs).output)[number]
        floats = [x for x in inputs if x.is_float]
        size, places = y.type.row_size, leaves.iota(y.type.row_size)
        count = math.ceil(size / math.ceil(size / _MOST_ROWS))
        if isinstance(y.rows, Steps):
            count, places = _MOST_ROWS, places + sequences.times(y)[:, None, None] * size
        chosen = first + leaves.iota(count)[:, None]
        basis = shapes.broadcast_to(places == chosen, (y.rows, count, size))
        seed = leaves.placeholder(y.type)
        pulled = [*map(or_zeros, reverse([y], floats, [seed if y.is_float else None]), floats)]
        seeds = basis.astype(y.dtype).reshape(stacked_shape(y, count))
        return Traced(batched(pulled, {seed.node: seeds}, count), key=inference.draws.latest_key)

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

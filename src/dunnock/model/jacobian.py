"""The Jacobian of each sample's outputs with respect to its inputs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dunnock.data.fields import Data
from dunnock.data.ragged import Ragged
from dunnock.graph import tree
from dunnock.graph.types import FLOATS, Array
from dunnock.model.model import Model


def input_jacobian(model: Model, x: Any) -> Any:
    """Each sample's Jacobian in evaluation mode: `(batch, *output shape, *input shape)`.

    Where the input or the output is a sequence, its shape starts with that sample's time, and the
    result is a list with an array for each sample. Named outputs give a dict of results, and named
    inputs a dict inside that, with the float inputs only.
    """
    inference = model.internals.inference
    names = model.internals.blueprint.input_names
    floats = [n for n, field in enumerate(inference.fields) if field.type.dtype in FLOATS]
    if not floats:
        raise ValueError("A Jacobian needs a float input, and this model takes only ids.")
    if inference.mixes_samples or not all(y.rows for y in model.internals.blueprint.output_nodes):
        raise ValueError("A sample has no Jacobian of its own here: the network combines samples.")
    inputs = [f.read(each) for f, each in zip(inference.fields, inference.in_order(x), strict=True)]
    given = inputs[0] if names == [None] else dict(zip(names, inputs, strict=True))
    nesting = inference.blueprint.outputs

    def of_output(index: int, output: Data) -> Any:
        rows = [
            np.empty((_sizes(output).max(initial=0), *_values(inputs[n]).shape), model.dtype)
            for n in floats
        ]
        # Samples are independent, so one pass gives the same row of every sample's Jacobian.
        for element in range(len(rows[0])):
            chosen = {index: _one_hot(output, element)}
            dx = model.internals.input_gradient.whole(given, tree.map(chosen.get, nesting))
            for found, gradient in zip(rows, tree.leaves(dx), strict=True):
                found[element] = _values(gradient)
        pairs = zip(floats, rows, strict=True)
        named = {names[n]: _by_sample(found, output, inputs[n]) for n, found in pairs}
        return named.get(None, named)

    with inference.lock:  # Every pass must see the same weights.
        outputs = model.predict(x)
        return tree.refill(outputs, [of_output(*each) for each in enumerate(tree.leaves(outputs))])


def _values(data: Data) -> Array:
    return data.values if isinstance(data, Ragged) else np.asarray(data)


def _sizes(data: Data) -> Array:
    """The number of values in each sample."""
    rows = data.lengths if isinstance(data, Ragged) else np.ones(len(data), int)
    return rows * math.prod(_values(data).shape[1:])


def _one_hot(like: Data, element: int) -> Data:
    """A one at `element` of each sample that is large enough, and zeros elsewhere."""
    values, sizes = np.zeros_like(_values(like)), _sizes(like)
    values.flat[(sizes.cumsum() - sizes)[sizes > element] + element] = 1
    return Ragged.from_values(values, like.lengths) if isinstance(like, Ragged) else values


def _by_sample(rows: Array, output: Data, x: Data) -> Array | list[Array]:
    """From `(output element, the input's rows, ...)` to a Jacobian for each sample."""
    if not isinstance(output, Ragged) and not isinstance(x, Ragged):
        return rows.swapaxes(0, 1).reshape(output.shape + x.shape[1:]).copy()
    sizes = _sizes(x)
    flat = rows.reshape(len(rows), sizes.sum())
    return [
        flat[: y.size, stop - each.size : stop].reshape(y.shape + each.shape).copy()
        for y, each, stop in zip(output, x, sizes.cumsum(), strict=True)
    ]

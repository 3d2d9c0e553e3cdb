"""The Jacobian of each sample's outputs with respect to its inputs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dunnock.data.fields import Data
from dunnock.data.ragged import Ragged, values_of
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

    def of_output(number: int, output: Data) -> Any:
        longest = output.lengths.max(initial=0) if isinstance(output, Ragged) else 1
        size = longest * math.prod(values_of(output).shape[1:])

        def block(first: int) -> list[Array]:
            return [*map(values_of, model.internals.jacobian_rows.whole(given, number, first))]

        blocks = [block(0)]
        count = blocks[0][0].shape[1]
        blocks += map(block, range(count, size, count))
        named = {
            names[n]: _by_sample(np.concatenate(rows, 1)[:, :size], output, inputs[n])
            for n, *rows in zip(floats, *blocks, strict=True)
        }
        return named.get(None, named)

    with inference.lock:  # Every pass must see the same weights.
        outputs = model.predict(x)
        return tree.refill(outputs, [of_output(*each) for each in enumerate(tree.leaves(outputs))])


def _by_sample(rows: Array, output: Data, x: Data) -> Array | list[Array]:
    """From `(the input's rows, the output's values, ...)` to a Jacobian for each sample."""
    if not isinstance(output, Ragged) and not isinstance(x, Ragged):
        return rows.reshape(output.shape + x.shape[1:])
    samples: Any = rows
    if isinstance(x, Ragged):
        samples = (each.swapaxes(0, 1) for each in Ragged.from_values(rows, x.lengths))
    return [
        found[: y.size].reshape(y.shape + each.shape).copy()
        for found, y, each in zip(samples, output, x, strict=True)
    ]

"""The network for a table. It takes values in their own units, and gives them so."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock import nn
from dunnock.data.moments import Moments
from dunnock.graph.types import Array
from dunnock.model.inputs import Input
from dunnock.model.model import Model
from dunnock.ops.activations import relu
from dunnock.ops.shapes import concatenate
from dunnock.ops.tensor import Tensor
from dunnock.tables.inputs import Identity
from dunnock.tables.recipe import Recipe
from dunnock.tables.schema import Schema, places

_EMBEDDING_SIZE = 16


class Embedded(nn.Layer):
    """The features, with a learned vector in place of each id."""

    def __init__(self, counts: dict[int, int], *, name: str) -> None:
        super().__init__(name=name)
        self.feature = {
            place: nn.Embedding(count, _EMBEDDING_SIZE, init=nn.init.normal(0.05))
            for place, count in counts.items()
        }

    def forward(self, x: Tensor) -> Tensor:
        parts = [embed(x[:, place].astype("int32")) for place, embed in self.feature.items()]
        starts, stops = [0, *(place + 1 for place in self.feature)], [*self.feature, x.shape[1]]
        parts += [x[:, a:b] for a, b in zip(starts, stops, strict=True) if a < b]
        return concatenate(parts, axis=1)


def build(schema: Schema, x: Array, recipe: Recipe, seed: int) -> Model:
    # Indicators stay 0 or 1: standardised, a rare one would be huge.
    measured, counts = np.zeros(x.shape[1], bool), {}
    for each, place in places(schema.inputs):
        measured[place.start] = each.measured
        if isinstance(each, Identity):
            counts[place.start] = len(each.labels) + 2
    offset, scale = Moments(x).scaling()
    offset, scale = np.where(measured, offset, 0), np.where(measured, scale, 1)

    layers: list[Any] = [nn.Rescale(offset, scale, name="standardize")]
    layers += [Embedded(counts, name="embed")] if counts else []
    for number, width in enumerate(recipe.layers, 1):
        layers += [nn.Dense(width, name=f"hidden{number}"), relu]
        layers += [nn.Dropout(recipe.dropout, name=f"dropout{number}")] if recipe.dropout else []
    outputs = [target for target in schema.targets for _ in range(target.width)]
    layers.append(nn.Dense(len(outputs), name="head"))
    offsets, scales = [t.mean / t.spread for t in outputs], [t.spread for t in outputs]
    layers.append(nn.Rescale(offsets, scales, name="units"))
    return Model(nn.Sequential(*layers), Input(x.shape[1]), seed=seed)

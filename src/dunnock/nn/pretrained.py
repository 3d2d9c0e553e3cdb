"""A trained model as a layer of another network."""

from __future__ import annotations

import dataclasses
from typing import Any

from dunnock.formats.record import Blueprint, Record
from dunnock.graph.node import Graph, ancestors
from dunnock.nn import network
from dunnock.nn.inference import given_tensors
from dunnock.nn.layer import Layer
from dunnock.ops import scope


class Pretrained(Layer):
    """A copy of a model, in both modes, whose weights start from the model's values."""

    def __init__(self, record: Record, output: str | None, name: str | None) -> None:
        super().__init__(name=name)
        self._blueprint = record.blueprint if output is None else cut(record.blueprint, output)
        self._values = {w.name: record.values[w.name] for w in self._blueprint.weights}

    def forward(self, *inputs: Any, **named: Any) -> Any:
        blueprint, dtype = self._blueprint, scope.current().float_type
        blueprint = blueprint if blueprint.dtype == dtype else blueprint.with_dtype(dtype)
        weights = {
            w.name: self.weight(w.name, value.shape, value, w.trainable)
            for w, value in zip(blueprint.weights, self._values.values(), strict=True)
        }
        tensors = given_tensors(blueprint, inputs, named)
        applied = network.apply(blueprint, tensors, weights, training=None)
        for name, value in applied.updates.items():
            self.update(name, value)
        for layer in blueprint.layers:
            self._name_part(layer.name, layer.kind, applied.layers[layer.name])
        return applied.output


def cut(blueprint: Blueprint, layer: str) -> Blueprint:
    """The network that ends at `layer`, without the weights and layers that come after it."""
    network.require_layer(blueprint, layer)
    output, updates = blueprint.layer_nodes[layer], blueprint.graph.updates
    needed: set[Any] = set()
    # A running statistic that is needed needs whatever its update reads.
    while True:
        kept = tuple((leaf, value) for leaf, value in updates if leaf in needed)
        before, needed = needed, set(ancestors([output, *(value for _, value in kept)]))
        if needed == before:
            break
    weights = {name: node for name, node in blueprint.weight_nodes.items() if node in needed}
    layers = {name: node for name, node in blueprint.layer_nodes.items() if node in needed}
    return dataclasses.replace(
        blueprint,
        graph=Graph((*blueprint.input_nodes, *weights.values()), (output, *layers.values()), kept),
        outputs=0,
        weights=tuple(each for each in blueprint.weights if each.name in weights),
        layers=tuple(each for each in blueprint.layers if each.name in layers),
    )

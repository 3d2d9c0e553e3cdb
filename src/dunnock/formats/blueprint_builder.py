"""Builds the blueprint of a Caffe or KANN file, and limits the memory that a file can demand."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from dunnock.graph.node import Graph
from dunnock.graph.types import Type, require
from dunnock.network.blueprint import Blueprint, LayerOutput, Weight
from dunnock.ops import leaves
from dunnock.ops.elementwise import mark
from dunnock.ops.tensor import Tensor

MAXIMUM_SAMPLE = 2**24  # Values in one sample of any tensor.
MAXIMUM_TOTAL = 2**26  # And of all the layers together.


class BlueprintBuilder:
    """The weights and the named layer outputs of a network, in the order that they are met."""

    def __init__(self) -> None:
        self.weights: dict[str, Tensor] = {}
        self.layers: dict[str, tuple[str, Tensor]] = {}
        self._total = 0

    def count(self, size: int) -> None:
        """Add a layer's output to the total. Masks and random draws take memory in proportion."""
        self._total += size
        require(
            self._total <= MAXIMUM_TOTAL,
            f"The layers so far give over {MAXIMUM_TOTAL:,} values for each sample.",
        )

    def weight(self, name: str, shape: Sequence[int]) -> Tensor:
        if name not in self.weights:
            self.weights[name] = leaves.placeholder(Type("float32", tuple(shape)))
        known = self.weights[name].shape
        require(known == tuple(shape), f"The shared weight {name!r} is {known} and {shape}.")
        return self.weights[name]

    def layer(self, name: str, kind: str, output: Tensor) -> Tensor:
        """`output` as a node of its own, so that the layer can be inspected or replaced by name."""
        self.layers[name] = kind, mark(output)
        return self.layers[name][1]

    def blueprint(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Blueprint:
        """A lone input or output loses its name."""
        results = [*outputs.values(), *(y for _, y in self.layers.values())]
        given = [*inputs.values(), *self.weights.values()]
        return Blueprint(
            Graph(tuple(x.node for x in given), tuple(y.node for y in results)),
            "float32",
            tuple(inputs) if len(inputs) > 1 else None,
            {name: number for number, name in enumerate(outputs)} if len(outputs) > 1 else 0,
            tuple(Weight(name, True) for name in self.weights),
            tuple(LayerOutput(name, kind) for name, (kind, _) in self.layers.items()),
        )


def require_size(shape: Sequence[int]) -> None:
    require(
        min(shape, default=1) > 0 and math.prod(shape) <= MAXIMUM_SAMPLE,
        f"A sample has from 1 to {MAXIMUM_SAMPLE:,} values, so it can't be {tuple(shape)}.",
    )

"""A model as plain data."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dunnock.graph import tree
from dunnock.graph.node import Graph, Node, Op, Placeholder
from dunnock.graph.rewrite import inner_graphs, rebuild
from dunnock.graph.types import FLOATS, Array, Samples, Steps, require
from dunnock.graph.verify import verify
from dunnock.ops import leaves
from dunnock.ops.elementwise import Cast


@dataclass(frozen=True)
class Weight:
    name: str
    trainable: bool


@dataclass(frozen=True)
class LayerOutput:
    name: str
    kind: str


@dataclass(frozen=True)
class Blueprint:
    """A network without its values: the forward graph, with both modes, and its parts' names.

    The graph maps (*inputs, *weights) to (*outputs, *layer outputs). Its updates are the new values
    of the running statistics.
    """

    graph: Graph
    dtype: str
    inputs: tuple[str, ...] | None  # `None` is one input with no name.
    outputs: Any  # The output numbers, nested as the network returned its outputs.
    weights: tuple[Weight, ...]
    layers: tuple[LayerOutput, ...] = ()

    def __post_init__(self) -> None:
        verify(self.graph)
        count = len(self.graph.outputs) - len(self.layers)
        running = {self.weight_nodes.get(w.name) for w in self.weights if not w.trainable}
        require(
            self.dtype in FLOATS
            and len(self.input_nodes) == len(set(self.inputs or [""])) == len(self.inputs or [""])
            and len(self.weight_nodes) == len(self.weights)
            and count > 0
            and tree.leaves(self.outputs) == list(range(count))
            and all(isinstance(node.rows, Samples | Steps) for node in self.input_nodes)
            and all(not n.rows and n.dtype == self.dtype for n in self.weight_nodes.values())
            and all(leaf in running for leaf, _ in self.graph.updates),
            "The graph doesn't have the inputs, weights and outputs that are named for it.",
        )

    @property
    def input_nodes(self) -> tuple[Node, ...]:
        return self.graph.inputs[: max(len(self.graph.inputs) - len(self.weights), 0)]

    @property
    def weight_nodes(self) -> dict[str, Node]:
        nodes = self.graph.inputs[len(self.input_nodes) :]
        return {weight.name: node for weight, node in zip(self.weights, nodes, strict=False)}

    @property
    def output_nodes(self) -> tuple[Node, ...]:
        return self.graph.outputs[: len(self.graph.outputs) - len(self.layers)]

    @property
    def layer_nodes(self) -> dict[str, Node]:
        nodes = self.graph.outputs[len(self.output_nodes) :]
        return {layer.name: node for layer, node in zip(self.layers, nodes, strict=True)}

    def with_dtype(self, dtype: str) -> Blueprint:
        """The same network, computing in another float type."""
        if dtype not in FLOATS:
            raise ValueError(f"A model's dtype is 'float32' or 'float64', not {dtype!r}.")
        return dataclasses.replace(self, graph=_in_float_type(self.graph, dtype), dtype=dtype)


@dataclass(frozen=True)
class Record:
    blueprint: Blueprint
    values: Mapping[str, Array]
    seed: int | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        needed = {name: node.shape for name, node in self.blueprint.weight_nodes.items()}
        found = {name: value.shape for name, value in self.values.items()}
        wrong = sorted(name for name in needed | found if needed.get(name) != found.get(name))
        require(not wrong, f"These weights are missing, unused or of the wrong shape: {wrong}.")


def _in_float_type(graph: Graph, dtype: str) -> Graph:
    def converted(op: Op) -> Op:
        match op:
            case Placeholder(type) if type.dtype in FLOATS:
                return Placeholder(dataclasses.replace(type, dtype=dtype))
            case leaves.Constant(type) if type.dtype in FLOATS:
                return leaves.constant(op.array, dtype).node.op
            case Cast("float32" | "float64"):
                return Cast(dtype)
        bodies: Any = {key: _in_float_type(body, dtype) for key, body in inner_graphs(op).items()}
        return dataclasses.replace(op, **bodies)

    return rebuild(graph, lambda node, operands: Node(converted(node.op), *operands))

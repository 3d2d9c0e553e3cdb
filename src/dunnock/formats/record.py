"""A model as plain data."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dunnock.graph import tree
from dunnock.graph.node import Graph, Node, Op, Placeholder
from dunnock.graph.rewrite import inner_graphs, rebuild
from dunnock.graph.types import FLOATS, Array, Type, require, samples_of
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
        count, weights = len(self.graph.outputs) - len(self.layers), self.weight_nodes
        names = [""] if self.inputs is None else self.inputs
        numbers = tree.leaves(self.outputs)
        running = {weights.get(weight.name) for weight in self.weights if not weight.trainable}
        require(
            self.dtype in FLOATS
            and 0 < len(self.input_nodes) == len(set(names)) == len(names)
            and len(weights) == len(self.weights)
            and count > 0
            and len(self.layer_nodes) == len(self.layers)
            and numbers == list(range(count))
            and all(type(number) is int for number in numbers)
            and all(not node.rows and node.dtype == self.dtype for node in weights.values())
            and all(leaf in running for leaf, _ in self.graph.updates),
            "The graph doesn't have the inputs, weights and outputs that are named for it.",
        )
        for node in self.input_nodes:
            require(self._can_be_fed(node.type), f"A {self.dtype} model can't take a {node.type}.")

    def _can_be_fed(self, type: Type) -> bool:
        """Whether a `dn.Input` could have declared it: the caller alone sets the batch's sizes."""
        rows = type.rows
        return (
            rows is not None
            and samples_of(rows).count is None
            and type.row_size > 0
            and (type.dtype == self.dtype or type.dtype not in FLOATS)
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
    def output_names(self) -> list[str | None]:
        """Nested outputs go by their paths, such as "heads.0". A lone one has no name."""
        return list(_paths(self.outputs, None))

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


def _paths(nested: Any, path: str | None) -> Iterator[str | None]:
    if isinstance(nested, int):
        yield path
    elif nested is not None:
        for key, item in nested.items() if isinstance(nested, dict) else enumerate(nested):
            yield from _paths(item, str(key) if path is None else f"{path}.{key}")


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

"""A model as plain data: the blueprint of its network, and a record of that with the values."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dunnock.graph import tree
from dunnock.graph.lazy import cached_property
from dunnock.graph.node import Graph, Node, ancestors
from dunnock.graph.types import FLOATS, Array, Steps, Type, require, samples_of
from dunnock.graph.verify import verify
from dunnock.network.float_types import in_float_type
from dunnock.ops import leaves
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.quantization import is_quantized

# In a model's metadata: for each input whose axes an import moved, their order and extents before.
FILE_AXES = "file_axes"


@dataclass(frozen=True)
class Weight:
    name: str
    trainable: bool


@dataclass(frozen=True)
class LayerOutput:
    """If the quantiser `balanced` it, its node is `x / factors`, and later layers read `x`."""

    name: str
    kind: str
    balanced: bool = False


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
    precision: str | None = None  # "bfloat16" lets products round their operands. It isn't saved.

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
            and all(
                self.layer(x.name).op == Elementwise("divide") for x in self.layers if x.balanced
            )
            and numbers == list(range(count))
            and all(type(number) is int for number in numbers)
            and all(not node.rows for node in weights.values())
            and all(
                node.dtype == self.dtype or (node.dtype == "uint8" and node in running)
                for node in weights.values()
            )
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
    def input_names(self) -> Sequence[str | None]:
        return self.inputs or [None]

    @property
    def input_nodes(self) -> tuple[Node, ...]:
        return self.graph.inputs[: max(len(self.graph.inputs) - len(self.weights), 0)]

    @cached_property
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

    @cached_property
    def layer_nodes(self) -> dict[str, Node]:
        nodes = self.graph.outputs[len(self.output_nodes) :]
        return {layer.name: node for layer, node in zip(self.layers, nodes, strict=True)}

    @cached_property
    def has_steps(self) -> bool:
        return any(isinstance(node.rows, Steps) for node in self.graph.nodes)

    @cached_property
    def is_quantized(self) -> bool:
        """Whether it computes in int8 itself, which one that calls another model may not."""
        calls_another = any(isinstance(node.op, leaves.Variable) for node in self.graph.nodes)
        return not calls_another and is_quantized(self.graph)

    def require_float(self, action: str) -> None:
        if self.is_quantized:
            raise ValueError(
                f"A quantised model is for inference, so it can't {action}. Use the float model "
                "that it was made from, and quantise that again afterwards."
            )

    def layer(self, name: str) -> Node:
        """The output of the layer `name`."""
        if name not in self.layer_nodes:
            raise ValueError(
                f"There is no layer {name!r}. The layers are {list(self.layer_nodes)}."
            )
        return self.layer_nodes[name]

    def name_origins(self) -> None:
        """Label each node, for profiles, with the first layer whose output needs it."""
        named = set(self.graph.inputs)
        others = (("output", node) for node in self.graph.roots)
        for name, output in [*self.layer_nodes.items(), *others]:
            for node in ancestors([output], stop=named):
                node.origin = node.origin if node in named else name
                named.add(node)

    def up_to(self, layer: str) -> Blueprint:
        """The network that ends at `layer`, without the weights and layers that come after it."""
        output, needed = self.layer(layer), set[Node]()
        # Keeping a running statistic means keeping whatever its update reads.
        while True:
            kept = tuple((leaf, value) for leaf, value in self.graph.updates if leaf in needed)
            before, needed = needed, set(ancestors([output, *(value for _, value in kept)]))
            if needed == before:
                break
        weights = {name: node for name, node in self.weight_nodes.items() if node in needed}
        layers = {name: node for name, node in self.layer_nodes.items() if node in needed}
        return dataclasses.replace(
            self,
            graph=Graph((*self.input_nodes, *weights.values()), (output, *layers.values()), kept),
            outputs=0,
            weights=tuple(each for each in self.weights if each.name in weights),
            layers=tuple(each for each in self.layers if each.name in layers),
        )

    def with_dtype(self, dtype: str) -> Blueprint:
        """The same network, computing in another float type."""
        require_model_dtype(dtype)
        return dataclasses.replace(self, graph=in_float_type(self.graph, dtype), dtype=dtype)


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

    def with_precision(self, precision: str | None) -> Record:
        dtype = self.blueprint.dtype
        if precision in (None, dtype):
            return self
        if (precision, dtype) != ("bfloat16", "float32"):
            allowed = "'bfloat16' or 'float32'" if dtype == "float32" else repr(dtype)
            raise ValueError(f"The precision of a {dtype} model is {allowed}, not {precision!r}.")
        blueprint = dataclasses.replace(self.blueprint, precision=precision)
        return dataclasses.replace(self, blueprint=blueprint)


def require_model_dtype(dtype: Any) -> None:
    if np.dtype(dtype).name not in FLOATS:
        raise ValueError(f"A model's dtype is 'float32' or 'float64', not {dtype!r}.")


def _paths(nested: Any, path: str | None) -> Iterator[str | None]:
    if isinstance(nested, int):
        yield path
    elif nested is not None:
        for key, item in nested.items() if isinstance(nested, dict) else enumerate(nested):
            yield from _paths(item, str(key) if path is None else f"{path}.{key}")


def as_tuples(nested: Any) -> Any:
    """Outputs nested in dicts and plain tuples, which is what JSON can give back."""
    if isinstance(nested, dict):
        return {key: as_tuples(item) for key, item in nested.items()}
    return tuple(map(as_tuples, nested)) if isinstance(nested, list | tuple) else nested


def mixes_samples(graph: Graph) -> bool:
    """Whether a sample's result can depend on the others in its batch."""
    return any(isinstance(node.op, leaves.Count) or node.is_partial for node in graph.nodes)

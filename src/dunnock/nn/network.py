"""From a network to its blueprint, and from a blueprint back to tensor code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.formats.native import as_tuples
from dunnock.formats.record import Blueprint, LayerOutput, Record, Weight
from dunnock.formats.scaling import ports
from dunnock.graph import tree
from dunnock.graph.node import Graph, Node, Placeholder, ancestors
from dunnock.graph.rewrite import substitute, with_rows
from dunnock.graph.types import DTYPES, Rows, Samples, ShapeError, Steps, Type, require
from dunnock.nn.layer import Collector
from dunnock.ops import control, leaves, random, scope, sequences, shapes
from dunnock.ops.tensor import Tensor
from dunnock.ops.tracing import trace


class Input:
    """The shape of one sample or, with `sequence=True`, of one step of a sequence.

    Without a `dtype` it has the model's float type. `Input((), dtype="int32")` is an id.
    """

    def __init__(self, shape: Any, *, dtype: Any = None, sequence: bool = False) -> None:
        try:
            self.shape = shapes.as_shape(shape)
        except TypeError:
            self.shape = (-1,)
        if not all(isinstance(extent, int) and extent > 0 for extent in self.shape):
            raise ValueError(
                f"An input's shape is positive sizes with no batch axis, not {shape!r}."
            )
        self.dtype = None if dtype is None else np.dtype(dtype).name
        if self.dtype not in (None, *DTYPES):
            raise ValueError(f"An input's dtype is one of {', '.join(DTYPES)}, not {self.dtype}.")
        self.sequence = bool(sequence)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Input) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"Input({self.shape}, dtype={self.dtype!r}, sequence={self.sequence})"


def input_type(declared: Input, name: str | None, float_type: str) -> Type:
    is_float = declared.dtype is None or declared.dtype.startswith("float")
    rows = Steps("input" if name is None else f"input {name}") if declared.sequence else Samples()
    return Type(float_type if is_float else str(declared.dtype), (rows, *declared.shape))


def declared_inputs(blueprint: Blueprint) -> dict[str | None, Input]:
    names: Sequence[str | None] = blueprint.inputs or [None]
    return {
        name: Input(
            node.type.row_shape,
            dtype=None if node.dtype == blueprint.dtype else node.dtype,
            sequence=isinstance(node.rows, Steps),
        )
        for name, node in zip(names, blueprint.input_nodes, strict=True)
    }


def trace_network(
    net: Callable[..., Any], inputs: Input | Mapping[str, Input], dtype: str, seed: int
) -> Record:
    named: Mapping[Any, Input] = inputs if isinstance(inputs, Mapping) else {None: inputs}
    if not named or not all(isinstance(declared, Input) for declared in named.values()):
        raise TypeError(f"A model's inputs are a dn.Input or a dict of them, not {inputs!r}.")
    names = tuple(inputs) if isinstance(inputs, Mapping) else None

    def run(*tensors: Tensor) -> tuple[Any, Collector]:
        collector = Collector(net, seed)
        with collector.collecting():
            returned = net(**dict(zip(names, tensors, strict=True))) if names else net(*tensors)
        for outside in scope.current().closed_loops:  # An update may be from inside a cell.
            for weight in collector.weights.values():
                if weight.updated is not None:
                    weight.updated = Tensor(*substitute([weight.updated.node], outside))
        return returned, collector

    traced = trace(run, [input_type(each, name, dtype) for name, each in named.items()], dtype)
    returned, collector = traced.returned
    outputs = tree.leaves(returned)
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise TypeError(f"A network returns a tensor or a dict of tensors, not {returned!r}.")

    weights = collector.weights
    placeholders = [x.node for x in traced.inputs] + [w.tensor.node for w in weights.values()]
    # A layer that reads the state inside a scan has no output outside it.
    inside = _depending_on_others(placeholders, [y.node for _, y in collector.outputs.values()])
    layers = {name: each for name, each in collector.outputs.items() if each[1].node not in inside}
    graph = Graph(
        tuple(placeholders),
        tuple(y.node for y in [*outputs, *(y for _, y in layers.values())]),
        tuple((w.tensor.node, w.updated.node) for w in weights.values() if w.updated is not None),
    )
    blueprint = Blueprint(
        graph,
        dtype,
        names,
        as_tuples(tree.refill(returned, range(len(outputs)))),
        tuple(Weight(name, weight.trainable) for name, weight in weights.items()),
        tuple(LayerOutput(name, kind) for name, (kind, _) in layers.items()),
    )
    return Record(blueprint, {name: weight.value for name, weight in weights.items()}, seed)


def name_origins(blueprint: Blueprint) -> None:
    """Give each node to the first layer whose output needs it. A file keeps only those outputs."""
    named = set(blueprint.graph.inputs)
    others = (("output", node) for node in blueprint.graph.roots)
    for name, output in [*blueprint.layer_nodes.items(), *others]:
        for node in ancestors([output], stop=named):
            node.origin = node.origin if node in named else name
            named.add(node)


def _depending_on_others(placeholders: Sequence[Node], roots: Sequence[Node]) -> set[Node]:
    known, found = set(placeholders), set[Node]()
    for node in ancestors(roots):
        foreign = isinstance(node.op, Placeholder) and node not in known
        if foreign or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


@dataclass(frozen=True)
class Applied:
    output: Any
    normalised: Any  # The output before any scaling to the user's units: what a loss sees.
    layers: dict[str, Tensor]
    updates: dict[str, Tensor]


def apply(
    blueprint: Blueprint,
    inputs: Sequence[Tensor],
    weights: Mapping[str, Tensor],
    *,
    training: bool | None,
    edits: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
) -> Applied:
    """The network on other tensors, in one mode or, with `training=None`, in both.

    The inputs may have any kind of rows. `edits` change the outputs of the layers that they name.
    """
    inputs, graph = _match_rows(blueprint, inputs)
    # With a key from this call site, two uses of one network draw different numbers.
    graph = control.bind(graph, training=training, key=random.site_key())
    given = [x.node for x in inputs] + [weights[weight.name].node for weight in blueprint.weights]
    known = dict(zip(graph.inputs, given, strict=True))

    count, edits = len(blueprint.output_nodes), edits or {}
    layers = dict(zip(blueprint.layer_nodes, graph.outputs[count:], strict=True))
    for name in edits:
        require_layer(blueprint, name)
    for name, node in layers.items():
        if name in edits:
            known[node] = edits[name](Tensor(*substitute([node], known))).node
    roots = [*graph.outputs, *(value for _, value in graph.updates)]
    results = iter(map(Tensor, substitute(roots, known)))
    weight_names = dict(zip(graph.inputs[len(inputs) :], blueprint.weight_nodes, strict=True))
    outputs = [next(results) for _ in range(count)]
    activations = {name: next(results) for name in layers}
    normalised = (
        activations[port.layer] if port.is_scaled(blueprint) else y
        for port, y in zip(ports(blueprint, "output"), outputs, strict=True)
    )
    return Applied(
        tree.refill(blueprint.outputs, outputs),
        tree.refill(blueprint.outputs, normalised),
        activations,
        {weight_names[leaf]: next(results) for leaf, _ in graph.updates},
    )


def flattened(tensors: Sequence[Tensor], dtype: str) -> Tensor:
    """A tensor for each weight, as one vector in the order of `Model.get_flat`."""
    return shapes.concatenate([x.reshape(-1) for x in tensors] or [leaves.zeros(0, dtype)])


def require_layer(blueprint: Blueprint, name: str) -> None:
    if name not in blueprint.layer_nodes:
        raise ValueError(
            f"There is no layer {name!r}. The layers are {list(blueprint.layer_nodes)}."
        )


def _match_rows(blueprint: Blueprint, given: Sequence[Tensor]) -> tuple[list[Tensor], Graph]:
    """The inputs as the network takes them, and its graph with their kinds of rows."""
    given = [
        sequences.as_sequences(x)
        if isinstance(node.rows, Steps) and x.ndim > len(node.shape)
        else x
        for node, x in zip(blueprint.input_nodes, given, strict=True)
    ]
    rows: dict[Rows, Rows | int] = {}
    leading: list[Rows | int] = []
    for node, x in zip(blueprint.input_nodes, given, strict=True):
        if x.shape[1:] != node.shape[1:] or not x.shape:
            raise ShapeError(f"The model takes a tensor of shape {node.shape}, not {x.shape}.")
        if isinstance(node.rows, Steps):
            layout = sequences.layout_of(x, "The model")
            leading.append(layout.samples)
            if not node.rows.resizes:
                rows.setdefault(node.rows, layout)
        else:
            leading.append(x.shape[0])
    samples = shapes.common_extent(leading)
    require(samples is not None, f"The model's inputs have different rows: {leading}.")
    if has_steps(blueprint):
        require(not isinstance(samples, Steps), "A model with sequences can't run on each step.")
        samples = Samples(samples) if isinstance(samples, int) else samples
    rows[Samples()] = samples

    unchanged = all(old == new for old, new in rows.items())
    graph = blueprint.graph if unchanged else with_rows(blueprint.graph, rows)
    inputs = []
    for node, x in zip(graph.inputs, given, strict=False):
        shapes.common_extent([node.shape[0], x.shape[0]])  # Raises if two layouts must be one.
        inputs.append(shapes.with_leading(x, node.shape[0]).astype(node.dtype))
    return inputs, graph


def has_steps(blueprint: Blueprint) -> bool:
    return any(isinstance(node.rows, Steps) for node in blueprint.graph.nodes)


def mixes_samples(graph: Graph) -> bool:
    """Whether a sample's result can depend on the others in its batch."""
    return any(isinstance(node.op, leaves.Count) or node.is_partial for node in graph.nodes)

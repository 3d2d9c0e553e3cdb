"""Input and output scaling as part of a model's graph: `normalised = (value + offset) * scale`.

A scaled input or output has a layer that holds its normalised value, such as "scaling.input" or,
if it has a name, "scaling.output.value". That layer's `offset` and `scale` are untrainable weights.
So whatever runs, saves or exports a graph needs to know nothing of scaling.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dunnock.data.arrays import as_numbers
from dunnock.data.fields import Field
from dunnock.data.lazy_rows import as_rows
from dunnock.data.moments import Moments
from dunnock.data.ragged import Ragged
from dunnock.graph import tree
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import substitute
from dunnock.graph.types import Array, Samples, ShapeError, Steps, Type
from dunnock.network.blueprint import Blueprint, LayerOutput, Record, Weight
from dunnock.ops import leaves
from dunnock.ops.elementwise import mark
from dunnock.ops.shapes import same_shape
from dunnock.ops.tensor import Tensor

# No class can have this name, so no user's layer is mistaken for one of these.
_KIND = "(normalised)"


class Port(NamedTuple):
    """An input or an output of a model."""

    side: str  # "input" or "output".
    name: str | None
    node: Node

    @property
    def layer(self) -> str:
        return f"scaling.{self.side}" + ("" if self.name is None else f".{self.name}")

    @property
    def weights(self) -> tuple[str, str]:
        return f"{self.layer}.offset", f"{self.layer}.scale"

    def is_scaled(self, blueprint: Blueprint) -> bool:
        parts = [LayerOutput(self.layer, _KIND), *(Weight(name, False) for name in self.weights)]
        return {*blueprint.layers, *blueprint.weights}.issuperset(parts)

    def __str__(self) -> str:
        return f"the {self.side}" if self.name is None else f"{self.side} {self.name!r}"


def ports(blueprint: Blueprint, side: str) -> list[Port]:
    """The inputs or the outputs, in order."""
    names = blueprint.input_names
    nodes = blueprint.input_nodes
    if side == "output":
        names, nodes = blueprint.output_names, blueprint.output_nodes
    return [Port(side, name, node) for name, node in zip(names, nodes, strict=True)]


def _by_port(blueprint: Blueprint, side: str, given: Any) -> list[tuple[Port, Any]]:
    """Each port that `given` is for, with its part: a dict goes by name, and `None` is for none."""
    known = {port.name: port for port in ports(blueprint, side)}
    if given is None:
        return []
    if alike := [port for port in ports(blueprint, side) if known[port.name] != port]:
        raise ValueError(f"Two {side}s go by {alike[0].name!r}. Rename one to scale them.")
    if not isinstance(given, Mapping):
        if len(known) > 1:
            raise ValueError(f"The model has the {side}s {list(known)}. Give a dict of those.")
        given = dict.fromkeys(known, given)
    if unknown := [name for name in given if name not in known]:
        names = "one, with no name" if None in known else list(known)
        raise ValueError(f"There is no {side} {unknown[0]!r} to scale. The model has {names}.")
    return [(known[name], part) for name, part in given.items()]


def with_scaling(record: Record, *, input: Any = None, output: Any = None) -> Record:
    """The model with these scalings, each `(offset, scale)` or a dict of such pairs by name.

    Offsets and scales broadcast to the shape of one sample. `None` leaves a side as it is.
    """
    blueprint, values = scaled(record.blueprint, input, output)
    return dataclasses.replace(record, blueprint=blueprint, values={**record.values, **values})


def scaled(blueprint: Blueprint, input: Any, output: Any) -> tuple[Blueprint, dict[str, Array]]:
    """The blueprint with these scalings, and their weights. It is a new one only if any is new."""
    values: dict[str, Array] = {}
    for side, given in (("input", input), ("output", output)):
        for port, pair in _by_port(blueprint, side, given):
            values.update(zip(port.weights, _checked(port, pair, blueprint.dtype), strict=True))
            if not port.is_scaled(blueprint):
                blueprint = _inserted(blueprint, port)
    return blueprint, values


def with_byte_input(record: Record, name: str | None, offset: Any, scale: Any) -> Record:
    """The model with a float input replaced by `(bytes + offset) * scale`."""
    blueprint, graph = record.blueprint, record.blueprint.graph
    known = {port.name: port for port in ports(blueprint, "input")}
    if name not in known and (name is not None or len(known) > 1):
        names = "one, with no name" if None in known else list(known)
        raise ValueError(f"Name the input that is to take bytes. The model has {names}.")
    port = known.get(name) or next(iter(known.values()))
    _checked(port, (offset, scale), blueprint.dtype)
    raw = leaves.placeholder(Type("uint8", port.node.shape))
    offset, scale = (leaves.constant(each, blueprint.dtype) for each in (offset, scale))
    x = (raw.astype(blueprint.dtype) + offset) * scale
    graph = graph.with_roots(substitute(graph.roots, {port.node: x.node}))
    inputs = tuple(raw.node if node is port.node else node for node in graph.inputs)
    blueprint = dataclasses.replace(blueprint, graph=dataclasses.replace(graph, inputs=inputs))
    return dataclasses.replace(record, blueprint=blueprint)


def scaling_of(record: Record) -> dict[str, Any]:
    """The arguments of `with_scaling` that give the model the scalings that it has."""
    found: dict[str, Any] = {}
    for side in ("input", "output"):
        pairs = {
            port.name: tuple(record.values[name] for name in port.weights)
            for port in ports(record.blueprint, side)
            if port.is_scaled(record.blueprint)
        }
        found[side] = pairs.get(None, pairs or None)
    return found


def _checked(port: Port, pair: Any, dtype: str) -> tuple[Array, Array]:
    if port.node.dtype != dtype:
        raise ValueError(f"Only {dtype} can be scaled, and {port} is {port.node.dtype}.")
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"The scaling of {port} is a pair (offset, scale), not {pair!r}.")

    def filled(value: Any, what: str) -> Array:
        given, array = as_numbers(value, what), np.empty(port.node.type.row_shape, dtype)
        try:
            with np.errstate(over="ignore"):
                array[...] = given
        except ValueError:
            raise ShapeError(
                f"Expected shape {array.shape} for {what}, got {given.shape}."
            ) from None
        if not np.isfinite(array).all():
            raise ValueError(f"Expected finite {dtype} values for {what}, got {given}.")
        return array

    offset = filled(pair[0], f"the offset of {port}")
    scale = filled(pair[1], f"the scale of {port}")
    if port.side == "output" and (abs(scale) < np.finfo(dtype).tiny).any():
        raise ValueError(f"The scale of {port} is divided by, so none of it can be 0.")
    return offset, scale


def _inserted(blueprint: Blueprint, port: Port) -> Blueprint:
    if port.layer in blueprint.layer_nodes or blueprint.weight_nodes.keys() & port.weights:
        raise ValueError(f"The name {port.layer!r} is kept for scaling. Rename that layer.")
    graph, layer = blueprint.graph, LayerOutput(port.layer, _KIND)
    index = [each.name for each in ports(blueprint, port.side)].index(port.name)
    offset, scale = (
        leaves.placeholder(Type(blueprint.dtype, port.node.type.row_shape)) for _ in port.weights
    )
    inputs, count = [*graph.inputs, offset.node, scale.node], len(blueprint.output_nodes)
    outputs = list(graph.outputs)

    # Layers are listed in running order, so an input's goes first and an output's last.
    if port.side == "input":
        raw = leaves.placeholder(port.node.type)
        normalised = mark((raw + offset) * scale).node
        graph = graph.with_roots(substitute(graph.roots, {inputs[index]: normalised}))
        inputs[index], outputs = raw.node, list(graph.outputs)
        outputs.insert(count, normalised)
        layers = (layer, *blueprint.layers)
    else:
        normalised = mark(Tensor(outputs[index])).node
        outputs[index] = (Tensor(normalised) / scale - offset).node
        outputs.append(normalised)
        layers = (*blueprint.layers, layer)
    return dataclasses.replace(
        blueprint,
        graph=Graph(tuple(inputs), tuple(outputs), graph.updates),
        weights=(*blueprint.weights, *(Weight(name, False) for name in port.weights)),
        layers=layers,
    )


def fitted_scaling(
    blueprint: Blueprint, side: str, data: Any
) -> Mapping[str | None, tuple[Array, Array]]:
    """The scaling of each port that `data` is for. In a dict, integer ones are skipped."""
    return {
        port.name: (part if isinstance(part, Moments) else Moments(_rows(port, part))).scaling(
            blueprint.dtype
        )
        for port, part in _by_port(blueprint, side, data)
        if port.node.dtype == blueprint.dtype or not isinstance(data, Mapping)
    }


def _rows(port: Port, data: Any) -> Any:
    """The port's samples or steps, with an axis of features even if each is a single number."""
    type = port.node.type
    values = Ragged(data).values if isinstance(type.rows, Steps) else as_rows(data, str(port))
    if type.row_size == 1 and values.ndim == 1:
        return np.asarray(values)[:, None]
    return Field(str(port), type.with_shape((Samples(), *type.row_shape))).read(values)


def normalised_outputs(
    blueprint: Blueprint, outputs: Sequence[Tensor], layers: Mapping[str, Tensor]
) -> list[Tensor]:
    """Each output before it is scaled to the caller's units, which is what a loss sees."""
    pairs = zip(ports(blueprint, "output"), outputs, strict=True)
    return [layers[port.layer] if port.is_scaled(blueprint) else y for port, y in pairs]


def normalised_target(
    blueprint: Blueprint, weights: Mapping[str, Tensor], output: Any, target: Any
) -> Any:
    """The target in the units of the normalised output. Several go by their outputs' names."""
    outputs = zip(ports(blueprint, "output"), tree.leaves(output), strict=True)
    pairs = [(port, y) for port, y in outputs if port.is_scaled(blueprint)]
    if target is None or not pairs:
        return target
    targets = dict(target) if isinstance(target, dict) else {pairs[0][0].name: target}
    for port, y in pairs:
        if port.name not in targets:
            raise ValueError(
                f"The model scales {port}, so its target must be scaled too, but it isn't "
                "clear which that is. Give the output and its target the same key in dicts."
            )
        given, (offset, scale) = targets[port.name], (weights[name] for name in port.weights)
        normalised = (same_shape(y, given) + offset) * scale
        targets[port.name] = normalised.reshape(normalised.shape[0], *given.shape[1:])
    return targets if isinstance(target, dict) else targets[pairs[0][0].name]

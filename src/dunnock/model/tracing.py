"""Tracing a network into a blueprint and its first weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from dunnock.graph import tree
from dunnock.graph.node import Graph, Placeholder, depends_on
from dunnock.graph.types import Samples, ShapeError
from dunnock.model.inputs import Input, input_type
from dunnock.network.blueprint import Blueprint, LayerOutput, Record, Weight, as_tuples
from dunnock.nn.layer import Collector
from dunnock.ops import scope, widening
from dunnock.ops.shapes import with_leading
from dunnock.ops.tensor import Tensor
from dunnock.ops.tracing import trace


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
        # Work across the batch leaves a fixed first axis. If that is the batch size, retype it.
        returned = tree.map(
            lambda y: with_leading(y, Samples()) if isinstance(y, Tensor) else y, returned
        )
        collector.leave_scans(scope.current().closed_loops)
        narrowed = tree.map(
            lambda y: widening.narrowed(y) if isinstance(y, Tensor) else y, returned
        )
        return narrowed, collector

    traced = trace(run, [input_type(each, name, dtype) for name, each in named.items()], dtype)
    returned, collector = traced.returned
    outputs = tree.leaves(returned)
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise TypeError(f"A network returns a tensor or a dict of tensors, not {returned!r}.")

    weights = collector.weights
    placeholders = [x.node for x in traced.inputs] + [w.tensor.node for w in weights.values()]
    updates = {name: w.updated.node for name, w in weights.items() if w.updated is not None}
    # What depends on any other placeholder is inside a scan, a loop or vmap, with no value outside.
    listed = Graph((), (*(y.node for _, y in collector.outputs.values()), *updates.values()))
    known = set(placeholders)
    inside = depends_on(listed, lambda node: isinstance(node.op, Placeholder) and node not in known)
    for name, new in updates.items():
        if new in inside:
            raise ShapeError(
                f"{name!r} is updated inside a loop or vmap, so it has no one new value. Use "
                "nn.Ensemble, a Python loop, or a layer with no running statistics."
            )
    layers = {name: each for name, each in collector.outputs.items() if each[1].node not in inside}
    graph = Graph(
        tuple(placeholders),
        tuple(y.node for y in [*outputs, *(y for _, y in layers.values())]),
        tuple((weights[name].tensor.node, new) for name, new in updates.items()),
    )
    blueprint = Blueprint(
        graph,
        dtype,
        names,
        as_tuples(tree.refill(returned, range(len(outputs)))),
        tuple(Weight(name, weights[name].trainable) for name in collector.weight_names()),
        tuple(LayerOutput(name, kind) for name, (kind, _) in layers.items()),
    )
    return Record(blueprint, {name: weight.value for name, weight in weights.items()}, seed)

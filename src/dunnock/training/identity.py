"""What tells one network from another, without depending on how a release builds its graph."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from dunnock.formats.record import Blueprint
from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import FLOATS, Array, Steps
from dunnock.ops import control, leaves

_SAMPLE_SIZES = np.array([0.5, 30.0])  # The second reaches where activations saturate.
_STEPS = 8
_PERIOD = 1009
_TOLERANCE = 1e-6

_responses: weakref.WeakKeyDictionary[Graph, list[list[float]]] = weakref.WeakKeyDictionary()


def identity(blueprint: Blueprint, *, probed: bool = True) -> dict[str, Any]:
    """The network's outline and, if `probed`, what it computes from fixed inputs and weights."""
    if probed and blueprint.graph not in _responses:
        try:
            _responses[blueprint.graph] = _response(blueprint)
        except (ValueError, FloatingPointError, MemoryError):  # It can't be run on these inputs.
            _responses[blueprint.graph] = []
    return {
        "dtype": blueprint.dtype,
        "input shapes": [list(node.type.row_shape) for node in blueprint.input_nodes],
        "layers": [[layer.name, layer.kind] for layer in blueprint.layers],
        "sequence inputs": [isinstance(node.rows, Steps) for node in blueprint.input_nodes],
        "response": _responses[blueprint.graph] if probed else [],
    }


def require_same(blueprint: Blueprint, saved: Mapping[str, Any]) -> None:
    """Raise if `saved` is the identity of another network. What it leaves out is not compared."""
    ours = identity(blueprint, probed=bool(saved.get("response")))
    response = ours.pop("response")
    for what, own in ours.items():
        if (theirs := saved.get(what, own)) != own:
            raise ValueError(f"It is from another model, with the {what} {theirs} and not {own}.")
    if not response:
        return
    names = [f"its layer {layer.name!r}" for layer in blueprint.layers]
    names += ["its output"] * len(blueprint.output_nodes)
    if len(saved["response"]) != len(names):
        raise ValueError("It is from another model, with another number of outputs.")
    for name, own, theirs in zip(names, response, saved["response"], strict=True):
        if not np.allclose(own, theirs, rtol=0, atol=_TOLERANCE * max(own[0], 1e-3)):
            raise ValueError(
                f"It is from another model: from the same inputs and weights, {name} gives other "
                "values. Look there or before it for another activation or setting."
            )


def _response(blueprint: Blueprint) -> list[list[float]]:
    """A digest of each layer's and output's values in evaluation mode, if they are repeatable."""
    if any(isinstance(node.op, leaves.Variable) for node in blueprint.graph.nodes):
        return []  # It reads another model's weights, which change.
    # In float64, rounding that differs between processors and releases is far below the tolerance.
    graph, key = blueprint.with_dtype("float64").graph, leaves.as_tensor(0)
    graph, count = control.bind(graph, training=False, key=key), len(blueprint.output_nodes)
    graph = Graph(graph.inputs, graph.outputs[count:] + graph.outputs[:count])
    if key.node in graph.nodes:
        return []  # It draws random numbers.

    lengths = np.full(len(_SAMPLE_SIZES), _STEPS)
    layouts = (node.rows for node in graph.inputs if isinstance(node.rows, Steps))
    batch = Batch(len(lengths), {str(layout.source): lengths for layout in layouts})
    inputs = [_input(node, batch, n) for n, node in enumerate(graph.inputs) if node.rows]
    weights = [
        _weight(blueprint.weight_nodes[weight.name].shape, weight.trainable, n)
        for n, weight in enumerate(blueprint.weights, len(inputs))
    ]
    return [_digest(y) for y in evaluate(graph, batch, inputs + weights)]


def _pattern(shape: tuple[int, ...], seed: int) -> Array:
    """Numbers between -1 and 1. NumPy has promised never to change `RandomState`'s."""
    return np.resize(np.random.RandomState(seed).uniform(-1, 1, _PERIOD), shape)


def _input(node: Node, batch: Batch, seed: int) -> Array:
    assert node.rows
    values = _pattern(batch.shape(node.shape), seed)
    if node.dtype not in FLOATS:
        return (values > 0).astype(node.dtype)
    return (values.T * _SAMPLE_SIZES[batch.owners(node.rows)]).T


def _weight(shape: tuple[int, ...], trainable: bool, seed: int) -> Array:
    values = _pattern(shape, seed)
    if trainable:
        values *= 2 / math.sqrt(max(math.prod(shape[:-1]), 1))
    else:
        values += 2  # A variance or a scale must be positive.
    return values


def _digest(y: Array) -> list[float]:
    """The norm, and a projection that no symmetry leaves unchanged."""
    values = np.arcsinh(np.nan_to_num(y.astype(float).ravel()))
    return [math.sqrt((values**2).sum()), float((values * _pattern(values.shape, 0)).sum())]

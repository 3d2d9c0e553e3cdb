"""Dropping a network's final softmax or sigmoid, for the losses that take logits."""

from __future__ import annotations

import dataclasses

from dunnock.graph.node import Node, ancestors
from dunnock.graph.rewrite import substitute
from dunnock.network.blueprint import Blueprint
from dunnock.network.patterns import softmax_of
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.shapes import Reshape, Transpose


def with_logits(blueprint: Blueprint) -> Blueprint:
    """Each output that ends in a softmax or a sigmoid, without it. At least one must."""
    outputs = tuple(map(_logits, blueprint.output_nodes))
    if outputs == blueprint.output_nodes:
        raise ValueError(
            "logits=True drops a final softmax or sigmoid, but no output of this model ends in "
            "one. Load it without logits=True."
        )
    gone = set(ancestors(blueprint.output_nodes)) - set(ancestors(outputs))
    nodes = blueprint.layer_nodes
    layers = tuple(layer for layer in blueprint.layers if nodes[layer.name] not in gone)
    results = (*outputs, *(nodes[layer.name] for layer in layers))
    graph = dataclasses.replace(blueprint.graph, outputs=results)
    return dataclasses.replace(blueprint, graph=graph, layers=layers)


def _logits(output: Node) -> Node:
    last = output
    while isinstance(last.op, Reshape | Transpose) or last.op == Elementwise("copy"):
        last = last.inputs[0]
    found = last.inputs if last.op == Elementwise("sigmoid") else softmax_of(last)
    return substitute([output], {last: found[0]})[0] if found else output

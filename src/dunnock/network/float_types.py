"""A graph that computes in another float type."""

from __future__ import annotations

import dataclasses
from typing import Any

from dunnock.graph.node import Graph, Node, Op, Placeholder, ancestors, depends_on
from dunnock.graph.rewrite import inner_graphs, rebuild
from dunnock.graph.types import FLOATS, INTEGERS
from dunnock.ops import leaves
from dunnock.ops.elementwise import Cast
from dunnock.ops.tensor import Tensor


def in_float_type(graph: Graph, dtype: str) -> Graph:
    """Floats that compute integers from integer inputs keep their type, so ids don't change."""
    kept = _between_integers(graph)

    def converted(op: Op) -> Op:
        match op:
            case Placeholder(type) if type.dtype in FLOATS:
                return Placeholder(dataclasses.replace(type, dtype=dtype))
            case leaves.Constant(type) if type.dtype in FLOATS:
                return leaves.constant(op.array, dtype).node.op
            case Cast("float32" | "float64"):
                return Cast(dtype)
        bodies: Any = {key: in_float_type(body, dtype) for key, body in inner_graphs(op).items()}
        return dataclasses.replace(op, **bodies)

    def narrowed(node: Node) -> Node:
        return Tensor(node).astype(dtype).node if node.dtype in FLOATS else node

    def build(node: Node, operands: list[Node]) -> Node:
        if node in kept:
            return Node(node.op, *operands)
        return Node(converted(node.op), *map(narrowed, operands))

    new = rebuild(graph, build)
    updates = tuple((leaf, narrowed(value)) for leaf, value in new.updates)
    return Graph(new.inputs, tuple(map(narrowed, new.outputs)), updates)


def _between_integers(graph: Graph) -> set[Node]:
    """The nodes that give integers from integer inputs by way of floats, and those floats."""

    def is_input(node: Node, dtypes: tuple[str, ...]) -> bool:
        return isinstance(node.op, Placeholder) and node.dtype in dtypes

    def may_give_floats(node: Node) -> object:
        opaque = isinstance(node.op, leaves.Variable) or inner_graphs(node.op)
        return opaque or is_input(node, FLOATS)

    from_integers = depends_on(graph, lambda node: is_input(node, INTEGERS))
    from_integers -= depends_on(graph, may_give_floats)
    return set(ancestors(node for node in from_integers if node.dtype not in FLOATS))

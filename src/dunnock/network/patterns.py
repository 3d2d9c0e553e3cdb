"""Recognising a composite function in a graph of primitives."""

from __future__ import annotations

import functools
from collections.abc import Callable

from dunnock.graph.node import Node
from dunnock.graph.types import Type
from dunnock.ops import leaves
from dunnock.ops.activations import softmax
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.tensor import Tensor


def without_copies(node: Node) -> Node:
    while node.op == Elementwise("copy"):
        node = node.inputs[0]
    return node


def operands_of(node: Node, function: Callable[..., Tensor], *types: Type) -> list[Node] | None:
    """The nodes, of `types`, that `function` was applied to, if that is how `node` was made."""
    holes = [leaves.placeholder(each).node for each in types]
    found: dict[Node, Node] = {}
    pairs = [(function(*map(Tensor, holes)).node, node)]
    while pairs:
        pattern, actual = pairs.pop()
        if pattern in holes:
            first = found.setdefault(pattern, actual)
            same = first is actual or (
                isinstance(first.op, leaves.Constant) and first.op == actual.op
            )
            if not same or pattern.type != actual.type:
                return None
        elif pattern.op != actual.op or len(pattern.inputs) != len(actual.inputs):
            return None
        else:
            pairs += zip(pattern.inputs, actual.inputs, strict=True)
    return [found[hole] for hole in holes]


def softmax_of(node: Node) -> tuple[Node, int] | None:
    """The logits and the axis, if `node` is a softmax."""
    if node.op == Elementwise("divide"):
        for axis in reversed(range(bool(node.rows), len(node.shape))):
            if found := operands_of(node, functools.partial(softmax, axis=axis), node.type):
                return found[0], axis
    return None

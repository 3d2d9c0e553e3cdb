"""Ops, nodes and graphs. All three are immutable."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from dunnock.graph.batch import Batch
from dunnock.graph.lazy import cached_property
from dunnock.graph.types import Rows, Shape, Type


@dataclass(frozen=True)
class Op:
    """What a node computes. A subclass's fields are its attributes."""

    name: ClassVar[str]

    def infer(self, *operands: Any, **_: Any) -> Type:
        """The result's type, given the operands' types. Raises `ShapeError` if they don't fit.

        Generated code trusts these rules, so they must refuse whatever a damaged file could hold.
        """
        raise NotImplementedError

    def evaluate(self, batch: Batch, *operands: Any, **_: Any) -> Any:
        """The result, computed by NumPy: the definition that the compiler is tested against."""
        raise NotImplementedError


@dataclass(frozen=True)
class Placeholder(Op):
    """An input of a graph."""

    name = "input"
    type: Type

    def infer(self) -> Type:
        return self.type


class Node:
    """An op applied to earlier nodes. Nodes are equal only to themselves."""

    __slots__ = ("inputs", "op", "type")

    def __init__(self, op: Op, *inputs: Node) -> None:
        self.op = op
        self.inputs = inputs
        self.type: Type = op.infer(*(operand.type for operand in inputs))

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def rows(self) -> Rows | None:
        return self.type.rows

    def with_inputs(self, inputs: Iterable[Node]) -> Node:
        inputs = tuple(inputs)
        return self if inputs == self.inputs else Node(self.op, *inputs)

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type}>"


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from `inputs` to `outputs`, which then writes each update's value to its leaf."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    updates: tuple[tuple[Node, Node], ...] = ()

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*self.outputs, *(node for update in self.updates for node in update))

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, each after its operands."""
        return ancestors((*self.inputs, *self.roots))

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.inputs:
                users[operand].append(node)
        return users


def ancestors(roots: Iterable[Node], *, stop: Container[Node] = ()) -> list[Node]:
    """`roots` and all they depend on, each after its operands, looking no further than `stop`."""
    order: dict[Node, None] = {}
    # An explicit stack, because a deep network would pass Python's recursion limit.
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded or node in stop:
            order[node] = None
        elif node not in order:
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.inputs))
    return list(order)


def between(sources: Iterable[Node], roots: Iterable[Node]) -> list[Node]:
    """The nodes that `roots` need and that depend on `sources`, which are left out."""
    reached = set(sources)
    path = []
    for node in ancestors(roots, stop=frozenset(reached)):
        if node not in reached and not reached.isdisjoint(node.inputs):
            reached.add(node)
            path.append(node)
    return path

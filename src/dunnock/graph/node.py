"""Ops, nodes and graphs. All three are immutable."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

from dunnock.graph.batch import Batch
from dunnock.graph.lazy import cached_property
from dunnock.graph.types import Rows, Shape, Type


@dataclass(frozen=True)
class Op:
    """What a node computes. A subclass's fields are its attributes."""

    name: ClassVar[str]
    merged_by: ClassVar[str] = "add"  # The reduction that combines its results from several shards.
    sums_rows: ClassVar[bool] = True  # Whether it reduces the rows that its result lacks.
    runs_in_python: ClassVar[bool] = False  # Whether it has no kernel, and `evaluate` does it.
    body_has_rows: ClassVar[bool] = True  # Whether the row types in its body mean anything.

    def infer(self, *operands: Any, **_: Any) -> Type:
        """The result's type, given the operands' types. Raises `ShapeError` if they don't fit.

        Generated code trusts these rules, so they must refuse whatever a damaged file could hold.
        """
        raise NotImplementedError

    def evaluate(self, batch: Batch, *operands: Any, **_: Any) -> Any:
        """The result, computed with NumPy: the definition that compiled code is held to."""
        raise NotImplementedError


@dataclass(frozen=True)
class Placeholder(Op):
    """An input of a graph."""

    name = "input"
    type: Type

    def infer(self) -> Type:
        return self.type


_origin: ContextVar[str] = ContextVar("origin", default="")


@contextlib.contextmanager
def made_for(origin: str) -> Iterator[None]:
    """Label the nodes made in this block with `origin`. An empty one keeps the current label."""
    token = _origin.set(origin or _origin.get())
    try:
        yield
    finally:
        _origin.reset(token)


_recorded: ContextVar[set[Node] | None] = ContextVar("recorded", default=None)


@contextlib.contextmanager
def recording() -> Iterator[set[Node]]:
    """Collect the nodes made in this block."""
    outer, made = _recorded.get(), set[Node]()
    token = _recorded.set(made)
    try:
        yield made
    finally:
        _recorded.reset(token)
        if outer is not None:
            outer |= made


class Node:
    """An op applied to earlier nodes. Nodes are equal only to themselves.

    `origin` names the layer or the task that the node serves, for a profile to show.
    """

    __slots__ = ("inputs", "op", "origin", "type")

    def __init__(self, op: Op, *inputs: Node) -> None:
        self.op = op
        self.inputs = inputs
        self.origin = _origin.get()
        self.type: Type = op.infer(*[operand.type for operand in inputs])
        if (made := _recorded.get()) is not None:
            made.add(self)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def rows(self) -> Rows | None:
        return self.type.rows

    @property
    def is_partial(self) -> bool:
        """Whether it sums over rows, so that no shard of a batch can finish it alone."""
        fixed = not self.rows and not self.type.parts
        return fixed and self.op.sums_rows and any(each.rows for each in self.inputs)

    def with_inputs(self, inputs: Iterable[Node]) -> Node:
        inputs = tuple(inputs)
        if inputs == self.inputs:
            return self
        node = Node(self.op, *inputs)
        node.origin = self.origin or node.origin
        return node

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

    def with_roots(self, roots: Sequence[Node]) -> Graph:
        """The graph with the same inputs, and `roots` in place of its own."""
        outputs, rest = roots[: len(self.outputs)], roots[len(self.outputs) :]
        return Graph(self.inputs, tuple(outputs), tuple(zip(rest[::2], rest[1::2], strict=True)))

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
    stack: list[tuple[Any, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node in order:
                continue
            if node.inputs and node not in stop:
                stack.append((node, iter(node.inputs)))
                break
            order[node] = None
        else:
            order[stack.pop()[0]] = None
    order.popitem()  # The stack's first entry, which stands for no node.
    return list(order)


def depends_on(graph: Graph, is_source: Callable[[Node], object]) -> set[Node]:
    """The nodes that satisfy `is_source`, and every node that is computed from one."""
    found: set[Node] = set()
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs) or is_source(node):
            found.add(node)
    return found


def invariant_nodes(graph: Graph, is_fixed: Callable[[Node], bool]) -> set[Node]:
    """The tensors of fixed shape that are computed only from the leaves that satisfy `is_fixed`."""

    def varies(node: Node) -> bool:
        return bool(node.rows or node.type.parts) if node.inputs else not is_fixed(node)

    return set(graph.nodes) - depends_on(graph, varies)


def between(sources: Iterable[Node], roots: Iterable[Node]) -> list[Node]:
    """The nodes that `roots` need and that depend on `sources`, which are left out."""
    reached = set(sources)
    path = []
    for node in ancestors(roots, stop=frozenset(reached)):
        if node not in reached and not reached.isdisjoint(node.inputs):
            reached.add(node)
            path.append(node)
    return path

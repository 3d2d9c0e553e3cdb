"""A graph's canonical form, with its weights and float constants as parameters: the cache key."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, Node, Op, Placeholder, ancestors
from dunnock.graph.types import Array, Type
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.leaves import Constant, Data, Variable
from dunnock.ops.match import is_mark
from dunnock.ops.primitive import Primitive, View
from dunnock.ops.shapes import Broadcast

_LARGEST_INTEGER_TABLE = 4096
_PLAIN = frozenset([int, float, bool, str, type(None)])


@dataclass(frozen=True)
class Parameter(Primitive):
    """An array whose address the caller supplies: a variable, or a constant that may differ.

    A `steady` one is a constant, or a versioned weight that this graph doesn't write. Work on those
    alone can be cached in the prologue.
    """

    name = "parameter"
    index: int
    type: Type
    steady: bool

    def infer(self) -> Type:
        return self.type


@dataclass(eq=False)
class _Uniform:
    """One known value in every element of a node, and its leaf once something reads it."""

    value: Array
    leaf: int | None = None


def is_literal(value: Array) -> bool:
    """Whether a scalar is compiled in. Other floats are data, so a new rate needs no new code."""
    return value.dtype.kind != "f" or str(value.item()) in ("0.0", "1.0", "-1.0")


class Canonical:
    """`graph()` has a `Parameter` for each of `parameters`, and `key` identifies it.

    Equal work is merged, but two float constants never are. Otherwise a dropout rate that happened
    to equal a momentum would make a new graph.
    """

    def __init__(self, graph: Graph) -> None:
        self.parameters: list[Variable | Constant] = []
        self._entries: list[tuple[Op, tuple[int, ...], str]] = []
        self._known: dict[Node, int | _Uniform] = {}
        self._merged: dict[Hashable, int] = {}
        written = (leaf.op for leaf, _ in graph.updates)
        self._changing = {None, *(op.storage.version for op in written if isinstance(op, Variable))}
        with np.errstate(all="ignore"):
            for node in graph.nodes:
                self._known[node] = self._visit(node)
        self._inputs = [*map(self._number, graph.inputs)]
        self._outputs = [*map(self._number, graph.outputs)]
        self._updates = [[*map(self._number, update)] for update in graph.updates]

        ops: dict[Op, int] = {}
        wiring = [(ops.setdefault(op, len(ops)), operands) for op, operands, _ in self._entries]
        text = repr(([*map(spelled, ops)], wiring, self._inputs, self._outputs, self._updates))
        self.key = hashlib.sha256(text.encode()).hexdigest()

    def graph(self) -> Graph:
        nodes: list[Node] = []
        for op, operands, origin in self._entries:
            nodes.append(Node(op, *(nodes[number] for number in operands)))
            nodes[-1].origin = origin
        return Graph(
            tuple(nodes[number] for number in self._inputs),
            tuple(nodes[number] for number in self._outputs),
            tuple((nodes[leaf], nodes[value]) for leaf, value in self._updates),
        )

    def _visit(self, node: Node) -> int | _Uniform:
        op, operands = node.op, [self._known[operand] for operand in node.inputs]
        if type(op) is Placeholder:
            return self._add(op, (), node)
        if type(op) is Constant and node.type.row_size == 1:
            return _Uniform(op.array.reshape(()))
        values = [operand.value for operand in operands if type(operand) is _Uniform]
        if is_mark(node) or (values and isinstance(op, View)):
            return operands[0]
        if isinstance(op, Pointwise) and len(values) == len(operands):
            return _Uniform(np.asarray(op.evaluate(Batch(0), *values), node.dtype))

        work = (
            op,
            *[
                (known.value.tobytes(), operand.type) if type(known) is _Uniform else known
                for known, operand in zip(operands, node.inputs, strict=True)
            ],
        )
        number = self._merged.get(work)
        if number is None:
            if isinstance(op, Variable) or (isinstance(op, Constant) and _is_data(node.type)):
                op = self._parameter(op, node.type)
            number = self._merged[work] = self._add(op, (*map(self._number, node.inputs),), node)
        return number

    def _number(self, node: Node) -> int:
        """The entry that computes a node."""
        known = self._known[node]
        if isinstance(known, int):
            return known
        if known.leaf is None:
            scalar = Constant(Type(node.dtype, ()), Data(known.value.tobytes()))
            leaf = scalar if is_literal(known.value) else self._parameter(scalar, scalar.type)
            known.leaf = self._add(leaf, (), node)
        return self._add(Broadcast(node.shape), (known.leaf,), node) if node.shape else known.leaf

    def _parameter(self, op: Variable | Constant, type: Type) -> Parameter:
        self.parameters.append(op)
        steady = isinstance(op, Constant) or op.storage.version not in self._changing
        return Parameter(len(self.parameters) - 1, type, steady)

    def _add(self, op: Op, operands: tuple[int, ...], node: Node) -> int:
        self._entries.append((op, operands, node.origin))
        return len(self._entries) - 1


def same_work(first: Graph, second: Graph) -> bool:
    """Whether two graphs compute the same, from the same constants and variables."""
    a, b = Canonical(first), Canonical(second)
    return a.key == b.key and a.parameters == b.parameters


def same_values(first: Node, second: Node) -> bool:
    inputs = tuple(node for node in ancestors([first, second]) if type(node.op) is Placeholder)
    return same_work(Graph(inputs, (first,)), Graph(inputs, (second,)))


def fingerprint(node: Node) -> tuple[str, tuple[int, ...]]:
    """A digest of the work behind a node of a canonical graph, and the parameters that it reads.

    The digest is the same in any graph, whatever numbers that gives its parameters.
    """
    numbers = {each: number for number, each in enumerate(ancestors([node]))}
    work = [
        (spelled(x.type if isinstance(x.op, Parameter) else x.op), [*map(numbers.get, x.inputs)])
        for x in numbers
    ]
    parameters = tuple(x.op.index for x in numbers if isinstance(x.op, Parameter))
    return hashlib.sha256(repr(work).encode()).hexdigest(), parameters


def _is_data(type: Type) -> bool:
    """Small tables of integers stay in the graph, where lowering can compute with them."""
    return type.dtype.startswith("float") or type.row_size > _LARGEST_INTEGER_TABLE


def spelled(value: Any) -> Any:
    """A value as plain tuples whose `repr` is exact, which that of a row type is not."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Graph):
        numbers = {node: number for number, node in enumerate(value.nodes)}
        nodes = [(spelled(node.op), [numbers[x] for x in node.inputs]) for node in value.nodes]
        return nodes, len(value.inputs), len(value.outputs), [numbers[y] for y in value.roots]
    if isinstance(value, tuple):
        return (*map(spelled, value),)
    if is_dataclass(value):
        return type(value).__qualname__, *map(spelled, vars(value).values())
    return value.hex() if isinstance(value, bytes) else value

"""Making new graphs from old ones."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dunnock.graph.node import Graph, Node, Op, ancestors, made_for
from dunnock.graph.pairs import Pairs
from dunnock.graph.types import BatchSize, Rows, Steps, Type

Rule = Callable[[Node], Node | None]


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`roots`, computed from the replacements in place of the nodes that they replace."""
    roots = list(roots)
    new = dict(replacements)
    for node in ancestors(roots, stop=replacements):
        if node not in new:
            new[node] = node.with_inputs(new[operand] for operand in node.inputs)
    return [new[root] for root in roots]


def inline(graph: Graph, arguments: Sequence[Node]) -> list[Node]:
    """The outputs of `graph` applied to `arguments`."""
    return substitute(graph.outputs, dict(zip(graph.inputs, arguments, strict=True)))


def rebuild(graph: Graph, build: Callable[[Node, list[Node]], Node]) -> Graph:
    """The graph in which each node has become `build(node, its rebuilt operands)`."""
    new: dict[Node, Node] = {}
    for origin, nodes in itertools.groupby(graph.nodes, lambda node: node.origin):
        with made_for(origin):
            for node in nodes:
                new[node] = build(node, [new[operand] for operand in node.inputs])
    if all(map(operator.is_, new, new.values())):
        return graph  # It already knows its nodes and their users.
    return Graph(
        tuple(new[node] for node in graph.inputs),
        tuple(new[node] for node in graph.outputs),
        tuple((new[leaf], new[value]) for leaf, value in graph.updates),
    )


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Offer every node to `rule`, operands first and inner graphs too. `None` keeps the node."""

    def build(node: Node, operands: list[Node]) -> Node:
        if inner := inner_graphs(node.op):
            changes: Any = {field: rewrite(body, rule) for field, body in inner.items()}
            node = Node(dataclasses.replace(node.op, **changes), *operands)
        else:
            node = node.with_inputs(operands)
        return rule(node) or node

    return rebuild(graph, build)


def row_types(node: Node) -> list[Rows]:
    """The row types that a node mentions. An op can measure rows that its result doesn't have."""
    named = [node.rows, *vars(node.op).values()]
    named += [side for each in named if isinstance(each, Pairs) for side in vars(each).values()]
    return [each for each in named if isinstance(each, Rows)]


def inner_graphs(op: Op) -> dict[str, Graph]:
    fields = vars(op)
    if Graph not in map(type, fields.values()):  # As for nearly all ops, and this test is quick.
        return {}
    return {field: value for field, value in fields.items() if type(value) is Graph}


def nested_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those of the graphs inside them."""
    for node in nodes:
        yield node
        for inner in inner_graphs(node.op).values():
            yield from nested_nodes(inner.nodes)


def with_rows(value: Any, rows: Mapping[Any, Any]) -> Any:
    """A graph, op, type or shape with some row types replaced, and the layouts made from them."""
    match value:
        case Graph():
            return rebuild(value, lambda node, operands: Node(with_rows(node.op, rows), *operands))
        case Op() | Pairs():
            changes = {field: with_rows(old, rows) for field, old in vars(value).items()}
            return dataclasses.replace(value, **changes)
        case Type():
            return value.with_shape(with_rows(value.shape, rows))
        case tuple():
            return tuple(with_rows(item, rows) for item in value)
        case Rows() if value in rows:
            return rows[value]
        case BatchSize(factor, power) if BatchSize() in rows:
            return math.prod([factor, *[rows[BatchSize()]] * power])
        case Steps():
            base = rows.get(Steps(value.source, value.samples))
            if isinstance(base, Steps):
                return functools.reduce(lambda steps, by: steps.resized(*by), value.resizes, base)
            return dataclasses.replace(value, samples=with_rows(value.samples, rows))
    return value

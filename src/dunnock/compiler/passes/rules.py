"""Applying a rule to the ops of one kind, which is all that most passes do."""

from __future__ import annotations

from types import UnionType

from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import Rule, rebuild


def rewrite_ops(graph: Graph, kind: type | UnionType, rule: Rule) -> Graph:
    """Offer `rule` each node whose op is of that `kind`. A graph with none isn't rebuilt.

    Unlike `rewrite`, it leaves inner graphs alone. Scans must be open, and the body of a `Repeat`
    has been through every pass already.
    """
    if not any(isinstance(node.op, kind) for node in graph.nodes):
        return graph

    def build(old: Node, operands: list[Node]) -> Node:
        node = old.with_inputs(operands)
        return (rule(node) or node) if isinstance(node.op, kind) else node

    return rebuild(graph, build)

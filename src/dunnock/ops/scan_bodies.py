"""Rewriting a graph as if the steps of its scans were part of it."""

from __future__ import annotations

from collections.abc import Callable

from dunnock.graph.node import Graph, Node, between
from dunnock.graph.rewrite import rebuild
from dunnock.ops.scan import Scan, body_of


def rebuild_through_scans(graph: Graph, build: Callable[[Node, list[Node]], Node]) -> Graph:
    """As `rebuild`. A node in a scan's body is given what the scan captures, not placeholders.

    Whatever `build` makes there that doesn't read the state ends up outside the scan.
    """

    def through(node: Node, operands: list[Node]) -> Node:
        if not isinstance(scan := node.op, Scan):
            return build(node, operands)
        states = scan.body.inputs[: scan.carries]
        new = dict(zip(scan.body.inputs, [*states, *operands[scan.carries :]], strict=True))
        for inner in scan.body.nodes:
            if inner not in new:
                new[inner] = build(inner, [new[operand] for operand in inner.inputs])
        nexts = [new[output] for output in scan.body.outputs]
        body, captured = body_of(states, dict.fromkeys([*states, *between(states, nexts)]), nexts)
        return Node(Scan(scan.layout, scan.reverse, body), *operands[: scan.carries], *captured)

    return rebuild(graph, through)

"""Graphs as text, one node a line; and tables."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from dunnock.graph.node import Graph, Node, Placeholder
from dunnock.graph.rewrite import attributes, inner_graphs


def format_graph(graph: Graph) -> str:
    names = {node: f"%{number}" for number, node in enumerate(graph.nodes)}
    lines = [
        f"{names[node]}: {node.type} = {_format_node(node, names)}"
        for node in graph.nodes
        if not isinstance(node.op, Placeholder)
    ]
    lines += [f"update {names[leaf]} to {names[value]}" for leaf, value in graph.updates]
    lines.append(f"return {', '.join(names[node] for node in graph.outputs)}")
    inputs = ", ".join(f"{names[node]}: {node.type}" for node in graph.inputs)
    return f"graph({inputs}):\n" + textwrap.indent("\n".join(lines), "  ")


def table(rows: Sequence[Sequence[str]], *, left: int) -> str:
    """Rows in columns, of which the first `left` are aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if number < left else cell.rjust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def _format_node(node: Node, names: dict[Node, str]) -> str:
    inner = inner_graphs(node.op)
    arguments = [names[operand] for operand in node.inputs]
    arguments += [
        f"{field}={value!r}" for field, value in attributes(node.op).items() if field not in inner
    ]
    bodies = [textwrap.indent(format_graph(body), "  ") for body in inner.values()]
    return "\n".join([f"{node.op.name}({', '.join(arguments)})", *bodies])

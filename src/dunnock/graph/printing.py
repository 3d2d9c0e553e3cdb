"""Text for people to read: graphs, tables, and reprs in the form of constructor calls."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.graph.node import Graph, Node, Placeholder
from dunnock.graph.rewrite import inner_graphs

_WIDTH, _MOST_NUMBERS = 88, 8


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


def call_text(name: str, given: Sequence[Any], options: Mapping[str, Any] | None = None) -> str:
    """A call on one line if it is short, and otherwise with a line for each argument."""
    parts = [*map(short, given), *(f"{key}={short(x)}" for key, x in (options or {}).items())]
    line = f"{name}({', '.join(parts)})"
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    return f"{name}(\n" + "".join(textwrap.indent(f"{part},\n", "    ") for part in parts) + ")"


def short(value: Any) -> str:
    """A `repr` without addresses or long runs of numbers. A function goes by its name."""
    match value:
        case functools.partial():
            return call_text(short(value.func), value.args, value.keywords)
        case np.ndarray() if value.size > _MOST_NUMBERS:
            return f"<{value.dtype} array of shape {value.shape}>"
        case np.ndarray() | np.generic():
            return repr(value.tolist())
        case list() if len(value) > _MOST_NUMBERS and not callable(value[0]):
            return f"<list of {len(value)}>"
        case list():
            return f"[{', '.join(map(short, value))}]"
        case dict():
            return "{" + ", ".join(f"{key!r}: {short(x)}" for key, x in value.items()) + "}"
    if inspect.isroutine(value):
        return value.__name__.lstrip("_")
    if dataclasses.is_dataclass(value) and not callable(value):
        return f"<{type(value).__name__}>"
    is_data = hasattr(value, "shape") and hasattr(value, "__array__")
    return f"<{type(value).__name__} of shape {tuple(value.shape)}>" if is_data else repr(value)


def stable_repr(value: Any) -> str:
    """As `short`, without any memory address, so that it is the same in every process."""
    return re.sub(" at 0x[0-9a-fA-F]+", "", short(value))


def _format_node(node: Node, names: dict[Node, str]) -> str:
    inner = inner_graphs(node.op)
    arguments = [names[operand] for operand in node.inputs]
    arguments += [
        f"{field}={value!r}" for field, value in vars(node.op).items() if field not in inner
    ]
    bodies = [textwrap.indent(format_graph(body), "  ") for body in inner.values()]
    return "\n".join([f"{node.op.name}({', '.join(arguments)})", *bodies])

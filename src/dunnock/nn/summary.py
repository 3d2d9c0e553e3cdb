"""A model's layers as a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dunnock.formats.record import Blueprint
from dunnock.graph.node import Node
from dunnock.graph.types import Steps


class Text(str):
    """Text that an interactive prompt shows as it is, not quoted."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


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


def owner(weight: str, layers: Sequence[str]) -> str:
    """The innermost of `layers` that a weight belongs to, or "" for none."""
    return max((name for name in layers if weight.startswith(name + ".")), key=len, default="")


def summarise(blueprint: Blueprint) -> str:
    nodes, layers = blueprint.weight_nodes, list(blueprint.layer_nodes)
    counts: Counter[str] = Counter()
    for name, node in nodes.items():
        counts[owner(name, layers)] += node.type.row_size

    rows = [("Layer", "Kind", "Output", "Weights")]
    for name, node in zip(blueprint.inputs or ["input"], blueprint.input_nodes, strict=True):
        rows.append((name, "Input", _shape(node), ""))
    for layer, node in zip(blueprint.layers, blueprint.layer_nodes.values(), strict=True):
        count = counts[layer.name]
        rows.append((layer.name, layer.kind, _shape(node), f"{count:,}" if count else ""))
    outputs = ", ".join(map(_shape, blueprint.output_nodes))
    rows.append(("output", "", outputs, f"{counts['']:,}" if counts[""] else ""))

    trainable = sum(nodes[w.name].type.row_size for w in blueprint.weights if w.trainable)
    others = counts.total() - trainable
    totals = f"{trainable:,} trainable values" + (f" and {others:,} others" if others else "")
    return f"{table(rows, left=3)}\n{totals}, in {blueprint.dtype}"


def _shape(node: Node) -> str:
    rows = ["batch", "time"] if isinstance(node.rows, Steps) else ["batch"] if node.rows else []
    return f"({', '.join([*rows, *map(str, node.type.row_shape)])})"

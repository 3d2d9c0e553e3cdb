"""A model's layers as a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dunnock.graph.node import Node
from dunnock.graph.printing import table
from dunnock.graph.types import Steps
from dunnock.network.blueprint import Blueprint


class Text(str):
    """Text that an interactive prompt shows as it is, not quoted."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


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

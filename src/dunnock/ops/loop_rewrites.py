"""Rewrites that must know how a loop stacks its passes: giving it other rows, and unrolling it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from dunnock.graph.node import Graph, Node, between
from dunnock.graph.rewrite import inline, inner_graphs, rebuild, with_rows
from dunnock.graph.types import ShapeError
from dunnock.ops import shapes
from dunnock.ops.loop import Iterate, hoisted, pass_axis
from dunnock.ops.scan import Result
from dunnock.ops.tensor import Tensor

_MOST_UNROLLED = 64  # Passes. The time to compile grows with each.


def graph_with_rows(graph: Graph, rows: Mapping[Any, Any]) -> Graph:
    """As `with_rows`, where rows may become a fixed axis in a graph that has loops."""
    return rebuild(graph, lambda node, operands: node_with_rows(node, operands, rows))


def node_with_rows(node: Node, operands: Sequence[Node], rows: Mapping[Any, Any]) -> Node:
    """A loop's passes lie after rows but before a fixed axis, so the two may change places."""

    def swapped(old: Node, new: Node) -> Node:
        return shapes.swapaxes(Tensor(new), 0, 1).node if old.rows and not new.rows else new

    if inner := inner_graphs(op := node.op):
        bodies = {field: graph_with_rows(body, rows) for field, body in inner.items()}
        others = {field: with_rows(x, rows) for field, x in vars(op).items() if field not in inner}
        op = dataclasses.replace(op, **bodies, **others)
    else:
        op = with_rows(op, rows)
    if isinstance(op, Iterate):
        carries, xs, captured = op.split(operands)
        return Node(op, *carries, *map(swapped, op.split(node.inputs)[1], xs), *captured)
    new = Node(op, *operands)
    if isinstance(op, Result) and isinstance(loop := operands[0].op, Iterate):
        return swapped(node, new) if op.index >= loop.carries else new
    return new


def unrolling(sources: Sequence[Node], roots: Sequence[Node]) -> dict[Node, Node]:
    """New nodes for those between `sources` and `roots`, with each loop's passes written out."""
    new: dict[Node, Node] = {}
    results: dict[Node, list[Node]] = {}
    for node in between(sources, roots):
        operands = [new.get(x, x) for x in node.inputs]
        if isinstance(node.op, Iterate):
            results[node] = _passes(*hoisted(node.op, operands))
        elif isinstance(node.op, Result) and node.inputs[0] in results:
            new[node] = results[node.inputs[0]][node.op.index]
        else:
            new[node] = node.with_inputs(operands)
    return {old: node for old, node in new.items() if node is not old}


def _passes(op: Iterate, operands: Sequence[Node]) -> list[Node]:
    if op.length is None or op.length > _MOST_UNROLLED:
        raise ShapeError(
            "scan: a loop that reads the state is unrolled, so it needs a length or max_steps of "
            f"at most {_MOST_UNROLLED}, not {op.length}."
        )
    inner = unrolling(op.body.inputs, op.body.outputs)
    body = Graph(op.body.inputs, tuple(inner.get(y, y) for y in op.body.outputs))
    (carries, xs, captured), order, ys = op.split(operands), -1 if op.reverse else 1, []
    for number in range(op.length)[::order]:
        slices = [Tensor(x)[(slice(None),) * pass_axis(x) + (number,)].node for x in xs]
        outputs = inline(body, [*carries, *slices, *captured])
        carries = outputs[: op.carries]
        ys.append(map(Tensor, outputs[op.carries :]))
    stacked = (shapes.stack(each, pass_axis(each[0])) for each in zip(*ys[::order], strict=True))
    return [*carries, *(y.node for y in stacked)]

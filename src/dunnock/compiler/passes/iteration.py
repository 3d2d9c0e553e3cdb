"""Loops become scans, which have kernels, wherever they can."""

from __future__ import annotations

import dataclasses

from dunnock.autodiff.batching import batched
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import inline, nested_nodes, rebuild
from dunnock.graph.types import NUMBERS, Samples, Steps, samples_of
from dunnock.ops import arithmetic, leaves, reductions, sequences, shapes
from dunnock.ops.indexing import Take
from dunnock.ops.loop import Iterate
from dunnock.ops.primitive import View
from dunnock.ops.scan import Result, close_loop, final_state
from dunnock.ops.tensor import Tensor

_ONE = Samples(1)
# A scan stores values for all its steps. A loop with more than this runs a pass at a time.
_MOST_ELEMENTS = 2**26


def lower_loops(graph: Graph) -> Graph:
    """Drop the ys that nothing reads, and make scans of the loops that suit one.

    A graph has one batch, so only one that has no other can hold these scans.
    """
    if not any(isinstance(node.op, Iterate) for node in graph.nodes):
        return graph
    rows = (node.rows for node in graph.nodes if isinstance(node.rows, Samples | Steps))
    has_room = all(samples_of(each) == _ONE for each in rows)
    results: dict[Node, dict[int, Node]] = {}

    def build(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Result) and node.inputs[0] in results:
            return results[node.inputs[0]][node.op.index]
        if not isinstance(op := node.op, Iterate):
            return node.with_inputs(operands)
        used = {user.op.index for user in graph.users[node] if isinstance(user.op, Result)}
        kept = sorted(used.union(range(op.carries)))
        body = Graph(op.body.inputs, tuple(op.body.outputs[index] for index in kept))
        op = dataclasses.replace(op, body=body, stops=op.stops and len(kept) == op.carries)
        loop = Node(op, *operands)
        if has_room and suits_a_scan(op):
            found = [y.node for y in _as_scan(op, [*map(Tensor, operands)])]
        else:
            found = [Node(Result(index), loop) for index in range(len(kept))]
        results[node] = dict(zip(kept, found, strict=True))
        return loop

    return rebuild(graph, build)


def suits_a_scan(op: Iterate) -> bool:
    nodes = [*nested_nodes(op.body.nodes)]
    captured = set(op.split(op.body.inputs)[2])
    size = sum(x.type.row_size for x in nodes if x not in captured and not isinstance(x.op, View))
    simple = not any(node.rows or node.op.runs_in_python for node in nodes)
    return simple and not op.stops and size * (op.length or 0) <= _MOST_ELEMENTS


def _as_scan(op: Iterate, operands: list[Tensor]) -> list[Tensor]:
    """The body, mapped over the steps of one sequence."""
    assert op.length
    layout, (initial, xs, captured) = Steps(op.length, _ONE), op.split(operands)
    states = [leaves.placeholder(x.type.with_shape((layout, *x.shape))) for x in initial]
    steps = [Take(0)(x, leaves.Times(layout)()) for x in xs]
    holes = [leaves.placeholder(x.type).node for x in op.body.inputs[: op.carries + op.scanned]]
    outputs = [*map(Tensor, inline(op.body, holes + [x.node for x in captured]))]
    outputs = batched(outputs, dict(zip(holes, states + steps, strict=True)), layout)
    starts = [shapes.broadcast_to(x[None], (_ONE, *x.shape)) for x in initial]
    if states:
        outputs = close_loop(states, starts, outputs[: op.carries], outputs, reverse=op.reverse)
    finals = [final_state(y, x, reverse=op.reverse) for y, x in zip(outputs, starts, strict=False)]
    ys = [sequences.padded(y, op.length) for y in outputs[op.carries :]]
    return [*map(_only_row, finals + ys)]


def _only_row(x: Tensor) -> Tensor:
    [numbers] = arithmetic.promote(x, accepts=NUMBERS)
    return shapes.squeeze(reductions.Sum((0,))(numbers), 0).astype(x.dtype)

"""Lowers the body of each native loop, as a graph of its own."""

from __future__ import annotations

from collections.abc import Callable

from dunnock.compiler.passes.iteration import NativeLoop
from dunnock.compiler.passes.lowered import Repeat, copy
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import rebuild
from dunnock.ops import arithmetic, leaves, reductions
from dunnock.ops.control import Check
from dunnock.ops.primitive import View
from dunnock.ops.scan import Result
from dunnock.ops.tensor import Tensor

Lower = Callable[[Graph], tuple[Graph, list[Check]]]


def build_repeats(graph: Graph, lower: Lower) -> Graph:
    """Replace each `NativeLoop` by a `Repeat`, whose first carry is its status."""
    if not any(isinstance(node.op, NativeLoop) for node in graph.nodes):
        return graph

    def build(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Result) and isinstance(node.inputs[0].op, NativeLoop):
            return Node(Result(node.op.index + 1), *operands)
        if not isinstance(op := node.op, NativeLoop):
            return node.with_inputs(operands)
        outputs = (_status(op, op.body.outputs[0]), *op.body.outputs)
        body, checks = lower(Graph(op.body.inputs, outputs))
        fault, status = map(Tensor, body.outputs[:2])
        status = arithmetic.where(fault > 0, fault, status) if checks else status
        before = leaves.placeholder(status.type).node
        body = Graph((before, *body.inputs), (status.node, *body.outputs[2:]))
        # The body was lowered for contiguous inputs, so a view is copied first.
        others = (copy(x) if isinstance(x.op, View) else x for x in operands[op.carries :])
        repeat = Repeat(body, op.carries + 1, op.scanned, op.length, op.reverse, tuple(checks))
        return Node(repeat, _status(op, operands[0]), *operands[: op.carries], *others)

    return rebuild(graph, build)


def _status(op: NativeLoop, running: Node) -> Node:
    """-1 once a `while_loop` has no member that is still `running`, and otherwise 0."""
    if not op.stops:
        return leaves.as_tensor(0).node
    return arithmetic.where(reductions.any(Tensor(running)), 0, -1).astype("int32").node

"""Run-time checks, as one number that the generated code tests before it changes anything."""

from __future__ import annotations

from dunnock.compiler.passes.lowered import Repeat
from dunnock.compiler.passes.rules import rewrite_ops
from dunnock.graph.node import Graph, Node, made_for
from dunnock.ops import arithmetic, leaves, reductions
from dunnock.ops.control import Check
from dunnock.ops.scan import Result
from dunnock.ops.tensor import Tensor


def gather_checks(graph: Graph) -> tuple[Graph, list[Check]]:
    """Replace the checks by a new first output: 0, or `k` if the first to fail is `checks[-k]`.

    Before: take(table, check(ids, valid))
    After:  where(any(~valid), 1, 0), take(table, ids)
    """
    found: list[tuple[Check, Node]] = []

    def remove(node: Node) -> Node:
        if isinstance(node.op, Repeat):
            status, checks = Tensor(Node(Result(0), node)), node.op.checks
            found.extend((x, (status != len(checks) - n).node) for n, x in enumerate(checks))
        if not isinstance(node.op, Check):
            return node
        found.append((node.op, node.inputs[1]))
        return node.inputs[0]

    graph = rewrite_ops(graph, Check | Repeat, remove)
    # Report bad input before the NaN that it causes.
    found.sort(key=lambda check: check[0].numeric)
    fault = leaves.as_tensor(0)
    for code, (_, valid) in enumerate(reversed(found), 1):
        with made_for("checks"):
            fault = arithmetic.where(reductions.any(~Tensor(valid)), code, fault)
    checks = [check for check, _ in found]
    return Graph(graph.inputs, (fault.node, *graph.outputs), graph.updates), checks

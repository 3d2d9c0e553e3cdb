"""Which sums need float64 to stay accurate, and which products are quicker in bfloat16."""

from __future__ import annotations

import math

from dunnock.compiler.fusion import left_operand
from dunnock.compiler.passes.simplify import column_letter
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import rewrite
from dunnock.graph.types import Rows
from dunnock.ops.indexing import ScatterAdd
from dunnock.ops.products import Contract, RoundedContract
from dunnock.ops.sequences import SumSteps
from dunnock.ops.tensor import Tensor

_FEW_TERMS = 4096
# Each operand is rounded and packed as the kernel runs, so it must then be used this many times.
_FEWEST_USES = 16
_SHORTEST_SUM = 16


def widen_scatters(graph: Graph) -> Graph:
    """A scatter adds one term after another, not in blocks, so a long one runs in float64.

    Before: sum_steps(x)
    After:  sum_steps(x.astype(float64)).astype(float32)
    """
    return rewrite(graph, _widen)


def _widen(node: Node) -> Node | None:
    if isinstance(node.op, ScatterAdd):
        ids = node.inputs[1].shape[node.op.axis :]
        long = any(isinstance(extent, Rows) for extent in ids) or math.prod(ids) > _FEW_TERMS
    else:
        long = isinstance(node.op, SumSteps)
    if not long or node.dtype != "float32":
        return None
    wide = node.with_inputs([Tensor(node.inputs[0]).astype("float64").node, *node.inputs[1:]])
    return Tensor(wide).astype("float32").node


def choose_precision(graph: Graph, able: bool) -> Graph:
    """Make every `RoundedContract` a plain one, unless the processor is `able` and it pays."""
    if not any(isinstance(node.op, RoundedContract) for node in graph.nodes):
        return graph

    def choose(node: Node) -> Node | None:
        op = node.op
        if not isinstance(op, RoundedContract) or (able and _pays(op, node)):
            return None
        return Node(Contract(op.left, op.right, op.result), *node.inputs)

    return rewrite(graph, choose)


def _pays(op: Contract, node: Node) -> bool:
    column, extents = column_letter(op, *node.inputs), op.extents(*node.inputs)
    left, right = (op.right, op.left) if left_operand(node) else (op.left, op.right)
    if node.dtype != "float32" or column is None or column in left:
        return False

    def size(letters: set[str]) -> float:
        return math.prod(n if isinstance(n := extents[c], int) else math.inf for c in letters)

    rows, depth = size(set(left) - set(right)), size(set(left) - set(op.result))
    return min(rows, extents[column]) >= _FEWEST_USES and depth >= _SHORTEST_SUM

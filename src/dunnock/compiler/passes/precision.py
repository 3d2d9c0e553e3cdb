"""Which sums need float64 to stay accurate, and which products are quicker in bfloat16."""

from __future__ import annotations

import math

from dunnock.compiler.fusion import left_operand
from dunnock.compiler.passes.rules import rewrite_ops
from dunnock.compiler.passes.simplify import column_letter
from dunnock.graph.node import Graph, Node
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
    return rewrite_ops(graph, ScatterAdd | SumSteps, _widen)


def _widen(node: Node) -> Node | None:
    if node.dtype != "float32":
        return None
    if isinstance(node.op, ScatterAdd):
        ids = node.inputs[1].shape[node.op.axis :]
        if not any(isinstance(extent, Rows) for extent in ids) and math.prod(ids) <= _FEW_TERMS:
            return None
    wide = node.with_inputs([Tensor(node.inputs[0]).astype("float64").node, *node.inputs[1:]])
    return Tensor(wide).astype("float32").node


def choose_precision(graph: Graph, has_bfloat16: bool) -> Graph:
    """Make every `RoundedContract` a plain one, unless the processor `has_bfloat16` and it pays."""

    def choose(node: Node) -> Node | None:
        op = node.op
        assert isinstance(op, RoundedContract)
        if has_bfloat16 and _pays(op, node):
            return None
        return Node(Contract(op.left, op.right, op.result), *node.inputs)

    return rewrite_ops(graph, RoundedContract, choose)


def _pays(op: Contract, node: Node) -> bool:
    column, extents = column_letter(op, *node.inputs), op.extents(*node.inputs)
    left, right = (op.right, op.left) if left_operand(node) else (op.left, op.right)
    if node.dtype != "float32" or column is None or column in left:
        return False

    def size(letters: set[str]) -> float:
        return math.prod(n if isinstance(n := extents[c], int) else math.inf for c in letters)

    rows, depth = size(set(left) - set(right)), size(set(left) - set(op.result))
    return min(rows, extents[column]) >= _FEWEST_USES and depth >= _SHORTEST_SUM

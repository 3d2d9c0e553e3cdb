"""Sums that would lose their accuracy in float32."""

from __future__ import annotations

import math

from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import rewrite
from dunnock.graph.types import Rows
from dunnock.ops.indexing import ScatterAdd
from dunnock.ops.sequences import SumSteps
from dunnock.ops.tensor import Tensor

_FEW_TERMS = 4096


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

"""Fuse attention, so that the score matrix is never stored."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.compiler.passes.lowered import Owners, Starts, TakeRows, copy
from dunnock.graph.node import Graph, Node
from dunnock.graph.pairs import Pairs
from dunnock.graph.rewrite import rebuild, row_types
from dunnock.graph.types import Steps, require
from dunnock.ops import attention, leaves
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.fused_attention import TABLES, Attend, Segments, group_attention, has_pairs
from dunnock.ops.primitive import View
from dunnock.ops.shapes import Broadcast, Reshape, Slice, Transpose
from dunnock.ops.tensor import Tensor


def fuse_attention(graph: Graph) -> Graph:
    """Leave all work on pairs to `Attend` ops. Scans must be open."""
    if not any(isinstance(node.op, Attend) or has_pairs(node) for node in graph.nodes):
        return graph
    _require_pairs_inside(graph)
    return rebuild(group_attention(graph, _with_segments), _with_contiguous_heads)


def _require_pairs_inside(graph: Graph) -> None:
    """Only a damaged file can fail this."""
    require(not any(map(has_pairs, graph.roots)), "Attention's pairs can't be a result.")
    for node in graph.nodes:
        named = (*row_types(node), *(x.rows for x in node.inputs))
        if any(isinstance(each, Pairs) for each in named):
            uniform = isinstance(node.op, Broadcast) and not node.inputs[0].shape
            known = uniform or isinstance(node.op, Pointwise | attention.PairOp)
            require(known, f"Attention's pairs can't be used in a {node.op.name}.")


def _with_segments(op: Attend, operands: Sequence[Node], in_loop: bool) -> list[Node]:
    return _for_each_query(op, operands) if in_loop else _for_each_sample(op, operands)


def _for_each_sample(op: Attend, operands: Sequence[Node]) -> list[Node]:
    zeros = leaves.zeros((op.pairs.samples,), "int32")

    def tables(side: Steps | int) -> tuple[Tensor, Tensor]:
        if isinstance(side, Steps):
            return Starts(side)(), leaves.Lengths(side)()
        return zeros, leaves.full(zeros.shape, side, "int32")

    segments = Segments(*tables(op.pairs.queries), *tables(op.pairs.keys), zeros, zeros)
    return op.over(segments, operands)


def _for_each_query(whole: Attend, operands: Sequence[Node]) -> list[Node]:
    """In a time loop, each query is a segment of its own, so that the op works row by row."""
    types = (each.with_shape((each.rows, 1, *each.row_shape)) for each in whole.results)
    op = Attend(whole.body, tuple(types))
    queries, keys = op.pairs.queries, op.pairs.keys
    assert isinstance(queries, Steps) and isinstance(keys, Steps)
    key_starts, key_counts = (
        Tensor(Node(TakeRows(), table(keys)().node, Owners(queries)().node))
        for table in (Starts, leaves.Lengths)
    )
    times = leaves.Times(queries)()
    zeros = leaves.zeros_like(times)
    segments = Segments(zeros, leaves.ones_like(times), key_starts, key_counts, times, zeros)
    operands = [
        x if position in op.key_operands or not x.rows else _with_one_query(x)
        for position, x in enumerate(operands, TABLES)
    ]
    results = zip(op.over(segments, operands), whole.results, strict=True)
    return [Node(Reshape(type.shape), result) for result, type in results]


def _with_one_query(x: Node) -> Node:
    return Node(Reshape((x.rows, 1, *x.type.row_shape)), x)


def _with_contiguous_heads(node: Node, operands: list[Node]) -> Node:
    """The kernel needs the values of each head side by side."""
    if isinstance(node.op, Attend):
        operands = [x if len(x.shape) < 3 or _is_contiguous(x) else copy(x) for x in operands]
    return node.with_inputs(operands)


def _is_contiguous(x: Node) -> bool:
    """Whether the last axis is sure to have a stride of 1, wherever `x` is put."""
    match x.op:
        case Transpose(axes) if axes[-1] != len(axes) - 1:
            return False
        case Reshape() if x.inputs[0].shape[-1:] in [(), (1,)]:
            return False
        case Transpose() | Reshape() | Slice():
            return _is_contiguous(x.inputs[0])
    return not isinstance(x.op, View)

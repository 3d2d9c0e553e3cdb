"""Attention's ops. A tensor of pairs is (batch, heads, queries, keys), padded and then masked."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.formats.onnx.exports.builder import Builder
from dunnock.graph.node import Node
from dunnock.graph.pairs import Pairs
from dunnock.graph.types import Rows, Steps, Type
from dunnock.ops import attention, shapes


def emit(b: Builder, node: Node) -> str | None:
    """The name of the node's value, if its op is of this family."""
    x, op = [b.names[operand] for operand in node.inputs], node.op
    if isinstance(op, shapes.Broadcast) and isinstance(node.rows, Pairs):
        return x[0]
    if not isinstance(op, attention.PairOp):
        return None
    if isinstance(op.pairs.samples, Steps):
        raise ValueError("Attention within each step of a sequence has no ONNX form.")
    whole = b.outer or b  # A scan's step has one query, and all the keys.

    def by_head(position: int, *order: int) -> str:
        if position == op.key_operand:
            return b.transpose(_masked(b, whole, x[position], node.inputs[position].type), order)
        own = b.masked(x[position], node.inputs[position].type)
        return b.transpose(b.unsqueeze(own, [1] * b.inside), order)

    def by_time(y: str, *order: int) -> str:
        return b.op("Squeeze", y, [2]) if b.inside else b.transpose(y, order)

    def seen(fill: float) -> str:
        return b.op("Where", _seen(b, whole, op.pairs), x[0], b.constant(fill, node.dtype))

    match op:
        case attention.PairDots():
            return b.op("MatMul", by_head(0, 0, 2, 1, 3), by_head(1, 0, 2, 3, 1))
        case attention.WeightedSums(for_keys=for_keys):
            weights = b.transpose(seen(0), (0, 1, 3, 2) if for_keys else range(4))
            return by_time(b.op("MatMul", weights, by_head(1, 0, 2, 1, 3)), 0, 2, 1, 3)
        case attention.SpreadPairs():
            return b.unsqueeze(by_head(0, 0, 2, 1), [3])
        case attention.SumPairs():
            return by_time(b.op("ReduceSum", seen(0), [3], keepdims=0), 0, 2, 1)
        case attention.PeakScores():
            return by_time(b.op("ReduceMax", seen(-np.inf), [3], keepdims=0), 0, 2, 1)
    return b.cast(_times(whole, op.pairs.keys), "int32")


def _masked(b: Builder, whole: Builder, x: str, type: Type) -> str:
    """`x` with zeros in its padding, since a weight of zero doesn't hide a NaN."""
    if not isinstance(type.rows, Steps):
        return x
    return b.op("Where", b.unsqueeze(whole.mask(type.rows), [2, 3]), x, b.constant(0, type.dtype))


def _times(b: Builder, side: Rows | int) -> Any:
    return b.counting(side) if isinstance(side, Rows) else b.constant(range(side))


def _seen(b: Builder, whole: Builder, pairs: Pairs) -> str:
    """Whether each pair is real."""
    if pairs not in b.seen:
        keys = _times(whole, pairs.keys)
        queries = b.time or b.unsqueeze(_times(b, pairs.queries), [1])
        age = b.op("Sub", queries, keys)
        conditions = [b.op("GreaterOrEqual", age, 0)] if pairs.causal else []
        conditions += [b.op("Less", age, pairs.window)] if pairs.window else []
        if isinstance(pairs.keys, Steps):
            conditions.append(b.unsqueeze(whole.mask(pairs.keys), [1, 2]))
        if isinstance(pairs.queries, Steps) and not b.inside:
            conditions.append(b.unsqueeze(b.mask(pairs.queries), [1, 3]))
        b.seen[pairs] = conditions[0] if conditions else b.constant(True, "bool")
        for condition in conditions[1:]:
            b.seen[pairs] = b.op("And", b.seen[pairs], condition)
    return b.seen[pairs]

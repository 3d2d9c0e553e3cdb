"""Attention's ops. A tensor of pairs is (batch, heads, queries, keys), padded and then masked."""

from __future__ import annotations

import functools
import math

from dunnock.formats.onnx.exports.builder import OnnxBuilder
from dunnock.graph.node import Node
from dunnock.graph.pairs import Pairs
from dunnock.graph.types import Steps
from dunnock.ops import attention, shapes
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.match import operands_of

_HEADS_FIRST, _KEYS_LAST = (0, 2, 1, 3), (0, 2, 3, 1)
_MASKED = -1e30  # Unlike -inf, it leaves no NaN where a query sees no key.


def emit(b: OnnxBuilder, node: Node) -> str | None:
    """The name of the node's value, if its op is of this family or it ends a whole attention."""
    x, op = [b.names[operand] for operand in node.inputs], node.op
    if isinstance(op, shapes.Broadcast) and isinstance(node.rows, Pairs):
        return x[0]
    if not isinstance(op, attention.PairOp):
        return _whole_attention(b, node)
    if isinstance(op.pairs.samples, Steps):
        raise ValueError("Attention within each step of a sequence has no ONNX form.")

    def seen(fill: float) -> str:
        masks = _masks(b, op.pairs)
        if isinstance(op.pairs.queries, Steps) and not b.in_scan:
            masks.append(b.unsqueeze(b.mask(op.pairs.queries), [1, 3]))
        return _masked_scores(b, x[0], masks, b.constant(fill, node.dtype))

    match op:
        case attention.PairDots():
            return _dots(b, *node.inputs)
        case attention.WeightedSums(for_keys=True):
            weights = b.transpose(seen(0), (0, 1, 3, 2))
            sums = b.op("MatMul", weights, _queries(b, node.inputs[1], _HEADS_FIRST))
            return b.transpose(sums, _HEADS_FIRST)
        case attention.WeightedSums():
            return _weighted(b, seen(0), node.inputs[1])
        case attention.SpreadPairs():
            return b.unsqueeze(_queries(b, node.inputs[0], (0, 2, 1)), [3])
        case attention.ReducePairs():
            kind = "ReduceSum" if op.combine == "add" else "ReduceMax"
            return _by_time(b, b.op(kind, seen(op.start), [3], keepdims=0), (0, 2, 1))
    return b.cast((b.outer or b).arange(op.pairs.keys), "int32")


def _whole_attention(b: OnnxBuilder, node: Node) -> str | None:
    """With a Softmax: the form that runtimes fuse, and that loads as attention again."""
    if node.op != Elementwise("multiply"):
        return None
    sums = dots = node.inputs[0]
    if not isinstance(sums.op, attention.WeightedSums):
        return None
    while dots.inputs and not isinstance(dots.op, attention.PairDots):
        dots = dots.inputs[0]
    pairs, values = sums.op.pairs, sums.inputs[1].type
    masked = functools.partial(attention.masked_sums, pairs)
    if not sums.op.for_keys and (found := operands_of(node, masked, sums.inputs[0].type, values)):
        hidden = b.constant(-math.inf, node.dtype)
        scores = _masked_scores(b, b.names[found[0]], _masks(b, pairs), hidden)
        weights = b.op("Softmax", scores, axis=-1)
        # A query that sees no key has NaN weights.
        weights = b.op("Where", b.op("IsNaN", weights), b.constant(0, node.dtype), weights)
        return _weighted(b, weights, found[1])
    if dots.op != attention.PairDots(pairs) or sums.op.for_keys:
        return None
    types = *(x.type for x in dots.inputs), values, values.with_shape(())
    if not (found := operands_of(node, functools.partial(attention.softmax_sums, pairs), *types)):
        return None
    q, k, v, scale = found
    scores = b.op("Mul", _dots(b, q, k), b.names[scale])
    scores = _masked_scores(b, scores, _masks(b, pairs), b.constant(_MASKED, node.dtype))
    y = _weighted(b, b.op("Softmax", scores, axis=-1), v)
    if not pairs.window or pairs.keys == pairs.queries:
        return y
    # A window may lie wholly past the last key.
    keys = pairs.keys
    count = b.unsqueeze((b.outer or b).lengths(keys), [1]) if isinstance(keys, Steps) else keys
    first = b.op("Sub", b.time or b.arange(pairs.queries), pairs.window - 1)
    sees = b.unsqueeze(b.op("Less", first, count), [-1] if b.in_scan else [-2, -1])
    return b.op("Where", sees, y, b.constant(0, node.dtype))


def _dots(b: OnnxBuilder, q: Node, k: Node) -> str:
    return b.op("MatMul", _queries(b, q, _HEADS_FIRST), _keys(b, k, _KEYS_LAST))


def _weighted(b: OnnxBuilder, weights: str, v: Node) -> str:
    return _by_time(b, b.op("MatMul", weights, _keys(b, v, _HEADS_FIRST)), _HEADS_FIRST)


def _queries(b: OnnxBuilder, x: Node, order: tuple[int, ...]) -> str:
    """A scan's step has one query, and all the keys."""
    name = b.masked(b.names[x], x.type)
    return b.transpose(b.unsqueeze(name, [1]) if b.in_scan else name, order)


def _keys(b: OnnxBuilder, x: Node, order: tuple[int, ...]) -> str:
    """With zeros in the padding, since a weight of zero doesn't hide a NaN."""
    name = b.names[x]
    if isinstance(x.rows, Steps):
        real = b.unsqueeze((b.outer or b).mask(x.rows), [2, 3])
        name = b.op("Where", real, name, b.constant(0, x.dtype))
    return b.transpose(name, order)


def _by_time(b: OnnxBuilder, y: str, order: tuple[int, ...]) -> str:
    return b.op("Squeeze", y, [2]) if b.in_scan else b.transpose(y, order)


def _masked_scores(b: OnnxBuilder, x: str, masks: list[str], fill: str) -> str:
    return functools.reduce(lambda y, mask: b.op("Where", mask, y, fill), masks, x)


def _masks(b: OnnxBuilder, pairs: Pairs) -> list[str]:
    """The conditions for a query to see a key."""
    whole, masks = b.outer or b, []
    if isinstance(pairs.keys, Steps):
        masks.append(b.unsqueeze(whole.mask(pairs.keys), [1, 2]))
    if pairs.causal:
        keys, queries = whole.arange(pairs.keys), b.time or b.arange(pairs.queries)
        masks.append(b.op("LessOrEqual", keys, b.unsqueeze(queries, [1])))
        if pairs.window:
            diagonal = b.op("Squeeze", b.op("Sub", b.time, pairs.window - 1)) if b.in_scan else None
            masks[-1] = b.op("Trilu", masks[-1], diagonal or 1 - pairs.window)
    return masks

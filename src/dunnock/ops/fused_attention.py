"""Fused attention: one op for the scores, the softmax and the sums, as in flash attention.

Each *reduction* over (query, key) pairs recomputes its scores from the vectors, so the score matrix
is never stored. Reductions that can run together share one op, and so share that work.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, Node, Op, Placeholder, ancestors, made_for
from dunnock.graph.pairs import Pairs
from dunnock.graph.types import Array, Type, require
from dunnock.ops import attention
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.indexing import gathered
from dunnock.ops.scan import results_of
from dunnock.ops.scan_bodies import Carry, loop_members
from dunnock.ops.shapes import Broadcast

_Product = attention.PairDots | attention.WeightedSums
# Bounds on what one kernel keeps on the stack.
_MOST_PRODUCTS, _MOST_FEATURES = 128, 16 * attention.LARGEST_HEAD


class Segments(NamedTuple):
    """Tables with an entry for each run of queries that share their keys: usually, a sample.

    `offsets` is the time of the first query, counted from the first key. In a stream, the KV cache
    holds that many keys, which start at its row `oldest` and may wrap round its end.
    """

    query_starts: Any
    query_counts: Any
    key_starts: Any
    key_counts: Any
    offsets: Any
    oldest: Any


TABLES = len(Segments._fields)


@dataclass(frozen=True)
class Attend(Op):
    """(*the `Segments`, *operands, *histories) -> the results of the body's reductions.

    An operand has the rows of all the segments end to end, or a leading axis of segments. The
    body keeps the original row types, even in a time loop or a stream; only its arithmetic is used.
    A stream, which is one segment, may add a history (its KV cache) for each key or value operand.
    """

    name = "attend"
    body_has_rows = False
    body: Graph
    results: tuple[Type, ...]

    @property
    def pairs(self) -> Pairs:
        last = self.body.outputs[0].op
        assert isinstance(last, attention.PairOp)
        return last.pairs

    @property
    def key_operands(self) -> set[int]:
        """The positions of the operands that have a row for each key."""
        return {
            TABLES + self.body.inputs.index(node.inputs[node.op.key_operand])
            for node in self.body.nodes
            if isinstance(node.op, attention.PairOp) and node.op.key_operand is not None
        }

    def histories(self, operands: Sequence[Any]) -> dict[int, int]:
        """The position of each history, by that of its operand."""
        positions = range(TABLES + len(self.body.inputs), len(operands))
        return dict(zip(sorted(self.key_operands), positions, strict=False))

    def over(self, segments: Segments, operands: Sequence[Node]) -> list[Node]:
        return results_of(Node(self, *(table.node for table in segments), *operands))

    def infer(self, *operands: Type) -> Type:
        return Type.tuple_of(self.results)

    def evaluate(self, batch: Batch, *operands: Array) -> list[Array]:
        """For streams on the NumPy back end. It stores the scores of one segment at a time."""
        results = [np.zeros(batch.shape(each.shape), each.dtype) for each in self.results]
        given = dict(zip(self.body.inputs, operands[TABLES:], strict=False))
        tables = Segments(*operands[:TABLES])
        for new, old in self.histories(operands).items():
            rows = (tables.oldest[0] + np.arange(tables.offsets[0])) % max(len(operands[old]), 1)
            remembered = gathered(operands[old], rows)
            given[self.body.inputs[new - TABLES]] = np.concatenate([remembered, operands[new]])
        for number, entries in enumerate(zip(*tables, strict=True)):
            segment, values = _Segment(self.pairs, number, Segments(*entries)), dict(given)
            for node in self.body.nodes[len(values) :]:
                values[node] = segment.evaluate(batch, node, values)
            for result, node in zip(results, self.body.outputs, strict=True):
                for_keys = isinstance(node.op, attention.WeightedSums) and node.op.for_keys
                segment.rows(result, values[node].ndim - 1, for_keys)[...] = values[node]
        return results


class _Segment:
    """Evaluates a body on one segment, with dense (heads, queries, keys) scores."""

    def __init__(self, pairs: Pairs, number: int, entries: Segments) -> None:
        self._number, self._entries = number, entries
        self._times = np.arange(entries.key_counts, dtype="int32")
        queries = entries.offsets + np.arange(entries.query_counts)[:, None]
        starts, stops = pairs.seen_by(queries, entries.key_counts)
        self._seen = (starts <= self._times) & (self._times < stops)

    def rows(self, x: Array, rank: int, of_keys: bool) -> Array:
        """The segment's part of an array whose rows have `rank` axes."""
        start, count = self._entries[2:4] if of_keys else self._entries[:2]
        return (x[self._number] if x.ndim > rank + 1 else x)[start : start + count]

    def evaluate(self, batch: Batch, node: Node, values: dict[Node, Array]) -> Any:
        x = [values[operand] for operand in node.inputs]
        match op := node.op:
            case attention.PairDots():
                q, k = self.rows(x[0], 2, False), self.rows(x[1], 2, True)
                return np.einsum("qhs,khs->hqk", q, k)
            case attention.WeightedSums(for_keys=for_keys):
                equation = "hqk,qhs->khs" if for_keys else "hqk,khs->qhs"
                weights = np.where(self._seen, x[0], 0)
                return np.einsum(equation, weights, self.rows(x[1], 2, not for_keys))
            case attention.ReducePairs():
                combine = getattr(np, op.combine)
                return combine.reduce(x[0], -1, initial=op.start, where=self._seen).T
            case attention.SpreadPairs():
                own = node.inputs[0].inputs  # A softmax maximum from this same body.
                value = (x[0] if own else self.rows(x[0], 1, False)).T[..., None]
            case attention.KeyTimes():
                value = self._times
            case Pointwise():
                value = np.asarray(op.evaluate(batch, *x), node.dtype)
            case _:
                value = x[0]
        return np.broadcast_to(value, (node.shape[1], *self._seen.shape))


# (the op, its operands, whether it is in a time loop) -> its results
Apply = Callable[[Attend, list[Node], bool], list[Node]]


def group_attention(
    graph: Graph, apply: Apply, wanted: Callable[[Pairs], bool] = lambda pairs: True
) -> Graph:
    """Make an `Attend` of each group of reductions over `wanted` pairs. `apply` gives its segments.

    Before: e = exp(s - spread(peak(s))), with s = dots(q, k); sum(e), weighted_sums(e, v)
    After:  attend(*segments, q, k, v)
    """
    new: dict[Node, Node] = {}

    def rebuilt(nodes: Sequence[Node]) -> list[Node]:
        for node in ancestors(nodes, stop=new):
            if node not in new:
                new[node] = node.with_inputs(new[operand] for operand in node.inputs)
        return [new[node] for node in nodes]

    loops = loop_members(graph)
    for group in _groups(graph, loops):
        if wanted(group[0].inputs[0].shape[0]):
            with made_for(group[-1].origin):
                body, operands = _body(group)
                op = Attend(body, tuple(node.type for node in group))
                new |= zip(group, apply(op, rebuilt(operands), group[0] in loops), strict=True)
    return graph.with_roots(rebuilt(graph.roots))


def has_pairs(node: Node) -> bool:
    return isinstance(node.rows, Pairs)


def _pairs_behind(reductions: Sequence[Node]) -> list[Node]:
    """The `reductions`, and the tensors of pairs that they are computed from, in order."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        for operand in filter(has_pairs, node.inputs):
            if operand not in found:
                visit(operand)
        found[node] = None

    for reduction in reductions:
        visit(reduction)
    return list(found)


def _groups(graph: Graph, loops: Mapping[Node, int]) -> list[list[Node]]:
    """The reductions that can share a kernel, with each group after those that it reads.

    They share some scores, and none needs another's result, except for the softmax maximum, which
    the same kernel computes first. Reductions that depend on different loops stay apart, because
    fusing them could make a loop depend on its own results.
    """
    levels: dict[Node, int] = {}
    after: dict[Node, frozenset[int]] = {}
    alike: dict[tuple[int, Hashable], list[tuple[list[Node], set[Node]]]] = defaultdict(list)

    def place(node: Node) -> Hashable:
        return loops.get(node), after[node]

    for node in graph.nodes:
        own = [node.op.loop] if isinstance(node.op, Carry) else []
        after[node] = frozenset(own).union(*(after[x] for x in node.inputs))
        if not isinstance(node.op, attention.WeightedSums | attention.ReducePairs):
            levels[node] = max((levels[x] for x in node.inputs), default=0)
            continue
        behind = _pairs_behind([node])
        operands = {x for each in behind for x in each.inputs if not has_pairs(x)}
        peaks = {x for x in operands if _is_own_peak(x, node) and place(x) == place(node)}
        levels[node] = max((levels[x] + (x not in peaks) for x in operands), default=1)
        shared = peaks | {x for x in behind if not isinstance(x.op, Broadcast)}
        reductions, groups = [node], alike[levels[node], place(node)]
        for other in [group for group in groups if not shared.isdisjoint(group[1])]:
            groups.remove(other)
            reductions, shared = other[0] + reductions, other[1] | shared
        groups.append((reductions, shared))
    return [group for key in sorted(alike, key=lambda key: key[0]) for group, _ in alike[key]]


def _is_own_peak(operand: Node, reduction: Node) -> bool:
    is_peak, for_peak = (isinstance(x.op, attention.PeakScores) for x in (operand, reduction))
    return is_peak and not for_peak and operand.inputs[0].rows == reduction.inputs[0].rows


def _body(reductions: Sequence[Node]) -> tuple[Graph, list[Node]]:
    """A group's work on pairs as a graph of its own, and the operands that it reads."""
    inner: dict[Node, Node] = {}
    outside: dict[tuple[Node, bool], Node] = {}
    for node in _pairs_behind(reductions):
        key = node.op.key_operand if isinstance(node.op, attention.PairOp) else None
        inner[node] = node.with_inputs(
            inner.get(x) or outside.setdefault((x, position == key), Node(Placeholder(x.type)))
            for position, x in enumerate(node.inputs)
        )
    products = [x.inputs[1] for x in inner if isinstance(x.op, _Product)]
    require(
        len({x.dtype for x in (*products, *reductions)}) == 1
        and len(products) <= _MOST_PRODUCTS
        and sum(x.shape[-1] for x in products) <= _MOST_FEATURES,
        "One attention has too many products of its pairs, or mixes float types.",
    )
    body = Graph(tuple(outside.values()), tuple(inner[reduction] for reduction in reductions))
    return body, [operand for operand, _ in outside]

"""The op that stands for all the work on one set of pairs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, Node, Op
from dunnock.graph.pairs import Pairs
from dunnock.graph.types import Array, Type
from dunnock.ops import attention
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.indexing import gathered


class Segments(NamedTuple):
    """Tables with an entry for each run of queries that share their keys: usually, a sample.

    `offsets` is the time of the first query, where the first key's is 0. In a stream, that
    many keys are remembered, from the row `oldest` of a history on and perhaps round its end.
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
    """(*the `Segments`, *operands, *histories) -> the sums and peaks that the body takes.

    An operand has the rows of all the segments end to end, or a leading axis of segments. The
    body gives only the arithmetic: in a time loop or a stream, its row types are out of date.
    A stream, which is one segment, may give a history for each operand that has a row for each key.
    """

    name = "attend"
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

    def infer(self, *operands: Type) -> Type:
        return Type("bool", (), self.results)

    def evaluate(self, batch: Batch, *operands: Array) -> list[Array]:
        """Streams need this. It takes a segment at a time, and stores all its pairs."""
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
    """Pairs are (heads, queries, keys) here."""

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
                return (
                    getattr(np, op.combine).reduce(x[0], -1, initial=op.start, where=self._seen).T
                )
            case attention.SpreadPairs():
                own = node.inputs[0].inputs  # A peak that this very segment has found.
                value = (x[0] if own else self.rows(x[0], 1, False)).T[..., None]
            case attention.KeyTimes():
                value = self._times
            case Pointwise():
                value = np.asarray(op.evaluate(batch, *x), node.dtype)
            case _:
                value = x[0]
        return np.broadcast_to(value, (node.shape[1], *self._seen.shape))

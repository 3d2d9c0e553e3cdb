"""The op that stands for all the work on one set of pairs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.devices import Namespace, to_host
from dunnock.graph.node import Graph, Node, Op
from dunnock.graph.pairs import Pairs
from dunnock.graph.types import Array, Type
from dunnock.ops import attention
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.indexing import gathered, scattered

_QUERIES_AT_ONCE = 128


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
        """A block of queries at a time, from all the segments at once, so that a GPU is busy."""
        xp, tables = batch.xp, Segments(*map(to_host, operands[:TABLES]))
        results = [xp.zeros(batch.shape(each.shape), each.dtype) for each in self.results]
        given = dict(zip(self.body.inputs, operands[TABLES:], strict=False))
        for new, old in self.histories(operands).items():
            rows = (tables.oldest[0] + np.arange(tables.offsets[0])) % max(len(operands[old]), 1)
            remembered = gathered(xp, operands[old], xp.asarray(rows))
            given[self.body.inputs[new - TABLES]] = xp.concatenate([remembered, operands[new]], 0)
        for block in _blocks(xp, self.pairs, tables):
            values = dict(given)
            for node in self.body.nodes[len(values) :]:
                values[node] = block.evaluate(batch, node, values)
            results = [
                total + block.put(total.shape, values[node], _is_for_keys(node))
                for total, node in zip(results, self.body.outputs, strict=True)
            ]
        return results


def _is_for_keys(node: Node) -> bool:
    return isinstance(node.op, attention.WeightedSums) and node.op.for_keys


@dataclass(frozen=True)
class _Block:
    """Pairs are (segments, heads, queries, keys) here. A row of -1 is padding."""

    xp: Namespace
    queries: Array
    keys: Array
    key_times: Array
    seen: Array

    def evaluate(self, batch: Batch, node: Node, values: dict[Node, Array]) -> Any:
        xp, x = self.xp, [values[operand] for operand in node.inputs]
        match op := node.op:
            case attention.PairDots():
                q, k = self._take(x[0], 2, False), self._take(x[1], 2, True)
                return xp.einsum("nqhs,nkhs->nhqk", q, k, optimize=True)
            case attention.WeightedSums(for_keys=for_keys):
                equation = "nhqk,nqhs->nkhs" if for_keys else "nhqk,nkhs->nqhs"
                weights = xp.where(self.seen, x[0], x[0].dtype.type(0))
                return xp.einsum(
                    equation, weights, self._take(x[1], 2, not for_keys), optimize=True
                )
            case attention.ReducePairs():
                kept = xp.where(self.seen, x[0], x[0].dtype.type(op.start))
                return (kept.sum(-1) if op.combine == "add" else kept.max(-1)).transpose(0, 2, 1)
            case attention.SpreadPairs():
                own = node.inputs[0].inputs  # A peak that this very block has found.
                value = (x[0] if own else self._take(x[0], 1, False)).transpose(0, 2, 1)[..., None]
            case attention.KeyTimes():
                value = self.key_times
            case Pointwise():
                value = xp.asarray(op.evaluate(batch, *x), node.dtype)
            case _:
                value = x[0]
        segments, _, queries, keys = self.seen.shape
        return xp.broadcast_to(value, (segments, node.shape[1], queries, keys))

    def put(self, shape: tuple[int, ...], values: Array, for_keys: bool) -> Array:
        leading = len(shape) - (values.ndim - 2)
        flat = (math.prod(shape[:leading]), *shape[leading:])
        rows = self._rows(shape[:leading], for_keys)
        return scattered(self.xp, flat, values, rows).reshape(shape)

    def _take(self, x: Array, rank: int, of_keys: bool) -> Array:
        flat = x.reshape(math.prod(x.shape[:-rank]), *x.shape[-rank:])
        return gathered(self.xp, flat, self._rows(x.shape[:-rank], of_keys))

    def _rows(self, leading: Sequence[int], of_keys: bool) -> Any:
        rows = self.keys if of_keys else self.queries
        firsts = np.arange(len(rows))[:, None] * math.prod(leading[1:]) * (len(leading) > 1)
        return self.xp.asarray(np.where(rows < 0, -1, firsts + rows))


def _blocks(xp: Namespace, pairs: Pairs, tables: Segments) -> Iterator[_Block]:
    query_starts, query_counts, key_starts, key_counts, offsets, _ = (x[:, None] for x in tables)
    longest = int(query_counts.max(initial=0))
    for first in range(0, longest, _QUERIES_AT_ONCE):
        queries = np.arange(first, min(first + _QUERIES_AT_ONCE, longest))
        starts, stops = pairs.seen_by(offsets + queries, key_counts)
        width = int((stops[:, -1] - starts[:, 0]).max())
        times = starts[:, :1] + np.arange(max(width, 1))
        real = queries < query_counts
        seen = (starts[..., None] <= times[:, None]) & (times[:, None] < stops[..., None])
        yield _Block(
            xp,
            np.where(real, query_starts + queries, -1),
            np.where(times < key_counts, key_starts + times, -1),
            xp.asarray(times[:, None, None].astype("int32")),
            xp.asarray((seen & real[..., None])[:, None]),
        )

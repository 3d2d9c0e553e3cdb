"""Attention in a stream: KV caches, and cross-attention to a memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dunnock.graph.node import Graph, Node
from dunnock.graph.pairs import Pairs
from dunnock.graph.rewrite import rewrite, with_rows
from dunnock.graph.types import Rows, Steps
from dunnock.network.streaming.state import Ring, State, count_of
from dunnock.ops import arithmetic, leaves
from dunnock.ops.fused_attention import TABLES, Attend, Segments, group_attention
from dunnock.ops.scan import without_unused_captures
from dunnock.ops.tensor import Tensor


def without_dropout_captures(graph: Graph) -> Graph:
    """Drop attention's dropout draws, which scans capture unused and a stream can't compute."""
    attends = any(isinstance(node.rows, Pairs) for node in graph.nodes)
    return rewrite(graph, without_unused_captures) if attends else graph


def fuse_attention_along_time(graph: Graph) -> Graph:
    """The graph with `Attend` ops, whose segment tables are blank until `Caches` fills them in."""
    blank = Segments(*[leaves.as_tensor(0)] * TABLES)
    return group_attention(
        graph,
        lambda op, operands, _: op.over(blank, operands),
        lambda pairs: isinstance(pairs.queries, Steps),
    )


class Caches:
    """KV caches. A sliding window's is a ring buffer in the state. Any other is an input, and
    `growing` has the rows that this block appends to it."""

    def __init__(
        self, state: State, rows: Mapping[Rows, Any], clock: Callable[[Steps], Tensor]
    ) -> None:
        self._state, self._rows, self._clock = state, rows, clock
        self.growing: dict[Node, Node] = {}

    def attend(self, whole: Attend, operands: Sequence[Node]) -> list[Node]:
        op = Attend(whole.body, with_rows(whole.results, self._rows))
        pairs, zero = op.pairs, leaves.as_tensor(0)
        assert isinstance(pairs.queries, Steps) and isinstance(pairs.keys, Steps)
        queries, keys = (count_of(self._rows[side]) for side in (pairs.queries, pairs.keys))
        new = [Tensor(operands[position]) for position in sorted(op.key_operands)]
        before, oldest, histories = zero, zero, []
        if pairs.keys != pairs.queries:  # Cross-attention, whose keys are all known from the start.
            before = self._clock(pairs.queries) if pairs.causal else zero
        elif pairs.window is None:
            layout = Steps(f"cache {list(self._rows).index(pairs.keys)}")
            histories = [leaves.placeholder(x.type.with_shape((layout, *x.shape[1:]))) for x in new]
            self.growing |= {old.node: x.node for old, x in zip(histories, new, strict=True)}
            before = count_of(layout)
        elif size := pairs.window - 1:
            before = arithmetic.minimum(arithmetic.maximum(self._clock(pairs.keys), 0), size)
            for x in new:
                history, oldest = Ring(self._state, x, size).latest(before)
                histories.append(history)
        tables = zero, queries, zero, keys + before if histories else keys, before, oldest
        segments = Segments(*(table[None] for table in tables))
        return op.over(segments, [*operands[TABLES:], *(x.node for x in histories)])

"""Attention in a stream: a block's queries see its own keys, after those in a cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dunnock.compiler.attention.attend import TABLES, Attend, Segments
from dunnock.compiler.attention.fuse import attend, replace_groups, sink_groups
from dunnock.graph.node import Graph, Node, Op
from dunnock.graph.pairs import Pairs
from dunnock.graph.rewrite import rewrite, with_rows
from dunnock.graph.types import Rows, Steps, Type
from dunnock.network.streaming.rows import count_of
from dunnock.network.streaming.state import Ring, State
from dunnock.ops import arithmetic, leaves
from dunnock.ops.scan import Result, without_unused_captures
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class Attending(Op):
    """Some sums over the pairs of whole sequences, which `Caches` turns into a block's."""

    name = "attending"
    body: Graph

    def infer(self, *operands: Type) -> Type:
        return Type("bool", (), tuple(sink.type for sink in self.body.outputs))


def without_dropout_captures(graph: Graph) -> Graph:
    """In evaluation, a scan still captures attention's dropout draws. A stream has no pairs."""
    attends = any(isinstance(node.rows, Pairs) for node in graph.nodes)
    return rewrite(graph, without_unused_captures) if attends else graph


def grouped(graph: Graph) -> Graph:
    """The graph with an `Attending` in place of all work on the pairs of its steps."""

    def close(sinks: Sequence[Node], body: Graph, operands: Sequence[Node]) -> list[Node]:
        node = Node(Attending(body), *operands)
        return [Node(Result(index), node) for index in range(len(sinks))]

    def is_along_time(sink: Node) -> bool:
        pairs = sink.inputs[0].rows
        return isinstance(pairs, Pairs) and isinstance(pairs.queries, Steps)

    groups = [sinks for sinks in sink_groups(graph, {}) if is_along_time(sinks[0])]
    return replace_groups(graph, groups, close) if groups else graph


class Caches:
    """With a window, a cache is a ring buffer in the state. Otherwise it is an input, and
    `growing` has the rows that this block adds to it."""

    def __init__(
        self, state: State, rows: Mapping[Rows, Any], clock: Callable[[Steps], Tensor]
    ) -> None:
        self._state, self._rows, self._clock = state, rows, clock
        self.growing: dict[Node, Node] = {}

    def attend(self, whole: Attending, operands: Sequence[Node]) -> list[Node]:
        op = Attend(whole.body, with_rows(whole.infer().parts, self._rows))
        pairs, zero = op.pairs, leaves.as_tensor(0)
        assert isinstance(pairs.queries, Steps) and isinstance(pairs.keys, Steps)
        queries, keys = (count_of(self._rows[side]) for side in (pairs.queries, pairs.keys))
        new = [Tensor(operands[position - TABLES]) for position in sorted(op.key_operands)]
        before, oldest, histories = zero, zero, []
        if pairs.keys != pairs.queries:  # A memory, which is there whole.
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
        return attend(op, segments, [*operands, *(x.node for x in histories)])

"""Inputs that only GPU code has: tables that the host computes for each batch, and counters."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.compiler.buffers import Buffer, Home, StridedView
from dunnock.compiler.cuda.indices import Sharding, floor_pow2, round_up
from dunnock.compiler.passes.lowered import Running, ShardTable
from dunnock.graph.batch import Batch
from dunnock.graph.node import Node, Op
from dunnock.graph.types import Array, Rows, Steps, Type
from dunnock.ops.leaves import Measure


@dataclass(eq=False)
class Shards(Rows):
    """One row for each partial result of a split sum. Joining a chain changes `sharding`."""

    rows: Rows | None
    sharding: Sharding
    typical: int

    def __repr__(self) -> str:
        return "shards"


@dataclass(frozen=True)
class TimeSlots(Rows):
    """One row for each step of the longest sequence, rounded up so that CUDA graphs are reused."""

    layout: Steps

    def count(self, batch: Batch) -> int:
        longest = int(batch.lengths(self.layout).max(initial=1))
        return round_up(longest, max(floor_pow2(longest) // 4, 1))


@dataclass(frozen=True)
class RowCount(Measure):
    """The number of this process's rows or, with a `sharding`, of their shards."""

    name = "rows"
    rows: Rows | None
    sharding: Sharding | None = None

    def infer(self) -> Type:
        return Type("int32", ())

    def evaluate(self, batch: Batch) -> int:
        count = batch.size(self.rows or 1)
        return self.sharding.count(count) if self.sharding else count


@dataclass(frozen=True)
class RunningCounts(Measure):
    """The number of sequences that have a step at each time."""

    name = "running"
    layout: Steps

    def infer(self) -> Type:
        return Type("int32", (TimeSlots(self.layout),))

    def evaluate(self, batch: Batch) -> Array:
        slots = TimeSlots(self.layout).count(batch)
        ended = np.bincount(batch.lengths(self.layout), minlength=slots).cumsum()
        return batch.samples - ended[:slots]


@dataclass(frozen=True)
class FirstRows(ShardTable):
    """The row at which a time loop begins each sequence, the longest first."""

    name = "first_rows"
    reverse: bool

    def evaluate(self, batch: Batch) -> Array:
        starts, lengths = batch.starts(self.layout), batch.lengths(self.layout)
        return (starts + lengths - 1 if self.reverse else starts)[(-lengths).argsort(kind="stable")]


@dataclass(frozen=True)
class PersistentScalar(Op):
    """An int32 in device memory, which starts at zero and keeps its value between calls."""

    name = "persistent"
    purpose: str

    def infer(self) -> Type:
        return Type("int32", ())


class TableBuffers(dict[Op, StridedView]):
    """The buffer of each leaf, made when it is first needed."""

    def __missing__(self, op: Op) -> StridedView:
        leaf = Node(op)
        return self.setdefault(op, StridedView.whole(Buffer(leaf.type, Home.EXTERNAL, leaf)))

    def count_of(self, rows: Rows) -> StridedView:
        if isinstance(rows, Running):
            return self[RunningCounts(rows.layout)]
        if isinstance(rows, Shards):
            return self[RowCount(rows.rows, rows.sharding)]
        return self[RowCount(rows)]

"""Ops that exist only inside the compiler.

Their ids count rows from the start of a shard, so they are never saved or differentiated.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, Node, Op, made_for
from dunnock.graph.types import Array, Rows, Steps, Type
from dunnock.ops.control import Check
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.leaves import Measure
from dunnock.ops.loop import stacked_shape
from dunnock.ops.primitive import View


@dataclass(frozen=True)
class Running(Rows):
    """One row for each sequence that a time loop has not finished, longest first."""

    layout: Steps

    def __repr__(self) -> str:
        return "running"


@dataclass(frozen=True)
class ShardTable(Measure):
    """Row numbers within a shard. The runtime evaluates it on each shard's own batch."""

    layout: Steps

    def infer(self) -> Type:
        return Type("int32", (self.layout.samples,))


@dataclass(frozen=True)
class Starts(ShardTable):
    name = "starts"

    def evaluate(self, batch: Batch) -> Array:
        return batch.starts(self.layout)


@dataclass(frozen=True)
class LongestFirst(ShardTable):
    name = "longest_first"

    def evaluate(self, batch: Batch) -> Array:
        return (-batch.lengths(self.layout)).argsort(kind="stable")


@dataclass(frozen=True)
class Owners(ShardTable):
    name = "owners"

    def infer(self) -> Type:
        return Type("int32", (self.layout,))

    def evaluate(self, batch: Batch) -> Array:
        return batch.owners(self.layout)


@dataclass(frozen=True)
class RowAccess(Op):
    """Rows by id. If `sparse`, an id of -1 stands for no row; all others are known to be valid.

    With a `window` of (size, gap), an id stands for that many rows, that far apart.
    """

    sparse: bool = field(default=False, kw_only=True)
    window: tuple[int, ...] = field(default=(), kw_only=True)
    drift: int = field(default=0, kw_only=True)  # The ids' change per time step, to prefetch by.


@dataclass(frozen=True)
class TakeRows(RowAccess):
    name = "take_rows"

    def infer(self, table: Type, ids: Type) -> Type:
        return table.with_shape(ids.shape + self.window[:1] + table.row_shape)


@dataclass(frozen=True)
class TakeTaps(TakeRows):
    """From windows (rows, size, *item), the item that is numbered `row * size + tap`."""

    name = "take_taps"

    def infer(self, table: Type, ids: Type) -> Type:
        return table.with_shape(ids.shape + table.row_shape[1:])


@dataclass(frozen=True)
class PutRows(RowAccess):
    """Writes values where `TakeRows` would read them, or joins them there with `combine`."""

    name = "put_rows"
    rows: Rows
    combine: str | None = None

    def infer(self, values: Type, ids: Type) -> Type:
        return values.with_shape((self.rows, *values.shape[len(ids.shape + self.window[:1]) :]))


@dataclass(frozen=True)
class Loop(Op):
    """(order, starts, lengths, *states, *captured) -> the sequences that the body fills in.

    The body takes (the row of each running sequence, *states, *captured), and updates the states.
    """

    name = "loop"
    layout: Steps
    reverse: bool
    body: Graph

    def infer(self, *operands: Type) -> Type:
        return Type.tuple_of(output.type for output in self.body.outputs)


@dataclass(frozen=True)
class Repeat(Op):
    """An `Iterate` whose body is lowered. It ends early once its first carry isn't 0.

    That status is -1 if the loop has stopped, or `k` if `checks[-k]` has failed.
    """

    name = "repeat"
    body: Graph
    carries: int
    scanned: int
    length: int | None
    reverse: bool
    checks: tuple[Check, ...]

    def infer(self, *operands: Type) -> Type:
        ys = (y.type for y in self.body.outputs[self.carries :])
        stacked = (y.with_shape(stacked_shape(y, self.length)) for y in ys)
        return Type.tuple_of((*operands[: self.carries], *stacked))


@dataclass(frozen=True)
class Unpacked(View):
    """(*outer, panels, *depth, width) -> (*outer, *depth, columns), a view of packed weights.

    Only a matmul can read it, because strides reach only the first column of each panel.
    """

    name = "unpacked"
    axis: int
    columns: int

    def infer(self, x: Type) -> Type:
        return x.with_shape((*x.shape[: self.axis], *x.shape[self.axis + 1 : -1], self.columns))

    def evaluate(self, batch: Batch, x: Array) -> Array:
        rows = np.moveaxis(x, self.axis, -2)
        return rows.reshape(*rows.shape[:-2], -1)[..., : self.columns]


@dataclass(frozen=True)
class Copy(Pointwise):
    """Its operand, stored contiguously in a buffer of its own."""

    name = "copy"

    def infer(self, x: Type) -> Type:
        return x

    def evaluate(self, batch: Batch, x: Array) -> Array:
        return x


def copy(node: Node) -> Node:
    with made_for(node.origin):
        return Node(Copy(), node)

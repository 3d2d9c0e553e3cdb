"""Ops that exist only inside the compiler.

Their ids count rows from the start of a shard, so they are never saved or differentiated.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node, Op, made_for
from dunnock.graph.types import Array, Rows, Steps, Type
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.indexing import gathered, scattered
from dunnock.ops.leaves import Measure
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
    drift: int = field(default=0, kw_only=True)  # In a loop: how the ids move at each step.

    def row_numbers(self, batch: Batch, ids: Array) -> Array:
        if not self.window:
            return ids
        size, gap = self.window
        return ids[..., None] + batch.xp.arange(size) * gap


@dataclass(frozen=True)
class TakeRows(RowAccess):
    name = "take_rows"

    def infer(self, table: Type, ids: Type) -> Type:
        return table.with_shape(ids.shape + self.window[:1] + table.row_shape)

    def evaluate(self, batch: Batch, table: Array, ids: Array) -> Array:
        rows = self.row_numbers(batch, ids)
        return gathered(batch.xp, table, rows) if self.sparse or not rows.size else table[rows]


@dataclass(frozen=True)
class PutRows(RowAccess):
    """Writes values where `TakeRows` would read them, or joins them there with `combine`."""

    name = "put_rows"
    rows: Rows
    combine: str | None = None

    def infer(self, values: Type, ids: Type) -> Type:
        return values.with_shape((self.rows, *values.shape[len(ids.shape + self.window[:1]) :]))

    def evaluate(self, batch: Batch, values: Array, ids: Array) -> Array:
        xp, rows = batch.xp, self.row_numbers(batch, ids)
        shape = (batch.size(self.rows), *values.shape[rows.ndim :])
        if self.combine == "add":
            return scattered(xp, shape, values, rows)
        peaks = xp.full(shape, -np.inf, values.dtype)
        xp.maximum.at(peaks, rows, values)
        # CuPy's `maximum.at` drops NaN.
        return peaks + scattered(xp, shape, xp.where(xp.isnan(values), values, 0), rows)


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
        return Type("bool", (), tuple(output.type for output in self.body.outputs))

    def evaluate(
        self, batch: Batch, order: Array, starts: Array, lengths: Array, *operands: Array
    ) -> list[Array]:
        body, carries = self.body, len(self.body.updates)
        states, captured = operands[:carries], operands[carries:]
        step = Graph(body.inputs, tuple(put.inputs[0] for put in body.outputs), body.updates)
        results = [batch.xp.empty(batch.shape(put.shape), put.dtype) for put in body.outputs]
        known = batch.lengths(self.layout)  # On the host, so that no step waits for the device.
        first = (starts + lengths - 1 if self.reverse else starts)[order] if known.size else starts
        for time in range(known.max(initial=0)):
            running = Batch(int((known > time).sum())).on(batch.xp)
            rows = first[: running.samples] + (-time if self.reverse else time)
            values = evaluate(step, running, [rows, *(x[: len(rows)] for x in states), *captured])
            for result, value in zip(results, values, strict=False):
                result[rows] = value
            states = tuple(values[len(results) :])
        return results


@dataclass(frozen=True)
class Unpacked(View):
    """(*outer, panels, *depth, width) -> (*outer, *depth, columns), for a matmul alone to read.

    No strides describe it, except for the first column of each panel.
    """

    name = "unpacked"
    axis: int
    columns: int

    def infer(self, x: Type) -> Type:
        return x.with_shape((*x.shape[: self.axis], *x.shape[self.axis + 1 : -1], self.columns))

    def evaluate(self, batch: Batch, x: Array) -> Array:
        rows = batch.xp.moveaxis(x, self.axis, -2)
        return rows.reshape(*rows.shape[:-2], -1)[..., : self.columns]


def copy(node: Node) -> Node:
    with made_for(node.origin):
        return Node(Elementwise("copy"), node)

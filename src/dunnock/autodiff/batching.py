"""`vmap` as a pass: the same graph, for many members at once.

A mapped value has an axis of members: first, or next to any rows. If the members are themselves
the rows of a batch, only values with fixed shapes can be mapped. Attention's pairs hold the members
among their heads, since its kernel knows no other axis.
"""

from __future__ import annotations

import dataclasses
import math
import string
from collections.abc import Mapping, Sequence
from typing import Any

from dunnock.graph.node import Graph, Node, Placeholder, ancestors, between, made_for
from dunnock.graph.pairs import Pairs
from dunnock.graph.rewrite import inline, nested_nodes, row_types, substitute
from dunnock.graph.types import Rows, Samples, ShapeError
from dunnock.ops import attention, leaves, reductions, sequences, shapes, windows
from dunnock.ops.arithmetic import stop_gradient, where
from dunnock.ops.control import ByMode, Check
from dunnock.ops.custom_gradient import CustomGradient
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.indexing import Scatter, Take
from dunnock.ops.loop import Iterate, iterate, pass_axis, stacked_shape
from dunnock.ops.loop_rewrites import graph_with_rows
from dunnock.ops.matrices import Solver
from dunnock.ops.primitive import Stacked
from dunnock.ops.products import Contract
from dunnock.ops.quantization import Dequantize, Quantize
from dunnock.ops.reductions import Reduce
from dunnock.ops.scan import Result, Scan, body_of, results_of
from dunnock.ops.tensor import Tensor


def batched(outputs: Sequence[Tensor], mapped: Mapping[Node, Tensor], extent: Any) -> list[Tensor]:
    """The outputs for each of `extent` members, given all their values of the `mapped` nodes."""
    batcher, roots = _Batcher(mapped, extent), [y.node for y in outputs]
    new: dict[Node, Node] = {}
    for node in between(mapped, roots):
        new[node] = batcher.add(node.with_inputs(new.get(x, x) for x in node.inputs))
    return [batcher.every(new.get(y, y)) for y in roots]


def for_each_sample(outputs: Sequence[Tensor]) -> list[Tensor] | None:
    """A row of each output for each sample: its value on a batch of that sample alone.

    Gives `None` if there are rows of another kind, such as steps, since those can't be mapped.
    """
    nodes = ancestors(y.node for y in outputs)
    if any(rows != Samples() for node in nested_nodes(nodes) for rows in row_types(node)):
        return None
    # The rows' numbers count as an input, so that each sample keeps its own draws.
    given = [x for x in nodes if not x.inputs and (x.rows or isinstance(x.op, Placeholder))]
    holes = {x: leaves.placeholder(x.type).node for x in given}
    graph = Graph(tuple(holes.values()), tuple(substitute((y.node for y in outputs), holes)))
    graph = graph_with_rows(graph, {Samples(): 1})
    pairs = list(zip(graph.inputs, given, strict=True))
    alone = inline(graph, [hole if x.rows else x for hole, x in pairs])
    mapped = {hole: Tensor(x)[:, None] for hole, x in pairs if x.rows}
    return batched([*map(Tensor, alone)], mapped, Samples())


def replace_idle(started: Tensor, x: Tensor) -> Tensor:
    """Each member's `x` if its while_loop has `started`, and otherwise that of one which has.

    A member that never starts still takes every pass, on values that the body may not be defined
    for. Its cotangent there is 0, but 0 * NaN would reach its own gradient and any shared weight's.
    """
    if not started.ndim or x.shape[: started.ndim] != started.shape:
        return x
    inner = leaves.iota(size := math.prod(started.shape[1:])).reshape(started.shape[1:])
    numbers = leaves.Iota(started.shape[0])()[(..., *[None] * inner.ndim)] * size + inner
    chosen, items = numbers == where(started, numbers, -1).max(), [None] * (x.ndim - started.ndim)
    donor = where(chosen[(..., *items)], stop_gradient(x), 0).sum(tuple(range(started.ndim)))
    return where(started[(..., *items)], x, donor.astype(x.dtype))


class _Batcher:
    def __init__(self, mapped: Mapping[Node, Tensor], extent: Any) -> None:
        self._mapped, self._extent = dict(mapped), extent
        self._results: dict[Node, list[Tensor]] = {}

    def add(self, node: Node) -> Node:
        """Map a node, and give the one that its users should read."""
        if not any(x in self._mapped or x in self._results for x in node.inputs):
            return node
        if isinstance(self._extent, Rows) and any(x.rows for x in (node, *node.inputs)):
            raise ShapeError(
                "vmap over the rows of a batch can't also use sequences, or a tensor that has "
                "those rows. Map that one too."
            )
        with made_for(node.origin):
            if isinstance(node.op, Scan):
                self._results[node] = self._scan(node, node.op)
            elif isinstance(node.op, Iterate):
                self._results[node] = self._loop(node, node.op)
            elif isinstance(node.op, Check) and self._stays_shared(node.inputs[0]):
                valid = reductions.all(self.every(node.inputs[1]), pass_axis(node))
                return node.with_inputs([node.inputs[0], valid.node])
            else:
                self._mapped[node] = self._rule(node)
        return node

    def _stays_shared(self, checked: Node) -> bool:
        """Members can check a shared value together, unless they are rows, which mustn't mix."""
        return checked not in self._mapped and not isinstance(self._extent, Rows)

    def every(self, node: Node) -> Tensor:
        """A node's value for each member, though it may be the same for all."""
        if node in self._mapped:
            return self._mapped[node]
        if isinstance(node.rows, Pairs):  # It can't be broadcast, so it is computed for each.
            return self._mapped.setdefault(node, self._rule(node))
        alone = shapes.Reshape(stacked_shape(node, 1))(Tensor(node))
        return shapes.Broadcast(self._shape(node))(alone)

    def _own(self, node: Node) -> Tensor:
        """A node's value, with an axis of members only if it differs among them."""
        return self._mapped.get(node, Tensor(node))

    def _shape(self, node: Node) -> tuple[Any, ...]:
        if isinstance(node.rows, Pairs):
            return node.rows, self._extent * node.shape[1]
        return stacked_shape(node, self._extent)

    def _rule(self, node: Node) -> Tensor:
        first, replace = node.inputs[0] if node.inputs else node, dataclasses.replace

        def shifted(axis: int) -> int:
            return axis + (axis >= pass_axis(first))

        def on_every(op: Any) -> Tensor:
            return Tensor(Node(op, *(self.every(x).node for x in node.inputs)))

        match op := node.op:
            case Result(index):
                return self._results[first][index]
            case Solver() if first not in self._mapped and not self.every(node.inputs[1]).rows:
                return op.with_one_matrix(Tensor(first), self.every(node.inputs[1]))
            case Pointwise() | ByMode() | Stacked() | sequences.Spread() | sequences.ReduceSteps():
                return on_every(op)
            case Check():
                return on_every(replace(op, rows=self.every(first).rows))
            case Quantize() | Dequantize() if not any(
                x.shape or x in self._mapped for x in node.inputs[1:]
            ):
                return op(self.every(first), *map(Tensor, node.inputs[1:]))
            case shapes.Reshape():
                return on_every(shapes.Reshape(self._shape(node)))
            case shapes.Broadcast():
                return self._broadcast(node, first)
            case shapes.Transpose(axes):
                order = [*map(shifted, axes)]
                order.insert(pass_axis(node), pass_axis(node))
                return on_every(shapes.Transpose(tuple(order)))
            case windows.Fold():
                return on_every(replace(op, axis=shifted(op.axis), shape=self._shape(node)))
            case shapes.Slice() | shapes.Flip() | shapes.Concatenate() | windows.Windows():
                return on_every(replace(op, axis=shifted(op.axis)))
            case Reduce(axes):
                total = on_every(replace(op, axes=tuple(map(shifted, axes))))
                return total.reshape(self._shape(node))
            case Contract():
                return self._contract(node, op)
            case Take() | Scatter():
                return self._indexed(node, op)
            case sequences.StepWindows():
                return shapes.swapaxes(on_every(op), 1, 2)
            case sequences.FoldSteps():
                return op(shapes.swapaxes(self.every(first), 1, 2))
            case sequences.Timed():
                return self._timed(node, op)
            case attention.PairOp():
                return self._attention(node, op)
            case CustomGradient(backward):
                members = {
                    x: leaves.placeholder(x.type.with_shape(self._shape(x)))
                    for x in backward.inputs
                }
                pulled = batched([*map(Tensor, backward.outputs)], members, self._extent)
                inputs = tuple(x.node for x in members.values())
                return on_every(CustomGradient(Graph(inputs, tuple(y.node for y in pulled))))
        raise ShapeError(f"vmap can't map the op {op.name!r}.")

    def _broadcast(self, node: Node, x: Node) -> Tensor:
        if isinstance(node.rows, Pairs):
            return shapes.Broadcast(self._shape(node))(Tensor(x))
        padded = (1,) * (len(node.shape) - len(x.shape)) + x.shape
        axis = pass_axis(node)
        aligned = self.every(x).reshape(*padded[:axis], self._extent, *padded[axis:])
        return shapes.Broadcast(self._shape(node))(aligned)

    def _contract(self, node: Node, op: Contract) -> Tensor:
        letter = next(c for c in reversed(string.ascii_letters) if c not in op.left + op.right)
        terms = [
            term[: pass_axis(x)] + letter + term[pass_axis(x) :]
            if x is node or x in self._mapped
            else term
            for term, x in zip((op.left, op.right, op.result), (*node.inputs, node), strict=True)
        ]
        return type(op)(*terms)(*map(self._own, node.inputs))

    def _indexed(self, node: Node, op: Take | Scatter) -> Tensor:
        x, ids = node.inputs
        if isinstance(op, Take) and not op.axis and x not in self._mapped:
            return Take(0)(Tensor(x), self.every(ids))
        if op.axis or not ids.rows:
            if isinstance(op, Take):
                return Take(op.axis + 1)(self.every(x), self.every(ids))
            return type(op)(op.axis + 1, self._shape(node))(self.every(x), self.every(ids))
        # The ids have rows before their members, so the members' tables go end to end.
        table = x if isinstance(op, Take) else node
        count, own = table.shape[0], self.every(ids)
        offsets = leaves.iota(self._extent).reshape(-1, *[1] * (own.ndim - 2)) * count
        places = where((own >= 0) & (own < count), own + offsets, -1)
        joined = (self._extent * count, *table.shape[1:])
        if isinstance(op, Take):
            return Take(0)(self.every(x).reshape(joined), places)
        return type(op)(0, joined)(self.every(x), places).reshape(self._shape(node))

    def _timed(self, node: Node, op: sequences.Timed) -> Tensor:
        """The members are an axis of each step. Mapped times read or write only their own."""
        x, times = node.inputs
        last, reads = len(times.shape), isinstance(op, sequences.TakeSteps)
        if times not in self._mapped:
            if reads:
                return shapes.moveaxis(op(self.every(x), Tensor(times)), last, 1)
            return op(shapes.moveaxis(self.every(x), 1, last), Tensor(times))
        items = len((node if reads else x).shape) - last
        own = leaves.eye(self._extent, "bool").reshape(
            self._extent, *[1] * (last - 1), self._extent, *[1] * items
        )
        if reads:
            taken = where(own, op(self.every(x), self.every(times)), 0)
            return taken.sum(last + 1).astype(node.dtype)
        blank = 0 if op.merged_by == "add" else leaves.lowest(x.dtype)
        return op(where(own, shapes.expand_dims(self.every(x), last + 1), blank), self.every(times))

    def _attention(self, node: Node, op: attention.PairOp) -> Tensor:
        after_heads = int(isinstance(op, attention.PairDots | attention.WeightedSums))

        def among_heads(x: Node) -> Tensor:
            if isinstance(x.rows, Pairs):
                return self.every(x)
            heads = len(x.shape) - 1 - after_heads
            moved = shapes.moveaxis(self.every(x), pass_axis(x), heads)
            return moved.reshape(shapes.replaced(x.shape, heads, self._extent * x.shape[heads]))

        if isinstance(op, attention.KeyTimes):
            op = dataclasses.replace(op, count=self._extent * op.count)
        y = op(*map(among_heads, node.inputs))
        if isinstance(node.rows, Pairs):
            return y
        heads = y.ndim - 1 - after_heads
        y = y.reshape(shapes.replaced(y.shape, heads, self._extent, node.shape[heads]))
        return shapes.moveaxis(y, heads, pass_axis(node))

    def _body(self, body: Graph, given: Sequence[Tensor], varying: Sequence[bool]) -> list[Tensor]:
        """A body's outputs for every member. Its `varying` inputs are given for every member."""
        pairs = zip(body.inputs, given, varying, strict=True)
        inputs = [leaves.placeholder(old.type) if varies else x for old, x, varies in pairs]
        mapped = {a.node: b for a, b in zip(inputs, given, strict=True) if a is not b}
        outputs = inline(body, [x.node for x in inputs])
        return batched([*map(Tensor, outputs)], mapped, self._extent)

    def _varying(self, node: Node, carries: int) -> list[bool]:
        return [n < carries or x in self._mapped for n, x in enumerate(node.inputs)]

    def _scan(self, node: Node, op: Scan) -> list[Tensor]:
        inputs = op.body.inputs[: op.carries]
        states = [leaves.placeholder(x.type.with_shape(self._shape(x))) for x in inputs]
        given = [*states, *map(self._own, node.inputs[op.carries :])]
        nexts = [y.node for y in self._body(op.body, given, self._varying(node, op.carries))]
        carries = [x.node for x in states]
        body, captured = body_of(carries, dict.fromkeys(carries + between(carries, nexts)), nexts)
        initials = (self.every(x).node for x in node.inputs[: op.carries])
        loop = Node(Scan(op.layout, op.reverse, body), *initials, *captured)
        return [*map(Tensor, results_of(loop))]

    def _loop(self, node: Node, op: Iterate) -> list[Tensor]:
        carries, xs, captured = op.split(node.inputs)
        captures = self._captures(op, carries, captured)

        def swapped(x: Tensor) -> Tensor:
            """Passes and members change places, unless the members are the rows."""
            if isinstance(self._extent, Rows):
                return x
            return shapes.swapaxes(x, pass_axis(x), pass_axis(x) + 1)

        def step(before: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            given = [*before, *slices, *captures]
            outputs = self._body(op.body, given, self._varying(node, op.carries))
            return outputs[: op.carries], outputs[op.carries :]

        scanned = [swapped(self._mapped[x]) if x in self._mapped else Tensor(x) for x in xs]
        final, ys = iterate(step, [*map(self.every, carries)], scanned, op)
        return [*final, *map(swapped, ys)]

    def _captures(self, op: Iterate, carries: list[Node], captured: list[Node]) -> list[Tensor]:
        """The values that a loop captures, made safe for the reverse derivative of a while_loop.

        That can't do it itself, since a shape doesn't say whether a fixed axis holds members.
        """
        running = self._mapped.get(carries[0]) if op.stops and op.length else None
        if running is None or running.rows or not running.type.row_size:
            return [*map(self._own, captured)]
        started = reductions.any(running, range(1, running.ndim))
        return [
            replace_idle(started, self._mapped[x]) if x in self._mapped else Tensor(x)
            for x in captured
        ]

"""The streaming transform: from a graph on whole sequences to one on a block and a state."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.lazy import cached_property
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import inline, rebuild, with_rows
from dunnock.graph.types import MAXIMUM_LENGTH, Array, Rows, Steps, Type
from dunnock.network.streaming.caches import (
    Caches,
    fuse_attention_along_time,
    without_dropout_captures,
)
from dunnock.network.streaming.causality import overlapping, require_causal, upsampling
from dunnock.network.streaming.rates import Rates
from dunnock.network.streaming.state import (
    Carried,
    State,
    count_of,
    for_the_block,
    last_of,
    only_row,
    times_of,
)
from dunnock.network.streaming.windows import add_windows, read_windows
from dunnock.ops import arithmetic, control, leaves, sequences, shapes
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.fused_attention import Attend
from dunnock.ops.loop_rewrites import node_with_rows
from dunnock.ops.scan import Result, Scan, results_of
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class Streamed:
    """`graph` maps (*inputs, *markers, *caches, *state) to the outputs, and updates the state.

    It runs on a batch of one sequence, the block. What had a row for each sample has a fixed
    extent of 1. A marker has no values: its length is the block's count for one of the `rates`.
    The state begins with `started`, and has the `position` second if there are any rates.
    A cache holds the keys or values of all the steps so far. The caller keeps it, and appends the
    rows that follow the model's outputs. The random key is the caller's to bind.
    """

    graph: Graph
    rates: Rates
    carried: Sequence[Carried]
    caches: Sequence[Node]

    @property
    def state(self) -> list[Node]:
        return [leaf for leaf, _ in self.graph.updates]

    @property
    def given(self) -> Sequence[Node]:
        """The inputs and the markers."""
        return self.graph.inputs[: -len(self.graph.updates) - len(self.caches)]

    @property
    def inputs(self) -> Sequence[Node]:
        return self.given[: len(self.given) - len(self.rates.layouts)]

    @property
    def markers(self) -> Sequence[Node]:
        return self.given[len(self.inputs) :]


def streamed(graph: Graph, *, single: bool = False, memories: Collection[Steps] = ()) -> Streamed:
    """Raises `ValueError` if an output depends on later steps.

    A `single` step has the same state as a block, but a fixed extent of 1 for all its rows. So it
    needs no loop and no tables of rows. Inputs whose layouts are `memories` are given whole.
    """
    require_causal(graph := without_dropout_captures(graph), memories)
    graph = fuse_attention_along_time(graph)
    builder = _BlockBuilder(graph, single, memories)
    block, state, rates = rebuild(graph, builder.build), builder.state, builder.rates
    markers = [leaves.placeholder(Type("bool", (builder.rows[x], 0))).node for x in rates.layouts]
    growing, updates = builder.caches.growing, tuple(state.updates.items())
    inputs = (*block.inputs, *markers, *growing, *state.updates)
    outputs = (*block.outputs, *growing.values())
    return Streamed(Graph(inputs, outputs, updates), rates, state.carried, list(growing))


class _BlockBuilder:
    def __init__(self, graph: Graph, single: bool, memories: Collection[Steps]) -> None:
        [source] = {x.rows for x in graph.inputs if isinstance(x.rows, Steps)} - set(memories)
        layouts = dict.fromkeys(x.rows for x in graph.nodes if isinstance(x.rows, Steps))
        self.rates = Rates([layout for layout in layouts if layout not in (source, *memories)])
        if single and self.rates.layouts:
            raise ValueError(
                "This model has strides, unpadded windows or upsampling along time, so one step in "
                "isn't one step out. Give its stream blocks, with process."
            )
        self.rows: dict[Rows, Any] = {source.samples: 1, source: 1 if single else Steps("block")}
        self.rows |= {x: Steps(f"block {n}") for n, x in enumerate(self.rates.layouts, 1)}
        self.rows |= {x: Steps(f"memory {n}") for n, x in enumerate(memories, 1)}
        self._single = single
        self._results: dict[Node, list[Node]] = {}
        self._clocks: dict[Steps, Tensor] = {}

        self.state = state = State()
        self.caches = Caches(state, self.rows, self._clock)
        steps = count_of(self.rows[source])
        started = leaves.as_tensor(True) if single else state.started | (steps > 0)
        state.carry(state.started, started, shown=False)
        if self.rates.layouts:
            leaf, self._position = state.new(leaves.as_tensor(0))
            state.carry(leaf, self.rates.advanced(self._position, steps))

    def build(self, node: Node, operands: list[Node]) -> Node:
        match op := node.op:
            case Scan():
                self._results[node] = self._scan(op, operands)
                return node
            case Attend():
                self._results[node] = self.caches.attend(op, operands)
                return node
            case Result(index) if node.inputs[0] in self._results:
                return self._results[node.inputs[0]][index]
            case leaves.Times(layout) | leaves.Iota(Steps() as layout):
                return (self._clock(layout) + times_of(self.rows[layout])).node
            case leaves.Lengths(layout):
                return (self._clock(layout) + count_of(self.rows[layout]))[None].node
            case control.Key():
                return self._first_key.node
            case Elementwise("mix") if isinstance(node.inputs[1].op, leaves.Times):
                # Per-step draws follow the current key. If it is unchanged, they equal `predict`'s.
                key, times = map(Tensor, operands)
                return op(key + (control.Key()() - self._first_key), times).node
            case sequences.StepWindows():
                times = self._window_times(op.places, op.layout, op.stride, op.times(np.arange(1)))
                return read_windows(self.state, op, Tensor(operands[0]), times).node
            case sequences.ScatterSteps():
                return self._overlap_add(node, op, Tensor(operands[0])).node
            case sequences.TakeSteps(_, Steps() as longer):
                x, times = Tensor(operands[0]), times_of(self.rows[longer]) // upsampling(node)
                return (x if self._single else sequences.take_steps(x, times)).node
            case sequences.Spread(layout):
                shape = (self.rows[layout], *node.shape[1:])
                return shapes.broadcast_to(Tensor(operands[0]), shape).node
            case sequences.TakeSteps() | sequences.ReduceSteps():
                return self._summary(node, Tensor(operands[0]))[None].node
        return node_with_rows(node, operands, self.rows)

    @cached_property
    def _first_key(self) -> Tensor:
        """The first block's random key, so that a draw made once per sequence stays the same."""
        return self.state.carry(*self.state.new(control.Key()()))

    def _scan(self, scan: Scan, operands: list[Node]) -> list[Node]:
        states = [self.state.new(Tensor(initial)[0]) for initial in operands[: scan.carries]]
        captured = operands[scan.carries :]
        layouts = {old: new for old, new in self.rows.items() if isinstance(old, Steps)}

        def looped(layout: Steps, captured: Sequence[Node]) -> list[Node]:
            initials = (for_the_block(before).node for _, before in states)
            op = with_rows(scan, layouts | {scan.layout: layout})
            return results_of(Node(op, *initials, *captured))

        if not self._single:
            results = looped(layouts[scan.layout], captured)
        elif any(x.rows and scan.body.users[x] for x in scan.keys):
            # A cell that attends needs a loop to find its keys.
            pairs = zip(scan.body.inputs[scan.carries :], map(Tensor, captured), strict=True)
            steps = (
                shapes.broadcast_to(x, (Steps(1), *x.shape[1:])) if own.rows == scan.layout else x
                for own, x in pairs
            )
            loop = looped(Steps(1), [x.node for x in steps])
            results = [only_row(Tensor(x))[None].node for x in loop]
        else:
            results = [before[None].node for _, before in states]
            results += inline(with_rows(scan.body, self.rows), results + captured)
        for (leaf, before), after in zip(states, results[scan.carries :], strict=True):
            self.state.carry(leaf, last_of(Tensor(after), before))
        return results

    def _overlap_add(self, node: Node, op: sequences.ScatterSteps, windows: Tensor) -> Tensor:
        found = overlapping(node)
        assert found and isinstance(op.rows, Steps)
        times = self._window_times(op.rows, op.layout, found.stride, found.offsets)
        return add_windows(self.state, windows, times, self.rows[op.layout], found.overhang)

    def _window_times(self, places: Steps, layout: Steps, stride: int, offsets: Array) -> Tensor:
        """For each of the block's `places`, the times in the block of `layout` under its window."""
        starts = times_of(self.rows[places]) * stride
        if places != layout:
            clamp = functools.partial(arithmetic.maximum, 0)
            before = [x.length(self._position, clamp) for x in (places, layout)]
            starts += before[0] * stride - before[1]
        return starts[:, None] + leaves.constant(offsets, "int32")

    def _summary(self, node: Node, x: Tensor) -> Tensor:
        nothing = leaves.zeros(x.shape[1:], x.dtype)
        if isinstance(node.op, sequences.SumSteps):
            leaf, before = self.state.new(nothing)
            return self.state.carry(leaf, before + x.sum(0))
        if isinstance(node.op, sequences.MaxSteps):
            leaf, before = self.state.new(leaves.full_like(nothing, leaves.lowest(x.dtype)))
            return self.state.carry(leaf, arithmetic.maximum(before, x.max(0)))
        leaf, before = self.state.new(nothing)  # For a block that adds no step.
        last = self.state.carry(leaf, last_of(x, before), shown=bool(self.rates.layouts))
        if self.rates.layouts:
            return last
        # The last step is not in `get_state`, so after `set_state` an empty block has no result.
        leaf, known = self.state.new(leaves.as_tensor(True))
        known = self.state.carry(leaf, known | (count_of(x.shape[0]) > 0), shown=False)
        message = "The state that was set has no last step, so the next block can't be empty"
        return last if self._single else control.check(last, known, message)

    def _clock(self, layout: Steps) -> Tensor:
        """The number of steps before this block. It saturates, and so never overflows."""
        if layout not in self._clocks:
            leaf, before = self.state.new(leaves.as_tensor(0))
            steps = count_of(self.rows[layout])
            self._clocks[layout] = arithmetic.minimum(before, MAXIMUM_LENGTH - 1 - steps)
            self.state.carry(leaf, self._clocks[layout] + steps)
        return self._clocks[layout]

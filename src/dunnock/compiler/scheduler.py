"""Gives each value its memory, and arranges the kernels in stages."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from dunnock.compiler.attention.attend import Attend
from dunnock.compiler.attention.calls import attention_call
from dunnock.compiler.buffers import Buffer, Home, StridedView
from dunnock.compiler.calls import calls_for
from dunnock.compiler.fusion import Group, Time, fuse
from dunnock.compiler.kernels.first_places import first_places_call
from dunnock.compiler.kernels.nest import Axis, Role
from dunnock.compiler.passes.copies import add_copies
from dunnock.compiler.passes.lowered import Loop
from dunnock.compiler.passes.prologue import Prepared
from dunnock.compiler.schedule import Call, Mode, Schedule, Stage, TimeLoop, merging
from dunnock.graph.node import Graph, Node
from dunnock.ops.primitive import View
from dunnock.ops.scan import Result
from dunnock.ops.shapes import Concatenate, Slice
from dunnock.ops.sparse import FirstPlaces

# Work that takes about ten microseconds: the least that is worth handing to another thread.
THREAD_WORK = 400_000


def schedule(graph: Graph, prologue: Graph) -> Schedule:
    """Schedule a lowered graph, whose first output is the fault code, and its prologue."""
    inputs = [Buffer(node.type, Home.EXTERNAL, node) for node in graph.inputs]
    outputs = [Buffer(node.type, Home.EXTERNAL) for node in graph.outputs[1:]]
    fault = Buffer(graph.outputs[0].type, Home.SCRATCH)
    block = _Block(
        graph, *([StridedView.whole(b) for b in each] for each in (inputs, [fault, *outputs]))
    )

    updates = [value for _, value in block.graph.updates]
    groups = fuse(block.graph, updates)
    committed = set(updates)
    commit = [group for group in groups if group.stored[0] in committed]
    stages = [
        *_stages(block, [group for group in groups if group.stored[0] not in committed]),
        Stage(Mode.GUARD, ()),
        *_stages(block, commit),
    ]
    prepared = {node.op.index: node for node in graph.nodes if isinstance(node.op, Prepared)}
    tasks: list[Call | TimeLoop] = []
    for number, output in enumerate(prologue.outputs):  # One by one, so that they share scratch.
        part = _Block(Graph((), (output,)), [], [block.locate(prepared[number])])
        tasks += [task for group in fuse(part.graph, []) for task in part.tasks(group)]
        block.bound += part.bound
    return Schedule(stages, inputs + outputs, block.bound, fault, Stage(Mode.SERIAL, tuple(tasks)))


class _Block:
    """A graph, or the body of a loop, with a place in memory for each value that is stored."""

    def __init__(
        self, graph: Graph, inputs: Sequence[StridedView], outputs: Sequence[StridedView]
    ) -> None:
        self.graph = graph = add_copies(graph, dict(zip(graph.inputs, inputs, strict=True)))
        self.views = dict(zip(graph.inputs + graph.outputs, [*inputs, *outputs], strict=True))
        self.bound: list[Buffer] = []
        self._pieces = {
            piece: (whole, Slice(whole.op.axis, *bounds))
            for whole in graph.nodes
            if isinstance(whole.op, Concatenate)
            for piece, bounds in zip(whole.inputs, whole.op.bounds(whole.inputs), strict=True)
        }
        for leaf, value in graph.updates:
            self.views[value] = self.locate(leaf)

    def locate(self, node: Node) -> StridedView:
        if node not in self.views:
            self.views[node] = self._place(node)
        return self.views[node]

    def _place(self, node: Node) -> StridedView:
        if not node.inputs:
            self.bound.append(Buffer(node.type, Home.EXTERNAL, node))
            return StridedView.whole(self.bound[-1])
        view = None
        if isinstance(node.op, View):
            view = self.locate(node.inputs[0]).viewed(node.op, node.inputs[0].shape)
        elif node in self._pieces:
            whole, cut = self._pieces[node]
            view = self.locate(whole).viewed(cut, whole.shape)
        home = Home.PARTIAL if node.is_partial else Home.SCRATCH
        return view or StridedView.whole(Buffer(node.type, home))

    def tasks(self, group: Group) -> Iterator[Call | TimeLoop]:
        node = group.stored[0]
        if isinstance(node.op, Loop):
            yield self._time_loop(node, node.op)
        else:
            yield from self.calls(group)

    def calls(self, group: Group) -> Iterator[Call]:
        node = group.stored[0]
        if isinstance(node.op, Attend):
            yield attention_call(node, {x.op: x for x in self.graph.users[node]}, self.locate)
        elif isinstance(node.op, FirstPlaces):
            yield first_places_call(self.locate(node.inputs[0]), self.locate(node), node.origin)
        else:
            yield from calls_for(group, self.locate)

    def _time_loop(self, node: Node, loop: Loop) -> TimeLoop:
        order, starts, lengths, *operands = map(self.locate, node.inputs)
        rows = StridedView.whole(Buffer(loop.body.inputs[0].type, Home.SCRATCH))
        results: Mapping[object, Node] = {user.op: user for user in self.graph.users[node]}
        outputs = [self.locate(results[Result(n)]) for n in range(len(loop.body.outputs))]
        body = _Block(loop.body, [rows, *operands], outputs)
        last = [*body.graph.outputs, *(value for _, value in body.graph.updates)]
        calls = (call for group in fuse(body.graph, last) for call in body.calls(group))
        return TimeLoop(loop.layout, loop.reverse, order, starts, lengths, rows, tuple(calls))


def _stages(block: _Block, groups: Sequence[Group]) -> Iterator[Stage]:
    for number, members in itertools.groupby(groups, key=lambda group: group.time.stage):
        timed = [(group.time, task) for group in members for task in block.tasks(group)]
        if number % 2:
            stage = Stage(Mode.SHARDED, tuple(task for _, task in timed))
            yield stage
            yield from _merge(stage)
        else:
            yield from _fixed_stages(
                [(time, task) for time, task in timed if isinstance(task, Call)]
            )


def _fixed_stages(calls: Sequence[tuple[Time, Call]]) -> Iterator[Stage]:
    """Small calls run in order on one thread. Large ones of one time are split across threads."""
    serial: list[Call] = []
    for _, moment in itertools.groupby(calls, key=lambda timed: timed[0]):
        split = []
        for _, call in moment:
            if ranged := _by_range(call):
                split.append(ranged)
            else:
                serial.append(call)
        if split:
            yield from [Stage(Mode.SERIAL, tuple(serial))] if serial else []
            yield Stage(Mode.SPLIT, tuple(split))
            serial = []
    if serial:
        yield Stage(Mode.SERIAL, tuple(serial))


def _by_range(call: Call) -> Call | None:
    """The call with its first axis as rows, if it is large and those rows are independent."""
    nest, first = call.nest, call.nest.axes[0]
    fills = nest.terms[0].function == "literal" and len(nest.terms) == 1
    ordered = fills or any(store.accumulates for store in nest.stores)  # These two come in pairs.
    if nest.work < 2 * THREAD_WORK or ordered or first.role not in (Role.KEPT, Role.ROW):
        return None
    axes = (Axis(1, first.role, scaled=True), *nest.axes[1:])
    return Call(dataclasses.replace(nest, axes=axes), call.views, first.extent, call.origin)


def _merge(stage: Stage) -> Iterator[Stage]:
    """For each partial result of a stage, a call that joins another shard's to the first's."""
    combines = {
        call.views[store.access].buffer: store.combine or "add"
        for call in stage.calls
        for store in call.nest.stores
    }
    partials = (buffer for buffer in combines if buffer.home is Home.PARTIAL)
    calls = [merging(each, each, combines[each], "merging shards") for each in partials]
    if calls:
        yield Stage(Mode.MERGE, tuple(calls))

"""Makes the plan: gives each stored value a buffer, and each group of fused nodes its calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from dunnock.compiler.attention.attend import Attend
from dunnock.compiler.attention.calls import attention_call
from dunnock.compiler.buffers import Buffer, Home, StridedView
from dunnock.compiler.build_kernels import calls_for, unique_call
from dunnock.compiler.fusion import Group, fuse
from dunnock.compiler.passes.copies import add_copies
from dunnock.compiler.passes.lowered import Loop
from dunnock.compiler.passes.prologue import Prepared
from dunnock.compiler.plan import Call, Plan, Timed, TimeLoop
from dunnock.compiler.policy import Policy
from dunnock.graph.node import Graph, Node
from dunnock.ops.primitive import View
from dunnock.ops.scan import Result
from dunnock.ops.shapes import Concatenate, Slice
from dunnock.ops.sparse import FirstPlaces


def make_plan(graph: Graph, prologue: Graph, policy: Policy) -> Plan:
    """Plan a lowered graph, whose first output is the fault code, and its prologue."""
    inputs = [Buffer(node.type, Home.EXTERNAL, node) for node in graph.inputs]
    outputs = [Buffer(node.type, Home.EXTERNAL) for node in graph.outputs[1:]]
    fault = Buffer(graph.outputs[0].type, Home.SCRATCH)
    given, results = ([*map(StridedView.whole, each)] for each in (inputs, [fault, *outputs]))
    block = _Block(graph, given, results, policy)
    values = [value for _, value in block.graph.updates]
    groups, committed = fuse(block.graph, values, policy), set(values)
    work = block.timed([group for group in groups if group.stored[0] not in committed])
    updates = block.timed([group for group in groups if group.stored[0] in committed])
    prepared = {node.op.index: node for node in graph.nodes if isinstance(node.op, Prepared)}
    tasks: list[Call | TimeLoop] = []
    for number, output in enumerate(prologue.outputs):  # One by one, so that they share scratch.
        part = _Block(Graph((), (output,)), [], [block.locate(prepared[number])], policy)
        tasks += [task for _, task in part.timed(fuse(part.graph, [], policy))]
        block.bound += part.bound
    return Plan(tasks, work, updates, inputs + outputs, block.bound, fault)


class _Block:
    """A graph, or the body of a loop, with a place in memory for each value that is stored."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[StridedView],
        outputs: Sequence[StridedView],
        policy: Policy,
    ) -> None:
        self.policy = policy
        self.graph = graph = add_copies(graph, dict(zip(graph.inputs, inputs, strict=True)), policy)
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
        own = Buffer(node.type, Home.PARTIAL) if node.is_partial else self.policy.scratch(node.type)
        return view or StridedView.whole(own)

    def timed(self, groups: Sequence[Group]) -> list[Timed]:
        return [(group.time, task) for group in groups for task in self._tasks(group)]

    def _tasks(self, group: Group) -> Iterator[Call | TimeLoop]:
        node = group.stored[0]
        if isinstance(node.op, Loop):
            yield self._time_loop(node, node.op)
        else:
            yield from self.calls(group)

    def calls(self, group: Group) -> Iterator[Call]:
        node = group.stored[0]
        if isinstance(node.op, Attend):
            results = {user.op: user for user in self.graph.users[node]}
            yield attention_call(node, results, self.locate, self.policy)
        elif isinstance(node.op, FirstPlaces):
            yield unique_call(node, self.locate)
        else:
            yield from calls_for(group, self.locate)

    def _time_loop(self, node: Node, loop: Loop) -> TimeLoop:
        order, starts, lengths, *operands = map(self.locate, node.inputs)
        rows = StridedView.whole(self.policy.scratch(loop.body.inputs[0].type))
        results: Mapping[object, Node] = {user.op: user for user in self.graph.users[node]}
        outputs = [self.locate(results[Result(n)]) for n in range(len(loop.body.outputs))]
        body = _Block(loop.body, [rows, *operands], outputs, self.policy)
        last = [*body.graph.outputs, *(value for _, value in body.graph.updates)]
        calls = (
            call for group in fuse(body.graph, last, self.policy) for call in body.calls(group)
        )
        return TimeLoop(loop.layout, loop.reverse, order, starts, lengths, rows, tuple(calls))

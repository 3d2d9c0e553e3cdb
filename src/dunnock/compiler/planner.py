"""Makes the plan: gives each stored value a buffer, and each group of fused nodes its calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from dunnock.compiler.buffers import Buffer, Home, StridedView
from dunnock.compiler.build_kernels import attention_call, calls_for, elimination_call, unique_call
from dunnock.compiler.fusion import Group, fuse
from dunnock.compiler.passes.copies import add_copies
from dunnock.compiler.passes.lowered import Loop, Repeat
from dunnock.compiler.passes.matrices import Eliminate
from dunnock.compiler.passes.prologue import Prepared
from dunnock.compiler.plan import Call, CountedLoop, Plan, Timed, TimeLoop
from dunnock.compiler.policy import Policy
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import Type
from dunnock.ops.fused_attention import Attend
from dunnock.ops.loop import pass_axis
from dunnock.ops.primitive import View
from dunnock.ops.scan import Result
from dunnock.ops.shapes import Concatenate, Slice
from dunnock.ops.sparse import FirstPlaces

_COUNTER = Type("int32", ())


def make_plan(graph: Graph, prologue: Graph, policy: Policy) -> Plan:
    """Plan a lowered graph, whose first output is the fault code, and its prologue."""
    inputs = [Buffer(node.type, Home.EXTERNAL, node) for node in graph.inputs]
    outputs = [Buffer(node.type, Home.EXTERNAL) for node in graph.outputs[1:]]
    fault = Buffer(graph.outputs[0].type, Home.SCRATCH)
    given, results = ([*map(StridedView.whole, each)] for each in (inputs, [fault, *outputs]))
    main = _PlacedGraph(graph, given, results, policy)
    values = [value for _, value in main.graph.updates]
    groups, committed = fuse(main.graph, values, policy), set(values)
    work = main.timed([group for group in groups if group.stored[0] not in committed])
    updates = main.timed([group for group in groups if group.stored[0] in committed])
    prepared = {node.op.index: node for node in graph.nodes if isinstance(node.op, Prepared)}
    tasks: list[Call] = []
    for number, output in enumerate(prologue.outputs):  # One by one, so that they share scratch.
        part = _PlacedGraph(Graph((), (output,)), [], [main.locate(prepared[number])], policy)
        tasks += [task for group in fuse(part.graph, [], policy) for task in part.calls(group)]
        main.bound += part.bound
    return Plan(tasks, work, updates, inputs + outputs, main.bound, fault)


class _PlacedGraph:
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
        timed: list[Timed] = []
        for group in groups:
            node = group.stored[0]
            if isinstance(node.op, Loop):
                timed.append((group.time, self._time_loop(node, node.op)))
            elif isinstance(node.op, Repeat):
                timed.append((group.time, self._counted_loop(node, node.op)))
            else:
                timed += [(group.time, call) for call in self.calls(group)]
        return timed

    def calls(self, group: Group) -> Iterator[Call]:
        node = group.stored[0]
        if isinstance(node.op, Attend):
            yield attention_call(node, self.graph.users[node], self.locate, self.policy)
        elif isinstance(node.op, Eliminate):
            yield elimination_call(node, node.op.method, self.locate)
        elif isinstance(node.op, FirstPlaces):
            yield unique_call(node, self.locate)
        else:
            yield from calls_for(group, self.locate)

    def _time_loop(self, node: Node, loop: Loop) -> TimeLoop:
        order, starts, lengths, *operands = map(self.locate, node.inputs)
        rows = StridedView.whole(self.policy.scratch(loop.body.inputs[0].type))
        results: Mapping[object, Node] = {user.op: user for user in self.graph.users[node]}
        outputs = [self.locate(results[Result(n)]) for n in range(len(loop.body.outputs))]
        body = _PlacedGraph(loop.body, [rows, *operands], outputs, self.policy)
        last = [*body.graph.outputs, *(value for _, value in body.graph.updates)]
        groups = fuse(body.graph, last, self.policy)
        calls = (call for group in groups for call in body.calls(group))
        return TimeLoop(loop.layout, loop.reverse, order, starts, lengths, rows, tuple(calls))

    def _counted_loop(self, node: Node, op: Repeat) -> CountedLoop:
        """The carries are updated in place, in their results' memory."""
        used = {user.op: self.locate(user) for user in self.graph.users[node]}
        results = [
            used.get(Result(index)) or StridedView.whole(self.policy.scratch(part))
            for index, part in enumerate(node.type.parts)
        ]
        operands, counter = [*map(self.locate, node.inputs)], Buffer(_COUNTER, Home.SCRATCH)
        inputs, outputs, count = op.body.inputs, op.body.outputs, op.carries
        end = count + op.scanned

        def slices(views: Sequence[StridedView], nodes: Sequence[Node]) -> list[StridedView]:
            pairs = zip(views, nodes, strict=True)
            return [view.sliced(pass_axis(x), counter) for view, x in pairs]

        carries = inputs[:count]
        start = self._inner(Graph(carries, carries), operands[:count], results[:count])
        body = self._inner(
            Graph(inputs, outputs[count:], tuple(zip(carries, outputs, strict=False))),
            [*results[:count], *slices(operands[count:end], inputs[count:end]), *operands[end:]],
            slices(results[count:], outputs[count:]),
        )
        views = (*operands, *results, StridedView.whole(counter))
        return CountedLoop(op.length, op.reverse, counter, results[0], views, start, body)

    def _inner(
        self, graph: Graph, inputs: Sequence[StridedView], outputs: Sequence[StridedView]
    ) -> list[Timed]:
        inner = _PlacedGraph(graph, inputs, outputs, self.policy)
        last = [value for _, value in inner.graph.updates]
        timed = inner.timed(fuse(inner.graph, last, self.policy))
        self.bound += inner.bound
        return timed

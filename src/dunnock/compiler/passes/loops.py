"""Turns opened scans into time loops.

After `open_scans`, a body is ordinary work on all steps at once, so simplification merges it with
the copies that its derivatives replay. The loop then keeps only what lies on a path from a state
to its next value, and writes out whatever the rest of the graph needs of that.
"""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.compiler.costs import is_cheap, is_simple, wide_operands
from dunnock.compiler.passes.lowered import (
    LongestFirst,
    Loop,
    PutRows,
    Running,
    Starts,
    TakeRows,
)
from dunnock.compiler.policy import Policy
from dunnock.graph.node import Graph, Node, Placeholder, ancestors, between, made_for
from dunnock.graph.rewrite import substitute, with_rows
from dunnock.graph.types import Rows, Type
from dunnock.ops import shapes
from dunnock.ops.fused_attention import Attend
from dunnock.ops.leaves import Lengths
from dunnock.ops.products import Contract
from dunnock.ops.scan import Result, results_of
from dunnock.ops.scan_bodies import Feedback, carry_of


def build_time_loops(graph: Graph, policy: Policy) -> Graph:
    """Replace each opened scan by a loop, and drop the states that nothing needs."""
    outputs = tuple(node for node in graph.outputs if not isinstance(node.op, Feedback))
    if outputs == graph.outputs:
        return graph
    closed = Graph(graph.inputs, outputs, graph.updates)
    roots = list(closed.roots)
    feedback = _needed(roots, graph.outputs[len(outputs) :])
    while feedback:
        loop = carry_of(feedback[0]).loop
        own = [node for node in feedback if carry_of(node).loop == loop]
        others = [*roots, *feedback[len(own) :]]
        with made_for(own[0].origin):
            results = _LoopBuilder(own, policy).results(others)
        others = substitute(others, results)
        roots, feedback = others[: len(roots)], others[len(roots) :]
    return closed.with_roots(roots)


def _needed(roots: Sequence[Node], feedback: Sequence[Node]) -> list[Node]:
    """The feedback of the states that `roots` read, directly or through other states."""
    needed: list[Node] = []
    while True:
        reached = set(ancestors([*roots, *needed]))
        found = [node for node in feedback if node.inputs[0] in reached]
        if found == needed:
            return needed
        needed = found


class _LoopBuilder:
    def __init__(self, feedback: Sequence[Node], policy: Policy) -> None:
        self.policy = policy
        self.carries = [node.inputs[0] for node in feedback]
        self.nexts = [node.inputs[1] for node in feedback]
        self.layout, self.reverse = carry_of(feedback[0]).layout, carry_of(feedback[0]).reverse
        self.drift = -1 if self.reverse else 1
        self.running: dict[Rows, Rows | int] = {self.layout: Running(self.layout)}
        self.rows = Node(Placeholder(Type("int32", (Running(self.layout),))))
        self.captured: dict[Node, Node] = {}
        self.inner = {c: Node(Placeholder(with_rows(c.type, self.running))) for c in self.carries}
        self.members = dict.fromkeys([*self.carries, *between(self.carries, self.nexts)])
        for member in self.members:
            self._inside(member)

    def results(self, users: Sequence[Node]) -> dict[Node, Node]:
        """For each value inside the loop that `users` need, the loop's result that holds it."""
        for node in ancestors(users, stop=self.members):  # All of an op's results are inside.
            if isinstance(node.op, Result) and node.inputs[0] in self.members:
                self.members[node] = None
                self._inside(node)
        written = self._written_out(users)
        states = [self.inner[carry] for carry in self.carries]
        updates = tuple(zip(states, map(self._inside, self.nexts), strict=True))
        puts = tuple(
            Node(PutRows(self.layout, drift=self.drift), self.inner[node], self.rows)
            for node in written
        )
        body = Graph((self.rows, *states, *self.captured.values()), puts, updates)
        tables = [table(self.layout)().node for table in (LongestFirst, Starts, Lengths)]
        initials = [Node(TakeRows(), carry.inputs[0], tables[0]) for carry in self.carries]
        loop = Node(Loop(self.layout, self.reverse, body), *tables, *initials, *self.captured)
        return dict(zip(written, results_of(loop), strict=True))

    def _written_out(self, users: Sequence[Node]) -> list[Node]:
        """The values that later code reads, except those that it can cheaply recompute."""
        kept = {node for node in ancestors(users, stop=self.members) if node in self.members}
        for node in reversed(self.members):
            derived = is_simple(node) and wide_operands(node) <= kept and node not in self.nexts
            if node in kept and (derived or isinstance(node.op, shapes.Broadcast)):
                kept.remove(node)
                kept.update(operand for operand in node.inputs if operand in self.members)
        return [node for node in self.members if node in kept]

    def _inside(self, node: Node) -> Node:
        """`node` at one step. Cheap work is recomputed here, and not stored for all steps."""
        if node not in self.inner:
            if isinstance(node.op, Attend):
                inner = self._attend(node.op, node)
            elif not node.rows:
                inner = self._capture(node)
            elif node in self.members and isinstance(node.op, Contract):
                op, operands = self.policy.lay_out_loop_weights(node.op, node)
                inner = Node(op, *map(self._inside, operands))
            elif node in self.members or _is_recomputed(node):
                inner = Node(with_rows(node.op, self.running), *map(self._inside, node.inputs))
            else:
                inner = Node(TakeRows(drift=self.drift), self._capture(node), self.rows)
            inner.origin = node.origin
            self.inner[node] = inner
        return self.inner[node]

    def _attend(self, op: Attend, node: Node) -> Node:
        operands = (
            self._capture(x) if position in op.key_operands else self._inside(x)
            for position, x in enumerate(node.inputs)
        )
        return Node(Attend(op.body, with_rows(op.results, self.running)), *operands)

    def _capture(self, node: Node) -> Node:
        return self.captured.setdefault(node, Node(Placeholder(node.type)))


def _is_recomputed(node: Node) -> bool:
    """Whether work from before the loop is cheaper to redo at each step than to store."""
    from_loops = all(isinstance(operand.op, Result) for operand in wide_operands(node))
    return (
        is_cheap(node) or (is_simple(node) and from_loops) or isinstance(node.op, shapes.Broadcast)
    )

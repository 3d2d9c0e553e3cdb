"""Inlining the bodies of scans, so that a pass can treat a step as part of the outer graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dunnock.graph.node import Graph, Node, Op, between
from dunnock.graph.rewrite import rebuild
from dunnock.graph.types import Steps, Type
from dunnock.ops.scan import Result, Scan, body_of

Build = Callable[[Node, list[Node]], Node]


def inline_body(
    scan: Scan, states: Sequence[Node], operands: Sequence[Node], build: Build = Node.with_inputs
) -> dict[Node, Node]:
    """Each node of the body, rebuilt on `states` and on the captured ones of the `operands`."""
    new = dict(zip(scan.body.inputs, [*states, *operands[scan.carries :]], strict=True))
    for node in scan.body.nodes:
        if node not in new:
            new[node] = build(node, [new[operand] for operand in node.inputs])
    return new


@dataclass(frozen=True)
class Carry(Op):
    """A state before each step, given its initial value."""

    name = "carry"
    loop: int
    index: int
    layout: Steps
    reverse: bool

    def infer(self, initial: Type) -> Type:
        return initial.with_shape((self.layout, *initial.row_shape))


@dataclass(frozen=True)
class Feedback(Op):
    """Ties a carry to its next value. An opened graph lists these after its outputs."""

    name = "feedback"

    def infer(self, carry: Type, next_value: Type) -> Type:
        return carry


def open_scans(graph: Graph) -> Graph:
    """Inline each scan's body.

    Before: before, after = scan(lambda h, p: tanh(p + h @ u), h0, p)
    After:  before = carry(h0); after = tanh(p + before @ u); feedback(before, after)
    """
    if not any(isinstance(node.op, Scan) for node in graph.nodes):
        return graph
    results: dict[Node, list[Node]] = {}
    feedback: list[Node] = []
    numbers = itertools.count()

    def build(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Result) and node.inputs[0] in results:
            return results[node.inputs[0]][node.op.index]
        if not isinstance(scan := node.op, Scan):
            return node.with_inputs(operands)
        loop = next(numbers)
        carries = [
            Node(Carry(loop, index, scan.layout, scan.reverse), initial)
            for index, initial in enumerate(operands[: scan.carries])
        ]
        new = inline_body(scan, carries, operands)
        nexts = [new[output] for output in scan.body.outputs]
        feedback.extend(Node(Feedback(), *pair) for pair in zip(carries, nexts, strict=True))
        results[node] = carries + nexts
        return node

    opened = rebuild(graph, build)
    return Graph(opened.inputs, (*opened.outputs, *feedback), opened.updates)


def loop_members(graph: Graph) -> dict[Node, int]:
    """For each node of an opened graph that lies on a recurrence, the number of its loop."""
    feedback = [node for node in graph.outputs if isinstance(node.op, Feedback)]
    members: dict[Node, int] = {}
    for loop in {carry_of(node).loop for node in feedback}:
        own = (node.inputs for node in feedback if carry_of(node).loop == loop)
        members |= dict.fromkeys(between(*zip(*own, strict=True)), loop)
    return members


def carry_of(feedback: Node) -> Carry:
    carry = feedback.inputs[0].op
    assert isinstance(carry, Carry)
    return carry


def rebuild_through_scans(graph: Graph, build: Build) -> Graph:
    """As `rebuild`, but each scan's body is inlined for `build`, and then made a scan again.

    Whatever `build` makes there that doesn't read the state ends up outside the scan.
    """

    def through(node: Node, operands: list[Node]) -> Node:
        if not isinstance(scan := node.op, Scan):
            return build(node, operands)
        states = scan.body.inputs[: scan.carries]
        new = inline_body(scan, states, operands, build)
        nexts = [new[output] for output in scan.body.outputs]
        body, captured = body_of(states, dict.fromkeys([*states, *between(states, nexts)]), nexts)
        return Node(Scan(scan.layout, scan.reverse, body), *operands[: scan.carries], *captured)

    return rebuild(graph, through)

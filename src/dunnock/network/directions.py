"""The final output of a recurrent network: its last step, or its first if it ran backwards."""

from __future__ import annotations

import enum

from dunnock.graph.node import Node, ancestors
from dunnock.graph.rewrite import with_rows
from dunnock.graph.types import ShapeError, Steps
from dunnock.ops import sequences
from dunnock.ops.attention import WeightedSums
from dunnock.ops.match import operands_of
from dunnock.ops.scan import Scan
from dunnock.ops.tensor import Tensor


class _Direction(enum.Flag):
    NONE = 0
    FORWARDS = 1
    BACKWARDS = 2
    BOTH = 3


_REVERSED = {_Direction.FORWARDS: _Direction.BACKWARDS, _Direction.BACKWARDS: _Direction.FORWARDS}


def final_output(y: Tensor, x: Tensor) -> Tensor:
    """One row for each sequence of `y`, which was computed from the sequences `x`.

    If `y` combines a forward and a backward pass, the combining ops are applied again to the
    last step of the one and the first step of the other.
    """
    sequences.layout_of(y, "Final")
    read: dict[Node, _Direction] = {}
    ends: dict[Node, Node | None] = {}  # For the nodes that have both directions.

    def end(node: Node) -> Node | None:
        if not isinstance(node.rows, Steps) or node in ends:
            return ends.get(node, node)
        pick = sequences.first_step if read[node] is _Direction.BACKWARDS else sequences.last_step
        return pick(Tensor(node)).node

    for node in ancestors([y.node], stop={x.node}):
        read[node] = _Direction.NONE
        if node is x.node or not (node.type.parts or isinstance(node.rows, Steps)):
            continue
        if isinstance(node.op, Scan):
            read[node] = _Direction.BACKWARDS if node.op.reverse else _Direction.FORWARDS
        elif operands_of(node, sequences.reverse_steps, node.type):
            read[node] = _REVERSED.get(read[node.inputs[0]], read[node.inputs[0]])
            if read[node] is _Direction.BOTH:
                ends[node] = end(node.inputs[0])
        else:
            for operand in node.inputs:
                read[node] |= read[operand]
            if not read[node] and _reads_earlier_steps(node):
                read[node] = _Direction.FORWARDS
            if read[node] is _Direction.BOTH and isinstance(node.rows, Steps):
                ends[node] = _for_samples(node, node.rows, list(map(end, node.inputs)))
    if (found := end(y.node)) is None:
        raise ShapeError("Final can't tell the two directions apart once their steps are mixed.")
    return Tensor(found)


def _reads_earlier_steps(node: Node) -> bool:
    if isinstance(node.op, WeightedSums):
        return node.op.pairs.causal
    return isinstance(node.op, sequences.StepWindows)


def _for_samples(node: Node, layout: Steps, operands: list[Node | None]) -> Node | None:
    if None in operands or getattr(node.op, "mixes_rows", False):
        return None
    return Node(with_rows(node.op, {layout: layout.samples}), *filter(None, operands))

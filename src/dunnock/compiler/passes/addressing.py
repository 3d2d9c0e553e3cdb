"""Sequence operations, as reads and writes of rows by number."""

from __future__ import annotations

from dunnock.compiler.passes.lowered import Owners, PutRows, Starts, TakeRows
from dunnock.compiler.passes.rules import rewrite_ops
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import Steps
from dunnock.ops import arithmetic, sequences
from dunnock.ops.leaves import Lengths, Times
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Windows


def address_steps(graph: Graph) -> Graph:
    """Look sequences up through the tables of their layouts.

    Before: spread(x)                  take_steps(x, times)
    After:  take_rows(x, owners)       take_rows(x, where(in range, starts + times, -1))
    """
    along_time = sequences.Spread | sequences.ReduceSteps | sequences.Timed | sequences.SlidingSteps
    return rewrite_ops(graph, along_time, _address)


def _address(node: Node) -> Node | None:
    match node.op:
        case sequences.Spread(layout):
            return _spread(Tensor(node.inputs[0]), layout).node
        case sequences.ReduceSteps(layout):
            combine = "add" if isinstance(node.op, sequences.SumSteps) else "maximum"
            return Node(PutRows(layout.samples, combine), node.inputs[0], Owners(layout)().node)
        case sequences.TakeSteps(layout):
            return Node(TakeRows(sparse=True), node.inputs[0], rows_at(layout, node.inputs[1]))
        case sequences.ScatterSteps(layout) | sequences.ScatterMaxSteps(layout):
            put = PutRows(layout, node.op.merged_by, sparse=True)
            return Node(put, node.inputs[0], rows_at(layout, node.inputs[1]))
        case sequences.StepWindows(size=1, stride=1, before=0, after=0):
            return Tensor(node.inputs[0]).reshape(node.shape).node
        case sequences.StepWindows() as op:
            padded, firsts = _window_rows(op)
            x = _shifted(node.inputs[0], op.layout, padded, -op.before)
            return Node(TakeRows(window=(op.size, op.dilation)), x, firsts)
        case sequences.FoldSteps() as op:
            padded, firsts = _window_rows(op)
            x = Node(PutRows(padded, "add", window=(op.size, op.dilation)), node.inputs[0], firsts)
            return _shifted(x, padded, op.layout, op.before)
    return None


def _window_rows(op: sequences.SlidingSteps) -> tuple[Steps, Node]:
    """The layout of the padded sequences, and the row in it at which each window begins."""
    padded = op.layout.resized(1, op.before + op.after, 1)
    return padded, (_spread(Starts(padded)(), op.places) + Times(op.places)() * op.stride).node


def _shifted(x: Node, source: Steps, target: Steps, offset: int) -> Node:
    if source == target:
        return x
    if isinstance(x.op, Windows):  # Copy the image, which is smaller than its windows.
        return Node(x.op, _shifted(x.inputs[0], source, target, offset))
    return Node(TakeRows(sparse=True), x, rows_at(source, (Times(target)() + offset).node))


def _spread(x: Tensor, layout: Steps) -> Tensor:
    return Tensor(Node(TakeRows(), x.node, Owners(layout)().node))


def rows_at(layout: Steps, times_node: Node) -> Node:
    """The row of each time in its own sample's sequence, or -1 past the ends."""
    times = Tensor(times_node)
    tables = [Starts(layout)(), Lengths(layout)()]
    if isinstance(times.rows, Steps):
        tables = [_spread(table, times.rows) for table in tables]
    start, length = (sequences.per_row(table, times) for table in tables)
    return arithmetic.where((times >= 0) & (times < length), start + times, -1).node

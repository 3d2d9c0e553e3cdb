"""Sequence operations, as reads and writes of rows by number."""

from __future__ import annotations

from dunnock.compiler.passes.lowered import Owners, PutRows, Starts, TakeRows
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import rewrite
from dunnock.graph.types import Steps
from dunnock.ops import arithmetic, sequences
from dunnock.ops.leaves import Lengths
from dunnock.ops.tensor import Tensor


def address_steps(graph: Graph) -> Graph:
    """Look sequences up through the tables of their layouts.

    Before: spread(x)                  take_steps(x, times)
    After:  take_rows(x, owners)       take_rows(x, where(in range, starts + times, -1))
    """
    return rewrite(graph, _address)


def _address(node: Node) -> Node | None:
    match node.op:
        case sequences.Spread(layout):
            return _spread(Tensor(node.inputs[0]), layout).node
        case sequences.ReduceSteps(layout):
            combine = "add" if isinstance(node.op, sequences.SumSteps) else "maximum"
            return Node(PutRows(layout.samples, combine), node.inputs[0], Owners(layout)().node)
        case sequences.TakeSteps(layout):
            return Node(TakeRows(sparse=True), node.inputs[0], _rows(layout, node.inputs[1]))
        case sequences.ScatterSteps(layout):
            put = PutRows(layout, "add", sparse=True)
            return Node(put, node.inputs[0], _rows(layout, node.inputs[1]))
    return None


def _spread(x: Tensor, layout: Steps) -> Tensor:
    return Tensor(Node(TakeRows(), x.node, Owners(layout)().node))


def _rows(layout: Steps, times_node: Node) -> Node:
    times = Tensor(times_node)
    tables = [Starts(layout)(), Lengths(layout)()]
    if isinstance(times.rows, Steps):
        tables = [_spread(table, times.rows) for table in tables]
    start, length = (sequences.per_row(table, times) for table in tables)
    return arithmetic.where((times >= 0) & (times < length), start + times, -1).node

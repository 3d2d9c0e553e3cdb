"""Which graphs can be streamed: those whose result on the steps so far is never revised."""

from __future__ import annotations

from dunnock.graph.node import Graph, Node
from dunnock.graph.types import Steps
from dunnock.ops import leaves, sequences
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.scan import Scan
from dunnock.ops.shapes import unbroadcast


def require_causal(graph: Graph) -> None:
    given = {node.rows for node in graph.inputs if isinstance(node.rows, Steps)}
    if not given:
        raise ValueError("Only a model with a sequence input can be streamed.")
    fed: set[Node] = set()
    for node in graph.nodes:
        if _is_summary(node) or not fed.isdisjoint(node.inputs):
            fed.add(node)
    for node in graph.nodes:
        match op := node.op:
            case Scan(reverse=True):
                reason = "runs backwards through time"
            case sequences.StepWindows() if op.after:
                reason = "has a window along time with padding at the end"
            case sequences.TakeSteps() if not _is_last_step(node) and not upsampling(node):
                reason = "reads steps other than the present one"
            case sequences.ScatterSteps() | sequences.FoldSteps() | leaves.Count():
                reason = "works on whole sequences"
            case _ if node in fed and (isinstance(node.rows, Steps) or isinstance(op, Scan)):
                reason = "feeds the whole sequence back into its steps"
            case _ if node.is_partial:
                reason = "sums over the whole batch"
            case _:
                continue
        raise ValueError(f"This model looks ahead, so it can't be streamed: it {reason}.")
    sources = {node.rows.source for node in graph.nodes if isinstance(node.rows, Steps)}
    if len(given) > 1 or len(sources) > 1:
        raise ValueError("This model has sequences of different lengths, so it can't be streamed.")


def upsampling(node: Node) -> int | None:
    """How many times a `TakeSteps` repeats each step, if that is what it does."""
    x, times = node.inputs
    if times.op != Elementwise("floor_divide") or not isinstance(times.inputs[0].op, leaves.Times):
        return None
    factor = _whole_number(times.inputs[1]) or 0
    assert isinstance(x.rows, Steps)
    return factor if factor > 0 and node.rows == x.rows.resized(factor, 0, 1) else None


def _is_summary(node: Node) -> bool:
    """Whether it is about all the steps so far. It can be an output, but no step may read it."""
    if isinstance(node.op, sequences.TakeSteps):
        return not upsampling(node)
    return isinstance(node.op, leaves.Lengths | sequences.ReduceSteps)


def _is_last_step(node: Node) -> bool:
    """Whether a `TakeSteps` reads at `lengths - 1`."""
    x, times = node.inputs
    if times.op != Elementwise("subtract") or not isinstance(x.rows, Steps):
        return False
    return times.inputs[0].op == leaves.Lengths(x.rows) and _whole_number(times.inputs[1]) == 1


def _whole_number(node: Node) -> int | None:
    op = unbroadcast(node).op
    return int(op.array.item()) if isinstance(op, leaves.Constant) and op.array.size == 1 else None

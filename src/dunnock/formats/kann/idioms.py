"""Prepares a graph for export: inlines its scans, and recognises KANN's composite operations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dunnock.formats.kann.file import Code
from dunnock.formats.kann.operations import standardised
from dunnock.graph.node import Graph, Node, Op, ancestors
from dunnock.graph.rewrite import rewrite
from dunnock.graph.types import Steps, Type, require
from dunnock.ops import arithmetic, leaves, sequences
from dunnock.ops.activations import relu
from dunnock.ops.arithmetic import expm1, where
from dunnock.ops.control import ByMode, Key
from dunnock.ops.elementwise import Elementwise, Where
from dunnock.ops.match import is_mark, operands_of, softmax_of
from dunnock.ops.scan_bodies import Carry, open_scans
from dunnock.ops.shapes import Broadcast
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class KannOp(Op):
    """One of KANN's operations. `setting` is an axis, or the step that a pivot selects."""

    name = "native"
    code: Code
    type: Type
    setting: int = 0

    def infer(self, *operands: Type) -> Type:
        return self.type


def in_kann_terms(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    """The graph of one time step in evaluation mode, and the next value of each of its states."""
    opened, count = open_scans(graph), len(graph.outputs)
    carries = tuple((tie.inputs[0], tie.inputs[1]) for tie in opened.outputs[count:])
    backwards = any(isinstance(node.op, Carry) and node.op.reverse for node, _ in carries)
    require(not backwards, "It runs backwards through time.")
    step = Graph(opened.inputs, opened.outputs[:count], carries)
    step = rewrite(step, lambda n: n.inputs[0] if is_mark(n) else None)
    step = rewrite(step, _recognise)
    return step, dict(step.updates)


def _recognise(node: Node) -> Node | None:
    if isinstance(node.op, ByMode):
        return _dropout(*node.inputs) or node.inputs[1]
    if not node.rows or not node.dtype.startswith("float"):
        return None
    if found := softmax_of(node):
        return Node(KannOp(Code.SOFTMAX, node.type, found[1]), found[0])
    quotient = node.op == Elementwise("divide") and len(node.shape) > 1
    if quotient and (operands := operands_of(node, standardised, node.type)):
        return Node(KannOp(Code.STDNORM, node.type, len(node.shape) - 1), *operands)
    return _without_comparison(node) if isinstance(node.op, Where) else _pivot(node)


def _dropout(training: Node, evaluation: Node) -> Node | None:
    def dropout(x: Tensor, draws: Tensor, rate: Tensor, scale: Tensor) -> Tensor:
        return where(draws < rate, 0, x * scale)

    scalar = Type(evaluation.dtype, ())
    found = operands_of(training, dropout, evaluation.type, evaluation.type, scalar, scalar)
    if found and found[0] is evaluation and any(x.op == Key() for x in ancestors(found[1:2])):
        return Node(KannOp(Code.DROPOUT, evaluation.type), evaluation, found[2])
    return None


def _without_comparison(node: Node) -> Node | None:
    """KANN has no comparisons: use relu for the usual ones, and drop tests for empty sequences."""
    whole, scalar = node.type, Type(node.dtype, ())
    rules: list[tuple[Callable[..., Tensor], Callable[..., Tensor], Type]] = [
        (
            lambda x, slope: where(x > 0, x, slope * x),
            lambda x, slope: relu(x) - relu(-x) * slope,
            scalar,
        ),
        (
            lambda x, alpha: where(x > 0, x, alpha * expm1(arithmetic.minimum(x, 0))),  # elu
            lambda x, alpha: relu(x) + expm1(-relu(-x)) * alpha,
            scalar,
        ),
        (lambda x, low: where(x < low, low, x), arithmetic.maximum, scalar),
        (lambda x, high: where(x > high, high, x), arithmetic.minimum, scalar),
    ]
    for pattern, equivalent, setting in rules:
        if found := operands_of(node, pattern, whole, setting):
            return equivalent(*map(Tensor, found)).node
    chosen = node.inputs[1]
    if isinstance(chosen.op, sequences.MaxSteps):
        steps = chosen.inputs[0]
        if operands_of(node, sequences.max_steps, steps.type):
            return Node(KannOp(Code.MAX, whole), steps)
    if isinstance(chosen.op, KannOp) and chosen.op.code == Code.SELECT:
        lengths = sequences.lengths(Tensor(chosen.inputs[0]))

        def unless_empty(a: Tensor, b: Tensor) -> Tensor:
            return where(sequences.per_row(lengths > 0, a), a, b)

        if operands_of(node, unless_empty, whole, whole):
            return chosen
    return None


def _pivot(node: Node) -> Node | None:
    if node.op == Elementwise("divide") and isinstance(node.inputs[0].op, sequences.SumSteps):
        steps = node.inputs[0].inputs[0]
        if operands_of(node, sequences.mean_steps, steps.type):
            return Node(KannOp(Code.AVG, node.type), steps)
    if isinstance(node.op, sequences.TakeSteps) and not isinstance(node.rows, Steps):
        steps, times = node.inputs
        lengths = sequences.lengths(Tensor(steps))
        back = operands_of(times, lambda count: lengths - count, Type("int32", ()))
        number = back or (times.inputs if isinstance(times.op, Broadcast) else [times])
        if len(times.shape) == 1 and isinstance(number[0].op, leaves.Constant):
            index = number[0].op.array.item()
            if index >= bool(back):
                return Node(KannOp(Code.SELECT, node.type, -index if back else index), steps)
    return None

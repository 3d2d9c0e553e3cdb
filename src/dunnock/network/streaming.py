"""A stream's step and its state: a graph over whole sequences, as one over a single step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import inline, rebuild, with_rows
from dunnock.graph.types import Rows, Steps, Type
from dunnock.ops import arithmetic, leaves, sequences, shapes
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.scan import Result, Scan
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class Stepwise:
    """(*inputs, *states, started) -> (*outputs, *next states), with one row for one sequence.

    Until `started`, the states that are passed in are ignored for their initial values.
    """

    graph: Graph
    states: Sequence[Type]

    def __call__(
        self, inputs: Sequence[Tensor], states: Sequence[Tensor], started: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        results = inline(self.graph, [x.node for x in [*inputs, *states, started]])
        count = len(results) - len(states)
        return list(map(Tensor, results[:count])), list(map(Tensor, results[count:]))


def stepwise(graph: Graph) -> Stepwise:
    """Raises `ValueError` if a step's output depends on later steps."""
    _require_causal(graph)
    builder = _StepBuilder({node.rows: 1 for node in graph.nodes if node.rows})
    step = rebuild(graph, builder.build)
    inputs = (*step.inputs, *builder.states, builder.started.node)
    outputs = (*step.outputs, *builder.states.values())
    return Stepwise(Graph(inputs, outputs), [state.type for state in builder.states])


def _is_last_step(node: Node) -> bool:
    """Whether a `TakeSteps` reads at `lengths - 1`."""
    times = node.inputs[1]
    if times.op != Elementwise("subtract") or not isinstance(times.inputs[0].op, leaves.Lengths):
        return False
    offset = times.inputs[1].inputs[:1]
    return [each.op for each in offset] == [leaves.as_tensor(1).node.op]


def _require_causal(graph: Graph) -> None:
    if not any(isinstance(node.rows, Steps) for node in graph.inputs):
        raise ValueError("Only a model with a sequence input can be streamed.")
    # These summarise the steps so far. They can be outputs, but no step may depend on them.
    so_far = leaves.Lengths | sequences.ReduceSteps | sequences.TakeSteps
    fed: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, so_far) or not fed.isdisjoint(node.inputs):
            fed.add(node)
    layouts = {node.rows for node in graph.nodes if isinstance(node.rows, Steps)}
    for node in graph.nodes:
        match op := node.op:
            case Scan(reverse=True):
                reason = "runs backwards through time"
            case sequences.StepWindows() if (op.stride, op.before, op.after) != (1, op.span - 1, 0):
                reason = "has a window along time that isn't causal with stride 1"
            case sequences.TakeSteps() if not _is_last_step(node):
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
    if len(layouts) > 1:
        raise ValueError("This model has sequences of different lengths, so it can't be streamed.")


class _StepBuilder:
    def __init__(self, rows: dict[Rows, int]) -> None:
        self.rows = rows
        self.started = leaves.placeholder(Type("bool", ()))
        self.states: dict[Node, Node] = {}
        self._results: dict[Node, list[Node]] = {}
        self._time: Tensor | None = None

    def build(self, node: Node, operands: list[Node]) -> Node:
        x = Tensor(operands[0]) if operands else self.started
        match op := node.op:
            case Scan():
                self._results[node] = self._scan(op, operands)
                return node
            case Result(index):
                return self._results[node.inputs[0]][index]
            case sequences.Spread() | sequences.TakeSteps():
                return x.node
            case leaves.Times() | leaves.Lengths():
                return (self._clock() + int(isinstance(op, leaves.Lengths))).node
            case sequences.SumSteps():
                state, before = self._state(leaves.zeros_like(x))
                return self._carry(state, before + x).node
            case sequences.MaxSteps():
                state, before = self._state(x)
                return self._carry(state, arithmetic.maximum(before, x)).node
            case sequences.StepWindows():
                state, before = self._state(leaves.zeros((1, op.span - 1, *x.shape[1:]), x.dtype))
                recent = shapes.concatenate([before, x[:, None]], axis=1)
                self._carry(state, recent[:, 1:])
                return recent[:, :: op.dilation].node
        return Node(with_rows(op, self.rows), *operands)

    def _scan(self, scan: Scan, operands: list[Node]) -> list[Node]:
        states = [self._state(Tensor(initial)) for initial in operands[: scan.carries]]
        before = [value.node for _, value in states]
        after = inline(with_rows(scan.body, self.rows), before + operands[scan.carries :])
        for (state, _), value in zip(states, after, strict=True):
            self._carry(state, Tensor(value))
        return before + after

    def _clock(self) -> Tensor:
        if self._time is None:
            state, self._time = self._state(leaves.zeros(1, "int32"))
            self._carry(state, arithmetic.minimum(self._time, 2**31 - 3) + 1)
        return self._time

    def _state(self, initial: Tensor) -> tuple[Tensor, Tensor]:
        """A new state, and its value before this step."""
        state = leaves.placeholder(initial.type)
        return state, arithmetic.where(self.started, state, initial)

    def _carry(self, state: Tensor, value: Tensor) -> Tensor:
        self.states[state.node] = value.node
        return value

"""The loop over time.

A scan holds only what feeds back. Its step is traced on whole sequences, and whatever doesn't
read the state, or doesn't lead to the next one, stays outside as ordinary work on all steps.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph import tree
from dunnock.graph.batch import Batch, ranges
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node, Op, ancestors, between
from dunnock.graph.pairs import Pairs
from dunnock.graph.rewrite import substitute
from dunnock.graph.types import Array, Rows, ShapeError, Steps, Type, require
from dunnock.ops import arithmetic, leaves, scope, sequences, shapes, widening
from dunnock.ops.attention import PairOp
from dunnock.ops.primitive import Primitive
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class Scan(Primitive):
    """(*initial states, *captured) -> (*the state before each step, *the state after it).

    The body maps (*states, *captured) to the next states, row by row. It may also attend: then
    it sees all the keys, and the pairs of its own queries.
    """

    name = "scan"
    mixes_rows = True
    layout: Steps
    reverse: bool
    body: Graph

    @property
    def carries(self) -> int:
        return len(self.body.outputs)

    @property
    def keys(self) -> set[Node]:
        """The captured values that the body uses only as attention's keys, if at all."""
        return {
            value
            for value in self.body.inputs[self.carries :]
            if value not in self.body.outputs
            and all(value not in _own_rows(user) for user in self.body.users[value])
        }

    def infer(self, *operands: Type) -> Type:
        keys = self.keys
        states = tuple(node.type for node in self.body.inputs[: self.carries])
        initials = tuple(
            state.with_shape((self.layout.samples, *state.row_shape)) for state in states
        )
        captured = tuple(node.type for node in self.body.inputs[self.carries :])
        require(
            states
            and operands == initials + captured
            and states == tuple(node.type for node in self.body.outputs)
            and not self.body.updates
            and all(x in keys or not x.rows or _follows(x, self.layout) for x in self.body.inputs),
            "A scan's operands don't match its step.",
        )
        outside = set(self.body.inputs[self.carries :])
        for node in self.body.nodes:
            if node not in outside:
                _require_rowwise(node, self.layout, keys)
        return Type.tuple_of(states + states)

    def evaluate(self, batch: Batch, *operands: Array) -> list[Array]:
        lengths, starts = batch.lengths(self.layout), batch.starts(self.layout)
        states = [initial.copy() for initial in operands[: self.carries]]
        captured = list(zip(self.body.inputs, operands, strict=True))[self.carries :]
        steps, keys = batch.size(self.layout), self.keys
        results = [np.empty((steps, *state.shape[1:]), state.dtype) for state in states + states]
        for time in range(lengths.max(initial=0)):
            running = np.flatnonzero(lengths > time)
            rows = starts[running] + (lengths[running] - 1 - time if self.reverse else time)
            before = [state[running] for state in states]
            now = _RunningRows(batch, rows)
            others = [x if node in keys else now.part_of(x, node.rows) for node, x in captured]
            after = evaluate(self.body, now, before + others)
            for result, value in zip(results, before + after, strict=True):
                result[rows] = value
            for state, value in zip(states, after, strict=True):
                state[running] = value
        return results


class _RunningRows(Batch):
    """The rows that one step of a scan sees."""

    def __init__(self, batch: Batch, rows: Array) -> None:
        super().__init__(batch.samples, batch.sources, batch.first)
        self._whole, self._rows = batch, rows

    def size(self, extent: Rows | int) -> int:
        return len(self._rows) if isinstance(extent, Steps) else super().size(extent)

    def part_of(self, value: Array, rows: Rows | None) -> Array:
        if not isinstance(rows, Pairs):
            return value[self._rows] if rows else value
        _, starts, stops = self._whole.seen(rows)
        ends = (stops - starts).cumsum()
        return value[ranges((ends - stops + starts)[self._rows], ends[self._rows])]

    def owners(self, rows: Rows) -> Array:
        return self._whole.owners(rows)[self._rows]

    def times(self, layout: Steps) -> Array:
        return self._whole.times(layout)[self._rows]


def _own_rows(node: Node) -> list[Node]:
    """The operands of which a step takes only its own rows."""
    key = node.op.key_operand if isinstance(node.op, PairOp) else None
    return [operand for position, operand in enumerate(node.inputs) if position != key]


def _follows(node: Node, layout: Steps) -> bool:
    """Whether each of the node's rows belongs to one step of `layout`."""
    if isinstance(node.rows, Pairs):
        return node.rows.queries == layout and isinstance(node.rows.keys, Steps)
    return node.rows == layout


def _require_rowwise(node: Node, layout: Steps, keys: set[Node]) -> None:
    if isinstance(op := node.op, PairOp) and node.inputs and _follows(node, layout):
        for_keys = getattr(op, "for_keys", False)
        require(
            not for_keys and (op.key_operand is None or node.inputs[op.key_operand] in keys),
            "scan: the keys and values that a step attends to can't depend on the state.",
        )
        return
    leaf = isinstance(node.op, Primitive) and not node.inputs
    if not _follows(node, layout) or leaf or getattr(node.op, "mixes_rows", False):
        raise ShapeError(
            f"scan: the step takes a {node.op.name} across rows of something that depends on the "
            "state. Each sequence runs alone, so a step can only work along the other axes."
        )


@dataclass(frozen=True)
class Result(Op):
    """One of the results of a node that has several."""

    name = "result"
    index: int

    def infer(self, results: Type) -> Type:
        require(0 <= self.index < len(results.parts), f"There is no result {self.index}.")
        return results.parts[self.index]

    def evaluate(self, batch: Batch, results: Sequence[Array]) -> Array:
        return results[self.index]


def results_of(node: Node) -> list[Node]:
    return [Node(Result(index), node) for index in range(len(node.type.parts))]


def without_unused_captures(node: Node) -> Node | None:
    """A scan, less the operands that only its training mode read, such as dropout's draws."""
    if not isinstance(op := node.op, Scan):
        return None
    needed = {*op.body.inputs[: op.carries], *ancestors(op.body.outputs)}
    used = {x: outer for x, outer in zip(op.body.inputs, node.inputs, strict=True) if x in needed}
    return Node(Scan(op.layout, op.reverse, Graph(tuple(used), op.body.outputs)), *used.values())


def body_of(
    states: Sequence[Node], inside: Collection[Node], nexts: Sequence[Node]
) -> tuple[Graph, list[Node]]:
    """A scan's body made of the nodes `inside`, and the nodes that it captures from outside."""
    needed = [*(operand for node in inside for operand in node.inputs), *nexts]
    captured = {node: leaves.placeholder(node.type).node for node in needed if node not in inside}
    return Graph((*states, *captured.values()), tuple(substitute(nexts, captured))), list(captured)


def close_loop(
    states: Sequence[Tensor],
    initials: Sequence[Tensor],
    nexts: Sequence[Tensor],
    wanted: Sequence[Tensor],
    *,
    reverse: bool,
) -> list[Tensor]:
    """Feed `nexts` back into the placeholders `states`, and give `wanted` at every step."""
    carries, roots = [state.node for state in states], [state.node for state in nexts]
    inside = dict.fromkeys([*carries, *between(carries, roots)])
    uniform = (x for node in inside for x in node.inputs if isinstance(x.op, shapes.Broadcast))
    # A tensor of pairs is never stored, so the body captures the scalar that one is broadcast from.
    inside |= {x: None for x in uniform if isinstance(x.rows, Pairs)}
    body, captured = body_of(carries, inside, roots)
    op = Scan(sequences.layout_of(states[0]), reverse, body)
    loop = Node(op, *(initial.node for initial in initials), *captured)
    results = list(zip(carries + roots, results_of(loop), strict=True))
    # A node can be both one state and another's next value. Reversed, the former meaning wins.
    replacements = {node: result for node, result in reversed(results) if node in inside}
    scope.current().closed_loops.append(replacements)
    return [Tensor(node) for node in substitute((x.node for x in wanted), replacements)]


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    state: Any,
    xs: Any,
    *,
    reverse: bool = False,
    shared: bool = False,
) -> tuple[Any, Any]:
    """Run `step(state, x) -> (state, y)` along sequences, giving `(final state, ys)`."""
    xs = tree.map(_as_input, xs, is_leaf=lambda x: isinstance(x, list))
    if any(not isinstance(x.rows, Steps) for x in tree.leaves(xs)):
        time = tree.leaves(xs)[0].shape[1:2]
        xs = tree.map(sequences.as_sequences, xs)
        final, ys = scan(step, state, xs, reverse=reverse, shared=shared)
        return final, tree.map(lambda y: sequences.padded(y, *time), ys)

    require(tree.leaves(xs), "scan needs sequences to run along, even if the step ignores them.")
    layout = shapes.common_extent(x.rows for x in tree.leaves(xs))
    initial = tree.map(lambda value: _for_each_sample(value, layout, shared), state)
    before = tree.map(
        lambda s: leaves.placeholder(s.type.with_shape((layout, *s.shape[1:]))), initial
    )
    with scope.overriding(stepping=layout):
        returned = step(before, xs)
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise ShapeError(f"scan: the step must return (next state, output), not {returned!r}.")
    after, ys = returned
    if len(tree.leaves(after)) != len(tree.leaves(before)):
        raise ShapeError(f"scan: the state enters the step as {before} and leaves as {after}.")
    after = tree.map(_same_type, before, after)

    wanted = (after, tree.map(leaves.as_tensor, ys))
    if states := tree.leaves(before):
        after, _ = wanted = _with_loops_unrolled(states, wanted)
        flat = close_loop(
            states, tree.leaves(initial), tree.leaves(after), tree.leaves(wanted), reverse=reverse
        )
        after, ys = tree.refill(wanted, flat)
    return tree.map(lambda a, i: final_state(a, i, reverse=reverse), after, initial), ys


def _with_loops_unrolled(states: Sequence[Tensor], results: tuple[Any, Any]) -> Any:
    """A step's `(next state, output)`. Its kernel can't hold a loop, so one is unrolled."""
    from dunnock.ops.loop_rewrites import unrolling  # Loops are built on this file.

    new = unrolling([x.node for x in states], [y.node for y in tree.leaves(results[0])])
    scope.current().closed_loops.append(new)
    unrolled = substitute((y.node for y in tree.leaves(results)), new)
    return tree.refill(results, map(Tensor, unrolled))


def _as_input(x: Any) -> Tensor:
    if isinstance(x, list) or hasattr(x, "lengths"):
        raise ShapeError("scan: pass sequences to the compiled function as a dn.Ragged argument.")
    return leaves.as_tensor(x)


def final_state(after: Tensor, initial: Tensor, *, reverse: bool) -> Tensor:
    """The state after the step that runs last; for an empty sequence, the initial state."""
    last = sequences.first_step(after) if reverse else sequences.last_step(after)
    return arithmetic.where(sequences.per_row(sequences.lengths(after) > 0, last), last, initial)


def _for_each_sample(state: Any, layout: Steps, shared: bool) -> Tensor:
    """An initial state with a row per sample. Its rank says whether it has them, never its size."""
    state = widening.narrowed(leaves.as_tensor(state))
    if state.rows is None and (shared or state.ndim < 2):
        return shapes.broadcast_to(state, (layout.samples, *state.shape))
    require(
        state.shape[0] == 1 or shapes.with_leading(state, layout.samples).rows == layout.samples,
        f"scan: an initial state of shape {state.shape} must have a row for each sequence. If all "
        "the sequences start from the whole of it, give shared=True.",
    )
    return shapes.broadcast_to(state, (layout.samples, *state.shape[1:]))


def _same_type(before: Tensor, after: Any) -> Tensor:
    after = leaves.as_tensor(after, before.dtype)
    after = widening.narrowed(after) if before.dtype == "int32" else after
    with scope.overriding(stepping=sequences.layout_of(before)):
        after = shapes.with_leading(after, shapes.common_extent([*after.shape[:1], before.rows]))
    if after.type != before.type:
        raise ShapeError(
            f"scan: a state enters the step as {before.type} and leaves as {after.type}. "
            "Give the initial value the shape and type that the step returns."
        )
    return after

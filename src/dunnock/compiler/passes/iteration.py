"""Chooses how each loop runs: as a scan, as a loop in the generated code, or from Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from dunnock.autodiff.batching import batched
from dunnock.graph.node import Graph, Node
from dunnock.graph.pairs import Pairs
from dunnock.graph.rewrite import inline, nested_nodes, rebuild
from dunnock.graph.types import NUMBERS, Samples, Steps, samples_of
from dunnock.graph.verify import batch_rows
from dunnock.ops import arithmetic, leaves, reductions, sequences, shapes
from dunnock.ops.indexing import Take
from dunnock.ops.loop import Iterate, hoisted
from dunnock.ops.primitive import View
from dunnock.ops.scan import Result, close_loop, final_state, results_of
from dunnock.ops.tensor import Tensor

_ONE = Samples(1)
_MOST_STORED = 2**26  # A scan stores its values for all its steps.
FEW_PASSES = 8  # A scan can't stop early, but so few spare passes cost less than a call does.


@dataclass(frozen=True)
class NativeLoop(Iterate):
    """A loop that the CPU's generated code runs, within the batch of the graph around it."""

    runs_in_python = False


def as_native_loops(graph: Graph) -> Graph:
    """Python keeps a loop that holds an op with no kernel, or that has a batch of another size."""
    graph = _hoist_invariants(graph)
    # If only its loops have a batch, the first of those becomes the graph's.
    batch = (_batches(graph.nodes) or _batches(nested_nodes(graph.nodes)))[:1]

    def lower(op: Iterate, operands: list[Node]) -> list[Node]:
        body = _with_loops(op.body, lower)
        nodes = [*nested_nodes(body.nodes)]
        carries_pairs = any(isinstance(x.rows, Pairs) for x in (*body.inputs, *body.outputs))
        needs_python = any(node.op.runs_in_python for node in nodes)
        if not (carries_pairs or needs_python or set(_batches(nodes)).difference(batch)):
            op = NativeLoop(body, op.carries, op.scanned, op.length, op.reverse, op.stops)
        return results_of(Node(op, *operands))

    return _with_loops(graph, lower)


def as_scans(graph: Graph) -> Graph:
    """For code that has no other loops. A scan needs the graph's batch to be its one sequence."""
    graph = _hoist_invariants(graph)
    has_room = set(_batches(graph.nodes)) <= {_ONE}

    def lower(op: Iterate, operands: list[Node]) -> list[Node]:
        if has_room and _suits_a_scan(op):
            return [y.node for y in _as_scan(op, [*map(Tensor, operands)])]
        return results_of(Node(op, *operands))

    return _with_loops(graph, lower)


def _hoist_invariants(graph: Graph) -> Graph:
    """Move the work that is the same in every pass out of while_loops, and of loops around them."""
    loops = (node for node in graph.nodes if isinstance(node.op, Iterate))
    if not any(isinstance(x.op, Iterate) and x.op.stops for x in nested_nodes(loops)):
        return graph

    def build(node: Node, operands: list[Node]) -> Node:
        if not isinstance(op := node.op, Iterate):
            return node.with_inputs(operands)
        op, operands = hoisted(replace(op, body=_hoist_invariants(op.body)), operands)
        return Node(op, *operands)

    return rebuild(graph, build)


def _with_loops(graph: Graph, lower: Callable[[Iterate, list[Node]], list[Node]]) -> Graph:
    """Replace each loop by the results that `lower` gives, after dropping its unused ys."""
    if not any(isinstance(node.op, Iterate) for node in graph.nodes):
        return graph
    results: dict[Node, dict[int, Node]] = {}

    def build(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Result) and node.inputs[0] in results:
            return results[node.inputs[0]][node.op.index]
        if not isinstance(op := node.op, Iterate):
            return node.with_inputs(operands)
        used = {user.op.index for user in graph.users[node] if isinstance(user.op, Result)}
        kept = sorted(used.union(range(op.carries)))
        body = Graph(op.body.inputs, tuple(op.body.outputs[index] for index in kept))
        stops = op.stops and len(kept) == op.carries
        op = Iterate(body, op.carries, op.scanned, op.length, op.reverse, stops)
        results[node] = dict(zip(kept, lower(op, operands), strict=True))
        return node

    return rebuild(graph, build)


def _batches(nodes: Iterable[Node]) -> list[Samples]:
    return [*map(samples_of, batch_rows(nodes))]


def _suits_a_scan(op: Iterate) -> bool:
    if not op.length or (op.stops and op.length > FEW_PASSES):
        return False
    nodes, captured = [*nested_nodes(op.body.nodes)], set(op.split(op.body.inputs)[2])
    size = sum(x.type.row_size for x in nodes if x not in captured and not isinstance(x.op, View))
    return size * op.length <= _MOST_STORED and not any(
        x.rows or x.op.runs_in_python for x in nodes
    )


def _as_scan(op: Iterate, operands: list[Tensor]) -> list[Tensor]:
    """The body, mapped over the steps of one sequence."""
    assert op.length
    layout, (initial, xs, captured) = Steps(op.length, _ONE), op.split(operands)
    states = [leaves.placeholder(x.type.with_shape((layout, *x.shape))) for x in initial]
    steps = [Take(0)(x, leaves.Times(layout)()) for x in xs]
    holes = [leaves.placeholder(x.type).node for x in op.body.inputs[: op.carries + op.scanned]]
    outputs = [*map(Tensor, inline(op.body, holes + [x.node for x in captured]))]
    outputs = batched(outputs, dict(zip(holes, states + steps, strict=True)), layout)
    starts = [shapes.broadcast_to(x[None], (_ONE, *x.shape)) for x in initial]
    if states:
        outputs = close_loop(states, starts, outputs[: op.carries], outputs, reverse=op.reverse)
    finals = [final_state(y, x, reverse=op.reverse) for y, x in zip(outputs, starts, strict=False)]
    ys = [sequences.padded(y, op.length) for y in outputs[op.carries :]]
    return [*map(_only_row, finals + ys)]


def _only_row(x: Tensor) -> Tensor:
    [numbers] = arithmetic.promote(x, accepts=NUMBERS)
    return shapes.squeeze(reductions.Sum((0,))(numbers), 0).astype(x.dtype)

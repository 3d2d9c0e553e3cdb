"""The pass that leaves no tensor of pairs in a graph.

A *sink* is a node that sums over pairs. Each computes its pairs anew from the vectors, so memory
is linear in the length, and sinks that can run together share that work.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from dunnock.compiler.attention.attend import TABLES, Attend, Segments
from dunnock.compiler.passes.loops import Carry, Feedback, loop_members
from dunnock.compiler.passes.lowered import Owners, Starts, TakeRows, copy
from dunnock.graph.node import Graph, Node, Placeholder, ancestors, made_for
from dunnock.graph.pairs import Pairs
from dunnock.graph.rewrite import attributes, rebuild
from dunnock.graph.types import Steps, require
from dunnock.ops import attention, leaves
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.primitive import View
from dunnock.ops.scan import Result
from dunnock.ops.shapes import Broadcast, Reshape, Slice, Transpose
from dunnock.ops.tensor import Tensor

_Product = attention.PairDots | attention.WeightedSums
# Bounds on what one kernel keeps on the stack.
_MOST_PRODUCTS, _MOST_FEATURES = 128, 16 * attention.LARGEST_HEAD


def close_pairs(graph: Graph) -> Graph:
    """Replace each group of sinks by one `Attend`. Scans must be open.

    Before: e = exp(s - spread(peak(s))), with s = dots(q, k); sum(e), weighted_sums(e, v)
    After:  attend(*segments, q, k, v)
    """
    if not any(isinstance(node.op, Attend) or _is_pairs(node) for node in graph.nodes):
        return graph
    _require_pairs_inside(graph)
    loops = loop_members([node for node in graph.outputs if isinstance(node.op, Feedback)])

    def close(sinks: Sequence[Node], body: Graph, operands: Sequence[Node]) -> list[Node]:
        return (_for_each_query if sinks[0] in loops else _for_each_sample)(body, operands)

    return rebuild(replace_groups(graph, sink_groups(graph, loops), close), _laid_out)


def replace_groups(
    graph: Graph,
    groups: Iterable[Sequence[Node]],
    close: Callable[[Sequence[Node], Graph, Sequence[Node]], Sequence[Node]],
) -> Graph:
    """Replace each group of sinks by `close(sinks, their arithmetic, its operands)`."""
    new: dict[Node, Node] = {}

    def rebuilt(nodes: Sequence[Node]) -> list[Node]:
        for node in ancestors(nodes, stop=new):
            if node not in new:
                new[node] = node.with_inputs(new[operand] for operand in node.inputs)
        return [new[node] for node in nodes]

    for sinks in groups:
        with made_for(sinks[-1].origin):
            body, operands = _body(sinks)
            new |= zip(sinks, close(sinks, body, rebuilt(operands)), strict=True)
    values = rebuilt([value for _, value in graph.updates])
    updates = zip((leaf for leaf, _ in graph.updates), values, strict=True)
    return Graph(graph.inputs, tuple(rebuilt(graph.outputs)), tuple(updates))


def _is_pairs(node: Node) -> bool:
    return isinstance(node.rows, Pairs)


def _is_sink(node: Node) -> bool:
    return isinstance(node.op, attention.WeightedSums | attention.ReducePairs)


def _require_pairs_inside(graph: Graph) -> None:
    """Only a damaged file can fail this."""
    require(not any(map(_is_pairs, graph.roots)), "Attention's pairs can't be a result.")
    for node in graph.nodes:
        named = (node.rows, *(x.rows for x in node.inputs), *attributes(node.op).values())
        if any(isinstance(each, Pairs) for each in named):
            uniform = isinstance(node.op, Broadcast) and not node.inputs[0].shape
            known = uniform or isinstance(node.op, Pointwise | attention.PairOp)
            require(known, f"Attention's pairs can't be used in a {node.op.name}.")


def _pairs_behind(sinks: Sequence[Node]) -> list[Node]:
    """The tensors of pairs that `sinks` are computed from, and the sinks, in order."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        for operand in filter(_is_pairs, node.inputs):
            if operand not in found:
                visit(operand)
        found[node] = None

    for sink in sinks:
        visit(sink)
    return list(found)


def sink_groups(graph: Graph, loops: Mapping[Node, int]) -> list[list[Node]]:
    """Sinks that share some pairs and don't wait for each other, each group after those it needs.

    A sink needn't wait for a peak, because the kernel finds its peaks first. Sinks that depend
    on different loops stay apart, or one loop might come to wait for its own results.
    """
    levels: dict[Node, int] = {}
    after: dict[Node, frozenset[int]] = {}
    alike: dict[tuple[int, Hashable], list[tuple[list[Node], set[Node]]]] = defaultdict(list)

    def place(node: Node) -> Hashable:
        return loops.get(node), after[node]

    for node in graph.nodes:
        own = [node.op.loop] if isinstance(node.op, Carry) else []
        after[node] = frozenset(own).union(*(after[x] for x in node.inputs))
        if not _is_sink(node):
            levels[node] = max((levels[x] for x in node.inputs), default=0)
            continue
        behind = _pairs_behind([node])
        operands = {x for each in behind for x in each.inputs if not _is_pairs(x)}
        peaks = {x for x in operands if _is_own_peak(x, node) and place(x) == place(node)}
        levels[node] = max((levels[x] + (x not in peaks) for x in operands), default=1)
        shared = peaks | {x for x in behind if not isinstance(x.op, Broadcast)}
        sinks, groups = [node], alike[levels[node], place(node)]
        for other in [group for group in groups if not shared.isdisjoint(group[1])]:
            groups.remove(other)
            sinks, shared = other[0] + sinks, other[1] | shared
        groups.append((sinks, shared))
    return [sinks for key in sorted(alike, key=lambda key: key[0]) for sinks, _ in alike[key]]


def _is_own_peak(operand: Node, sink: Node) -> bool:
    is_peak, for_peak = (isinstance(x.op, attention.PeakScores) for x in (operand, sink))
    return is_peak and not for_peak and operand.inputs[0].rows == sink.inputs[0].rows


def _body(sinks: Sequence[Node]) -> tuple[Graph, list[Node]]:
    """The arithmetic of some sinks as a graph of its own, and the operands that it stands on."""
    inner: dict[Node, Node] = {}
    outside: dict[tuple[Node, bool], Node] = {}
    for node in _pairs_behind(sinks):
        key = node.op.key_operand if isinstance(node.op, attention.PairOp) else None
        inner[node] = node.with_inputs(
            inner.get(x) or outside.setdefault((x, position == key), Node(Placeholder(x.type)))
            for position, x in enumerate(node.inputs)
        )
    products = [x.inputs[1] for x in inner if isinstance(x.op, _Product)]
    require(
        len({x.dtype for x in (*products, *sinks)}) == 1
        and len(products) <= _MOST_PRODUCTS
        and sum(x.shape[-1] for x in products) <= _MOST_FEATURES,
        "One attention has too many products of its pairs, or mixes float types.",
    )
    body = Graph(tuple(outside.values()), tuple(inner[sink] for sink in sinks))
    return body, [operand for operand, _ in outside]


def _for_each_sample(body: Graph, operands: Sequence[Node]) -> list[Node]:
    op = Attend(body, tuple(sink.type for sink in body.outputs))
    zeros = leaves.zeros((op.pairs.samples,), "int32")

    def tables(side: Steps | int) -> tuple[Tensor, Tensor]:
        if isinstance(side, Steps):
            return Starts(side)(), leaves.Lengths(side)()
        return zeros, leaves.full(zeros.shape, side, "int32")

    segments = Segments(*tables(op.pairs.queries), *tables(op.pairs.keys), zeros, zeros)
    return attend(op, segments, operands)


def _for_each_query(body: Graph, operands: Sequence[Node]) -> list[Node]:
    """In a time loop, each query is a segment of its own, so that the op works row by row."""
    types = (sink.type for sink in body.outputs)
    op = Attend(body, tuple(each.with_shape((each.rows, 1, *each.row_shape)) for each in types))
    queries, keys = op.pairs.queries, op.pairs.keys
    assert isinstance(queries, Steps) and isinstance(keys, Steps)
    key_starts, key_counts = (
        Tensor(Node(TakeRows(), table(keys)().node, Owners(queries)().node))
        for table in (Starts, leaves.Lengths)
    )
    times = leaves.Times(queries)()
    zeros = leaves.zeros_like(times)
    segments = Segments(zeros, leaves.ones_like(times), key_starts, key_counts, times, zeros)
    operands = [
        x if position in op.key_operands or not x.rows else _with_one_query(x)
        for position, x in enumerate(operands, TABLES)
    ]
    results = zip(attend(op, segments, operands), body.outputs, strict=True)
    return [Node(Reshape(sink.shape), result) for result, sink in results]


def _with_one_query(x: Node) -> Node:
    return Node(Reshape((x.rows, 1, *x.type.row_shape)), x)


def attend(op: Attend, segments: Segments, operands: Sequence[Node]) -> list[Node]:
    node = Node(op, *(table.node for table in segments), *operands)
    return [Node(Result(index), node) for index in range(len(op.results))]


def _laid_out(node: Node, operands: list[Node]) -> Node:
    """The kernel needs the values of each head side by side."""
    if isinstance(node.op, Attend):
        operands = [x if len(x.shape) < 3 or _is_contiguous(x) else copy(x) for x in operands]
    return node.with_inputs(operands)


def _is_contiguous(x: Node) -> bool:
    """Whether the last axis is sure to have a stride of 1, wherever `x` is put."""
    match x.op:
        case Transpose(axes) if axes[-1] != len(axes) - 1:
            return False
        case Reshape() if x.inputs[0].shape[-1:] in [(), (1,)]:
            return False
        case Transpose() | Reshape() | Slice():
            return _is_contiguous(x.inputs[0])
    return not isinstance(x.op, View)

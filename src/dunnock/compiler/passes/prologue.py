"""Work on the weights alone, which is done once and kept until they change."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.compiler.canonical import Parameter, fingerprint
from dunnock.compiler.passes.lowered import copy
from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node, Op, ancestors, invariant_nodes
from dunnock.graph.rewrite import rebuild
from dunnock.graph.types import Type
from dunnock.ops import leaves
from dunnock.ops.primitive import View
from dunnock.ops.shapes import Concatenate

# A result that is larger than this, and than this many times its sources, is not worth keeping.
_SMALL, _MOST_GROWTH = 2**16, 8


@dataclass(frozen=True)
class Prepared(Op):
    """An output of the prologue. Executables with the same `work` and arrays share it."""

    name = "prepared"
    index: int
    type: Type
    work: str
    parameters: tuple[int, ...]

    def infer(self) -> Type:
        return self.type


def steady_nodes(graph: Graph) -> set[Node]:
    """The nodes whose values stay the same from call to call, until a weight is written."""
    updated = {leaf for leaf, _ in graph.updates}

    def is_steady(leaf: Node) -> bool:
        if isinstance(leaf.op, Parameter):
            return leaf.op.steady
        # Only exported code still has variables, and it freezes those that it doesn't update.
        return isinstance(leaf.op, leaves.Constant | leaves.Variable) and leaf not in updated

    return invariant_nodes(graph, is_steady)


def split_prologue(graph: Graph) -> tuple[Graph, Graph]:
    """The prologue, and the graph that reads its outputs. Known values are computed at once.

    Before: x * (gain * rsqrt(variance))
    After:  gain * rsqrt(variance), and x * prepared(0)
    """
    kept = _worth_keeping(graph)
    if not kept:
        return Graph((), ()), graph
    if any(isinstance(node.op, Parameter) for node in ancestors(kept)):
        prologue = Graph((), tuple(map(_written_once, kept)))
        new = [Node(Prepared(n, node.type, *fingerprint(node))) for n, node in enumerate(kept)]
    else:
        prologue, values = Graph((), ()), evaluate(Graph((), tuple(kept)), Batch(0), ())
        new = [leaves.constant(x, node.dtype).node for node, x in zip(kept, values, strict=True)]
    replaced = dict(zip(kept, new, strict=True))
    return prologue, rebuild(graph, lambda node, xs: replaced.get(node) or node.with_inputs(xs))


def _worth_keeping(graph: Graph) -> list[Node]:
    """The outermost steady nodes that need a kernel, except scalars, which are free to compute."""
    steady, needed, kept = steady_nodes(graph), set(graph.roots), []
    for node in reversed(graph.nodes):
        if node not in needed:
            continue
        computed = node in steady and node.inputs and not isinstance(node.op, View)
        if computed and node.type.row_size > 1 and not _outgrows_its_sources(node):
            kept.append(node)
        else:
            needed.update(node.inputs)
    return kept[::-1]


def _outgrows_its_sources(node: Node) -> bool:
    sources = (each.type.row_size for each in ancestors([node]) if not each.inputs)
    return node.type.row_size > _SMALL and node.type.row_size > _MOST_GROWTH * sum(sources)


def _written_once(node: Node) -> Node:
    """`node` behind a copy, so that its buffer never holds a partial sum.

    Concurrent calls that find the prologue stale all run it. They then need no lock, because they
    all write the same bytes.
    """
    if isinstance(node.op, Concatenate):
        return node.with_inputs(map(_written_once, node.inputs))
    return copy(node)

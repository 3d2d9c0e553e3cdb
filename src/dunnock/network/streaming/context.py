"""Work on the sequences that a stream is given whole, such as an encoder's, done just once."""

from __future__ import annotations

from collections.abc import Collection

from dunnock.graph.node import Graph, Node, Placeholder
from dunnock.graph.pairs import Pairs
from dunnock.graph.rewrite import attributes, substitute
from dunnock.graph.types import Steps


def split_context(graph: Graph, fixed: Collection[Node]) -> tuple[Graph, Graph]:
    """The work on sequences that needs only the `fixed` inputs, and the rest.

    The rest takes the graph's inputs, less the fixed sequences, and then the first part's outputs.
    """
    streamed = {x.rows.source for x in graph.inputs if isinstance(x.rows, Steps) and x not in fixed}
    moving, whole = set(graph.inputs) - set(fixed), set[Node]()
    for node in graph.nodes:
        sources = {layout.source for layout in _layouts(node)}
        if not sources.isdisjoint(streamed) or not moving.isdisjoint(node.inputs):
            moving.add(node)
        elif sources or not whole.isdisjoint(node.inputs):
            whole.add(node)
    read = [x for node in graph.nodes if node in moving for x in node.inputs] + [*graph.outputs]
    passed = {x: Node(Placeholder(x.type)) for x in read if x in whole and x not in moving}
    inputs = (x for x in graph.inputs if x not in whole)
    rest = Graph((*inputs, *passed.values()), tuple(substitute(graph.outputs, passed)))
    return Graph(tuple(fixed), tuple(passed)), rest


def _layouts(node: Node) -> list[Steps]:
    named = [node.rows, *attributes(node.op).values()]
    named += [layout for each in named if isinstance(each, Pairs) for layout in each.layouts]
    return [each for each in named if isinstance(each, Steps)]

"""Which of a network's tensors must have the same samples, and which may have their own."""

from __future__ import annotations

from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import nested_nodes, row_types
from dunnock.graph.verify import uses_batch_size
from dunnock.ops.leaves import Count


def row_groups(graph: Graph) -> list[set[Node]]:
    """The connected components of the nodes that have rows.

    All the inputs share the row type `Samples()`. So if the graph counts its samples, or makes rows
    from no input, nothing says which input's samples are meant, and there is only one group.
    """
    group_of: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        met = [group_of[x] for x in node.inputs if x in group_of]
        if any(map(row_types, nested_nodes([node]))):
            met.append({node})
        group = max(met, key=len, default=set())
        for other in met:
            if other is not group:
                group |= other
                group_of |= dict.fromkeys(other, group)
        if node in group:
            group_of[node] = group
    groups = list({id(group): group for group in group_of.values()}.values())
    counts = any(isinstance(node.op, Count) for node in nested_nodes(graph.nodes))
    if counts or uses_batch_size(graph) or any(each.isdisjoint(graph.inputs) for each in groups):
        return [set(group_of)]
    return groups

"""Which of a network's tensors must have the same samples, and which may have their own."""

from __future__ import annotations

from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import nested_nodes, row_types
from dunnock.graph.verify import uses_batch_size
from dunnock.ops.leaves import Count


def row_groups(graph: Graph) -> list[set[Node]]:
    """The nodes that have rows, in groups that meet only in values without any.

    A graph calls all its samples by one name. So where a count of them, or a tensor of that many
    rows, is tied to no input, it could be anyone's, and there is one group.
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

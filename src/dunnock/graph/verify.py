"""The verifier for whole graphs. Each node checks its own operands as it is made."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dunnock.graph.node import Graph, Node, Placeholder
from dunnock.graph.rewrite import inner_graphs, nested_nodes, row_types
from dunnock.graph.types import BatchSize, Samples, Steps, require, samples_of


def verify(graph: Graph) -> None:
    """Raise `ShapeError` unless `graph` is a closed function that one batch can run."""
    _verify_closed(graph)
    named = (each for node in graph.nodes for each in row_types(node))
    rows = [each for each in named if isinstance(each, Samples | Steps)]
    counts = {samples_of(kind).count for kind in rows}
    require(len(counts) <= 1, f"One function can't mix batches of different sizes: {counts}.")

    given = {node.rows for node in graph.inputs}
    for layout in set(rows):
        if isinstance(layout, Steps) and isinstance(layout.source, str):
            require(
                Steps(layout.source, layout.samples) in given,
                f"No input gives the lengths of {layout}.",
            )


def _verify_closed(graph: Graph) -> None:
    inputs = {node for node in graph.nodes if isinstance(node.op, Placeholder)}
    require(len(set(graph.inputs)) == len(graph.inputs), "The graph lists an input twice.")
    require(
        inputs == set(graph.inputs),
        "A tensor is used outside the function or scan that it was traced in. "
        "Pass it in as an argument, or return it as a result.",
    )
    require(not any(root.type.parts for root in graph.roots), "A result must be one tensor.")

    leaves = [leaf for leaf, _ in graph.updates]
    require(len(set(leaves)) == len(leaves), "The graph updates one value twice.")
    for leaf, value in graph.updates:
        require(not leaf.inputs, f"Only a stored value can be updated, not {leaf}.")
        require(leaf.type == value.type, f"A {leaf.type} can't be updated with a {value.type}.")

    for node in graph.nodes:
        for inner in inner_graphs(node.op).values():
            _verify_closed(inner)


def batch_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes that share the graph's batch. A loop that Python runs may have its own."""
    for node in graph.nodes:
        yield node
        if node.op.body_has_rows and not node.op.runs_in_python:
            for inner in inner_graphs(node.op).values():
                yield from batch_nodes(inner)


def batch_rows(nodes: Iterable[Node]) -> Iterator[Samples | Steps]:
    """The row types of the nodes that have a row for each sample, or for each step."""
    return (node.rows for node in nodes if isinstance(node.rows, Samples | Steps))


def fixed_samples(graph: Graph) -> int | None:
    """The number of samples, if the graph is for one batch size alone."""
    return next((samples_of(rows).count for rows in batch_rows(batch_nodes(graph))), None)


def uses_batch_size(graph: Graph) -> bool:
    """Whether some shape depends on the batch size, which must then be known to compile it."""
    extents = (extent for node in nested_nodes(graph.nodes) for extent in node.shape)
    return any(type(extent) is BatchSize for extent in extents)


def require_any_batch(graph: Graph, what: str) -> None:
    require(
        not uses_batch_size(graph),
        "This network works across its batch, so it has code for each batch size. There is no "
        f"{what} for them all.",
    )

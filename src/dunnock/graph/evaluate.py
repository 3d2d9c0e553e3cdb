"""The array evaluator: each node's definition in order, on NumPy's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import Array


def evaluate(graph: Graph, batch: Batch, arguments: Sequence[Array]) -> list[Array]:
    """The graph's outputs, followed by the values of its updates. They may share memory."""
    values: dict[Node, Any] = dict(zip(graph.inputs, arguments, strict=True))
    roots = set(graph.roots)
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if node in values:
                continue
            value = node.op.evaluate(batch, *(values[operand] for operand in node.inputs))
            if node.is_partial:
                value = batch.all_reduced(np.asarray(value, node.dtype), node.op.merged_by)
            values[node] = value if node.type.parts else np.asarray(value, node.dtype)
            for operand in node.inputs:
                if graph.users[operand][-1] is node and operand not in roots:
                    values[operand] = None  # Free it: nothing later reads it.
    batch.confirm()
    return [values[node] for node in (*graph.outputs, *(value for _, value in graph.updates))]

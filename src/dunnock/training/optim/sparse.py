"""Gradients that are a few rows of a table, and the updates that they make."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from dunnock.autodiff.modes import gradients
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import inline, with_rows
from dunnock.graph.types import Samples, Type
from dunnock.network.blueprint import Blueprint
from dunnock.ops import leaves
from dunnock.ops.arithmetic import where
from dunnock.ops.indexing import Take
from dunnock.ops.sequences import per_row
from dunnock.ops.sparse import SparseRows, SparseTake
from dunnock.ops.tensor import Tensor
from dunnock.ops.updates import SetRows, rows_update
from dunnock.training.optim.bound import Updates

Gradient = Tensor | SparseRows


def sparse_weights(blueprint: Blueprint) -> set[str]:
    tables = {node.inputs[0] for node in blueprint.graph.nodes if isinstance(node.op, SparseTake)}
    return {name for name, node in blueprint.weight_nodes.items() if node in tables}


def weight_gradients(
    loss: Tensor, weights: Mapping[str, Tensor], sparse: Container[str]
) -> dict[str, Gradient]:
    """A `sparse` weight's gradient is rows, unless the loss also reads the whole table."""
    lookups: dict[str, Sequence[Node]] = {}
    graph = Graph((), (loss.node,))
    for name, weight in weights.items():
        users = graph.users.get(weight.node, []) if name in sparse else []
        if users and all(isinstance(user.op, SparseTake) for user in users):
            lookups[name] = users
    sources = [each for name, x in weights.items() for each in lookups.get(name, [x.node])]
    found = dict(zip(sources, gradients(loss, [*map(Tensor, sources)]), strict=True))
    return {
        name: SparseRows.summed([(Tensor(each.inputs[1]), found[each]) for each in lookups[name]])
        if name in lookups
        else found[weight.node]
        for name, weight in weights.items()
    }


class RowRules:
    """An optimizer's rules for any number of a table's rows, which `rows_of` picks."""

    def __init__(self) -> None:
        self._ids = leaves.placeholder(Type("int32", (Samples(),)))
        self.tables: dict[Node, Tensor] = {}

    def rows_of(self, table: Tensor) -> Tensor:
        rows = Take(0)(table, self._ids)
        self.tables[rows.node] = table
        return rows

    def updates(self, placeholder: Tensor, changed: Updates, gradient: SparseRows) -> Updates:
        """`changed` has each table's new rows, in terms of a `placeholder` for their gradient."""
        graph = Graph((self._ids.node, placeholder.node), tuple(new.node for _, new in changed))
        graph = with_rows(graph, {Samples(): len(gradient.ids)})
        rows = inline(graph, [gradient.ids.node, gradient.values.node])
        real = per_row(gradient.ids >= 0, gradient.values)
        return [
            rows_update(self.tables[old.node], gradient.ids, where(real, Tensor(new), 0))
            for (old, _), new in zip(changed, rows, strict=True)
        ]


def written(update: Tensor) -> Tensor:
    """The values that an update writes: all of its variable, or some rows."""
    return Tensor(update.node.inputs[0]) if isinstance(update.node.op, SetRows) else update

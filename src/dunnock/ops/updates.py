"""An update that writes only some rows of a variable."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Node, Op
from dunnock.graph.types import Array, Type, require
from dunnock.ops.indexing import Take
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class SetRows(Op):
    """(values, ids, table) -> the table, with the values where `Take` would read them.

    The ids are distinct, and one that is out of range writes nothing.
    """

    name = "set_rows"
    sums_rows = False

    def infer(self, values: Type, ids: Type, table: Type) -> Type:
        require(Take(0).infer(table, ids) == values, f"A {table} has no {values} at a {ids}.")
        return table

    def evaluate(self, batch: Batch, values: Array, ids: Array, table: Array) -> Array:
        # Ids that are out of range write to a spare last row.
        spare = np.concatenate([table, np.zeros((1, *table.shape[1:]), table.dtype)], 0)
        spare[np.where((ids >= 0) & (ids < len(table)), ids, len(table))] = values
        return spare[:-1]


def rows_update(variable: Tensor, ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """`variable[ids] = values`, as one of a graph's updates. Generated code makes it in place."""
    return variable, Tensor(Node(SetRows(), values.node, ids.node, variable.node))

"""Tables of which a step reads, and updates, only a few rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.types import Array, Type, require
from dunnock.ops import arithmetic, leaves, reductions, scope, shapes
from dunnock.ops.indexing import Take, scatter_add
from dunnock.ops.primitive import Primitive
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class SparseTake(Take):
    """A `Take` that asks a trainer to update only the rows that it reads."""

    name = "sparse_take"


@dataclass(frozen=True)
class FirstPlaces(Primitive):
    """For each element of a vector of ids, the first place that holds the same id."""

    name = "first_places"

    def infer(self, ids: Type) -> Type:
        require(ids == Type("int32", (ids.row_size,)), f"Expected a vector of ids, got a {ids}.")
        return ids

    def evaluate(self, batch: Batch, ids: Array) -> Array:
        _, firsts, kinds = np.unique(ids, return_index=True, return_inverse=True)
        return firsts[kinds]


class SparseRows(NamedTuple):
    """Some rows of a table, by their distinct ids. An id of -1 stands for no row, and has zeros."""

    ids: Tensor
    values: Tensor

    @classmethod
    def of_table(cls, table: Tensor) -> SparseRows:
        """The rows that aren't all zero."""
        used = reductions.any(table != 0, range(1, table.ndim))
        return cls(arithmetic.where(used, leaves.Iota(len(table))(), -1), table)

    @classmethod
    def summed(cls, parts: Sequence[tuple[Tensor, Tensor]]) -> SparseRows:
        """The sum for each id, of pairs of (ids, a value for each), over the whole batch."""
        places, lists, count = [], [], 0
        for ids, _ in parts:
            within = leaves.Iota(ids.type.row_size)().reshape(ids.type.row_shape)
            if ids.rows:
                numbers = leaves.arange(ids.rows)
                capacity = scope.current().row_capacity(ids.rows)
                within += numbers.reshape(ids.rows, *[1] * within.ndim) * ids.type.row_size
                ids = scatter_add(ids + 1, numbers, capacity) - 1
            places.append((within + count).astype("int32"))
            lists.append(shapes.flattened(ids).astype("int32"))
            count += math.prod(ids.shape)
        every = shapes.concatenate(lists)
        firsts = FirstPlaces()(every)
        sums = (
            scatter_add(values, Take(0)(firsts, place), count)
            for (_, values), place in zip(parts, places, strict=True)
        )
        return cls(
            arithmetic.where(firsts == leaves.Iota(count)(), every, -1), sum(sums, next(sums))
        )

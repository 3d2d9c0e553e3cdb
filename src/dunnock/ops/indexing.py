"""Subscripts, and reading and adding at positions that are computed at run time."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.types import INTEGERS, NUMBERS, Array, BatchSize, Samples, Shape, Type, require
from dunnock.ops import arithmetic, control, elementwise, leaves, scope, shapes, windows
from dunnock.ops.primitive import Derivative, Linear, Primitive
from dunnock.ops.tensor import Operand, Tensor

_NO_MASKS = "A mask can't index a traced tensor; use dn.where."


@dataclass(frozen=True)
class Take(Linear):
    """Table (*shared, count, *item) at ids (*shared, *any) -> (*shared, *any, *item).

    `axis` is the number of shared axes. An id out of range reads zeros.
    """

    name = "take"
    axis: int

    def infer(self, table: Type, ids: Type) -> Type:
        shapes.fixed_extent(table, self.axis, "be indexed")
        require(
            ids.dtype in INTEGERS and ids.shape[: self.axis] == table.shape[: self.axis],
            f"A {table} can't be indexed along axis {self.axis} by a {ids}.",
        )
        return table.with_shape(ids.shape + table.shape[self.axis + 1 :])

    def evaluate(self, batch: Batch, table: Array, ids: Array) -> Array:
        return gathered(table, ids, self.axis)

    def transpose(self, cotangent: Tensor, position: int, table: Tensor, ids: Tensor) -> Tensor:
        return ScatterAdd(self.axis, table.shape)(cotangent, ids)


@dataclass(frozen=True)
class Scatter(Primitive):
    """Combines values, as `merged_by` says, where `Take` would read them."""

    axis: int
    shape: Shape

    def infer(self, values: Type, ids: Type) -> Type:
        table = values.with_shape(self.shape)
        require(
            values.dtype in NUMBERS and Take(self.axis).infer(table, ids) == values,
            f"A {values} can't be added into a {table} at a {ids}.",
        )
        return table


@dataclass(frozen=True)
class ScatterAdd(Scatter, Linear):
    """Adds values into a table of zeros."""

    name = "scatter_add"

    def evaluate(self, batch: Batch, values: Array, ids: Array) -> Array:
        return scattered(batch.shape(self.shape), values, ids, self.axis)

    def transpose(self, cotangent: Tensor, position: int, values: Tensor, ids: Tensor) -> Tensor:
        return Take(self.axis)(cotangent, ids)


class MaximumByIds(Primitive):
    """(values, ids) -> the largest value for each id, or the type's lowest if there is none.

    Tied values share the gradient.
    """

    merged_by = "maximum"

    @property
    def adding(self) -> Linear:
        """The op that adds the values where this one compares them."""
        raise NotImplementedError

    def tangent(
        self, result: Tensor, operands: Sequence[Tensor], tangents: Sequence[Derivative]
    ) -> Derivative:
        return self.adding(self._shares(result, operands) * tangents[0], operands[1])

    def cotangent(
        self, result: Tensor, operands: Sequence[Tensor], cotangent: Tensor, position: int
    ) -> Derivative:
        return self._shares(result, operands) * self.adding.transpose(cotangent, 0, *operands)

    def _shares(self, result: Tensor, operands: Sequence[Tensor]) -> Tensor:
        values, ids = operands
        chosen = (values == self.adding.transpose(result, 0, values, ids)).astype(values.dtype)
        ties = self.adding.transpose(self.adding(chosen, ids), 0, values, ids)
        return chosen / arithmetic.maximum(ties, 1)


@dataclass(frozen=True)
class ScatterMax(Scatter, MaximumByIds):
    name = "scatter_max"

    @property
    def adding(self) -> Linear:
        return ScatterAdd(self.axis, self.shape)

    def evaluate(self, batch: Batch, values: Array, ids: Array) -> Array:
        lowest = values.dtype.type(leaves.lowest(values.dtype.name))
        table = np.full(batch.shape(self.shape), lowest)
        if table.size:
            valid, places = _places(table.shape, ids, self.axis)
            np.maximum.at(table, places, np.where(valid, values, lowest))
        return table


def gathered(table: Array, ids: Array, axis: int = 0) -> Array:
    """`Take` on arrays."""
    if not table.size:
        return np.zeros(ids.shape + table.shape[axis + 1 :], table.dtype)
    valid, places = _places(table.shape, ids, axis)
    return np.where(valid, table[places], table.dtype.type(0))


def scattered(shape: Shape, values: Array, ids: Array, axis: int = 0) -> Array:
    """`ScatterAdd` on arrays."""
    table = np.zeros(shape, values.dtype)
    if table.size:
        valid, places = _places(shape, ids, axis)
        np.add.at(table, places, np.where(valid, values, values.dtype.type(0)))
    return table


def _places(shape: Shape, ids: Array, axis: int) -> tuple[Array, tuple[Array, ...]]:
    """Which ids are in range, to broadcast over their items, and an index that always is."""
    valid = np.asarray((ids >= 0) & (ids < shape[axis]))
    shared = (np.arange(shape[n]).reshape(-1, *(1,) * (ids.ndim - 1 - n)) for n in range(axis))
    items = (1,) * (len(shape) - axis - 1)
    return valid.reshape(ids.shape + items), (*shared, np.where(valid, ids, 0))


def as_ids(ids: Operand, count: int, what: str, *, lowest: int = 0) -> Tensor:
    """`ids` as int32, with a run-time check that each is a whole number below `count`."""
    ids = elementwise.unwidened(leaves.as_tensor(ids))
    last = count - 1 if isinstance(count, int | np.integer) else "the last"
    require(isinstance(last, str) or last < 2**31 - 1, f"There can't be {count} different {what}s.")
    valid = (ids >= lowest) & (ids < count)
    if ids.is_float:
        valid &= ids == arithmetic.floor(ids)
    message = f"The {what} {{}} is not a whole number from {lowest} to {last}"
    return control.check(ids, valid, message).astype("int32")


def _from_either_end(indices: Operand, count: int) -> Tensor:
    indices = leaves.as_tensor(indices)
    require(indices.dtype != "bool", _NO_MASKS)
    if isinstance(count, BatchSize):
        return as_ids(arithmetic.where(indices < 0, indices + count, indices), count, "index")
    indices = as_ids(indices, count, "index", lowest=-count)
    return arithmetic.where(indices < 0, indices + count, indices)


def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, or its elements. One out of range raises."""
    x = leaves.as_tensor(x)
    if axis is None:
        x, axis = shapes.flattened(x), 0
    axis = shapes.as_axis(axis, x.ndim)
    rows, x = x.rows, shapes.with_fixed(x, axis, "be indexed")
    ids = _from_either_end(indices, x.shape[axis])
    ids = shapes.whole_batch(ids) if axis else ids
    taken = Take(axis)(x, shapes.broadcast_to(ids, x.shape[:axis] + ids.shape))
    return shapes.with_leading(taken, rows)


def take_known(x: Tensor, indices: Array, axis: int) -> Tensor:
    """As `take`, for indices that are known to be in range."""
    return Take(axis)(x, shapes.broadcast_to(indices, x.shape[:axis] + indices.shape))


def scatter_add(values: Tensor, ids: Tensor, count: int | BatchSize) -> Tensor:
    """`count` sums of the values, by their ids."""
    return ScatterAdd(0, (count, *values.shape[ids.ndim :]))(values, ids)


def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    """As `np.take_along_axis`. An index out of range raises."""
    x = leaves.as_tensor(x)
    axis = shapes.as_axis(axis, x.ndim)
    x = shapes.with_fixed(x, axis, "be indexed")
    ids = _from_either_end(indices, x.shape[axis])
    require(ids.ndim == x.ndim, f"Indices {ids.shape} need as many axes as {x.shape} has.")
    x, ids = (shapes.moveaxis(each, axis, -1) for each in (x, ids))
    shared = shapes.broadcast_shapes(x.shape[:-1], ids.shape[:-1])
    x, ids = (shapes.broadcast_to(each, shared + each.shape[-1:]) for each in (x, ids))
    return shapes.moveaxis(Take(len(shared))(x, ids), -1, axis)


def one_hot(ids: Operand, count: int, dtype: Any = None) -> Tensor:
    """A new last axis of `count` zeros, with a one at each id."""
    return (as_ids(ids, count, "id")[..., None] == leaves.iota(count)).astype(dtype)


def subscript(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, for integers, slices, `None`, `...` and adjacent arrays of indices."""
    items = list(key) if isinstance(key, tuple) else [key]
    require(not any(isinstance(item, bool) for item in items), _NO_MASKS)
    if not any(item is Ellipsis for item in items):
        items.append(Ellipsis)
    skipped = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    require(skipped >= 0, f"Too many indices for a tensor of shape {x.shape}.")

    picks = [n for n, item in enumerate(items) if not isinstance(item, slice | EllipsisType | None)]
    if not all(isinstance(items[n], int | np.integer) for n in picks):
        # NumPy would move their axes to the front.
        require(
            picks[-1] - picks[0] < len(picks), "A subscript's arrays and integers must be adjacent."
        )

    axis = 0
    arrays: dict[int, Tensor] = {}
    for item in items:
        if isinstance(item, int | np.integer):
            x = _element(x, axis, operator.index(item))
            continue
        if item is None:
            x = shapes.expand_dims(x, axis)
        elif isinstance(item, slice):
            x = _slice(x, axis, item)
        elif item is not Ellipsis:
            arrays[axis] = elementwise.unwidened(leaves.as_tensor(item))
        axis += skipped if item is Ellipsis else 1
    return _take_together(x, arrays) if arrays else x


def _element(x: Tensor, axis: int, index: int) -> Tensor:
    extent = shapes.fixed_extent(x.type, axis, "be indexed")
    require(-extent <= index < extent, f"Index {index} is outside an axis of {extent}.")
    return shapes.Slice(axis, index % extent, index % extent + 1)(x).squeeze(axis)


def _slice(x: Tensor, axis: int, item: slice) -> Tensor:
    bounds = item.start, item.stop, item.step
    item = slice(*(operator.index(n) if isinstance(n, Tensor) else n for n in bounds))
    if item == slice(None):
        return x
    if item == slice(None, None, -1):
        return shapes.flip(x, axis)
    x = shapes.with_fixed(x, axis, "be sliced")
    ends = item.start, item.stop
    start, stop = (scope.current().batch_size(n) if isinstance(n, Samples) else n for n in ends)
    if isinstance(x.shape[axis], BatchSize) and item.step is None:
        return shapes.Slice(axis, start or 0, x.shape[axis] if stop is None else stop)(x)
    chosen = range(x.shape[axis])[start : stop : item.step]
    if not chosen:
        return shapes.Slice(axis, 0, 0)(x)
    x = shapes.Slice(axis, min(chosen[0], chosen[-1]), max(chosen[0], chosen[-1]) + 1)(x)
    if abs(chosen.step) > 1:
        x = windows.Windows(axis, (1,), (abs(chosen.step),), (1,))(x).squeeze(axis + 1)
    return shapes.Flip(axis)(x) if chosen.step < 0 else x


def _take_together(x: Tensor, arrays: dict[int, Tensor]) -> Tensor:
    if len(arrays) == 1:
        [(axis, indices)] = arrays.items()
        return take(x, indices, axis)
    table, ids, axis = lookup(x, arrays)
    return Take(axis)(table, ids)


def lookup(x: Tensor, arrays: dict[int, Tensor]) -> tuple[Tensor, Tensor, int]:
    """The table, ids and axis of the `Take` that indexes adjacent axes of `x` by these arrays."""
    first, last = min(arrays), max(arrays)
    if list(arrays) == [0, 1] and x.rows and arrays[0].node.op == leaves.Iota(x.rows):
        ids = _from_either_end(arrays[1], x.shape[1])  # x[arange(rows), labels]
        return x, shapes.broadcast_to(ids, x.shape[:1]), 1
    x = shapes.whole_batch(x) if first == 0 else x
    extents = [shapes.fixed_extent(x.type, axis, "be indexed") for axis in arrays]
    ids, *later = map(_from_either_end, arrays.values(), extents)
    for extent, indices in zip(extents[1:], later, strict=True):
        ids = ids * extent + indices
    x = x.reshape(*x.shape[:first], math.prod(extents), *x.shape[last + 1 :])
    ids = as_ids(ids, x.shape[first], "index") if later else ids
    ids = shapes.whole_batch(ids) if first else ids
    return x, shapes.broadcast_to(ids, x.shape[:first] + ids.shape), first

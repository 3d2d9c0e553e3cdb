"""`x.at[index]`: a copy of a tensor, in which the elements that a subscript names have changed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.types import NUMBERS, Shape, require
from dunnock.ops import arithmetic, elementwise, indexing, leaves, reductions, shapes
from dunnock.ops.indexing import ScatterAdd, ScatterMax, Take
from dunnock.ops.tensor import Operand, Tensor


@dataclass(frozen=True)
class At:
    """What `x.at` is, and with a `key`, what `x.at[key]` is."""

    x: Tensor
    key: Any = Ellipsis

    def __getitem__(self, key: Any) -> At:
        return At(self.x, key)

    def set(self, values: Operand) -> Tensor:
        return self._changed(values, _Change(lambda _, new: new, _set_at))

    def add(self, values: Operand) -> Tensor:
        return self._changed(values, _Change(arithmetic.add, _add_at))

    def max(self, values: Operand) -> Tensor:
        return self._changed(values, _Change(arithmetic.maximum, _max_at))

    def _changed(self, values: Operand, change: _Change) -> Tensor:
        x, values = self.x, leaves.as_tensor(values, self.x.dtype)
        require(
            x.is_float or not values.is_float,
            f"Floats can't be put in a tensor of {x.dtype}. Convert one of them with astype.",
        )
        values = shapes.broadcast_to(values.astype(x.dtype), x[self.key].shape)
        block, values = arithmetic.promote(x, values, accepts=NUMBERS)
        changed = change.within(block, *_by_axis(self.key, x.ndim), values)
        return shapes.with_leading(changed.astype(x.dtype), x.rows)


def _by_axis(key: Any, ndim: int) -> tuple[list[tuple[int, slice]], dict[int, Tensor]]:
    """A valid subscript's slices, and its arrays. An integer joins the arrays, if there are any."""
    items = [item for item in (key if isinstance(key, tuple) else [key]) if item is not None]
    gap = next((n for n, item in enumerate(items) if item is Ellipsis), len(items))
    items[gap : gap + 1] = [slice(None)] * (ndim - len(items) + (gap < len(items)))
    if all(isinstance(item, slice | int | np.integer) for item in items):
        items = [x if isinstance(x, slice) else slice(x, int(x) + 1 or None) for x in items]
    slices = [(n, x) for n, x in enumerate(items) if isinstance(x, slice) and x != slice(None)]
    arrays = {n: leaves.as_tensor(x) for n, x in enumerate(items) if not isinstance(x, slice)}
    return slices, {axis: elementwise.unwidened(ids) for axis, ids in arrays.items()}


@dataclass(frozen=True)
class _Change:
    """What happens to elements that are named once, and to those at ids that may repeat."""

    once: Callable[[Tensor, Tensor], Tensor]
    at_ids: Callable[[Tensor, Tensor, int, Tensor], Tensor]

    def within(
        self, x: Tensor, slices: list[tuple[int, slice]], arrays: dict[int, Tensor], values: Tensor
    ) -> Tensor:
        if slices:
            (axis, cut), *others = slices
            x = shapes.with_fixed(x, axis, "be sliced")
            part = self.within(x[*[slice(None)] * axis, cut], others, arrays, values)
            return _with_slice(x, axis, range(x.shape[axis])[cut], part)
        if not arrays:
            return self.once(x, _reshaped(values, x.shape))
        table, ids, axis = indexing.lookup(x, arrays)
        item = table.shape[axis + 1 :]
        values = _reshaped(values, ids.shape + item)
        if ids.ndim > axis:
            changed = self.at_ids(table, ids, axis, values)
        else:  # One id can't repeat, and a choice fuses better than a scatter.
            chosen = (ids[..., None] == leaves.iota(table.shape[axis]))[..., *[None] * len(item)]
            new = self.once(table, shapes.expand_dims(values, axis))
            changed = arithmetic.where(chosen, new, table)
        return _reshaped(changed, x.shape)


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    """`x` in a shape of the same size. Only one of the two may have its samples as rows."""
    if x.rows and shape[:1] != (x.rows,):
        x = shapes.whole_batch(x)
    return shapes.with_leading(x, shape[0] if shape else None).reshape(shape)


def _with_slice(x: Tensor, axis: int, places: range, part: Tensor) -> Tensor:
    if not places:
        return x
    if places.step == 1:
        before, _, after = shapes.split(x, [places.start, places.stop], axis)
        return shapes.concatenate([y for y in (before, part, after) if y.shape[axis]], axis)
    sources = np.full(x.shape[axis], -1, "int32")
    sources[places] = range(len(places))
    chosen = (sources >= 0).reshape(-1, *[1] * (x.ndim - axis - 1))
    return arithmetic.where(chosen, indexing.take_known(part, sources.clip(0), axis), x)


def _add_at(table: Tensor, ids: Tensor, axis: int, values: Tensor) -> Tensor:
    return table + ScatterAdd(axis, table.shape)(values, ids)


def _max_at(table: Tensor, ids: Tensor, axis: int, values: Tensor) -> Tensor:
    return arithmetic.maximum(table, ScatterMax(axis, table.shape)(values, ids))


def _set_at(table: Tensor, ids: Tensor, axis: int, values: Tensor) -> Tensor:
    """Of the values for one id, only the last is added, so no back end's order of writes shows."""
    order = reductions.positions(ids, tuple(range(axis, ids.ndim)))
    order = shapes.broadcast_to(order, ids.shape)
    last = ScatterMax(axis, table.shape[: axis + 1])(order, ids)
    items = (..., *[None] * (table.ndim - axis - 1))
    kept = arithmetic.where((Take(axis)(last, ids) == order)[items], values, 0)
    return arithmetic.where((last >= 0)[items], ScatterAdd(axis, table.shape)(kept, ids), table)

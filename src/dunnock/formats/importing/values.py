"""An ONNX or PyTorch value as a tensor whose axes may be in another order.

Our rows must lead and our convolutions want channels last, while ONNX puts them anywhere. So a
value carries a pending permutation: a Transpose moves nothing, and each op asks for the order that
it needs, which the one before it has usually left.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dunnock.formats.importing.element_types import code_of
from dunnock.formats.importing.extents import (
    Product,
    default_factors,
    factorised,
    fixed_size,
    inferred,
    product,
    rows_in,
    varies,
)
from dunnock.formats.importing.folding import constant_value
from dunnock.formats.rows import broadcast_rows, common_rows, with_common_rows
from dunnock.graph.types import Samples, Shape, ShapeError, Steps, require, samples_of
from dunnock.ops import leaves, sequences, shapes
from dunnock.ops.primitive import View
from dunnock.ops.tensor import Tensor

MAXIMUM_TENSOR = 2**28  # Elements in one sample or step of a value.


@dataclass(frozen=True)
class Value:
    """`fixed` has the ONNX axis of each fixed axis of `tensor`. Its rows are `batch` and `time`.

    Rows that have no ONNX axis are hidden from the graph, which then runs on each row alone.

    A reshape may merge the batch with other axes, whose extents `factors` then lists in order. No
    data moves: the fixed factors become one axis of the tensor, which `fixed` lists under the batch
    axis's number. So ops on other axes need not handle a merged batch axis.
    """

    tensor: Tensor
    fixed: tuple[int, ...]
    batch: int | None = None
    time: int | None = None
    factors: Shape = ()
    narrow: int | None = None  # The ONNX element type, where the tensor has a wider one.

    @classmethod
    def of(cls, tensor: Tensor) -> Value:
        return cls(tensor, tuple(range(len(tensor.type.row_shape))))

    @classmethod
    def constant(cls, array: Any, dtype: Any = None) -> Value:
        return cls.of(leaves.constant(array, dtype or np.asarray(array).dtype))

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @property
    def element_type(self) -> int:
        return self.narrow or code_of(self.dtype)

    @property
    def ndim(self) -> int:
        return len({*self.fixed, self.batch, self.time} - {None})

    @property
    def shape(self) -> Shape:
        extents: dict[Any, Any] = dict(zip(self.fixed, self.tensor.type.row_shape, strict=True))
        if rows := self.tensor.rows:
            batch = self.factors or (samples_of(rows), extents.get(self.batch, 1))
            extents |= {self.batch: product(batch), self.time: rows}
        return tuple(extents[axis] for axis in range(self.ndim))

    @property
    def is_merged(self) -> bool:
        return self.batch is not None and (bool(self.factors) or self.batch in self.fixed)

    @property
    def unmerged_shape(self) -> Shape:
        """The shape, with the factors of a merged axis in its place."""
        if self.batch is None or not self.is_merged:
            return self.shape
        factors = self.factors or default_factors(self.shape[self.batch])
        return shapes.replaced(self.shape, self.batch, *factors)

    def axis(self, axis: int) -> int:
        return shapes.as_axis(axis, self.ndim)

    def position(self, axis: int) -> int:
        """Where the tensor has a fixed ONNX axis."""
        axis = self.axis(axis)
        kind = "batch" if axis == self.batch else "dynamic time"
        require(
            axis in self.fixed and axis != self.batch,
            f"It can't work along axis {axis}, which is the {kind} axis.",
        )
        return bool(self.tensor.rows) + self.fixed.index(axis)

    def extent(self, axis: int) -> int:
        return self.tensor.shape[self.position(axis)]

    def with_tensor(self, tensor: Tensor) -> Value:
        return replace(self, tensor=tensor)

    def renumbered(self, number: Callable[[int], int]) -> Value:
        batch, time = (None if axis is None else number(axis) for axis in (self.batch, self.time))
        return replace(self, fixed=tuple(map(number, self.fixed)), batch=batch, time=time)

    def transposed(self, order: Sequence[int]) -> Value:
        require(sorted(order) == list(range(self.ndim)), f"{order} is no order of {self.shape}.")
        return self.renumbered(list(order).index)

    def axes_last(self, *axes: int) -> Value:
        """The same value, with the axes that an op works along last in its tensor."""
        if self.batch is not None and self.batch in map(self.axis, axes):
            self.position(self.batch)  # It raises: the axis holds only one sample's part.
        return self.reordered(*axes)

    def reordered(self, *axes: int) -> Value:
        """As `axes_last`, but only to match another layout, so a merged batch axis may move too."""
        last = [*map(self.axis, axes)]
        for axis in set(last) - set(self.fixed):
            self.position(axis)  # It raises.
        fixed = (*(axis for axis in self.fixed if axis not in last), *last)
        lead = bool(self.tensor.rows)
        order = [0] * lead + [lead + self.fixed.index(axis) for axis in fixed]
        return replace(self, tensor=shapes.transpose(self.tensor, order), fixed=fixed)

    def in_order(self) -> Value:
        return self.reordered(*sorted(self.fixed))

    def with_gap(self, axis: int) -> Value:
        return self.renumbered(lambda old: old + (old >= axis))

    def with_axis(self, axis: int) -> Value:
        """The value with an extent of 1 for an axis that has none."""
        tensor = shapes.expand_dims(self.tensor, int(bool(self.tensor.rows)))
        return replace(self, tensor=tensor, fixed=(axis, *self.fixed))

    def unsqueezed(self, axis: int) -> Value:
        return self.with_gap(axis).with_axis(axis)

    def with_rank(self, ndim: int) -> Value:
        return self if self.ndim >= ndim else self.unsqueezed(0).with_rank(ndim)

    def squeezed(self, *axes: int) -> Value:
        axes = tuple(map(self.axis, axes))
        tensor = shapes.squeeze(self.tensor, [self.position(axis) for axis in axes])
        return self.with_tensor(tensor).without(*axes)

    def without(self, *axes: int) -> Value:
        """Renumber the axes without these, which the tensor has lost or now hides as rows."""
        batch, time = (None if axis in axes else axis for axis in (self.batch, self.time))
        fixed = tuple(a for a in self.fixed if a not in axes)
        kept = replace(self, fixed=fixed, batch=batch, time=time)
        return kept.renumbered(lambda old: old - sum(axis < old for axis in axes))

    def as_rows(self, axes: Sequence[int]) -> Value:
        """Drop fixed axes along which the value is constant, to broadcast it over rows."""
        first = tuple(0 if axis in axes else slice(None) for axis in self.fixed)
        for axis in axes:
            if self.extent(axis) != 1:
                array = constant_value(self.tensor)
                require(
                    array is not None
                    and array.size
                    and (array == array.take([0], self.position(axis))).all(),
                    f"Axis {axis} of a tensor of shape {self.shape} meets the batch or time axis.",
                )
        fixed = tuple(axis for axis in self.fixed if axis not in axes)
        return replace(self, tensor=self.tensor[..., *first], fixed=fixed)

    def along_time(self, axis: int) -> Value:
        """The same value as sequences that run along `axis`."""
        if self.axis(axis) == self.time:
            return self
        require(not isinstance(self.tensor.rows, Steps), "It runs across the dynamic time axis.")
        tensor = shapes.moveaxis(
            broadcast_rows(self.tensor), self.position(axis) + (not self.tensor.rows), 1
        )
        fixed = tuple(a for a in self.fixed if a != self.axis(axis))
        return replace(self, tensor=_as_sequences(tensor), fixed=fixed, time=self.axis(axis))

    def with_fixed_time(self) -> Value:
        """The same value, with a time axis of known length as a fixed axis again."""
        layout = self.tensor.rows
        if self.time is None or not isinstance(layout, Steps) or isinstance(layout.source, str):
            return self
        tensor = sequences.padded(self.tensor, layout.source)
        return replace(self, tensor=tensor, fixed=(self.time, *self.fixed), time=None)


def _as_sequences(x: Tensor) -> Tensor:
    """(samples, time, ...) as sequences: cancelling the padding op that made it, if one did."""
    op = x.node.op
    if isinstance(op, sequences.TakeSteps) and op.layout == Steps(x.shape[1], x.shape[0]):
        times = Tensor(shapes.unbroadcast(x.node.inputs[1]))
        if np.array_equal(constant_value(times), np.arange(x.shape[1])):  # type: ignore[arg-type]
            return Tensor(x.node.inputs[0])
    return sequences.as_sequences(x)


def common_factors(values: Sequence[Value]) -> Shape:
    """How the operands of an op have merged their batch axis, if they have."""
    orders = {value.factors for value in values} - {()}
    extents = {v.shape[v.batch] for v in values if v.batch is not None}
    require(
        len(orders) <= 1 and len(extents) <= 1,
        "Its inputs have the batch merged with other axes in different ways.",
    )
    return orders.pop() if orders else ()


def only(axes: Sequence[Any], kind: str) -> Any:
    """The batch or time axis of several operands. All those that have one must agree."""
    distinct = set(axes) - {None}
    require(len(distinct) <= 1, f"It would pair the {kind} axis with itself.")
    return min(distinct, default=None)


def aligned(*values: Value) -> list[Value]:
    """The values with their tensors' axes in one order, so that the tensors broadcast."""
    ndim = max(value.ndim for value in values)
    # The largest operand keeps its order, so that the least data moves.
    guide = max(values, key=lambda v: (bool(v.tensor.rows), v.ndim, v.tensor.type.row_size))
    ranked = [value.with_rank(ndim) for value in values]
    batch = only([value.batch for value in ranked], "batch")
    time = only([value.time for value in ranked], "time")
    factors = common_factors(values)
    shared = {v.batch for v in ranked if v.batch in v.fixed}  # Merged with fixed axes.
    varying = {batch, time} - shared
    order = tuple(a for a in (*guide.with_rank(ndim).fixed, *shared) if a not in varying)
    order = tuple(dict.fromkeys(a for a in order if a is not None))
    rows = common_rows([value.tensor for value in values])
    require(batch is None or batch != time, "It would pair the batch axis with the time axis.")

    def conform(value: Value) -> Value:
        if batch in shared and batch is not None and value.batch is None:
            value = value.as_rows([batch]).with_axis(batch)
        value = value.as_rows([axis for axis in value.fixed if axis in varying])
        lead = bool(value.tensor.rows)
        positions = [lead + value.fixed.index(axis) for axis in order]
        tensor = shapes.transpose(value.tensor, [0] * lead + positions)
        tensor = broadcast_rows(tensor, rows) if tensor.rows else tensor
        return Value(tensor, order, batch, time, factors)

    return [conform(value) for value in ranked]


def elementwise(function: Callable[..., Tensor], *values: Value) -> Value:
    operands = aligned(*values)
    return operands[0].with_tensor(function(*(operand.tensor for operand in operands)))


def expanded(value: Value, shape: Shape) -> Value:
    """`value` broadcast against a shape, which may have the batch and time extents."""
    like = _laid_out(shape, [default_factors(n) if isinstance(n, Product) else (n,) for n in shape])
    rows = sorted(rows_in(shape), key=lambda each: not isinstance(each, Steps))[:1]
    zeros = leaves.zeros((*rows, *(fixed_size([shape[a]]) for a in like.fixed)), "bool")
    # Zeros are the same in any order, so `value` decides the order of merged axes.
    like = replace(like, tensor=zeros, factors=() if like.batch in like.fixed else like.factors)
    return elementwise(lambda x, zeros: shapes.broadcast_arrays(x, zeros)[0], value, like)


def _laid_out(shape: Shape, factors: Sequence[Shape]) -> Value:
    """Which axes of a shape are the batch, time and fixed. The tensor is for the caller to give."""
    places = {type(n): axis for axis, parts in enumerate(factors) for n in rows_in(parts)}
    require(len(places) == len(rows_in(shape)), f"The shape {shape} has rows of rows.")
    batch, time = places.get(Samples), places.get(Steps)
    fixed = tuple(a for a, parts in enumerate(factors) if len(rows_in(parts)) < len(parts))
    require(
        time not in fixed or time == batch,
        f"The shape {shape} merges the dynamic time axis with a fixed one.",
    )
    merged = factors[batch] if batch is not None and len(factors[batch]) > 1 else ()
    return Value(leaves.zeros(()), fixed, batch, None if time == batch else time, merged)


def reshaped(value: Value, shape: Shape) -> Value:
    """`value` in another shape, where -1 stands for whatever is left."""
    source = value.unmerged_shape
    shape = inferred(tuple(shape), source)
    factors = factorised(shape, source)
    if factors is None:
        hint = " The batch and time axes must stay whole." if rows_in(source) else ""
        raise ShapeError(f"A tensor of shape {value.shape} can't be reshaped to {shape}.{hint}")
    like = _laid_out(shape, factors)
    old = dict(zip(value.fixed, value.tensor.type.row_shape, strict=True))
    new = {axis: fixed_size([shape[axis]]) for axis in like.fixed}
    # Each group keeps its place in memory, so splitting the channels of an image is free.
    groups = _groups(dict(sorted(old.items())), new)
    groups.sort(key=lambda g: min((value.fixed.index(a) for a in g[0] if old[a] != 1), default=-1))
    tensor = value.reordered(*(axis for axes, _ in groups for axis in axes)).tensor
    fixed = tuple(axis for _, axes in groups for axis in axes)
    lead = tensor.shape[: bool(tensor.rows)]
    return replace(like, tensor=shapes.reshape(tensor, (*lead, *map(new.get, fixed))), fixed=fixed)


def _groups(old: dict[int, int], new: dict[int, int]) -> list[tuple[list[int], list[int]]]:
    """The runs of old and new axes that hold the same elements. Each maps axes to extents."""
    if 0 in old.values():
        return [([*old], [*new])]
    groups: list[tuple[list[int], list[int]]] = []
    waiting, sizes = ([*old], [*new]), [1, 1]
    while any(waiting):
        if sizes[0] == sizes[1]:
            groups.append(([], []))
            # An axis of 1 is a group of its own.
            ones = [s for s in (0, 1) if waiting[s] and (old, new)[s][waiting[s][0]] == 1]
            side = ones[0] if ones else 0
        else:
            side = int(sizes[1] < sizes[0])
        groups[-1][side].append(axis := waiting[side].pop(0))
        sizes[side] *= (old, new)[side][axis]
    return groups


def part(x: Value, axis: int, start: int, stop: int) -> Value:
    return x.with_tensor(shapes.Slice(x.position(axis), start, stop)(x.tensor))


def joined(values: Sequence[Value], axis: int) -> Value:
    require(len({(v.ndim, v.dtype) for v in values}) == 1, "Its inputs differ in rank or type.")
    pieces = aligned(*values)
    tensors = with_common_rows(*(piece.tensor for piece in pieces))
    position = pieces[0].with_tensor(tensors[0]).position(axis)
    return pieces[0].with_tensor(shapes.Concatenate(position)(*tensors))


def as_number(extent: Any) -> Value:
    """An extent as a scalar. A sequence's is its own length, as if it were run alone."""
    if isinstance(extent, Value):
        return extent
    number = leaves.constant(fixed_size([extent]), "int64")
    for rows in rows_in([extent]):
        size = leaves.Lengths(rows)() if isinstance(rows, Steps) else leaves.Count(rows)()
        number = size.astype("int64") if extent == rows else number * size
    return Value.of(number)


def vector(items: Any) -> Value:
    """Numbers as a value. A list of them may hold extents, and scalar values."""
    listed = isinstance(items, list | tuple)
    if listed and any(varies(item) or isinstance(item, Value) for item in items):
        return joined([as_number(item).unsqueezed(0) for item in items], 0)
    if varies(items):
        return as_number(items)
    return Value.constant(items, "int64" if listed and not items else None)


def entries_of(shape: Value) -> list[Value] | None:
    """Undo `vector`, so that a constant entry of a shape doesn't depend on the dynamic ones."""
    node = shape.tensor.node
    plain = shape.ndim == len(shape.fixed) == 1 and shape.dtype == "int64"
    if (
        not plain
        or not isinstance(node.op, shapes.Concatenate)
        or len(node.inputs) != shape.extent(0)
    ):
        return None
    entries = []
    for piece in node.inputs:
        while isinstance(piece.op, View) and piece.inputs[0].type.row_size == 1:
            piece = piece.inputs[0]
        if piece.type.row_size != 1:
            return None
        entries.append(Value.of(Tensor(piece).reshape(piece.shape[: bool(piece.rows)])))
    return entries

"""An ONNX value as a tensor whose axes may be in another order.

Our rows must lead and our convolutions want channels last, while ONNX puts them anywhere. So a
value carries a pending permutation: a Transpose moves nothing, and each op asks for the order that
it needs, which the one before it has usually left.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dunnock.formats.importing.folding import constant_value
from dunnock.formats.rows import common_rows, with_rows
from dunnock.graph.types import Rows, Samples, Shape, Steps, require, samples_of
from dunnock.ops import leaves, sequences, shapes
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class Value:
    """`fixed` has the ONNX axis of each fixed axis of `tensor`. Its rows are `batch` and `time`.

    Rows that have no ONNX axis are hidden from the graph, which then runs on each row alone.
    """

    tensor: Tensor
    fixed: tuple[int, ...]
    batch: int | None = None
    time: int | None = None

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
    def ndim(self) -> int:
        return len(self.fixed) + (self.batch is not None) + (self.time is not None)

    @property
    def shape(self) -> Shape:
        extents: dict[Any, Any] = dict(zip(self.fixed, self.tensor.type.row_shape, strict=True))
        if rows := self.tensor.rows:
            extents |= {self.batch: samples_of(rows), self.time: rows}
        return tuple(extents[axis] for axis in range(self.ndim))

    def axis(self, axis: int) -> int:
        return shapes.as_axis(axis, self.ndim)

    def position(self, axis: int) -> int:
        """Where the tensor has a fixed ONNX axis."""
        axis = self.axis(axis)
        kind = "batch" if axis == self.batch else "dynamic time"
        require(axis in self.fixed, f"It can't work along axis {axis}, which is the {kind} axis.")
        return bool(self.tensor.rows) + self.fixed.index(axis)

    def extent(self, axis: int) -> int:
        return self.tensor.shape[self.position(axis)]

    def holding(self, tensor: Tensor) -> Value:
        return replace(self, tensor=tensor)

    def renumbered(self, number: Callable[[int], int]) -> Value:
        batch, time = (None if axis is None else number(axis) for axis in (self.batch, self.time))
        return Value(self.tensor, tuple(map(number, self.fixed)), batch, time)

    def transposed(self, order: Sequence[int]) -> Value:
        require(sorted(order) == list(range(self.ndim)), f"{order} is no order of {self.shape}.")
        return self.renumbered(list(order).index)

    def ending(self, *axes: int) -> Value:
        """The same value, held with these axes last."""
        last = [self.position(axis) for axis in axes]
        order = [p for p in range(self.tensor.ndim) if p not in last] + last
        lead = bool(self.tensor.rows)
        fixed = tuple(self.fixed[p - lead] for p in order[lead:])
        return replace(self, tensor=shapes.transpose(self.tensor, order), fixed=fixed)

    def in_order(self) -> Value:
        return self.ending(*sorted(self.fixed))

    def making_room(self, axis: int) -> Value:
        return self.renumbered(lambda old: old + (old >= axis))

    def unsqueezed(self, axis: int) -> Value:
        moved = self.making_room(axis)
        tensor = shapes.expand_dims(self.tensor, int(bool(self.tensor.rows)))
        return replace(moved, tensor=tensor, fixed=(axis, *moved.fixed))

    def with_rank(self, ndim: int) -> Value:
        return self if self.ndim >= ndim else self.unsqueezed(0).with_rank(ndim)

    def squeezed(self, *axes: int) -> Value:
        axes = tuple(map(self.axis, axes))
        tensor = shapes.squeeze(self.tensor, [self.position(axis) for axis in axes])
        return self.holding(tensor).without(*axes)

    def without(self, *axes: int) -> Value:
        """The value with no name for axes that the tensor has lost, or that are now hidden."""
        batch, time = (None if axis in axes else axis for axis in (self.batch, self.time))
        kept = Value(self.tensor, tuple(a for a in self.fixed if a not in axes), batch, time)
        return kept.renumbered(lambda old: old - sum(axis < old for axis in axes))

    def as_rows(self, axes: Sequence[int]) -> Value:
        """A value that is the same all along fixed axes, without them, to broadcast over rows."""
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
            with_rows(self.tensor), self.position(axis) + (not self.tensor.rows), 1
        )
        fixed = tuple(a for a in self.fixed if a != self.axis(axis))
        return Value(sequences.as_sequences(tensor), fixed, self.batch, self.axis(axis))

    def settled(self) -> Value:
        """The same value, with a time axis of known length as a fixed axis again."""
        layout = self.tensor.rows
        if self.time is None or not isinstance(layout, Steps) or isinstance(layout.source, str):
            return self
        tensor = sequences.padded(self.tensor, layout.source)
        return Value(tensor, (self.time, *self.fixed), self.batch)


def only(axes: Sequence[Any], kind: str) -> Any:
    """The one place that several operands give the batch or the time axis."""
    distinct = set(axes) - {None}
    require(len(distinct) <= 1, f"It would pair the {kind} axis with itself.")
    return min(distinct, default=None)


def aligned(*values: Value) -> list[Value]:
    """The values, held alike so that their tensors broadcast as they do."""
    ndim = max(value.ndim for value in values)
    # The largest operand keeps its order, so that the least data moves.
    guide = max(values, key=lambda v: (bool(v.tensor.rows), v.ndim, v.tensor.type.row_size))
    ranked = [value.with_rank(ndim) for value in values]
    batch = only([value.batch for value in ranked], "batch")
    time = only([value.time for value in ranked], "time")
    order = tuple(a for a in guide.with_rank(ndim).fixed if a not in (batch, time))
    rows = common_rows([value.tensor for value in values])
    require(batch is None or batch != time, "It would pair the batch axis with the time axis.")

    def conform(value: Value) -> Value:
        value = value.as_rows([axis for axis in value.fixed if axis in (batch, time)])
        lead = bool(value.tensor.rows)
        positions = [lead + value.fixed.index(axis) for axis in order]
        tensor = shapes.transpose(value.tensor, [0] * lead + positions)
        return Value(with_rows(tensor, rows) if tensor.rows else tensor, order, batch, time)

    return [conform(value) for value in ranked]


def elementwise(function: Callable[..., Tensor], *values: Value) -> Value:
    operands = aligned(*values)
    return operands[0].holding(function(*(operand.tensor for operand in operands)))


def expanded(value: Value, shape: Shape) -> Value:
    """`value` broadcast against a shape, which may have the batch and time extents."""
    varying = {type(extent): axis for axis, extent in enumerate(shape) if isinstance(extent, Rows)}
    fixed = tuple(axis for axis, extent in enumerate(shape) if not isinstance(extent, Rows))
    require(len(varying) + len(fixed) == len(shape), f"The shape {shape} has rows of rows.")
    batch, time = varying.get(Samples), varying.get(Steps)
    rows = [shape[axis] for axis in (time, batch) if axis is not None][:1]
    frame = leaves.zeros((*rows, *(shape[axis] for axis in fixed)), "bool")
    return elementwise(
        lambda x, frame: shapes.broadcast_arrays(x, frame)[0],
        value,
        Value(frame, fixed, batch, time),
    )


def reshaped(value: Value, shape: Shape) -> Value:
    """`value` in a shape that has the same batch and time extents, with as much between them."""

    def outline(extents: Shape) -> list[Any]:
        parts: list[Any] = [1]
        for n in extents:
            parts = [*parts, n, 1] if isinstance(n, Rows) else [*parts[:-1], parts[-1] * n]
        return parts

    require(
        outline(shape) == outline(value.shape),
        f"A tensor of shape {value.shape} can't be reshaped to {tuple(shape)}."
        + " The batch and time axes must stay whole." * (len(value.fixed) < value.ndim),
    )
    tensor = value.in_order().tensor
    fixed = tuple(axis for axis, extent in enumerate(shape) if not isinstance(extent, Rows))
    batch, time = (
        None if a is None else shape.index(value.shape[a]) for a in (value.batch, value.time)
    )
    lead = tensor.shape[: bool(tensor.rows)]
    return Value(shapes.reshape(tensor, (*lead, *(shape[a] for a in fixed))), fixed, batch, time)


def fixed_size(shape: Shape) -> int:
    return math.prod(extent for extent in shape if not isinstance(extent, Rows))

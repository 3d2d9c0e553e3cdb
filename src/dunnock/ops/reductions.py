"""Sums and maxima along axes, and the statistics made from them."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.types import FLOATS, NUMBERS, Array, Type, require
from dunnock.ops import arithmetic, elementwise, leaves, shapes
from dunnock.ops.primitive import Derivative, Linear, Primitive
from dunnock.ops.tensor import Axes, Operand, Tensor


@dataclass(frozen=True)
class Reduce(Primitive):
    """Combines elements along `axes`, which stay in the result with extent 1."""

    axes: tuple[int, ...]

    def infer(self, x: Type) -> Type:
        valid = list(self.axes) == [axis for axis in range(len(x.shape)) if axis in self.axes]
        require(valid and x.dtype in NUMBERS, f"A {x} has no {self.name} over axes {self.axes}.")
        return x.with_shape(tuple(1 if a in self.axes else n for a, n in enumerate(x.shape)))


@dataclass(frozen=True)
class Sum(Reduce, Linear):
    name = "sum"

    def evaluate(self, batch: Batch, x: Array) -> Any:
        return x.sum(self.axes, float if x.dtype.kind == "f" else x.dtype, keepdims=True)

    def transpose(self, cotangent: Tensor, position: int, x: Tensor) -> Tensor:
        return shapes.broadcast_to(cotangent, x.shape)


@dataclass(frozen=True)
class Max(Reduce):
    """Tied maxima share the gradient, unless `first` gives it all to the earliest."""

    name = "max"
    merged_by = "maximum"
    first: bool = False

    def evaluate(self, batch: Batch, x: Array) -> Any:
        if x.size:
            return x.max(self.axes, keepdims=True)
        shape = self.infer(Type(x.dtype.name, x.shape)).shape
        return np.full(shape, leaves.lowest(x.dtype.name), x.dtype)

    def tangent(
        self, result: Tensor, operands: Sequence[Tensor], tangents: Sequence[Derivative]
    ) -> Derivative:
        chosen = self._chosen(operands[0], result)
        return self._share(Sum(self.axes)(arithmetic.where(chosen, tangents[0], 0)), chosen)

    def cotangent(
        self, result: Tensor, operands: Sequence[Tensor], cotangent: Tensor, position: int
    ) -> Derivative:
        chosen = self._chosen(operands[0], result)
        return arithmetic.where(chosen, self._share(cotangent, chosen), 0)

    def _chosen(self, x: Tensor, peak: Tensor) -> Tensor:
        if not self.first:
            return x == peak
        order = positions(x, self.axes)
        return order == _earliest(x == peak, order, self.axes)

    def _share(self, derivative: Tensor, chosen: Tensor) -> Tensor:
        return derivative if self.first else derivative / sum(chosen, self.axes, keepdims=True)


def positions(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Each element's row-major position among those along `axes`."""
    numbers = leaves.as_tensor(0)
    for axis in axes:
        along = shapes.replaced((1,) * (x.ndim - axis), 0, x.shape[axis])
        numbers = numbers * x.shape[axis] + leaves.iota(x.shape[axis]).reshape(along)
    return numbers.astype("int32")


def _earliest(chosen: Tensor, order: Tensor, axes: tuple[int, ...]) -> Tensor:
    return -Max(axes)(arithmetic.where(chosen, -order, -(2**31 - 1)))


def _reduce(op: type[Reduce], x: Operand, axis: Axes, keepdims: bool) -> Tensor:
    [x] = arithmetic.promote(x, accepts=NUMBERS)
    axes = tuple(sorted(shapes.as_axes(axis, x.ndim)))
    result = op(axes)(x) if axes else x
    return result if keepdims else shapes.squeeze(result, axes)


def _count(x: Tensor, axis: Axes) -> Operand:
    count: Operand = 1
    for each in sorted(shapes.as_axes(axis, x.ndim), reverse=True):
        extent = x.shape[each]
        count = count * (extent if isinstance(extent, int) else leaves.asarray(extent, x.dtype))
    return count


def sum(x: Operand, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """As `np.sum`."""
    if dtype is not None:
        return sum(leaves.asarray(x, dtype), axis, keepdims=keepdims).astype(dtype)
    x = leaves.as_tensor(x)
    if x.dtype == "bool":
        return elementwise.widened(_reduce(Sum, x, axis, keepdims))
    return _reduce(Sum, x if x.is_float else x.astype("int64"), axis, keepdims)


def peak(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """As `max`, but an empty axis gives the lowest value of the type."""
    return _reduce(Max, x, axis, keepdims)


def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Ties share the gradient."""
    x = leaves.as_tensor(x)
    empty = 0 in (x.shape[each] for each in shapes.as_axes(axis, x.ndim))
    require(not empty, f"An empty axis of {x.shape} has no largest or smallest element.")
    return peak(x, axis, keepdims=keepdims)


def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Ties share the gradient."""
    return in_reverse_order(max(in_reverse_order(x), axis, keepdims=keepdims))


def in_reverse_order(x: Operand) -> Tensor:
    """Values in the opposite order. Integers move by one, as the lowest has no negative."""
    [x] = arithmetic.promote(x, accepts=NUMBERS)
    return -x if x.is_float else -1 - x


def mean(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """As `np.mean`."""
    [x] = arithmetic.promote(x, accepts=FLOATS)
    return sum(x, axis, keepdims=keepdims) / _count(x, axis)


def var(
    x: Operand,
    axis: Axes = None,
    *,
    ddof: int = 0,
    correction: float | None = None,
    keepdims: bool = False,
) -> Tensor:
    """As `np.var`. `correction` is another name for `ddof`."""
    require(correction is None or not ddof, "Give ddof or correction, not both.")
    lost = ddof if correction is None else correction
    [x] = arithmetic.promote(x, accepts=FLOATS)
    deviations = x - mean(x, axis, keepdims=True)
    free = _count(x, axis) - lost
    if lost > 0:
        free = arithmetic.maximum(free, 0) if isinstance(free, Tensor) else builtins.max(free, 0)
    return sum(deviations**2, axis, keepdims=keepdims) / free


def std(
    x: Operand,
    axis: Axes = None,
    *,
    ddof: int = 0,
    correction: float | None = None,
    keepdims: bool = False,
) -> Tensor:
    """As `np.std`. Where the values are all equal its gradient is zero, as PyTorch's is."""
    variance = var(x, axis, ddof=ddof, correction=correction, keepdims=keepdims)
    level = variance == 0
    return arithmetic.where(level, 0, arithmetic.sqrt(arithmetic.where(level, 1, variance)))


def any(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """As `np.any`."""
    return peak(leaves.asarray(x, "bool"), axis, keepdims=keepdims) > 0


def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """As `np.all`."""
    return ~any(arithmetic.logical_not(x), axis, keepdims=keepdims)


def argmax(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, or of the first NaN."""
    x = leaves.as_tensor(x)
    axes = shapes.as_axes(axis, x.ndim)
    chosen = (x == max(x, axes, keepdims=True)) | arithmetic.isnan(x)
    result = _earliest(chosen, positions(x, axes), axes)
    return elementwise.widened(result if keepdims else shapes.squeeze(result, axes))


def argmin(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, or of the first NaN."""
    return argmax(in_reverse_order(x), axis, keepdims=keepdims)


def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    [x] = arithmetic.promote(x, accepts=FLOATS)
    shift = arithmetic.stop_gradient(peak(x, axis, keepdims=True))
    shift = arithmetic.where(arithmetic.isfinite(shift), shift, 0)
    result = shift + arithmetic.log(sum(arithmetic.exp(x - shift), axis, keepdims=True))
    return result if keepdims else shapes.squeeze(result, shapes.as_axes(axis, result.ndim))


def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    """Running sums along a fixed axis, or by default over all the elements."""
    return running(arithmetic.add, 0, elementwise.widened(leaves.as_tensor(x)), axis, False)


def running(
    combine: Callable[[Tensor, Tensor], Tensor],
    start: int,
    x: Tensor,
    axis: int | None,
    initial: bool,
) -> Tensor:
    """A prefix scan in log2(n) passes (Hillis and Steele). `start` is `combine`'s identity."""
    if axis is None:
        x, axis = shapes.flattened(x), 0
    axis = shapes.as_axis(axis, x.ndim)
    extent = shapes.fixed_extent(x.type, axis, "have running totals")
    for shift in (2**level for level in range(builtins.max(extent - 1, 0).bit_length())):
        earlier = shapes.Slice(axis, 0, extent - shift)(x)
        x = combine(x, shapes.pad_axis(earlier, axis, shift, 0, start))
    return shapes.pad_axis(x, axis, int(initial), 0, start)

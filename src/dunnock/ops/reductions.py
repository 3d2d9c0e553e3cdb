"""Sums and maxima along axes, and the statistics made from them."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.types import FLOATS, NUMBERS, Array, Type, require
from dunnock.ops import arithmetic, leaves, shapes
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
        return batch.xp.full(shape, leaves.lowest(x.dtype.name), x.dtype)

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
        positions = _positions(x, self.axes)
        return positions == _earliest(x == peak, positions, self.axes)

    def _share(self, derivative: Tensor, chosen: Tensor) -> Tensor:
        return derivative if self.first else derivative / sum(chosen, self.axes, keepdims=True)


def _positions(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Each element's row-major position among those it is reduced with."""
    positions = leaves.as_tensor(0)
    for axis in axes:
        along = shapes.replaced((1,) * (x.ndim - axis), 0, x.shape[axis])
        positions = positions * x.shape[axis] + leaves.arange(x.shape[axis]).reshape(along)
    return positions.astype("int32")


def _earliest(chosen: Tensor, positions: Tensor, axes: tuple[int, ...]) -> Tensor:
    return -Max(axes)(arithmetic.where(chosen, -positions, -(2**31 - 1)))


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


def sum(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """As `np.sum`."""
    x = leaves.as_tensor(x)
    return _reduce(Sum, x.astype("int64") if x.dtype in ("uint8", "int32") else x, axis, keepdims)


def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Ties share the gradient."""
    return _reduce(Max, x, axis, keepdims)


def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Ties share the gradient."""
    return -max(arithmetic.negative(x), axis, keepdims=keepdims)


def mean(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """As `np.mean`."""
    [x] = arithmetic.promote(x, accepts=FLOATS)
    return sum(x, axis, keepdims=keepdims) / _count(x, axis)


def var(x: Operand, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """As `np.var`."""
    [x] = arithmetic.promote(x, accepts=FLOATS)
    deviations = x - mean(x, axis, keepdims=True)
    return sum(deviations**2, axis, keepdims=keepdims) / (_count(x, axis) - ddof)


def std(x: Operand, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """As `np.std`."""
    return arithmetic.sqrt(var(x, axis, ddof=ddof, keepdims=keepdims))


def any(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """As `np.any`."""
    return max(leaves.asarray(x, "bool"), axis, keepdims=keepdims) > 0


def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """As `np.all`."""
    return ~any(arithmetic.logical_not(x), axis, keepdims=keepdims)


def argmax(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, or of the first NaN."""
    x = leaves.as_tensor(x)
    axes = shapes.as_axes(axis, x.ndim)
    require(builtins.all(x.shape[a] != 0 for a in axes), "An empty axis has no largest element.")
    chosen = (x == max(x, axes, keepdims=True)) | arithmetic.isnan(x)
    result = _earliest(chosen, _positions(x, axes), axes)
    return result if keepdims else shapes.squeeze(result, axes)


def argmin(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, or of the first NaN."""
    return argmax(arithmetic.negative(x), axis, keepdims=keepdims)


def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    peak = arithmetic.stop_gradient(max(x, axis, keepdims=True))
    peak = arithmetic.where(arithmetic.isfinite(peak), peak, 0)
    result = peak + arithmetic.log(sum(arithmetic.exp(x - peak), axis, keepdims=True))
    return result if keepdims else shapes.squeeze(result, shapes.as_axes(axis, result.ndim))


def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    """Running sums along a fixed axis, or by default over all the elements."""
    [result] = arithmetic.promote(x, accepts=NUMBERS)
    if axis is None:
        result, axis = shapes.flattened(result), 0
    axis = shapes.as_axis(axis, result.ndim)
    extent = shapes.fixed_extent(result.type, axis, "have running sums")
    for shift in 2 ** np.arange(builtins.max(extent - 1, 0).bit_length()):
        earlier = shapes.Slice(axis, 0, extent - int(shift))(result)
        result = result + shapes.pad_axis(earlier, axis, int(shift), 0)
    return result

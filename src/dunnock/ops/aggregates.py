"""Products, running totals, differences and norms, composed from the primitives."""

from __future__ import annotations

import math
from typing import Any

from dunnock.graph.types import FLOATS, require
from dunnock.ops import arithmetic, indexing, leaves, reductions, shapes
from dunnock.ops.arithmetic import where
from dunnock.ops.tensor import Axes, Operand, Tensor


def _widened(x: Operand, dtype: Any) -> Tensor:
    x = leaves.asarray(x, dtype)
    return x if x.is_float or dtype is not None else x.astype("int64")


def prod(x: Operand, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """As `np.prod`. It multiplies in pairs, so the gradient is right at zeros too."""
    x = _widened(x, dtype)
    axes = shapes.as_axes(axis, x.ndim)
    for each in axes:
        x = shapes.with_fixed(x, each, "be multiplied together")
        while (extent := x.shape[each]) != 1:
            even = shapes.pad_axis(x, each, 0, extent % 2 if extent else 2, 1)
            x = arithmetic.multiply(*shapes.split(even, 2, each))
    return x if keepdims else shapes.squeeze(x, axes)


def cumulative_sum(
    x: Operand, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """As `np.cumulative_sum`."""
    return reductions.running(arithmetic.add, 0, _widened(x, dtype), axis, include_initial)


def cumulative_prod(
    x: Operand, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """As `np.cumulative_prod`."""
    return reductions.running(arithmetic.multiply, 1, _widened(x, dtype), axis, include_initial)


def cumprod(x: Operand, axis: int | None = None) -> Tensor:
    """Running products along a fixed axis, or by default over all the elements."""
    return cumulative_prod(x, axis=axis)


def diff(
    x: Operand, n: int = 1, axis: int = -1, *, prepend: Operand = None, append: Operand = None
) -> Tensor:
    """As `np.diff`."""
    x = leaves.as_tensor(x)
    axis = shapes.as_axis(axis, x.ndim)
    require(n >= 0, f"The order of a difference can't be {n}.")
    pieces = arithmetic.promote(*(each for each in (prepend, x, append) if each is not None))
    edge = shapes.replaced(x.shape, axis, 1)
    x = shapes.concatenate([p if p.ndim else shapes.broadcast_to(p, edge) for p in pieces], axis)
    for _ in range(n):
        later, earlier = (x[*[slice(None)] * axis, part] for part in (slice(1, None), slice(-1)))
        x = later != earlier if x.dtype == "bool" else later - earlier
    return x


def count_nonzero(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """As `np.count_nonzero`."""
    return leaves.asarray(x, "bool").sum(axis, keepdims=keepdims)


def norm(x: Operand, axis: Axes = None, *, ord: float = 2, keepdims: bool = False) -> Tensor:
    """The vector norm along `axis`, or of all the elements. The gradient at zero is zero."""
    [x] = arithmetic.promote(x, accepts=FLOATS)
    if ord in (math.inf, -math.inf):
        return (reductions.max if ord > 0 else reductions.min)(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return count_nonzero(x, axis, keepdims=keepdims).astype(x.dtype)
    # Dividing by the largest element keeps the powers from overflowing or underflowing.
    scale = arithmetic.stop_gradient(reductions.peak(abs(x), axis, keepdims=True))
    scale = where((scale > 0) & (scale < math.inf) & (ord > 1), scale, 1)
    x = x / scale
    total = (x * x if ord == 2 else abs(x) ** ord).sum(axis, keepdims=True)
    root = where(total == 0, 0 if ord > 0 else math.inf, where(total == 0, 1, total) ** (1 / ord))
    return scale * root if keepdims else shapes.squeeze(scale * root, shapes.as_axes(axis, x.ndim))


def linalg_norm(x: Operand, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`np.linalg.norm`, whose `ord` comes first and, over two axes, names a matrix norm."""
    count = len(shapes.as_axes(axis, leaves.as_tensor(x).ndim))
    if ord is None or (ord, count) == ("fro", 2):
        return norm(x, axis, keepdims=keepdims)
    require(
        count == 1 and not isinstance(ord, str),
        f"np.linalg.norm can't be traced with ord={ord!r} over {count} axes. Give one axis, or "
        "use dn.norm for the vector norm of several.",
    )
    return norm(x, axis, ord=ord, keepdims=keepdims)


def segment_sum(values: Operand, ids: Operand, count: int) -> Tensor:
    """For each of `count` segments, the sum of the values whose id it is.

    `ids` has the leading axes of `values`. An id out of range raises.
    """
    values, ids = _widened(values, None), indexing.as_ids(ids, count, "segment")
    if values.shape and ids.shape:
        leading = shapes.common_extent([values.shape[0], ids.shape[0]])
        values, ids = (shapes.with_leading(each, leading) for each in (values, ids))
    require(
        values.shape[: ids.ndim] == ids.shape,
        f"Ids of shape {ids.shape} aren't for the leading axes of {values.shape}.",
    )
    return indexing.scatter_add(values, ids, count)

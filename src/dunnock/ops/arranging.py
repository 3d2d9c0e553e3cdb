"""More of NumPy's ways to make tensors and to rearrange them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dunnock.graph.types import Shape, require
from dunnock.ops import arithmetic, leaves, shapes
from dunnock.ops.indexing import Take
from dunnock.ops.tensor import Axes, Operand, Tensor

empty, empty_like = leaves.zeros, leaves.zeros_like
permute_dims = shapes.transpose


def linspace(
    start: Operand, stop: Operand, num: int = 50, *, dtype: Any = None, endpoint: bool = True
) -> Tensor:
    """As `np.linspace`."""
    if not isinstance(start, Tensor) and not isinstance(stop, Tensor):
        return leaves.asarray(np.linspace(start, stop, num, endpoint=endpoint), dtype)
    start, stop = shapes.broadcast_arrays(*arithmetic.promote(start, stop))
    share = np.linspace(0, 1, num, endpoint=endpoint).reshape(-1, *(1,) * start.ndim)
    return leaves.asarray(start * (1 - share) + stop * share, dtype)


def meshgrid(*vectors: Operand, indexing: str = "xy") -> list[Tensor]:
    """As `np.meshgrid`."""
    require(indexing in ("xy", "ij"), f"The indexing is 'xy' or 'ij', not {indexing!r}.")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = (
        shapes.reshape(vector, shapes.replaced((1,) * len(axes), axis, -1))
        for vector, axis in zip(vectors, axes, strict=True)
    )
    return broadcast_arrays(*lines)


def diagonal_numbers(x: Tensor) -> Tensor:
    """How far each element of the last two axes is above the main diagonal."""
    require(x.ndim >= 2, f"A tensor of shape {x.shape} has no diagonal.")
    return leaves.iota(x.shape[-1])[None] - leaves.iota(x.shape[-2])[:, None]


def on_diagonal(x: Tensor) -> Tensor:
    return diagonal_numbers(x) == 0


def tril(x: Operand, k: int = 0) -> Tensor:
    """As `np.tril`."""
    x = leaves.as_tensor(x)
    return arithmetic.where(diagonal_numbers(x) <= k, x, leaves.zeros((), x.dtype))


def triu(x: Operand, k: int = 0) -> Tensor:
    """As `np.triu`."""
    x = leaves.as_tensor(x)
    return arithmetic.where(diagonal_numbers(x) >= k, x, leaves.zeros((), x.dtype))


def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """As `np.diagonal`. For a batch of matrices, give `axis1=-2, axis2=-1`."""
    x = leaves.as_tensor(x)
    require(x.ndim >= 2, f"A tensor of shape {x.shape} has no diagonal.")
    axes = shapes.as_axes((axis1, axis2), x.ndim)
    require(axes[0] != axes[1], f"A diagonal needs two axes, not axis {axes[0]} twice.")
    x = shapes.moveaxis(shapes.with_fixed(x, min(axes), "have a diagonal"), axes, (-2, -1))
    if offset or x.shape[-2] != x.shape[-1]:
        x = x[..., max(-offset, 0) :, max(offset, 0) :]
        x = x[..., : min(x.shape[-2:]), :]
    return Take(x.ndim - 1)(x, shapes.broadcast_to(leaves.iota(x.shape[-2]), x.shape[:-1]))


def trace(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """As `np.trace`. For a batch of matrices, give `axis1=-2, axis2=-1`."""
    return diagonal(x, offset, axis1, axis2).sum(-1)


def diag(x: Operand, k: int = 0) -> Tensor:
    """As `np.diag`: a matrix's diagonal, or the matrix that has a vector as its diagonal."""
    x = leaves.as_tensor(x)
    require(x.ndim in (1, 2), f"diag takes a vector or a matrix, not a shape of {x.shape}.")
    if x.ndim == 2:
        return diagonal(x, k)
    x = shapes.pad_axis(shapes.with_fixed(x, 0, "be a diagonal"), 0, max(k, 0), max(-k, 0))
    rows = shapes.broadcast_to(x, x.shape * 2)
    return arithmetic.where(diagonal_numbers(rows) == k, rows, leaves.zeros((), x.dtype))


def broadcast_arrays(*operands: Operand) -> list[Tensor]:
    """As `np.broadcast_arrays`."""
    return list(shapes.broadcast_arrays(*map(leaves.as_tensor, operands))) if operands else []


def broadcast_shapes(*given: Shape) -> Shape:
    """As `np.broadcast_shapes`."""
    return shapes.broadcast_shapes(*map(shapes.as_shape, given))


def concat(pieces: Sequence[Operand], axis: int | None = 0) -> Tensor:
    """As `np.concat`."""
    if axis is None:
        pieces = [shapes.flattened(leaves.as_tensor(piece)) for piece in pieces]
    return shapes.concatenate(pieces, axis or 0)


def matrix_transpose(x: Operand) -> Tensor:
    """As `np.matrix_transpose`."""
    return shapes.swapaxes(x, -1, -2)


def roll(x: Operand, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """As `np.roll`."""
    x = leaves.as_tensor(x)
    if axis is None:
        return roll(shapes.flattened(x), shift, 0).reshape(x.shape)
    for places, each in np.broadcast(shift, shapes.as_axes(axis, x.ndim)):
        extent = x.shape[each]
        if isinstance(extent, int):
            head, tail = shapes.split(x, [-int(places) % max(extent, 1)], each)
            x = shapes.concatenate([tail, head], each)
        else:  # The samples of a batch, whose number isn't known yet.
            x = x[*[slice(None)] * each, (leaves.iota(extent) - int(places)) % extent]
    return x


def tile(x: Operand, repetitions: int | Sequence[int]) -> Tensor:
    """As `np.tile`."""
    x, counts = leaves.as_tensor(x), shapes.as_shape(repetitions)
    x = x[(None,) * (len(counts) - x.ndim)]
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        if count != 1:
            x = shapes.with_fixed(x, axis, "be tiled")
            extent = x.shape[axis]
            copies = shapes.replaced(x.shape, axis, count, extent)
            x = shapes.broadcast_to(shapes.expand_dims(x, axis), copies)
            x = x.reshape(*copies[:axis], count * extent, *copies[axis + 2 :])
    return x


def unstack(x: Operand, *, axis: int = 0) -> tuple[Tensor, ...]:
    """As `np.unstack`."""
    x = leaves.as_tensor(x)
    axis = shapes.as_axis(axis, x.ndim)
    count = shapes.fixed_extent(x.type, axis, "be unstacked")
    return tuple(x[*[slice(None)] * axis, index] for index in range(count))

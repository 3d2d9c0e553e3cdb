"""Layers of channels-first formats, as tensor code that computes channels-last."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dunnock.formats.assembly import require_size
from dunnock.graph.types import require
from dunnock.ops import arithmetic, leaves, random, shapes
from dunnock.ops.match import without_marks
from dunnock.ops.reductions import Max
from dunnock.ops.tensor import Operand, Tensor
from dunnock.ops.windows import Windows


def channels_last(x: Tensor) -> Tensor:
    return shapes.moveaxis(x, 1, -1)


def channels_first(x: Tensor) -> Tensor:
    return shapes.moveaxis(x, -1, 1)


def is_carried(x: Tensor) -> bool:
    """Whether `x` is a channels-first view of something computed channels-last."""
    return x.ndim > 2 and without_marks(x.node).op == shapes.Transpose(
        (0, x.ndim - 1, *range(1, x.ndim - 1))
    )


def pointwise(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """An elementwise function, with its axes in the order in which its operands were computed.

    Each layer then ends with the transpose that the next undoes, and the compiler drops both.
    """
    if not any(map(is_carried, operands)):
        return function(*operands)
    return channels_first(function(*map(channels_last, shapes.broadcast_arrays(*operands))))


def joined(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """A concatenation, with its axes in the order in which its pieces were computed."""
    if not axis or not all(map(is_carried, pieces)):
        return shapes.concatenate(pieces, axis)
    moved = [channels_last(piece) for piece in pieces]
    return channels_first(shapes.concatenate(moved, -1 if axis == 1 else axis - 1))


def windows(
    x: Tensor,
    sizes: Sequence[int],
    strides: Sequence[int],
    margins: Sequence[tuple[int, int]],
    *,
    dilations: Sequence[int] | None = None,
    fill: float = 0.0,
) -> Tensor:
    """(rows, channels, *extents) -> (rows, *places, *sizes, channels). A negative margin crops."""
    require(x.ndim == len(sizes) + 2, f"A {len(sizes)}-d window doesn't fit a shape of {x.shape}.")
    x = channels_last(x)
    for axis, (before, after) in enumerate(margins, 1):
        if after < 0:
            x = shapes.Slice(axis, 0, x.shape[axis] + after)(x)
        x = shapes.pad_axis(x, axis, before, max(after, 0), fill)
    require_size(x.shape[1:])
    return Windows(1, tuple(sizes), tuple(strides), tuple(dilations or [1] * len(sizes)))(x)


def taps_within(extent: int, size: int, stride: int, overhang: int) -> Operand:
    """(places, 1): how much of each window lies within an axis that the last may overhang."""
    if overhang <= 0:
        return size
    return windows(leaves.ones((1, 1, extent)), [size], [stride], [(0, overhang)]).sum(2)[0]


def largest(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The maximum over `axes`. Of equal values, the first gets the gradient."""
    return Max(axes, first=True)(x).squeeze(axes)


def dropped(x: Tensor, rate: Operand, draws: Tensor | None = None) -> Tensor:
    draws = random.uniform(x.shape) if draws is None else draws
    return arithmetic.where(draws < rate, 0, x * (1 / (1 - rate)))

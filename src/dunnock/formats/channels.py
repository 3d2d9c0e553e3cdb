"""Computing with the channels last, for Caffe and KANN, whose tensors have them first.

Each layer ends with a transpose that the next one undoes, and the compiler drops both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dunnock.formats.blueprint_builder import require_size
from dunnock.ops import arithmetic, random, shapes
from dunnock.ops.convolution import Window
from dunnock.ops.match import without_marks
from dunnock.ops.tensor import Operand, Tensor


def channels_last(x: Tensor) -> Tensor:
    return shapes.moveaxis(x, 1, -1)


def channels_first(x: Tensor) -> Tensor:
    return shapes.moveaxis(x, -1, 1)


def is_channels_last(x: Tensor) -> bool:
    """Whether `x` is a channels-first view of something computed channels-last."""
    return x.ndim > 2 and without_marks(x.node).op == shapes.Transpose(
        (0, x.ndim - 1, *range(1, x.ndim - 1))
    )


def pointwise(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """An elementwise function, computed channels-last if any of its operands was."""
    if not any(map(is_channels_last, operands)):
        return function(*operands)
    return channels_first(function(*map(channels_last, shapes.broadcast_arrays(*operands))))


def concatenate(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """A concatenation, computed channels-last if all of its pieces were."""
    if not axis or not all(map(is_channels_last, pieces)):
        return shapes.concatenate(pieces, axis)
    moved = [channels_last(piece) for piece in pieces]
    return channels_first(shapes.concatenate(moved, -1 if axis == 1 else axis - 1))


def window_input(x: Tensor, window: Window) -> Tensor:
    """`x` with its channels last, for `window`. Raises if padding would make it too large."""
    first = x.ndim - len(window.sizes)
    padded = [n + sum(pair) for n, pair in zip(x.shape[first:], window.margins, strict=True)]
    require_size((*padded, *x.shape[1:first]))
    return shapes.moveaxis(x, first - 1, -1)


def dropout(x: Tensor, rate: Operand, draws: Tensor | None = None) -> Tensor:
    draws = random.uniform(x.shape) if draws is None else draws
    return arithmetic.where(draws < rate, 0, x * (1 / (1 - rate)))

"""From a loss's or a metric's values to their mean, with masks and sample weights."""

from __future__ import annotations

from typing import Any

from dunnock.graph.types import Samples, ShapeError, Steps, require
from dunnock.ops import arithmetic, leaves, sequences, shapes
from dunnock.ops.tensor import Operand, Tensor


class Masked(Tensor):
    """Losses of which only those where `kept` holds count towards the mean. The rest are zero."""

    __slots__ = ("kept",)

    def __init__(self, values: Tensor, kept: Tensor) -> None:
        super().__init__(arithmetic.where(kept, values, 0).node)
        self.kept = kept


def over_features(values: Tensor) -> Tensor:
    return values.mean(range(1, values.ndim))


def mean_and_count(
    values: Any, weights: Tensor | None, what: str
) -> tuple[Tensor, Tensor, Operand]:
    """The mean of a loss's or a metric's values, how many it is over, and how many were skipped."""
    if not isinstance(values, Tensor):
        raise TypeError(
            f"The {what} must return a tensor with one value per sample, not {values!r}."
        )
    kept = values.kept if isinstance(values, Masked) else None
    values = over_features(values if values.is_float else values.astype(float))
    if weights is not None:
        require(
            weights.type.row_size == 1, f"Expected one weight for each row, got {weights.shape}."
        )
        weights = weights.reshape(weights.shape[0])
        if isinstance(values.rows, Steps) and isinstance(weights.rows, Samples):
            weights = sequences.spread(weights, values)
        if shapes.common_extent([*values.shape, weights.rows]) is None or not values.shape:
            raise ShapeError(
                f"The {what} has shape {values.shape}, but its weights {weights.shape}."
            )
        values = values * weights
    count = leaves.as_tensor(values.shape[0] if values.shape else Samples()).astype("int64")
    if not values.shape:  # The mean was taken already.
        return values, count, 0
    counted = count if kept is None else kept.sum().astype("int64")
    return values.sum() / arithmetic.maximum(counted, 1), counted, count - counted

"""What losses and metrics share: their calling convention, and how their values are averaged."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from dunnock.graph.types import Samples, ShapeError, Steps, require
from dunnock.ops import arithmetic, leaves, sequences, shapes
from dunnock.ops.tensor import Operand, Tensor

Score = Callable[..., Any]

EMPTY_BATCH = "The batch has no samples or steps to learn from"


class Masked(Tensor):
    """Losses of which only those where `kept` holds count towards the mean. The rest are zero."""

    __slots__ = ("kept",)

    def __init__(self, values: Tensor, kept: Tensor) -> None:
        super().__init__(arithmetic.where(kept, values, 0).node)
        self.kept = kept


def configurable(score: Score) -> Score:
    """Let `score(option=...)`, with no tensors, give the score with that option set."""

    @functools.wraps(score)
    def call(*tensors: Any, **options: Any) -> Any:
        if not tensors:
            return functools.partial(call, **options)
        if len(tensors) != 2 or not isinstance(tensors[0], Tensor) or tensors[1] is None:
            given = "no target" if tensors[-1] is None else repr(tensors)
            raise ShapeError(
                f"{score.__name__} compares one output with one target, but got {given}. "
                "For several outputs, write a loss that picks from them."
            )
        if isinstance(tensors[1], dict):
            raise ShapeError(f"{score.__name__} takes one target, not a dict of them.")
        return score(tensors[0], leaves.as_tensor(tensors[1], tensors[0].dtype), **options)

    return call


def same_rows(output: Tensor, target: Tensor) -> Tensor:
    """The target, which must have one row for each of the output's."""
    if not output.shape or shapes.common_extent([*output.shape[:1], *target.shape[:1]]) is None:
        hint = {
            (Steps, Samples): " Give a target for each step, or end the network with nn.Last().",
            (Samples, Steps): " Give one target for each sample.",
        }.get((type(output.rows), type(target.rows)), "")
        raise ShapeError(
            f"The output has shape {output.shape} and the target {target.shape}.{hint}"
        )
    return shapes.with_leading(target, output.shape[0])


def same_shape(output: Tensor, target: Tensor) -> Tensor:
    """The target in the output's shape and type. Only axes of extent 1 may differ."""
    target = same_rows(output, target)
    if [n for n in output.shape[1:] if n != 1] != [n for n in target.shape[1:] if n != 1]:
        raise ShapeError(f"The output has shape {output.shape}, but the target has {target.shape}.")
    return target.reshape(output.shape).astype(output.dtype)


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

"""Giving a target the rows and the shape of the output that it is compared with."""

from __future__ import annotations

from dunnock.graph.types import Samples, ShapeError, Steps
from dunnock.ops import shapes
from dunnock.ops.tensor import Tensor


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

"""Conjugate gradients, stopped and recorded as Hessian-free training needs (Martens, 2010)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dunnock.graph.types import Array

# Stop when the last tenth of the iterations, or the last ten, each gained less than this share.
_LEAST_GAIN = 5e-4
_SHORTEST_WINDOW = 10
# Iterates are kept at intervals that grow by this factor.
_SPACING = 1.3


@dataclass(frozen=True)
class Iterate:
    number: int
    point: Array
    value: float  # Of the quadratic.


def dot(a: Array, b: Array) -> float:
    """Not by BLAS, whose threads would spin against ours and change the order of the sum."""
    return float((a * b).sum())


def minimise_quadratic(
    multiply: Callable[[Array], Array], gradient: Array, start: Array, limit: int
) -> list[Iterate]:
    """Lower `gradient . p + p . multiply(p) / 2`. Gives ever sparser iterates, and the last."""
    point = start
    residual = gradient + multiply(start) if start.any() else gradient
    direction, squared = -residual, dot(residual, residual)
    solved = float(np.finfo(gradient.dtype).eps) ** 2 * dot(gradient, gradient)
    values, kept, next_kept = [0.5 * dot(point, residual + gradient)], [], 1
    while len(values) <= limit and squared > solved and not _has_stalled(values):
        product = multiply(direction)
        curvature = dot(direction, product)
        if not 0 < curvature < math.inf:  # Negative curvature: no minimum in this direction.
            break
        if len(values) - 1 == next_kept:
            kept.append(Iterate(next_kept, point, values[-1]))
            next_kept = math.ceil(next_kept * _SPACING)
        length = squared / curvature
        point, residual = point + length * direction, residual + length * product
        values.append(values[-1] - 0.5 * length * squared)
        previous, squared = squared, dot(residual, residual)
        direction = (squared / previous) * direction - residual
    return [*kept, Iterate(len(values) - 1, point, values[-1])]


def _has_stalled(values: list[float]) -> bool:
    window = max(_SHORTEST_WINDOW, len(values) // 10)
    if len(values) <= window or values[-1] >= 0:
        return False
    return (values[-1] - values[-1 - window]) / values[-1] < window * _LEAST_GAIN

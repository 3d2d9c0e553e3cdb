"""Group normalisation, resampling and adaptive pooling, with the channels last."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dunnock.graph.types import Array, Steps, require
from dunnock.ops import arithmetic, indexing, sequences, shapes
from dunnock.ops.activations import relu
from dunnock.ops.tensor import Operand, Tensor

Filter = Callable[[Array], Array]  # An interpolation kernel: a tap's weight, from its distance.


def group_norm(x: Tensor, groups: int, weight: Operand, bias: Operand, epsilon: float) -> Tensor:
    """Means are taken by channel first, which vectorises, and only then by group."""
    channels, places = x.shape[-1], range(1, x.ndim - 1)
    require(channels % groups == 0, f"{channels} channels don't divide into {groups} groups.")

    def group_mean(values: Tensor) -> Tensor:
        means = values.mean(places)
        means = sequences.mean_steps(means) if isinstance(x.rows, Steps) else means
        return shapes.repeat(
            means.reshape(means.shape[0], groups, -1).mean(-1), channels // groups, 1
        )

    def broadcast(values: Tensor) -> Tensor:
        values = sequences.spread(values, x) if isinstance(x.rows, Steps) else values
        return shapes.expand_dims(values, places)

    # Two passes: `error` is what the first pass's mean lost to rounding.
    deviations = x - broadcast(arithmetic.stop_gradient(group_mean(x)))
    error = group_mean(deviations)
    gain = weight * (relu(group_mean(deviations**2) - error**2) + epsilon) ** -0.5
    return deviations * broadcast(gain) + broadcast(bias - error * gain)


def linear(distance: Array) -> Array:
    return np.maximum(1 - distance, 0)


def cubic(distance: Array, a: float = -0.75) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return np.where(distance <= 1, near, far * (distance < 2))


def resample(
    x: Tensor, axis: int, places: Array, kernel: Filter, blur: float = 1, *, inside: bool = False
) -> Tensor:
    """`x` interpolated at the coordinates `places`. `blur` widens the kernel, for antialiasing.

    A tap beyond an end reads that end's element or, with `inside`, has no weight.
    """
    extent, reach = shapes.fixed_extent(x.type, axis, "be resized"), math.ceil(2 * blur)
    taps = np.floor(places).astype("int64") + np.arange(1 - reach, 1 + reach)[:, None]
    weights = kernel(abs(taps - places) / blur) * ((taps >= 0) & (taps < extent) if inside else 1)
    totals = weights.sum(0)
    weights = weights / np.where(totals, totals, 1)
    spread = (-1, *(1,) * (x.ndim - 1 - axis))
    terms = [
        indexing.take_known(x, at.clip(0, extent - 1), axis) * weight.reshape(spread)
        for at, weight in zip(taps, weights, strict=True)
        if weight.any()
    ]
    return functools.reduce(arithmetic.add, terms)


def adaptive_mean(x: Tensor, axis: int, size: int) -> Tensor:
    """The means of `size` ranges that cover `axis`, which overlap if they don't divide it."""
    extent = shapes.fixed_extent(x.type, axis, "be pooled")
    if extent % size == 0:
        return x.reshape(shapes.replaced(x.shape, axis, size, extent // size)).mean(axis + 1)
    inside = in_range(np.arange(extent)[:, None], np.arange(size), extent, size)
    return shapes.moveaxis(shapes.moveaxis(x, axis, -1) @ (inside / inside.sum(0)), -1, axis)


def in_range(place: Any, number: Any, extent: Any, size: int) -> Any:
    """Whether a place overlaps one of the `size` equal ranges of an extent."""
    return ((place + 1) * size > number * extent) & (place * size < (number + 1) * extent)

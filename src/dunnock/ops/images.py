"""Operations on images and signals with their channels last, for layers and importers alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dunnock.graph.types import Steps, require
from dunnock.ops import arithmetic, indexing, sequences, shapes
from dunnock.ops.activations import relu
from dunnock.ops.products import einsum
from dunnock.ops.tensor import Operand, Tensor
from dunnock.ops.windows import Fold


def group_norm(x: Tensor, groups: int, weight: Operand, bias: Operand, epsilon: float) -> Tensor:
    """Group normalisation. Sums are by channel, in whole vectors, and then by group."""
    channels, places = x.shape[-1], range(1, x.ndim - 1)
    require(channels % groups == 0, f"{channels} channels don't divide into {groups} groups.")

    def group_mean(values: Tensor) -> Tensor:
        means = values.mean(places)
        means = sequences.mean_steps(means) if isinstance(x.rows, Steps) else means
        return shapes.repeat(
            means.reshape(means.shape[0], groups, -1).mean(-1), channels // groups, 1
        )

    def everywhere(values: Tensor) -> Tensor:
        values = sequences.spread(values, x) if isinstance(x.rows, Steps) else values
        return shapes.expand_dims(values, places)

    # Two passes: `error` is what the first pass's mean lost to rounding.
    deviations = x - everywhere(arithmetic.stop_gradient(group_mean(x)))
    error = group_mean(deviations)
    gain = weight * (relu(group_mean(deviations**2) - error**2) + epsilon) ** -0.5
    return deviations * everywhere(gain) + everywhere(bias - error * gain)


def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    strides: Sequence[int],
    margins: Sequence[tuple[int, int]],
    *,
    dilations: Sequence[int] | None = None,
    groups: int = 1,
) -> Tensor:
    """Each place of `x` adds a window to the result, from which the `margins` are then cut.

    The weight is (*kernel, inputs / groups, filters). A negative margin adds zeros.
    """
    *sizes, inputs, filters = weight.shape
    dilations = tuple(dilations or [1] * len(sizes))
    places, taps, group = "zyx"[: x.ndim - 2], "ijk"[: len(sizes)], "g" * (groups > 1)
    if group:
        x, weight = x.reshape(*x.shape[:-1], groups, -1), weight.reshape(*sizes, inputs, groups, -1)
    windows = einsum(f"n{places}{group}c,{taps}c{group}f->n{places}{taps}{group}f", x, weight)
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, dilations, strict=True)]
    if not places:  # Along the time of sequences.
        [stride], [(before, after)], layout = strides, margins, sequences.layout_of(x)
        times = sequences.times(x)[:, None] * stride + (np.arange(sizes[0]) * dilations[0] - before)
        longer = layout.resized(stride, spans[0] - stride - before - after, 1)
        y = sequences.ScatterSteps(longer, layout)(windows, times.astype("int32"))
        return y.reshape(longer, filters)

    along = list(zip(x.shape[1:], strides, spans, margins, strict=False))
    extents = [(n - 1) * stride + span for n, stride, span, _ in along]
    shape = (x.shape[0], *extents, *windows.shape[1 + 2 * len(sizes) :])
    y = Fold(1, tuple(sizes), tuple(strides), dilations, shape)(windows)
    y = y.reshape(x.shape[0], *extents, filters)
    for axis, (extent, (before, after)) in enumerate(zip(extents, margins, strict=True), 1):
        require(before + after < extent, f"Padding of {before, after} leaves nothing of {extent}.")
        y = shapes.pad_axis(y, axis, max(-before, 0), max(-after, 0))
        y = shapes.Slice(axis, max(before, 0), y.shape[axis] - max(after, 0))(y)
    return y


def resize_linear(x: Tensor, axis: int, size: int, *, align_corners: bool = False) -> Tensor:
    """`x` interpolated to `size` places along `axis`, as PyTorch's `interpolate` does it."""
    extent = shapes.fixed_extent(x.type, axis, "be resized")
    centres = (np.arange(size) + 0.5) * extent / size - 0.5
    sources = np.linspace(0, extent - 1, size) if align_corners else centres.clip(0, extent - 1)
    low = sources.astype(int)
    a, b = (indexing.take_known(x, at, axis) for at in (low, np.minimum(low + 1, extent - 1)))
    return a + (b - a) * (sources - low).reshape(-1, *(1,) * (x.ndim - 1 - axis))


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

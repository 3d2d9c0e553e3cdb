"""Convolution and pooling with the channels last, for layers and importers alike.

Each is a contraction or a reduction of sliding windows: im2col, but as a view. The compiler and
the exporters match that form, so no other op may come between the windows and their user.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dunnock.graph.types import require
from dunnock.ops import arithmetic, leaves, sequences, shapes
from dunnock.ops.products import einsum
from dunnock.ops.reductions import Max
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Fold, Windows

Margins = Sequence[tuple[int, int]]  # The padding (before, after) each axis. A negative one crops.


@dataclass(frozen=True)
class Window:
    """A window over the axes just before the channels, with an entry in each field for each axis.

    If `time` is the number of one of these, that one slides along the steps of sequences instead.
    A `delay` has a number for each sequence: that many steps of its trailing padding move to
    the front.
    """

    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    margins: Margins
    time: int | None = None
    delay: Tensor | None = None

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * gap + 1 for n, gap in zip(self.sizes, self.dilations, strict=True)]

    @property
    def taps(self) -> tuple[int, ...]:
        """The axes of `over(x)` that lie within a window, counted from the end."""
        return tuple(range(-1 - len(self.sizes), -1))

    def fixed(self, entries: Sequence[Any]) -> tuple[Any, ...]:
        """The entries for the axes other than time."""
        return tuple(entry for axis, entry in enumerate(entries) if axis != self.time)

    def over(self, x: Tensor, fill: float = 0.0, groups: int = 1) -> Tensor:
        """(..., *extents, channels) -> (..., *places, *sizes, channels), padded with `fill`.

        With several `groups`, the channels become two axes: (groups, channels / groups).
        """
        margins = self.fixed(self.margins)
        first, x = x.ndim - 1 - len(margins), _split_groups(x, -1, groups)
        for axis, (before, after) in reversed(list(enumerate(margins, first))):
            x = _pad_or_crop(x, axis, before, after, fill)
        if margins:
            x = Windows(first, *map(self.fixed, (self.sizes, self.strides, self.dilations)))(x)
        if (time := self.time) is None:
            return x
        windows = self._slide(x, time)
        if fill and any(self.margins[time]):  # `StepWindows` pads only with zeros.
            real = self._slide(leaves.ones((x.shape[0], *(1,) * (x.ndim - 1)), x.dtype), time) > 0
            windows = arithmetic.where(real, windows, fill)
        return shapes.moveaxis(windows, 1, self.taps[time] - (groups > 1))

    def _slide(self, x: Tensor, time: int) -> Tensor:
        layout, (before, after) = sequences.layout_of(x), self.margins[time]
        if self.delay is not None:
            layout = layout.resized(1, before + after, 1)
            times = leaves.Times(layout)()
            x = sequences.take_steps(x, times - sequences.spread(self.delay + before, times))
            before = after = 0
        geometry = self.sizes[time], self.strides[time], self.dilations[time], before, after
        return sequences.StepWindows(layout, *geometry)(x)


def convolve(x: Tensor, weight: Tensor, window: Window, groups: int = 1) -> Tensor:
    """(..., *extents, inputs), (*sizes, inputs / groups, filters) -> (..., *places, filters)."""
    taps, g = _letters(window, groups)
    windows, kernel = window.over(x, groups=groups), _split_groups(weight, -1, groups)
    y = _contract(windows, f"{taps}{g}c", kernel, f"{taps}c{g}f", f"{g}f")
    return _merge_groups(y, groups)


def convolve_transposed(
    x: Tensor, weight: Tensor, window: Window, groups: int = 1, *, inputs_first: bool = False
) -> Tensor:
    """Each place of `x` adds a window to the result, from which the margins are then cut.

    The weight is as in `convolve` or, with `inputs_first`, (inputs, *sizes, filters / groups).
    """
    taps, g = _letters(window, groups)
    axis, term = (-2 - len(taps), f"{g}c{taps}f") if inputs_first else (-1, f"{taps}c{g}f")
    kernel = _split_groups(weight, axis, groups)
    windows = _contract(_split_groups(x, -1, groups), f"{g}c", kernel, term, f"{taps}{g}f")
    if window.time is not None:
        return _merge_groups(_overlap_add_steps(windows, window), groups)

    first = x.ndim - 1 - len(taps)
    axes = zip(x.shape[first:-1], window.strides, window.spans, strict=True)
    extents = [(extent - 1) * stride + span for extent, stride, span in axes]
    shape = (*x.shape[:first], *extents, *windows.shape[first + 2 * len(taps) :])
    fold = Fold(first, tuple(window.sizes), tuple(window.strides), tuple(window.dilations), shape)
    y = _merge_groups(fold(windows), groups)
    for axis, (before, after) in enumerate(window.margins, first):
        extent = y.shape[axis]
        require(before + after < extent, f"Padding of {before, after} leaves nothing of {extent}.")
        y = _pad_or_crop(y, axis, -before, -after)
    return y


def _overlap_add_steps(windows: Tensor, window: Window) -> Tensor:
    [size], [stride], [dilation] = window.sizes, window.strides, window.dilations
    [(before, after)], layout = window.margins, sequences.layout_of(windows)
    times = sequences.times(windows)[:, None] * stride + (np.arange(size) * dilation - before)
    longer = layout.resized(stride, window.spans[0] - stride - before - after, 1)
    return sequences.ScatterSteps(longer, layout)(windows, times.astype("int32"))


def max_pool(x: Tensor, window: Window) -> Tensor:
    return first_max(window.over(x, -math.inf), window.taps)


def sum_pool(x: Tensor, window: Window) -> Tensor:
    return window.over(x).sum(window.taps)


def pool_divisor(x: Tensor, window: Window, counted: Margins) -> Tensor | int:
    """What turns `sum_pool` into a mean: each window's elements in `x` or its `counted` padding."""
    margins = (np.array(window.margins) - counted).tolist()
    if np.max(margins) <= 0:
        return math.prod(window.sizes)
    shape = [1] * x.ndim
    for axis, pair in enumerate(reversed(window.fixed(counted)), 2):
        shape[-axis] = x.shape[-axis] + sum(pair)
    if window.time is not None:
        shape[0] = x.shape[0].resized(1, sum(counted[window.time]), 1)
    return sum_pool(leaves.ones(tuple(shape), x.dtype), replace(window, margins=margins))


def first_max(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The maximum over `axes`. Of equal values, the first gets the whole gradient."""
    axes = tuple(axis % x.ndim for axis in axes)
    return Max(axes, first=True)(x).squeeze(axes)


def inputs_per_group(channels: int, filters: int, groups: int) -> int:
    require(
        filters and groups and channels % groups == filters % groups == 0,
        f"{channels} channels and {filters} filters don't divide into {groups} groups.",
    )
    return channels // groups


def _letters(window: Window, groups: int) -> tuple[str, str]:
    """An einsum's letters for the taps, and for the groups."""
    return "ijk"[: len(window.sizes)], "g" if groups > 1 else ""


def _contract(x: Tensor, left: str, weight: Tensor, right: str, result: str) -> Tensor:
    """An einsum over the last axes of each. A weight with rows pairs them with those of `x`."""
    require(weight.rows in (None, x.rows), "Its weight must be the same at every step.")
    lead, rows = "nyxzN"[: x.ndim - len(left)], "n" if weight.rows else ""
    return einsum(f"{lead}{left},{rows}{right}->{lead}{result}", x, weight)


def _split_groups(x: Tensor, axis: int, groups: int) -> Tensor:
    require(groups > 0 and x.shape[axis] % groups == 0, f"It can't have {groups} groups.")
    split = shapes.replaced(x.shape, axis % x.ndim, groups, x.shape[axis] // groups)
    return x.reshape(split) if groups > 1 else x


def _merge_groups(x: Tensor, groups: int) -> Tensor:
    return x.reshape(*x.shape[:-2], groups * x.shape[-1]) if groups > 1 else x


def _pad_or_crop(x: Tensor, axis: int, before: int, after: int, fill: float = 0.0) -> Tensor:
    x = shapes.pad_axis(x, axis, max(before, 0), max(after, 0), fill)
    if min(before, after) >= 0:
        return x
    return shapes.Slice(axis, max(-before, 0), x.shape[axis] + min(after, 0))(x)

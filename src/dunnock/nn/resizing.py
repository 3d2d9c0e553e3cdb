"""Padding and upsampling."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.graph.types import Array
from dunnock.nn.spatial import Spatial, along_time, each_axis, margins_of
from dunnock.ops import leaves, sequences, shapes
from dunnock.ops.arithmetic import maximum, minimum
from dunnock.ops.convolution import Window
from dunnock.ops.images import linear, resample
from dunnock.ops.tensor import Tensor


class _ZeroPad(Spatial):
    def __init__(self, padding: Any, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._margins = margins_of(padding, self._axes)

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        if along_time(x, self._axes):
            return Window((1,), (1,), (1,), self._margins, time=0).over(x)[:, 0]
        return shapes.pad(x, [(0, 0), *self._margins, (0, 0)])


class ZeroPad1d(_ZeroPad):
    """Zeros at both ends: a number of them, or (before, after). An empty sequence stays empty."""

    _axes = 1


class ZeroPad2d(_ZeroPad):
    """A border of zeros: a number, (vertical, horizontal) or pairs of (before, after)."""

    _axes = 2


class _ReflectPad(_ZeroPad):
    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        if not along_time(x, self._axes):
            return shapes.pad(x, [(0, 0), *self._margins, (0, 0)], mode="reflect")
        [(before, after)] = self._margins
        times = leaves.Times(sequences.layout_of(x).resized(1, before + after, 1))() - before
        last = sequences.spread(sequences.lengths(x) - 1, times)
        return sequences.take_steps(x, maximum(last - abs(times % maximum(2 * last, 1) - last), 0))


class ReflectPad1d(_ReflectPad):
    """Each end mirrored, without repeating the edge: a number of places, or (before, after)."""

    _axes = 1


class ReflectPad2d(_ReflectPad):
    """A border that mirrors the image, without repeating its edge. Sizes are as in `ZeroPad2d`."""

    _axes = 2


class _Upsample(Spatial):
    mode, align_corners = "nearest", False  # Pickles from 0.1.0 lack these attributes.

    def __init__(
        self,
        factor: Any,
        *,
        mode: str = "nearest",
        align_corners: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if mode not in ("nearest", "linear", "bilinear") or (align_corners and mode == "nearest"):
            given = f"{mode!r} with align_corners" if align_corners else repr(mode)
            raise ValueError(
                "The mode is 'nearest', or 'linear' or 'bilinear', which can align_corners; "
                f"not {given}."
            )
        self.mode, self.align_corners = mode, align_corners
        self._factors = each_axis(factor, self._axes, "The factor")

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        if along_time(x, self._axes):
            longer = sequences.layout_of(x).resized(self._factors[0], 0, 1)
            times = leaves.Times(longer)()
            if self.mode == "nearest":
                return sequences.take_steps(x, times // self._factors[0])
            return self._interpolate_steps(x, times.astype("int64"))
        if self.mode != "nearest":
            for axis, factor in enumerate(self._factors, 1):
                x = resample(x, axis, self._coordinates(x.shape[axis], factor), linear)
            return x
        rows, *extents, channels = x.shape
        spaced = x.reshape(rows, *(n for extent in extents for n in (extent, 1)), channels)
        pairs = list(zip(extents, self._factors, strict=True))
        copies = shapes.broadcast_to(spaced, (rows, *(n for pair in pairs for n in pair), channels))
        return copies.reshape(rows, *(extent * factor for extent, factor in pairs), channels)

    def _coordinates(self, extent: int, factor: int) -> Array:
        if self.align_corners:
            return np.linspace(0, extent - 1, extent * factor)
        return ((np.arange(extent * factor) + 0.5) / factor - 0.5).clip(0, extent - 1)

    def _interpolate_steps(self, x: Tensor, times: Tensor) -> Tensor:
        """A coordinate is the integer fraction `top / bottom`: a float would drift over time."""
        [factor], last = self._factors, sequences.spread(sequences.lengths(x) - 1, times)
        top, bottom = maximum(2 * times + 1 - factor, 0), leaves.as_tensor(2 * factor)
        if self.align_corners:
            top, bottom = times * last, maximum((last + 1) * factor - 1, 1)
        a, b = (sequences.take_steps(x, minimum(top // bottom + n, last)) for n in (0, 1))
        return a + (b - a) * (top % bottom / bottom).astype(x.dtype)[:, None]


class Upsample1d(_Upsample):
    """Each position, or each step, `factor` times over, or with `mode="linear"` as in PyTorch."""

    _axes = 1


class Upsample2d(_Upsample):
    """Each pixel as a block of `factor` pixels each way. `mode="bilinear"` is PyTorch's."""

    _axes = 2

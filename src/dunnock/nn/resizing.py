"""Padding and upsampling."""

from __future__ import annotations

from typing import Any

from dunnock.nn.spatial import Spatial, _Window, along_time, each_axis, margins_of, with_margins
from dunnock.ops import leaves, sequences, shapes
from dunnock.ops.tensor import Tensor


class _ZeroPad(Spatial):
    def __init__(self, padding: Any, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._margins = margins_of(padding, self._axes)

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        if along_time(x, self._axes):
            return _Window((1,), (1,), (1,), self._margins).over(x)[:, 0]
        return with_margins(x, self._margins)


class ZeroPad1d(_ZeroPad):
    """Zeros at both ends: a number of them, or (before, after). An empty sequence stays empty."""

    _axes = 1


class ZeroPad2d(_ZeroPad):
    """A border of zeros: a number, (vertical, horizontal) or pairs of (before, after)."""

    _axes = 2


class _Upsample(Spatial):
    def __init__(self, factor: Any, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._factors = each_axis(factor, self._axes, "The factor")

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        if along_time(x, self._axes):
            longer = sequences.layout_of(x).resized(self._factors[0], 0, 1)
            return sequences.take_steps(x, leaves.Times(longer)() // self._factors[0])
        rows, *extents, channels = x.shape
        spaced = x.reshape(rows, *(n for extent in extents for n in (extent, 1)), channels)
        pairs = list(zip(extents, self._factors, strict=True))
        copies = shapes.broadcast_to(spaced, (rows, *(n for pair in pairs for n in pair), channels))
        return copies.reshape(rows, *(extent * factor for extent, factor in pairs), channels)


class Upsample1d(_Upsample):
    """Each position, or each step, `factor` times over."""

    _axes = 1


class Upsample2d(_Upsample):
    """Each pixel as a block of `factor` pixels each way."""

    _axes = 2

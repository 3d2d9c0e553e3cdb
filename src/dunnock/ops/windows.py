"""Sliding windows (im2col as a view), and their transpose (col2im)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.types import FLOATS, MAXIMUM_LENGTH, Array, Shape, Type, require
from dunnock.ops import shapes
from dunnock.ops.primitive import Linear, View
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class Sliding:
    """A window over the consecutive axes from `axis` on, with an entry in each field for each."""

    axis: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def windowed(self, x: Type) -> Type:
        """(..., *extents, ...) -> (..., *places, *sizes, ...)."""
        numbers = self.sizes + self.strides + self.dilations
        require(
            len(self.sizes) == len(self.strides) == len(self.dilations) > 0
            and all(0 < number <= MAXIMUM_LENGTH for number in numbers),
            f"A window's size, stride and dilation must be positive, one for each axis: {self}.",
        )
        places = []
        for offset, (size, stride, dilation) in enumerate(self.axes):
            extent = shapes.fixed_extent(x, self.axis + offset, "hold windows")
            span = (size - 1) * dilation + 1
            require(span <= extent, f"A window {span} wide doesn't fit in a shape of {x.shape}.")
            places.append((extent - span) // stride + 1)
        after = x.shape[self.axis + len(places) :]
        return x.with_shape((*x.shape[: self.axis], *places, *self.sizes, *after))

    @property
    def axes(self) -> list[tuple[int, int, int]]:
        return list(zip(self.sizes, self.strides, self.dilations, strict=True))

    def taps(self, windows: Array) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """For each position in the window, its index in the windows and in their source."""
        before = (slice(None),) * self.axis
        places = windows.shape[self.axis :]
        for tap in np.ndindex(*self.sizes):
            source = (
                slice(k * dilation, k * dilation + (count - 1) * stride + 1, stride)
                for k, count, (_, stride, dilation) in zip(tap, places, self.axes, strict=False)
            )
            yield (*before, *(slice(None),) * len(tap), *tap), (*before, *source)


@dataclass(frozen=True)
class Windows(Sliding, View):
    name = "windows"

    def infer(self, x: Type) -> Type:
        return self.windowed(x)

    def evaluate(self, batch: Batch, x: Array) -> Array:
        windows = np.empty(self.windowed(Type(x.dtype.name, x.shape)).shape, x.dtype)
        for tap, source in self.taps(windows):
            windows[tap] = x[source]
        return windows

    def transpose(self, cotangent: Tensor, position: int, x: Tensor) -> Tensor:
        return Fold(self.axis, self.sizes, self.strides, self.dilations, x.shape)(cotangent)


@dataclass(frozen=True)
class Fold(Sliding, Linear):
    """Adds each window's elements back to where they came from, in a tensor of `shape`."""

    name = "fold"
    shape: Shape

    def infer(self, windows: Type) -> Type:
        result = windows.with_shape(self.shape)
        require(
            windows.dtype in FLOATS and self.windowed(result) == windows,
            f"{windows} aren't the windows of a {result}.",
        )
        return result

    def evaluate(self, batch: Batch, windows: Array) -> Array:
        result = np.zeros(batch.shape(self.shape), windows.dtype)
        for tap, source in self.taps(windows):
            result[source] += windows[tap]
        return result

    def transpose(self, cotangent: Tensor, position: int, windows: Tensor) -> Tensor:
        return Windows(self.axis, self.sizes, self.strides, self.dilations)(cotangent)

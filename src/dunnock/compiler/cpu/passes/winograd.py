"""Winograd convolution, for kernels three to five wide.

Along one axis, Winograd's F(m, r) gets m outputs from m + r - 1 products, not m * r (Lavin and
Gray, 2016): `y = output @ ((kernel @ w) * (input @ x))`. Each axis has its own m, and 1 is direct.
An axis with a dilation is that many interleaved axes without one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dunnock.graph.lazy import cached_property
from dunnock.graph.types import Array
from dunnock.ops import leaves, shapes
from dunnock.ops.products import Contract
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Sliding, Windows

# Polynomials are multiplied through their values at these points and at infinity. Points near 1
# lose less to rounding than the usual 1 and 2.
_POINTS = {4: [0, 1, -1], 6: [0, 0.625, -0.625, 1.5, -1.5]}
_TRANSFORM_COST = 6  # Of a vector in one pass, in multiply-adds.
_LEAST_GAIN = 1.2


class _Matrices(NamedTuple):
    input: Array
    kernel: Array
    output: Array


@dataclass(frozen=True)
class _Axis:
    size: int
    stride: int
    dilation: int
    places: int
    tile: int

    @property
    def phases(self) -> int:
        return self.dilation if self.tile > 1 else 1

    @property
    def tiles(self) -> int:
        return -(-self.places // (self.tile * self.phases))

    @property
    def points(self) -> int:
        return self.tile + self.size - 1 if self.tile > 1 else 1

    @cached_property
    def matrices(self) -> _Matrices:
        points = np.array(_POINTS[self.points], float)
        others = [np.poly(np.delete(points, n)) for n in range(len(points))]
        scales = np.array([*map(np.polyval, others, points), 1])

        def powers(count: int) -> Array:
            return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

        rows = np.array([*(np.append(0, row) for row in others), np.poly(points)])
        return _Matrices(rows[:, ::-1], powers(self.size) / scales[:, None], powers(self.tile).T)


def _tiles(size: int, stride: int) -> list[int]:
    suits = stride == 1 and size >= 3
    return [1, *(points - size + 1 for points in _POINTS if suits and points > size)]


@dataclass(frozen=True)
class Winograd:
    """An image is (*leading, *extents, channels), and a kernel (*sizes, channels, filters).

    In between, one axis holds the points, and each of the image's is cut into (tiles, phases).
    """

    leading: int
    axes: tuple[_Axis, ...]

    @classmethod
    def quickest(
        cls,
        window: Sliding,
        places: Sequence[int],
        channels: int,
        filters: int,
        lanes: int,
        weight_cost: float,
    ) -> Winograd | None:
        """The best tiles, if any beat a direct convolution.

        `weight_cost` is that of fetching a vector of the kernel for a sample, in multiply-adds.
        """
        inputs, outputs = -(-channels // lanes), -(-filters // lanes)

        def cost(axes: Sequence[_Axis]) -> float:
            points = math.prod(axis.points for axis in axes)
            pixels = math.prod(axis.tiles * axis.phases for axis in axes)
            taps = math.prod(axis.size for axis in axes if axis.tile == 1)
            weights, passes = points * taps * channels * outputs, sum(a.tile > 1 for a in axes)
            transforms = _TRANSFORM_COST * passes * points * pixels * (inputs + outputs)
            return weights * math.hypot(pixels, weight_cost) + transforms  # The two mostly overlap.

        choices = (
            [_Axis(*axis, count, tile) for tile in _tiles(*axis[:2])]
            for axis, count in zip(window.axes, places, strict=True)
        )
        direct, *others = itertools.product(*choices)
        best = min(others, key=cost, default=direct)
        return cls(window.axis, best) if cost(best) * _LEAST_GAIN < cost(direct) else None

    def convolve(self, image: Tensor, kernel: Tensor) -> Tensor:
        windows, taps, direct, result = self._letters
        points = Contract(self._matrix_letters, taps, direct)(self._matrix(kernel.dtype), kernel)
        y = Contract(windows, direct, result)(self._windows(image), points)
        for number, axis in reversed(list(enumerate(self.axes))):
            if axis.tile > 1:
                at = self._position(number)
                pieces = shapes.split(shapes.expand_dims(y, at + 1), axis.points, self.leading)
                tiles = shapes.concatenate(_combined(axis.matrices.output, pieces), at + 1)
                y = tiles.reshape(*tiles.shape[:at], -1, *tiles.shape[at + 2 :])
        extents = [axis.tiles * axis.tile * axis.phases for axis in self.axes]
        y = y.reshape(*y.shape[: self.leading], *extents, y.shape[-1])
        for position, axis in enumerate(self.axes, self.leading):
            y = shapes.Slice(position, 0, axis.places)(y)
        return y

    def kernel_gradient(self, image: Tensor, dy: Tensor) -> Tensor:
        windows, taps, direct, result = self._letters
        operands = self._windows(image), self._points(dy, of_gradient=True)
        points = Contract(windows, result, direct)(*operands)
        return Contract(self._matrix_letters, direct, taps)(self._matrix(dy.dtype), points)

    @property
    def _letters(self) -> tuple[str, str, str, str]:
        """Of the transformed windows, the kernel, the transformed kernel, and their product."""
        leading = "ABCDEFGH"[: self.leading] + "p"
        named = list(zip(self.axes, "xyz", "XYZ", "ijk", strict=False))
        windows = "".join(t + tap * (axis.tile == 1) + phase for axis, t, phase, tap in named)
        taps = "".join(tap for axis, _, _, tap in named if axis.tile == 1)
        result = "".join(t + phase for _, t, phase, _ in named)
        return (
            f"{leading}{windows}c",
            "ijk"[: len(named)] + "cf",
            f"p{taps}cf",
            f"{leading}{result}f",
        )

    @property
    def _matrix_letters(self) -> str:
        return "p" + "".join(tap for a, tap in zip(self.axes, "ijk", strict=False) if a.tile > 1)

    def _matrix(self, dtype: str) -> Tensor:
        """From the taps of all the transformed axes to their points."""
        matrix = np.ones(1)
        for axis in self.axes:
            if axis.tile > 1:
                matrix = np.einsum("qk,p...->qp...k", axis.matrices.kernel, matrix)
                matrix = matrix.reshape(-1, *matrix.shape[2:])
        return leaves.constant(matrix, dtype)

    def _position(self, number: int) -> int:
        return self.leading + 1 + 2 * number

    def _windows(self, image: Tensor) -> Tensor:
        x = self._points(image)
        for number, axis in reversed(list(enumerate(self.axes))):
            if axis.tile == 1:
                at = self._position(number)
                x = Windows(at, (axis.size,), (axis.stride,), (axis.dilation,))(x)
        return x

    def _points(self, x: Tensor, *, of_gradient: bool = False) -> Tensor:
        """Transform an image, whose tiles overlap, or a result's gradient, whose tiles don't."""
        sizes = [axis.tile if of_gradient else axis.points for axis in self.axes]
        extents = []
        for position, (axis, size) in enumerate(zip(self.axes, sizes, strict=True), self.leading):
            if axis.tile > 1:
                extent = ((axis.tiles - 1) * axis.tile + size) * axis.phases
                x = shapes.pad_axis(x, position, 0, extent - x.shape[position])
            extents += [x.shape[position] // axis.phases, axis.phases]
        x = x.reshape(*x.shape[: self.leading], 1, *extents, x.shape[-1])
        for number, (axis, size) in enumerate(zip(self.axes, sizes, strict=True)):
            if axis.tile > 1:
                at = self._position(number)
                tiles = shapes.split(Windows(at, (size,), (axis.tile,), (1,))(x), size, at + 1)
                matrix = axis.matrices.output.T if of_gradient else axis.matrices.input
                points = _combined(matrix, [shapes.squeeze(each, at + 1) for each in tiles])
                x = shapes.concatenate(points, self.leading)
        return x


def _combined(matrix: Array, pieces: list[Tensor]) -> list[Tensor]:
    """A small matrix times some tensors, written out so that it is one elementwise kernel.

    The rows of two opposite points share their even terms and their odd ones.
    """
    odd = np.arange(len(pieces)) % 2

    def row(factors: Array) -> Tensor:
        opposite = (matrix == factors * (1 - 2 * odd)).all(1).any()
        if not opposite or not (factors * odd).any() or not (factors * (1 - odd)).any():
            return _weighted(factors, pieces)
        sign = np.sign(factors[1])
        evens, odds = (
            _weighted(factors * (1 - odd), pieces),
            _weighted(sign * factors * odd, pieces),
        )
        return evens + odds if sign > 0 else evens - odds

    return [*map(row, matrix)]


def _weighted(factors: Array, pieces: list[Tensor]) -> Tensor:
    """The sum of `factors * pieces`, with one multiplication for each size of factor."""
    terms = []
    for size in sorted({*abs(factors).tolist()} - {0}):
        (first, total), *rest = (
            (f, x) for f, x in zip(factors, pieces, strict=True) if abs(f) == size
        )
        for factor, x in rest:
            total = total + x if factor == first else total - x
        terms.append((float(first), total))
    (factor, total), *others = sorted(terms, key=lambda term: term[0] == -1)
    total = _times(total, factor)
    for factor, x in others:
        total = total - x if factor == -1 else total + _times(x, factor)
    return total


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor

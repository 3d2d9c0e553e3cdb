"""Statistics of activations, and the range of values that loses least when it is cut into bytes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dunnock.graph.types import Array
from dunnock.ops.quantization import HIGHEST_LEVEL

_OUTLIERS = 0.02  # The share of rows that may be outliers, which a range ignores.
_FEWEST_ROWS = 8  # Among fewer, none can be called an outlier.
_MOST_ROWS = 2048  # Channel statistics sample this many rows from each part of the data.
_MANTISSA_BITS = 4  # A histogram has 16 bins to an octave.
# Clipping counts double: its errors are biased, unlike rounding's, and new data has longer tails.
_CLIPPING_COST = 2


def ordinary_rows(count: int) -> int:
    """How many of `count` rows remain without the outliers."""
    return count - math.ceil(_OUTLIERS * count) if count >= _FEWEST_ROWS else count


def _ordinary_maximum(rows: Array) -> Array:
    rank = ordinary_rows(len(rows)) - 1
    return np.asarray(np.partition(rows, rank, axis=0)[rank])


@dataclass(frozen=True)
class Channels:
    """Where channels lie in a row: element `i` is in channel `i // stride % count`.

    A reshape changes neither number.
    """

    count: int = 1
    stride: int = 1

    @classmethod
    def along(cls, shape: tuple[int, ...], axis: int) -> Channels:
        return cls(shape[axis], math.prod(shape[axis + 1 :]))

    def repeat_within(self, shape: tuple[int, ...]) -> bool:
        """Whether the last axes of a row, of this shape, hold whole cycles of the channels."""
        return math.prod(shape) % (self.count * self.stride) == 0

    def numbers(self, shape: tuple[int, ...]) -> Array:
        """Each element's channel, in the smallest array that broadcasts to a row of `shape`."""
        first = max(axis for axis in range(len(shape) + 1) if self.repeat_within(shape[axis:]))
        numbers = np.arange(math.prod(shape[first:])) // self.stride % self.count
        numbers = numbers.reshape((1,) * first + shape[first:])
        for axis in range(first, len(shape)):
            if not np.ptp(numbers, axis).any():
                numbers = numbers.take([0], axis)
        return numbers

    def split(self, x: Array) -> Array:
        return x.reshape(len(x), -1, self.count, self.stride)


class ChannelSizes:
    """The size of each channel of an activation, in ordinary rows."""

    def __init__(self, channels: Channels) -> None:
        self.channels = channels
        self._peaks: list[Array] = []
        self._powers: list[Array] = []

    def add(self, x: Array) -> None:
        x = self.channels.split(x[:: -(-len(x) // _MOST_ROWS)])
        self._peaks.append(peaks := np.maximum(x.max((1, 3)), -x.min((1, 3))).astype("float64"))
        self._powers.append(np.einsum("rpcs,rpcs->rc", x, x, dtype=peaks.dtype) / x[0, :, 0].size)

    @property
    def peaks(self) -> Array:
        return _ordinary_maximum(np.concatenate(self._peaks))

    @property
    def powers(self) -> Array:
        """The mean squares."""
        powers = np.concatenate(self._powers)
        return np.asarray(np.minimum(powers, _ordinary_maximum(powers)).mean(0))

    def row_power(self, factors: Array) -> float:
        """The greatest mean square of an ordinary row, once its channels have these factors."""
        powers = (np.concatenate(self._powers) * factors**2).mean(1)
        return float(_ordinary_maximum(powers[powers > 0])) if powers.any() else math.inf


class Histogram:
    """The histogram of an activation whose channels are multiplied by `factors`.

    A bin is the leading bits of a float, so one histogram serves values of any size. A row that is
    far larger than an ordinary one counts for less: the squared error of clipping one spike would
    otherwise outweigh that of rounding all the other rows to nothing.
    """

    def __init__(self, sizes: ChannelSizes, factors: Array, dtype: str) -> None:
        self._channels, self._factors = sizes.channels, factors.astype(dtype)[:, None]
        self._loudest = 2 * sizes.row_power(factors)
        floats = np.finfo(dtype)
        self._bits, self._shift = f"uint{floats.bits}", floats.nmant - _MANTISSA_BITS
        self._counts = np.zeros(2 ** (floats.bits - self._shift))
        self._low = self._high = 0.0

    def add(self, x: Array) -> None:
        x = (self._channels.split(x) * self._factors).reshape(len(x), -1)
        self._low, self._high = min(self._low, float(x.min())), max(self._high, float(x.max()))
        powers = np.einsum("ri,ri->r", x, x, dtype="float64") / x.shape[1]
        loud, size = powers > self._loudest, len(self._counts)
        bins = (np.ascontiguousarray(x).view(self._bits) >> self._shift).astype("intp")
        weights = ((self._loudest / powers[loud]) ** 3).repeat(x.shape[1])
        self._counts += np.bincount((bins[~loud] if loud.any() else bins).ravel(), minlength=size)
        self._counts += np.bincount(bins[loud].ravel(), weights, size)

    def best_range(self) -> tuple[float, float]:
        """The ends that give the least squared error, from clipping and from rounding."""
        positive, negative = np.split(self._counts, 2)
        highs, above, high_counts = self._clipping(positive, self._high)
        lows, below, low_counts = self._clipping(negative, -self._low)
        # Rounding costs a twelfth of the step's square or, for a value that becomes 0, its own.
        squares, counts = np.append(highs, lows) ** 2, np.append(high_counts, low_counts)
        order = squares.argsort()
        squares, counts = squares[order], counts[order]
        # Summed from the top, since a spike's square would magnify the error of a subtraction.
        larger = np.append(counts[:0:-1].cumsum()[::-1], 0)
        at_squares = np.cumsum(counts * squares) + squares * larger
        steps = (lows[:, None] + highs) / HIGHEST_LEVEL
        rounding = np.interp(steps**2 / 12, squares, at_squares)
        errors = rounding + _CLIPPING_COST * (below[:, None] + above)
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return -float(lows[low]), float(highs[high])

    def _clipping(self, counts: Array, extreme: float) -> tuple[Array, Array, Array]:
        """For one sign: 0 and the bins' outer edges, the error of clipping at each, and counts."""
        bins = np.flatnonzero(counts[1:]) + 1
        edges = ((bins + 1).astype(self._bits) << self._shift).view(self._factors.dtype)
        edges, counts = np.append(0.0, np.minimum(edges, extreme)), np.append(0.0, counts[bins])
        return edges, np.maximum(edges - edges[:, None], 0) ** 2 @ counts, counts

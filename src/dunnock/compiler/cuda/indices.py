"""Index spaces, how thread blocks divide them, and arithmetic on indices, which are never negative.

Each function takes Python ints or IR values, so one formula gives both a grid's size, on the host,
and a block's position in that grid, on the GPU.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dunnock.compiler.kernels import Nest
from dunnock.compiler.llvm.builder import Index, Value

Position = dict[int, Index]  # An index for each axis, by its number. A missing one is 0.
# A little under 2**31, so that a loop's counter can step past its end without wrapping.
MOST_INDICES = 2 * 10**9


def quotient(a: Any, b: Any) -> Any:
    if isinstance(b, int) and (b == 1 or isinstance(a, int)):
        return a // b
    return (a if isinstance(a, Value) else b.like(a)).unsigned_quotient(b)


def div_mod(a: Any, b: Any) -> tuple[Any, Any]:
    """`divmod`, for ints or IR values."""
    whole = quotient(a, b)
    return whole, 0 if b == 1 else a - whole * b


def ceil_divide(a: Any, b: Any) -> Any:
    return quotient(a + (b - 1), b)


def round_up(a: Any, multiple: int) -> Any:
    return ceil_divide(a, multiple) * multiple


def minimum(a: Any, b: Any) -> Any:
    if isinstance(a, Value):
        return a.at_most(b)
    return b.at_most(a) if isinstance(b, Value) else min(a, b)


def maximum(a: Any, b: int) -> Any:
    return a.at_least(b) if isinstance(a, Value) else max(a, b)


def ceil_pow2(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (max(n, 1) - 1).bit_length()


def floor_pow2(n: int) -> int:
    """The greatest power of two that is at most `n`, or 1."""
    return 1 << (max(n, 1).bit_length() - 1)


class Span(NamedTuple):
    start: Index
    stop: Index


@dataclass(frozen=True)
class Space:
    """Some of a nest's axes (their `numbers`), flattened into one index.

    A *scaled* axis has its extent multiplied by the batch's rows. It goes outermost, so that
    unflattening divides only by constants.
    """

    numbers: tuple[int, ...] = ()
    extents: tuple[int, ...] = ()
    scaled: bool = False

    @classmethod
    def of(cls, nest: Nest, numbers: Iterable[int]) -> Space:
        axes = nest.axes
        real = (n for n in numbers if axes[n].scaled or axes[n].extent != 1)
        ordered = tuple(sorted(real, key=lambda n: not axes[n].scaled))
        scaled = bool(ordered) and axes[ordered[0]].scaled
        return cls(ordered, tuple(axes[n].extent for n in ordered), scaled)

    @property
    def per_row(self) -> int:
        return math.prod(self.extents)

    @property
    def last(self) -> int | None:
        return self.numbers[-1] if self.numbers else None

    def divides_into(self, lanes: int) -> bool:
        """Whether aligned groups of `lanes` indices never cross an end of the last axis."""
        return bool(self.extents) and self.extents[-1] % lanes == 0

    def size(self, rows: Any) -> Any:
        return rows * self.per_row if self.scaled else self.per_row

    def whole(self, rows: Index) -> Span:
        return Span(0, self.size(rows))

    def position(self, index: Index) -> Position:
        indices = []
        for extent in reversed(self.extents[1:]):
            index, within = div_mod(index, max(extent, 1))
            indices.append(within)
        return dict(zip(self.numbers, [index, *reversed(indices)], strict=False))


@dataclass(frozen=True)
class Sharding:
    """Divides `units` indices, or that many for each row if `scaled`, into equal shards.

    A shard's size is a multiple of `smallest`. Each shard of a sum leaves a partial result, so
    those grow to keep their count near `wanted`, but not past `largest`, which bounds rounding
    error. Shards depend only on the number of rows, so results are reproducible.
    """

    units: int
    scaled: bool
    smallest: int
    wanted: int | None = None
    largest: int = 0

    def total(self, rows: Any) -> Any:
        return rows * self.units if self.scaled else self.units

    def size(self, rows: Any) -> Any:
        if self.wanted is None:
            return self.smallest
        even = round_up(maximum(ceil_divide(self.total(rows), self.wanted), 1), self.smallest)
        return minimum(even, self.largest)

    def count(self, rows: Any) -> Any:
        return ceil_divide(self.total(rows), self.size(rows))

    def max_count(self, rows: int) -> int:
        """The greatest `count` for any batch of up to `rows` rows."""
        if self.wanted is None or not self.scaled:
            return self.count(rows)
        total = self.total(rows)
        return max(
            min(ceil_divide(total, self.smallest), self.wanted), ceil_divide(total, self.largest)
        )

    def span(self, shard: Index, rows: Index) -> Span:
        size = self.size(rows)
        start = shard * size
        return Span(start, start + minimum(size, self.total(rows) - start))


ONE_SHARD = Sharding(units=1, scaled=False, smallest=1)

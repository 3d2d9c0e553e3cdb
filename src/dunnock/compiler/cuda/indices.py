"""Arithmetic on indices, which are never negative.

Each function takes plain numbers or values in generated code, so one formula gives both the size
of a grid, on the host, and a block's place in it, on the GPU.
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


def divided(a: Any, b: Any) -> tuple[Any, Any]:
    """As `divmod`."""
    whole = quotient(a, b)
    return whole, 0 if b == 1 else a - whole * b


def ceil_divide(a: Any, b: Any) -> Any:
    return quotient(a + (b - 1), b)


def round_up(a: Any, multiple: int) -> Any:
    return ceil_divide(a, multiple) * multiple


def least(a: Any, b: Any) -> Any:
    if isinstance(a, Value):
        return a.at_most(b)
    return b.at_most(a) if isinstance(b, Value) else min(a, b)


def most(a: Any, b: int) -> Any:
    return a.at_least(b) if isinstance(a, Value) else max(a, b)


def power_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (max(n, 1) - 1).bit_length()


def power_below(n: int) -> int:
    """The greatest power of two that is at most `n`, or 1."""
    return 1 << (max(n, 1).bit_length() - 1)


class Span(NamedTuple):
    start: Index
    stop: Index


@dataclass(frozen=True)
class Space:
    """Some of a nest's axes, walked by one index.

    A scaled axis is the outermost, so that every division is by a constant.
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
        """Whether each run of `lanes` indices, from a multiple of that, is along the last axis."""
        return bool(self.extents) and self.extents[-1] % lanes == 0

    def size(self, rows: Any) -> Any:
        return rows * self.per_row if self.scaled else self.per_row

    def whole(self, rows: Index) -> Span:
        return Span(0, self.size(rows))

    def position(self, index: Index) -> Position:
        indices = []
        for extent in reversed(self.extents[1:]):
            index, within = divided(index, max(extent, 1))
            indices.append(within)
        return dict(zip(self.numbers, [index, *reversed(indices)], strict=False))

"""How a matmul is cut into register tiles and cache blocks."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.compiler.kernels import Axis
from dunnock.compiler.llvm.builder import Value
from dunnock.compiler.llvm.target import Target

# A depth up to this is not cut into blocks, so the matmul can have a fused epilogue.
UNBLOCKED_DEPTH = 576

_MULTIPLY_ADDS_PER_CYCLE = 2
_LOADS_PER_CYCLE = 2
_LATENCY = 4
_TYPICAL_ROWS = 64
_TALLEST_WITH_EVERY_HEIGHT = 7  # Each height is more code to compile.


@dataclass(frozen=True)
class Tiling:
    """Tiles `vectors` wide. The first height is the main one; the others take leftover rows."""

    vectors: int
    heights: tuple[int, ...]

    def takes(self, height: int, left: Value) -> Value:
        """Whether to use this height next, with `left` rows to go. Heights are tried tallest first.

        A short tile is bound by multiply-add latency, so the last two share their rows evenly.
        """
        tallest = self.heights[0]
        if len(self.heights) == tallest > 2:
            return left.equals(height) | (left >= max(2 * height - 1, tallest + 1))
        if height == tallest and self.halved_remainder:
            return (left >= height) & ~left.equals(self.halved_remainder)
        return left >= height

    @property
    def halved_remainder(self) -> int | None:
        """A remainder of rows that two equal tiles cover better than a tall and a short one."""
        rows = self.heights[0] + 2
        return rows if rows > 6 and rows % 2 == 0 and rows // 2 in self.heights else None

    def cycles(self, rows: int, vectors: int) -> float:
        """The time for one step of the sum, over all the tiles of a result."""
        panels = [(self.vectors, vectors // self.vectors), (vectors % self.vectors, 1)]
        total = 0.0
        for height in self.heights:
            count = rows // height
            is_main = height == self.heights[0]
            if is_main and count and rows % height + height == self.halved_remainder:
                count -= 1
            rows -= count * height
            total += count * sum(n * _cycles(height, width) for width, n in panels if width)
        return total


def _cycles(height: int, width: int) -> float:
    loads = (height + width) / _LOADS_PER_CYCLE
    # Loads are never quite free, which also settles ties in favour of squarer tiles.
    return max(height * width / _MULTIPLY_ADDS_PER_CYCLE, loads, _LATENCY) + loads / 8


def lanes_for(target: Target, dtype: str, columns: int) -> int:
    """Few columns get a narrower vector, which some processors multiply at a higher rate."""
    return min(target.lanes(dtype), max(1 << (columns - 1).bit_length(), 4))


def short_sum_tiling(rows: Axis, vectors: int) -> Tiling:
    """Small tiles, for a depth so short that out-of-order execution overlaps successive tiles."""
    width = min(vectors, 4)
    height = 4 // width if rows.scaled else min(4 // width, rows.extent)
    return Tiling(width, (height, 1) if height > 1 else (1,))


def choose_tiling(rows: Axis, vectors: int, registers: int, only_width: int = 0) -> Tiling:
    """The quickest tiling of a result `vectors` wide whose sums all stay in registers."""
    candidates = []
    for width in [only_width] if only_width else range(1, min(vectors, 8) + 1):
        # One row needs no register for the right operand, since each vector is used once.
        tallest = min(max((registers - 1) // width - 1, 1), 8 if rows.scaled else 12)
        if rows.scaled:
            finishing = (height for height in (4, 2, 1) if height < tallest)
            candidates.append(Tiling(width, (tallest, *finishing)))
            continue
        for height in range(1, min(tallest, rows.extent) + 1):
            rest = rows.extent % height
            candidates.append(Tiling(width, (height, rest) if rest else (height,)))
            if rest == 2 and height % 2 == 0 and height > 4:
                candidates.append(Tiling(width, (height, height // 2 + 1)))
    extent = _TYPICAL_ROWS if rows.scaled else rows.extent
    best = min(candidates, key=lambda tiling: tiling.cycles(extent, vectors))
    # Two rows of a wide tile already hide the latency.
    narrow = 2 * best.vectors < _LATENCY * _MULTIPLY_ADDS_PER_CYCLE
    if rows.scaled and narrow and 2 < best.heights[0] <= _TALLEST_WITH_EVERY_HEIGHT:
        return Tiling(best.vectors, tuple(range(best.heights[0], 0, -1)))
    return best

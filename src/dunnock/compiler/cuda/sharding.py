"""How a kernel's indices are dealt out to blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dunnock.compiler.cuda.indices import Span, ceil_divide, least, most, round_up
from dunnock.compiler.llvm.builder import Index


@dataclass(frozen=True)
class Sharding:
    """Cuts `units`, or that many for each row if it is `scaled`, into shards of one size.

    The size is a multiple of `smallest`. A shard of a sum leaves a partial result, so those grow
    to stay near `wanted` in number, though not past `largest`, where rounding would pile up.
    The shards depend on the number of rows alone, so the same batch always gives the same bits.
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
        even = round_up(most(ceil_divide(self.total(rows), self.wanted), 1), self.smallest)
        return least(even, self.largest)

    def count(self, rows: Any) -> Any:
        return ceil_divide(self.total(rows), self.size(rows))

    def most(self, rows: int) -> int:
        """The greatest `count` for up to so many rows."""
        if self.wanted is None or not self.scaled:
            return self.count(rows)
        total = self.total(rows)
        return max(
            min(ceil_divide(total, self.smallest), self.wanted), ceil_divide(total, self.largest)
        )

    def span(self, shard: Index, rows: Index) -> Span:
        size = self.size(rows)
        start = shard * size
        return Span(start, start + least(size, self.total(rows) - start))

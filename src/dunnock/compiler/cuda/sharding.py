"""How a kernel's index space is divided among thread blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dunnock.compiler.cuda.indices import Span, ceil_divide, maximum, minimum, round_up
from dunnock.compiler.llvm.builder import Index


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

"""A segment's operands, as matrices for the CPU's register tiles."""

from __future__ import annotations

from collections.abc import Iterator

from dunnock.compiler.cpu.attention.products import Matrix
from dunnock.compiler.kernels import ROW
from dunnock.compiler.llvm.builder import Index
from dunnock.compiler.llvm.segment import Range, Segment


class Operands(Segment):
    def each_head(self) -> Iterator[None]:
        for head in self.code.range(0, self.kernel.heads):
            self.head = head
            yield

    def rows(self, slot: int, first: Index) -> Matrix:
        """The present head's part of an access, from one of its rows on."""
        return Matrix(self.row(slot, first), self.kernel.accesses[slot].strides[ROW], 1)

    def stretches(self, slot: int, rows: Range) -> Iterator[tuple[Range, Matrix]]:
        """Some rows of an access, in the parts that are evenly spaced in memory."""
        if slot not in self._histories:
            yield rows, self.rows(slot, rows.start)
            return
        code, remembered, (_, past, ring) = self.code, self._tables.offsets, self._histories[slot]
        start, stop = code.variable(rows.start), rows.stop.at_most(remembered)
        with code.loop(lambda: start.load() < stop):
            first, wrap = start.load(), (ring or 0) - self._tables.oldest
            part = Range(first, (first < wrap).select(stop.at_most(wrap), stop))
            yield part, Matrix(self.key(slot, first), self.kernel.accesses[past].strides[ROW], 1)
            start.store(part.stop)
        part = Range(rows.start.at_least(remembered), rows.stop)
        with code.when(part.count > 0):
            yield part, self.rows(slot, part.start - remembered)

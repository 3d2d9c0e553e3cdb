"""Where one head of one segment lies, in each of the attention kernel's operands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dunnock.compiler.attention.attend import TABLES, Segments
from dunnock.compiler.cpu.attention.products import Matrix
from dunnock.compiler.cpu.kernels.elements import offset
from dunnock.compiler.kernels import HEAD, ROW, SEGMENT, Attention
from dunnock.compiler.llvm.builder import STORED, FunctionBuilder, Index, Pointer, Value


@dataclass(frozen=True)
class Range:
    start: Value
    stop: Value

    @property
    def count(self) -> Value:
        return self.stop - self.start

    def pieces(self, size: int) -> Iterator[Range]:
        code = self.start.code
        for start in code.range(self.start, self.stop, size):
            yield Range(code.index(start), start + (self.stop - start).at_most(size))


class Operands:
    """Queries and keys are numbered within the segment, and remembered keys come first."""

    def __init__(
        self, code: FunctionBuilder, kernel: Attention, addresses: Sequence[Value], segment: Index
    ) -> None:
        self._code, self._kernel, self._segment = code, kernel, segment
        pairs = zip(addresses, kernel.accesses, strict=True)
        self._pointers = [Pointer(address, STORED[access.dtype]) for address, access in pairs]
        self._histories = {each.present: each for each in kernel.histories}
        self._keyed = kernel.keyed
        entries = (
            self._pointers[slot][segment * kernel.accesses[slot].strides[SEGMENT]]
            for slot in range(TABLES)
        )
        self._tables = Segments(*(entry.convert(code.word.element) for entry in entries))

    def each_head(self) -> Iterator[None]:
        for head in self._code.range(0, self._kernel.heads):
            self._head = head
            yield

    def extent(self, slot: int | None = None) -> Range:
        """The rows of an access, or the queries."""
        count = self._tables.key_counts if slot in self._keyed else self._tables.query_counts
        return Range(self._code.index(0), count)

    def seen_by(self, queries: Range) -> Range:
        """The keys that any of these queries see, as in `Pairs.seen_by`."""
        pairs, time = self._kernel.pairs, self._tables.offsets
        start, stop = self._code.index(0), self._tables.key_counts
        if pairs.window:
            start = (time + queries.start - (pairs.window - 1)).at_least(0)
        return Range(start, stop.at_most(time + queries.stop) if pairs.causal else stop)

    def seeing(self, keys: Range, queries: Range) -> Range:
        """Those of the queries that see any of these keys."""
        pairs, time = self._kernel.pairs, self._tables.offsets
        start, stop = queries.start, queries.stop
        if pairs.causal:
            start = start.at_least(keys.start - time)
        if pairs.window:
            stop = stop.at_most(keys.stop - time + (pairs.window - 1))
        return Range(start, stop)

    def rows(self, slot: int, first: Index) -> Matrix:
        """The present head's part of an access, from one of its rows on."""
        start = self._tables.key_starts if slot in self._keyed else self._tables.query_starts
        strides = self._kernel.accesses[slot].strides
        place = offset(strides, {SEGMENT: self._segment, ROW: start + first, HEAD: self._head})
        return Matrix(self._pointers[slot] + place, strides[ROW], 1)

    def key(self, slot: int, time: Value) -> Pointer:
        if slot not in self._histories:
            return self.rows(slot, time).start
        _, past, ring = self._histories[slot]
        row, remembered = self._tables.oldest + time, self._tables.offsets
        old = self.rows(past, (row >= ring).select(row - ring, row) if ring else row).start
        new = self.rows(slot, time - remembered).start
        return Pointer((time < remembered).select(old.address, new.address), new.element)

    def stretches(self, slot: int, rows: Range) -> Iterator[tuple[Range, Matrix]]:
        """Some rows of an access, in the parts that are evenly spaced in memory."""
        if slot not in self._histories:
            yield rows, self.rows(slot, rows.start)
            return
        code, remembered, (_, past, ring) = self._code, self._tables.offsets, self._histories[slot]
        start, stop = code.variable(rows.start), rows.stop.at_most(remembered)
        with code.loop(lambda: start.load() < stop):
            first, wrap = start.load(), (ring or 0) - self._tables.oldest
            part = Range(first, (first < wrap).select(stop.at_most(wrap), stop))
            yield part, Matrix(self.key(slot, first), self._kernel.accesses[past].strides[ROW], 1)
            start.store(part.stop)
        part = Range(rows.start.at_least(remembered), rows.stop)
        with code.when(part.count > 0):
            yield part, self.rows(slot, part.start - remembered)

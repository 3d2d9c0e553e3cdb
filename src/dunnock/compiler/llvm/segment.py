"""Addressing for attention kernels: one head of one segment, which is usually one sample."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dunnock.compiler.kernels import HEAD, ROW, SEGMENT, Attention
from dunnock.compiler.llvm.builder import STORED, FunctionBuilder, Index, Pointer, Value, offset
from dunnock.ops.fused_attention import TABLES, Segments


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


class Segment:
    """Queries and keys are numbered within the segment, and keys in the KV cache come first."""

    def __init__(
        self, code: FunctionBuilder, kernel: Attention, addresses: Sequence[Value], number: Index
    ) -> None:
        self.code, self.kernel, self._number = code, kernel, number
        self.head: Index = 0
        pairs = zip(addresses, kernel.accesses, strict=True)
        self._pointers = [Pointer(address, STORED[access.dtype]) for address, access in pairs]
        self._histories = {each.present: each for each in kernel.histories}
        self._keyed = kernel.keyed
        entries = (
            self._pointers[slot][number * kernel.accesses[slot].strides[SEGMENT]]
            for slot in range(TABLES)
        )
        self._tables = Segments(*(entry.convert(code.word.element) for entry in entries))

    def extent(self, slot: int | None = None) -> Range:
        """The rows of an access, or the queries."""
        count = self._tables.key_counts if slot in self._keyed else self._tables.query_counts
        return Range(self.code.index(0), count)

    def seen_by(self, queries: Range) -> Range:
        """The keys that any of these queries see, as in `Pairs.seen_by`."""
        pairs, time = self.kernel.pairs, self._tables.offsets
        start, stop = self.code.index(0), self._tables.key_counts
        if pairs.window:
            start = (time + queries.start - (pairs.window - 1)).at_least(0)
        return Range(start, stop.at_most(time + queries.stop) if pairs.causal else stop)

    def seeing(self, keys: Range, queries: Range) -> Range:
        """Those of the queries that see any of these keys."""
        pairs, time = self.kernel.pairs, self._tables.offsets
        start, stop = queries.start, queries.stop
        if pairs.causal:
            start = start.at_least(keys.start - time)
        if pairs.window:
            stop = stop.at_most(keys.stop - time + (pairs.window - 1))
        return Range(start, stop)

    def row(self, slot: int, row: Index) -> Pointer:
        """The current head's part of a row of an access."""
        start = self._tables.key_starts if slot in self._keyed else self._tables.query_starts
        position = {SEGMENT: self._number, ROW: start + row, HEAD: self.head}
        return self._pointers[slot] + self.offset(self.kernel.accesses[slot].strides, position)

    def offset(self, strides: Sequence[int], position: Mapping[int, Index]) -> Index:
        return offset(strides, position)

    def key(self, slot: int, time: Value) -> Pointer:
        """As `row`, but in a stream the earlier keys are in the KV cache."""
        if slot not in self._histories:
            return self.row(slot, time)
        _, past, ring = self._histories[slot]
        row, cached = self._tables.oldest + time, self._tables.offsets
        old = self.row(past, (row >= ring).select(row - ring, row) if ring else row)
        new = self.row(slot, time - cached)
        return Pointer((time < cached).select(old.address, new.address), new.element)

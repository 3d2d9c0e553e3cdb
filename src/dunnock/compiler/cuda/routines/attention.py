"""Flash attention: the score matrix exists only in registers and shared memory.

A block owns a band of queries of one head, and loops over the keys that they see. The gradients for
keys and values are a second routine, whose blocks own keys and loop over queries. So each result
has one writer, and needs no atomics.

    for each chunk of the other side:
        scores = own @ others, through shared memory
        elementwise terms of each (query, key) pair
        results += weights @ vectors

There is no online softmax: a first pass finds each query's largest score.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from dunnock.compiler.cuda.builder import VECTOR, GpuBuilder
from dunnock.compiler.cuda.gpu import THREADS
from dunnock.compiler.cuda.indices import (
    Space,
    Span,
    ceil_divide,
    ceil_pow2,
    div_mod,
    minimum,
    quotient,
    round_up,
)
from dunnock.compiler.cuda.routines.elements import compute_term, flush_denormal
from dunnock.compiler.cuda.routines.routine import Routine
from dunnock.compiler.kernels import Attention, Dots, Store, Sums, identity, needed_terms
from dunnock.compiler.llvm.builder import STORED, Index, Pointer, Value
from dunnock.compiler.llvm.functions import cast, combine, kind_of
from dunnock.compiler.llvm.segment import Range, Segment

_HEIGHT, _CHUNK = 16, 64  # A block's own rows, and the other side's rows in a chunk.
_STAGED = 2048  # The most elements of the other side that are in shared memory at once.


@dataclass(frozen=True)
class AttentionSide(Routine[Attention]):
    """Computes the results that have a row for each query or, if `for_keys`, for each key.

    If the lengths aren't known in advance, the grid has one block for each head and `spare` more,
    which loop over the bands.
    """

    shared_bytes: ClassVar[int] = 48 * 1024
    for_keys: bool
    spare: int

    @property
    def _longest(self) -> int | None:
        return self.kernel.keys if self.for_keys else self.kernel.queries

    @property
    def height(self) -> int:
        return 1 if self._longest == 1 else _HEIGHT

    def spaces(self) -> list[Space]:
        segments = self.kernel.segments
        bands = ceil_divide(self._longest or 1, self.height)
        return [Space((0,), (segments.extent * self.kernel.heads * bands,), segments.scaled)]

    def tiles(self, rows: Any) -> Any:
        return self.spaces()[0].size(rows) + (self.spare if self._longest is None else 0)

    def emit(
        self, code: GpuBuilder, addresses: Sequence[Value], rows: Index, tile: Index, span: Span
    ) -> None:
        kernel = self.kernel
        heads = code.index((rows if kernel.segments.scaled else 1) * kernel.segments.extent)
        heads *= kernel.heads
        bands = quotient(code.index(self.tiles(rows)), heads.at_least(1))
        band, head = div_mod(tile, heads.at_least(1))
        with code.when((heads > 0) & (band < bands)):
            number, head = div_mod(head, kernel.heads)
            segment = _WideSegment(code, kernel, addresses, code.index(number).convert("i64"))
            segment.head = head
            count = segment.extent(kernel.stores[0].access).stop
            for first in code.range(band * self.height, count, bands * self.height):
                own = Range(code.index(first), minimum(count, first + self.height))
                with code.scope():
                    _Band(code, self, segment, own).attend()


class _WideSegment(Segment):
    def offset(self, strides: Sequence[int], position: Mapping[int, Index]) -> Index:
        wide = {axis: self.code.index(index).convert("i64") for axis, index in position.items()}
        return super().offset(strides, wide)


class _Band:
    """A block's work on the rows that it owns. Each row has `lanes` threads, for its pairs."""

    def __init__(self, code: GpuBuilder, side: AttentionSide, segment: Segment, own: Range) -> None:
        self.code, self.kernel, self.segment, self.own = code, side.kernel, segment, own
        self.for_keys, self.height = side.for_keys, side.height
        self.lanes = THREADS // self.height
        self.chunk = max(_CHUNK, self.lanes)
        self.dtype = self.kernel.accesses[self.kernel.stores[0].access].dtype
        self.kind = STORED[self.dtype]
        self.row, self.lane = div_mod(code.thread, self.lanes)
        self.in_bounds = own.start + self.row < own.stop
        self.mine = minimum(own.start + self.row, own.stop - 1)
        self.others, self.seen = map(self._paired_with, (own, Range(self.mine, self.mine + 1)))

    def _paired_with(self, rows: Range) -> Range:
        segment = self.segment
        return segment.seeing(rows, segment.extent()) if self.for_keys else segment.seen_by(rows)

    def attend(self) -> None:
        code = self.code
        for sums in self.kernel.sums:
            result = self.segment.row(sums.store.access, self.mine)
            with code.when(self.in_bounds):
                for feature in code.range(self.lane, sums.size, self.lanes):
                    result[feature] = code.literal(0, self.kind)
        if maxima := self.kernel.reductions("maximum"):
            self._sweep(maxima, ())
        self._sweep(self.kernel.reductions("add"), self.kernel.sums)

    def _sweep(self, reductions: Sequence[Store], sums: Sequence[Sums]) -> None:
        """One pass over the pairs. It ends in a barrier, after which its results can be read."""
        code, hows = self.code, [str(store.combine) for store in reductions]
        blanks = [code.literal(identity(how, self.dtype), self.kind) for how in hows]
        totals = [code.variable(blank) for blank in blanks]
        stores = [*reductions, *(each.store for each in sums)]
        for chunk in self.others.pieces(self.chunk) if stores else ():
            pairs = list(self._pairs(chunk, stores))
            for other, values in pairs:
                seen = (other >= self.seen.start) & (other < self.seen.stop)
                for store, how, total, blank in zip(reductions, hows, totals, blanks, strict=True):
                    total.store(combine(how, total.load(), seen.select(values[store.term], blank)))
            for each in sums:
                self._add_weighted(each, chunk, [values[each.store.term] for _, values in pairs])
        results = code.reduce([*zip(hows, map(Pointer.load, totals), strict=True)], self.lanes, 1)
        with code.when(self.in_bounds & self.lane.equals(0)):
            for store, result in zip(reductions, results, strict=True):
                self.segment.row(store.access, self.mine).store(result)
        code.barrier()

    def _pairs(
        self, chunk: Range, stores: Sequence[Store]
    ) -> Iterator[tuple[Value, dict[int, Value]]]:
        """For each of this thread's pairs: the other side's row, and the terms for `stores`."""
        terms = {n: self.kernel.terms[n] for n in needed_terms(self.kernel.terms, stores)}
        scores = {
            number: self._scores(self.kernel.dots[int(term.source)], chunk)
            for number, term in terms.items()
            if term.function == "dots"
        }
        for pair, distance in enumerate(range(0, self.chunk, self.lanes)):
            other = chunk.start + self.lane + distance
            held = minimum(other, chunk.stop - 1)
            query, key = (held, self.mine) if self.for_keys else (self.mine, held)
            values: dict[int, Value] = {}
            for number, term in terms.items():
                if term.function == "dots":
                    values[number] = flush_denormal(scores[number][pair])
                elif term.function == "key_times":
                    values[number] = key
                elif term.function == "load":
                    loaded = self.segment.row(int(term.source), query).load()
                    values[number] = flush_denormal(cast(loaded, kind_of(term.dtype)))
                else:
                    values[number] = compute_term(term, [values[n] for n in term.operands])
            yield other, values

    def _scores(self, dots: Dots, chunk: Range) -> list[Value]:
        """Both routines sum in the same order, so recomputed scores are bit-identical."""
        code = self.code
        slots = (dots.keys, dots.queries) if self.for_keys else (dots.queries, dots.keys)
        width = min(_STAGED // self.chunk, ceil_pow2(round_up(dots.size, VECTOR)))
        pitch, distances = width + VECTOR, range(0, self.chunk, self.lanes)
        sums = [code.variable(code.literal(0, self.kind)) for _ in distances]
        with code.scope():
            ours, theirs = (code.shared(self.kind, n * pitch) for n in (self.height, self.chunk))
            for first in code.range(0, dots.size, width):
                features = Span(first, dots.size)
                self._stage(ours, self.height, width, slots[0], self.own, features)
                self._stage(theirs, self.chunk, width, slots[1], chunk, features)
                code.barrier()
                for feature in code.range(0, width, VECTOR):
                    own = code.load_vector(ours + (self.row * pitch + feature), VECTOR)
                    nearest = theirs + (self.lane * pitch + feature)
                    for distance, cell in zip(distances, sums, strict=True):
                        total, other = cell.load(), nearest + distance * pitch
                        for a, b in zip(own, code.load_vector(other, VECTOR), strict=True):
                            total = a.multiply_add(b, total)
                        cell.store(total)
                code.barrier()
        return [cell.load() for cell in sums]

    def _stage(
        self, tile: Pointer, height: int, width: int, slot: int, rows: Range, features: Span
    ) -> None:
        """Copy `width` features of some rows to shared memory, with zeros past the last of each."""
        code = self.code
        first, column = div_mod(code.thread, width)
        feature = column + features.start
        for row in code.range(first, height, THREADS // width):
            source = self.segment.key(slot, minimum(rows.start + row, rows.stop - 1))
            value = source[minimum(feature, features.stop - 1)]
            in_bounds = (feature < features.stop) & (rows.count > row)
            tile[row * (width + VECTOR) + column] = in_bounds.select(value, 0)

    def _add_weighted(self, sums: Sums, chunk: Range, weights: Sequence[Value]) -> None:
        """results += weights @ vectors. Each thread has a feature; spare ones split the pairs."""
        code, width = self.code, min(ceil_pow2(sums.size), self.lanes)
        parts, (part, column) = self.lanes // width, div_mod(self.lane, width)
        each = min(ceil_divide(sums.size, width), VECTOR)
        start, stop = self.seen.start.at_least(chunk.start), minimum(self.seen.stop, chunk.stop)
        with code.scope():
            pitch = self.chunk + 1
            own = code.shared(self.kind, self.height * pitch) + self.row * pitch
            for number, weight in enumerate(weights):
                own[self.lane + number * self.lanes] = weight
            code.barrier()
            for first in code.range(0, sums.size, each * width):
                features = [code.index(first + column + n * width) for n in range(each)]
                held = [minimum(feature, sums.size - 1) for feature in features]
                cells = [code.variable(code.literal(0, self.kind)) for _ in features]
                for other in map(code.index, code.range(start + part, stop, parts)):
                    weight, vector = own[other - chunk.start], self.segment.key(sums.vectors, other)
                    for feature, cell in zip(held, cells, strict=True):
                        cell.store(weight.multiply_add(vector[feature], cell.load()))
                totals = code.reduce([("add", cell.load()) for cell in cells], parts, width)
                result = self.segment.row(sums.store.access, self.mine)
                for feature, total in zip(features, totals, strict=True):
                    leads = self.in_bounds & code.index(part).equals(0)
                    with code.when(leads & (feature < sums.size)):
                        result[feature] = result[feature] + total
            code.barrier()

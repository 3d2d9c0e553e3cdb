"""The attention kernel. It takes one head of one segment at a time, so that all stays in cache.

    for each chunk of keys:
        transpose it
        for each block of the queries that see it:
            scores = queries @ keys, only for the columns that the block sees
            each query's peak, and then the terms of each pair, in place
            results += weights @ vectors

The peaks must be known before the terms. Where the keys take more than one chunk, a first pass
over all of them finds only the peaks.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from dunnock.compiler.attention.attend import TABLES, Segments
from dunnock.compiler.attention.calls import HEAD, ROW, SEGMENT, Dots, PairNest, Sums
from dunnock.compiler.attention.products import Matrix, multiply, widest_tile
from dunnock.compiler.kernels.builder import INT32, STORED, FunctionBuilder, Index, Pointer, Value
from dunnock.compiler.kernels.elements import (
    Elements,
    identity,
    load_vector,
    offset,
    store_vector,
)
from dunnock.compiler.kernels.iteration import Lanes, Span, Walker
from dunnock.compiler.kernels.nest import Access, Axis, Nest, Store, Term
from dunnock.compiler.kernels.transpose import transposed

_BLOCK, _CHUNK, _RUN = 16, 256, 1024  # Queries, keys, and the queries that share a transposition.
_TRANSPOSED_BYTES = 128 * 1024
_SMALL_STACK_BLOCK, _SMALL_STACK_CHUNK = 4, 8


@dataclasses.dataclass(frozen=True)
class _Range:
    start: Value
    stop: Value

    @property
    def count(self) -> Value:
        return self.stop - self.start


def emit_attention(
    code: FunctionBuilder, nest: Nest, rows: Value, addresses: Sequence[Value]
) -> None:
    assert isinstance(nest, PairNest)
    kernel = _Kernel(code, nest, addresses)
    for segment in code.range(0, Walker(code, nest.axes, rows).extent(SEGMENT)):
        kernel.attend(segment)


class _Kernel:
    def __init__(self, code: FunctionBuilder, nest: PairNest, addresses: Sequence[Value]) -> None:
        self.code, self.nest, self.window = code, nest, nest.pairs.window
        pairs = zip(addresses, nest.accesses, strict=True)
        self.pointers = [Pointer(address, STORED[access.dtype]) for address, access in pairs]
        self.dtype = nest.accesses[nest.stores[0].access].dtype
        self.lanes, element = code.target.lanes(self.dtype), STORED[self.dtype]
        self.walker = Walker(code, (), code.index(0))

        weighted = [each.store for each in nest.sums]
        reductions = [store for store in nest.stores if store not in weighted]
        self.peaks = [store for store in reductions if store.combine == "maximum"]
        self.totals = [store for store in reductions if store.combine == "add"]
        self.keyed = {each.keys for each in nest.dots}
        self.keyed |= {each.store.access if each.for_keys else each.vectors for each in nest.sums}

        self.block, self.chunk = self._block_and_chunk(element.bits // 8)
        self.pitch = self.chunk + self.lanes  # Not a power of two, which would crowd the cache.
        self.transposed_keys = {
            each.keys: code.allocate(element, each.size * self.pitch) for each in nest.dots
        }
        # Each pair's weights take the places of its scores.
        weights = list(dict.fromkeys(store.term for store in weighted))
        buffers = range(max(len(nest.dots), len(weights)))
        self.scores = [code.allocate(element, self.block * self.pitch) for _ in buffers]
        self.weights = dict(zip(weights, self.scores, strict=False))
        self.key_times = code.allocate(INT32, self.pitch)

    def _block_and_chunk(self, item_bytes: int) -> tuple[int, int]:
        small = self.code.target.is_microcontroller
        block, chunk = (_SMALL_STACK_BLOCK, _SMALL_STACK_CHUNK) if small else (_BLOCK, _CHUNK)
        key_bytes = item_bytes * sum(each.size for each in self.nest.dots)
        chunk = min(chunk, _TRANSPOSED_BYTES // max(key_bytes, 1), self.nest.keys or chunk)
        return min(block, self.nest.queries or block), -(-max(chunk, 1) // self.lanes) * self.lanes

    def attend(self, segment: Index) -> None:
        code, self.segment = self.code, segment
        entries = (
            self.pointers[slot][segment * self.nest.accesses[slot].strides[SEGMENT]]
            for slot in range(TABLES)
        )
        self.tables = Segments(*(entry.convert(code.word.element) for entry in entries))
        self._clear_results()
        # With a short window, the keys of each run of queries are one chunk.
        fitting = (self.chunk - self.window + 1) // self.block * self.block if self.window else 0
        whole = _Range(code.index(0), self.tables.query_counts)
        for run in self._pieces(whole, fitting if 4 * fitting >= self.chunk else _RUN):
            keys = self._seen_by(run)
            two_passes = keys.count > self.chunk
            for _ in self._each_head():
                passes = two_passes.select(code.index(2), 1) if self.peaks else 1
                for number in code.range(0, passes):
                    first, last = (code.index(number).equals(n) for n in (0, passes - 1))
                    for chunk in self._pieces(keys, self.chunk):
                        self._chunk(run, chunk, first, last)

    def _chunk(self, run: _Range, chunk: _Range, first: Value, last: Value) -> None:
        code, nest = self.code, self.nest
        for slot, size in {each.keys: each.size for each in nest.dots}.items():
            self._transpose(slot, size, chunk)
        if any(term.function == "key_times" for term in nest.terms):
            for column in code.range(0, chunk.count, self.lanes):
                (self.key_times + column).store(self._counting(chunk.start + column))
        for block in self._pieces(self._seeing(chunk, run), self.block):
            seen = self._seen_by(block)
            start = (seen.start - chunk.start).at_least(0) & -self.lanes
            columns = _Range(start, seen.stop.at_most(chunk.stop) - chunk.start)
            for dots, scores in zip(nest.dots, self.scores, strict=False):
                self._score(dots, scores, block, columns)
            if self.peaks:
                with code.when(first):
                    self._sweep(block, chunk, columns, self.peaks, {})
            with code.when(last):
                self._sweep(block, chunk, columns, self.totals, self.weights)
                for sums in nest.sums:
                    self._weigh(sums, block, chunk, columns)

    def _seen_by(self, queries: _Range) -> _Range:
        """The keys that any of these queries see, as in `Pairs.seen_by`."""
        start, stop, time = self.code.index(0), self.tables.key_counts, self.tables.offsets
        if self.window:
            start = (time + queries.start - (self.window - 1)).at_least(0)
        return _Range(start, stop.at_most(time + queries.stop) if self.nest.pairs.causal else stop)

    def _seeing(self, keys: _Range, queries: _Range) -> _Range:
        """Those of the queries that see any of these keys."""
        start, stop, time = queries.start, queries.stop, self.tables.offsets
        if self.nest.pairs.causal:
            start = start.at_least(keys.start - time)
        if self.window:
            stop = stop.at_most(keys.stop - time + (self.window - 1))
        return _Range(start, stop)

    def _each_head(self) -> Iterator[None]:
        for head in self.code.range(0, self.nest.axes[HEAD].extent):
            self.head = head
            yield

    def _pieces(self, whole: _Range, size: int) -> Iterator[_Range]:
        for start in self.code.range(whole.start, whole.stop, size):
            yield _Range(self.code.index(start), start + (whole.stop - start).at_most(size))

    def _rows(self, slot: int, first: Index) -> Matrix:
        """This head's part of an access, from one of the segment's queries or keys on."""
        start = self.tables.key_starts if slot in self.keyed else self.tables.query_starts
        strides = self.nest.accesses[slot].strides
        place = offset(strides, {SEGMENT: self.segment, ROW: start + first, HEAD: self.head})
        return Matrix(self.pointers[slot] + place, strides[ROW], 1)

    def _clear_results(self) -> None:
        code, sizes = self.code, {each.store: each.size for each in self.nest.sums}
        for store in self.nest.stores:
            value = identity(str(store.combine), self.dtype)
            blank = code.literal(value, STORED[self.dtype].times(self.lanes))
            keyed, size = store.access in self.keyed, sizes.get(store, 1)
            for row in code.range(0, self.tables.key_counts if keyed else self.tables.query_counts):
                for _ in self._each_head():
                    start = self._rows(store.access, row).start
                    for column, lanes in self.walker.vectors(Span(0, 0, size, size), [self.lanes]):
                        store_vector(start + column, blank, lanes)

    def _transpose(self, slot: int, size: int, chunk: _Range) -> None:
        """The last key also fills the columns after it, which are masked later."""
        keys, target = self._rows(slot, chunk.start), self.transposed_keys[slot]
        for column in self.code.range(0, chunk.count, self.lanes):
            last = chunk.count - 1
            rows = [keys.start + last.at_most(column + n) * keys.down for n in range(self.lanes)]
            for feature, lanes in self.walker.vectors(Span(0, 0, size, size), [self.lanes]):
                assert isinstance(lanes.count, int)
                square = transposed([load_vector(row + feature, lanes) for row in rows])
                corner = target + (column + feature * self.pitch)
                for number, vector in enumerate(square[: lanes.count]):
                    (corner + number * self.pitch).store(vector)

    def _score(self, dots: Dots, scores: Pointer, block: _Range, columns: _Range) -> None:
        queries = self._rows(dots.queries, block.start)
        count = (columns.count + (self.lanes - 1)) & -self.lanes
        done = self.code.variable(0)
        for vectors in dict.fromkeys([widest_tile(self.code.target), 2, 1]):
            width = vectors * self.lanes
            if width > self.chunk:
                continue
            with self.code.loop(lambda: count - done.load() >= width):  # noqa: B023
                column = columns.start + done.load()
                keys = Matrix(self.transposed_keys[dots.keys] + column, self.pitch, 1)
                result = Matrix(scores + column, self.pitch, 1)
                multiply(self.dtype, queries, keys, result, (block.count, width, dots.size))
                done.store(done.load() + width)

    def _sweep(
        self,
        block: _Range,
        chunk: _Range,
        columns: _Range,
        reductions: Sequence[Store],
        weights: dict[int, Pointer],
    ) -> None:
        """Compute each pair's terms. Combine some for each query, and store others as weights."""
        code, elements = self.code, self._elements(block)
        kind = STORED[self.dtype].times(self.lanes)
        blanks = [code.literal(identity(str(s.combine), self.dtype), kind) for s in reductions]
        for row in code.range(0, block.count):
            query = block.start + row
            seen = self._seen_by(_Range(query, query + 1))
            count = seen.stop.at_most(chunk.stop) - seen.start
            limit = count.convert("i32").splat(self.lanes)
            places = code.variable(self._counting(chunk.start + columns.start - seen.start))
            totals = [code.variable(blank) for blank in blanks]
            elements.hoist({0: row})
            for column in code.range(columns.start, columns.stop, self.lanes):
                values = elements.compute({0: row, 1: column}, Lanes(self.lanes, self.lanes))
                real = places.load().within(limit)
                places.store(places.load() + self.lanes)
                for store, total, blank in zip(reductions, totals, blanks, strict=True):
                    total.store(
                        _joined(store, total.load(), real.select(values[store.term], blank))
                    )
                for term, buffer in weights.items():
                    (buffer + (row * self.pitch + column)).store(real.select(values[term], 0))
            for store, total in zip(reductions, totals, strict=True):
                result = self._rows(store.access, query).start
                result.store(_joined(store, result.load(), _across_lanes(store, total.load())))

    def _elements(self, block: _Range) -> Elements:
        """The terms as an ordinary nest over a block's queries and a chunk's columns."""
        accesses: list[Access] = []
        addresses: list[Value] = []

        def load(term: Term) -> Term:
            if term.function == "load":
                start, down, _ = self._rows(int(term.source), block.start)
                strides = down, 0
            elif term.function == "dots":
                start, strides = self.scores[int(term.source)], (self.pitch, 1)
            elif term.function == "key_times":
                start, strides = self.key_times, (0, 1)
            else:
                return term
            accesses.append(Access(term.dtype, strides))
            addresses.append(start.address)
            return dataclasses.replace(term, function="load", source=len(accesses) - 1)

        terms, axes = tuple(map(load, self.nest.terms)), (Axis(self.block), Axis(self.pitch))
        return Elements(self.code, Nest(axes, tuple(accesses), terms, ()), addresses, 1)

    def _weigh(self, sums: Sums, block: _Range, chunk: _Range, columns: _Range) -> None:
        weights, first_key = (
            self.weights[sums.store.term] + columns.start,
            chunk.start + columns.start,
        )
        if sums.for_keys:
            left, rows, depth = Matrix(weights, 1, self.pitch), columns, block
            first_vector, first_result = block.start, first_key
        else:
            left, rows, depth = Matrix(weights, self.pitch, 1), block, columns
            first_vector, first_result = first_key, block.start
        vectors = self._rows(sums.vectors, first_vector)
        result = self._rows(sums.store.access, first_result)
        multiply(self.dtype, left, vectors, result, (rows.count, sums.size, depth.count), adds=True)

    def _counting(self, first: Value) -> Value:
        return first.convert("i32").splat(self.lanes) + self.code.vector(range(self.lanes), "i32")


def _joined(store: Store, a: Value, b: Value) -> Value:
    """A peak may lose a NaN, since the score itself passes it on."""
    return b.at_least(a) if store.combine == "maximum" else a + b


def _across_lanes(store: Store, vector: Value) -> Value:
    while (half := vector.kind.lanes // 2) > 0:
        vector = _joined(store, vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector.lane(0)

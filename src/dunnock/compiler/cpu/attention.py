"""Flash attention, one head of one sample at a time, so that the scores never leave the cache.

    for each chunk of keys:
        transpose it, unless there is only one query
        for each block of the queries that see it:
            scores = queries @ keys, only for the columns that the block sees
            each query's maximum, and then the softmax terms of each score, in place
            results += weights @ vectors

There is no online rescaling, which would tie the kernel to softmax. If the keys take more than
one chunk, a first pass over all of them finds only the maxima.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dunnock.compiler.cpu.kernels.elements import Elements, load_vector, reduce_lanes, store_vector
from dunnock.compiler.cpu.kernels.iteration import Lanes, Span, Walker
from dunnock.compiler.cpu.kernels.transpose import lane_sums, transposed
from dunnock.compiler.cpu.matmul.tiles import CacheBlock, Tiles
from dunnock.compiler.cpu.matmul.tiling import Tiling
from dunnock.compiler.kernels import (
    ROW,
    Access,
    Attention,
    Axis,
    Dots,
    Map,
    Matmul,
    Role,
    Store,
    Sums,
    Term,
    identity,
)
from dunnock.compiler.llvm.builder import INT32, STORED, FunctionBuilder, Index, Pointer, Value
from dunnock.compiler.llvm.segment import Range, Segment

_BLOCK, _CHUNK, _RUN = 16, 256, 1024  # Queries; keys; queries that share transposed keys.
_ONE_QUERY_CHUNK = 2048
_TRANSPOSED_BYTES = 128 * 1024
_SMALL_STACK_BLOCK, _SMALL_STACK_CHUNK = 4, 8


def emit_attention(
    code: FunctionBuilder, kernel: Attention, rows: Value, parameters: Sequence[Value]
) -> None:
    """The operands' addresses are followed by the range of heads to work on."""
    *addresses, first_head, end_head = parameters
    for segment in code.range(0, Walker(code, [kernel.segments], rows).extent(0)):
        operands = _Operands(code, kernel, addresses, segment)
        operands.heads = Range(first_head, end_head)
        _SegmentWriter(code, kernel, operands).attend()


class _Matrix(NamedTuple):
    """Its first element, and the strides from row to row and from column to column."""

    start: Pointer
    down: int
    across: int


class _Operands(Segment):
    heads: Range

    def each_head(self) -> Iterator[None]:
        for head in self.code.range(self.heads.start, self.heads.stop):
            self.head = head
            yield

    def rows(self, slot: int, first: Index) -> _Matrix:
        """The current head's slice of an operand, from row `first` on."""
        return _Matrix(self.row(slot, first), self.kernel.accesses[slot].strides[ROW], 1)

    def stretches(self, slot: int, rows: Range) -> Iterator[tuple[Range, _Matrix]]:
        """Split rows into evenly strided parts: the KV cache, which may wrap, and the new keys."""
        if slot not in self._histories:
            yield rows, self.rows(slot, rows.start)
            return
        code, cached, (_, past, ring) = self.code, self._tables.offsets, self._histories[slot]
        start, stop = code.variable(rows.start), rows.stop.at_most(cached)
        with code.loop(lambda: start.load() < stop):
            first, wrap = start.load(), (ring or 0) - self._tables.oldest
            part = Range(first, (first < wrap).select(stop.at_most(wrap), stop))
            yield part, _Matrix(self.key(slot, first), self.kernel.accesses[past].strides[ROW], 1)
            start.store(part.stop)
        part = Range(rows.start.at_least(cached), rows.stop)
        with code.when(part.count > 0):
            yield part, self.rows(slot, part.start - cached)


class _SegmentWriter:
    def __init__(self, code: FunctionBuilder, kernel: Attention, operands: _Operands) -> None:
        self.code, self.kernel, self.operands = code, kernel, operands
        self.dtype = kernel.accesses[kernel.stores[0].access].dtype
        self.one_query = kernel.queries == 1
        self.lanes, element = code.target.lanes(self.dtype), STORED[self.dtype]

        weighted = [each.store for each in kernel.sums]
        self.maxima, self.totals = kernel.reductions("maximum"), kernel.reductions("add")
        self.key_sizes = {} if self.one_query else {each.keys: each.size for each in kernel.dots}
        self.block, self.chunk = self._block_and_chunk(element.bits // 8)
        self.pitch = self.chunk + self.lanes  # Not a power of two, to avoid conflict misses.
        self.transposed_keys = {
            slot: code.allocate(element, size * self.pitch) for slot, size in self.key_sizes.items()
        }
        # The weights overwrite the scores.
        weights = list(dict.fromkeys(store.term for store in weighted))
        buffers = range(max(len(kernel.dots), len(weights)))
        self.scores = [code.allocate(element, self.block * self.pitch) for _ in buffers]
        self.weights = dict(zip(weights, self.scores, strict=False))
        self.key_times = code.allocate(INT32, self.pitch)

    def _block_and_chunk(self, item_bytes: int) -> tuple[int, int]:
        block, chunk = _BLOCK, _ONE_QUERY_CHUNK if self.one_query else _CHUNK
        if self.code.target.has_small_stack:
            block, chunk = _SMALL_STACK_BLOCK, _SMALL_STACK_CHUNK * (8 if self.one_query else 1)
        fitting = _TRANSPOSED_BYTES // max(item_bytes * sum(self.key_sizes.values()), 1)
        chunk = max(min(chunk, fitting, self.kernel.keys or chunk), 1)
        return min(block, self.kernel.queries or block), -(-chunk // self.lanes) * self.lanes

    def attend(self) -> None:
        code, operands, window = self.code, self.operands, self.kernel.pairs.window
        self._clear_results()
        # With a short window, the keys of each run of queries are one chunk.
        fitting = (self.chunk - window + 1) // self.block * self.block if window else 0
        for run in operands.extent().pieces(fitting if 4 * fitting >= self.chunk else _RUN):
            keys = operands.seen_by(run)
            passes = (keys.count > self.chunk).select(code.index(2), 1) if self.maxima else 1
            for _ in operands.each_head():
                for number in code.range(0, passes):
                    first, last = (code.index(number).equals(n) for n in (0, passes - 1))
                    for chunk in keys.pieces(self.chunk):
                        self._chunk(run, chunk, first, last)

    def _chunk(self, run: Range, chunk: Range, first: Value, last: Value) -> None:
        code, kernel = self.code, self.kernel
        for slot, size in self.key_sizes.items():
            self._transpose(slot, size, chunk)
        if any(term.function == "key_times" for term in kernel.terms):
            for column in code.range(0, chunk.count, self.lanes):
                (self.key_times + column).store(self._counting(chunk.start + column))
        for block in self.operands.seeing(chunk, run).pieces(self.block):
            seen = self.operands.seen_by(block)
            start = (seen.start - chunk.start).at_least(0) & -self.lanes
            columns = Range(start, seen.stop.at_most(chunk.stop) - chunk.start)
            for dots, scores in zip(kernel.dots, self.scores, strict=False):
                if self.one_query:
                    self._score_one(dots, scores, chunk)
                else:
                    self._score(dots, scores, block, columns)
            if self.maxima:
                with code.when(first):
                    self._sweep(block, chunk, columns, self.maxima, {})
            with code.when(last):
                self._sweep(block, chunk, columns, self.totals, self.weights)
                for sums in kernel.sums:
                    self._weigh(sums, block, chunk, columns)

    def _features(self, size: int) -> Iterator[tuple[Index, Lanes]]:
        walker = Walker(self.code, (), self.code.index(0))
        return walker.vectors(Span(0, 0, size, size), [self.lanes])

    def _clear_results(self) -> None:
        code, sizes = self.code, {each.store: each.size for each in self.kernel.sums}
        for store in self.kernel.stores:
            value = identity(str(store.combine), self.dtype)
            blank = code.literal(value, STORED[self.dtype].times(self.lanes))
            for row in code.range(0, self.operands.extent(store.access).stop):
                for _ in self.operands.each_head():
                    start = self.operands.rows(store.access, row).start
                    for feature, lanes in self._features(sizes.get(store, 1)):
                        store_vector(start + feature, blank, lanes)

    def _keys_by_vector(self, slot: int, chunk: Range) -> Iterator[tuple[Index, list[Pointer]]]:
        """A key for each lane. Lanes past the end repeat the last key, and are masked later."""
        for column in self.code.range(0, chunk.count, self.lanes):
            first, last = chunk.start + column, chunk.stop - 1
            times = (last.at_most(first + lane) for lane in range(self.lanes))
            yield column, [self.operands.key(slot, time) for time in times]

    def _transpose(self, slot: int, size: int, chunk: Range) -> None:
        for column, keys in self._keys_by_vector(slot, chunk):
            for feature, lanes in self._features(size):
                assert isinstance(lanes.count, int)
                square = transposed([load_vector(key + feature, lanes) for key in keys])
                corner = self.transposed_keys[slot] + (column + feature * self.pitch)
                for number, vector in enumerate(square[: lanes.count]):
                    (corner + number * self.pitch).store(vector)

    def _score_one(self, dots: Dots, scores: Pointer, chunk: Range) -> None:
        query = self.operands.rows(dots.queries, 0).start
        zero = self.code.literal(0, query.element.times(self.lanes))
        for column, keys in self._keys_by_vector(dots.keys, chunk):
            sums = [self.code.variable(zero) for _ in keys]
            for feature, lanes in self._features(dots.size):
                x = load_vector(query + feature, lanes)
                for key, total in zip(keys, sums, strict=True):
                    total.store(x.multiply_add(load_vector(key + feature, lanes), total.load()))
            (scores + column).store(lane_sums([total.load() for total in sums]))

    def _score(self, dots: Dots, scores: Pointer, block: Range, columns: Range) -> None:
        queries = self.operands.rows(dots.queries, block.start)
        count = (columns.count + (self.lanes - 1)) & -self.lanes
        done = self.code.variable(0)
        for vectors in dict.fromkeys([_widest_tile(self.code), 2, 1]):
            width = vectors * self.lanes
            if width > self.chunk:
                continue
            with self.code.loop(lambda: count - done.load() >= width):  # noqa: B023
                column = columns.start + done.load()
                keys = _Matrix(self.transposed_keys[dots.keys] + column, self.pitch, 1)
                result = _Matrix(scores + column, self.pitch, 1)
                _multiply(self.dtype, queries, keys, result, (block.count, width, dots.size))
                done.store(done.load() + width)

    def _sweep(
        self,
        block: Range,
        chunk: Range,
        columns: Range,
        reductions: Sequence[Store],
        weights: dict[int, Pointer],
    ) -> None:
        """The elementwise work on scores: reduce some terms per query, and store the weights."""
        code, elements = self.code, self._elements(block)
        kind = STORED[self.dtype].times(self.lanes)
        blanks = [code.literal(identity(str(s.combine), self.dtype), kind) for s in reductions]
        for row in code.range(0, block.count):
            query = block.start + row
            seen = self.operands.seen_by(Range(query, query + 1))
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
                    total.store(_join(store)(total.load(), real.select(values[store.term], blank)))
                for term, buffer in weights.items():
                    (buffer + (row * self.pitch + column)).store(real.select(values[term], 0))
            for store, total in zip(reductions, totals, strict=True):
                result, join = self.operands.rows(store.access, query).start, _join(store)
                result.store(join(result.load(), reduce_lanes(join, total.load(), 1).lane(0)))

    def _elements(self, block: Range) -> Elements:
        """The terms as an ordinary nest over a block's queries and a chunk's columns."""
        accesses: list[Access] = []
        addresses: list[Value] = []

        def load(term: Term) -> Term:
            if term.function == "load":
                start, down, _ = self.operands.rows(int(term.source), block.start)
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

        terms, axes = tuple(map(load, self.kernel.terms)), (Axis(self.block), Axis(self.pitch))
        return Elements(self.code, Map(axes, tuple(accesses), terms, ()), addresses, 1)

    def _weigh(self, sums: Sums, block: Range, chunk: Range, columns: Range) -> None:
        weights = self.weights[sums.store.term] + (0 - chunk.start)
        keys = Range(chunk.start + columns.start, chunk.start + columns.stop)
        summed, kept = (block, keys) if sums.for_keys else (keys, block)
        result = self.operands.rows(sums.store.access, kept.start)
        for part, vectors in self.operands.stretches(sums.vectors, summed):
            if sums.for_keys:
                left = _Matrix(weights + keys.start, 1, self.pitch)
            else:
                left = _Matrix(weights + part.start, self.pitch, 1)
            shape = 1 if self.one_query and not sums.for_keys else kept.count, sums.size, part.count
            _multiply(self.dtype, left, vectors, result, shape, adds=True)

    def _counting(self, first: Value) -> Value:
        return first.convert("i32").splat(self.lanes) + self.code.vector(range(self.lanes), "i32")


def _join(store: Store) -> Callable[[Value, Value], Value]:
    """The maximum may drop a NaN, since the NaN score reaches the result anyway."""
    return (lambda a, b: b.at_least(a)) if store.combine == "maximum" else operator.add


def _multiply(
    dtype: str,
    left: _Matrix,
    right: _Matrix,
    result: _Matrix,
    shape: tuple[Index, int, Index],
    *,
    adds: bool = False,
) -> None:
    """Store `left @ right`, or add it. `shape` is the rows, the columns and the depth."""
    rows, columns, depth = shape
    code, most = left.start.address.code, depth if isinstance(depth, int) else 1
    row_axis = Axis(rows, Role.ROW) if isinstance(rows, int) else Axis(1, Role.ROW, scaled=True)
    axes = row_axis, Axis(columns, Role.COLUMN), Axis(most, Role.REDUCED)
    strides = (
        (left.down, 0, left.across),
        (0, right.across, right.down),
        (result.down, result.across, 0),
    )
    store = Store(0, 2, "add", accumulates=True) if adds else Store(0, 2)
    nest = Matmul(
        axes, tuple(Access(dtype, x) for x in strides), (Term("matmul", dtype),), (store,)
    )
    addresses = [each.start.address for each in (left, right, result)]
    tiles = Tiles(code, nest, code.index(rows), addresses)

    # The main height divides a block of queries. Each other height is more code to compile.
    width = min(-(-columns // tiles.lanes), _widest_tile(code))
    heights = (8, 3, 1) if 9 * width < code.target.registers else (4, 1)
    tiling = Tiling(width, heights if row_axis.scaled else (1,))
    block = CacheBlock({}, tiles.walker.whole(tiles.rows), [Span(2, 0, depth, most)], None)
    tiles.multiply(block, tiling, tiles.sums)


def _widest_tile(code: FunctionBuilder) -> int:
    """In vectors, such that four rows of sums fit in the registers."""
    return 4 if code.target.registers > 16 else 3

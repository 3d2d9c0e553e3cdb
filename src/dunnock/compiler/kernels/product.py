"""The product: register tiles of sums, over operands with any strides.

Rows, columns and the summed depth may each be several axes, so the windows of a convolution are
only addressing. Vectors run along the last column axis.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dunnock.compiler.kernels.builder import BYTE, Function, Pointer, Value
from dunnock.compiler.kernels.elements import Elements, load_vector, offset
from dunnock.compiler.kernels.iteration import Lanes, Position, Span, Walker
from dunnock.compiler.kernels.nest import Axis, Nest, Role, Store
from dunnock.compiler.kernels.tiling import UNBLOCKED_DEPTH, Tiling, choose_tiling
from dunnock.compiler.target import CACHE_LINE

LEFT, RIGHT = 0, 1
_DEPTH_BLOCK = 256
_ROWS_DEPTH_BLOCK = 64
_BLOCK_BYTES = 192 * 1024  # Of the left operand and the result, which are read again from L2.
_L1_SETS, _L1_WAYS = 64, 8
_FEW_ROWS = 3
_NEAR_BYTES = 128 * 1024  # Weights this small stay in L2, which feeds a tile fast enough.


@dataclass(frozen=True)
class _Panel:
    """The columns of the right operand that one tile spans, where the tile reads them."""

    pointer: Pointer
    strides: Sequence[int]
    vectors: Sequence[Lanes]


@dataclass(frozen=True)
class _Prefetcher:
    """Walks through memory a few lines at a time, so that its misses hide among the arithmetic."""

    cursor: Pointer
    lines: int

    def advance(self) -> None:
        start = Pointer(self.cursor.load(), BYTE)
        for line in range(self.lines):
            (start + line * CACHE_LINE).prefetch()
        self.cursor.store((start + self.lines * CACHE_LINE).address)


def emit_product(code: Function, nest: Nest, rows: Value, addresses: Sequence[Value]) -> None:
    _Product(code, nest, rows, addresses).emit()


class _Product:
    def __init__(self, code: Function, nest: Nest, rows: Value, addresses: Sequence[Value]) -> None:
        self.code, self.nest = code, nest
        self.rows, self.columns = nest.axes_of(Role.ROW), nest.axes_of(Role.COLUMN)
        self.depth = nest.axes_of(Role.REDUCED)
        self.walker = Walker(code, nest.axes, rows)
        self.elements = Elements(code, nest, addresses, self.columns[-1])
        self.lanes = code.target.lanes(nest.accesses[RIGHT].dtype)
        self.element = self.elements.pointers[RIGHT].element
        self.right_strides = nest.accesses[RIGHT].strides

        self.depth_block = self._size(self.depth)
        if any(nest.axes[number].scaled for number in self.depth):
            self.depth_block = _ROWS_DEPTH_BLOCK * min(len(self.depth), 2)
        elif self.depth_block > UNBLOCKED_DEPTH:
            self.depth_block = _DEPTH_BLOCK

    def emit(self) -> None:
        row_axis = self.nest.axes[self.rows[-1]]
        vectors = -(-self.nest.axes[self.columns[-1]].extent // self.lanes)
        tiling = choose_tiling(row_axis, vectors, self.code.target.registers)
        single = choose_tiling(Axis(1), vectors, self.code.target.registers)
        adjacent = self.right_strides[self.columns[-1]] == 1
        several_tiles = self._size(self.rows) > 2 * tiling.heights[0] or self.nest.axes[0].scaled
        pack = not adjacent or (several_tiles and self._evicts_itself(tiling))
        if row_axis.scaled and adjacent and single.vectors > tiling.vectors:
            # One or two rows fill too few registers in a tall tile to hide the latency.
            few = self.code.index(self.walker.extent(self.rows[-1])) < _FEW_ROWS
            with self.code.when(few):
                self._blocks(single, pack=False)
                self.code.finish()
        self._blocks(tiling, pack=pack)

    def _blocks(self, tiling: Tiling, *, pack: bool) -> None:
        walker = self.walker
        row_bytes = (self.depth_block + self._size(self.columns)) * self.element.bits // 8
        row_block = max(_BLOCK_BYTES // row_bytes, 96)
        width = tiling.vectors * self.lanes
        for shared in walker.grid(walker.whole(self.nest.axes_of(Role.KEPT))):
            for rows, _ in walker.blocks(self.rows, row_block, tiling.heights[0]):
                for depth, first in walker.blocks(self.depth, self.depth_block):
                    ahead = self._next_block(shared, rows, depth, tiling)
                    for columns, vectors in self._panels(width):
                        at = shared | columns
                        panel = _Panel(self.elements.locate(RIGHT, at), self.right_strides, vectors)
                        if pack:
                            panel = self._pack(at, depth, vectors)
                        for corner, height in self._tiles(rows, tiling):
                            for cursor in ahead:
                                cursor.advance()
                            sums = self._sums(at | corner, height, depth, panel)
                            self._write(at | corner, sums, vectors, first)

    def _next_block(
        self, at: Position, rows: list[Span], depth: list[Span], tiling: Tiling
    ) -> list[_Prefetcher]:
        """In a sum over the batch, both operands stream through; fetch their next rows early."""
        span, height = depth[0], self._size(self.rows)
        if not self.nest.axes[span.axis].scaled or len(depth) > 1 or rows[-1].most < height:
            return []
        tiles = -(-height // tiling.heights[0]) * -(
            -self._size(self.columns) // (tiling.vectors * self.lanes)
        )
        cursors = []
        for slot in (LEFT, RIGHT):
            pitch = self.nest.accesses[slot].strides[span.axis] * self.element.bits // 8
            lines = -(-pitch * span.most // CACHE_LINE // tiles)
            if 0 < lines <= 16 and not self.nest.accesses[slot].lookup:
                start = self.elements.locate(slot, at | {span.axis: span.start + span.most})
                cursors.append(_Prefetcher(self.code.variable(start.address), lines))
        return cursors

    def _panels(self, width: int) -> Iterator[tuple[Position, list[Lanes]]]:
        walker = self.walker
        *outer, last = walker.whole(self.columns)
        for position in walker.grid(outer):
            for column, lanes in walker.vectors(last, [width]):
                assert isinstance(lanes.count, int)
                counts = (min(rest, self.lanes) for rest in range(lanes.count, 0, -self.lanes))
                yield position | {last.axis: column}, [Lanes(self.lanes, n) for n in counts]

    def _tiles(self, rows: list[Span], tiling: Tiling) -> Iterator[tuple[Position, int]]:
        *outer, last = rows
        for position in self.walker.grid(outer):
            done = self.code.variable(0)
            for height in tiling.heights:

                def fits(height: int = height, done: Pointer = done) -> Value:
                    left = last.count - done.load()
                    if height == tiling.heights[0] and tiling.awkward:
                        return (left >= height) & ~left.equals(tiling.awkward)
                    return left >= height

                with self.code.loop(fits):
                    row = done.load()
                    yield position | {last.axis: last.start + row}, height
                    done.store(row + height)

    def _sums(
        self, at: Position, height: int, depth: list[Span], panel: _Panel
    ) -> list[list[Value]]:
        zero = self.code.literal(0, self.element.times(self.lanes))
        sums = [[self.code.variable(zero) for _ in panel.vectors] for _ in range(height)]
        strides, lookup = self.nest.accesses[LEFT].strides, self.nest.accesses[LEFT].lookup
        rows = [at | {self.rows[-1]: at[self.rows[-1]] + row} for row in range(height)]
        # Rows that are looked up are found before the sum, unless the sum runs along their ids.
        moving = lookup and any(self.nest.accesses[lookup.ids].strides[n] for n in self.depth)
        starts = [] if moving else self._left_rows(rows)
        for k in self.walker.grid(depth, unroll=3):
            if moving:
                factors = self._left_rows([row | k for row in rows])
            else:
                factors = [start + offset(strides, k) for start in starts]
            right = panel.pointer + offset(panel.strides, k)
            vectors = [
                load_vector(right + number * self.lanes, lanes)
                for number, lanes in enumerate(panel.vectors)
            ]
            for pointer, row_sums in zip(factors, sums, strict=True):
                factor = pointer.load().splat(self.lanes)
                for vector, total in zip(vectors, row_sums, strict=True):
                    total.store(factor.multiply_add(vector, total.load()))
        return [[total.load() for total in row_sums] for row_sums in sums]

    def _left_rows(self, rows: Sequence[Position]) -> list[Pointer]:
        access = self.nest.accesses[LEFT]
        if access.lookup and self.nest.accesses[access.lookup.ids].strides[self.rows[-1]]:
            return [self.elements.locate(LEFT, row) for row in rows]
        first = self.elements.locate(LEFT, rows[0])
        return [first + number * access.strides[self.rows[-1]] for number in range(len(rows))]

    def _write(
        self, at: Position, sums: list[list[Value]], vectors: Sequence[Lanes], first: Value | None
    ) -> None:
        def write(stores: Sequence[Store]) -> None:
            row_axis, column_axis = self.rows[-1], self.columns[-1]
            for row, row_sums in enumerate(sums):
                here = at | {row_axis: at[row_axis] + row}
                self.elements.enter_row(here)
                for number, (total, lanes) in enumerate(zip(row_sums, vectors, strict=True)):
                    place = here | {column_axis: at[column_axis] + number * self.lanes}
                    values = self.elements.compute(place, lanes, total)
                    for store in stores:
                        self.elements.write(store, place, lanes, values[store.term])
            self.elements.leave_row()

        stores = self.nest.stores
        if first is None or stores[0].accumulates:
            write(stores)
            return
        with self.code.when(first):
            write(stores)
        with self.code.when(~first):
            write([dataclasses.replace(stores[0], combine="add", accumulates=True)])

    def _evicts_itself(self, tiling: Tiling) -> bool:
        """Whether a panel's rows, where they lie, compete for too few sets of the L1 cache."""
        if self.code.target.is_microcontroller:  # It has no such cache, and little stack.
            return False
        pitch = self.right_strides[self.depth[-1]] * self.element.bits // 8
        over_batch = self.nest.axes[self.depth[0]].scaled
        if not over_batch and pitch * self._size(self.depth) <= _NEAR_BYTES:
            return False
        sets = _L1_SETS * CACHE_LINE // max(math.gcd(pitch, _L1_SETS * CACHE_LINE), CACHE_LINE)
        spread = abs(pitch) > 2 * tiling.vectors * self.code.target.vector_bits // 8
        return spread and sets <= _L1_SETS // 4 and self.depth_block > sets * _L1_WAYS // 2

    def _pack(self, at: Position, depth: list[Span], vectors: Sequence[Lanes]) -> _Panel:
        """Copy a panel to the stack, row after row, filling its last vector with zeros."""
        strides = [0] * len(self.nest.axes)
        size = len(vectors) * self.lanes
        for span in reversed(depth):
            strides[span.axis], size = size, size * span.most
        starts = {span.axis: span.start for span in depth}
        packed = self.code.allocate(self.element, size) + (0 - offset(strides, starts))

        column_axis, (*outer, last) = self.columns[-1], depth
        transposed = self.elements.is_scattered(RIGHT) and self.right_strides[last.axis] == 1
        for k in self.walker.grid(outer if transposed else depth):
            for number, lanes in enumerate(vectors):
                source = at | k | {column_axis: at[column_axis] + number * self.lanes}
                target = packed + offset(strides, k) + number * self.lanes
                if transposed:
                    self._transpose(source, last, lanes, target, strides[last.axis])
                else:
                    target.store(self.elements.load(RIGHT, source, lanes))
        return _Panel(packed, strides, [Lanes(self.lanes, self.lanes)] * len(vectors))

    def _transpose(
        self, at: Position, span: Span, columns: Lanes, target: Pointer, pitch: int
    ) -> None:
        """Pack one vector of columns that each run along `span`, a square at a time."""
        assert isinstance(columns.count, int)
        column_stride = self.right_strides[self.columns[-1]]
        for k, lanes in self.walker.vectors(span, [self.lanes]):
            source = self.elements.locate(RIGHT, at | {span.axis: k})
            square = [load_vector(source + n * column_stride, lanes) for n in range(columns.count)]
            square += [square[0].like(0)] * (self.lanes - columns.count)
            for number, vector in enumerate(_transposed(square)):
                if isinstance(lanes.count, Value):
                    with self.code.when(lanes.count > number):
                        (target + k * pitch + number * pitch).store(vector)
                elif number < lanes.count:
                    (target + k * pitch + number * pitch).store(vector)

    def _size(self, numbers: Sequence[int]) -> int:
        return math.prod(self.nest.axes[number].extent for number in numbers)


def _transposed(square: list[Value]) -> list[Value]:
    """Swap the off-diagonal blocks of 2 x 2 blocks, for each block size."""
    size = len(square)
    for block in (2**n for n in range(size.bit_length() - 1)):
        low = [size + lane - block if lane & block else lane for lane in range(size)]
        high = [size + lane if lane & block else lane + block for lane in range(size)]
        square = [
            square[row & ~block].shuffle(high if row & block else low, square[row | block])
            for row in range(size)
        ]
    return square

"""The product: register tiles of sums, over operands with any strides.

Rows, columns and the summed depth may each be several axes, so the windows of a convolution are
only addressing. Vectors run along the last column axis. A call with only a few rows waits on the
weights and not on arithmetic, so it may take one of two other walks: `_stream` or `_dots`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dunnock.compiler.kernels.builder import BYTE, Function, Pointer, Value
from dunnock.compiler.kernels.elements import Elements, load_vector, offset
from dunnock.compiler.kernels.iteration import Lanes, Position, Span, Walker
from dunnock.compiler.kernels.nest import LEFT, RIGHT, Axis, Nest, Role, Store
from dunnock.compiler.kernels.panels import Panel, Panels
from dunnock.compiler.kernels.tiling import UNBLOCKED_DEPTH, Tiling, choose_tiling
from dunnock.compiler.kernels.transpose import lane_sums
from dunnock.compiler.target import CACHE_LINE

_DEPTH_BLOCK = 256
_ROWS_DEPTH_BLOCK = 64
_BLOCK_BYTES = 192 * 1024  # Of the left operand and the result, which are read again from L2.
_FEW_ROWS = 3
_DOTTED_ROWS = 8
# A matrix too large for L2 is streamed for up to so many rows, in blocks of this depth and width.
_FAR_BYTES, _STREAMED_ROWS, _STREAMED_DEPTH, _STREAMED_BYTES = 320 * 1024, 16, 16, 4096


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
        self.panels = Panels(self.elements, self.walker)
        self.lanes, self.element = self.panels.lanes, self.panels.element
        self.item_bytes = self.element.bits // 8

        self.depth_block = nest.size(self.depth)
        if any(nest.axes[number].scaled for number in self.depth):
            self.depth_block = _ROWS_DEPTH_BLOCK * min(len(self.depth), 2)
        elif self.depth_block > UNBLOCKED_DEPTH:
            self.depth_block = _DEPTH_BLOCK

    def emit(self) -> None:
        code, nest, row_axis = self.code, self.nest, self.nest.axes[self.rows[-1]]
        vectors = -(-nest.axes[self.columns[-1]].extent // self.lanes)
        tiling = choose_tiling(row_axis, vectors, code.target.registers)
        rows = code.index(self.walker.extent(self.rows[-1]))
        if nest.accesses[RIGHT].strides[self.columns[-1]] != 1:
            if self._may_take_dots():
                with code.when(rows <= _DOTTED_ROWS):
                    self._dots()
                    code.finish()
            self._blocks(tiling, pack=True)
            return
        several_tiles = nest.size(self.rows) > 2 * tiling.heights[0] or nest.axes[0].scaled
        crowded = self.panels.crowd_l1(tiling.vectors, self.depth_block)
        single = choose_tiling(Axis(1), vectors, code.target.registers)
        if self._may_stream(crowded):
            with code.when(rows <= _STREAMED_ROWS):
                self._stream(tiling)
                code.finish()
        elif row_axis.scaled and single.vectors > tiling.vectors:
            # One or two rows fill too few registers in a tall tile to hide the latency.
            with code.when(rows < _FEW_ROWS):
                self._blocks(single, pack=False)
                code.finish()
        self._blocks(tiling, pack=several_tiles and crowded)

    def _blocks(self, tiling: Tiling, *, pack: bool) -> None:
        walker, panels = self.walker, self.panels
        row_bytes = (self.depth_block + self.nest.size(self.columns)) * self.item_bytes
        # Each block of rows reads the right operand again, which may cost a copy or a trip to L3.
        far = pack or self.nest.axes[self.depth[0]].scaled
        row_block = max(_BLOCK_BYTES // row_bytes, 192 if far else 96)
        for shared in walker.grid(walker.whole(self.nest.axes_of(Role.KEPT))):
            for rows, _ in walker.blocks(self.rows, row_block, tiling.heights[0]):
                for depth, first in walker.blocks(self.depth, self.depth_block):
                    ahead = self._next_block(shared, rows, depth, tiling)
                    for columns, vectors in self._strips(walker.whole(self.columns), tiling):
                        at = shared | columns
                        panel = (
                            panels.packed(at, depth, vectors)
                            if pack
                            else panels.in_place(at, vectors)
                        )
                        for corner, height in self._tiles(rows, tiling):
                            for cursor in ahead:
                                cursor.advance()
                            if first is not None:
                                self._prefetch_result(at | corner, height, len(vectors))
                            sums = self._sums(at | corner, height, depth, panel)
                            self._write(at | corner, sums, vectors, first)

    def _may_take_dots(self) -> bool:
        nest = self.nest
        along = all(nest.accesses[slot].strides[self.depth[0]] == 1 for slot in (LEFT, RIGHT))
        matrix = len(nest.axes) == 3 and not nest.axes[self.depth[0]].scaled
        few = nest.size(self.rows) <= _DOTTED_ROWS
        return matrix and along and few and nest.size(self.depth) >= 2 * self.lanes

    def _dots(self) -> None:
        """For too few rows to repay a transposing copy: vectors along the sum, folded at its end."""
        walker, zero = self.walker, self.code.literal(0, self.element.times(self.lanes))
        [columns], [depth] = walker.whole(self.columns), walker.whole(self.depth)
        stride = self.nest.accesses[RIGHT].strides[columns.axis]
        for column, lanes in walker.vectors(columns, [self.lanes]):
            assert isinstance(lanes.count, int)
            for row in walker.grid(walker.whole(self.rows)):
                at = row | {columns.axis: column}
                left, right = (self.elements.locate(slot, at) for slot in (LEFT, RIGHT))
                sums = [self.code.variable(zero) for _ in range(lanes.count)]
                for k, part in walker.vectors(depth, [self.lanes]):
                    x = load_vector(left + k, part)
                    for number, total in enumerate(sums):
                        weights = load_vector(right + k + number * stride, part)
                        total.store(x.multiply_add(weights, total.load()))
                square = [total.load() for total in sums] + [zero] * (self.lanes - lanes.count)
                self._write(at, [[lane_sums(square)]], [lanes], None)

    def _may_stream(self, crowded: bool) -> bool:
        axes = self.nest.axes
        if len(axes) != 3 or axes[self.depth[0]].scaled or self.code.target.is_microcontroller:
            return False
        rows, columns, depth = (axes[n].extent for n in (*self.rows, *self.columns, *self.depth))
        large = crowded or depth * columns * self.item_bytes > _FAR_BYTES
        return large and rows <= _STREAMED_ROWS and depth > 2 * _STREAMED_DEPTH and columns >= 128

    def _stream(self, tiling: Tiling) -> None:
        """With few rows the time goes on fetching the right operand, so read it nearly in order.

        Each pass takes a few of its rows across many columns, and leaves the sums on the stack.
        """
        code, walker, [row_axis], [column_axis] = self.code, self.walker, self.rows, self.columns
        [columns], width = walker.whole(self.columns), tiling.vectors * self.lanes
        wide = min(_STREAMED_BYTES // self.item_bytes // width, -(-columns.most // width)) * width
        pitch = wide + CACHE_LINE // self.item_bytes
        stack = code.allocate(self.element, _STREAMED_ROWS * pitch)
        for start, lanes in walker.vectors(columns, [wide]):
            span = Span(column_axis, start, lanes.count, wide)
            for [block], first in walker.blocks(self.depth, _STREAMED_DEPTH):
                assert first is not None
                last = code.index(block.start + block.count) >= self.nest.size(self.depth)
                for at, vectors in self._strips([span], tiling):
                    panel = self.panels.in_place(at, vectors)
                    for corner, height in self._tiles(walker.whole(self.rows), tiling):
                        tile = stack + (corner[row_axis] * pitch + at[column_axis] - start)
                        sums = self._sums(at | corner, height, [block], panel)
                        rows = [tile + row * pitch for row in range(height)]
                        with code.when(first):
                            _keep(rows, sums)
                        with code.when(~first):
                            sums = [
                                [
                                    total + (row + n * self.lanes).load(self.lanes)
                                    for n, total in enumerate(totals)
                                ]
                                for row, totals in zip(rows, sums, strict=True)
                            ]
                            _keep(rows, sums)
                            with code.when(last):
                                self._write(at | corner, sums, vectors, None)

    def _prefetch_result(self, at: Position, height: int, vectors: int) -> None:
        """A wide result has left the cache by the time that the next block is added to it."""
        if self.nest.size(self.columns) < 256 or self.nest.stores[0].accumulates:
            return
        slot, row_axis = self.nest.stores[0].access, self.rows[-1]
        for row in range(height):
            start = self.elements.locate(slot, at | {row_axis: at[row_axis] + row})
            for column in range(vectors * self.lanes - 1, 0, -CACHE_LINE // self.item_bytes):
                (start + column).prefetch()

    def _next_block(
        self, at: Position, rows: list[Span], depth: list[Span], tiling: Tiling
    ) -> list[_Prefetcher]:
        """In a sum over the batch, both operands stream through; fetch their next rows early."""
        span, height = depth[0], self.nest.size(self.rows)
        if not self.nest.axes[span.axis].scaled or len(depth) > 1 or rows[-1].most < height:
            return []
        tiles = -(-height // tiling.heights[0]) * -(
            -self.nest.size(self.columns) // (tiling.vectors * self.lanes)
        )
        cursors = []
        for slot in (LEFT, RIGHT):
            pitch = self.nest.accesses[slot].strides[span.axis] * self.item_bytes
            lines = -(-pitch * span.most // CACHE_LINE // tiles)
            if 0 < lines <= 16 and not self.nest.accesses[slot].lookup:
                start = self.elements.locate(slot, at | {span.axis: span.start + span.most})
                cursors.append(_Prefetcher(self.code.variable(start.address), lines))
        return cursors

    def _strips(
        self, columns: list[Span], tiling: Tiling
    ) -> Iterator[tuple[Position, list[Lanes]]]:
        walker = self.walker
        *outer, last = columns
        for position in walker.grid(outer):
            for column, lanes in walker.vectors(last, [tiling.vectors * self.lanes]):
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
        self, at: Position, height: int, depth: list[Span], panel: Panel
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
            vectors = panel.load(k)
            for pointer, row_sums in zip(factors, sums, strict=True):
                factor = pointer.load().splat(self.lanes)
                for vector, total in zip(vectors, row_sums, strict=True):
                    total.store(factor.multiply_add(vector, total.load()))
        return [panel.in_order([total.load() for total in row_sums]) for row_sums in sums]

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


def _keep(rows: Sequence[Pointer], sums: Sequence[Sequence[Value]]) -> None:
    for row, totals in zip(rows, sums, strict=True):
        for number, total in enumerate(totals):
            row[number * total.kind.lanes] = total

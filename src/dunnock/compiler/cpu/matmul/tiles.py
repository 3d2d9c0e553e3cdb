"""The loops that every matmul shares, as in BLIS: cache blocks, panels and register tiles.

Float, bfloat16 and int8 products differ in their *micro-kernel*, which computes one tile's sums.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dunnock.compiler.cpu.kernels.elements import Elements, load_vector
from dunnock.compiler.cpu.kernels.iteration import Lanes, Position, Span, Walker
from dunnock.compiler.cpu.matmul.panels import Panel, Panels
from dunnock.compiler.cpu.matmul.tiling import Tiling
from dunnock.compiler.kernels import LEFT, Matmul, Role, Store
from dunnock.compiler.llvm.builder import INT32, FunctionBuilder, Pointer, Value, offset

WIDEST_WINDOW = 5  # A depthwise tile unrolls the taps of a window up to this wide.

Sums = list[list[Value]]  # A tile's results: for each row, its vectors.


class CacheBlock(NamedTuple):
    """Some rows and some of the depth, for all the columns. `first` is as in `Walker.blocks`."""

    at: Position
    rows: list[Span]
    depth: list[Span]
    first: Value | None


class Tile(NamedTuple):
    """`height` rows from `at`, by a panel's columns, summed over `depth`."""

    at: Position
    height: int
    depth: list[Span]
    panel: Panel


class Tiles:
    """`rows`, `columns` and `depth` are the numbers of the nest's axes in each role."""

    def __init__(
        self, code: FunctionBuilder, nest: Matmul, rows: Value, addresses: Sequence[Value]
    ) -> None:
        self.code, self.nest = code, nest
        self.rows, self.columns = nest.axes_of(Role.ROW), nest.axes_of(Role.COLUMN)
        self.depth = nest.axes_of(Role.REDUCED)
        self.walker = Walker(code, nest.axes, rows)
        self.elements = Elements(code, nest, addresses, self.columns[-1])
        self.panels = Panels(nest, self.elements, self.walker)
        self.lanes, self.element = self.panels.lanes, self.panels.element
        self.item_bytes = self.element.bits // 8
        self.row_axis = nest.axes[self.rows[-1]]
        self.vectors = -(-nest.axes[self.columns[-1]].extent // self.lanes)  # In a row of results.

    @property
    def is_matrix(self) -> bool:
        """Whether it is a plain matmul with a fixed matrix: one axis in each role."""
        plain = len(self.nest.axes) == 3 and not self.nest.is_depthwise
        return plain and not self.nest.axes[self.depth[0]].scaled

    def blocks(
        self, tiling: Tiling, most_rows: int, most_depth: int | None = None, multiple: int = 1
    ) -> Iterator[CacheBlock]:
        """The depth is cut at multiples of `multiple`, and not at all without `most_depth`."""
        walker = self.walker
        for at in walker.grid(walker.whole(self.nest.axes_of(Role.KEPT))):
            for rows, _ in walker.blocks(self.rows, most_rows, tiling.heights[0]):
                if most_depth is None:
                    yield CacheBlock(at, rows, walker.whole(self.depth), None)
                    continue
                for depth, first in walker.blocks(self.depth, most_depth, multiple):
                    yield CacheBlock(at, rows, depth, first)

    def multiply(
        self,
        block: CacheBlock,
        tiling: Tiling,
        micro_kernel: Callable[[Tile], Sums],
        pack: Callable[[Position, list[Span], Sequence[Lanes]], Panel] | None = None,
    ) -> None:
        """Compute and store a block's tiles. Without `pack`, the right operand is read in place."""
        for columns, vectors in self.strips(self.walker.whole(self.columns), tiling):
            at = block.at | columns
            panel = pack(at, block.depth, vectors) if pack else self.panels.in_place(at, vectors)
            for corner, height in self.corners(block.rows, tiling):
                sums = micro_kernel(Tile(at | corner, height, block.depth, panel))
                self.write(at | corner, sums, vectors, block.first)

    def strips(self, columns: list[Span], tiling: Tiling) -> Iterator[tuple[Position, list[Lanes]]]:
        """The first column of each panel, and its vectors."""
        walker = self.walker
        *outer, last = columns
        for position in walker.grid(outer):
            for column, lanes in walker.vectors(last, [tiling.vectors * self.lanes]):
                assert isinstance(lanes.count, int)
                counts = (min(rest, self.lanes) for rest in range(lanes.count, 0, -self.lanes))
                yield position | {last.axis: column}, [Lanes(self.lanes, n) for n in counts]

    def corners(self, rows: list[Span], tiling: Tiling) -> Iterator[tuple[Position, int]]:
        """The first row of each tile, and its height."""
        *outer, last = rows
        for position in self.walker.grid(outer):
            done = self.code.variable(0)
            for height in tiling.heights:

                def fits(height: int = height, done: Pointer = done) -> Value:
                    return tiling.takes(height, last.count - done.load())

                with self.code.loop(fits):
                    row = done.load()
                    yield position | {last.axis: last.start + row}, height
                    done.store(row + height)

    def accumulators(self, height: int, widths: Sequence[int]) -> list[list[Pointer]]:
        """Zeroed registers: for each row, a vector of each width."""
        element = self.element if self.element.is_float else INT32
        zeros = [self.code.literal(0, element.times(width)) for width in widths]
        return [[*map(self.code.variable, zeros)] for _ in range(height)]

    def sums(self, tile: Tile, each_step: Callable[[], None] = lambda: None) -> Sums:
        """The float micro-kernel: each step adds an outer product to the tile."""
        _, height, depth, panel = tile
        # Some processors run a 512-bit operation as two halves, so skip a half that is unused.
        wide = self.lanes * self.element.bits == 512 and self.code.target.has("avx512f")
        half = panel.live_half if wide else None
        widths = [*[self.lanes] * (len(panel.vectors) - 1), len(half) if half else self.lanes]
        sums = self.accumulators(height, widths)
        strides, moving = self.nest.accesses[LEFT].strides, self._ids_vary_with_depth
        starts = [] if moving else self.left_rows(tile)
        for k in self.walker.grid(depth, unroll=3):
            if moving:
                factors = self.left_rows(tile._replace(at=tile.at | k))
            else:
                along = offset(strides, k)
                factors = [start + along for start in starts]
            vectors = panel.load(k)
            vectors[-1] = vectors[-1].shuffle(half) if half else vectors[-1]
            each_step()
            for pointer, row_sums in zip(factors, sums, strict=True):
                factor = pointer.load().splat(self.lanes)
                for vector, total in zip(vectors, row_sums, strict=True):
                    if vector.kind != factor.kind:
                        factor = _lower_half(factor)
                    total.store(factor.multiply_add(vector, total.load()))
        totals = read(sums)
        for row in totals if half else ():
            row[-1] = row[-1].shuffle([*range(widths[-1])] * 2)
        return [*map(panel.in_order, totals)]

    def depthwise_sums(
        self,
        tile: Tile,
        multiply_add: Callable[[Value, Value, Value], Value] = Value.multiply_add,
        unroll: int = WIDEST_WINDOW,
    ) -> Sums:
        """The depthwise micro-kernel: each lane is a channel. Overlapping windows share loads."""
        at, vectors = tile.at, tile.panel.vectors
        sums = self.accumulators(tile.height, [self.lanes] * len(vectors))
        access, row_axis, column_axis = self.nest.accesses[LEFT], self.rows[-1], self.columns[-1]
        checked = access.lookup and access.lookup.limit is not None  # An id may be out of range.
        strided = access.strides[column_axis] != 1 or self.elements.is_scattered(LEFT)
        gathered = checked or strided or self._ids_vary_with_depth
        starts = self.left_rows(tile) if access.lookup else [self.elements.locate(LEFT, at)]
        loaded = {}

        def left(row: int, number: int, k: Position) -> Value:
            step = {row_axis: row, column_axis: number * self.lanes}
            if gathered:
                here = at | k | {axis: at[axis] + index for axis, index in step.items()}
                return self.elements.load(LEFT, here, vectors[number])
            start = starts[0]
            if access.lookup:  # Each row was looked up separately.
                start, step = starts[row], {column_axis: number * self.lanes}
            moving: Position = {n: index for n, index in k.items() if isinstance(index, Value)}
            fixed = offset(access.strides, {n: k[n] for n in k if n not in moving} | step)
            key = start, *moving.values(), number, fixed
            if key not in loaded:
                pointer = start + offset(access.strides, moving) + fixed
                loaded[key] = load_vector(pointer, vectors[number])
            return loaded[key]

        for k in self.walker.grid(tile.depth, unroll):
            factors = tile.panel.load(k)
            for row, row_sums in enumerate(sums):
                for number, (factor, total) in enumerate(zip(factors, row_sums, strict=True)):
                    total.store(multiply_add(left(row, number, k), factor, total.load()))
        return read(sums)

    @property
    def _ids_vary_with_depth(self) -> bool:
        """Whether gathered left rows must be looked up at each step, rather than once."""
        lookup = self.nest.accesses[LEFT].lookup
        return bool(lookup and any(self.nest.accesses[lookup.ids].strides[n] for n in self.depth))

    def left_rows(self, tile: Tile) -> list[Pointer]:
        """Where each of a tile's rows starts in the left operand."""
        at, access, axis = tile.at, self.nest.accesses[LEFT], self.rows[-1]
        if access.lookup and self.nest.accesses[access.lookup.ids].strides[axis]:
            rows = [at | {axis: at[axis] + row} for row in range(tile.height)]
            return [self.elements.locate(LEFT, row) for row in rows]
        first = self.elements.locate(LEFT, at)
        return [first + row * access.strides[axis] for row in range(tile.height)]

    def write(
        self, at: Position, sums: Sums, vectors: Sequence[Lanes], first: Value | None
    ) -> None:
        """Apply the epilogue and store a tile."""
        with self.elements.relative_to(at):
            for stores in self.elements.block_stores(self.nest.stores, first):
                for row, row_sums in enumerate(sums):
                    self._write_row({self.rows[-1]: row}, row_sums, vectors, stores)
                self.elements.leave_row()

    def _write_row(
        self, row: Position, sums: list[Value], vectors: Sequence[Lanes], stores: Sequence[Store]
    ) -> None:
        self.elements.enter_row(row)
        for number, (total, lanes) in enumerate(zip(sums, vectors, strict=True)):
            place = row | {self.columns[-1]: number * self.lanes}
            values = self.elements.compute(place, lanes, total)
            for store in stores:
                self.elements.write(store, place, lanes, values[store.term])


def read(accumulators: list[list[Pointer]]) -> Sums:
    return [[total.load() for total in row] for row in accumulators]


def _lower_half(vector: Value) -> Value:
    """Half of a register. The empty assembly stops LLVM from broadcasting its value again."""
    opaque = vector.code.emit(vector.kind, f'call {vector.kind} asm "", "=v,0"({vector})')
    return opaque.shuffle(range(vector.kind.lanes // 2))

"""A matmul's register tiles: where they lie, their accumulators, and their epilogue."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from dunnock.compiler.cpu.kernels.elements import Elements, load_vector
from dunnock.compiler.cpu.kernels.iteration import Lanes, Position, Span, Walker
from dunnock.compiler.cpu.matmul.panels import Panel, Panels
from dunnock.compiler.cpu.matmul.tiling import Tiling
from dunnock.compiler.kernels import LEFT, Matmul, Role, Store
from dunnock.compiler.llvm.builder import FunctionBuilder, Pointer, Value, offset

WIDEST_WINDOW = 5  # Of those whose row a channelwise tile takes in one pass.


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

    @property
    def is_matrix(self) -> bool:
        """Whether it is a plain matmul with a fixed matrix: one axis in each role."""
        plain = len(self.nest.axes) == 3 and not self.panels.channelwise
        return plain and not self.nest.axes[self.depth[0]].scaled

    def strips(self, columns: list[Span], tiling: Tiling) -> Iterator[tuple[Position, list[Lanes]]]:
        walker = self.walker
        *outer, last = columns
        for position in walker.grid(outer):
            for column, lanes in walker.vectors(last, [tiling.vectors * self.lanes]):
                assert isinstance(lanes.count, int)
                counts = (min(rest, self.lanes) for rest in range(lanes.count, 0, -self.lanes))
                yield position | {last.axis: column}, [Lanes(self.lanes, n) for n in counts]

    def corners(self, rows: list[Span], tiling: Tiling) -> Iterator[tuple[Position, int]]:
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

    def sums(
        self,
        at: Position,
        height: int,
        depth: list[Span],
        panel: Panel,
        each_step: Callable[[], None] = lambda: None,
    ) -> list[list[Value]]:
        # Some processors take a 512-bit vector as two halves, so an empty half is worth dropping.
        wide = self.lanes * self.element.bits == 512 and self.code.target.has("avx512f")
        half = panel.live_half if wide else None
        widths = [*[self.lanes] * (len(panel.vectors) - 1), len(half) if half else self.lanes]
        zeros = [self.code.literal(0, self.element.times(width)) for width in widths]
        sums = [[*map(self.code.variable, zeros)] for _ in range(height)]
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
            vectors[-1] = vectors[-1].shuffle(half) if half else vectors[-1]
            each_step()
            for pointer, row_sums in zip(factors, sums, strict=True):
                factor = pointer.load().splat(self.lanes)
                for vector, total in zip(vectors, row_sums, strict=True):
                    if vector.kind != factor.kind:
                        factor = _lower_half(factor)
                    total.store(factor.multiply_add(vector, total.load()))
        totals = [[total.load() for total in row_sums] for row_sums in sums]
        for row in totals if half else ():
            row[-1] = row[-1].shuffle([*range(widths[-1])] * 2)
        return [*map(panel.in_order, totals)]

    def channel_sums(
        self, at: Position, height: int, depth: list[Span], panel: Panel, vectors: Sequence[Lanes]
    ) -> list[list[Value]]:
        """Sums of vectors of both operands. Neighbouring windows share the vectors they load."""
        zero = self.code.literal(0, self.element.times(self.lanes))
        sums = [[self.code.variable(zero) for _ in vectors] for _ in range(height)]
        access, row_axis, column_axis = self.nest.accesses[LEFT], self.rows[-1], self.columns[-1]
        plain = not access.lookup and access.strides[column_axis] == 1
        first, loaded = self.elements.locate(LEFT, at), {}

        def left(row: int, number: int, k: Position) -> Value:
            step = {row_axis: row, column_axis: number * self.lanes}
            if not plain:
                here = at | k | {axis: at[axis] + index for axis, index in step.items()}
                return self.elements.load(LEFT, here, vectors[number])
            moving: Position = {n: index for n, index in k.items() if isinstance(index, Value)}
            fixed = offset(access.strides, {n: k[n] for n in k if n not in moving} | step)
            key = *moving.values(), number, fixed
            if key not in loaded:
                pointer = first + offset(access.strides, moving) + fixed
                loaded[key] = load_vector(pointer, vectors[number])
            return loaded[key]

        for k in self.walker.grid(depth, unroll=WIDEST_WINDOW):
            factors = panel.load(k)
            for row, row_sums in enumerate(sums):
                for number, (factor, total) in enumerate(zip(factors, row_sums, strict=True)):
                    total.store(left(row, number, k).multiply_add(factor, total.load()))
        return [[total.load() for total in row_sums] for row_sums in sums]

    def _left_rows(self, rows: Sequence[Position]) -> list[Pointer]:
        access = self.nest.accesses[LEFT]
        if access.lookup and self.nest.accesses[access.lookup.ids].strides[self.rows[-1]]:
            return [self.elements.locate(LEFT, row) for row in rows]
        first = self.elements.locate(LEFT, rows[0])
        return [first + number * access.strides[self.rows[-1]] for number in range(len(rows))]

    def write(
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


def _lower_half(vector: Value) -> Value:
    """Half of a register. The empty assembly stops LLVM from broadcasting its value again."""
    opaque = vector.code.emit(vector.kind, f'call {vector.kind} asm "", "=v,0"({vector})')
    return opaque.shuffle(range(vector.kind.lanes // 2))

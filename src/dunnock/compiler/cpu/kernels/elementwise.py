"""The row loop: fused elementwise work, reductions, gathers and scatters.

Vectors run along the last axis. A vector several registers wide is how a loop is unrolled: LLVM
splits it into independent instructions.
"""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.compiler.cpu.kernels.elements import Elements, reduce_lanes
from dunnock.compiler.cpu.kernels.iteration import Lanes, Position, Span, Walker
from dunnock.compiler.cpu.kernels.short_rows import JoinedRows, rows_per_vector
from dunnock.compiler.cpu.kernels.transpose import emit_transpose, is_transpose
from dunnock.compiler.kernels import Map, Role, Store, identity
from dunnock.compiler.llvm.builder import STORED, FunctionBuilder, Pointer, Value
from dunnock.compiler.llvm.functions import FUNCTIONS, combine

# A float32 sum stays accurate when it is added up in blocks of about this many terms.
_BLOCK = 128
# With more columns than lanes, each vector is summed over this many rows, which stay cached.
_STRIP_BLOCK = 32


def emit_loop(code: FunctionBuilder, nest: Map, rows: Value, addresses: Sequence[Value]) -> None:
    # 64-bit ids take two registers, rather than halving the width of the whole loop.
    dtypes = {term.dtype for term in nest.terms} - {"int64"} or {"int64"}
    lanes = min(map(code.target.lanes, dtypes))
    if (count := rows_per_vector(nest, lanes)) > 1:
        width = count * nest.axes[-1].extent
        _Loop(JoinedRows(code, nest, addresses, count), rows, [width], unroll=1).emit()
        return
    if is_transpose(nest):
        emit_transpose(code, nest, rows, addresses)
        return

    elements, axis = Elements(code, nest, addresses, len(nest.axes) - 1), nest.axes[-1]
    scattered = any(map(elements.is_scattered, range(len(nest.accesses))))
    light = nest.term_cost <= 12 and len(nest.reductions) <= 2
    registers = 1 if scattered else 4 if light else 2
    while not axis.scaled and registers > 1 and registers * lanes > axis.extent:
        registers //= 2
    widths = list(dict.fromkeys([registers * lanes, lanes]))
    _Loop(elements, rows, widths, unroll=4 if light and not scattered else 1).emit()


class _Loop:
    """Covers the last axis with vectors of `widths` lanes. A sum of rows unrolls up to `unroll`."""

    def __init__(self, elements: Elements, rows: Value, widths: Sequence[int], unroll: int) -> None:
        self.elements, self.widths, self.unroll = elements, widths, unroll
        self.code, self.nest, self.last = elements.code, elements.nest, elements.axis
        self.reductions = self.nest.reductions
        self.walker = Walker(self.code, self.nest.axes, rows)
        [self.row] = self.walker.whole([self.last])

    def emit(self) -> None:
        walker, reduced = self.walker, self.nest.axes_of(Role.REDUCED)
        outer = [number for number in range(self.last) if number not in reduced]
        for position in walker.grid(walker.whole(outer)):
            if not reduced:
                self._row(position, self.row, {})
            elif self.last in reduced:
                for block, first in walker.blocks(reduced, _BLOCK * self.widths[0], self.widths[0]):
                    self._reduce_rows(position, block, first)
            else:
                one_strip = self.nest.axes[-1].extent <= self.widths[0]
                for block, first in walker.blocks(reduced, _BLOCK if one_strip else _STRIP_BLOCK):
                    self._reduce_columns(position, block, first)

    def _reduce_rows(self, position: Position, block: list[Span], first: Value | None) -> None:
        """The vector axis is among those reduced, so the lanes are combined at the end."""
        totals = {width: self._new_totals(width) for width in self.widths}
        for inner in self.walker.grid(block[:-1]):
            self._row(position | inner, block[-1], totals)
        for number, store in enumerate(self.reductions):
            assert store.combine
            join = FUNCTIONS[store.combine]
            vector, *narrower = (totals[width][number].load() for width in self.widths)
            for rest in narrower:
                vector = join(reduce_lanes(join, vector, rest.kind.lanes), rest)
            vector = reduce_lanes(join, vector, 1)
            for [each] in self.elements.block_stores([store], first):
                self.elements.write(each, position, Lanes(1, 1), vector)

    def _reduce_columns(self, position: Position, block: list[Span], first: Value | None) -> None:
        cut = [span for span in block if isinstance(span.start, Value)]
        if cut and self.nest.axes[-1].extent > self.widths[0]:  # Strided, so prefetch it.
            self.elements.ahead = {cut[-1].axis: cut[-1].most}
        for column, lanes in self.walker.vectors(self.row, self.widths):
            at = position | {self.last: column}
            totals = self._new_totals(lanes.width)
            for inner in self.walker.grid(block, self.unroll):
                self._vector(at | inner, lanes, totals)
            for store, total in zip(self.reductions, totals, strict=True):
                value = total.load()
                for [each] in self.elements.block_stores([store], first):
                    self.elements.write(each, at, lanes, value)

    def _row(self, position: Position, span: Span, totals: dict[int, list[Pointer]]) -> None:
        axis = self.nest.axes[-1]
        if axis.extent and not axis.scaled:  # An empty row has no gather index to load.
            self.elements.enter_row(position)
        if axis.extent:
            self.elements.hoist(position)
        for column, lanes in self.walker.vectors(span, self.widths):
            self._vector(position | {self.last: column}, lanes, totals.get(lanes.width, []))

    def _vector(self, position: Position, lanes: Lanes, totals: list[Pointer]) -> None:
        values = self.elements.compute(position, lanes)
        for store in self.nest.stores:
            if store not in self.reductions:
                self.elements.write(store, position, lanes, values[store.term])
        for store, total in zip(self.reductions, totals, strict=True):
            assert store.combine
            value = values[store.term]
            if not lanes.is_full:
                value = lanes.mask(self.code).select(value, self._identity(store))
            total.store(combine(store.combine, total.load(), value))

    def _new_totals(self, width: int) -> list[Pointer]:
        kinds = (STORED[self.nest.terms[s.term].dtype].times(width) for s in self.reductions)
        starts = map(self.code.literal, map(self._identity, self.reductions), kinds)
        return [self.code.variable(start) for start in starts]

    def _identity(self, store: Store) -> float:
        assert store.combine
        return identity(store.combine, self.nest.terms[store.term].dtype)

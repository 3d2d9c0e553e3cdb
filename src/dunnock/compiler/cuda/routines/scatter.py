"""Scatters with many ids, without atomics: one warp owns each row, and adds its values in order.

Every warp reads all the ids, 32 at a time, and picks out its own. Its lanes are the row's columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dunnock.compiler.cuda.builder import GpuBuilder
from dunnock.compiler.cuda.gpu import WARP, WARPS
from dunnock.compiler.cuda.indices import Space, Span, ceil_divide, div_mod, minimum
from dunnock.compiler.cuda.routines.elements import ONE, Elements
from dunnock.compiler.cuda.routines.routine import Routine
from dunnock.compiler.cuda.routines.row_loop import clashing_axes
from dunnock.compiler.kernels import Lookup, Map, identity
from dunnock.compiler.llvm.builder import STORED, Index, Value
from dunnock.compiler.llvm.functions import combine

_AT_ONCE = 4  # Values that are loaded before any is added, so that their latencies overlap.


@dataclass(frozen=True)
class Scatter(Routine[Map]):
    """Its one store accumulates. Row `id` of the table belongs to the warp `id % owners`."""

    owners: int

    @property
    def _lookup(self) -> Lookup:
        lookup = self.kernel.accesses[self.kernel.stores[0].access].lookup
        assert lookup
        return lookup

    def spaces(self) -> list[Space]:
        """The separate tables, the ids of each, and the columns of a row."""
        nest, clashing = self.kernel, clashing_axes(self.kernel)
        others = [number for number in range(len(nest.axes)) if number not in clashing]
        strides = nest.accesses[self._lookup.ids].strides
        tables = [number for number in others if strides[number] or nest.axes[number].scaled]
        columns = (number for number in others if number not in tables)
        return [Space.of(nest, numbers) for numbers in (tables, clashing, columns)]

    def warps(self, rows: Any) -> Any:
        tables, _, columns = self.spaces()
        return tables.size(rows) * (ceil_divide(columns.per_row, WARP) * self.owners)

    def tiles(self, rows: Any) -> Any:
        return ceil_divide(self.warps(rows), WARPS)

    def emit(
        self, code: GpuBuilder, addresses: Sequence[Value], rows: Index, tile: Index, span: Span
    ) -> None:
        warp, lane = div_mod(code.thread, WARP)
        warp += tile * WARPS
        with code.when(warp < self.warps(rows)):
            self._own_rows(Elements(code, self.kernel, self.aligned, addresses), rows, warp, lane)

    def _own_rows(self, elements: Elements, rows: Index, warp: Value, lane: Value) -> None:
        """A run of equal ids, as in a sum over time, is added up in a register."""
        code, [store], lookup = elements.code, self.kernel.stores, self._lookup
        (tables, ids, columns), how = self.spaces(), str(store.combine)
        rest, owner = div_mod(warp, self.owners)
        table, strip = div_mod(rest, ceil_divide(columns.per_row, WARP))
        column, count = lane + strip * WARP, code.index(ids.size(rows))
        at = tables.position(table) | columns.position(minimum(column, columns.per_row - 1))
        dtype = self.kernel.terms[store.term].dtype
        blank = code.literal(identity(how, dtype), STORED[dtype])
        row, total = code.variable(-1), code.variable(blank)

        def flush() -> None:
            with code.when((row.load() >= 0) & (column < columns.per_row)):
                cell = elements.without_id(store.access, at)
                cell += row.load().convert("i64") * lookup.stride
                cell.store(combine(how, cell.load(), total.load()))

        for first in code.range(0, count, WARP):
            [id_] = elements.read(lookup.ids, at | ids.position(minimum(lane + first, count - 1)))
            in_bounds = lane + first < count
            in_bounds = in_bounds if lookup.limit is None else in_bounds & id_.within(lookup.limit)
            id_ = id_.convert("i32")
            ours = code.index(div_mod(id_, self.owners)[1]).equals(owner)
            matches = code.variable(code.ballot(in_bounds & ours))
            with code.loop(lambda: ~matches.load().equals(0)):  # noqa: B023
                found = []
                for _ in range(_AT_ONCE):
                    bits = matches.load()
                    matches.store(bits & (bits - 1))
                    exists = ~bits.equals(0)
                    place = exists.select(((bits & -bits) - 1).intrinsic("ctpop"), 0)
                    [value] = elements.compute(at | ids.position(first + place), ONE)[store.term]
                    found.append((exists, code.shuffle("idx", id_, place), value))
                for exists, its_row, value in found:
                    with code.when(exists & ~its_row.equals(row.load())):
                        flush()
                        row.store(its_row)
                        total.store(blank)
                    total.store(combine(how, total.load(), exists.select(value, blank)))
        flush()

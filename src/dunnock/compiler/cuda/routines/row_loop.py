"""The row loop: elementwise work, gathers and reductions, and products with short sums.

for each kept index, `across` threads side by side:
    for each reduced index, `along` threads side by side:
        terms and stores
    combine the `along` totals
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dunnock.compiler.cuda.block import VECTOR, Block
from dunnock.compiler.cuda.gpu import THREADS, WARP
from dunnock.compiler.cuda.indices import (
    Space,
    Span,
    ceil_divide,
    divided,
    power_above,
)
from dunnock.compiler.cuda.routines.elements import (
    ONE,
    Elements,
    Lanes,
    Totals,
    is_vector,
    kept_and_reduced,
)
from dunnock.compiler.cuda.routines.routine import Routine
from dunnock.compiler.kernels import Map, Matmul, Nest, Role
from dunnock.compiler.llvm.builder import Index, Value

_MOST_UNROLLED = 9  # The taps of the usual window.
_LOADS_IN_FLIGHT = 8
_SECTOR = 8  # So many neighbouring floats come from memory together.


@dataclass(frozen=True)
class RowLoop(Routine[Map | Matmul]):
    """`typical` is the usual number of kept indices that a block has, and of reduced ones.

    It is cut along the kept axes, unless it `cuts_sum`: then each tile is one pass of those.
    """

    typical: tuple[int, int]
    cuts_sum: bool = False
    in_vectors: bool = True

    @property
    def cut(self) -> Space:
        return kept_and_reduced(self.kernel)[self.cuts_sum]

    def spaces(self) -> list[Space]:
        return list(kept_and_reduced(self.kernel))

    def tiles(self, rows: Any) -> Any:
        kept, _ = kept_and_reduced(self.kernel)
        return ceil_divide(kept.size(rows), self.one_pass[0]) if self.cuts_sum else 1

    def rounds(self, rows: int) -> float:
        """A few threads take a part of a round, since other warps can work meanwhile."""
        whole = self.in_spans(self.cut.size(rows))
        kept, reduced = (space.size(rows) for space in self.spaces())
        depth = self.kernel.size(self.kernel.axes_of(Role.REDUCED))
        terms = ceil_divide(reduced, whole.one_pass[1]) * (
            depth if isinstance(self.kernel, Matmul) else 1
        )
        return max(kept / whole.one_pass[0], WARP / THREADS) * ceil_divide(terms, _LOADS_IN_FLIGHT)

    def in_spans(self, indices: int) -> RowLoop:
        kept, reduced = self.typical
        whole_vectors = indices % VECTOR == 0 or self.cuts_sum != self._runs_along_sum
        typical = (kept, indices) if self.cuts_sum else (indices, reduced)
        return dataclasses.replace(self, typical=typical, in_vectors=whole_vectors)

    @property
    def _runs_along_sum(self) -> bool:
        """Whether neighbours in memory lie along the reduced axes, and so the threads do."""
        kept, reduced = kept_and_reduced(self.kernel)
        if kept.last is None or reduced.last is None or self._is_in_order:
            return kept.last is None and not self._is_in_order
        strides = [(x.strides[kept.last], x.strides[reduced.last]) for x in self.kernel.accesses]
        # An access that moves along both is the one with the most bytes.
        weights = [4 if all(pair) else 1 for pair in strides]
        scores = [
            sum(w for w, pair in zip(weights, strides, strict=True) if abs(pair[side]) == 1)
            for side in (0, 1)
        ]
        return scores[1] > scores[0]

    @property
    def _is_in_order(self) -> bool:
        """A scatter's reduced axes are those of its ids, which one thread must take in turn."""
        return bool(clashing_axes(self.kernel))

    @property
    def _lanes(self) -> Lanes:
        nest, space = self.kernel, kept_and_reduced(self.kernel)[self._runs_along_sum]
        enough = self.typical[0] * self.typical[1] >= VECTOR * THREADS
        if not (self.in_vectors and enough and space.divides_into(VECTOR)):
            return ONE
        slots = range(len(nest.accesses))
        pays = any(is_vector(nest, self.aligned, slot, space.last) for slot in slots)
        return Lanes(space.last, VECTOR) if pays else ONE

    @property
    def _along(self) -> int:
        """The threads that share one sum: those that the kept indices leave idle, if it is long."""
        (kept, reduced), lanes = self.typical, self._lanes.count
        if self._runs_along_sum:
            return min(power_above(reduced // lanes), max(THREADS // power_above(kept), WARP))
        if reduced <= _MOST_UNROLLED or self._is_in_order:
            return 1
        across = min(power_above(kept // lanes), WARP if self.cuts_sum else THREADS)
        return min(power_above(reduced), THREADS // across)

    @property
    def one_pass(self) -> tuple[int, int]:
        """The kept indices, and the reduced ones, that the threads of a block take at once."""
        lanes, along = self._lanes.count, self._along
        if self._runs_along_sum:
            return THREADS // along, along * lanes
        return THREADS // along * lanes, along

    @property
    def fewest_kept(self) -> int:
        """With fewer in a block, its threads would read parts of sectors."""
        return 1 if self._runs_along_sum else _SECTOR

    def emit(
        self, code: Block, addresses: Sequence[Value], rows: Index, tile: Index, span: Span
    ) -> None:
        elements = Elements(code, self.kernel, self.aligned, addresses)
        kept, reduced = kept_and_reduced(self.kernel)
        lanes, along, (kept_step, reduced_step) = self._lanes, self._along, self.one_pass
        if self._runs_along_sum:
            (column, place), spacing, result_lanes = divided(code.thread, along), 1, ONE
            place *= lanes.count
        else:
            spacing, result_lanes = THREADS // along, lanes
            place, column = divided(code.thread, spacing) if along > 1 else (0, code.thread)
            column *= lanes.count
        if self.cuts_sum:
            results, terms = Span(tile * kept_step, kept.size(rows)), span
            firsts = iter([results.start])
        else:
            results, terms = span, reduced.whole(rows)
            firsts = code.range(*results, kept_step)

        for first in firsts:
            index = code.index(first + column)
            at, real = kept.position(index), index < results.stop
            totals = Totals(elements, result_lanes)
            with code.when(real):
                unroll = 1 if isinstance(self.kernel, Matmul) else _MOST_UNROLLED // lanes.count
                for k in code.range(terms.start + place, terms.stop, reduced_step, unroll=unroll):
                    here = at | reduced.position(k)
                    elements.run(here, lanes, totals, self._products(elements, here, lanes))
            totals.finish(at, real & code.index(place).equals(0), along, spacing)

    def _products(self, elements: Elements, at: dict[int, Index], lanes: Lanes) -> list[Value]:
        multiplies = isinstance(self.kernel, Matmul)
        return elements.dot_products(at, lanes, _MOST_UNROLLED) if multiplies else []


def clashing_axes(nest: Nest) -> list[int]:
    """The axes along which two of a scatter's values may go to one address."""
    tables = [nest.accesses[store.access] for store in nest.stores if store.accumulates]
    return [
        number
        for number in Space.of(nest, range(len(nest.axes))).numbers
        if any(table.lookup and not table.strides[number] for table in tables)
    ]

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

from dunnock.compiler.cuda.builder import VECTOR, GpuBuilder
from dunnock.compiler.cuda.gpu import THREADS, WARP
from dunnock.compiler.cuda.indices import Space, Span, ceil_divide, ceil_pow2, div_mod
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

_MOST_UNROLLED = 9  # The taps of a 3 x 3 window.
_LOADS_IN_FLIGHT = 8
_SECTOR = 8  # The floats in one 32-byte memory sector.


@dataclass(frozen=True)
class RowLoop(Routine[Map | Matmul]):
    """`typical` is the expected number of kept indices in a block, and of reduced ones.

    Thread blocks divide the kept axes or, with `split_k`, the reduced ones. Then a tile is as many
    kept indices as a block takes in one pass.
    """

    typical: tuple[int, int]
    split_k: bool = False
    in_vectors: bool = True

    @property
    def cut(self) -> Space:
        return kept_and_reduced(self.kernel)[self.split_k]

    def spaces(self) -> list[Space]:
        return list(kept_and_reduced(self.kernel))

    def tiles(self, rows: Any) -> Any:
        kept, _ = kept_and_reduced(self.kernel)
        return ceil_divide(kept.size(rows), self.one_pass[0]) if self.split_k else 1

    def round_trips(self, rows: int) -> float:
        """Work for only a few warps counts as a fraction, since the others can overlap it."""
        whole = self.in_spans(self.cut.size(rows))
        kept, reduced = (space.size(rows) for space in self.spaces())
        depth = self.kernel.size(self.kernel.axes_of(Role.REDUCED))
        terms = ceil_divide(reduced, whole.one_pass[1]) * (
            depth if isinstance(self.kernel, Matmul) else 1
        )
        return max(kept / whole.one_pass[0], WARP / THREADS) * ceil_divide(terms, _LOADS_IN_FLIGHT)

    def in_spans(self, indices: int) -> RowLoop:
        kept, reduced = self.typical
        # A span's ends can cut a vector only if vectors run along the axes that blocks divide.
        whole_vectors = indices % VECTOR == 0 or self.split_k != self._runs_along_sum
        typical = (kept, indices) if self.split_k else (indices, reduced)
        return dataclasses.replace(self, typical=typical, in_vectors=whole_vectors)

    @property
    def _runs_along_sum(self) -> bool:
        """Whether coalesced access needs adjacent threads on the reduced axes, not the kept."""
        kept, reduced = kept_and_reduced(self.kernel)
        if kept.last is None or reduced.last is None or self._is_in_order:
            return kept.last is None and not self._is_in_order
        strides = [(x.strides[kept.last], x.strides[reduced.last]) for x in self.kernel.accesses]
        # An access that varies along both axes moves the most bytes, so it counts for more.
        weights = [4 if all(pair) else 1 for pair in strides]
        scores = [
            sum(w for w, pair in zip(weights, strides, strict=True) if abs(pair[side]) == 1)
            for side in (0, 1)
        ]
        return scores[1] > scores[0]

    @property
    def _is_in_order(self) -> bool:
        """Whether it is a scatter, whose ids one thread must take serially."""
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
        """How many threads share one sum. A long sum gets those that the kept axes leave idle."""
        (kept, reduced), lanes = self.typical, self._lanes.count
        if self._runs_along_sum:
            return min(ceil_pow2(reduced // lanes), max(THREADS // ceil_pow2(kept), WARP))
        if reduced <= _MOST_UNROLLED or self._is_in_order:
            return 1
        across = min(ceil_pow2(kept // lanes), WARP if self.split_k else THREADS)
        return min(ceil_pow2(reduced), THREADS // across)

    @property
    def one_pass(self) -> tuple[int, int]:
        """The kept indices, and the reduced ones, that the threads of a block take at once."""
        lanes, along = self._lanes.count, self._along
        if self._runs_along_sum:
            return THREADS // along, along * lanes
        return THREADS // along * lanes, along

    @property
    def fewest_kept(self) -> int:
        """The fewest kept indices for a block. With fewer, it would read partial sectors."""
        return 1 if self._runs_along_sum else _SECTOR

    def emit(
        self, code: GpuBuilder, addresses: Sequence[Value], rows: Index, tile: Index, span: Span
    ) -> None:
        elements = Elements(code, self.kernel, self.aligned, addresses)
        kept, reduced = kept_and_reduced(self.kernel)
        lanes, along, (kept_step, reduced_step) = self._lanes, self._along, self.one_pass
        if self._runs_along_sum:
            (column, place), spacing, result_lanes = div_mod(code.thread, along), 1, ONE
            place *= lanes.count
        else:
            spacing, result_lanes = THREADS // along, lanes
            place, column = div_mod(code.thread, spacing) if along > 1 else (0, code.thread)
            column *= lanes.count
        if self.split_k:
            results, terms = Span(tile * kept_step, kept.size(rows)), span
            firsts = iter([results.start])
        else:
            results, terms = span, reduced.whole(rows)
            firsts = code.range(*results, kept_step)

        for first in firsts:
            index = code.index(first + column)
            at, in_bounds = kept.position(index), index < results.stop
            totals = Totals(elements, result_lanes)
            with code.when(in_bounds):
                unroll = 1 if isinstance(self.kernel, Matmul) else _MOST_UNROLLED // lanes.count
                for k in code.range(terms.start + place, terms.stop, reduced_step, unroll=unroll):
                    here = at | reduced.position(k)
                    elements.run(here, lanes, totals, self._products(elements, here, lanes))
            totals.finish(at, in_bounds & code.index(place).equals(0), along, spacing)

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

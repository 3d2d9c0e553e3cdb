"""A time loop's vector-matrix product, with its weights kept on chip as in a persistent RNN.

Each column's dot product is split among `parts` adjacent threads. A thread keeps as many of its
weights as it may in registers, the next in shared memory, and reads the rest from the L2 cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from dunnock.compiler.cuda.builder import VECTOR, GpuBuilder
from dunnock.compiler.cuda.gpu import THREADS, WARP
from dunnock.compiler.cuda.indices import Space, ceil_divide, div_mod, minimum
from dunnock.compiler.cuda.routines.elements import (
    ONE,
    Elements,
    Lanes,
    Totals,
    is_vector,
    multiply_add,
    sum_kind,
)
from dunnock.compiler.cuda.routines.matmul import spaces_of
from dunnock.compiler.kernels import LEFT, RIGHT, Matmul
from dunnock.compiler.llvm.builder import Value
from dunnock.graph.lazy import cached_property

_LOAD_COST, _SHUFFLE_COST = 4, 8  # In multiply-adds.
Weights = Callable[[], list[Value]]  # Gives `VECTOR` weights that are consecutive along the depth.


def is_row_times_matrix(nest: Matmul) -> bool:
    products, rows, columns, _ = spaces_of(nest)
    plain = not (nest.accesses[LEFT].lookup or nest.accesses[RIGHT].lookup or nest.reductions)
    return plain and not products.numbers and not rows.numbers and bool(columns.numbers)


@dataclass(frozen=True)
class PersistentMatvec:
    """`in_registers` and `in_shared` count how many of a thread's `vectors` of weights go there."""

    kernel: Matmul
    aligned: frozenset[int]
    in_registers: int = 0
    in_shared: int = 0

    @property
    def _columns(self) -> Space:
        return spaces_of(self.kernel)[2]

    @property
    def _depth(self) -> Space:
        return spaces_of(self.kernel)[3]

    def _counts(self, parts: int) -> tuple[int, int]:
        """The columns that a thread has, and the vectors of weights in each."""
        columns = ceil_divide(self._columns.per_row * parts, THREADS)
        return columns, ceil_divide(self._depth.per_row, VECTOR * parts)

    @cached_property
    def _parts(self) -> int:
        def cost(parts: int) -> int:
            columns, vectors = self._counts(parts)
            shuffles = columns * (parts.bit_length() - 1)
            return vectors * (columns * VECTOR + _LOAD_COST) + shuffles * _SHUFFLE_COST

        return min((2**n for n in range(WARP.bit_length())), key=cost)

    @property
    def vectors(self) -> int:
        columns, vectors = self._counts(self._parts)
        return columns * vectors

    @property
    def vector_bytes(self) -> int:
        return VECTOR * sum_kind(self.kernel).bits // 8

    def _own(self, code: GpuBuilder) -> tuple[Value, list[Value], list[Value]]:
        """This thread's part, its columns, and the depth at which each of its vectors begins."""
        parts, (columns, vectors) = self._parts, self._counts(self._parts)
        column, part = map(code.index, div_mod(code.thread, parts))
        starts = [part * VECTOR + n * VECTOR * parts for n in range(vectors)]
        return part, [column + n * (THREADS // parts) for n in range(columns)], starts

    def _read(self, elements: Elements, slot: int, column: Value, start: Value) -> list[Value]:
        """A vector of an operand along the depth, with zeros past its end."""
        depth, last = self._depth, self._depth.per_row - 1
        at = self._columns.position(minimum(column, self._columns.per_row - 1)) if slot else {}
        whole = depth.per_row % (VECTOR * self._parts) == 0
        if depth.divides_into(VECTOR) and is_vector(self.kernel, self.aligned, slot, depth.last):
            first = start if whole else minimum(start, last + 1 - VECTOR)
            values = elements.read(slot, at | depth.position(first), Lanes(depth.last, VECTOR))
        else:
            indices = (start + n if whole else minimum(start + n, last) for n in range(VECTOR))
            values = [elements.read(slot, at | depth.position(k))[0] for k in indices]
        values = [elements.factor(slot, value) for value in values]
        return values if whole else [(start + n <= last).select(x, 0) for n, x in enumerate(values)]

    def load_weights(self, code: GpuBuilder, addresses: Sequence[Value]) -> list[Weights]:
        """Before the loop: load this thread's weights into registers and shared memory."""
        return list(self._placed(Elements(code, self.kernel, self.aligned, addresses)))

    def _placed(self, elements: Elements) -> Iterator[Weights]:
        code, (_, columns, starts) = elements.code, self._own(elements.code)
        shared = code.shared(sum_kind(self.kernel), self.in_shared * VECTOR * THREADS)
        shared += code.thread * VECTOR
        for number, place in enumerate((column, start) for start in starts for column in columns):
            read = functools.partial(self._read, elements, RIGHT, *place)
            if number < self.in_registers:
                yield read().copy
            elif number < self.in_registers + self.in_shared:
                cell = shared + (number - self.in_registers) * VECTOR * THREADS
                code.store_vector(cell, read())
                yield functools.partial(code.load_vector, cell, VECTOR)
            else:
                yield read

    def emit(
        self, code: GpuBuilder, addresses: Sequence[Value], weights: Sequence[Weights]
    ) -> None:
        elements, parts = Elements(code, self.kernel, self.aligned, addresses), self._parts
        (part, columns, starts), remaining = self._own(code), iter(weights)
        # With few columns, each gets several accumulators, to hide the latency of an FMA.
        ways = max(VECTOR // len(columns), 1)
        sums = [[code.literal(0, sum_kind(self.kernel))] * ways for _ in columns]
        for start in starts:
            row = self._read(elements, LEFT, start, start)
            for own in sums:
                for n, (x, weight) in enumerate(zip(row, next(remaining)(), strict=True)):
                    own[n % ways] = multiply_add(x, weight, own[n % ways])
        totals = code.reduce([("add", sum(own[1:], own[0])) for own in sums], parts, 1)
        # All of a column's threads now have its sum, so each finishes a different column.
        for first in range(0, len(columns), parts):
            column, total = columns[first], totals[first]
            count = min(parts, len(columns) - first)
            for n in range(1, count):
                column = part.equals(n).select(columns[first + n], column)
                total = part.equals(n).select(totals[first + n], total)
            with code.when((part < count) & (column < self._columns.per_row)):
                elements.run(self._columns.position(column), ONE, Totals(elements, ONE), [total])

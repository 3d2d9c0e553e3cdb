"""Triangular solves, Cholesky and LU, on one matrix after another.

Each works in place on the result, by subtracting multiples of one row from another, so vectors
always run along a row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dunnock.compiler.cpu.kernels.elements import load_vector, store_vector
from dunnock.compiler.cpu.kernels.iteration import Lanes, Walker
from dunnock.compiler.kernels import Elimination
from dunnock.compiler.llvm.builder import STORED, FunctionBuilder, Index, Pointer, Value, offset

_STRIP_REGISTERS = 8  # Enough independent sums to hide the latency of a multiply-add.


class _Matrix(NamedTuple):
    start: Pointer
    down: int
    across: int

    def at(self, row: Index, column: Index) -> Pointer:
        return self.start + (row * self.down + column * self.across)


def emit_elimination(
    code: FunctionBuilder, kernel: Elimination, rows: Value, addresses: Sequence[Value]
) -> None:
    walker = Walker(code, kernel.axes, rows)
    for position in walker.grid(walker.whole(range(len(kernel.axes)))):
        *operands, result = (
            _Matrix(Pointer(address, STORED[x.dtype]) + offset(x.strides, position), *strides)
            for address, x, strides in zip(addresses, kernel.accesses, kernel.strides, strict=True)
        )
        writer = _Writer(code, kernel, result)
        writer.copy(operands[-1])
        if kernel.method == "cholesky":
            writer.cholesky()
        elif kernel.method == "lu":
            writer.lu()
        else:
            writer.substitute(operands[0], lower=kernel.method == "lower")


class _Writer:
    def __init__(self, code: FunctionBuilder, kernel: Elimination, result: _Matrix) -> None:
        assert result.across == 1 or kernel.columns == 1
        self.code, self.result = code, result
        self.size, self.columns = kernel.height, kernel.columns
        self.lanes = code.target.lanes(kernel.accesses[-1].dtype)

    def copy(self, source: _Matrix) -> None:
        for row in self.code.range(0, self.size):
            if source.across == 1:
                for column, lanes in self._strips(0, self.columns):
                    vector = load_vector(source.at(row, column), lanes)
                    store_vector(self.result.at(row, column), vector, lanes)
            else:
                for column in self.code.range(0, self.columns):
                    self.result.at(row, column).store(source.at(row, column).load())

    def substitute(self, triangle: _Matrix, *, lower: bool) -> None:
        """A strip of columns goes through every row before the next, so that it stays cached."""
        for column, lanes in self._strips(0, self.columns):
            for step in self.code.range(0, self.size):
                row = step if lower else self.size - 1 - step
                known = (0, row) if lower else (row + 1, self.size)
                rest = self._less_rows(row, column, lanes, known, lambda j: triangle.at(row, j))  # noqa: B023
                pivot = triangle.at(row, row).load().splat(lanes.width)
                store_vector(self.result.at(row, column), rest / pivot, lanes)

    def cholesky(self) -> None:
        code, upper = self.code, self.result
        for row in code.range(0, self.size):
            for column, lanes in self._strips(row, self.size):
                rest = self._less_rows(row, column, lanes, (0, row), lambda j: upper.at(j, row))  # noqa: B023
                store_vector(upper.at(row, column), rest, lanes)
            pivot = upper.at(row, row).load().intrinsic("sqrt")
            for column, lanes in self._strips(row, self.size, 1):
                vector = load_vector(upper.at(row, column), lanes) / pivot.splat(lanes.width)
                store_vector(upper.at(row, column), vector, lanes)
            upper.at(row, row).store(pivot)

    def lu(self) -> None:
        code, a = self.code, self.result
        for row in map(code.index, code.range(0, self.size)):
            self._exchange(row, self._pivot_row(row))
            pivot = a.at(row, row).load()
            pivot = pivot.equals(0).select(1, pivot)
            for below in code.range(row + 1, self.size):
                a.at(below, row).store(a.at(below, row).load() / pivot)
            for column, lanes in self._strips(row + 1, self.size, 2):
                # A strip may begin among the multipliers, which must stay as they are.
                done = (row - column).convert("i32").splat(lanes.width)
                is_open = code.vector(range(lanes.width), "i32") > done
                negated = is_open.select(-load_vector(a.at(row, column), lanes), 0)
                for below in code.range(row + 1, self.size):
                    multiple = a.at(below, row).load().splat(lanes.width)
                    old = load_vector(a.at(below, column), lanes)
                    store_vector(a.at(below, column), multiple.multiply_add(negated, old), lanes)

    def _pivot_row(self, column: Value) -> Value:
        def size(row: Index) -> Value:
            return self.result.at(row, column).load().intrinsic("fabs")

        best, largest = self.code.variable(column), self.code.variable(size(column))
        for row in self.code.range(column + 1, self.size):
            is_larger = (candidate := size(row)) > largest.load()
            best.store(is_larger.select(row, best.load()))
            largest.store(is_larger.select(candidate, largest.load()))
        return best.load()

    def _exchange(self, first: Value, second: Value) -> None:
        for column, lanes in self._strips(0, self.columns, 1):
            places = [self.result.at(row, column) for row in (first, second)]
            vectors = [load_vector(place, lanes) for place in places]
            for place, vector in zip(places, reversed(vectors), strict=True):
                store_vector(place, vector, lanes)

    def _less_rows(
        self,
        row: Index,
        column: Index,
        lanes: Lanes,
        others: tuple[Index, Index],
        multiple: Callable[[Index], Pointer],
    ) -> Value:
        """A strip of `row`, less a multiple of each of the `others`."""
        rest = self.code.variable(load_vector(self.result.at(row, column), lanes))
        for other in self.code.range(*others):
            negated = (-multiple(other).load()).splat(lanes.width)
            vector = load_vector(self.result.at(other, column), lanes)
            rest.store(negated.multiply_add(vector, rest.load()))
        return rest.load()

    def _strips(
        self, start: Index, stop: int, registers: int = _STRIP_REGISTERS
    ) -> Iterator[tuple[Index, Lanes]]:
        """Cover the columns with whole vectors, from the start of the one that holds `start`.

        Only the last strip is partial, and its width is a constant, so no mask is computed.
        """
        whole, done = stop - stop % self.lanes, start // self.lanes * self.lanes
        for width in dict.fromkeys(self.lanes * n for n in (registers, min(registers, 2), 1)):
            if width <= whole:
                end = done + (whole - done) // width * width
                for column in self.code.range(done, end, width):
                    yield column, Lanes(width, width)
                done = end
        if rest := stop - whole:
            yield whole, Lanes(1 << (rest - 1).bit_length(), rest)

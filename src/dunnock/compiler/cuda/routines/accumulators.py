"""A matmul's accumulators for one block tile: on FMA units, or on tensor cores."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from dunnock.compiler.cuda.builder import VECTOR, GpuBuilder
from dunnock.compiler.cuda.gpu import THREADS, WARP, WARPS
from dunnock.compiler.cuda.indices import div_mod
from dunnock.compiler.cuda.routines.elements import multiply_add
from dunnock.compiler.llvm.builder import INT32, Index, Kind, Pointer, Value


class SharedTile(NamedTuple):
    """A matrix in shared memory, with its two strides. An operand's second axis is the depth."""

    start: Pointer
    down: int
    across: int

    def at(self, first: Index, second: Index) -> Pointer:
        return self.start + (first * self.down + second * self.across)


class RegisterTile:
    """Register tiling: each thread accumulates a few rows by a few columns."""

    def __init__(self, code: GpuBuilder, kind: Kind, height: int, width: int, step: int) -> None:
        self._code, self._step, self._sizes = code, step, (height, width)
        each = height * width // THREADS
        columns = VECTOR if each > VECTOR else 2
        self._counts = each // columns, columns
        self._threads = div_mod(code.thread, width // columns)
        zero = code.literal(0, kind)
        self._sums = [[code.variable(zero) for _ in range(columns)] for _ in range(each // columns)]

    def _own(self, side: int, tile: SharedTile) -> tuple[Index, range]:
        """This thread's rows or columns: the first, and the offset of each from it.

        They are consecutive if one vector load can then fetch them. Otherwise they are interleaved
        with other threads', which avoids bank conflicts.
        """
        count, size, thread = self._counts[side], self._sizes[side], self._threads[side]
        if tile.down == 1:
            return thread * count, range(count)
        return thread, range(0, size, size // count)

    def _fragment(self, side: int, tile: SharedTile, k: Index) -> list[Sequence[Value]]:
        """For each of `VECTOR` steps along the depth, this thread's elements of one operand."""
        code, (first, others) = self._code, self._own(side, tile)
        corner = tile.at(first, k)
        if tile.down != 1:
            runs = [code.load_vector(corner + n * tile.down, VECTOR) for n in others]
            return list(zip(*runs, strict=True))
        lanes = min(len(others), VECTOR)
        return [
            [x for n in others[::lanes] for x in code.load_vector(corner + (step + n), lanes)]
            for step in range(0, VECTOR * tile.across, tile.across)
        ]

    def add(self, left: SharedTile, right: SharedTile) -> None:
        for k in self._code.range(0, self._step, VECTOR):
            steps = [*zip(self._fragment(0, left, k), self._fragment(1, right, k), strict=True)]
            for i, row in enumerate(self._sums):
                for j, cell in enumerate(row):
                    total = cell.load()
                    for a, b in steps:
                        total = multiply_add(a[i], b[j], total)
                    cell.store(total)

    def store(self, result: SharedTile, left: SharedTile, right: SharedTile) -> None:
        (top, rows), (first, columns) = self._own(0, left), self._own(1, right)
        corner = result.at(top, first)
        for row, cells in zip(rows, self._sums, strict=True):
            for column, cell in zip(columns, cells, strict=True):
                corner[row * result.down + column] = cell.load()


class TensorCores:
    """Each warp has some 16 x 8 blocks of the sums, and rounds its operands to bfloat16.

    In `mma.m16n8k16`, a lane is a `group` and a `member` of it. Of the sums it has the rows
    `group` and `group + 8`, at the columns `2 * member` and the next. Of the operands it has those
    rows, and the column `group`, at the depths `2 * member` and the next, and at 8 further on.
    """

    def __init__(self, code: GpuBuilder, kind: Kind, height: int, width: int, step: int) -> None:
        self._code, self._step, self._kind = code, step, kind
        down = min(height // 16, 4 if width > 32 else 8)
        across = WARPS // down
        warp, lane = div_mod(code.thread, WARP)
        self._group, self._member = div_mod(lane, 4)
        band, strip = div_mod(warp, across)
        self._top, self._left = band * (height // down), strip * (width // across)
        self._rows, self._columns = range(0, height // down, 16), range(0, width // across, 8)
        self._sums = {
            corner: [code.variable(code.literal(0, kind)) for _ in range(4)]
            for corner in itertools.product(self._rows, self._columns)
        }

    def _pair(self, tile: SharedTile, first: Pointer, own: int, k: int) -> Value:
        low = first + (own * tile.down + k * tile.across)
        pair = low[tile.across], low.load()
        halves = self._code.intrinsic("nvvm.ff2bf16x2.rn", Kind("bfloat", 2), *pair)
        return self._code.emit(INT32, f"bitcast {halves} to i32")

    def add(self, left: SharedTile, right: SharedTile) -> None:
        code, results = self._code, Kind("{float, float, float, float}")
        for k in code.range(0, self._step, 16):
            a = left.at(self._top + self._group, k + 2 * self._member)
            b = right.at(self._left + self._group, k + 2 * self._member)
            rows = {
                row: [self._pair(left, a, row + more, far) for far in (0, 8) for more in (0, 8)]
                for row in self._rows
            }
            columns = {n: [self._pair(right, b, n, far) for far in (0, 8)] for n in self._columns}
            for (row, column), cells in self._sums.items():
                operands = *rows[row], *columns[column], *(cell.load() for cell in cells)
                new = code.intrinsic("nvvm.mma.m16n8k16.row.col.bf16", results, *operands)
                for number, cell in enumerate(cells):
                    cell.store(code.emit(self._kind, f"extractvalue {new}, {number}"))

    def store(self, result: SharedTile, left: SharedTile, right: SharedTile) -> None:
        corner = result.at(self._top + self._group, self._left + 2 * self._member)
        for (row, column), cells in self._sums.items():
            for number, cell in enumerate(cells):
                corner[(row + number // 2 * 8) * result.down + column + number % 2] = cell.load()

"""The matmul of bytes. Its sums are exact, so it takes them whole and always has its epilogue."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.compiler.cpu.kernels.elements import load_vector
from dunnock.compiler.cpu.kernels.iteration import Lanes, Position
from dunnock.compiler.cpu.low_precision import instructions
from dunnock.compiler.cpu.matmul.tiles import Tiles
from dunnock.compiler.cpu.matmul.tiling import Tiling, choose_tiling
from dunnock.compiler.kernels import LEFT, RIGHT, Axis, Matmul, Role
from dunnock.compiler.llvm.builder import INT32, FunctionBuilder, Pointer, Value, offset

_BLOCK_BYTES = 192 * 1024  # Of the left operand, which each strip of columns reads again from L2.
_MOST_UNROLLED_TAPS = 9


def emit_integer_matmul(
    code: FunctionBuilder, nest: Matmul, rows: Value, addresses: Sequence[Value]
) -> None:
    kind = _WordTiles if nest.accesses[RIGHT].dtype == "int32" else _DepthwiseTiles
    tiles = kind(code, nest, rows, addresses)
    walker, vectors = tiles.walker, -(-nest.axes[tiles.columns[-1]].extent // tiles.lanes)
    tiling = tiles.tiling(nest.axes[tiles.rows[-1]], vectors)
    row_block = max(_BLOCK_BYTES // nest.size(tiles.depth), 96)
    for shared in walker.grid(walker.whole(nest.axes_of(Role.KEPT))):
        for block, _ in walker.blocks(tiles.rows, row_block, tiling.heights[0]):
            for columns, lanes in tiles.strips(walker.whole(tiles.columns), tiling):
                for corner, height in tiles.corners(block, tiling):
                    at = shared | columns | corner
                    tiles.write(at, tiles.whole_sums(at, height, lanes), lanes, None)


class _WordTiles(Tiles):
    """A lane of the right operand is a word: four terms of one column's sum."""

    @property
    def kernel(self) -> instructions.MicroKernel:
        return instructions.for_bytes(self.code.target, self.lanes)

    def tiling(self, rows: Axis, vectors: int) -> Tiling:
        target, parts = self.code.target, len(self.kernel.parts)
        if target.is_microcontroller:
            return _scalar_tiling(rows, min(vectors, 2), 2)
        width = self.nest.packed // self.lanes or (min(vectors, 2) if parts > 1 else 0)
        # Each further part of the words takes registers, as does a row of zeros.
        spare = (parts - 1) * width + 2 * (parts > 1) + 5 * self.kernel.biased
        return choose_tiling(rows, vectors, target.registers - spare, width)

    def whole_sums(self, at: Position, height: int, vectors: Sequence[Lanes]) -> list[list[Value]]:
        code, kernel, strides = self.code, self.kernel, self.nest.accesses[LEFT].strides
        zero = code.literal(0, INT32.times(self.lanes))
        sums = [[code.variable(zero) for _ in vectors] for _ in range(height + kernel.biased)]
        *depth, terms = self.depth
        rows = [at | {self.rows[-1]: at[self.rows[-1]] + row} for row in range(height)]
        starts, panel = self._left_rows(rows), self.panels.in_place(at, vectors)
        unroll = 16 if code.target.is_microcontroller else 3
        for k in self.walker.grid(self.walker.whole(depth), unroll):
            words = [_word(start + offset(strides, k), strides[terms]) for start in starts]
            kernel.add(sums, words + [code.literal(0, INT32)] * kernel.biased, panel.load(k))
        totals = [panel.in_order([total.load() for total in row_sums]) for row_sums in sums]
        if not kernel.biased:
            return totals
        return [[a - b for a, b in zip(row, totals[-1], strict=True)] for row in totals[:-1]]


def _scalar_tiling(rows: Axis, width: int, height: int) -> Tiling:
    """For a microcontroller, whose few integer registers hold the addresses too."""
    height = height if rows.scaled else min(height, rows.extent)
    ragged = height > 1 and (rows.scaled or rows.extent % height)
    return Tiling(width, (height, 1) if ragged else (height,))


def _word(first: Pointer, stride: int) -> Value:
    """Four bytes, which need not be aligned."""
    if stride == 1:
        return first.address.code.emit(INT32, f"load i32, {first.address}, align 1")
    a, b, c, d = (first[n * stride].convert("i32") << 8 * n for n in range(4))
    return a | b | c | d


class _DepthwiseTiles(Tiles):
    """A lane is a channel of both operands, so a step takes one term of each sum."""

    def tiling(self, rows: Axis, vectors: int) -> Tiling:
        if self.code.target.is_microcontroller:
            return _scalar_tiling(rows, 1, 5)
        return choose_tiling(rows, vectors, self.code.target.registers // 2 + 2, min(vectors, 2))

    def whole_sums(self, at: Position, height: int, vectors: Sequence[Lanes]) -> list[list[Value]]:
        code, row_axis, channel = self.code, self.rows[-1], self.columns[-1]
        zero = code.literal(0, INT32.times(self.lanes))
        sums = [[code.variable(zero) for _ in vectors] for _ in range(height)]
        rows = [at | {row_axis: at[row_axis] + row} for row in range(height)]
        starts, panel = self._left_rows(rows), self.panels.in_place(at, vectors)
        strides = self.nest.accesses[LEFT].strides

        def left(row: int, number: int, k: Position) -> Value:
            first = number * self.lanes
            if strides[channel] == 1:
                return load_vector(starts[row] + offset(strides, k) + first, vectors[number])
            here = rows[row] | k | {channel: at[channel] + first}
            return self.elements.load(LEFT, here, vectors[number])

        # LLVM loads once what neighbouring windows share, and finds the widening multiplications.
        for k in self.walker.grid(self.walker.whole(self.depth), _MOST_UNROLLED_TAPS):
            for number, levels in enumerate(panel.load(k)):
                weights = levels.convert("i32") << 24 >> 24
                for row, row_sums in enumerate(sums):
                    product = left(row, number, k).convert("i32") * weights
                    row_sums[number].store(row_sums[number].load() + product)
        return [[total.load() for total in row_sums] for row_sums in sums]

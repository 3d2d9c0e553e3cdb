"""The matmul of bytes. Its sums are exact, so it takes them whole and always has its epilogue."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.compiler.kernels.builder import INT32, FunctionBuilder, Pointer, Value
from dunnock.compiler.kernels.elements import offset
from dunnock.compiler.kernels.iteration import Lanes, Position
from dunnock.compiler.kernels.matmul.tiles import Tiles
from dunnock.compiler.kernels.matmul.tiling import choose_tiling
from dunnock.compiler.kernels.nest import LEFT, RIGHT, Nest, Role
from dunnock.compiler.narrow import instructions

_BLOCK_BYTES = 192 * 1024  # Of the left operand, which each strip of columns reads again from L2.
_MOST_UNROLLED_TAPS = 9


def emit_integer_matmul(
    code: FunctionBuilder, nest: Nest, rows: Value, addresses: Sequence[Value]
) -> None:
    kind = _WordTiles if nest.accesses[RIGHT].dtype == "int32" else _DepthwiseTiles
    tiles = kind(code, nest, rows, addresses)
    walker, vectors = tiles.walker, -(-nest.axes[tiles.columns[-1]].extent // tiles.lanes)
    row_axis, width = nest.axes[tiles.rows[-1]], nest.packed // tiles.lanes
    tiling = choose_tiling(row_axis, vectors, tiles.registers, width)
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

    @property
    def registers(self) -> int:
        spare = 2 * (len(self.kernel.parts) > 1) + 4 * self.kernel.biased
        return self.kernel.registers or self.code.target.registers - spare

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


def _word(first: Pointer, stride: int) -> Value:
    """Four bytes, which need not be aligned."""
    if stride == 1:
        return instructions.bits_as(first.load(4), "i32").lane(0)
    a, b, c, d = (first[n * stride].convert("i32") << 8 * n for n in range(4))
    return a | b | c | d


class _DepthwiseTiles(Tiles):
    """A lane is a channel of both operands, so a step takes one term of each sum."""

    @property
    def registers(self) -> int:
        target = self.code.target
        return 7 if target.is_microcontroller else target.registers // 2

    def whole_sums(self, at: Position, height: int, vectors: Sequence[Lanes]) -> list[list[Value]]:
        code, row_axis, channel = self.code, self.rows[-1], self.columns[-1]
        zero = code.literal(0, INT32.times(self.lanes))
        sums = [[code.variable(zero) for _ in vectors] for _ in range(height)]
        for k in self.walker.grid(self.walker.whole(self.depth), _MOST_UNROLLED_TAPS):
            for number, lanes in enumerate(vectors):
                here = at | k | {channel: at[channel] + number * self.lanes}
                weights = self.elements.load(RIGHT, here, lanes).convert("i32") << 24 >> 24
                for row, row_sums in enumerate(sums):
                    x = self.elements.load(LEFT, here | {row_axis: at[row_axis] + row}, lanes)
                    row_sums[number].store(row_sums[number].load() + x.convert("i32") * weights)
        return [[total.load() for total in row_sums] for row_sums in sums]

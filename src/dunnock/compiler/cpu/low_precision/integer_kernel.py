"""The int8 matmul. Its depth is never cut into blocks, so it can always requantise its tiles."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from dunnock.compiler.cpu.low_precision import instructions
from dunnock.compiler.cpu.low_precision.packing import SmallByteProduct
from dunnock.compiler.cpu.matmul.tiles import Sums, Tile, Tiles, read
from dunnock.compiler.cpu.matmul.tiling import Tiling, choose_tiling
from dunnock.compiler.kernels import LEFT, RIGHT, Axis, Matmul
from dunnock.compiler.llvm.builder import INT32, FunctionBuilder, Pointer, Value, offset

_BLOCK_BYTES = 192 * 1024  # Of the left operand, which each strip of columns reads again from L2.
_MOST_UNROLLED_TAPS = 9


def emit_integer_matmul(
    code: FunctionBuilder, nest: Matmul, rows: Value, addresses: Sequence[Value]
) -> None:
    tiles = Tiles(code, nest, rows, addresses)
    if nest.accesses[RIGHT].dtype == "int32":  # Each lane holds four weights of one column.
        small = nest.narrowed_to == SmallByteProduct.narrowed_to
        dot = instructions.for_bytes(code.target, tiles.lanes, small)
        tiling, micro_kernel = _word_tiling(tiles, dot), functools.partial(_word_sums, tiles, dot)
    else:
        tiling = _depthwise_tiling(tiles)
        micro_kernel = functools.partial(
            tiles.depthwise_sums, multiply_add=_add_byte_product, unroll=_MOST_UNROLLED_TAPS
        )
    for block in tiles.blocks(tiling, max(_BLOCK_BYTES // nest.size(tiles.depth), 96)):
        tiles.multiply(block, tiling, micro_kernel)


def _word_tiling(tiles: Tiles, dot: instructions.DotProduct) -> Tiling:
    target, parts, vectors = tiles.code.target, len(dot.parts), tiles.vectors
    if not target.has_simd:
        return _scalar_tiling(tiles.row_axis, min(vectors, 2), 2)
    width = tiles.nest.packed // tiles.lanes or (min(vectors, 2) if dot.temporaries else 0)
    # Unpacking the words takes registers, as does the extra row that measures the bias.
    spare = (parts - 1) * width + dot.temporaries + 5 * dot.biased
    return choose_tiling(tiles.row_axis, vectors, target.registers - spare, width)


def _depthwise_tiling(tiles: Tiles) -> Tiling:
    target, vectors = tiles.code.target, tiles.vectors
    if not target.has_simd:
        return _scalar_tiling(tiles.row_axis, 1, 5)
    return choose_tiling(tiles.row_axis, vectors, target.registers // 2 + 2, min(vectors, 2))


def _scalar_tiling(rows: Axis, width: int, height: int) -> Tiling:
    """Without SIMD, the sums share a few integer registers with the addresses."""
    height = height if rows.scaled else min(height, rows.extent)
    ragged = height > 1 and (rows.scaled or rows.extent % height)
    return Tiling(width, (height, 1) if ragged else (height,))


def _word_sums(tiles: Tiles, dot: instructions.DotProduct, tile: Tile) -> Sums:
    """If `dot` is biased, an extra row of zeros measures the bias, which is then subtracted."""
    code, strides, panel = tiles.code, tiles.nest.accesses[LEFT].strides, tile.panel
    zero_rows = [code.literal(0, INT32)] if dot.biased else []
    sums = tiles.accumulators(tile.height + len(zero_rows), [tiles.lanes] * len(panel.vectors))
    *depth, terms = tile.depth
    starts = tiles.left_rows(tile)
    for k in tiles.walker.grid(depth, unroll=3 if code.target.has_simd else 16):
        words = [_word(start + offset(strides, k), strides[terms.axis]) for start in starts]
        dot.add(sums, words + zero_rows, panel.load(k))
    totals = [*map(panel.in_order, read(sums))]
    if not dot.biased:
        return totals
    return [[a - b for a, b in zip(row, totals[-1], strict=True)] for row in totals[:-1]]


def _word(first: Pointer, stride: int) -> Value:
    """Four bytes, which need not be aligned."""
    if stride == 1:
        return first.address.code.emit(INT32, f"load i32, {first.address}, align 1")
    a, b, c, d = (first[n * stride].convert("i32") << 8 * n for n in range(4))
    return a | b | c | d


def _add_byte_product(unsigned: Value, signed: Value, total: Value) -> Value:
    """LLVM turns this into a widening multiplication."""
    return total + unsigned.convert("i32") * (signed.convert("i32") << 24 >> 24)

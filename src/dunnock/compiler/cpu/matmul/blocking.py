"""The float matmul, over operands with any strides: the choice of loop order and block sizes.

Rows, columns and the summed depth may each be several axes, so a convolution needs no im2col
copy. Vectors run along the last column axis.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from dunnock.compiler.cpu.matmul import few_rows
from dunnock.compiler.cpu.matmul.tiles import WIDEST_WINDOW, CacheBlock, Sums, Tile, Tiles
from dunnock.compiler.cpu.matmul.tiling import (
    UNBLOCKED_DEPTH,
    Tiling,
    choose_tiling,
    short_sum_tiling,
)
from dunnock.compiler.cpu.prefetch import Prefetcher, new_queue, take_lines
from dunnock.compiler.kernels import LEFT, RIGHT, Axis, Matmul
from dunnock.compiler.llvm.builder import FunctionBuilder, Value
from dunnock.compiler.llvm.target import CACHE_LINE

_DEPTH_BLOCK = 256
_ROWS_DEPTH_BLOCK = 64
_PACKED_ROWS = 256
_SHORT_SUM = 4
_BLOCK_BYTES = 192 * 1024  # Of the left operand and the result, which are read again from L2.


def emit_matmul(
    code: FunctionBuilder, nest: Matmul, rows: Value, addresses: Sequence[Value]
) -> None:
    """If the nest `prefetches`, its operands' addresses are followed by that of the queue."""
    tiles = Tiles(code, nest, rows, addresses[: len(nest.accesses)])
    queue = addresses[-1] if nest.prefetches else None
    count = code.index(tiles.walker.extent(tiles.rows[-1]))
    tiling, single = _tiling(tiles), choose_tiling(Axis(1), tiles.vectors, code.target.registers)
    if nest.packed:
        _packed_blocks(tiles, tiling)
        return
    adjacent = nest.accesses[RIGHT].strides[tiles.columns[-1]] == 1
    crowded = tiles.panels.crowd_l1(tiling.vectors, _depth_block(tiles))
    wider = single.vectors > tiling.vectors

    def for_up_to(most: int, walk: Callable[[], None]) -> None:
        with code.when(count <= most):
            walk()
            code.finish()

    if not adjacent and few_rows.suits_dot_products(tiles):
        for_up_to(few_rows.DOTTED_ROWS, lambda: few_rows.dot_products(tiles))
    elif adjacent and few_rows.suits_streaming(tiles, crowded):
        for_up_to(few_rows.STREAMED_ROWS, lambda: few_rows.stream(tiles, tiling))
    elif adjacent and tiles.row_axis.scaled and wider and not _is_short(tiles):
        # With one or two rows, only a wider tile has enough accumulators to hide FMA latency.
        for_up_to(2, lambda: in_blocks(tiles, single, pack=False))
    several_tiles = nest.size(tiles.rows) > 2 * tiling.heights[0] or nest.axes[0].scaled
    in_blocks(tiles, tiling, pack=not adjacent or (several_tiles and crowded), queue=queue)


def _tiling(tiles: Tiles) -> Tiling:
    nest, registers = tiles.nest, tiles.code.target.registers
    rows, vectors = tiles.row_axis, tiles.vectors
    if nest.packed:
        return choose_tiling(rows, vectors, registers, nest.packed // tiles.lanes)
    if nest.is_depthwise:
        if nest.axes[tiles.depth[-1]].extent > WIDEST_WINDOW:
            return choose_tiling(rows, vectors, registers)
        # The rows of a tile share their loads, so it is tall, and leaves registers to hold them.
        return choose_tiling(rows, vectors, registers // 2 + 2, min(vectors, registers // 8))
    if _is_short(tiles):
        return short_sum_tiling(rows, vectors)
    return choose_tiling(rows, vectors, registers)


def _is_short(tiles: Tiles) -> bool:
    fixed = not any(tiles.nest.axes[number].scaled for number in tiles.depth)
    return fixed and tiles.nest.size(tiles.depth) <= _SHORT_SUM


def _depth_block(tiles: Tiles) -> int:
    if any(tiles.nest.axes[number].scaled for number in tiles.depth):
        return _ROWS_DEPTH_BLOCK * min(len(tiles.depth), 2)
    depth = tiles.nest.size(tiles.depth)
    return _DEPTH_BLOCK if depth > UNBLOCKED_DEPTH else depth


def in_blocks(tiles: Tiles, tiling: Tiling, *, pack: bool, queue: Value | None = None) -> None:
    """With `pack`, each panel is first copied. The tiles prefetch what is in `queue`."""
    depth_block = _depth_block(tiles)
    row_bytes = (depth_block + tiles.nest.size(tiles.columns)) * tiles.item_bytes
    # Each block of rows reads the right operand again, which may cost a copy or a trip to L3.
    far = pack or tiles.nest.axes[tiles.depth[0]].scaled
    row_block = max(_BLOCK_BYTES // row_bytes, 192 if far else 96)

    def micro_kernel(block: CacheBlock, queue: Value | None, tile: Tile) -> Sums:
        if block.first is not None:
            _prefetch_result(tiles, tile)
        if tiles.nest.is_depthwise:
            return tiles.depthwise_sums(tile)
        if queue is None:
            return tiles.sums(tile)
        steps = math.prod(span.count for span in tile.depth)
        return tiles.sums(tile, take_lines(queue, steps).advance)

    for block in tiles.blocks(tiling, row_block, depth_block):
        kernel = functools.partial(micro_kernel, block, queue or _next_block(tiles, block))
        tiles.multiply(block, tiling, kernel, tiles.panels.packed if pack else None)


def _packed_blocks(tiles: Tiles, tiling: Tiling) -> None:
    """For prepacked weights, the depth loop is inside the panel loop, so they are read in order."""
    code, walker, nest = tiles.code, tiles.walker, tiles.nest
    row_bytes = nest.packed * tiles.item_bytes
    for shared, rows, _, _ in tiles.blocks(tiling, _PACKED_ROWS):
        # Each tile of a block prefetches its share of the next block's weights.
        count = code.index(math.prod(span.count for span in rows)).at_least(1)
        step = (code.index(row_bytes * tiling.heights[0]) // count + 1).at_most(CACHE_LINE)
        for columns, vectors in tiles.strips(walker.whole(tiles.columns), tiling):
            at = shared | columns
            panel = tiles.panels.in_place(at, vectors)
            for depth, first in walker.blocks(tiles.depth, UNBLOCKED_DEPTH):
                start = tiles.elements.locate(RIGHT, at | {s.axis: s.start for s in depth})
                after = start + nest.packed * math.prod(span.count for span in depth)
                ahead = Prefetcher(code.variable(after.address), step)
                for corner, height in tiles.corners(rows, tiling):
                    sums = tiles.sums(Tile(at | corner, height, depth, panel), ahead.advance)
                    tiles.write(at | corner, sums, vectors, first)


def _prefetch_result(tiles: Tiles, tile: Tile) -> None:
    """A wide result has left the cache by the time that the next block is added to it."""
    if tiles.nest.size(tiles.columns) < 256 or tiles.nest.stores[0].accumulates:
        return
    slot, row_axis = tiles.nest.stores[0].access, tiles.rows[-1]
    width = len(tile.panel.vectors) * tiles.lanes
    corner = tiles.elements.locate(slot, tile.at)
    pitch = tiles.nest.accesses[slot].strides[row_axis]
    for row in range(tile.height):
        for column in range(width - 1, 0, -CACHE_LINE // tiles.item_bytes):
            (corner + (row * pitch + column)).prefetch()


def _next_block(tiles: Tiles, block: CacheBlock) -> Value | None:
    """A sum over the batch reads each row of both operands once, so queue the next block's."""
    nest, (at, rows, [span, *inner], _) = tiles.nest, block
    if not nest.axes[span.axis].scaled or inner or rows[-1].most < nest.size(tiles.rows):
        return None
    start = span.start + span.count
    count = tiles.code.index(tiles.walker.extent(span.axis) - start).at_most(span.most)
    ranges = []
    for slot in (LEFT, RIGHT):
        if not nest.accesses[slot].lookup:
            pitch = nest.accesses[slot].strides[span.axis] * tiles.item_bytes
            ranges.append((tiles.elements.locate(slot, at | {span.axis: start}), count * pitch))
    return new_queue(tiles.code, ranges)

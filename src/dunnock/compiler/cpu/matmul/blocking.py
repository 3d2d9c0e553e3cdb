"""The matmul: register tiles of sums, over operands with any strides, in cache blocks.

Rows, columns and the summed depth may each be several axes, so the windows of a convolution are
only addressing. Vectors run along the last column axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dunnock.compiler.cpu.kernels.iteration import Position, Span
from dunnock.compiler.cpu.matmul import few_rows
from dunnock.compiler.cpu.matmul.tiles import WIDEST_WINDOW, Tiles
from dunnock.compiler.cpu.matmul.tiling import (
    UNBLOCKED_DEPTH,
    Tiling,
    choose_tiling,
    short_sum_tiling,
)
from dunnock.compiler.kernels import LEFT, RIGHT, Axis, Matmul, Role
from dunnock.compiler.llvm.builder import BYTE, FunctionBuilder, Index, Pointer, Value
from dunnock.compiler.llvm.target import CACHE_LINE

_DEPTH_BLOCK = 256
_ROWS_DEPTH_BLOCK = 64
_PACKED_ROWS = 256
_SHORT_SUM = 4
_BLOCK_BYTES = 192 * 1024  # Of the left operand and the result, which are read again from L2.


@dataclass(frozen=True)
class _Prefetcher:
    """Prefetches a few cache lines at a time, so that the misses overlap with arithmetic."""

    cursor: Pointer
    lines: int
    step: Index = CACHE_LINE  # In bytes, for each line.

    def advance(self) -> None:
        start = Pointer(self.cursor.load(), BYTE)
        for line in range(self.lines):
            (start + line * CACHE_LINE).prefetch()
        self.cursor.store((start + self.step * self.lines).address)


def emit_matmul(
    code: FunctionBuilder, nest: Matmul, rows: Value, addresses: Sequence[Value]
) -> None:
    tiles = Tiles(code, nest, rows, addresses)
    row_axis, count = nest.axes[tiles.rows[-1]], code.index(tiles.walker.extent(tiles.rows[-1]))
    vectors = -(-nest.axes[tiles.columns[-1]].extent // tiles.lanes)
    tiling, single = _tiling(tiles, vectors), choose_tiling(Axis(1), vectors, code.target.registers)
    if nest.packed:
        _packed_blocks(tiles, tiling)
        return
    adjacent = nest.accesses[RIGHT].strides[tiles.columns[-1]] == 1
    crowded = tiles.panels.crowd_l1(tiling.vectors, _depth_block(tiles))

    def for_up_to(most: int, walk: Callable[[], None]) -> None:
        with code.when(count <= most):
            walk()
            code.finish()

    if not adjacent and few_rows.suits_dot_products(tiles):
        for_up_to(few_rows.DOTTED_ROWS, lambda: few_rows.dot_products(tiles))
    elif adjacent and few_rows.suits_streaming(tiles, crowded):
        for_up_to(few_rows.STREAMED_ROWS, lambda: few_rows.stream(tiles, tiling))
    elif adjacent and row_axis.scaled and single.vectors > tiling.vectors and not _is_short(tiles):
        # One or two rows fill too few registers in a tall tile to hide the latency.
        for_up_to(2, lambda: in_blocks(tiles, single, pack=False))
    several_tiles = nest.size(tiles.rows) > 2 * tiling.heights[0] or nest.axes[0].scaled
    in_blocks(tiles, tiling, pack=not adjacent or (several_tiles and crowded))


def _tiling(tiles: Tiles, vectors: int) -> Tiling:
    nest, registers = tiles.nest, tiles.code.target.registers
    rows = nest.axes[tiles.rows[-1]]
    if nest.packed:
        return choose_tiling(rows, vectors, registers, nest.packed // tiles.lanes)
    if tiles.panels.channelwise:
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


def in_blocks(tiles: Tiles, tiling: Tiling, *, pack: bool) -> None:
    walker, panels, depth_block = tiles.walker, tiles.panels, _depth_block(tiles)
    row_bytes = (depth_block + tiles.nest.size(tiles.columns)) * tiles.item_bytes
    # Each block of rows reads the right operand again, which may cost a copy or a trip to L3.
    far = pack or tiles.nest.axes[tiles.depth[0]].scaled
    row_block = max(_BLOCK_BYTES // row_bytes, 192 if far else 96)
    for shared in walker.grid(walker.whole(tiles.nest.axes_of(Role.KEPT))):
        for rows, _ in walker.blocks(tiles.rows, row_block, tiling.heights[0]):
            for depth, first in walker.blocks(tiles.depth, depth_block):
                ahead = _next_block(tiles, shared, rows, depth, tiling)
                for columns, vectors in tiles.strips(walker.whole(tiles.columns), tiling):
                    at = shared | columns
                    panel = (
                        panels.packed(at, depth, vectors) if pack else panels.in_place(at, vectors)
                    )
                    for corner, height in tiles.corners(rows, tiling):
                        for cursor in ahead:
                            cursor.advance()
                        if first is not None:
                            _prefetch_result(tiles, at | corner, height, len(vectors))
                        if panels.channelwise:
                            sums = tiles.channel_sums(at | corner, height, depth, panel, vectors)
                        else:
                            sums = tiles.sums(at | corner, height, depth, panel)
                        tiles.write(at | corner, sums, vectors, first)


def _packed_blocks(tiles: Tiles, tiling: Tiling) -> None:
    """Packed weights are read in the order in which they lie, a block ahead of the arithmetic."""
    code, walker, nest = tiles.code, tiles.walker, tiles.nest
    row_bytes = nest.packed * tiles.item_bytes
    for shared in walker.grid(walker.whole(nest.axes_of(Role.KEPT))):
        for rows, _ in walker.blocks(tiles.rows, _PACKED_ROWS, tiling.heights[0]):
            # The tiles of a block share the fetching of the next.
            count = code.index(math.prod(span.count for span in rows)).at_least(1)
            step = (code.index(row_bytes * tiling.heights[0]) // count + 1).at_most(CACHE_LINE)
            for columns, vectors in tiles.strips(walker.whole(tiles.columns), tiling):
                at = shared | columns
                panel = tiles.panels.in_place(at, vectors)
                for depth, first in walker.blocks(tiles.depth, UNBLOCKED_DEPTH):
                    start = tiles.elements.locate(RIGHT, at | {s.axis: s.start for s in depth})
                    after = start + nest.packed * math.prod(span.count for span in depth)
                    ahead = _Prefetcher(code.variable(after.address), 1, step)
                    for corner, height in tiles.corners(rows, tiling):
                        sums = tiles.sums(at | corner, height, depth, panel, ahead.advance)
                        tiles.write(at | corner, sums, vectors, first)


def _prefetch_result(tiles: Tiles, at: Position, height: int, vectors: int) -> None:
    """A wide result has left the cache by the time that the next block is added to it."""
    if tiles.nest.size(tiles.columns) < 256 or tiles.nest.stores[0].accumulates:
        return
    slot, row_axis = tiles.nest.stores[0].access, tiles.rows[-1]
    for row in range(height):
        start = tiles.elements.locate(slot, at | {row_axis: at[row_axis] + row})
        for column in range(vectors * tiles.lanes - 1, 0, -CACHE_LINE // tiles.item_bytes):
            (start + column).prefetch()


def _next_block(
    tiles: Tiles, at: Position, rows: list[Span], depth: list[Span], tiling: Tiling
) -> list[_Prefetcher]:
    """In a sum over the batch, both operands stream through; fetch their next rows early."""
    span, height = depth[0], tiles.nest.size(tiles.rows)
    if not tiles.nest.axes[span.axis].scaled or len(depth) > 1 or rows[-1].most < height:
        return []
    strips = -(-tiles.nest.size(tiles.columns) // (tiling.vectors * tiles.lanes))
    count = -(-height // tiling.heights[0]) * strips
    cursors = []
    for slot in (LEFT, RIGHT):
        pitch = tiles.nest.accesses[slot].strides[span.axis] * tiles.item_bytes
        lines = -(-pitch * span.most // CACHE_LINE // count)
        if 0 < lines <= 16 and not tiles.nest.accesses[slot].lookup:
            start = tiles.elements.locate(slot, at | {span.axis: span.start + span.most})
            cursors.append(_Prefetcher(tiles.code.variable(start.address), lines))
    return cursors

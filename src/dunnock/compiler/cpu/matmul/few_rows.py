"""Memory-bound matmul kernels for a few rows."""

from __future__ import annotations

from dunnock.compiler.cpu.kernels.elements import load_vector
from dunnock.compiler.cpu.kernels.iteration import Span
from dunnock.compiler.cpu.kernels.transpose import lane_sums
from dunnock.compiler.cpu.matmul.tiles import Tile, Tiles
from dunnock.compiler.cpu.matmul.tiling import Tiling
from dunnock.compiler.kernels import LEFT, RIGHT
from dunnock.compiler.llvm.builder import Pointer
from dunnock.compiler.llvm.target import CACHE_LINE
from dunnock.graph import tree

DOTTED_ROWS, STREAMED_ROWS = 8, 16
_L2_BYTES = 320 * 1024  # A matrix larger than this doesn't stay in L2.
_STREAMED_DEPTH, _STREAMED_BYTES = 16, 4096  # The rows that one pass reads, and bytes of each.


def suits_dot_products(tiles: Tiles) -> bool:
    nest = tiles.nest
    along = all(nest.accesses[slot].strides[tiles.depth[0]] == 1 for slot in (LEFT, RIGHT))
    few = nest.size(tiles.rows) <= DOTTED_ROWS
    return tiles.is_matrix and along and few and nest.size(tiles.depth) >= 2 * _width(tiles)


def _width(tiles: Tiles) -> int:
    return tiles.code.target.lanes(tiles.nest.accesses[RIGHT].dtype)


def dot_products(tiles: Tiles) -> None:
    """For transposed weights: each result is a vectorised dot product, reduced across lanes."""
    walker, width = tiles.walker, _width(tiles)
    zero = tiles.code.literal(0, tiles.element.times(width))
    [columns], [depth] = walker.whole(tiles.columns), walker.whole(tiles.depth)
    stride = tiles.nest.accesses[RIGHT].strides[columns.axis]
    for column, lanes in walker.vectors(columns, [width]):
        assert isinstance(lanes.count, int)
        for row in walker.grid(walker.whole(tiles.rows)):
            at = row | {columns.axis: column}
            left, right = (tiles.elements.locate(slot, at) for slot in (LEFT, RIGHT))
            sums = [tiles.code.variable(zero) for _ in range(lanes.count)]
            for k, part in walker.vectors(depth, [width]):
                x, first = load_vector(left + k, part), right + k
                for number, total in enumerate(sums):
                    weights = load_vector(first + number * stride, part)
                    total.store(x.multiply_add(weights, total.load()))
            square = [total.load() for total in sums] + [zero] * (width - lanes.count)
            tiles.write(at, [[lane_sums(square)]], [lanes], None)


def suits_streaming(tiles: Tiles, crowded: bool) -> bool:
    axes = tiles.nest.axes
    if not tiles.is_matrix or tiles.code.target.has_small_stack:
        return False
    rows, columns, depth = (axes[n].extent for n in (*tiles.rows, *tiles.columns, *tiles.depth))
    large = crowded or depth * columns * tiles.item_bytes > _L2_BYTES
    return large and rows <= STREAMED_ROWS and depth > 2 * _STREAMED_DEPTH and columns >= 128


def stream(tiles: Tiles, tiling: Tiling) -> None:
    """For a large matrix: read it nearly in order, which suits the hardware prefetcher.

    Each pass takes a few of its rows across many columns, and accumulates on the stack.
    """
    code, walker, [row_axis], [column_axis] = tiles.code, tiles.walker, tiles.rows, tiles.columns
    [columns], width = walker.whole(tiles.columns), tiling.vectors * tiles.lanes
    wide = min(_STREAMED_BYTES // tiles.item_bytes // width, -(-columns.most // width)) * width
    pitch = wide + CACHE_LINE // tiles.item_bytes
    stack = code.allocate(tiles.element, STREAMED_ROWS * pitch)
    for start, lanes in walker.vectors(columns, [wide]):
        span = Span(column_axis, start, lanes.count, wide)
        for [block], first in walker.blocks(tiles.depth, _STREAMED_DEPTH):
            assert first is not None
            last = code.index(block.start + block.count) >= tiles.nest.size(tiles.depth)
            for at, vectors in tiles.strips([span], tiling):
                panel = tiles.panels.in_place(at, vectors)
                for corner, height in tiles.corners(walker.whole(tiles.rows), tiling):
                    tile = stack + (corner[row_axis] * pitch + at[column_axis] - start)
                    sums = tiles.sums(Tile(at | corner, height, [block], panel))
                    places = [
                        [tile + (row * pitch + n * tiles.lanes) for n in range(len(vectors))]
                        for row in range(height)
                    ]
                    with code.when(first):
                        tree.map(Pointer.store, places, sums)
                    with code.when(~first):
                        sums = tree.map(lambda a, b: a.load(tiles.lanes) + b, places, sums)
                        tree.map(Pointer.store, places, sums)
                        with code.when(last):
                            tiles.write(at | corner, sums, vectors, None)

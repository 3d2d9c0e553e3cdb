"""The small products inside the attention kernel, on the matmul's register tiles."""

from __future__ import annotations

from typing import NamedTuple

from dunnock.compiler.cpu.kernels.iteration import Span
from dunnock.compiler.cpu.matmul.tiles import Tiles
from dunnock.compiler.cpu.matmul.tiling import Tiling
from dunnock.compiler.kernels import Access, Axis, Matmul, Role, Store, Term
from dunnock.compiler.llvm.builder import Index, Pointer
from dunnock.compiler.llvm.target import Target


class Matrix(NamedTuple):
    """Its first element, and the strides from row to row and from column to column."""

    start: Pointer
    down: int
    across: int


def widest_tile(target: Target) -> int:
    """In vectors, with four rows of sums in the registers."""
    return 4 if target.registers > 16 else 3


def multiply(
    dtype: str,
    left: Matrix,
    right: Matrix,
    result: Matrix,
    shape: tuple[Index, int, Index],
    *,
    adds: bool = False,
) -> None:
    """Store `left @ right`, or add it. `shape` is the rows, the columns and the depth."""
    rows, columns, depth = shape
    code, most = left.start.address.code, depth if isinstance(depth, int) else 1
    row_axis = Axis(rows, Role.ROW) if isinstance(rows, int) else Axis(1, Role.ROW, scaled=True)
    axes = row_axis, Axis(columns, Role.COLUMN), Axis(most, Role.REDUCED)
    strides = (
        (left.down, 0, left.across),
        (0, right.across, right.down),
        (result.down, result.across, 0),
    )
    store = Store(0, 2, "add", accumulates=True) if adds else Store(0, 2)
    nest = Matmul(
        axes, tuple(Access(dtype, x) for x in strides), (Term("matmul", dtype),), (store,)
    )
    addresses = [each.start.address for each in (left, right, result)]
    tiles = Tiles(code, nest, code.index(rows), addresses)

    # The heights divide a block of queries. Few others finish, since each is more code to compile.
    width = min(-(-columns // tiles.lanes), widest_tile(code.target))
    heights = (8, 3, 1) if 9 * width < code.target.registers else (4, 1)
    tiling = Tiling(width, heights if row_axis.scaled else (1,))
    for at, vectors in tiles.strips(tiles.walker.whole(tiles.columns), tiling):
        panel = tiles.panels.in_place(at, vectors)
        for corner, height in tiles.corners(tiles.walker.whole(tiles.rows), tiling):
            sums = tiles.sums(at | corner, height, [Span(2, 0, depth, most)], panel)
            tiles.write(at | corner, sums, vectors, None)

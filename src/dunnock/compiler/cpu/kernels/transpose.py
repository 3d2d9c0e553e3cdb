"""Copying matrices into their transposes, a square of vectors at a time."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.compiler.cpu.kernels.elements import load_vector, store_vector
from dunnock.compiler.cpu.kernels.iteration import Lanes, Span, Walker
from dunnock.compiler.kernels import Map
from dunnock.compiler.llvm.builder import STORED, FunctionBuilder, Pointer, Value, offset


def is_transpose(nest: Map) -> bool:
    """Whether a nest only copies matrices of floats that are stored by columns, to ones by rows."""
    if len(nest.accesses) != 2 or nest.stores[0].combine:
        return False
    source, target = nest.accesses
    copies = {term.function for term in nest.terms} == {"load", "copy"}
    plain = copies and source.dtype.startswith("float") and not (source.lookup or target.lookup)
    return plain and 1 in source.strides and target.strides[-1] == 1 < source.strides[-1]


def emit_transpose(
    code: FunctionBuilder, nest: Map, rows: Value, addresses: Sequence[Value]
) -> None:
    walker, (read, written) = Walker(code, nest.axes, rows), nest.accesses
    sources, targets = (Pointer(address, STORED[read.dtype]) for address in addresses)
    *outer, across = walker.whole(range(len(nest.axes)))
    down = outer.pop(read.strides.index(1))
    stride, pitch = read.strides[-1], written.strides[down.axis]
    for position in walker.grid(outer):
        for column, lanes in walker.vectors(across, [code.target.lanes(read.dtype)]):
            at = position | {across.axis: column}
            source = sources + offset(read.strides, at)
            target = targets + offset(written.strides, at)
            copy_columns(walker, down, lanes, source, stride, target, pitch)


def copy_columns(
    walker: Walker,
    span: Span,
    columns: Lanes,
    source: Pointer,
    stride: int,
    target: Pointer,
    pitch: int,
    *,
    fill: bool = False,
) -> None:
    """Copy a vector's worth of columns, `stride` apart, to the rows of `span`, `pitch` apart.

    With `fill`, the lanes past the last column are written too, as zeros.
    """
    assert isinstance(columns.count, int)
    width = columns.width
    stored = Lanes(width, width) if fill else columns
    for k, lanes in walker.vectors(span, [width]):
        first, corner = source + k, target + k * pitch
        square = [load_vector(first + n * stride, lanes) for n in range(columns.count)]
        square += [square[0].like(0)] * (width - columns.count)
        for number, vector in enumerate(transposed(square)):
            if isinstance(lanes.count, Value):
                with walker.code.when(lanes.count > number):
                    store_vector(corner + number * pitch, vector, stored)
            elif number < lanes.count:
                store_vector(corner + number * pitch, vector, stored)


def lane_sums(square: list[Value]) -> Value:
    """A vector of each vector's sum. It is a transpose that adds its halves as it goes."""
    block = len(square) // 2
    while block:
        low, high = _swaps(square[0].kind.lanes, block)
        pairs = zip(square[:block], square[block:], strict=True)
        square, block = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in pairs], block // 2
    return square[0]


def transposed(square: list[Value]) -> list[Value]:
    """Swap the off-diagonal blocks of 2 x 2 blocks, for each block size."""
    size = len(square)
    for block in (2**n for n in range(size.bit_length() - 1)):
        low, high = _swaps(size, block)
        square = [
            square[row & ~block].shuffle(high if row & block else low, square[row | block])
            for row in range(size)
        ]
    return square


def _swaps(size: int, block: int) -> tuple[list[int], list[int]]:
    """The lanes of two vectors that interleave their even blocks, and their odd ones."""
    low = [size + lane - block if lane & block else lane for lane in range(size)]
    return low, [lane + block for lane in low]

"""The tiled GEMM. Rows, columns and depth may each be several axes, so it is implicit GEMM too.

    for each tile of rows:
        for each step of the depth:
            put both operands' tiles in shared memory, and start to load the next ones
            sums += left @ right, in registers
        put the sums in shared memory, and run the epilogue over them

Going through shared memory lets the epilogue write whole rows, and sum down the columns, however
the sums were spread over the threads.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from dunnock.compiler.cuda.builder import VECTOR, GpuBuilder
from dunnock.compiler.cuda.gpu import THREADS, Gpu
from dunnock.compiler.cuda.indices import (
    Position,
    Sharding,
    Space,
    Span,
    ceil_divide,
    div_mod,
    minimum,
    round_up,
)
from dunnock.compiler.cuda.routines.accumulators import RegisterTile, SharedTile, TensorCores
from dunnock.compiler.cuda.routines.elements import (
    ONE,
    Elements,
    Lanes,
    Totals,
    is_vector,
    sum_kind,
)
from dunnock.compiler.cuda.routines.routine import Routine
from dunnock.compiler.kernels import LEFT, RIGHT, Matmul, Role
from dunnock.compiler.llvm.builder import STORED, Index, Pointer, Value

PADDING = 4  # Elements after each row in shared memory, to avoid bank conflicts down a column.
# Tile sizes. Each has at least one 16 x 8 tensor-core fragment for each of the 8 warps.
_SHAPES = (
    *((128, 64), (64, 64), (128, 32), (256, 16), (32, 64), (64, 32), (128, 16), (16, 128)),
    *((32, 32), (16, 64), (64, 16)),
)
_LONGEST_SUM = 4096  # A longer serial sum would lose accuracy in float32.
# In cycles: a load's latency, and the fixed cost of adding up split-K's partial results.
_LATENCY, _SECOND_PASS = 600, 4000
# What an SM does in a cycle: multiply-adds in float32 and in bfloat16, and copies to shared memory.
_FLOAT_RATE, _BFLOAT16_RATE, _COPY_RATE = 100, 200, 5


def spaces_of(nest: Matmul) -> list[Space]:
    """A matmul's batch, row, column and depth spaces."""
    roles = Role.KEPT, Role.ROW, Role.COLUMN, Role.REDUCED
    return [Space.of(nest, nest.axes_of(role)) for role in roles]


@dataclass(frozen=True)
class TiledMatmul(Routine[Matmul]):
    """Blocks divide its rows or, with `split_k`, its depth. A tile is `height` by `width`."""

    shared_bytes: ClassVar[int] = 48 * 1024
    height: int
    width: int
    step: int  # A tile's extent along the depth.
    split_k: bool = False

    def spaces(self) -> list[Space]:
        return spaces_of(self.kernel)

    @property
    def cut(self) -> Space:
        return self.spaces()[3 if self.split_k else 1]

    def tiles(self, rows: Any) -> Any:
        down, across = self._grid(rows)
        return self.spaces()[0].size(rows) * down * across

    def round_trips(self, rows: int) -> float:
        _, height, _, depth = (space.size(rows) for space in self.spaces())
        bands = 1 if self.split_k else ceil_divide(height, self.height)
        return self.tiles(rows) * bands * (ceil_divide(depth, self.step) + 1)

    def _grid(self, count: Any) -> tuple[Any, Any]:
        _, rows, columns, _ = self.spaces()
        down = ceil_divide(rows.size(count), self.height) if self.split_k else 1
        return down, ceil_divide(columns.size(count), self.width)

    def emit(
        self, code: GpuBuilder, addresses: Sequence[Value], rows: Index, tile: Index, span: Span
    ) -> None:
        elements = Elements(code, self.kernel, self.aligned, addresses)
        products, row_space, column_space, depth_space = self.spaces()
        down, across = self._grid(rows)
        rest, strip = div_mod(tile, across)
        product, band = div_mod(rest, down)
        at, columns = products.position(product), Span(strip * self.width, column_space.size(rows))
        if self.split_k:
            stop, depth, tops = row_space.size(rows), span, iter([band * self.height])
        else:
            stop, depth, tops = span.stop, depth_space.whole(rows), code.range(*span, self.height)

        lanes = Lanes(column_space.last, VECTOR) if column_space.divides_into(VECTOR) else ONE
        spacing = self.width // lanes.count
        place, column = div_mod(code.thread, spacing)
        column *= lanes.count
        index = column + columns.start
        here, in_bounds = at | column_space.position(index), index < columns.stop
        totals = Totals(elements, lanes)
        for top in tops:
            with code.scope():
                sums = self._sums(elements, at, Span(top, stop), columns, depth)
                with code.when(in_bounds):
                    for row in code.range(
                        place, minimum(stop - top, self.height), THREADS // spacing
                    ):
                        results = code.load_vector(sums.at(row, column), lanes.count)
                        elements.run(here | row_space.position(top + row), lanes, totals, results)
                code.barrier()
        totals.finish(here, in_bounds & place.equals(0), THREADS // spacing, spacing)

    def _sums(
        self, elements: Elements, at: Position, rows: Span, columns: Span, depth: Span
    ) -> SharedTile:
        """One tile of the product, in shared memory."""
        code, kind = elements.code, sum_kind(self.kernel)
        narrow = self.kernel.narrowed_to == "bfloat16"
        with code.scope():
            left = _TileLoader(self, elements, LEFT, at, rows)
            right = _TileLoader(self, elements, RIGHT, at, columns)
            shape = self.height, self.width, self.step
            sums = (TensorCores if narrow else RegisterTile)(code, kind, *shape)
            buffer = code.variable(0)
            for operand in (left, right):
                operand.fetch(depth)
            for k in code.range(*depth, self.step):
                tiles = [operand.to_shared(buffer.load()) for operand in (left, right)]
                code.barrier()
                for operand in (left, right):
                    operand.fetch(Span(k + self.step, depth.stop))
                sums.add(*tiles)
                buffer.store(buffer.load() ^ 1)
            code.barrier()
        pitch = self.width + PADDING
        result = SharedTile(code.shared(kind, self.height * pitch), pitch, 1)
        sums.store(result, *tiles)
        code.barrier()
        return result


class _TileLoader:
    """Double-buffers an operand's tiles: from global memory, through registers, to shared memory.

    A tile keeps the operand's own order of axes, so that loads and stores are both coalesced.
    """

    def __init__(
        self, routine: TiledMatmul, elements: Elements, slot: int, at: Position, own: Span
    ) -> None:
        self._elements, self._slot, self._code = elements, slot, elements.code
        nest, code, step = routine.kernel, elements.code, routine.step
        space, self._depth = routine.spaces()[1 + slot], routine.spaces()[3]
        size = (routine.height, routine.width)[slot]

        def is_contiguous(each: Space) -> bool:
            return each.last is not None and abs(nest.accesses[slot].strides[each.last]) == 1

        by_depth = is_contiguous(self._depth) or not is_contiguous(space)
        along = self._depth if by_depth else space
        wide = along.divides_into(VECTOR) and is_vector(nest, routine.aligned, slot, along.last)
        self._lanes = lanes = Lanes(along.last, VECTOR) if wide else ONE
        lines, length = (size, step) if by_depth else (step, size)
        self._strides = (length + PADDING, 1) if by_depth else (1, length + PADDING)
        self._elements_in_tile = lines * (length + PADDING)
        self._shared = code.shared(sum_kind(nest), 2 * self._elements_in_tile)

        per_line = length // lanes.count
        line, within = div_mod(code.thread, per_line)
        within *= lanes.count
        self._takes_part: Any = line < lines if lines * per_line < THREADS else True
        self._places = [
            (line + more, within) if by_depth else (within, line + more)
            for more in range(0, lines, THREADS // per_line)
        ]
        # Rows past the end repeat the last, and the epilogue leaves their sums out.
        last = own.stop - (1 if by_depth else lanes.count)
        self._positions = {
            index: at | space.position(minimum(index + own.start, last))
            for index in dict.fromkeys(index for index, _ in self._places)
        }
        self._zero = code.literal(0, STORED[nest.accesses[slot].dtype])
        self._held = [[code.variable(self._zero) for _ in range(lanes.count)] for _ in self._places]

    def fetch(self, depth: Span) -> None:
        """Start to load the tile at the start of `depth`, with zeros past its end."""
        code = self._code
        for k in dict.fromkeys(k for _, k in self._places):
            pairs = zip(self._places, self._held, strict=True)
            loads = [(index, cells) for (index, its), cells in pairs if its is k]
            for cell in (cell for _, cells in loads for cell in cells):
                cell.store(self._zero)
            with code.when((k + depth.start < depth.stop) & self._takes_part):
                at = self._depth.position(k + depth.start)
                for index, cells in loads:
                    values = self._elements.read(
                        self._slot, self._positions[index] | at, self._lanes
                    )
                    for cell, value in zip(cells, values, strict=True):
                        cell.store(value)

    def to_shared(self, buffer: Value) -> SharedTile:
        start: Pointer = self._shared + buffer * self._elements_in_tile
        tile = SharedTile(start, *self._strides)
        with self._code.when(self._takes_part):
            for place, cells in zip(self._places, self._held, strict=True):
                values = [self._elements.factor(self._slot, cell.load()) for cell in cells]
                self._code.store_vector(tile.at(*place), values)
        return tile


def choose_tiling(
    nest: Matmul, aligned: frozenset[int], rows: int, gpu: Gpu, *, may_split_k: bool
) -> tuple[TiledMatmul, Sharding]:
    """The tile size and split-K that a rough model of cycles finds quickest for about `rows`."""
    return min(_candidates(nest, aligned, rows, gpu, may_split_k), key=lambda x: x[0])[1:]


def short_tile(routine: TiledMatmul, height: int) -> TiledMatmul:
    """The same matmul with tiles of few rows, for a chain, whose block takes every column."""
    nest = routine.kernel
    wide = spaces_of(nest)[2].per_row > 64 and _fits(nest, height, 128, 16)
    width = 128 if wide else 64
    return TiledMatmul(nest, routine.aligned, height, width, _step(nest, height, width))


def _candidates(
    nest: Matmul, aligned: frozenset[int], count: int, gpu: Gpu, may_split_k: bool
) -> Iterator[tuple[float, TiledMatmul, Sharding]]:
    _, rows, _, depth = spaces_of(nest)
    rate = _BFLOAT16_RATE if nest.narrowed_to == "bfloat16" else _FLOAT_RATE
    for height, width in _SHAPES:
        step = _step(nest, height, width)
        if not _fits(nest, height, width, step):
            continue
        whole = TiledMatmul(nest, aligned, height, width, step)
        split = TiledMatmul(nest, aligned, height, width, step, split_k=True)
        tiles, steps = split.tiles(count), ceil_divide(depth.size(count), step)
        work = step * (height * width / rate + (height + width) / _COPY_RATE)
        cycles = functools.partial(_cycles, gpu, tiles, steps, work)
        if not may_split_k or (not depth.scaled and depth.per_row <= _LONGEST_SUM):
            yield cycles(1), whole, Sharding(rows.per_row, rows.scaled, height)
        if may_split_k:
            wanted, smallest = max(gpu.enough_blocks // tiles, 1), 2 * step
            largest = round_up(_LONGEST_SUM, smallest)
            sharding = Sharding(depth.per_row, depth.scaled, smallest, wanted, largest)
            shards = sharding.count(count)
            adding = _SECOND_PASS + shards * tiles * height * width / (8 * gpu.multiprocessors)
            yield cycles(shards) + adding, split, sharding


def _cycles(gpu: Gpu, tiles: int, steps: int, work: float, shards: int) -> float:
    """A step takes its arithmetic's time or a load's latency, which two blocks on an SM share."""
    blocks = ceil_divide(tiles * shards, gpu.multiprocessors)
    return (ceil_divide(steps, shards) + 1) * max(work * blocks, _LATENCY * ceil_divide(blocks, 2))


def _step(nest: Matmul, height: int, width: int) -> int:
    """A tile's depth. A deeper one waits for memory less often, if it is full and it fits."""
    depth = spaces_of(nest)[3]
    fills = depth.scaled or depth.per_row % 32 == 0 or depth.per_row > 200
    return 32 if fills and _fits(nest, height, width, 32) else 16


def _fits(nest: Matmul, height: int, width: int, step: int) -> bool:
    operands = 2 * sum(size * step + PADDING * max(size, step) for size in (height, width))
    elements = max(operands, height * (width + PADDING))
    return elements * sum_kind(nest).bits // 8 <= TiledMatmul.shared_bytes

"""Chooses a matmul's tile, and whether to cut its sum among blocks, by a rough count of cycles."""

from __future__ import annotations

from collections.abc import Iterator

from dunnock.compiler.cuda.gpu import Gpu
from dunnock.compiler.cuda.indices import ceil_divide, round_up
from dunnock.compiler.cuda.routines.elements import sum_kind
from dunnock.compiler.cuda.routines.matmul import PADDING, TiledMatmul, spaces_of
from dunnock.compiler.cuda.sharding import Sharding
from dunnock.compiler.kernels import Matmul

# Each has at least 1,024 sums, which is one of the tensor cores' blocks for each warp.
_SHAPES = (
    *((128, 64), (64, 64), (128, 32), (256, 16), (32, 64), (64, 32), (128, 16), (16, 128)),
    *((32, 32), (16, 64), (64, 16)),
)
_LONGEST_SUM = 4096  # With more terms one after another, float32 would lose its accuracy.
# In cycles: the wait for a load, and what it costs to add up partial results afterwards.
_LATENCY, _SECOND_PASS = 600, 4000
_MULTIPLY_ADDS_PER_CYCLE, _ROUNDED_PER_CYCLE, _COPIES_PER_CYCLE = 100, 200, 5


def tiled(
    nest: Matmul, aligned: frozenset[int], rows: int, gpu: Gpu, *, may_cut_sum: bool
) -> tuple[TiledMatmul, Sharding]:
    """The quickest routine for about so many `rows`."""
    return min(_candidates(nest, aligned, rows, gpu, may_cut_sum), key=lambda x: x[0])[1:]


def low_tile(routine: TiledMatmul, height: int) -> TiledMatmul:
    """The same product in tiles of few rows, for a block that takes all their columns."""
    nest = routine.kernel
    wide = spaces_of(nest)[2].per_row > 64 and _fits(nest, height, 128, 16)
    width = 128 if wide else 64
    return TiledMatmul(nest, routine.aligned, height, width, _step(nest, height, width))


def _candidates(
    nest: Matmul, aligned: frozenset[int], count: int, gpu: Gpu, may_cut_sum: bool
) -> Iterator[tuple[float, TiledMatmul, Sharding]]:
    _, rows, _, depth = spaces_of(nest)
    rate = _ROUNDED_PER_CYCLE if nest.narrowed_to == "bfloat16" else _MULTIPLY_ADDS_PER_CYCLE
    for height, width in _SHAPES:
        step = _step(nest, height, width)
        if not _fits(nest, height, width, step):
            continue
        whole = TiledMatmul(nest, aligned, height, width, step)
        split = TiledMatmul(nest, aligned, height, width, step, cuts_sum=True)
        tiles, steps = split.tiles(count), ceil_divide(depth.size(count), step)
        work = step * (height * width / rate + (height + width) / _COPIES_PER_CYCLE)

        def cycles(
            shards: int, tiles: int = tiles, steps: int = steps, work: float = work
        ) -> float:
            each = ceil_divide(tiles * shards, gpu.multiprocessors)
            return (ceil_divide(steps, shards) + 1) * max(
                work * each, _LATENCY * ceil_divide(each, 2)
            )

        if not may_cut_sum or (not depth.scaled and depth.per_row <= _LONGEST_SUM):
            yield cycles(1), whole, Sharding(rows.per_row, rows.scaled, height)
        if may_cut_sum:
            wanted, smallest = max(gpu.enough_blocks // tiles, 1), 2 * step
            largest = round_up(_LONGEST_SUM, smallest)
            sharding = Sharding(depth.per_row, depth.scaled, smallest, wanted, largest)
            shards = sharding.count(count)
            adding = _SECOND_PASS + shards * tiles * height * width / (8 * gpu.multiprocessors)
            yield cycles(shards) + adding, split, sharding


def _step(nest: Matmul, height: int, width: int) -> int:
    """A longer step waits for memory less often, if the sum fills it and the tiles fit."""
    depth = spaces_of(nest)[3]
    fills = depth.scaled or depth.per_row % 32 == 0 or depth.per_row > 200
    return 32 if fills and _fits(nest, height, width, 32) else 16


def _fits(nest: Matmul, height: int, width: int, step: int) -> bool:
    operands = 2 * sum(size * step + PADDING * max(size, step) for size in (height, width))
    elements = max(operands, height * (width + PADDING))
    return elements * sum_kind(nest).bits // 8 <= TiledMatmul.shared_bytes

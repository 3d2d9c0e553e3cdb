"""Chooses a matmul's tile size, and whether to use split-K, by a rough model of cycles."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from dunnock.compiler.cuda.gpu import Gpu
from dunnock.compiler.cuda.indices import ceil_divide, round_up
from dunnock.compiler.cuda.routines.elements import sum_kind
from dunnock.compiler.cuda.routines.matmul import PADDING, TiledMatmul, spaces_of
from dunnock.compiler.cuda.sharding import Sharding
from dunnock.compiler.kernels import Matmul

# Each has at least 1,024 elements: one 16 x 8 tensor-core fragment for each of the 8 warps.
_SHAPES = (
    *((128, 64), (64, 64), (128, 32), (256, 16), (32, 64), (64, 32), (128, 16), (16, 128)),
    *((32, 32), (16, 64), (64, 16)),
)
_LONGEST_SUM = 4096  # A longer serial sum would lose accuracy in float32.
# In cycles: a load's latency, and the fixed cost of adding up split-K's partial results.
_LATENCY, _SECOND_PASS = 600, 4000
_MULTIPLY_ADDS_PER_CYCLE, _ROUNDED_PER_CYCLE, _COPIES_PER_CYCLE = 100, 200, 5


def choose_tiling(
    nest: Matmul, aligned: frozenset[int], rows: int, gpu: Gpu, *, may_split_k: bool
) -> tuple[TiledMatmul, Sharding]:
    """The quickest routine for a batch of about `rows` rows."""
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
    rate = _ROUNDED_PER_CYCLE if nest.narrowed_to == "bfloat16" else _MULTIPLY_ADDS_PER_CYCLE
    for height, width in _SHAPES:
        step = _step(nest, height, width)
        if not _fits(nest, height, width, step):
            continue
        whole = TiledMatmul(nest, aligned, height, width, step)
        split = TiledMatmul(nest, aligned, height, width, step, split_k=True)
        tiles, steps = split.tiles(count), ceil_divide(depth.size(count), step)
        work = step * (height * width / rate + (height + width) / _COPIES_PER_CYCLE)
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

"""Fuses dependent jobs into one launch: a *chain*.

If row i of each job depends only on row i of the earlier ones, one block can take a few rows
through them all, with only block barriers in between. A softmax, a layer norm or a small MLP's
whole pass is then one launch. A *unit* is the smallest piece that can't be divided between blocks:
a row of the batch, or a part of one, such as a position in a transformer.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from dunnock.compiler.buffers import Buffer
from dunnock.compiler.cuda.builder import VECTOR
from dunnock.compiler.cuda.gpu import THREADS, Gpu
from dunnock.compiler.cuda.indices import Sharding, floor_pow2
from dunnock.compiler.cuda.jobs import Job, typical_rows
from dunnock.compiler.cuda.routines.elements import kept_and_reduced
from dunnock.compiler.cuda.routines.matmul import TiledMatmul
from dunnock.compiler.cuda.routines.row_loop import RowLoop
from dunnock.compiler.kernels import Nest
from dunnock.graph.types import MAXIMUM_LENGTH

PRODUCT_ROWS = 16  # The fewest rows for a block that repay its reading a matrix of weights.
_MOST_JOBS = 32
# Limits on one block's work in a job: its elements, and the weights that it reads.
_MOST_ELEMENTS, _MOST_WEIGHTS = 32 * THREADS, 2**14
_LONGEST_SHARD = 256  # In multiples of the smallest shard. A longer sum would lose accuracy.


def chain_sharding(jobs: Sequence[Job], gpu: Gpu) -> Sharding | None:
    """How blocks would share the jobs' units, or `None` if the jobs can't be a chain."""
    if len(jobs) > _MOST_JOBS or not all(map(_may_join, jobs)):
        return None
    [rows, *others] = {job.call.rows if job.routine.cut.scaled else None for job in jobs}
    finest = math.gcd(*(job.routine.cut.extents[0] for job in jobs))
    units = next((n for n in (finest, 1) if not others and _stays_within_units(jobs, n)), None)
    if units is None:
        return None

    widest = max(_width(job) * job.routine.cut.per_row // units for job in jobs)
    each = widest * units * typical_rows(rows) // gpu.enough_blocks
    smallest = floor_pow2(min(max(each, THREADS), 2 * VECTOR * THREADS) // max(widest, 1))
    if any(isinstance(job.routine, TiledMatmul) for job in jobs):
        smallest = PRODUCT_ROWS
    if smallest * widest > _MOST_ELEMENTS:
        return None
    if not any(job.shards for job in jobs):
        return Sharding(units, rows is not None, smallest)
    return Sharding(units, rows is not None, smallest, gpu.enough_blocks, smallest * _LONGEST_SHARD)


def _may_join(job: Job) -> bool:
    routine = job.routine
    if not isinstance(routine, RowLoop | TiledMatmul) or not routine.cut.numbers:
        return False
    kept, reduced = kept_and_reduced(routine.kernel)
    if routine.cut == reduced and (not job.shards or kept.scaled):
        return False  # It is split along its sum, into a number of shards that can't change.
    if isinstance(routine, RowLoop):
        return True
    products, rows, columns, depth = routine.spaces()
    plain = not routine.split_k and not products.numbers and rows.scaled and rows.per_row == 1
    return plain and columns.per_row * depth.per_row <= _MOST_WEIGHTS


def _width(job: Job) -> int:
    """How many elements a job has for each index of the space that blocks divide."""
    spaces = kept_and_reduced(job.routine.kernel)
    size = math.prod(space.size(typical_rows(job.call.rows)) for space in spaces)
    return size // max(job.routine.cut.size(typical_rows(job.call.rows)), 1)


def _stays_within_units(jobs: Sequence[Job], units: int) -> bool:
    """Whether no two units touch the same part of a buffer that passes between the jobs."""
    written = {buffer for job in jobs for buffer in job.call.written}
    uses: dict[Buffer, list[tuple[Job, int]]] = defaultdict(list)
    for job in jobs:
        for slot, view in enumerate(job.call.views):
            uses[view.buffer].append((job, slot))
    for buffer in written:
        if len({job for job, _ in uses[buffer]}) > 1:
            pitches, lows, highs = zip(*(_reach(*use, units) for use in uses[buffer]), strict=True)
            if len(set(pitches)) > 1 or max(highs) - min(lows) >= pitches[0]:
                return False
    return True


def _reach(job: Job, slot: int, units: int) -> tuple[int, float, float]:
    """An access's stride between units, and the lowest and highest offsets of its first unit."""
    nest, first = job.call.kernel, job.routine.cut.numbers[0]
    assert isinstance(nest, Nest)
    access, within = nest.accesses[slot], nest.axes[first].extent // units
    moves: list[float] = [access.strides[first] * (within - 1)]
    for number, (axis, stride) in enumerate(zip(nest.axes, access.strides, strict=True)):
        if number != first and stride:
            moves.append(stride * (math.inf if axis.scaled else axis.extent - 1))
    if lookup := access.lookup:
        bounded = lookup.limit is not None and lookup.limit < MAXIMUM_LENGTH
        moves.append(lookup.stride * (lookup.limit - 1) if lookup.limit and bounded else math.inf)
    offset = job.call.views[slot].offset
    low, high = (offset + sum(pick(move, 0) for move in moves) for pick in (min, max))
    return access.strides[first] * within, low, high

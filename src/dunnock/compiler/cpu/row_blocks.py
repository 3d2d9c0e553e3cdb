"""Cache blocking: consecutive kernels run on a few rows at a time, so their results stay in L2."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeGuard

from dunnock.compiler.buffers import Buffer, Home
from dunnock.compiler.cpu.schedule import Mode, RowBlocks, Schedule, Stage, Task, merge_call
from dunnock.compiler.kernels import Kernel, Matmul, Nest, Role
from dunnock.compiler.plan import Call
from dunnock.graph.types import Rows

# The fewest rows that amortise rereading the weights, or adding to their gradient, for each block.
_MATMUL_ROWS, _MATMUL_DEPTH, _SUMMED_ROWS = 96, 48, 32
_WHOLE_TILES = 24  # A multiple of the usual heights of a tile.
_MERGE_PASSES = 3  # A block's sum is written, read, and added to the total.
_MARGIN = 2  # Some of the reused data would have been cached even without blocking.
_LEAST_PREFETCHED_BYTES = 8192  # A tile takes about this much from the prefetch queue at once.


def block_rows(schedule: Schedule, cache_bytes: int) -> Schedule:
    """The schedule, with each run of calls that can share a block size as one task."""
    tasks = [task for stage in schedule.stages for task in stage.tasks]
    uses = Counter(view.buffer for task in tasks for view in task.views)
    loops = (stage.loop for stage in schedule.stages if stage.loop)
    uses.update(view.buffer for loop in loops for view in loop.views)

    def blocked(stage: Stage) -> Stage:
        if stage.mode is not Mode.SHARDED:
            return stage
        return Stage(stage.mode, tuple(_tasks(stage.tasks, uses, cache_bytes // 2)))

    return dataclasses.replace(schedule, stages=[*map(blocked, schedule.stages)])


def _tasks(tasks: Sequence[Task], uses: Counter[Buffer], budget: int) -> Iterator[Task]:
    """Each call has a range of block sizes that suit it. A run ends where the ranges diverge."""
    run: list[Call] = []
    least, most = 1, math.inf
    for task in tasks:
        if not isinstance(task, Call) or not _is_row_by_row(task):
            yield from _as_blocks(run, least, most, uses)
            yield task
            run, least, most = [], 1, math.inf
            continue
        fewest = _fewest_rows(task)
        fitting = max(budget // _row_bytes(task), fewest)
        if run and (task.rows != run[0].rows or max(least, fewest) > 2 * min(most, fitting)):
            yield from _as_blocks(run, least, most, uses)
            run, least, most = [], 1, math.inf
        run.append(task)
        least, most = max(least, fewest), min(most, fitting)
    yield from _as_blocks(run, least, most, uses)


def _is_row_by_row(call: Call) -> bool:
    """Whether it can run on a block of rows: no lookups, and no sum that accumulates in place."""
    pairs = zip(call.views, call.kernel.accesses, strict=True)
    batched = [(view.buffer, access) for view, access in pairs if view.buffer.type.rows]
    own = all(buffer.type.rows == call.rows and not access.lookup for buffer, access in batched)
    sums = all(
        buffer.type.rows or (buffer.home is Home.PARTIAL and not store.accumulates)
        for buffer, store in zip(call.written, call.kernel.stores, strict=True)
    )
    return isinstance(call.kernel, Nest) and own and sums and _row_bytes(call) > 0


def _row_bytes(call: Call) -> int:
    return sum(buffer.row_bytes for buffer in {v.buffer for v in call.views} if buffer.type.rows)


def _fewest_rows(call: Call) -> int:
    nest = call.kernel
    assert isinstance(nest, Nest)
    role = next(axis.role for axis in nest.axes if axis.scaled)
    if role is Role.REDUCED:
        wanted = _MATMUL_DEPTH if isinstance(nest, Matmul) else _SUMMED_ROWS
    else:
        wanted = _MATMUL_ROWS if isinstance(nest, Matmul) and role is not Role.KEPT else 1
    return -(-wanted // max(nest.size(nest.axes_of(role)), 1))


def _pays(uses: Counter[Buffer], size: int) -> bool:
    """Whether the cache hits that blocking gains outweigh rereading the weights for each block."""
    found = sum(b.row_bytes * count for b, count in uses.items() if b.type.rows and count > 1)
    fixed = (buffer for buffer in uses if not buffer.type.rows)
    fetched = sum(b.row_bytes * (_MERGE_PASSES if b.home is Home.PARTIAL else 1) for b in fixed)
    return size * found > _MARGIN * fetched


def _as_blocks(run: list[Call], least: int, most: float, uses: Counter[Buffer]) -> Iterator[Task]:
    inside = Counter(view.buffer for call in run for view in call.views)
    size = max(least, int(most)) if len(run) > 1 else 0
    if not _pays(inside, size):
        yield from run
        return
    rows = run[0].rows
    assert isinstance(rows, Rows)
    size -= size % _WHOLE_TILES if size >= 2 * _WHOLE_TILES else 0
    private = {b for b in inside if b.type.rows and b.home is Home.SCRATCH and inside[b] == uses[b]}
    shared = (b for b in inside if b.type.rows and b not in private)
    prefetched = tuple(b for b in shared if size * b.row_bytes >= _LEAST_PREFETCHED_BYTES)
    prefetched = prefetched if any(_can_prefetch(call.kernel) for call in run) else ()
    calls: list[Call] = []
    totals = {}
    for call in run:
        sums = {b: Buffer(b.type, Home.PARTIAL) for b in call.written if not b.type.rows}
        views = (dataclasses.replace(v, buffer=sums.get(v.buffer, v.buffer)) for v in call.views)
        kernel = call.kernel
        if prefetched and _can_prefetch(kernel):
            kernel = dataclasses.replace(kernel, prefetches=True)
        calls.append(dataclasses.replace(call, kernel=kernel, views=tuple(views)))
        for total, store in zip(call.written, call.kernel.stores, strict=True):
            if total in sums:
                calls.append(merge_call(sums[total], total, store.combine or "add", call.origin))
                totals[sums[total]] = total
    yield RowBlocks(rows, size, tuple(calls), frozenset(private), totals, prefetched)


def _can_prefetch(nest: Kernel) -> TypeGuard[Matmul]:
    """A matmul on packed weights prefetches those, and the other kinds leave memory busy."""
    return isinstance(nest, Matmul) and not (nest.packed or nest.narrowed_to or nest.is_depthwise)

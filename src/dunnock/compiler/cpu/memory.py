"""The memory plan: when each buffer is live, and which results overwrite their operands."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from dunnock.compiler.buffers import Buffer, Home, Life, place
from dunnock.compiler.cpu.schedule import Mode, RowBlocks, Schedule
from dunnock.compiler.kernels import Elimination, Matmul
from dunnock.compiler.llvm.target import CACHE_LINE, odd_multiple
from dunnock.compiler.passes.lowered import Running
from dunnock.compiler.plan import Call, CountedLoop, TimeLoop
from dunnock.graph.types import Rows

# Fixed scratch, partial results, or the scratch of one row type. A shard has its own of the last
# two, and in a region of rows every size and offset is multiplied by the shard's row count.
Region = Home | Rows


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[Buffer, int]
    sizes: dict[Region, int]


def region_of(buffer: Buffer) -> Region:
    rows = buffer.type.rows
    return rows.layout.samples if isinstance(rows, Running) else rows or buffer.home


def plan_memory(schedule: Schedule) -> MemoryPlan:
    hosts: dict[Buffer, Buffer] = {}
    lives = _lives(_uses(schedule, in_one_row=True), hosts)
    for result, operand in _overwritable(schedule):
        host = hosts.get(operand, operand)
        # In place only if the operand's last use and the result's first are this one call.
        if result not in hosts and lives[host][1] - lives[result][0] == 1:
            lives[host], hosts[result] = (lives[host][0], lives.pop(result)[1]), host
    lives = _lives(_uses(schedule, in_one_row=False), hosts)

    regions: dict[Region, dict[Buffer, Life]] = defaultdict(dict)
    for buffer, life in lives.items():
        regions[region_of(buffer)][buffer] = life
    offsets: dict[Buffer, int] = {}
    sizes: dict[Region, int] = {}
    for region, own in regions.items():
        placed, sizes[region] = place(
            own, lambda buffer: odd_multiple(buffer.row_bytes, CACHE_LINE)
        )
        offsets |= placed
    offsets |= {buffer: offsets[host] for buffer, host in hosts.items()}
    return MemoryPlan(offsets, sizes)


def _lives(
    uses: Iterator[tuple[Buffer, int, int]], hosts: dict[Buffer, Buffer]
) -> dict[Buffer, Life]:
    lives: dict[Buffer, Life] = {}
    for used, first, last in uses:
        if (buffer := hosts.get(used, used)).home is not Home.EXTERNAL:
            start, stop = lives.get(buffer, (first, last))
            lives[buffer] = min(start, first), max(stop, last)
    return lives


def _overwritable(schedule: Schedule) -> Iterator[tuple[Buffer, Buffer]]:
    """Pairs of a call's result and an operand that it reads only at the element being written.

    Writing over the operand finds each line already in the cache.
    """
    sharded = [stage for stage in schedule.stages if stage.mode is Mode.SHARDED]
    blocks = (task for stage in sharded for task in stage.tasks if isinstance(task, RowBlocks))
    private = {buffer for task in blocks for buffer in task.private}
    calls = (call for stage in sharded for call in stage.calls)
    for call in (call for call in calls if not isinstance(call.kernel, Matmul | Elimination)):
        ways: dict[Buffer, set[tuple[object, ...]]] = defaultdict(set)
        for view, access in zip(call.views, call.kernel.accesses, strict=True):
            ways[view.buffer].add((view.offset, view.moves, access))
        for store, result in zip(call.kernel.stores, call.written, strict=True):
            if store.combine or call.kernel.accesses[store.access].lookup or len(ways[result]) > 1:
                continue
            for operand in ways:
                alike = operand.type == result.type and operand.home is result.home is Home.SCRATCH
                alike &= (operand in private) == (result in private)
                if alike and ways[operand] == ways[result] and operand not in call.written:
                    yield result, operand


def _uses(schedule: Schedule, *, in_one_row: bool) -> Iterator[tuple[Buffer, int, int]]:
    """Each use of a buffer, with the span of time for which it keeps the buffer alive.

    `in_one_row` ignores that blocks of rows repeat their calls, as overwriting in place may.
    """
    clock, began = itertools.count(), dict[CountedLoop, int]()
    for stage in (schedule.prologue, *schedule.stages):
        start = next(clock)
        if loop := stage.loop:
            yield from ((view.buffer, began.setdefault(loop, start), start) for view in loop.views)
        for task in stage.tasks:
            # The calls of a split stage overlap in time, as the passes of a loop do.
            first = start if stage.mode is Mode.SPLIT else next(clock)
            lasting = task.views
            for call in () if isinstance(task, Call) else task.calls:
                span = next(clock), next(clock)
                yield from ((view.buffer, *span) for view in call.views)
            if isinstance(task, RowBlocks):
                shared = (view for view in lasting if view.buffer not in task.private)
                lasting = () if in_one_row else tuple(shared)
            elif isinstance(task, TimeLoop):
                outer = (x for x in lasting if not isinstance(x.buffer.type.rows, Running))
                lasting = (task.rows, *outer)
            last = next(clock)
            yield from ((view.buffer, first, last) for view in lasting)
        # Shards run at their own pace, so partial sums stay live for the whole stage.
        end = next(clock)
        partials = (b for call in stage.calls for b in call.written if b.home is Home.PARTIAL)
        yield from ((buffer, start, end) for buffer in partials)
    yield schedule.fault, end, end

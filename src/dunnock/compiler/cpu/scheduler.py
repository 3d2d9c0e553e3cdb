"""Arranges a plan's kernels in stages, and says how threads share each."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from dunnock.compiler.buffers import Home
from dunnock.compiler.cpu.schedule import Mode, Schedule, Stage, merging
from dunnock.compiler.kernels import Attention, Axis, Role, Unique
from dunnock.compiler.plan import Call, Plan, Time, Timed

# Work that takes about ten microseconds: the least that is worth handing to another thread.
THREAD_WORK = 400_000


def schedule(plan: Plan) -> Schedule:
    stages = [*_stages(plan.work), Stage(Mode.GUARD, ()), *_stages(plan.updates)]
    prologue = Stage(Mode.SERIAL, tuple(plan.prologue))
    return Schedule(stages, plan.arguments, plan.bound, plan.fault, prologue)


def _stages(tasks: Sequence[Timed]) -> Iterator[Stage]:
    for number, timed in itertools.groupby(tasks, key=lambda each: each[0].stage):
        if number % 2:
            stage = Stage(Mode.SHARDED, tuple(task for _, task in timed))
            yield stage
            yield from _merge(stage)
        else:
            yield from _fixed_stages(
                [(time, task) for time, task in timed if isinstance(task, Call)]
            )


def _fixed_stages(calls: Sequence[tuple[Time, Call]]) -> Iterator[Stage]:
    """Small calls run in order on one thread. Large ones of one time are split across threads."""
    serial: list[Call] = []
    for _, moment in itertools.groupby(calls, key=lambda timed: timed[0]):
        split = []
        for _, call in moment:
            if ranged := _by_range(call):
                split.append(ranged)
            else:
                serial.append(call)
        if split:
            yield from [Stage(Mode.SERIAL, tuple(serial))] if serial else []
            yield Stage(Mode.SPLIT, tuple(split))
            serial = []
    if serial:
        yield Stage(Mode.SERIAL, tuple(serial))


def _by_range(call: Call) -> Call | None:
    """The call with its first axis as rows, if it is large and those rows are independent."""
    kernel = call.kernel
    if isinstance(kernel, Unique) or kernel.work < 2 * THREAD_WORK:
        return None
    if isinstance(kernel, Attention):
        ranged = dataclasses.replace(kernel, segments=Axis(1, scaled=True))
        return Call(ranged, call.views, kernel.segments.extent, call.origin)
    first, fills = kernel.axes[0], [term.function for term in kernel.terms] == ["literal"]
    ordered = fills or any(store.accumulates for store in kernel.stores)  # These two come in pairs.
    if ordered or first.role not in (Role.KEPT, Role.ROW):
        return None
    axes = (Axis(1, first.role, scaled=True), *kernel.axes[1:])
    return Call(dataclasses.replace(kernel, axes=axes), call.views, first.extent, call.origin)


def _merge(stage: Stage) -> Iterator[Stage]:
    """For each partial result of a stage, a call that joins another shard's to the first's."""
    combines = {
        call.views[store.access].buffer: store.combine or "add"
        for call in stage.calls
        for store in call.kernel.stores
    }
    partials = (buffer for buffer in combines if buffer.home is Home.PARTIAL)
    calls = [merging(each, each, combines[each], "merging shards") for each in partials]
    if calls:
        yield Stage(Mode.MERGE, tuple(calls))

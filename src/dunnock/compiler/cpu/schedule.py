"""Arranges a plan's calls in stages between barriers, and says how threads share each stage."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dunnock.compiler.buffers import Buffer, Home, StridedView
from dunnock.compiler.cpu.sinking import sink_expanding_calls
from dunnock.compiler.kernels import (
    Access,
    Attention,
    Axis,
    Elimination,
    Map,
    Matmul,
    Role,
    Store,
    Term,
    Unique,
)
from dunnock.compiler.plan import BufferNames, Call, CountedLoop, Plan, Time, Timed, TimeLoop
from dunnock.graph.types import Rows

# Work that takes about ten microseconds: the least that is worth handing to another thread.
THREAD_WORK = 400_000
_SHORTEST_SHARED = 16  # Less than a vector needs so little code that a kernel of its own is cheap.


@dataclass(frozen=True)
class RangeCall(Call):
    """A call on fixed shapes whose scaled axis has a known `extent`, which threads can divide."""

    extent: int

    @property
    def work(self) -> int:
        return self.kernel.work * self.extent


def merge_call(part: Buffer, total: Buffer, combine: str, origin: str) -> RangeCall:
    """The call that combines a partial result into a total."""
    dtype = total.type.dtype
    nest = Map(
        (Axis(1, scaled=True),),
        (Access(dtype, (1,)),) * 2,
        (Term("load", dtype),),
        (Store(0, 1, combine, accumulates=True),),
    )
    views = StridedView(part, 0, (1,)), StridedView(total, 0, (1,))
    return RangeCall(nest, views, None, origin, total.type.row_size)


@dataclass(frozen=True)
class RowBlocks:
    """Cache blocking: calls that all run on one block of `size` rows before the next block.

    Only these calls use the `private` buffers, so every block reuses the same memory. `totals` maps
    the buffer of one block's sum over rows to the running total, which the first block writes.
    During one block, the matmuls prefetch the next block of each of the `prefetched` buffers.
    """

    rows: Rows
    size: int
    calls: tuple[Call, ...]
    private: frozenset[Buffer]
    totals: Mapping[Buffer, Buffer]
    prefetched: tuple[Buffer, ...]

    @property
    def views(self) -> tuple[StridedView, ...]:
        return tuple(view for call in self.calls for view in call.views)

    def __str__(self) -> str:
        return f"for each block of {self.size} rows:"


Task = Call | RowBlocks | TimeLoop


class Mode(enum.Enum):
    SERIAL = "on one thread"
    SHARDED = "on shards of samples"
    SPLIT = "on ranges of each call"
    MERGE = "adding the other shards' partial results to the first's"
    GUARD = "stop here if a check failed"
    # These two bracket the stages of a counted loop.
    REPEAT = "repeat"
    END = "end of the pass"


@dataclass(frozen=True)
class Stage:
    """The work between two barriers."""

    mode: Mode
    tasks: tuple[Task, ...] = ()
    loop: CountedLoop | None = None

    @property
    def calls(self) -> Iterator[Call]:
        for task in self.tasks:
            yield from [task] if isinstance(task, Call) else task.calls


@dataclass(frozen=True)
class Schedule:
    stages: Sequence[Stage]
    arguments: Sequence[Buffer]  # Given anew at each call: the inputs, then the outputs.
    bound: Sequence[Buffer]  # The other leaves: variables, constants and the batch's tables.
    fault: Buffer
    prologue: Stage  # It runs first if a weight has changed since it last did.

    @property
    def calls(self) -> list[Call]:
        return [call for stage in self.stages for call in stage.calls]

    @property
    def segments(self) -> list[list[Stage]]:
        """The stages, split at each all-reduce: after a merge, MPI ranks add their results too."""
        segments: list[list[Stage]] = [[]]
        depth = 0  # A program for MPI has no counted loops, so a merge in one is not a split.
        for stage in self.stages:
            segments[-1].append(stage)
            depth += (stage.mode is Mode.REPEAT) - (stage.mode is Mode.END)
            if stage.mode is Mode.MERGE and not depth:
                segments.append([])
        return segments

    def __str__(self) -> str:
        names = BufferNames()

        def lines(task: Task) -> Iterator[str]:
            if isinstance(task, Call):
                yield names.line(task)
            else:
                yield str(task)
                yield from ("  " + names.line(call) for call in task.calls)

        text = ["if the weights have changed:"] if self.prologue.tasks else []
        text += ["  " + line for task in self.prologue.tasks for line in lines(task)]
        for stage in self.stages:
            title = stage.loop if stage.mode is Mode.REPEAT else stage.mode.value
            text.append(f"{title}:" if stage.tasks else str(title))
            text += ["  " + line for task in stage.tasks for line in lines(task)]
        return "\n".join(text)


def make_schedule(plan: Plan) -> Schedule:
    work = sink_expanding_calls(plan.work)
    stages = [*_stages(work), Stage(Mode.GUARD), *map(_of_any_length, _stages(plan.updates))]
    prologue = Stage(Mode.SERIAL, tuple(plan.prologue))
    return Schedule(stages, plan.arguments, plan.bound, plan.fault, prologue)


def _stages(tasks: Sequence[Timed]) -> Iterator[Stage]:
    for number, timed in itertools.groupby(tasks, key=lambda each: each[0].stage):
        pending: list[tuple[Time, Call | TimeLoop]] = []
        for time, task in timed:
            if isinstance(task, CountedLoop):
                yield from _fixed_stages(pending)
                yield from _counted(task)
                pending = []
            else:
                pending.append((time, task))
        if number % 2:
            stage = Stage(Mode.SHARDED, tuple(task for _, task in pending))
            yield stage
            yield from _merge(stage)
        else:
            yield from _fixed_stages(pending)


def _counted(loop: CountedLoop) -> Iterator[Stage]:
    yield from _stages(loop.start)
    yield Stage(Mode.REPEAT, loop=loop)
    yield from _stages(loop.body)
    yield Stage(Mode.END, loop=loop)


def _fixed_stages(calls: Sequence[tuple[Time, Call | TimeLoop]]) -> Iterator[Stage]:
    """Small calls run in order on one thread. Large independent ones are split across threads."""
    serial: list[Call] = []
    for _, moment in itertools.groupby(calls, key=lambda timed: timed[0]):
        split = []
        for _, call in moment:
            assert isinstance(call, Call)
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


def _by_range(call: Call) -> RangeCall | None:
    """The call with its first axis as rows, if it is large and those rows are independent."""
    kernel = call.kernel
    if isinstance(kernel, Unique) or kernel.work < 2 * THREAD_WORK:
        return None
    if isinstance(kernel, Attention):
        ranged = dataclasses.replace(kernel, segments=Axis(1, scaled=True))
        return RangeCall(ranged, call.views, None, call.origin, kernel.segments.extent)
    first, fills = kernel.axes[0], [term.function for term in kernel.terms] == ["literal"]
    # A fill must finish before the call that accumulates into it, and a split stage has no order.
    ordered = fills or any(store.accumulates for store in kernel.stores)
    if ordered or first.role not in (Role.KEPT, Role.ROW):
        return None
    return _ranged(call, kernel)


def _ranged(call: Call, nest: Map | Matmul | Elimination) -> RangeCall:
    first, *others = nest.axes
    nest = dataclasses.replace(nest, axes=(Axis(1, first.role, scaled=True), *others))
    return RangeCall(nest, call.views, None, call.origin, first.extent)


def _of_any_length(stage: Stage) -> Stage:
    """An optimizer's kernels take their length as an argument, so that all weights share one."""

    def shared(task: Task) -> Task:
        if type(task) is not Call or not isinstance(nest := task.kernel, Map):
            return task
        is_flat = len(nest.axes) == 1 and nest.axes[0].extent >= _SHORTEST_SHARED
        return _ranged(task, nest) if is_flat and not any(x.combine for x in nest.stores) else task

    is_serial = stage.mode is Mode.SERIAL
    return Stage(stage.mode, tuple(map(shared, stage.tasks))) if is_serial else stage


def _merge(stage: Stage) -> Iterator[Stage]:
    """For each partial result of a stage, a call that adds another shard's to the first's."""
    combines = {
        call.views[store.access].buffer: store.combine or "add"
        for call in stage.calls
        for store in call.kernel.stores
    }
    partials = (buffer for buffer in combines if buffer.home is Home.PARTIAL)
    calls = [merge_call(each, each, combines[each], "merging shards") for each in partials]
    if calls:
        yield Stage(Mode.MERGE, tuple(calls))

"""From a graph to the launches that compute it, and the kernels that they run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dunnock.compiler.buffers import Buffer, Home, Life, StridedView
from dunnock.compiler.cuda.batch_tables import PersistentScalar, TableBuffers
from dunnock.compiler.cuda.builder import GpuModule
from dunnock.compiler.cuda.gpu import Gpu
from dunnock.compiler.cuda.indices import Sharding
from dunnock.compiler.cuda.jobs import Job, JobFactory
from dunnock.compiler.cuda.launches import Launch, LaunchEmitter
from dunnock.compiler.cuda.levels import Work, arrange, dependences, in_phases
from dunnock.compiler.cuda.policy import GpuPolicy
from dunnock.compiler.cuda.queueing import LAST_FAULT, with_queue_mode
from dunnock.compiler.cuda.tasks import Argument, Task, choose_sharding, task_of
from dunnock.compiler.cuda.time_loop import body_calls, is_stepwise, persistent_loop
from dunnock.compiler.pipeline import lower
from dunnock.compiler.plan import BufferNames, Call, CountedLoop, Plan, Timed, TimeLoop
from dunnock.compiler.planner import make_plan
from dunnock.graph.lazy import cached_property
from dunnock.graph.node import Graph
from dunnock.graph.types import Rows, Steps
from dunnock.graph.verify import require_any_batch
from dunnock.ops.control import Check


@dataclass(frozen=True, eq=False)
class LaunchLoop:
    """Launches that run once for each time step."""

    layout: Steps
    launches: Sequence[Launch]


@dataclass(frozen=True, eq=False)
class LaunchList:
    """Launches in order. After them, MPI ranks all-reduce the `partials` by "add" or "maximum"."""

    items: Sequence[Launch | LaunchLoop]
    partials: Mapping[Buffer, str]

    @property
    def launches(self) -> list[Launch]:
        return [x for item in self.items for x in _launches(item)]


@dataclass(frozen=True, eq=False)
class Program:
    """The launches of one graph. Its last input says whether a failed earlier call cancels it."""

    segments: Sequence[LaunchList]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    fault: Buffer
    checks: Sequence[Check]

    @property
    def lives(self) -> dict[Buffer, Life]:
        """Each buffer's live range, from the first launch that uses it to the last."""
        lives: dict[Buffer, Life] = {}
        for time, item in enumerate(item for segment in self.segments for item in segment.items):
            for word in (word for launch in _launches(item) for word in launch.words):
                if isinstance(word, Argument):
                    lives[word.view.buffer] = lives.get(word.view.buffer, (time,))[0], time
        return lives

    @cached_property
    def widest(self) -> dict[Rows | None, int]:
        """For each row type, the largest index space per row. Indices must fit 32 bits."""
        launches = (launch for segment in self.segments for launch in segment.launches)
        widths = (width for launch in launches for task in launch.tasks for width in task.widths)
        return dict(sorted(widths, key=lambda each: each[1]))

    def __str__(self) -> str:
        return "\n".join(self._lines(BufferNames(), itertools.count(1)))

    def _lines(self, names: BufferNames, numbers: Iterator[int]) -> Iterator[str]:
        def task_lines(task: Task) -> list[str]:
            lines = [names.line(call) for call in task.calls]
            return lines if len(lines) == 1 else [task.title, *_indented(lines)]

        def lines(launch: Launch) -> list[str]:
            tasks = [line for task in launch.tasks for line in task_lines(task)]
            if launch.tail:
                tasks += [launch.tail.title, *_indented([*map(names.line, launch.tail.calls)])]
            return [f"launch {next(numbers)}:", *_indented(tasks)]

        for segment in self.segments:
            for item in segment.items:
                if isinstance(item, LaunchLoop):
                    yield f"for each time of {item.layout}:"
                    yield from _indented([line for each in item.launches for line in lines(each)])
                else:
                    yield from lines(item)
            if segment.partials:
                yield f"all-reduce {', '.join(names[each] for each in segment.partials)}"


def _indented(lines: Sequence[str]) -> list[str]:
    return ["  " + line for line in lines]


def _launches(item: Launch | LaunchLoop) -> Sequence[Launch]:
    return item.launches if isinstance(item, LaunchLoop) else [item]


@dataclass(frozen=True)
class Compiled:
    lowered: Graph
    program: Program
    module: GpuModule


def compile_graph(graph: Graph, gpu: Gpu, *, distributed: bool = False) -> Compiled:
    """If `distributed`, the program stops wherever MPI ranks must combine their sums over rows."""
    require_any_batch(graph, "one program")
    policy = GpuPolicy(gpu)
    graph, checks = lower(graph, policy)
    graph = with_queue_mode(graph)
    plan = make_plan(graph, Graph((), ()), policy)
    scheduler = _Scheduler(plan, gpu)
    timed = [*plan.work, *plan.updates]
    parts = list(_between_all_reduces(timed)) if distributed else [(timed, {})]
    segments = [LaunchList(scheduler.items([x for _, x in tasks]), sums) for tasks, sums in parts]
    inputs, outputs = plan.arguments[: len(graph.inputs)], plan.arguments[len(graph.inputs) :]
    program = Program(segments, inputs, outputs, plan.fault, checks)
    return Compiled(graph, program, scheduler.module)


def _between_all_reduces(timed: Sequence[Timed]) -> Iterator[tuple[list[Timed], dict[Buffer, str]]]:
    tasks: list[Timed] = []
    for _, stage in itertools.groupby(timed, key=lambda each: each[0].stage):
        new = list(stage)
        tasks += new
        partials = {
            call.views[store.access].buffer: store.combine or "add"
            for _, call in new
            if isinstance(call, Call)
            for store in call.kernel.stores
            if call.views[store.access].buffer.home is Home.PARTIAL
        }
        if partials:
            yield tasks, partials
            tasks = []
    yield tasks, {}


class _Scheduler:
    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        self._gpu, self._tables, self.module = gpu, TableBuffers(), GpuModule(gpu.target)
        self._fault = StridedView.whole(plan.fault)
        self._updates = {id(task) for _, task in plan.updates}
        tickets = Argument(self._tables[PersistentScalar("tickets")])
        self._launches = LaunchEmitter(self.module, tickets)

    def items(self, tasks: Sequence[Call | TimeLoop | CountedLoop]) -> list[Launch | LaunchLoop]:
        work = [each for planned in tasks for each in self._work(planned)]
        after = dependences(work, self._fault.buffer)
        stepwise = [each for each in work if isinstance(each, TimeLoop) and is_stepwise(each)]
        levels = arrange(after, self._gpu, stepwise)
        shardings = {x[0]: choose_sharding(x, self._gpu) for each in levels for x in each.chains}

        def task(jobs: Sequence[Job], sharding: Sharding | None) -> Task:
            return task_of(in_phases(jobs, after), sharding, self._tables, self._fault)

        items: list[Launch | LaunchLoop] = []
        for level in levels:
            awaited = {each for job in level.tail for each in after[job]}
            sides: dict[bool, list[Task]] = {True: [], False: []}  # By whether the tail waits.
            for loop in (each for each in level.loops if each not in stepwise):
                sides[loop in awaited].append(persistent_loop(loop, self._tables, self._gpu))
            for chain in level.chains:
                sides[not awaited.isdisjoint(chain)].append(task(chain, shardings[chain[0]]))
            tail = task(level.tail, None) if level.tail else None
            if sides[True] or sides[False]:
                items.append(self._launches.of(sides[True], sides[False], tail))
            items += [self._repeat(loop) for loop in level.loops if loop in stepwise]
        return items

    def _work(self, task: Call | TimeLoop | CountedLoop) -> list[Work]:
        assert not isinstance(task, CountedLoop)
        if isinstance(task, TimeLoop):
            return [task] if task.calls else []
        # A fault skips every update, except the one that records it for the next call.
        records_fault = any(each.leaf and each.leaf.op == LAST_FAULT for each in task.written)
        guarded = id(task) in self._updates and not records_fault
        return [replace(job, guarded=guarded) for job in JobFactory(self._gpu).of(task)]

    def _repeat(self, loop: TimeLoop) -> LaunchLoop:
        items = self.items(body_calls(loop, self._tables))
        return LaunchLoop(loop.layout, [launch for item in items for launch in _launches(item)])

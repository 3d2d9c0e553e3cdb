"""Times each of the CPU's kernels, by a clock that the generated code reads."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

import numpy as np

from dunnock.compiler.canonical import Canonical
from dunnock.compiler.cpu.pipeline import compile_graph
from dunnock.compiler.cpu.program import Word
from dunnock.compiler.cpu.schedule import Schedule
from dunnock.compiler.kernels import Matmul
from dunnock.compiler.plan import TimeLoop
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.types import Array
from dunnock.runtime.native import llvm
from dunnock.runtime.native.code import Code
from dunnock.runtime.native.executable import NativeExecutable
from dunnock.runtime.profile import KernelTime, Profile, measured


class _Timed(NativeExecutable):
    """Its code adds each call's ticks and rows to `counters`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.counters = np.zeros((len(self.schedule.calls) + 1, 2), "int64")
        self.bound[Word.COUNTERS] = self.counters

    def _compile(self, canonical: Canonical) -> Code:
        compiled = compile_graph(canonical.graph(), target=llvm.host(), timed=True)
        self.schedule = compiled.program.schedule
        return Code.of(compiled)


def profile(graph: Graph, batch: Batch, arguments: Sequence[Array], seconds: float) -> Profile:
    executable = _Timed(graph)
    counters = executable.counters

    def observe() -> tuple[Array, float]:
        found = counters.copy()
        counters[...] = 0
        return found, time.perf_counter()

    rounds, whole = measured(executable, batch, arguments, seconds, observe)
    (first, start), (last, stop) = rounds[0], rounds[-1]
    tick = (stop - start) / max(last[-1, 0] - first[-1, 0], 1)
    medians = np.median([found[:-1] for found, _ in rounds], axis=0)
    return Profile(tuple(_kernels(executable.schedule, medians * [tick, 1])), whole)


def _kernels(schedule: Schedule, figures: Array) -> Iterator[KernelTime]:
    tasks = [task for stage in schedule.stages for task in stage.tasks]
    looped = {id(call) for task in tasks if isinstance(task, TimeLoop) for call in task.calls}
    for call, (seconds, rows) in zip(schedule.calls, figures.tolist(), strict=True):
        if rows:
            flops = 2 * rows * call.kernel.work * isinstance(call.kernel, Matmul)
            yield KernelTime(call.origin, str(call.kernel), id(call) in looped, seconds, flops)

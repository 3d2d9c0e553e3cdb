"""Where a compiled function's time goes, kernel by kernel."""

from __future__ import annotations

import numbers
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.compiler.canonical import Canonical
from dunnock.compiler.cpu.pipeline import compile_graph
from dunnock.compiler.cpu.program import Word
from dunnock.compiler.cpu.schedule import Schedule
from dunnock.compiler.kernels import Matmul
from dunnock.compiler.plan import TimeLoop
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.printing import table
from dunnock.graph.types import Array
from dunnock.runtime.native import llvm
from dunnock.runtime.native.code import Code
from dunnock.runtime.native.executable import NativeExecutable


@dataclass(frozen=True)
class KernelTime:
    """One kernel's share of a call.

    It does the `work` that `explain` shows, for `layer`, in a time loop if `looped`. `seconds` is
    summed over the threads, and `flops` counts the arithmetic of a matmul.
    """

    layer: str
    work: str
    looped: bool
    seconds: float
    flops: float


@dataclass(frozen=True, repr=False)
class Profile:
    """The `kernels` in the order in which they run, and the `seconds` of the whole call.

    It prints as a table, whose rates are for one core.
    """

    kernels: tuple[KernelTime, ...]
    seconds: float

    def __repr__(self) -> str:
        total = sum(kernel.seconds for kernel in self.kernels)
        rows = [("Layer", "Kernel", "us", "Share", "GFLOP/s")]
        for kernel in self.kernels:
            work = "each step: " * kernel.looped + kernel.work
            work = work if len(work) <= 60 else work[:57] + "..."
            rows.append((kernel.layer, work, *_columns(kernel.seconds, total, kernel.flops)))
        flops = sum(kernel.flops for kernel in self.kernels)
        rows.append(("All kernels", "", *_columns(total, total, flops)))
        rows.append(("The whole call", "", f"{self.seconds * 1e6:,.1f}", "", ""))
        return table(rows, left=2)


def _columns(seconds: float, total: float, flops: float) -> tuple[str, str, str]:
    rate = f"{flops / seconds / 1e9:.1f}" if flops and seconds else ""
    return f"{seconds * 1e6:,.1f}", f"{seconds / (total or 1):.1%}", rate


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
    """The medians over calls that take about `seconds` in all. No call's updates are kept."""
    if not isinstance(seconds, numbers.Real):
        raise ValueError(f"seconds is how long to measure for, not {seconds!r}.")
    executable = _Timed(graph)
    counters, durations = executable.counters, []
    rounds: list[Array] = []
    with executable.restoring_variables():
        executable(batch, *arguments)
        start, first_tick = time.perf_counter(), counters[-1, 0]
        while len(rounds) < 3 or (time.perf_counter() - start < seconds and len(rounds) < 10_000):
            counters[...] = 0
            before = time.perf_counter()
            executable(batch, *arguments)
            durations.append(time.perf_counter() - before)
            rounds.append(counters[:-1].copy())
        tick = (time.perf_counter() - start) / max(counters[-1, 0] - first_tick, 1)
    kernels = _kernels(executable.schedule, np.median(rounds, axis=0) * [tick, 1])
    return Profile(tuple(kernels), float(np.median(durations)))


def _kernels(schedule: Schedule, measured: Array) -> Iterator[KernelTime]:
    tasks = [task for stage in schedule.stages for task in stage.tasks]
    looped = {id(call) for task in tasks if isinstance(task, TimeLoop) for call in task.calls}
    for call, (seconds, rows) in zip(schedule.calls, measured.tolist(), strict=True):
        if rows:
            flops = 2 * rows * call.kernel.work * isinstance(call.kernel, Matmul)
            yield KernelTime(call.origin, str(call.kernel), id(call) in looped, seconds, flops)

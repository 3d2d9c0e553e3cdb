"""The back ends that run on the host."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.compiler.canonical import Canonical
from dunnock.compiler.cpu.frame import Word
from dunnock.compiler.cpu.pipeline import compile_graph
from dunnock.compiler.cpu.schedule import Schedule
from dunnock.compiler.kernels import Matmul
from dunnock.compiler.plan import TimeLoop
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.printing import format_graph
from dunnock.graph.types import Array
from dunnock.runtime.backend import Backend
from dunnock.runtime.executable import Executable
from dunnock.runtime.native import llvm
from dunnock.runtime.native.code import Code, emit
from dunnock.runtime.native.executable import NativeExecutable
from dunnock.runtime.profile import KernelTime, Profile, time_calls


@dataclass(frozen=True)
class HostBackend(Backend):
    """`explain` and `profile` describe the CPU's generated code, even if NumPy runs the graph."""

    executable: Callable[[Graph], Executable]
    proves_updates: bool = True
    has_native_loops = factors_matrices = True

    def compile(self, graph: Graph, *, distributed: bool = False) -> Executable:
        return self.executable(graph)

    def forms(self, graph: Graph) -> dict[str, Callable[[], object]]:
        compiled = compile_graph(Canonical(graph).graph(), target=llvm.host())
        program = compiled.program
        return {
            "lowered": lambda: format_graph(compiled.lowered),
            "schedule": lambda: program.schedule,
            "llvm": lambda: emit(program),
            "assembly": lambda: llvm.machine_code(str(emit(program)), llvm.host(), assembly=True),
        }

    def profile(
        self, graph: Graph, batch: Batch, arguments: Sequence[Array], seconds: float
    ) -> Profile:
        """Times each kernel by a clock that the generated code reads."""
        executable = _TimedExecutable(graph)
        counters = executable.counters

        def observe() -> tuple[Array, float]:
            found = counters.copy()
            counters[...] = 0
            return found, time.perf_counter()

        rounds, whole = time_calls(executable, batch, arguments, seconds, observe)
        (first, start), (last, stop) = rounds[0], rounds[-1]
        tick = (stop - start) / max(last[-1, 0] - first[-1, 0], 1)
        medians = np.median([found[:-1] for found, _ in rounds], axis=0)
        return Profile(tuple(_kernels(executable.schedule, medians * [tick, 1])), whole)


class _TimedExecutable(NativeExecutable):
    """Its code adds each call's ticks and rows to `counters`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.counters = np.zeros((len(self.schedule.calls) + 1, 2), "int64")
        self.bound[Word.COUNTERS] = self.counters

    def _compile(self, canonical: Canonical) -> Code:
        compiled = compile_graph(canonical.graph(), target=llvm.host(), timed=True)
        self.schedule = compiled.program.schedule
        return Code.of(compiled)


def _kernels(schedule: Schedule, figures: Array) -> Iterator[KernelTime]:
    tasks = [task for stage in schedule.stages for task in stage.tasks]
    looped = {id(call) for task in tasks if isinstance(task, TimeLoop) for call in task.calls}
    for call, (seconds, rows) in zip(schedule.calls, figures.tolist(), strict=True):
        if rows:
            flops = 2 * rows * call.kernel.work if isinstance(call.kernel, Matmul) else 0.0
            yield KernelTime(call.origin, str(call.kernel), id(call) in looped, seconds, flops)


class ReferenceBackend(HostBackend):
    """It evaluates a graph just as it was traced, which makes it the oracle for the others."""

    def lower(self, graph: Graph, *, distributed: bool = False) -> Graph:
        return graph

    def executable_for(self, graph: Graph, *, distributed: bool = False) -> Executable:
        return self.executable(graph)

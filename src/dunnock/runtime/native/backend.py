"""The back ends that run on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dunnock.compiler.canonical import Canonical
from dunnock.compiler.cpu.pipeline import compile_graph
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.printing import format_graph
from dunnock.graph.types import Array
from dunnock.runtime.backend import Backend
from dunnock.runtime.executable import Executable
from dunnock.runtime.native import llvm
from dunnock.runtime.native.code import emit
from dunnock.runtime.native.profile import profile
from dunnock.runtime.profile import Profile


@dataclass(frozen=True)
class HostBackend(Backend):
    """Whatever runs its graphs, it explains and profiles the CPU's generated code."""

    executable: Callable[[Graph], Executable]
    proves_updates: bool = True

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
        return profile(graph, batch, arguments, seconds)


class ReferenceBackend(HostBackend):
    """It evaluates a graph just as it was traced, which makes it the oracle for the others."""

    def lower(self, graph: Graph) -> Graph:
        return graph

    def executable_for(self, graph: Graph, *, distributed: bool = False) -> Executable:
        return self.executable(graph)

"""The steps from a graph to a program for a CPU."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.compiler.cpu.memory import plan_memory
from dunnock.compiler.cpu.policy import CpuPolicy
from dunnock.compiler.cpu.program import Program
from dunnock.compiler.cpu.row_blocks import block_rows
from dunnock.compiler.cpu.scheduler import schedule
from dunnock.compiler.llvm.target import Target
from dunnock.compiler.passes.prologue import split_prologue
from dunnock.compiler.pipeline import lower
from dunnock.compiler.planner import make_plan
from dunnock.graph.node import Graph
from dunnock.graph.types import samples_of
from dunnock.graph.verify import require_any_batch
from dunnock.ops.control import Check
from dunnock.ops.leaves import Variable


@dataclass(frozen=True)
class Compiled:
    lowered: Graph
    checks: list[Check]
    program: Program


def compile_graph(
    graph: Graph, *, target: Target | None = None, timed: bool = False, doubles: bool = True
) -> Compiled:
    """Everything short of emitting code. With no `target`, the program suits any."""
    require_any_batch(graph, "one program")
    exported = any(isinstance(node.op, Variable) for node in graph.nodes)
    host = None if exported else target
    policy = CpuPolicy(host, has_float64=doubles)
    graph, checks = lower(graph, policy)
    prologue, main = split_prologue(graph)
    stages = schedule(make_plan(main, prologue, policy))
    stages = block_rows(stages, host.cache_bytes) if host else stages
    used = [node.rows for node in graph.nodes if node.rows]
    row_types = list(dict.fromkeys([*map(samples_of, used), *used]))
    return Compiled(graph, checks, Program(stages, plan_memory(stages), row_types, timed))

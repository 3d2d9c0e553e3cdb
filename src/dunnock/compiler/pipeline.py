"""The compiler's steps, in order."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.compiler.attention.closing import close_pairs
from dunnock.compiler.memory import plan_memory
from dunnock.compiler.narrow.bfloat16 import choose_precision
from dunnock.compiler.narrow.packing import pack_integers
from dunnock.compiler.passes.addressing import address_steps
from dunnock.compiler.passes.checks import gather_checks
from dunnock.compiler.passes.convolutions import plan_convolutions
from dunnock.compiler.passes.loops import close_loops, open_scans
from dunnock.compiler.passes.packing import pack_weights
from dunnock.compiler.passes.precision import widen_scatters
from dunnock.compiler.passes.prologue import split_prologue
from dunnock.compiler.passes.simplify import simplify
from dunnock.compiler.program import Program
from dunnock.compiler.row_blocks import block_rows
from dunnock.compiler.scheduler import schedule
from dunnock.compiler.target import Target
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


def lower(
    graph: Graph, *, host: Target | None = None, doubles: bool = True
) -> tuple[Graph, list[Check]]:
    """The optimised graph, whose first output is the fault code, and the checks that it numbers.

    `doubles` says whether the processor has float64. Code that will run here, on `host`, may keep
    larger forms of its weights.
    """
    graph, checks = gather_checks(open_scans(widen_scatters(graph) if doubles else graph))
    graph = choose_precision(graph, host)
    graph = plan_convolutions(graph, host) if host else graph
    graph = close_loops(close_pairs(pack_integers(simplify(address_steps(graph)))))
    return pack_weights(graph, host) if host else graph, checks


def compile_graph(
    graph: Graph, *, target: Target | None = None, timed: bool = False, doubles: bool = True
) -> Compiled:
    """Everything short of emitting code. With no `target`, the program suits any."""
    require_any_batch(graph, "one program")
    exported = any(isinstance(node.op, Variable) for node in graph.nodes)
    host = None if exported else target
    graph, checks = lower(graph, host=host, doubles=doubles)
    prologue, main = split_prologue(graph)
    stages = schedule(main, prologue)
    stages = block_rows(stages, host.cache_bytes) if host else stages
    used = [node.rows for node in graph.nodes if node.rows]
    row_types = list(dict.fromkeys([*map(samples_of, used), *used]))
    return Compiled(graph, checks, Program(stages, plan_memory(stages), row_types, timed))

"""The steps from a graph to a program for a CPU, and the CPU's choices in the shared passes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dunnock.compiler.buffers import Buffer, Home
from dunnock.compiler.cpu.frame import Program
from dunnock.compiler.cpu.low_precision import instructions
from dunnock.compiler.cpu.low_precision.packing import pack_integers
from dunnock.compiler.cpu.matmul.tiling import UNBLOCKED_DEPTH
from dunnock.compiler.cpu.memory import plan_memory
from dunnock.compiler.cpu.passes import packing
from dunnock.compiler.cpu.passes.convolutions import plan_convolutions
from dunnock.compiler.cpu.row_blocks import block_rows
from dunnock.compiler.cpu.schedule import make_schedule
from dunnock.compiler.llvm.target import CACHE_LINE, Target
from dunnock.compiler.passes.prologue import split_prologue
from dunnock.compiler.pipeline import lower
from dunnock.compiler.planner import make_plan
from dunnock.compiler.policy import Policy
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import ITEM_BYTES, Samples, Steps, Type, samples_of
from dunnock.graph.verify import batch_nodes, require_any_batch
from dunnock.ops.control import Check
from dunnock.ops.fused_attention import Attend
from dunnock.ops.products import Contract

_LONGEST_EPILOGUE, _LONGEST_INTEGER_EPILOGUE = 8, 24
_WIDEST_SPACED_ROW, _LARGEST_SPACED_ARRAY = 2**15, 2**12


class CpuPolicy(Policy):
    """With a `host`, weights may be prepacked or Winograd-transformed. Exports stay smaller."""

    def __init__(self, host: Target | None, *, has_float64: bool = True) -> None:
        self._host, self.has_float64 = host, has_float64
        self.has_bfloat16 = host is not None and instructions.for_bfloat16(host) is not None

    def choose_algorithms(self, graph: Graph) -> Graph:
        return plan_convolutions(graph, self._host) if self._host else graph

    def lower_integer_products(self, graph: Graph) -> Graph:
        return pack_integers(graph)

    def longest_epilogue(self, matmul: Node) -> int:
        """A float matmul whose depth is cut into blocks has none. An int8 matmul is never cut,
        and requantising in its epilogue saves storing int32 sums."""
        if matmul.dtype == "int32":
            return _LONGEST_INTEGER_EPILOGUE
        assert isinstance(matmul.op, Contract)
        extents = matmul.op.extents(*matmul.inputs)
        depth = math.prod(n for letter, n in extents.items() if letter not in matmul.op.result)
        return _LONGEST_EPILOGUE if depth <= UNBLOCKED_DEPTH else -1

    def pack_weights(self, graph: Graph) -> Graph:
        return packing.pack_weights(graph, self._host) if self._host else graph

    def lay_out_loop_weights(self, op: Contract, node: Node) -> tuple[Contract, list[Node]]:
        return packing.lay_out_loop_weights(op, node)

    def scratch(self, type: Type) -> Buffer:
        """Rows are padded so as not to be a multiple of four cache lines apart: a column would
        then map to a few cache sets, and cause conflict misses. A large row of several axes isn't,
        so that a kernel can merge the loop over rows with that over its first axis."""
        size = type.row_size * ITEM_BYTES[type.dtype]
        most = _WIDEST_SPACED_ROW if type.row_size in type.row_shape else _LARGEST_SPACED_ARRAY
        crowded = size % (4 * CACHE_LINE) == 0 and 4 * CACHE_LINE < size <= most
        return Buffer(type, Home.SCRATCH, padding=CACHE_LINE if crowded and type.rows else 0)


@dataclass(frozen=True)
class Compiled:
    lowered: Graph
    checks: list[Check]
    program: Program


def compile_graph(
    graph: Graph, *, target: Target | None = None, timed: bool = False, has_float64: bool = True
) -> Compiled:
    """Everything short of emitting code. With no `target`, as in export, it is tuned for none."""
    require_any_batch(graph, "one program")
    policy = CpuPolicy(target, has_float64=has_float64)
    graph, checks = lower(graph, policy)
    prologue, main = split_prologue(graph)
    stages = make_schedule(make_plan(main, prologue, policy))
    stages = block_rows(stages, target.cache_bytes) if target else stages
    nodes = list(batch_nodes(graph))
    # The body of a fused attention keeps the row types that a stream has replaced.
    stale = {x for node in nodes if isinstance(node.op, Attend) for x in node.op.body.nodes}
    used = [x.rows for x in nodes if x not in stale and isinstance(x.rows, Samples | Steps)]
    row_types = list(dict.fromkeys([*map(samples_of, used), *used]))
    program = Program(stages, plan_memory(stages), row_types, timed, is_hosted=bool(target))
    return Compiled(graph, checks, program)

"""What a CPU decides as a graph is lowered and planned."""

from __future__ import annotations

import math

from dunnock.compiler.buffers import Buffer, Home
from dunnock.compiler.cpu.low_precision import instructions
from dunnock.compiler.cpu.low_precision.packing import pack_integers
from dunnock.compiler.cpu.matmul.tiling import UNBLOCKED_DEPTH
from dunnock.compiler.cpu.passes import packing
from dunnock.compiler.cpu.passes.convolutions import plan_convolutions
from dunnock.compiler.llvm.target import CACHE_LINE, Target
from dunnock.compiler.policy import Policy
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import ITEM_BYTES, Type
from dunnock.ops.products import Contract

_LONGEST_EPILOGUE, _LONGEST_INTEGER_EPILOGUE = 8, 24
_WIDEST_SPACED_ROW, _LARGEST_SPACED_ARRAY = 2**15, 2**12


class CpuPolicy(Policy):
    """Code that will run here, on `host`, may keep larger forms of its weights."""

    def __init__(self, host: Target | None, *, has_float64: bool = True) -> None:
        self._host, self.has_float64 = host, has_float64
        self.has_bfloat16 = host is not None and instructions.for_bfloat16(host) is not None

    def choose_algorithms(self, graph: Graph) -> Graph:
        return plan_convolutions(graph, self._host) if self._host else graph

    def lower_integer_products(self, graph: Graph) -> Graph:
        return pack_integers(graph)

    def longest_epilogue(self, matmul: Node) -> int:
        """A long sum is taken in blocks, and so has none. A sum of bytes never is, and its
        epilogue saves storing it four times wider."""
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
        since a kernel can then run through its first axis and the rows as one."""
        size = type.row_size * ITEM_BYTES[type.dtype]
        most = _WIDEST_SPACED_ROW if type.row_size in type.row_shape else _LARGEST_SPACED_ARRAY
        crowded = size % (4 * CACHE_LINE) == 0 and 4 * CACHE_LINE < size <= most
        return Buffer(type, Home.SCRATCH, padding=CACHE_LINE * bool(crowded and type.rows))

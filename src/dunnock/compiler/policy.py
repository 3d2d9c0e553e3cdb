"""What a processor decides as a graph is lowered and planned."""

from __future__ import annotations

import abc

from dunnock.compiler.buffers import Buffer, Home
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import Type
from dunnock.ops.products import Contract


class Policy(abc.ABC):
    has_float64 = True
    has_bfloat16 = False  # Whether products are quicker if their operands are rounded to it.
    # Whether a matmul's epilogue may sum over its rows, and may store the bare product as well.
    fuses_widely = False

    @abc.abstractmethod
    def choose_algorithms(self, graph: Graph) -> Graph:
        """Rewrite convolutions and their gradients, before the graph is simplified."""

    @abc.abstractmethod
    def lower_integer_products(self, graph: Graph) -> Graph:
        """Make each `IntegerContract` something that the processor's kernels compute."""

    @abc.abstractmethod
    def longest_epilogue(self, matmul: Node) -> int:
        """The cost of the most elementwise work that a matmul may do on its results."""

    def pack_weights(self, graph: Graph) -> Graph:
        """Give matmuls their weights in the layout that their kernels read best."""
        return graph

    def lay_out_loop_weights(self, op: Contract, node: Node) -> tuple[Contract, list[Node]]:
        """The op and the operands of a matmul that will run at each step of a time loop."""
        return op, list(node.inputs)

    def scratch(self, type: Type) -> Buffer:
        return Buffer(type, Home.SCRATCH)

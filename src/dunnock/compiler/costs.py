"""Which values are better recomputed than stored."""

from __future__ import annotations

from dunnock.compiler.kernels.functions import cost
from dunnock.graph.node import Node
from dunnock.ops.elementwise import Elementwise, Pointwise
from dunnock.ops.shapes import Broadcast


def function_name(node: Node) -> str:
    return node.op.function if isinstance(node.op, Elementwise) else node.op.name


def wide_operands(node: Node) -> set[Node]:
    """The operands that take as much memory traffic to read as the node would."""
    return {operand for operand in node.inputs if not isinstance(operand.op, Broadcast)}


def is_simple(node: Node) -> bool:
    return isinstance(node.op, Pointwise) and cost(function_name(node)) <= 1


def is_cheap(node: Node) -> bool:
    """Whether computing a node again costs no more than loading it."""
    return is_simple(node) and len(wide_operands(node)) <= 1

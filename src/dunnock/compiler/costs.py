"""What elementwise functions cost, and so which values are better recomputed than stored."""

from __future__ import annotations

from dunnock.graph.node import Node
from dunnock.ops.elementwise import Elementwise, Pointwise
from dunnock.ops.shapes import Broadcast

# In simple instructions. A function that isn't here takes one.
_COSTS = {
    "copy": 0,
    "divide": 6,
    "floor_divide": 10,
    "maximum": 3,
    "minimum": 3,
    "floor": 8,
    "rint": 5,
    "sqrt": 9,
    "exp": 16,
    "expm1": 17,
    "log": 28,
    "log1p": 40,
    "sin": 36,
    "cos": 36,
    "tanh": 25,
    "erf": 28,
    "erfc": 38,
    "fmod": 60,
    "round_to_float16": 10,
    "round_to_bfloat16": 10,
    "sigmoid": 23,
    "softplus": 60,
    "round_to_byte": 4,
    "mix": 10,  # The hash behind random draws.
}


def cost(function: str) -> int:
    return _COSTS.get(function, 1)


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

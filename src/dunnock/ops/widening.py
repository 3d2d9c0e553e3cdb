"""Integers that are stored in 32 bits, but have 64 in NumPy: positions, counts and constants.

Arithmetic on them is in int64, so it wraps only where NumPy's does. A model's outputs and a scan's
states go back to int32, which is their type in files, in C headers and in ONNX.
"""

from __future__ import annotations

import math

from dunnock.graph.node import Node, ancestors
from dunnock.ops import control, elementwise, leaves
from dunnock.ops.primitive import View
from dunnock.ops.tensor import Tensor

_GROWING = ("add", "subtract", "multiply", "negative", "abs")


def _wide_sources(x: Tensor) -> list[Node] | None:
    """The int64 nodes that make `x`, if it is int64 and all of them come from widened values."""
    if x.dtype != "int64":
        return None
    found, pending = {x.node: None}, [x.node]
    while pending:
        node = pending.pop()
        if isinstance(node.op, elementwise.Widen):
            continue
        operands = [each for each in node.inputs if each.dtype == "int64"]
        if not operands or isinstance(node.op, elementwise.Cast):
            return None
        pending += [each for each in operands if each not in found]
        found |= dict.fromkeys(operands)
    return list(found)


def is_widened(x: Tensor) -> bool:
    """Whether `x` is int64 only because something in it was widened."""
    return _wide_sources(x) is not None


def in_int32_if_small(x: Tensor) -> Tensor:
    """A widened `x` computed in int32, if it is made of booleans and constants that keep it small.

    `1 - mask` is the usual case: most processors are slow to convert int64 to a float.
    """
    sources = _wide_sources(x)
    if sources is None:
        return x
    sizes: dict[Node, int] = {}
    narrow: dict[Node, Node] = {}
    others = {each for node in sources for each in node.inputs} - set(sources)
    for node in (each for each in ancestors([x.node], stop=others) if each not in others):
        sizes[node] = _size(node, [sizes[each] for each in node.inputs if each in sizes])
        if sizes[node] >= 2**31:
            return x
        if isinstance(node.op, elementwise.Widen):
            narrow[node] = elementwise.cast(Tensor(node), "int32").node
        else:
            narrow[node] = node.with_inputs(narrow.get(each, each) for each in node.inputs)
    return Tensor(narrow[x.node])


def _size(node: Node, operands: list[int]) -> int:
    """A bound on an int64 node's size, from those of its int64 operands."""
    match node.op:
        case elementwise.Cast() if node.inputs[0].dtype == "bool":
            return 1
        case elementwise.Cast() if isinstance(constant := node.inputs[0].op, leaves.Constant):
            return int(abs(constant.array.astype("int64")).max(initial=0))
        case elementwise.Elementwise("multiply"):
            return math.prod(operands)
        case (
            elementwise.Elementwise("add" | "subtract" | "negative") | elementwise.Where() | View()
        ):
            return sum(operands)
    return 2**31


def narrowed(x: Tensor) -> Tensor:
    """`x` in int32 if it is widened, with a check wherever arithmetic may have outgrown that."""
    sources = _wide_sources(x)
    if sources is None:
        return x
    if any(node.op == elementwise.Elementwise(name) for node in sources for name in _GROWING):
        message = "The result {} doesn't fit int32 (keep it whole with .astype('int64'))"
        x = control.check(x, (x >= -(2**31)) & (x < 2**31), message)
    return elementwise.cast(x, "int32")

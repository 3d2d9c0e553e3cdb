"""Integers that are stored in 32 bits, but have 64 in NumPy: positions, counts and constants.

Arithmetic on them is in int64, so it wraps only where NumPy's does. A model's outputs and a scan's
states go back to int32, which is their type in files, in C headers and in ONNX.
"""

from __future__ import annotations

from dunnock.graph.node import Node
from dunnock.ops import control, elementwise
from dunnock.ops.tensor import Tensor

_GROWING = ("add", "subtract", "multiply", "negative", "abs")


def _wide_sources(x: Tensor) -> list[Node] | None:
    """The int64 nodes that make `x`, if all of them come from widened values."""
    found, pending = {x.node: None}, [x.node]
    while pending:
        node = pending.pop()
        if node.op is elementwise.WIDEN:
            continue
        operands = [each for each in node.inputs if each.dtype == "int64"]
        if not operands or isinstance(node.op, elementwise.Cast):
            return None
        pending += [each for each in operands if each not in found]
        found |= dict.fromkeys(operands)
    return list(found)


def is_widened(x: Tensor) -> bool:
    """Whether `x` is int64 only because something in it was widened."""
    return x.dtype == "int64" and _wide_sources(x) is not None


def narrowed(x: Tensor) -> Tensor:
    """`x` in int32 if it is widened, with a check wherever arithmetic may have outgrown that."""
    sources = _wide_sources(x) if x.dtype == "int64" else None
    if sources is None:
        return x
    if any(node.op == elementwise.Elementwise(name) for node in sources for name in _GROWING):
        message = "The result {} doesn't fit int32 (keep it whole with .astype('int64'))"
        x = control.check(x, (x >= -(2**31)) & (x < 2**31), message)
    return elementwise.cast(x, "int32")

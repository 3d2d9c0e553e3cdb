"""Integers that are stored in 32 bits, but have 64 in NumPy: positions, counts and constants.

Arithmetic on them is in int64, so it wraps only where NumPy's does. A model's outputs and a scan's
states go back to int32, which is their type in files, in C headers and in ONNX.
"""

from __future__ import annotations

from typing import Any

from dunnock.graph.node import Node, ancestors
from dunnock.ops import control, elementwise, leaves, sequences
from dunnock.ops.tensor import Tensor

_GROWING = ("add", "subtract", "multiply", "negative", "abs")


def _wide_sources(x: Tensor) -> list[Node] | None:
    """The int64 nodes that make `x`, if all of them come from widened values."""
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
    return x.dtype == "int64" and _wide_sources(x) is not None


def narrowed(x: Tensor) -> Tensor:
    """`x` in int32 if it is widened, with a check wherever arithmetic may have outgrown that."""
    sources = _wide_sources(x) if x.dtype == "int64" else None
    if sources is None:
        return x
    if any(node.op in map(elementwise.Elementwise, _GROWING) for node in sources):
        message = "The result {} doesn't fit int32 (keep it whole with .astype('int64'))"
        x = control.check(x, (x >= -(2**31)) & (x < 2**31), message)
    return elementwise.cast(x, "int32")


def without_widening(x: Tensor) -> Tensor:
    """A widened `x` computed in int32 throughout, for a use that has no room for large values."""
    sources = _wide_sources(x) if x.dtype == "int64" else None
    if sources is None:
        return x
    new: dict[Node, Node] = {}
    others = {each for node in sources for each in node.inputs} - set(sources)
    for node in ancestors([x.node], stop=others):
        if isinstance(node.op, elementwise.Widen):
            new[node] = elementwise.cast(Tensor(node), "int32").node
        elif node not in others:
            new[node] = node.with_inputs(new.get(each, each) for each in node.inputs)
    return Tensor(new[x.node])


def arange(*bounds: Any, dtype: Any = None) -> Tensor:
    """As `np.arange`; `arange(x.shape[0])` numbers the rows of a batch."""
    numbers = leaves.arange(*bounds, dtype=dtype)
    return elementwise.widened(numbers) if dtype is None else numbers


def lengths(x: Tensor) -> Tensor:
    """The number of steps in each sequence."""
    return elementwise.widened(sequences.lengths(x))


def times(x: Tensor) -> Tensor:
    """The position of each step in its sequence."""
    return elementwise.widened(sequences.times(x))

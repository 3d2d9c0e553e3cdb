"""Interval arithmetic: scalar tensor code for the range of every element of a larger graph.

It computes in the graph's own float types. Rounding never reverses an order, so the bounds hold
for the rounded values, and a bound overflows if any element can.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dunnock.graph.node import Node, ancestors, between
from dunnock.ops import leaves, reductions, shapes
from dunnock.ops.arithmetic import maximum, minimum, where
from dunnock.ops.elementwise import Cast, Elementwise, Mark, Where
from dunnock.ops.primitive import View
from dunnock.ops.tensor import Tensor

_MONOTONIC = (
    *("stop_gradient", "add", "maximum", "minimum", "floor", "rint", "sqrt", "exp"),
    *("expm1", "log", "log1p", "tanh", "erf", "sigmoid", "softplus", "relu"),
)
# Room for the rounding of a long sum, whose terms' bounds are simply multiplied by their number.
_SUM_MARGIN = 2.0


class Interval(NamedTuple):
    low: Tensor
    high: Tensor


class UnboundedError(Exception):
    """The graph has an op for which there is no rule here."""


def intervals(roots: Sequence[Node], given: Mapping[Node, Interval]) -> dict[Node, Interval]:
    """The range of each float that the roots need, if the `given` nodes are within theirs.

    They hold only if every bound is finite. An element that may be NaN or infinite breaks that.
    """
    varying, found = {*given, *between(given, roots)}, dict(given)
    nodes = ancestors(roots, stop=given)
    scalars = {n for n in nodes if n not in varying and not n.shape and Tensor(n).is_float}
    conditions = {node for node in nodes if node.dtype == "bool"}
    for node in ancestors(roots, stop={*given, *scalars, *conditions}):
        if node in scalars:
            found[node] = Interval(point := Tensor(node), point)
        elif node not in given and node not in conditions:
            found[node] = _interval(node, [found[x] for x in node.inputs if x not in conditions])
    return found


def _interval(node: Node, operands: list[Interval]) -> Interval:
    op = node.op
    match op:
        case _ if not Tensor(node).is_float:
            raise UnboundedError
        case leaves.Constant() if node.type.row_size:
            return Interval(
                *(leaves.constant(x, node.dtype) for x in (op.array.min(), op.array.max()))
            )
        case View() | reductions.Max():
            return operands[0]
        case Where() | shapes.Concatenate():
            return _hull([end for each in operands for end in each])
        case Cast(dtype):
            ends = operands[0] if operands else (0, 1)
            return Interval(*(leaves.asarray(end, dtype) for end in ends))
        case reductions.Sum(axes):
            terms = _SUM_MARGIN * math.prod(node.inputs[0].shape[axis] for axis in axes)
            return Interval(
                minimum(operands[0].low, 0) * terms, maximum(operands[0].high, 0) * terms
            )
        case Elementwise(function) if function in _MONOTONIC:
            return Interval(*(op(*ends) for ends in zip(*operands, strict=True)))
        case Mark():
            return operands[0]
        case Elementwise("negative"):
            return Interval(-operands[0].high, -operands[0].low)
        case Elementwise("subtract"):
            a, b = operands
            return Interval(a.low - b.high, a.high - b.low)
        case Elementwise("abs"):
            return _magnitude(operands[0])
        case Elementwise("multiply") if node.inputs[0] is node.inputs[1]:
            return Interval(*(end * end for end in _magnitude(operands[0])))
        case Elementwise("multiply"):
            return _hull([a * b for a in _ends(operands[0]) for b in _ends(operands[1])])
        case Elementwise("divide"):
            # The divisor's least size is zero if it can be, and the quotient then isn't finite.
            (low, high), nearest = operands[1], _magnitude(operands[1]).low
            divisors = where(low > 0, nearest, -nearest), where(low > 0, high, low)
            return _hull([a / b for a in _ends(operands[0]) for b in divisors])
    raise UnboundedError


def _ends(interval: Interval) -> list[Tensor]:
    return [interval.low] if interval.low is interval.high else list(interval)


def _hull(values: list[Tensor]) -> Interval:
    return Interval(functools.reduce(minimum, values), functools.reduce(maximum, values))


def _magnitude(x: Interval) -> Interval:
    return Interval(maximum(maximum(x.low, -x.high), 0), maximum(-x.low, x.high))

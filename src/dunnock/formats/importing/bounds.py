"""Interval analysis of values along time, which finds the causal and windowed masks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dunnock.graph.node import Node
from dunnock.graph.types import FLOATS, MAXIMUM_LENGTH
from dunnock.ops import leaves, sequences, shapes
from dunnock.ops.elementwise import Cast, Elementwise, Mark, Where
from dunnock.ops.primitive import View
from dunnock.ops.tensor import Tensor

_FINITE = 1e100  # Above any score, so that only an infinite bias is certain to mask a key.
_DEEPEST = 64  # A mask is a short formula, so nodes further back are taken to be unknown.


@dataclass(frozen=True)
class Bounds:
    """At step t, every element is `slope * t` plus something from `low` to `high`.

    Bounds that aren't `exact` leave out an attention score, and so can decide no comparison.
    """

    low: float
    high: float
    slope: float = 0.0
    exact: bool = True

    def __add__(self, other: Bounds) -> Bounds:
        return Bounds(self.low + other.low, self.high + other.high, self.slope + other.slope)

    def __neg__(self) -> Bounds:
        return Bounds(-self.high, -self.low, -self.slope)

    def __sub__(self, other: Bounds) -> Bounds:
        return self + -other

    def __mul__(self, other: Bounds) -> Bounds:
        a, b = (other, self) if self.number is not None else (self, other)
        a, b = (a, b) if b.number is not None else (a.flat, b.flat)
        ends = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
        if any(map(math.isnan, ends)):
            return UNKNOWN
        return Bounds(min(ends), max(ends), a.slope and a.slope * b.low)

    @property
    def flat(self) -> Bounds:
        """The bounds over all steps."""
        reach = self.slope * MAXIMUM_LENGTH
        return Bounds(self.low + min(reach, 0), self.high + max(reach, 0))

    @property
    def is_ramp(self) -> bool:
        """Whether it is exactly `slope * t + low`."""
        return self.exact and self.low == self.high

    @property
    def number(self) -> float | None:
        return self.low if self.is_ramp and not self.slope else None


UNKNOWN, SCORE = Bounds(-_FINITE, _FINITE), Bounds(0, 0, exact=False)
_EITHER, _TRUE = Bounds(0, 1), Bounds(1, 1)


def _truth(always: bool, never: bool) -> Bounds:
    return Bounds(always, always) if always or never else _EITHER


def _less(a: Bounds, b: Bounds) -> Bounds:
    return _truth((a - b).flat.high < 0, (a - b).flat.low >= 0)


def _equal(a: Bounds, b: Bounds) -> Bounds:
    gap = (a - b).flat
    return _truth(gap.number == 0, gap.high < 0 or gap.low > 0)


def _union(a: Bounds, b: Bounds) -> Bounds:
    a, b = (a, b) if a.slope == b.slope else (a.flat, b.flat)
    return Bounds(min(a.low, b.low), max(a.high, b.high), a.slope)


def _maximum(a: Bounds, b: Bounds) -> Bounds:
    a, b = (a, b) if a.slope == b.slope else (a.flat, b.flat)
    return Bounds(max(a.low, b.low), max(a.high, b.high), a.slope)


def _where(condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    return _union(a, b) if condition.number is None else a if condition.number else b


def _cast(source: str, target: str, x: Bounds) -> Bounds:
    if target == "bool":
        return _TRUE - _equal(x, Bounds(0, 0))
    keeps_values = source == "bool" or (source not in FLOATS and target in ("int32", "int64"))
    return x if keeps_values or target in FLOATS else UNKNOWN


_RULES: dict[Any, Callable[..., Bounds]] = {
    Elementwise("abs"): lambda x: _maximum(_maximum(x, -x), Bounds(0, 0)),
    Elementwise("add"): Bounds.__add__,
    Elementwise("and"): Bounds.__mul__,
    Elementwise("divide"): lambda a, b: a * Bounds(1 / b.low, 1 / b.low) if b.number else UNKNOWN,
    Elementwise("equal"): _equal,
    Elementwise("less"): _less,
    Elementwise("less_equal"): lambda a, b: _TRUE - _less(b, a),
    Elementwise("maximum"): _maximum,
    Elementwise("minimum"): lambda a, b: -_maximum(-a, -b),
    Elementwise("multiply"): Bounds.__mul__,
    Elementwise("negative"): Bounds.__neg__,
    Elementwise("not"): _TRUE.__sub__,
    Elementwise("or"): _maximum,
    Elementwise("stop_gradient"): lambda x: x,
    Elementwise("subtract"): Bounds.__sub__,
    Elementwise("tanh"): lambda x: Bounds(-1, 1),
    Where(): _where,
}


class Analysis:
    """The bounds of nodes, given those of some."""

    def __init__(self, given: Mapping[Node, Bounds]) -> None:
        self._known = dict(given)

    def __call__(self, node: Node, depth: int = 0) -> Bounds:
        if node not in self._known:
            found = self._derived(node, depth + 1) if depth < _DEEPEST else None
            if found is None or math.isnan(found.low) or math.isnan(found.high):
                found = UNKNOWN
            if node.dtype == "bool" and found.number is None:
                found = _EITHER
            self._known[node] = found
        return self._known[node]

    def _derived(self, node: Node, depth: int) -> Bounds | None:
        rule: Callable[..., Bounds]
        match op := node.op:
            case leaves.Constant() if op.array.size:
                return Bounds(float(op.array.min()), float(op.array.max()))
            case leaves.Times():
                return Bounds(0, 0, 1)
            case sequences.TakeSteps() if self(node.inputs[1], depth).number == 0:
                return replace(self(node.inputs[0], depth), slope=0.0)
            case Cast():
                rule = functools.partial(_cast, node.inputs[0].dtype, node.dtype)
            case View() | Mark() | sequences.Spread() | shapes.Concatenate():
                rule = lambda *pieces: functools.reduce(_union, pieces)  # noqa: E731
            case Elementwise() | Where() if op in _RULES:
                rule = _RULES[op]
            case _:
                return None
        operands = [self(x, depth) for x in node.inputs]
        return replace(rule(*operands), exact=all(x.exact for x in operands))


def bounds_of(x: Tensor) -> Bounds:
    return Analysis({})(x.node)

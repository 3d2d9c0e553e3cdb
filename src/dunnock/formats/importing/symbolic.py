"""Symbolic evaluation of shape arithmetic, so that a result holds for every batch size and length.

A value is a polynomial in those sizes, with an interval that decides comparisons. Whatever can't be
written that way becomes a new variable, which equals nothing else.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Node, ancestors
from dunnock.graph.types import FLOATS, MAXIMUM_LENGTH, MAXIMUM_RANK, Array, Samples, Steps
from dunnock.ops import indexing, leaves, shapes
from dunnock.ops.elementwise import Cast, Elementwise, Pointwise, Where
from dunnock.ops.primitive import View
from dunnock.ops.reductions import Max, Sum

# A product of distinct variables. A polynomial as a variable stands for its floor.
Monomial = frozenset[Hashable]
_ONE: Monomial = frozenset()
_HUGE = 2**128  # Stands for infinity, which has no exact arithmetic.
_MAXIMUM_TERMS = 16


@dataclass(frozen=True)
class Polynomial:
    terms: frozenset[tuple[Monomial, Fraction]]
    low: Any = field(compare=False)
    high: Any = field(compare=False)

    def __add__(self, other: Polynomial) -> Polynomial:
        terms: Any = Counter(dict(self.terms))
        terms.update(dict(other.terms))
        return _polynomial(terms, self.low + other.low, self.high + other.high)

    def __mul__(self, other: Polynomial) -> Polynomial:
        terms: Any = Counter()
        for (a, x), (b, y) in itertools.product(self.terms, other.terms):
            if a & b:
                return _unknown()
            terms[a | b] += x * y
        ends = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return _polynomial(terms, min(ends), max(ends))

    def __neg__(self) -> Polynomial:
        return self * number(-1)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __truediv__(self, other: Polynomial) -> Polynomial:
        if len(other.terms) != 1:
            ratio = self.ratio(other)
            return _unknown() if ratio is None else number(ratio)
        [(divisor, scale)] = other.terms
        if not divisor:
            return self * number(1 / scale)
        if not all(divisor <= monomial for monomial, _ in self.terms):
            return _unknown()
        terms = {monomial - divisor: x / scale for monomial, x in self.terms}
        return _polynomial(terms, 0 if min(self.low, other.low) >= 0 else -_HUGE, _HUGE)

    def ratio(self, other: Polynomial) -> Fraction | None:
        """The number that `other` must be multiplied by to give this, if there is one."""
        own = dict(self.terms)
        ratios = {own.get(monomial, 0) / x for monomial, x in other.terms}
        return ratios.pop() if len(ratios) == 1 and own.keys() == dict(other.terms).keys() else None

    @property
    def denominator(self) -> int:
        return math.lcm(*(x.denominator for _, x in self.terms))


def _polynomial(terms: Mapping[Monomial, Any], low: Any, high: Any) -> Polynomial:
    if low == high:
        terms = {_ONE: low}
    kept = {monomial: Fraction(x) for monomial, x in terms.items() if x}
    if len(kept) > _MAXIMUM_TERMS or any(x.denominator > _HUGE for x in kept.values()):
        return _unknown()
    if kept.keys() <= {_ONE}:
        low = high = kept.get(_ONE, Fraction(0))
    return Polynomial(frozenset(kept.items()), max(low, -_HUGE), min(high, _HUGE))


def _variable(name: Hashable, low: Any, high: Any) -> Polynomial:
    return _polynomial({frozenset([name]): 1}, low, high)


def _unknown(low: Any = -_HUGE, high: Any = _HUGE) -> Polynomial:
    return _variable(object(), low, high)


def number(x: Any) -> Polynomial:
    if isinstance(x, Polynomial):
        return x
    return _polynomial({}, Fraction(x), Fraction(x)) if abs(x) < _HUGE else _unknown()


BATCH_SIZE = _variable(Samples(), 1, MAXIMUM_LENGTH)
SAMPLE_NUMBER = _variable(leaves.Iota(Samples()), 0, MAXIMUM_LENGTH)


def length(layout: Steps, shortest: int) -> Polynomial:
    """The length of a sequence in `layout`, where the inputs have at least `shortest` steps."""
    source = layout.source
    n = _variable(source, shortest, MAXIMUM_LENGTH) if isinstance(source, str) else number(source)
    for factor, offset, stride in layout.resizes:
        n = _floor((n * number(factor) + number(offset)) / number(stride))
    return _polynomial(dict(n.terms), max(n.low, 0), max(n.high, 0))


def _floor(x: Polynomial) -> Polynomial:
    """In a normal form, so that `ceil(n / 2)` and `(n - 1) // 2 + 1` compare equal."""
    if any(type(name) is object for monomial, _ in x.terms for name in monomial):
        return _unknown(math.floor(x.low), math.ceil(x.high))  # An unknown may be a fraction.
    if x.denominator == 1:
        return x
    if all(scale < 0 for monomial, scale in x.terms if monomial) and x.low != x.high:
        return -_floor(number(1 - Fraction(1, x.denominator)) - x)
    whole = _polynomial({m: math.floor(scale) for m, scale in x.terms}, -_HUGE, _HUGE)
    rest, offset = x - whole, dict(x.terms).get(_ONE, 0) % 1
    match [([*monomial], scale) for monomial, scale in rest.terms if monomial]:
        case []:
            floored = number(0)
        case [([Polynomial() as inner], step)] if step.numerator == 1 and not offset % step:
            floored = _floor(inner * number(step) + number(offset))  # n // 2 // 2 is n // 4.
        case _:
            floored = _variable(rest, -_HUGE, _HUGE)
    return _polynomial(dict((whole + floored).terms), math.floor(x.low), math.floor(x.high))


def _truth(always: bool, never: bool) -> Polynomial:
    return number(int(always)) if always or never else _unknown(0, 1)


def _less(a: Polynomial, b: Polynomial) -> Polynomial:
    return _truth((a - b).high < 0, (a - b).low >= 0)


def _equal(a: Polynomial, b: Polynomial) -> Polynomial:
    return _truth(a == b, (a - b).high < 0 or (a - b).low > 0)


def _not(x: Polynomial) -> Polynomial:
    return number(1) - x


def _where(condition: Polynomial, a: Polynomial, b: Polynomial) -> Polynomial:
    if condition.low or a == b:
        return a
    return _unknown(min(a.low, b.low), max(a.high, b.high)) if condition.high else b


def _maximum(a: Polynomial, b: Polynomial) -> Polynomial:
    if (a - b).low >= 0:
        return a
    return b if (a - b).high <= 0 else _unknown(max(a.low, b.low), max(a.high, b.high))


def _cast(dtype: str, x: Polynomial) -> Polynomial:
    if dtype == "bool":
        return _not(_equal(x, number(0)))
    if dtype in FLOATS:
        return x
    if dtype not in ("int32", "int64"):  # It may wrap.
        return _unknown()
    return _floor(x) if x.low >= 0 or x.denominator == 1 else _unknown()


_RULES: dict[Any, Callable[..., Polynomial]] = {
    Elementwise("abs"): lambda x: _maximum(x, -x),
    Elementwise("add"): Polynomial.__add__,
    Elementwise("and"): Polynomial.__mul__,
    Elementwise("divide"): Polynomial.__truediv__,
    Elementwise("equal"): _equal,
    Elementwise("floor"): _floor,
    Elementwise("floor_divide"): lambda a, b: _floor(a / b),
    Elementwise("less"): _less,
    Elementwise("less_equal"): lambda a, b: _not(_less(b, a)),
    Elementwise("maximum"): _maximum,
    Elementwise("minimum"): lambda a, b: -_maximum(-a, -b),
    Elementwise("multiply"): Polynomial.__mul__,
    Elementwise("negative"): Polynomial.__neg__,
    Elementwise("not"): _not,
    Elementwise("or"): _maximum,
    Elementwise("stop_gradient"): lambda x: x,
    Elementwise("subtract"): Polynomial.__sub__,
    Where(): _where,
}


def evaluate(root: Node, shortest: int = 1, known: dict[Node, Array] | None = None) -> Array:
    """One row of a node that depends only on constants and sizes, in numbers and polynomials.

    `known` keeps the small values, so that a chain of formulas is evaluated only once.
    """
    known, values = {} if known is None else known, dict[Node, Array]()
    with np.errstate(all="ignore"):
        for node in ancestors([root], stop=known):
            if node in known:
                values[node] = known[node]
                continue
            y = np.asarray(_evaluate(node, [values[x] for x in node.inputs], shortest))
            values[node] = _as_numbers(y, node.dtype)
    known.update((node, y) for node, y in values.items() if y.size <= MAXIMUM_RANK)
    return values[root]


def _evaluate(node: Node, operands: list[Array], shortest: int) -> Any:
    op, shape = node.op, (1, *node.type.row_shape) if node.rows else node.shape
    if isinstance(op, leaves.Count | leaves.Iota) and isinstance(op.rows, Samples):
        return np.full(shape, SAMPLE_NUMBER if node.rows else BATCH_SIZE)
    if isinstance(op, leaves.Lengths):
        return np.full(shape, length(op.layout, shortest))
    numeric = all(x.dtype != object for x in operands)
    if numeric and not node.is_partial and not getattr(op, "mixes_rows", False):
        return op.evaluate(Batch(1), *operands)
    takes = isinstance(op, indexing.Take) and operands[1].dtype != object
    if isinstance(op, View | shapes.Concatenate) or takes:
        return op.evaluate(Batch(1), *operands)
    if isinstance(op, Pointwise) and (op in _RULES or isinstance(op, Cast)):
        rule = functools.partial(_cast, op.dtype) if isinstance(op, Cast) else _RULES[op]
        return np.frompyfunc(lambda *xs: rule(*map(number, xs)), len(operands), 1)(*operands)
    if isinstance(op, Sum | Max) and not (node.is_partial and _numbers_samples(node)):
        combine = np.frompyfunc(_maximum if isinstance(op, Max) else Polynomial.__add__, 2, 1)
        y = np.frompyfunc(number, 1, 1)(operands[0])
        for axis in op.axes:
            y = combine.reduce(y, axis, keepdims=True)
        return (y * BATCH_SIZE if node.is_partial and isinstance(op, Sum) else y).reshape(shape)
    return np.reshape([_unknown() for _ in range(math.prod(shape))], shape)


def _numbers_samples(node: Node) -> bool:
    return any(each.op == leaves.Iota(Samples()) for each in ancestors([node]))


def _as_numbers(y: Array, dtype: str) -> Array:
    """`y` in its own element type, unless one of its entries varies."""
    if y.dtype != object:
        return y.astype(dtype, copy=False)
    if any(isinstance(x, Polynomial) and x.low != x.high for x in y.flat):
        return y
    convert = float if dtype in FLOATS else int
    return np.array([convert(number(x).low) for x in y.flat]).astype(dtype).reshape(y.shape)

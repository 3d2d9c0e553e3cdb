"""Values that have the dynamic time axis twice, as attention's scores and masks do.

No tensor can have that shape, so a `Pairwise` records a formula for one element. Interval analysis
of the formula tells which keys it hides from every query, and attention then skips those.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dunnock.formats.importing import folding
from dunnock.formats.importing.bounds import SCORE, Analysis, Bounds, bounds_of
from dunnock.formats.importing.calls import ONLY_ATTENTION, Dots, Pairwise
from dunnock.formats.importing.values import Value, elementwise
from dunnock.graph.node import Node, ancestors
from dunnock.graph.pairs import LONGEST_WINDOW
from dunnock.graph.types import MAXIMUM_LENGTH, Shape, Steps, Type, require
from dunnock.ops import leaves
from dunnock.ops.elementwise import Elementwise, Where
from dunnock.ops.tensor import Tensor

QUERY, KEY = -2, -1  # The axes.
_MASKED = -1e4  # A score this far below another has no weight in float32.


def broadcast(*given: Shape) -> Shape:
    rank = max(map(len, given))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in given), strict=True)
    return tuple(next((n for n in column if n != 1), 1) for column in columns)


def side_of(x: Any) -> int | None:
    """Where a value has its time axis, counted from the end."""
    return x.time - x.ndim if isinstance(x, Value) and x.time is not None else None


def are_paired(operands: Sequence[Any]) -> bool:
    """Whether broadcasting them would give the time axis twice."""
    sides = set(map(side_of, operands))
    return {QUERY, KEY} <= sides or any(isinstance(x, Pairwise) for x in operands)


def of_term(term: Value | Dots, shape: Shape, dtype: str) -> Pairwise:
    entry = leaves.placeholder(Type(dtype, ()))
    return Pairwise(shape, entry, {entry.node: term})


def as_pairwise(x: Value | Pairwise) -> Pairwise:
    if isinstance(x, Pairwise):
        return x
    require(side_of(x) in (None, QUERY, KEY), ONLY_ATTENTION)
    if x.tensor.type.row_size == 1 and (known := folding.constant_value(x.tensor)) is not None:
        return Pairwise(x.shape, leaves.constant(known.reshape(()), x.dtype), {})
    return of_term(x, x.shape, x.dtype)


def positions(layout: Steps, side: int) -> Value:
    times = Value(leaves.Times(layout)(), (), time=0)
    return times.unsqueezed(1) if side == QUERY else times


def pointwise(function: Callable[..., Tensor], *operands: Any) -> Any:
    """`elementwise`, for operands that may pair the time axis with itself."""
    if not are_paired(operands):
        return elementwise(function, *operands)
    paired = [*map(as_pairwise, operands)]
    require(not any(x.is_softmax for x in paired), ONLY_ATTENTION)
    terms = {node: term for x in paired for node, term in x.terms.items()}
    shape = broadcast(*(x.shape for x in paired))
    return Pairwise(shape, function(*(x.formula for x in paired)), terms)


def with_terms(x: Pairwise, shape: Shape, change: Callable[[Any], Any]) -> Pairwise:
    terms = {node: change(term) for node, term in x.terms.items()}
    return replace(x, shape=shape, terms=terms)


class Gaps:
    """Bounds on a formula, given the gap: the key's position less the query's."""

    def __init__(self, x: Pairwise) -> None:
        self._x = x
        self._terms = {
            node: bounds_of(term.tensor) if isinstance(term, Value) else SCORE
            for node, term in x.terms.items()
        }

    def _between(self, first: int, last: int) -> Analysis:
        given = dict(self._terms)
        for node, found in self._terms.items():
            if side_of(self._x.terms[node]) == KEY:
                given[node] = found + Bounds(first, last) * Bounds(found.slope, found.slope)
        return Analysis(given)

    def _are_hidden(self, first: int, last: int) -> bool:
        root = self._x.formula.node
        highest = self._between(first, last)(root).flat.high
        if highest == -math.inf or self._x.shape[QUERY] != self._x.shape[KEY]:
            return highest == -math.inf
        # A finite penalty hides a key only from a query that is sure to see some other: itself.
        return highest - self._between(0, 0)(root).flat.low <= _MASKED

    def visible(self) -> tuple[bool, int | None]:
        """Attention's `causal` and `window`."""
        if not self._are_hidden(1, MAXIMUM_LENGTH):
            return False, None
        if not self._are_hidden(-MAXIMUM_LENGTH, -LONGEST_WINDOW):
            return True, None
        sizes = range(1, LONGEST_WINDOW + 1)
        found = bisect.bisect_left(sizes, True, key=lambda n: self._are_hidden(-MAXIMUM_LENGTH, -n))
        return True, sizes[found]

    def simplified(self, causal: bool, window: int | None) -> Tensor:
        """The formula, without the tests that every visible pair passes."""
        first, last = 1 - (window or MAXIMUM_LENGTH), 0 if causal else MAXIMUM_LENGTH
        bounds, root = self._between(first, last), self._x.formula.node
        new: dict[Node, Node] = {}
        for node in ancestors([root]):
            operands, known = [new[x] for x in node.inputs], [bounds(x).number for x in node.inputs]
            if (number := bounds(node).number) is not None:
                new[node] = leaves.constant(number, node.dtype).node
            elif node.op == Where() and known[0] is not None:
                new[node] = operands[1 if known[0] else 2]
            elif node.op == Elementwise("add") and 0 in known:
                new[node] = operands[known[0] == 0]
            else:
                new[node] = node.with_inputs(operands)
        return Tensor(new[root])

"""Arithmetic on extents, some of which are known only when the code runs."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dunnock.graph.types import Rows, Samples, Shape, require


@dataclass(frozen=True)
class Product:
    """The extent of an axis that a reshape made of the batch and others, as in `batch * heads`."""

    count: int
    rows: frozenset[Rows]

    def __repr__(self) -> str:
        return " * ".join(map(repr, default_factors(self)))


def varies(extent: Any) -> bool:
    return isinstance(extent, Rows | Product)


def rows_in(shape: Iterable[Any]) -> list[Rows]:
    groups = (n.rows if isinstance(n, Product) else [n] for n in shape if varies(n))
    return [rows for group in groups for rows in group]


def fixed_size(shape: Iterable[Any]) -> int:
    """The product of the extents, without the batch and time."""
    return math.prod(
        n.count if isinstance(n, Product) else n for n in shape if not isinstance(n, Rows)
    )


def product(shape: Shape) -> Any:
    count, rows = fixed_size(shape), rows_in(shape)
    require(len(set(rows)) == len(rows), f"The shape {shape} has rows of rows.")
    if not rows:
        return count
    return rows[0] if (count, len(rows)) == (1, 1) else Product(count, frozenset(rows))


def inferred(target: Shape, source: Shape) -> Shape:
    """`target`, where -1 stands for whatever is left of `source`."""
    if target.count(-1) != 1:
        return target
    missing = [rows for rows in rows_in(source) if rows not in rows_in(target)]
    rest = product((fixed_size(source) // -fixed_size(target), *missing))
    return tuple(rest if extent == -1 else extent for extent in target)


def outline(shape: Shape) -> list[Any]:
    """The batch and time extents in order, with the fixed sizes before, between and after them."""
    parts: list[Any] = [1]
    for n in shape:
        parts = [*parts, n, 1] if isinstance(n, Rows) else [*parts[:-1], parts[-1] * n]
    return parts


def factorised(target: Shape, source: Shape) -> list[Shape] | None:
    """The factors of each extent of `target`, in the order that a reshape of `source` gives them.

    `source` has no products. There is no answer if the reshape would cut the batch or time apart.
    """
    left, *ahead = outline(source)
    found: list[Shape] = []
    for extent in target:
        count, wanted, factors = fixed_size([extent]), rows_in([extent]), []
        for _ in wanted:
            if not ahead or ahead[0] not in wanted or not left or count % left:
                return None
            factors += [left, ahead[0]]
            count //= left
            _, left, *ahead = ahead
        if count < 0:
            return None
        left //= count or 1
        found.append(tuple(n for n in (*factors, count) if n != 1) or (1,))
    flat = tuple(n for factors in found for n in factors)
    return found if outline(flat) == outline(source) else None


def default_factors(extent: Product) -> Shape:
    rows = sorted(extent.rows, key=lambda each: not isinstance(each, Samples))
    return tuple(rows) if extent.count == 1 else (*rows, extent.count)

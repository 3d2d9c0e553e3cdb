"""Sorting and searching, with no branch on the data."""

from __future__ import annotations

from collections.abc import Iterator

from dunnock.graph.types import NUMBERS, require
from dunnock.ops import arithmetic, leaves, reductions, shapes
from dunnock.ops.arithmetic import isnan, where
from dunnock.ops.elementwise import widened
from dunnock.ops.indexing import Take
from dunnock.ops.tensor import Operand, Tensor


def _precedes(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's order, in which NaN is last."""
    return (a < b) | (isnan(b) & ~isnan(a))


def _at(x: Tensor, places: Tensor) -> Tensor:
    """`x` at places along its last axis, which are known to be in range."""
    places = shapes.broadcast_to(places.astype("int32"), x.shape[:-1] + places.shape[-1:])
    return Take(x.ndim - 1)(x, places)


def _last(x: Operand, axis: int) -> Tensor:
    x = shapes.moveaxis(x, axis, -1)
    return shapes.with_fixed(x, x.ndim - 1, "be sorted")


def _partners(count: int) -> Iterator[Tensor]:
    """Each round of a bitonic sorting network: the place that each place is compared with."""
    places = leaves.iota(count)
    for level in range(1, max(count - 1, 0).bit_length() + 1):
        for width in (2**step for step in range(level, 0, -1)):
            within = places % width
            other = width - 1 - within if width == 2**level else (within + width // 2) % width
            partner = places - within + other
            yield where(partner < count, partner, places)


def _order(x: Tensor, descending: bool) -> Tensor:
    places = leaves.iota(x.shape[-1]).astype("int32")
    keys, order = arithmetic.stop_gradient(x), shapes.broadcast_to(places, x.shape)
    for partner in _partners(x.shape[-1]):
        other_keys, other_order = _at(keys, partner), _at(order, partner)
        ours, theirs = (other_keys, keys) if descending else (keys, other_keys)
        first = _precedes(ours, theirs) | (~_precedes(theirs, ours) & (order < other_order))
        stays = first == (places < partner)
        keys, order = where(stays, keys, other_keys), where(stays, order, other_order)
    return order


def argsort(x: Operand, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that would sort `x`. Equal values always keep their order."""
    return widened(shapes.moveaxis(_order(_last(x, axis), descending), -1, axis))


def sort(x: Operand, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """As `np.sort`. It takes about n log2(n)**2 / 2 comparisons."""
    x = _last(x, axis)
    return shapes.moveaxis(_at(x, _order(x, descending)), -1, axis)


def top_k(x: Operand, k: int, *, axis: int = -1) -> tuple[Tensor, Tensor]:
    """`(the k largest values, their positions)`, largest first. NaN counts as the largest."""
    values, order = extremes(_last(x, axis), k, largest=True)
    return shapes.moveaxis(values, -1, axis), shapes.moveaxis(order, -1, axis)


def extremes(x: Tensor, k: int, *, largest: bool) -> tuple[Tensor, Tensor]:
    """The first `k` values of the last axis once it is sorted, and their positions."""
    count = x.shape[-1]
    require(0 <= k <= count, f"An axis of {count} has no {k} largest or smallest values.")
    if not 0 < k <= count.bit_length() ** 2 // 4:  # Sorting takes fewer passes.
        order = argsort(x, descending=largest)[..., :k]
        return _at(x, order), order
    [keys] = arithmetic.promote(arithmetic.stop_gradient(x), accepts=NUMBERS)
    keys = keys if largest else reductions.in_reverse_order(keys)
    left, found = leaves.ones(x.shape, "bool"), []
    lowest = leaves.constant(leaves.lowest(keys.dtype), keys.dtype)
    for _ in range(k):
        candidates = left if largest else left & ~isnan(keys)
        peak = where(candidates, keys, lowest).max(-1, keepdims=True)
        best = candidates & ~_precedes(keys, peak)
        found.append((left.astype("int32") + best).argmax(-1, keepdims=True))
        left &= leaves.iota(count) != found[-1]
    order = shapes.concatenate(found, -1)
    return _at(x, order), order


def searchsorted(
    sorted_values: Operand, x: Operand, side: str = "left", *, sorter: Operand = None
) -> Tensor:
    """As `np.searchsorted`."""
    table, x = arithmetic.promote(sorted_values, x)
    require(table.ndim == 1, f"searchsorted looks in a vector, not in a shape of {table.shape}.")
    require(side in ("left", "right"), f"The side is 'left' or 'right', not {side!r}.")
    table, before = table if sorter is None else table[sorter], leaves.zeros(x.shape, "int32")
    for step in (2**level for level in reversed(range(len(table).bit_length()))):
        probe = Take(0)(table, before + (step - 1))
        passed = _precedes(probe, x) if side == "left" else ~_precedes(x, probe)
        before = where(passed & (before + step <= len(table)), before + step, before)
    return widened(before)


def isin(x: Operand, candidates: Operand, *, invert: bool = False) -> Tensor:
    """As `np.isin`."""
    x, candidates = arithmetic.promote(x, candidates)
    found = reductions.any(x[..., None] == shapes.flattened(candidates), -1)
    return ~found if invert else found

"""Tuples, lists and dicts of values, nested to any depth. `None` holds no value."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

IsLeaf = Callable[[Any], bool] | None


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    found: list[Any] = []
    map(found.append, tree, is_leaf=is_leaf)
    return found


def map(function: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = None) -> Any:
    """A tree like `tree` of `function(leaf, *the matching leaves of others)`."""
    if tree is None:
        return None
    if not isinstance(tree, tuple | list | dict) or (is_leaf and is_leaf(tree)):
        return function(tree, *others)
    keys = list(tree) if isinstance(tree, dict) else range(len(tree))
    for other in others:
        alike = isinstance(other, dict if isinstance(tree, dict) else tuple | list)
        if (
            not alike
            or len(other) != len(tree)
            or (isinstance(other, dict) and other.keys() - keys)
        ):
            raise ValueError(f"These should be nested alike: {tree!r} and {other!r}.")
    items = [map(function, tree[k], *(other[k] for other in others), is_leaf=is_leaf) for k in keys]
    if isinstance(tree, dict):
        return dict(zip(keys, items, strict=True))
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def structure(tree: Any, is_leaf: IsLeaf = None) -> Hashable:
    """How a tree is nested, without its leaves."""
    if tree is None:
        return None
    if not isinstance(tree, tuple | list | dict) or (is_leaf and is_leaf(tree)):
        return "leaf"
    pairs = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return type(tree), tuple((key, structure(item, is_leaf)) for key, item in pairs)


def refill(tree: Any, values: Iterable[Any], is_leaf: IsLeaf = None) -> Any:
    """A tree like `tree` whose leaves are `values`."""
    remaining: Iterator[Any] = iter(values)
    return map(lambda _: next(remaining), tree, is_leaf=is_leaf)

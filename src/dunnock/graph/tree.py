"""Tuples, lists and dicts of values, nested to any depth. `None` holds no value."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

IsLeaf = Callable[[Any], bool] | None


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    found: list[Any] = []
    map(found.append, tree, is_leaf=is_leaf)
    return found


def children(tree: Any) -> dict[Any, Any] | None:
    """The items of a dict, a tuple, a list or a dataclass of the user's. A leaf has `None`."""
    if isinstance(tree, dict):
        return tree
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    kind = type(tree)
    if hasattr(kind, "__dataclass_fields__") and kind.__module__.partition(".")[0] != "dunnock":
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def map(function: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = None) -> Any:
    """A tree like `tree` of `function(leaf, *the matching leaves of others)`."""
    if tree is None:
        return None
    if (items := children(tree)) is None or (is_leaf and is_leaf(tree)):
        return function(tree, *others)
    alike = [children(other) or {} for other in others]
    for other, each in zip(others, alike, strict=True):
        if each.keys() != items.keys() or (children(other) is None):
            raise ValueError(f"These should be nested alike: {tree!r} and {other!r}.")
    new = {
        key: map(function, item, *(each[key] for each in alike), is_leaf=is_leaf)
        for key, item in items.items()
    }
    if isinstance(tree, dict):
        return new
    if isinstance(tree, tuple | list):
        return getattr(type(tree), "_make", type(tree))(new.values())
    instance = copy.copy(tree)  # Its constructor may check for values, which a tensor hasn't.
    for name, item in new.items():
        object.__setattr__(instance, name, item)
    return instance


def paths(tree: Any, path: str = "") -> list[str]:
    """For each leaf, the keys that lead to it, joined by dots."""
    if (items := children(tree)) is None:
        return [] if tree is None else [path]
    prefix = path and f"{path}."
    return [each for key, item in items.items() for each in paths(item, f"{prefix}{key}")]


def structure(tree: Any, is_leaf: IsLeaf = None) -> Hashable:
    """How a tree is nested, without its leaves."""
    if tree is None:
        return None
    if (items := children(tree)) is None or (is_leaf and is_leaf(tree)):
        return "leaf"
    kind: Any = type(tree)
    return kind, tuple((key, structure(item, is_leaf)) for key, item in items.items())


def refill(tree: Any, values: Iterable[Any], is_leaf: IsLeaf = None) -> Any:
    """A tree like `tree` whose leaves are `values`."""
    remaining: Iterator[Any] = iter(values)
    return map(lambda _: next(remaining), tree, is_leaf=is_leaf)

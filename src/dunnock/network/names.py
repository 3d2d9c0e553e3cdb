"""The names of weights and layers: matching globs, and detecting swapped numbers.

An unnamed layer is numbered by its first use. A flow and its inverse call the same layers in
opposite orders, so "0.weight" is another weight in each. The order in which the layers were
constructed is the same in both, and tells the two apart.
"""

from __future__ import annotations

import collections
import fnmatch
from collections.abc import Iterable, Mapping, Sequence

from dunnock.graph.types import Shape


def matching(pattern: str, names: Sequence[str], what: str = "trainable weight") -> list[str]:
    found = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
    if not found:
        raise ValueError(f"{pattern!r} matches no {what}. They are {list(names)}.")
    return found


class NumberedName(str):
    """A weight's name, with its layer's position in the order of construction, as `made`."""

    made: int


def numbered(name: str, made: int | None) -> str:
    if made is None:
        return name
    result = NumberedName(name)
    result.made = made
    return result


def places(names: Iterable[str]) -> dict[str, int]:
    """The position in the order of construction, for each name that has one."""
    return {str(name): name.made for name in names if isinstance(name, NumberedName)}


def lookalikes(shapes: Mapping[str, Shape]) -> list[list[str]]:
    """The groups of weights that have one shape, and one name within their layers."""
    groups = collections.defaultdict(list)
    for name, shape in shapes.items():
        groups[name.rpartition(".")[2], shape].append(name)
    return [names for names in groups.values() if len(names) > 1]


def require_same_order(shapes: Mapping[str, Shape], theirs: Mapping[str, int]) -> None:
    """Raise if another network, whose `places` are `theirs`, gives a name to another layer."""
    ours = places(shapes)
    for names in lookalikes({name: shapes[name] for name in ours if name in theirs}):
        orders = (sorted(names, key=each.__getitem__) for each in (ours, theirs))
        for here, there in zip(*orders, strict=True):
            if here != there:
                raise ValueError(
                    f"The two networks call their unnamed layers in different orders, so {here!r} "
                    f"of this one is {there!r} of the other. Give each layer a name=."
                )

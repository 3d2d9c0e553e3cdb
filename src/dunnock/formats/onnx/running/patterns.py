"""What a program assumes of its inputs, and which of their axes to leave open.

A file's own declarations say little: it may call a height open that never changes, and it seldom
describes inner values. So an axis is opened once it has been seen to vary.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dunnock.graph.types import Array

BATCH = "batch"  # The symbol for the batch size. Any other stands for a sequence length.
Values = dict[str, Any]  # Arrays by name, in the file's own types. A sequence is a list.
Sizes = dict[str, int]
Contents = tuple[Any, ...]


class Pattern(NamedTuple):
    """An open extent is a symbol. An input that decides a shape is pinned to its `contents`."""

    dtype: str
    extents: tuple[int | str, ...]
    contents: Contents | None = None

    @property
    def batch(self) -> int | None:
        return self.extents.index(BATCH) if BATCH in self.extents else None

    @property
    def times(self) -> list[int]:
        return [a for a, n in enumerate(self.extents) if isinstance(n, str) and n != BATCH]

    @property
    def fixed(self) -> tuple[int, ...]:
        return tuple(axis for axis, n in enumerate(self.extents) if isinstance(n, int))


Patterns = dict[str, Pattern]


def contents_of(array: Array) -> Contents:
    return tuple(array.ravel().tolist())


def matched(patterns: Patterns, values: Mapping[str, Any]) -> Sizes | None:
    """Each symbol's size, if the values fit. An open axis never matches a size of 0."""
    sizes: Sizes = {}
    for name, (_, extents, contents) in patterns.items():
        shape = values[name].shape
        if shape != extents:
            if len(shape) != len(extents):
                return None
            for extent, size in zip(extents, shape, strict=True):
                if extent != size and not (
                    isinstance(extent, str) and sizes.setdefault(extent, size) == size > 0
                ):
                    return None
        if contents is not None and contents != contents_of(values[name]):
            return None
    return sizes


class History:
    """What has stayed the same about each value, over the calls that needed a new program."""

    def __init__(self) -> None:
        self._extents: dict[tuple[str, int], tuple[int | None, ...]] = {}
        self._contents: dict[str, Contents | None] = {}

    def note(self, name: str, shape: tuple[int, ...], contents: Contents | None) -> None:
        pairs = zip(self._extents.get((name, len(shape)), shape), shape, strict=True)
        self._extents[name, len(shape)] = tuple(old if old == new else None for old, new in pairs)
        if self._contents.setdefault(name, contents) != contents:
            self._contents[name] = None

    def is_steady(self, name: str) -> bool:
        return self._contents.get(name) is not None

    def varying(self, name: str, pattern: Pattern) -> list[int]:
        shape = pattern.extents
        return [a for a, n in enumerate(self._extents[name, len(shape)]) if n is None and shape[a]]


def opened(exact: Patterns, history: History) -> list[Patterns]:
    """Ways to open the axes that vary, the likeliest first. Equal extents share a symbol."""
    varying = {name: history.varying(name, x) for name, x in exact.items()}
    options: list[Patterns] = []
    for batches in _batch_axes(exact, varying) if any(varying.values()) else ():
        symbols: dict[int | str, str] = {}
        option = {}
        for name, x in exact.items():
            extents = list(x.extents)
            for axis in varying[name]:
                if axis != batches.get(name):
                    extents[axis] = symbols.setdefault(extents[axis], f"time{len(symbols)}")
            if name in batches:
                extents[batches[name]] = BATCH
            option[name] = x._replace(extents=tuple(extents))
        options += [] if option in options else [option]
    return options


def _batch_axes(exact: Patterns, varying: Mapping[str, list[int]]) -> Iterator[dict[str, int]]:
    """Candidates for each input's batch axis: the first, then each that varies, then none."""
    guide = max(exact, key=lambda name: (len(varying[name]), len(exact[name].extents)))
    for axis in dict.fromkeys([0, *varying[guide]]):
        size, found = exact[guide].extents[axis], {}
        for name, x in exact.items():
            if axis in varying[guide]:
                axes = sorted(varying[name], key=lambda own: own != axis)
            else:
                axes = [0] if varying[name] else []
            if fitting := [own for own in axes if x.extents[own] == size != 0]:
                found[name] = fitting[0]
        yield found
    yield {}

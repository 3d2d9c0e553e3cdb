"""A column's labels, as a list of names and a number for each row."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.types import Array
from dunnock.tables.reading.numbers import exact_value


@dataclass(frozen=True)
class Labels:
    names: list[str]  # Sorted.
    codes: Array  # For each row, its place in `names`, or -1 if it has no label.

    @classmethod
    def of(cls, texts: Iterable[str]) -> Labels:
        places: dict[str, int] = {}
        codes = np.fromiter((places.setdefault(text, len(places)) for text in texts), np.int32)
        return cls(list(places), codes).renamed(list(places))

    def renamed(self, new_names: Sequence[str]) -> Labels:
        """Labels that get the same name become one, and those that get an empty name none."""
        names = sorted(set(new_names) - {""})
        places = {name: number for number, name in enumerate(names)}
        return Labels(names, self.translated([places.get(name, -1) for name in new_names]))

    def counts(self, rows: Any = slice(None)) -> Array:
        return np.bincount(self.codes[rows] + 1, minlength=len(self.names) + 1)[1:]

    def translated(self, new_codes: Any) -> Array:
        """For each row, what `new_codes` holds for its label, or -1 if it has none."""
        return np.array([*new_codes, -1], np.int32)[self.codes]


def by_value(names: Sequence[str], mark: str) -> Sequence[str]:
    """If the names that aren't empty are all numbers, each one's shortest spelling among them."""
    if any(exact_value(name) is None for name in names if name):
        return names
    values = {name: exact_value(name, mark) for name in sorted(names, key=len) if name}
    shortest = {value: name for name, value in reversed(values.items())}
    # A saved label is matched by its value with a decimal point.
    shortest |= {
        value: str(value) for value, name in shortest.items() if exact_value(name) != value
    }
    return [name and shortest[values[name]] for name in names]

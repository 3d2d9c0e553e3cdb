"""A column's labels, and which spellings are one label."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.types import Array
from dunnock.tables.matching import spelling_key
from dunnock.tables.reading.numbers import exact_value

# Not 007, which may be a code, nor 1.000, which may be a thousand.
_WHOLE = re.compile(r"([+-]?(?:0|[1-9]\d{0,17}))(?:[.,](?:00?|0{4,}))?")
_WORD = re.compile(r"[^\W\d_]{3}")


@dataclass(frozen=True)
class Labels:
    """A column's distinct labels, and an integer code for each row."""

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

    def twins(self, key: Callable[[str], object] = spelling_key) -> list[list[int]]:
        """Groups of label indices that share a key, each sorted by frequency and then length."""
        found: dict[object, list[int]] = {}
        for place in np.lexsort((np.array(list(map(len, self.names))), -self.counts())).tolist():
            found.setdefault(key(self.names[place]), []).append(place)
        return [places for places in found.values() if len(places) > 1]

    def merged(self, twins: Sequence[Sequence[int]]) -> Labels:
        first = {place: places[0] for places in twins for place in places}
        return self.renamed([self.names[first.get(n, n)] for n in range(len(self.names))])


def as_meant(labels: Labels) -> Labels:
    """Merge the spellings of each label into the commonest one.

    Case is ignored if it varies in a word, as in Sold and sold, or only in rare slips. Otherwise
    it may matter, as in the genotypes Aa and aa.
    """
    labels = labels.merged(labels.twins(_cased_key))
    twins, counts = labels.twins(), labels.counts()
    words = any(all(_is_word(labels.names[n]) for n in places) for places in twins)
    slips = all(10 * counts[places[1]] <= counts[places[0]] for places in twins)
    merged = labels.merged(twins)
    return merged if (words or slips) and len(merged.names) > 1 else labels


def by_value(labels: Labels, mark: str) -> Labels:
    """The rule of 0.2.0: if all are numbers, equal ones go by their shortest spelling."""
    if any(exact_value(name) is None for name in labels.names):
        return labels
    values = {name: exact_value(name, mark) for name in sorted(labels.names, key=len)}
    shortest = {value: name for name, value in reversed(values.items())}
    # A saved label is matched by its value with a decimal point.
    shortest |= {
        value: str(value) for value, name in shortest.items() if exact_value(name) != value
    }
    return labels.renamed([shortest[values[name]] for name in labels.names])


def _cased_key(label: str) -> object:
    whole = _WHOLE.fullmatch(label)
    return int(whole[1]) if whole else unicodedata.normalize("NFKC", label).rstrip(".") or label


def _is_word(label: str) -> bool:
    usual = label.lower(), label.upper(), label.title(), label.capitalize()
    return label in usual and bool(_WORD.search(label))

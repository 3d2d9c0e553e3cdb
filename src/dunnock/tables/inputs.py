"""How each kind of column becomes features: learned from the training rows, and saved as JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dunnock.graph.types import Array
from dunnock.tables.reading.columns import Column
from dunnock.tables.reading.conventions import Edition
from dunnock.tables.wording import counted, listed, warn

_MOST_ONE_HOT = 32
_MOST_CATEGORIES = 10_000
_FEWEST_UNIQUE = 10
_PERIODS = (365.2425, 7.0, 1.0)  # In days.


def origin_of(column: Column, values: Array) -> float:
    """What to subtract from values so far from zero that float32 would lose their digits."""
    farthest = 100_000 if column.edition == Edition.CURRENT else 1000
    return float(values.mean()) if abs(values.mean()) > farthest * values.std() else 0.0


@dataclass(frozen=True)
class Number:
    """The value less `origin`, imputed with `fill`; then, if `flagged`, an is-missing bit."""

    name: str
    fill: float
    flagged: bool
    origin: float
    kind: ClassVar[str] = "number"
    measured: ClassVar[bool] = True  # Whether the first feature needs standardising.

    @staticmethod
    def values(column: Column) -> Array:
        return column.numbers()

    @classmethod
    def learn(cls, column: Column, rows: Array) -> Number | str:
        values = cls.values(column)[rows]
        known = values[~np.isnan(values)]
        if not known.size:
            return "has no values"
        if known.size == values.size and known.min() == known.max():
            return "has the same value throughout"
        fill, origin = float(np.median(known)), origin_of(column, known)
        return cls(column.name, fill, known.size < values.size, origin)

    @property
    def width(self) -> int:
        return 1 + self.flagged

    def features(self, column: Column, *, quiet: bool) -> list[Array]:
        values = self.values(column)
        missing = np.isnan(values)
        if not self.flagged and not quiet:
            _warn_of_new_gaps(self.name, missing, "Its median is used")
        features = self._expanded(np.where(missing, self.fill, values))
        return [*features, missing] if self.flagged else features

    def _expanded(self, values: Array) -> list[Array]:
        return [values - self.origin]

    def __str__(self) -> str:
        return self.kind + (", may be missing" if self.flagged else "")


class Date(Number):
    """A number of days, followed by its sine and cosine over the year, the week and the day."""

    kind = "date"

    @staticmethod
    def values(column: Column) -> Array:
        return column.days()

    @property
    def width(self) -> int:
        return super().width + 2 * len(_PERIODS)

    def _expanded(self, values: Array) -> list[Array]:
        angles = [2 * np.pi * (values / period % 1) for period in _PERIODS]
        return [values - self.origin, *(f(angle) for angle in angles for f in (np.sin, np.cos))]


@dataclass(frozen=True)
class Category:
    """One-hot: a feature for each label, and one for a missing label if training had any.

    A label that training didn't have is taken as a mixture of the others, by their `shares`.
    """

    name: str
    labels: list[str]
    shares: list[float]
    kind: ClassVar[str] = "category"
    measured: ClassVar[bool] = False

    @staticmethod
    def learn(column: Column, rows: Array) -> Category | Identity | str:
        names, counts = column.labels.names, column.labels.counts(rows)
        seen, missing = np.flatnonzero(counts), len(rows) - counts.sum()
        if len(seen) + bool(missing) < 2:
            return "has the same value throughout" if len(seen) else "has no values"
        if len(seen) <= _MOST_ONE_HOT:
            shares = np.append(counts[seen], [missing] if missing else []) / len(rows)
            return Category(column.name, [names[n] for n in seen], shares.tolist())
        # Labels that occur once share the unknown id, which trains it for unseen labels.
        common = np.argsort(-counts, kind="stable")[: min((counts > 1).sum(), _MOST_CATEGORIES)]
        if 10 * counts[common].sum() < counts.sum() and not column.verbatim:
            return "has other text in nearly every row"
        return Identity(column.name, [names[n] for n in np.sort(common)])

    @property
    def width(self) -> int:
        return len(self.shares)

    def features(self, column: Column, *, quiet: bool) -> list[Array]:
        flagged = self.width > len(self.labels)
        codes = _codes(column, self.labels, len(self.labels) if flagged else -2, quiet)
        if not flagged and not quiet:
            _warn_of_new_gaps(self.name, codes == -2, "It is treated as unknown")
        rows = np.vstack([np.eye(self.width), self.shares]).astype(np.float32)
        return [feature[np.maximum(codes, -1)] for feature in rows.T]

    def __str__(self) -> str:
        return f"category: {listed(self.labels, 'or')}"


@dataclass(frozen=True)
class Identity:
    """One of many labels, as an id for an embedding: 0 for any other, 1 for none, then from 2."""

    name: str
    labels: list[str]
    kind: ClassVar[str] = "embedded category"
    measured: ClassVar[bool] = False
    width: ClassVar[int] = 1

    @property
    def id_count(self) -> int:
        return len(self.labels) + 2

    def features(self, column: Column, *, quiet: bool) -> list[Array]:
        codes = _codes(column, self.labels, -2, quiet)
        return [np.where(codes < 0, -1 - codes, codes + 2)]

    def __str__(self) -> str:
        return f"category: {listed(self.labels, 'or')}"


Encoding = Number | Category | Identity


def learn_input(column: Column, rows: Array, *, categorical: bool) -> Encoding | str:
    """The encoding for a column, or else why there is nothing to learn from it."""
    if categorical or column.kind == "category":
        return Category.learn(column, rows)
    return (Date if column.kind == "date" else Number).learn(column, rows)


def is_near_unique(column: Column) -> bool:
    """Whether it is text whose labels have two rows or fewer on average, as names and emails do."""
    if column.kind != "category":
        return False
    counts = column.labels.counts()
    return len(counts) > _FEWEST_UNIQUE and bool(counts.mean() <= 2)


def warn_of_twins(column: Column) -> None:
    if not column.verbatim and (twins := column.labels.twins()):
        names = sorted(column.labels.names[n] for n in twins[0])
        warn(f"Column {column.name!r} has {listed(names)}. They are kept apart.")


def _codes(column: Column, labels: list[str], missing: int, quiet: bool) -> Array:
    """Each row's place in `labels`: `missing` if it has no label, and -1 if it has a new one."""
    places, unseen = column.matched(labels)
    if unseen and not quiet:
        warn(
            f"Column {column.name!r} has {listed(unseen)}, which the model has not learned. "
            "It is treated as unknown."
        )
    return np.where(places == -1, missing, np.maximum(places, -1))


def _warn_of_new_gaps(name: str, missing: Array, remedy: str) -> None:
    if missing.any():
        rows = counted(missing.sum(), "row")
        warn(f"Column {name!r} has no value in {rows}, unlike in training. {remedy} there.")

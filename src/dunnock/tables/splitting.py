"""Which rows are trained on and which are held out. A group of rows is never divided."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dunnock.graph.types import Array
from dunnock.tables.reading.columns import Column
from dunnock.tables.targets import Classes, Quantity
from dunnock.tables.wording import counted, listed, warn

FEWEST_ROWS = 5
_MOST_HELD_OUT = 50_000


@dataclass(frozen=True)
class RowSet:
    """Rows of a table. A split never divides a unit: a group, or else a row and its duplicates."""

    rows: Array
    units: Array  # For each of the rows, numbered from 0.
    classes: list[Array]  # For each target that has classes, those of the rows.
    too_few: str  # The error if nothing can be held out.

    @classmethod
    def of(cls, tasks: Mapping[Column, str], group: Column | None = None) -> RowSet:
        """The rows that have every target."""
        labelled = [column for column, task in tasks.items() if task == Classes.kind]
        numbers = [column.numbers() for column, task in tasks.items() if task == Quantity.kind]
        gaps = [column.labels.codes < 0 for column in labelled] + list(map(np.isnan, numbers))
        lacking, names = np.any(gaps, axis=0), listed([column.name for column in tasks])
        rows, hint = np.flatnonzero(~lacking), "".join(map(_hint_of_lost_labels, labelled))
        if len(rows) < FEWEST_ROWS:
            raise ValueError(
                f"The table has {counted(len(rows), 'row')} with a value for {names}. "
                f"Training needs at least {FEWEST_ROWS}.{hint}"
            )
        if lacking.any():
            warn(f"Leaving out {counted(lacking.sum(), 'row')} with no value for {names}.{hint}")
        # The rows that name no group are kept together, since they may be one.
        units = _from_zero(group.labels.codes[rows]) if group else np.arange(len(rows))
        what = f"groups in {group.name!r}" if group else "rows"
        each = f" for each value of {names}" if labelled else ""
        classes = [column.labels.codes[rows] for column in labelled]
        return cls(rows, units, classes, f"There are too few {what}{each} to hold some out.")

    def only(self, chosen: Array) -> RowSet:
        if not chosen.any():
            raise ValueError(self.too_few)
        classes = [codes[chosen] for codes in self.classes]
        return RowSet(self.rows[chosen], _from_zero(self.units[chosen]), classes, self.too_few)

    def split(self, share: float | None, rng: np.random.Generator) -> tuple[RowSet, Array]:
        """What to train on, and the rows to hold out: by default a fifth, up to a limit."""
        order = self._shuffled(rng)
        count = round(share * len(order)) if share else min(len(order) // 5, self._most_units)
        held = np.zeros(len(order), bool)
        held[_evenly(order, max(count, 1))] = True
        held = self._without_whole_classes(held[self.units])
        if not held.any():
            raise ValueError(self.too_few)
        return self.only(~held), self.rows[held]

    def folds(self, count: int, rng: np.random.Generator) -> Array:
        """For each row, which of `count` networks holds it out, or -1 if none does."""
        order = self._shuffled(rng)
        chosen = _evenly(order, min(len(order), max(self._most_units, count)))
        folds = np.full(len(order), -1)
        folds[chosen] = np.arange(len(chosen)) % count
        folds = folds[self.units]
        for fold in range(count):
            held = folds == fold
            folds[held & ~self._without_whole_classes(held)] = -1
        if len(order) < 2 or (folds < 0).all():
            raise ValueError(self.too_few)
        return folds

    @property
    def _most_units(self) -> int:
        return _MOST_HELD_OUT * (int(self.units.max()) + 1) // len(self.rows)

    def _shuffled(self, rng: np.random.Generator) -> Array:
        """The units, shuffled and then sorted by class, so that evenly spaced picks stratify."""
        order = rng.permutation(self.units.max() + 1)
        if not self.classes:
            return order
        class_of_unit = np.zeros(len(order), int)
        np.maximum.at(class_of_unit, self.units, self.classes[0])
        return order[np.argsort(class_of_unit[order], kind="stable")]

    def _without_whole_classes(self, held: Array) -> Array:
        """Return to training any class that would be wholly held out."""
        for codes in self.classes:
            untrained = ~np.isin(codes, codes[~held])
            held = held & ~np.isin(self.units, self.units[untrained])
        return held


def latest_and_new(
    times: Array | None, groups: Array | None, share: float | None, rng: np.random.Generator
) -> tuple[Array, list[Array]]:
    """Masks of the rows to train on, and of those to test on: the latest, of new groups.

    With both times and groups, a second test has the latest rows of the other groups.
    """
    share = share or 0.2
    if groups is None:
        assert times is not None
        return ~(late := _latest(times, share)), [late]
    groups = _from_zero(groups)
    tested = np.ones(len(groups), bool) if times is None else _latest(times, share)
    candidates = rng.permutation(np.unique(groups[tested]))
    new = np.isin(groups, candidates[: max(round(share * len(candidates)), 1)])
    if times is None:
        return ~new, [new]
    trained = ~(new | tested)
    seen = tested & np.isin(groups, groups[trained])
    return trained, [tested & ~seen, seen] if seen.any() else [tested]


def _latest(times: Array, share: float) -> Array:
    """The rows of one time stay together, and those with no time are never the latest."""
    known = np.sort(times[~np.isnan(times)])
    if len(known) == 0 or known[0] == known[-1]:
        raise ValueError("The time is the same in every row, so none is the latest.")
    first = known[min(int((1 - share) * len(known)), len(known) - 1)]
    return times > first if first == known[0] else times >= first


def _evenly(order: Array, count: int) -> Array:
    return order[((np.arange(count) + 0.5) * len(order) / count).astype(int)]


def _from_zero(codes: Array) -> Array:
    return np.unique(codes, return_inverse=True)[1]


def _hint_of_lost_labels(column: Column) -> str:
    texts = column.spellings
    lost = [texts.names[n] for n in np.flatnonzero(texts.counts(column.labels.codes < 0))]
    hint = f" If {listed(lost, 'or')} is a label, say what isn't with the `missing` option."
    return hint if lost else ""

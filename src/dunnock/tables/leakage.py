"""What would let a random split flatter a model: row numbers, repeats, groups and time."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from dunnock.graph.types import Array
from dunnock.tables.matching import words_in
from dunnock.tables.reading.columns import Column

_OWNERS = (
    "subject|subj|patient|participant|person|customer|client|user|account|household|speaker"
    "|recording|session|trial|sequence|series|device|row|record|sample|case"
)
_ID_NAME = re.compile(
    rf"(.* )?(id|uuid|guid)|index|idx|no|nr|({_OWNERS}) ?(id|no|nr|num|number|code|name)?"
)
_TIME_NAME = re.compile(r"(.* )?(date|datetime|timestamp)|t|time|year|month|week|day")
_FEWEST_ROWS = 10
_FEWEST_NAMED, _FEWEST_UNNAMED = 5, 10  # Groups.
_FEWEST_TIMES = 5
_MANY_TEXTS = 20
_MANY_DISTINCT_ROWS = 50


class TargetValues:
    """A target's value in each row, or its class code if it has `classes`."""

    def __init__(self, values: Array, classes: bool) -> None:
        self.values, self.classes = values, classes
        shuffled = np.random.default_rng(0).permutation(len(values))
        self._by_chance = self._difference(shuffled, np.roll(shuffled, 1))

    def spread(self, first: Array, second: Array) -> float:
        """The mean difference within these pairs of rows, relative to that within random pairs."""
        if not (self._by_chance and len(first)):
            return 1.0
        return self._difference(first, second) / self._by_chance

    def _difference(self, first: Array, second: Array) -> float:
        steps = self.values[first] - self.values[second]
        return float(np.mean(steps != 0 if self.classes else steps**2))


def keys_of(column: Column) -> Array:
    """A number for each row, which is the same for equal cells, and NaN for a gap."""
    if column.kind == "number":
        return column.rough_numbers()
    return np.where(column.labels.codes < 0, np.nan, column.labels.codes)


def numbers_the_rows(column: Column) -> bool:
    """Whether it holds distinct integers, and is named as an id or nearly fills their range.

    Measurements that filled their range so densely would have duplicates.
    """
    if column.kind != "number" or _TIME_NAME.fullmatch(words := words_in(column.name)):
        return False
    values = column.rough_numbers()
    values = values[~np.isnan(values)]
    if len(values) < _FEWEST_ROWS or (values % 1).any() or len(np.unique(values)) < len(values):
        return False
    density = 1 if len(values) < 3 * _FEWEST_ROWS else 2
    return bool(_ID_NAME.fullmatch(words) or np.ptp(values) < density * len(values))


def repeats_in(inputs: Iterable[Column], outcomes: Sequence[TargetValues], rows: Array) -> Array:
    """An id for each of `rows`, from 0. Duplicates, which have the same inputs, share one.

    If the inputs have few combinations, duplicates are natural and no leak, so no ids are shared.
    """
    apart, codes, combinations = np.arange(len(rows)), np.zeros(len(rows), int), 1
    for column in inputs:
        values, places = np.unique(keys_of(column)[rows], return_inverse=True)
        codes = np.unique(codes * len(values) + places, return_inverse=True)[1]
        combinations *= len(values)
        if codes.max() + 1 == len(rows):
            return apart
    distinct, pairs = int(codes.max()) + 1, _pairs_within(codes)
    copies = distinct >= _MANY_DISTINCT_ROWS and all(y.spread(*pairs) < 0.05 for y in outcomes)
    sparse = distinct >= _FEWEST_ROWS and combinations > 4 * distinct
    return codes if copies or sparse else apart


def likely_group(
    columns: Iterable[Column], outcomes: Sequence[TargetValues], rows: Array, repeats: Array
) -> Column | None:
    """Of the columns that look like groups, the one within which a target varies least."""
    # In repeated rows, any column would seem to be a group.
    once = np.sort(np.unique(repeats, return_index=True)[1])
    outcomes = [TargetValues(y.values[once], y.classes) for y in outcomes]
    spreads = {column: _spread_in_groups(column, rows[once], outcomes) for column in columns}
    return min((c for c in spreads if spreads[c] < math.inf), key=spreads.__getitem__, default=None)


def likely_time(
    columns: Iterable[Column], outcomes: Sequence[TargetValues], rows: Array
) -> Column | None:
    """The first column of times that the rows are sorted by, or that a target drifts with."""
    for column in columns:
        named = column.kind == "number" and _TIME_NAME.fullmatch(words_in(column.name))
        if not (named or column.kind == "date"):
            continue
        try:
            times = times_of(column)[rows]
        except ValueError:  # If it is an input, reading it will say why.
            continue
        known = np.flatnonzero(~np.isnan(times))
        if 2 * len(known) < len(rows) or len(np.unique(times[known])) < _FEWEST_TIMES:
            continue
        # Nearly every step, since a table may go through the dates once for each shop.
        steps, order = np.sign(np.diff(times[known])), known[np.argsort(times[known])]
        if abs(steps.sum()) >= 0.8 * np.count_nonzero(steps):
            return column
        if column.kind == "date" and any(y.spread(order[1:], order[:-1]) < 0.5 for y in outcomes):
            return column
    return None


def times_of(column: Column) -> Array:
    return column.days() if column.kind == "date" else column.numbers()


def _spread_in_groups(column: Column, rows: Array, outcomes: Sequence[TargetValues]) -> float:
    """The least `spread` of a target within the column's groups; infinite if it holds no ids."""
    if column.kind == "date":
        return math.inf
    keys = keys_of(column)[rows]
    known = np.flatnonzero(~np.isnan(keys))
    if (keys[known] % 1).any():
        return math.inf
    _, first, groups, sizes = np.unique(
        keys[known], return_index=True, return_inverse=True, return_counts=True
    )
    named = bool(_ID_NAME.fullmatch(words_in(column.name)))
    fewest = _FEWEST_NAMED if named else _FEWEST_UNNAMED
    if len(sizes) < fewest or 2 * sizes[sizes > 1].sum() < len(known):
        return math.inf
    pairs = [known[each] for each in _pairs_within(groups)]
    y = min(outcomes, key=lambda each: each.spread(*pairs))
    spread = y.spread(*pairs)
    adjacent = np.count_nonzero(np.diff(groups)) < min(1.5 * len(sizes), len(known) / 1.5)
    if column.kind == "category":
        signs = sum([spread < 0.5, bool(adjacent), len(sizes) >= _MANY_TEXTS, spread < 0.05])
        return spread if named or signs >= 2 else math.inf
    # The target would follow a measurement smoothly, but jumps from one id to the next.
    jumps = y.spread(known[first[1:]], known[first[:-1]]) > 0.5 + spread / 2
    return spread if named or (spread < 0.5 and jumps) or (spread < 0.05 and adjacent) else math.inf


def _pairs_within(codes: Array) -> tuple[Array, Array]:
    """Each row and the next that has its code."""
    order = np.argsort(codes, kind="stable")
    same = np.diff(codes[order]) == 0
    return order[:-1][same], order[1:][same]

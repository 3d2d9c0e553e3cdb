"""Detecting group leakage: an id column whose rows a random split would put on both sides."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import numpy as np

from dunnock.graph.types import Array
from dunnock.tables.reading.columns import Column
from dunnock.tables.targets import Classes
from dunnock.tables.wording import warn

_OWNERS = (
    "subject|subj|patient|participant|person|customer|client|user|account|household|speaker"
    "|recording|session|trial|sequence|series|device"
)
_ID_NAME = re.compile(rf"(.* )?(id|uuid|guid)|({_OWNERS}) ?(id|no|nr|num|number|code|name)?")
_FEWEST_NAMED, _FEWEST_UNNAMED = 3, 10  # Groups.
_MANY_TEXTS = 20


def warn_of_groups(columns: Iterable[Column], tasks: Mapping[Column, str], rows: Array) -> None:
    target, task = next(iter(tasks.items()))
    y = (target.labels.codes if task == Classes.kind else target.numbers())[rows]
    for column in columns:
        keys = _keys(column)
        if keys is not None and (count := _groups(column, keys[rows], y)):
            warn(
                f"Column {column.name!r} looks like an id, with {count:,} values that recur. If "
                "rows that share one are alike, the held-out metrics are too good for new ones. "
                "To keep each on one side of the split, name the column with the `group` option."
            )


def _keys(column: Column) -> Array | None:
    """A number for each row, if the column holds what ids are made of: text or whole numbers."""
    if column.kind == "category":
        return np.where(column.labels.codes < 0, np.nan, column.labels.codes)
    return column.whole_numbers() if column.kind == "number" else None


def _groups(column: Column, keys: Array, y: Array) -> int:
    """The number of groups, or 0 unless the column's name or two other signs point to an id."""
    y, keys = y[~np.isnan(keys)], keys[~np.isnan(keys)]
    _, first, groups, sizes = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    if len(sizes) < _FEWEST_NAMED or 2 * sizes[sizes > 1].sum() < len(keys):
        return 0
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column.name)
    if _ID_NAME.fullmatch(" ".join(words).lower()):
        return len(sizes)
    if len(sizes) < _FEWEST_UNNAMED:
        return 0
    # Each sign is measured against what rows in a random order would show.
    differs = np.mean(y != y[first][groups])
    differs_by_chance = np.mean(y != np.roll(y, len(y) // 2))
    one_target = differs < 0.05 * differs_by_chance
    adjacent = np.count_nonzero(np.diff(groups)) < min(1.5 * len(sizes), len(keys) / 3)
    if column.kind == "category":
        unordered = len(sizes) >= _MANY_TEXTS
    else:  # A real measurement would determine the target smoothly, unlike an id.
        steps = np.sign(np.diff(y[first]))
        turns = int(np.count_nonzero(np.diff(steps[steps != 0])))
        unordered = bool(one_target) and turns > len(sizes) / 5
    return len(sizes) if int(one_target) + int(adjacent) + int(unordered) >= 2 else 0

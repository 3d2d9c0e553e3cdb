"""A column's cells as its source holds them: text, numbers, or some of each."""

from __future__ import annotations

import datetime
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np

from dunnock.graph.types import Array

TEXT = np.dtypes.StringDType()  # A short cell takes 16 bytes, a quarter of a Python string's.
# What a spreadsheet shows for a formula that failed, in lower case. #N/A marks a gap instead.
ERRORS = frozenset(
    ("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#error!")
)
_ROWS_AT_ONCE = 2**16


@dataclass(frozen=True)
class Cells:
    """`text` has no spaces around a cell, and is empty where the source has no value.

    `typed` has the numbers that the source holds as numbers, with NaN for any other cell. A column
    with nothing else needs no `text`.
    """

    text: Array | None
    typed: Array | None = None
    categorical: bool = False  # Whether the source says that they are labels.
    boolean: bool = False

    @classmethod
    def of(cls, values: Sequence[Any]) -> Cells:
        """From Python objects of any type, with `None` for a missing one."""
        text = np.array(list(map(spelled, values)), TEXT)
        typed = np.fromiter(map(_typed, values), float, len(values))
        boolean = all(isinstance(x, bool | np.bool_) or not spelled(x) for x in values)
        return cls(text, None if np.isnan(typed).all() else typed, boolean=boolean)

    def taken(self, rows: Array) -> Cells:
        """The cells at these positions, with an empty one for -1."""
        text = None if self.text is None else np.where(rows < 0, "", self.text[rows])
        typed = None if self.typed is None else self.typed[rows]
        if typed is not None and (rows < 0).any():
            typed = np.where(rows < 0, np.nan, typed)
        return replace(self, text=text, typed=typed)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, rows: Any) -> Array:
        """The text of some rows."""
        part = self._source[rows]
        return part if self.text is not None else np.where(np.isnan(part), "", part.astype(TEXT))

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self[start : start + _ROWS_AT_ONCE].tolist()

    @property
    def _source(self) -> Any:
        return self.typed if self.text is None else self.text


@dataclass(frozen=True)
class Grid:
    """What a reader gives: a name and the cells for each column."""

    names: list[str]
    columns: list[Cells]
    row_numbers: Array  # From 1 below the header, counting the rows that were skipped.
    skipped: Sequence[int] = ()  # The numbers of the rows that have cells, but no data.
    marks_gaps: bool = False  # Whether the source has real nulls, so that "NA" is only text.
    separator: str | None = None

    def without(self, rows: Array) -> Grid:
        """With the rows at these positions skipped."""
        kept = np.delete(np.arange(len(self.row_numbers)), rows)
        return replace(
            self,
            columns=[cells.taken(kept) for cells in self.columns],
            row_numbers=self.row_numbers[kept],
            skipped=[*self.skipped, *self.row_numbers[rows].tolist()],
        )

    def with_skipped(self) -> Grid:
        """With a row of empty cells for each skipped one that has data below it."""
        last = self.row_numbers.max(initial=0)
        if not (gaps := [number for number in self.skipped if number < last]):
            return self
        numbers = np.union1d(self.row_numbers, gaps)
        rows = np.where(np.isin(numbers, gaps), -1, np.searchsorted(self.row_numbers, numbers))
        columns = [cells.taken(rows) for cells in self.columns]
        return replace(self, columns=columns, row_numbers=numbers, skipped=())


def spelled(value: Any) -> str:
    """A value as a label. Saved models hold these spellings, so they can't change."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, datetime.timedelta) and value.days >= 0:
        clock = (datetime.datetime.min + value % datetime.timedelta(1)).time()
        days = f"{value.days} {'days' if value.days > 1 else 'day'}" if value.days else ""
        return f"{days} {clock if clock != datetime.time() or not days else ''}".strip()
    return "" if value is None else str(value)


def joined(parts: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0, TEXT), *parts])


def _typed(value: Any) -> float:
    if isinstance(value, str | bool):
        return math.nan
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return float(value) if isinstance(value, numbers.Real | Decimal) else math.nan

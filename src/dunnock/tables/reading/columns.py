"""What a column's cells say: numbers, dates or labels. A cell that doesn't fit is an error."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from dunnock.graph.lazy import cached_property
from dunnock.graph.types import Array
from dunnock.tables.matching import find, label_key, tidied
from dunnock.tables.reading.cells import Cells
from dunnock.tables.reading.conventions import Notation, Options
from dunnock.tables.reading.dates import days_in
from dunnock.tables.reading.numbers import OTHER_MARK, exact_value, values_in
from dunnock.tables.wording import counted, warn

_GAPS = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"))
_GAPS_IN_NUMBERS = _GAPS | {"none", "-", "nat"}  # As labels, these can mean something.
_AMOUNT = r"\d+([.,' ]\d{3}|,\d\d)*([.,]\d*)?"
_FORMATTED_NUMBER = re.compile(rf"[-+\u2212($€£¥ ]*{_AMOUNT}[%$€£¥) ]*")
_MEASUREMENT = re.compile(rf"[-+<>=~≈ ]*{_AMOUNT}( [^\d]+|[a-z°µ/²³+*]*)")
_WHOLE_WITH_POINT = re.compile(r"^(-?\d+)[.,]0$")
_FEWEST_CODES = 3  # Fewer codes than this among numbers are taken for typos.
_LARGEST = 1e30  # Leaves room for sums in float32.
_SAMPLE = 1000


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


@dataclass(eq=False)
class TableContext:
    """What the columns of one table have in common."""

    options: Options
    marks_gaps: bool
    row_numbers: Array
    columns: list[Column] = field(default_factory=list)

    @cached_property
    def evidence(self) -> set[tuple[str | None, str]]:
        """For each column of numbers that shows a decimal mark: training's mark, and its own."""
        shown = (each for each in self.columns if each.evident_mark and each.kind == "number")
        return {(each.trained.decimal, each.evident_mark) for each in shown if each.evident_mark}


class Column:
    def __init__(
        self, name: str, cells: Cells, context: TableContext, trained: Notation | None
    ) -> None:
        self.name, self.trained = name, trained or Notation()
        self._cells, self._context, self._options = cells, context, context.options
        self._day_first: bool | None = None

    @cached_property
    def kind(self) -> str:
        """What most of the cells are: "number", "date" or "category"."""
        if self._cells.text is None:
            return "number"
        is_number = ~np.isnan(np.fmax(*self._readings.values()))
        if is_number.any() and 2 * is_number.sum() >= self._filled.sum():
            return "category" if self._holds_codes(is_number) else "number"
        texts = [label_key(text) for text in self._sample(self._filled)]
        if 2 * max(np.isfinite(days).sum() for days in days_in(texts).values()) > len(texts):
            return "date"
        # Money and percentages count as numbers, so that reading them raises an error.
        formatted = sum(bool(_FORMATTED_NUMBER.fullmatch(text)) for text in texts)
        return "number" if 2 * formatted > len(texts) else "category"

    @property
    def notation(self) -> Notation:
        """The decimal mark or the date order that reading this column determined."""
        if self.kind != "number":
            return Notation(day_first=self._day_first)
        given, shown = self._options.decimal, {mark for _, mark in self._context.evidence}
        mark = given or self.evident_mark or (shown.pop() if len(shown) == 1 else None)
        if mark is None and self._ambiguous.any():
            mark = "."
        return Notation(mark, bool(given or (mark and self._grouped(mark).any())))

    def holds(self, text: str) -> bool:
        """Whether `text` is one of the labels, or a date among dates."""
        if self.kind == "date":
            return any(np.isfinite(days[0]) for days in days_in([text]).values())
        return text in self.spellings.names

    # Labels.

    @cached_property
    def spellings(self) -> Labels:
        """Every cell that isn't empty, even if it is spelled like a gap."""
        found = Labels.of(self._cells)
        # A spreadsheet writes the label 12 as 12.0 once its column has a gap.
        return found.renamed([_WHOLE_WITH_POINT.sub(r"\1", tidied(text)) for text in found.names])

    @cached_property
    def labels(self) -> Labels:
        """The labels to learn. In a column of numbers, equal ones go by their shortest spelling."""
        gaps = self._gaps(frozenset() if self._context.marks_gaps else _GAPS)
        names = ["" if name.lower() in gaps else name for name in self.spellings.names]
        return self.spellings.renamed(by_value(names, self._label_mark))

    def matched(self, learned: Sequence[str]) -> tuple[Array, list[str]]:
        """Each row's place in `learned`, or -1 for no label or -2 for a new one; and the new ones.

        Training has decided whether NA is a label, whatever kind of table this is.
        """
        names, gaps = self.spellings.names, self._gaps(_GAPS)
        places, known = find(names, learned, label_key), set(learned)
        numbered = {exact_value(label): place for place, label in enumerate(learned)}
        numbered.pop(None, None)
        for number, name in enumerate(names):
            if name.lower() in gaps and name not in known:
                places[number] = -1
            elif places[number] < 0:
                value = exact_value(name, self._label_mark) if numbered else None
                places[number] = numbered.get(value, -2)
        new = [name for name, place in zip(names, places, strict=True) if place == -2]
        return self.spellings.translated(places), new

    def _gaps(self, default: frozenset[str]) -> frozenset[str]:
        """The spellings of a missing label, in lower case."""
        missing = self._options.missing
        return default if missing is None else frozenset(tidied(x).lower() for x in missing)

    @property
    def _label_mark(self) -> str:
        return self._options.decimal or self.evident_mark or self.trained.decimal or "."

    def _holds_codes(self, is_number: Array) -> bool:
        """Whether it holds ids, some with no letters, such as 70001 beside QX 70004."""
        others = set(self._sample(self._filled & ~is_number))
        codes = sum(
            any(map(str.isdigit, text))
            and not (_FORMATTED_NUMBER.fullmatch(text) or _MEASUREMENT.fullmatch(text))
            for text in others
        )
        enough = codes >= _FEWEST_CODES and 2 * codes > len(others)
        return enough and all(map(str.isdigit, self._sample(is_number)))

    # Numbers.

    def numbers(self) -> Array:
        """The values in float64, with NaN for the missing ones."""
        values = self._readings[self._decimal_mark]
        self._require(np.abs(values) < _LARGEST, "a number")
        return values

    def whole_numbers(self) -> Array | None:
        """The cells that are numbers, if all are whole. Any other cell is NaN, and no error."""
        values = np.fmax(*self._readings.values())
        return None if (np.abs(values - np.rint(values)) > 0).any() else values

    @cached_property
    def evident_mark(self) -> str | None:
        """The decimal mark with which more of the cells are numbers."""
        not_point, not_comma = (np.isnan(self._readings[mark]).sum() for mark in ".,")
        return None if not_point == not_comma else "," if not_comma < not_point else "."

    @cached_property
    def _filled(self) -> Array:
        """The cells that should hold a number or a date."""
        text, typed = self._cells.text, self._cells.typed
        gaps = _GAPS_IN_NUMBERS | self._gaps(frozenset())
        filled = np.ones(len(self._cells), bool)
        if text is not None:
            short = np.flatnonzero(np.strings.str_len(text) <= max(map(len, gaps)))
            filled[short] = [cell.lower() not in gaps for cell in text[short].tolist()]
            if self._numbers_for_gaps:
                for mark in self._options.decimal or ".,":
                    filled &= ~np.isin(values_in(text, mark), self._numbers_for_gaps)
        if typed is not None:
            if text is None:
                filled &= ~np.isnan(typed)
            filled &= ~np.isin(typed, self._numbers_for_gaps)
        return filled

    @property
    def _numbers_for_gaps(self) -> list[float]:
        """Numeric missing-value sentinels, such as -999, which a file may also spell -999.0."""
        values = map(exact_value, self._options.missing or ())
        return [float(value) for value in values if value is not None]

    @cached_property
    def _readings(self) -> dict[str, Array]:
        """The values for each decimal mark."""
        text, typed = self._cells.text, self._cells.typed
        if text is None:
            return dict.fromkeys(".,", np.where(self._filled, np.asarray(typed, float), np.nan))
        if not self._filled.all():
            text = np.where(self._filled, text, "")
        marked = any((np.strings.find(text, mark) >= 0).any() for mark in ".,")
        readings = {".": values_in(text, ".")}
        readings[","] = values_in(text, ",") if marked else readings["."]
        if typed is not None:
            for values in readings.values():
                np.copyto(values, typed, where=self._filled & ~np.isnan(typed))
        return readings

    @property
    def _ambiguous(self) -> Array:
        """The cells like 1,234, which read both ways."""
        return _differ(*self._readings.values())

    def _grouped(self, mark: str) -> Array:
        """The ambiguous cells that, with this decimal mark, have thousands."""
        return np.abs(self._readings[mark]) > np.abs(self._readings[OTHER_MARK[mark]])

    @cached_property
    def _decimal_mark(self) -> str:
        """Ambiguous cells are settled by their column, or else their table, or else training's."""
        mark, trained = self._options.decimal or self.evident_mark, self.trained.decimal
        if self._options.decimal or not self._ambiguous.any():
            return mark or "."
        if mark:
            # One cell alone with a mark between thousands is as likely to be a typo.
            lone = self._grouped(mark).sum() == 1
            if lone and not (mark == trained and self.trained.thousands):
                self._refuse_ambiguous(self._grouped(mark))
            return mark
        # A column that had another mark in training says nothing of this one.
        shown = {
            now for then, now in self._context.evidence if not trained or then in (trained, None)
        }
        if len(shown) == 1:
            return shown.pop()
        if shown or (not trained and self._grouped(".").any()):
            self._refuse_ambiguous(self._ambiguous)
        if trained and not self.trained.thousands and self._grouped(trained).any():
            warn(
                f"{self._where(self._grouped(trained))} is read as having thousands, since "
                f"training's decimal mark was {trained!r}. If not, use the `decimal` option."
            )
        return trained or "."

    def _refuse_ambiguous(self, cells: Array) -> NoReturn:
        self._refuse(cells, "may have decimals or thousands. Say which with the `decimal` option")

    # Dates.

    def days(self) -> Array:
        """The dates as days since 1970, with NaN for the missing ones."""
        return self._days

    @cached_property
    def _days(self) -> Array:
        """01/02/2024 is settled by its column, or else by training's."""
        texts = self.spellings
        readings = {
            order: np.where(self._filled, np.append(days, np.nan)[texts.codes], np.nan)
            for order, days in days_in(texts.names).items()
        }
        with_day, with_month = (np.isfinite(readings[order]).sum() for order in (True, False))
        order = bool(with_day > with_month) if with_day != with_month else self.trained.day_first
        if order is None and (differ := _differ(*readings.values())).any():
            self._refuse(differ, "may have the day or the month first. Write it as 2024-01-31")
        self._day_first = order
        self._require(np.isfinite(readings[bool(order)]), "a date")
        return readings[bool(order)]

    # Messages.

    def _sample(self, chosen: Array) -> list[str]:
        return self._cells[np.flatnonzero(chosen)[:_SAMPLE]].tolist()

    def _require(self, read: Array, what: str) -> None:
        if (wrong := self._filled & ~read).any():
            self._refuse(
                wrong,
                f"is not {what} that can be used. Correct or empty the cell, name it with the "
                "`missing` option, or train with the column ignored or categorical",
            )

    def _refuse(self, wrong: Array, problem: str) -> NoReturn:
        raise ValueError(f"{self._where(wrong)} {problem}.")

    def _where(self, cells: Array) -> str:
        row, others = self._context.row_numbers[cells.argmax()], int(cells.sum()) - 1
        more = f" (and {counted(others, 'other')})" if others else ""
        return f"Column {self.name!r}, row {row}{more}: {self._sample(cells)[0][:60]!r}"


def _differ(a: Array, b: Array) -> Array:
    """Where both have a value, and not the same one."""
    return (a < b) | (a > b)

"""What a column's cells say: numbers, dates or labels. A cell that doesn't fit is an error."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from dunnock.graph.lazy import cached_property
from dunnock.graph.types import Array
from dunnock.tables.matching import find, label_key, spelling_key, tidied, words_in
from dunnock.tables.reading.cells import ERRORS, TEXT, Cells, Grid
from dunnock.tables.reading.conventions import Edition, Notation, Options
from dunnock.tables.reading.dates import ParsedDates, parse_dates
from dunnock.tables.reading.labels import Labels, as_meant, by_value
from dunnock.tables.reading.numbers import OTHER_MARK, amount_and_unit, exact_value, values_in
from dunnock.tables.wording import counted, warn

_GAPS = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"))
_GAPS_IN_NUMBERS = _GAPS | {"none", "-", "nat"}  # As labels, these can mean something.
_ABBREVIATION = re.compile(r"(?!YES$|TRUE$|FALSE$)[A-Z]{2,5}")
_WHOLE_WITH_POINT = re.compile(r"^(-?\d+)[.,]0$")
_DATE_NAME = re.compile(r"\b(date|datum)\b|^day$")
_SERIAL_OF_1970 = 25_569  # Spreadsheets count days from the end of 1899.
_LIKELY_SERIALS = 30_000, 55_000  # From 1982 to 2050.
_FEWEST_CODES = 3  # Fewer codes than this among numbers are taken for typos.
_MOST_UNITS, _FEWEST_AMOUNTS = 3, 10
_LARGEST = 1e30  # Leaves room for sums in float32.
_SAMPLE = 1000


@dataclass(eq=False)
class TableContext:
    """What the columns of one table have in common."""

    options: Options
    grid: Grid
    edition: int
    columns: list[Column] = field(default_factory=list)

    @cached_property
    def evidence(self) -> set[tuple[str | None, str]]:
        """(decimal mark in training, mark now) for each column of numbers whose cells show one."""
        shown = (each for each in self.columns if each.evident_mark and each.kind == "number")
        return {(each.trained.decimal, each.evident_mark) for each in shown if each.evident_mark}


class Column:
    def __init__(
        self, name: str, cells: Cells, context: TableContext, trained: Notation | None
    ) -> None:
        self.name, self.trained, self._is_trained = name, trained or Notation(), bool(trained)
        self.boolean, self.edition = cells.boolean, context.edition
        self.has_types = context.grid.marks_gaps  # Whether its source tells text from numbers.
        self.verbatim = False  # Whether the caller said that each spelling is a label of its own.
        self._cells, self._context, self._options = cells, context, context.options
        self._current = context.edition == Edition.CURRENT
        self._day_first: bool | None = None
        self._zoned: bool | None = None

    @cached_property
    def kind(self) -> str:
        """What most of the cells are: "number", "date" or "category"."""
        if self._cells.categorical and self._current:
            return "category"
        is_number = ~np.isnan(np.fmax(*self._readings.values()))
        if self._cells.text is None or (
            not self._unit and is_number.any() and 2 * is_number.sum() >= self._filled.sum()
        ):
            if self._holds_codes(is_number):
                return "category"
            return "date" if self._current and self._holds_serial_dates else "number"
        texts = self._sample(self._filled)
        dates = parse_dates(list(map(label_key, texts)), short_years=self._current)
        if 2 * max(np.isfinite(days).sum() for days in dates[:3]) > len(texts):
            return "date"
        return "number" if self._current and _are_amounts(texts) else "category"

    @property
    def notation(self) -> Notation:
        """The decimal mark or the date order that reading this column determined."""
        if self.kind != "number":
            return Notation(day_first=self._day_first, zoned=self._zoned)
        given, shown = self._options.decimal, {mark for _, mark in self._context.evidence}
        mark = given or self.evident_mark or (shown.pop() if len(shown) == 1 else None)
        if mark is None and self._ambiguous.any():
            mark = "."
        return Notation(mark, bool(given or (mark and self._grouped(mark).any())), unit=self._unit)

    def holds(self, text: str) -> bool:
        """Whether `text` is one of the labels, or a date among dates."""
        if self.kind == "date":
            return bool(np.isfinite(parse_dates([text])[:2]).any())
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
        """The labels to learn: without the gaps, and with one spelling for each."""
        marked = self.has_types and self.edition > Edition.FIRST
        gaps, names = self._gaps(frozenset() if marked else _GAPS), self.spellings.names
        if self._current and self._options.missing is None and _has_region_na(names):
            gaps -= {"na"}
        labels = self.spellings.renamed(["" if name.lower() in gaps else name for name in names])
        if self.edition == Edition.SECOND:
            return by_value(labels, self._label_mark)
        return as_meant(labels) if self._current and not self.verbatim else labels

    def matched(self, learned: Sequence[str]) -> tuple[Array, list[str]]:
        """Each row's index in `learned` (-1 for a gap, -2 for a new label), and the new labels.

        A spelling such as NA is a gap unless training learned it as a label.
        """
        names, gaps = self.spellings.names, self._gaps(_GAPS)
        places, known = find(names, learned, spelling_key), set(learned)
        numbered = {exact_value(label): place for place, label in enumerate(learned)}
        numbered.pop(None, None)
        for number, name in enumerate(names):
            if name.lower() in gaps and name not in known:
                places[number] = -1
            elif places[number] < 0:
                value = exact_value(name, self._label_mark) if numbered else None
                places[number] = numbered.get(value, -2)
        errors = [n for n, name in enumerate(names) if name.lower() in ERRORS - gaps]
        if errors and self._current:
            self.refuse(
                np.isin(self.spellings.codes, errors),
                "is a spreadsheet's error. Correct the cell, or name it with the `missing` option",
            )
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
            and not (amount_and_unit(text.lstrip("<>=~≈ ")) or text.lower() in ERRORS)
            for text in others
        )
        enough = codes >= _FEWEST_CODES and 2 * codes > len(others)
        return enough and all(map(str.isdigit, self._sample(is_number)))

    # Numbers.

    def numbers(self) -> Array:
        """The values in float64, with NaN for the missing ones."""
        values = self._readings[self._decimal_mark]
        self._require(np.abs(values) < _LARGEST, "a number" + (self._unit and f" in {self._unit}"))
        if (self._is_trained or not self._current) and self._unit != (unit := self.trained.unit):
            if self._unit:
                self.refuse(self._filled, f"has another unit than training's: {unit or 'none'}")
            if unit == "%" and self._cells.typed is None and (large := np.abs(values) > 1).any():
                self.refuse(large, "may be a percentage, as in training. If so, add the % sign")
        return values / 100 if self._unit == "%" else values

    def rough_numbers(self) -> Array:
        """The values by the likelier decimal mark. Any other cell is NaN, and no error."""
        values = self._readings[self._options.decimal or self.evident_mark or "."]
        return np.where(np.abs(values) < _LARGEST, values, np.nan)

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
            # A float32 column holds 999.9 rounded, so compare in its type, unlike earlier editions.
            compared = typed if self._current else typed.astype(float)
            for number in self._numbers_for_gaps:
                filled &= compared != number
        return filled

    @property
    def _numbers_for_gaps(self) -> list[float]:
        """Numeric missing-value sentinels, such as -999, which a file may also spell -999.0."""
        values = map(exact_value, self._options.missing or ())
        return [float(value) for value in values if value is not None]

    @cached_property
    def _unit(self) -> str:
        """What most of the cells have beside their number, such as % or kg."""
        texts = [] if self._cells.text is None else self._sample(self._filled)[:100]
        units = Counter((amount_and_unit(text) or ("", ""))[1] for text in texts)
        return max(sorted(units), key=units.__getitem__, default="")

    @cached_property
    def _readings(self) -> dict[str, Array]:
        """The values for each decimal mark. A cell in another unit than the column's has none."""
        text, typed = self._cells.text, self._cells.typed
        if text is None:
            return dict.fromkeys(".,", np.where(self._filled, np.asarray(typed, float), np.nan))
        if not self._filled.all():
            text = np.where(self._filled, text, "")
        readings = _readings_of(text)
        rest = self._filled & (np.isnan(np.fmax(*readings.values())) | bool(self._unit))
        if any(map(amount_and_unit, self._sample(rest))):
            parts = map(amount_and_unit, text[rest].tolist())
            amounts = [each[0] if each and each[1] == self._unit else "" for each in parts]
            for mark, values in _readings_of(np.array(amounts, TEXT)).items():
                readings[mark][rest] = values
        if typed is not None and not self._unit:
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
        if shown or (not trained and self._grouped(".").any()) or self._may_group_by_points:
            self._refuse_ambiguous(self._ambiguous)
        if trained and not self.trained.thousands and self._grouped(trained).any():
            warn(
                f"{self._where(self._grouped(trained))} is read as having thousands, since "
                f"training's decimal mark was {trained!r}. If not, use the `decimal` option."
            )
        return trained or "."

    @property
    def _may_group_by_points(self) -> bool:
        """Whether 1.200 may be German: if it stands beside 950, or in a file with semicolons."""
        if not self._current or self.trained.thousands or self.trained.decimal == ",":
            return False
        if self._context.grid.separator == ";" and not self.trained.decimal:
            return True
        # Whatever writes the decimal 950.000 as 950 would write 1.200 as 1.2.
        padded = any(text.endswith("0") for text in self._sample(self._ambiguous))
        return padded and bool((self._readings["."][~self._ambiguous] > 0).any())

    def _refuse_ambiguous(self, cells: Array) -> NoReturn:
        self.refuse(cells, "may have decimals or thousands. Say which with the `decimal` option")

    # Dates.

    def days(self) -> Array:
        """The dates as days since 1970, with NaN for the missing ones."""
        return self._days

    @cached_property
    def _holds_serial_dates(self) -> bool:
        """Whether its name says dates, and its numbers are a spreadsheet's count of days."""
        if not _DATE_NAME.search(words_in(self.name)):
            return False
        values, (least, most) = self.rough_numbers()[self._filled], _LIKELY_SERIALS
        return bool(len(values) and ((least < values) & (values < most)).all())

    @cached_property
    def _days(self) -> Array:
        if self._holds_serial_dates:
            return self.numbers() - _SERIAL_OF_1970
        texts = self.spellings
        codes = np.where(self._filled, texts.codes, -1)
        dates = ParsedDates(*(np.append(each, np.nan)[codes] for each in parse_dates(texts.names)))
        days = self._local_days(dates)
        return days - self._offsets(dates.offset) if self._current else days

    def _local_days(self, dates: ParsedDates) -> Array:
        """01/02/2024 is settled by its column, or else by training's."""
        remedy = "Write it as 2024-01-31"
        with_day, with_month = (np.isfinite(days).sum() for days in dates[:2])
        order = bool(with_day > with_month) if with_day != with_month else self.trained.day_first
        if order is None and (differ := _differ(*dates[:2])).any():
            self.refuse(differ, f"may have the day or the month first. {remedy}")
        self._day_first = order
        days = dates.day_first if order else dates.month_first
        self._require(np.isfinite(days), "a date")
        if (unclear := dates.century_unclear == 1).any():
            self.refuse(unclear, f"may be in either century. {remedy}")
        # In yy/mm/dd read the other way, the days become years and spread the dates over decades.
        filled = self._filled
        if filled.any() and np.ptp(dates.year_first[filled]) < np.ptp(days[filled]) - 3650:
            self.refuse(filled, f"may have the year first. {remedy}")
        return days

    def _offsets(self, offsets: Array) -> Array:
        """The offsets from UTC. Times with and without a zone can't be compared, so a mix fails."""
        zoned, bare = ~np.isnan(offsets), self._filled & np.isnan(offsets)
        self._zoned = bool(zoned.any())
        if bare.any() and (self.trained.zoned or np.nan_to_num(offsets).any()):
            others = "training's times" if self.trained.zoned else "others in its column"
            self.refuse(bare, f"has no time zone, unlike {others}. Add one, such as +01:00")
        if self._zoned and self.trained.zoned is False:
            self.refuse(zoned, "has a time zone, unlike training's times. Give the local time")
        return np.nan_to_num(offsets)

    # Messages.

    def _sample(self, chosen: Array) -> list[str]:
        return self._cells[np.flatnonzero(chosen)[:_SAMPLE]].tolist()

    def _require(self, read: Array, what: str) -> None:
        if (wrong := self._filled & ~read).any():
            self.refuse(
                wrong,
                f"is not {what} that can be used. Correct or empty the cell, name it with the "
                "`missing` option, or train with the column ignored or categorical",
            )

    def refuse(self, wrong: Array, problem: str) -> NoReturn:
        raise ValueError(f"{self._where(wrong)} {problem}.")

    def _where(self, cells: Array) -> str:
        row, others = self._context.grid.row_numbers[cells.argmax()], int(cells.sum()) - 1
        more = f" (and {counted(others, 'other')})" if others else ""
        return f"Column {self.name!r}, row {row}{more}: {self._sample(cells)[0][:60]!r}"


def _readings_of(text: Array) -> dict[str, Array]:
    marked = any((np.strings.find(text, mark) >= 0).any() for mark in ".,")
    with_point = values_in(text, ".")
    return {".": with_point, ",": values_in(text, ",") if marked else with_point.copy()}


def _are_amounts(texts: Sequence[str]) -> bool:
    """Whether most are numbers with units. A few, such as 1st, 2nd and 3rd, are labels."""
    amounts = list(filter(None, map(amount_and_unit, texts)))
    words = {unit for _, unit in amounts if any(map(str.isalpha, unit))}
    measured = len(words) <= _MOST_UNITS and len(set(amounts)) >= _FEWEST_AMOUNTS
    return 2 * len(amounts) > len(texts) and (measured or not words)


def _has_region_na(names: Sequence[str]) -> bool:
    """Whether NA is one abbreviation among others, such as EU and APAC."""
    others = [name for name in names if name.lower() not in _GAPS]
    return "NA" in names and bool(others) and all(map(_ABBREVIATION.fullmatch, others))


def _differ(a: Array, b: Array) -> Array:
    """Where both have a value, and not the same one."""
    return (a < b) | (a > b)

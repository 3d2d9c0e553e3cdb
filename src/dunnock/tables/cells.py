"""What a column's cells say: numbers, dates or labels. A cell that doesn't fit is an error."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from dunnock.graph.lazy import cached_property
from dunnock.graph.types import Array
from dunnock.tables.wording import counted, label_key, tidied

_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
_MISSING_NUMBER = (*_MISSING, "none", "-", "nat")  # As labels, these can mean something.
_FILLED = f"lower(text) NOT IN {_MISSING_NUMBER}"
_GROUPED = r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"
_DRESSED_NUMBER = re.compile(r"[-+\u2212($€£¥ ]*\d[\d.,' ]*[%$€£¥) ]*")
_WHOLE_WITH_POINT = re.compile(r"^(-?\d+)[.,]0$")
_DAYS = ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%b %d, %Y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_LARGEST = 1e30  # Leaves room for sums in float32.
_SAMPLE = 1000


def trimmed(cell: str) -> str:
    """SQL for a cell's text without the spaces, of any kind, and line ends around it."""
    return rf"regexp_replace({cell}::VARCHAR, '^[\s\pZ]+|[\s\pZ]+$', '', 'g')"


@dataclass(frozen=True)
class Labels:
    names: list[str]  # Sorted.
    codes: Array  # For each row, its place in `names`, or -1 if the cell is empty.

    def counts(self, rows: Any = slice(None)) -> Array:
        return np.bincount(self.codes[rows] + 1, minlength=len(self.names) + 1)[1:]

    def translated(self, new_codes: Any, missing: int = -1) -> Array:
        """For each row, what `new_codes` holds for its label."""
        return np.array([*new_codes, missing], np.int32)[self.codes]


@dataclass(eq=False)
class Column:
    name: str
    database: Any
    cell: str  # Its name in the database's table `cells`.
    numeric: bool  # Whether its source has already typed it.
    decimal: str | None
    neighbours: Mapping[str, Column]

    @cached_property
    def kind(self) -> str:
        """What most of the cells are: "number", "date" or "category"."""
        numbers = np.count_nonzero(~np.isnan(np.fmax(*self._readings)))
        if self.numeric or (numbers and 2 * numbers >= self._filled.sum()):
            return "number"
        sample = f"(FROM {self._text} WHERE {_FILLED} LIMIT {_SAMPLE})"
        texts = [label_key(text) for (text,) in self.database.execute(f"FROM {sample}").fetchall()]
        if 2 * self._date_readings(sample)[0][1] > len(texts):
            return "date"
        # Sums of money and percentages are numbers, if not ones that can be read.
        dressed = sum(bool(_DRESSED_NUMBER.fullmatch(text)) for text in texts)
        return "number" if 2 * dressed > len(texts) else "category"

    @cached_property
    def labels(self) -> Labels:
        result = self.database.execute(f"SELECT {self.cell}::VARCHAR FROM cells")
        batches = iter(lambda: result.fetchmany(2**16), [])
        spellings: dict[str | None, int] = {}
        found = (spellings.setdefault(text, len(spellings)) for rows in batches for (text,) in rows)
        codes = np.fromiter(found, np.int32)
        # A spreadsheet writes the label 12 as 12.0 once its column has a gap.
        tidy = [_WHOLE_WITH_POINT.sub(r"\1", tidied(text or "")) for text in spellings]
        names = sorted({label for label in tidy if label.lower() not in _MISSING})
        places = {label: number for number, label in enumerate(names)}
        return Labels(names, np.array([places.get(label, -1) for label in tidy], np.int32)[codes])

    def numbers(self) -> Array:
        """The values in float64, with NaN for the missing ones."""
        with_point, with_comma = self._readings
        values = with_comma if self._decimal_mark() == "," else with_point
        self._require(np.abs(values) < _LARGEST, "a number")
        return values

    def days(self) -> Array:
        """The dates as days since 1970, with NaN for the missing ones."""
        readings = self._date_readings(self._text)
        best = self._doubles(self._text, *(sql for sql, n in readings if n == readings[0][1]))
        for other in best[1:]:
            if (differ := _differ(other, best[0])).any():
                self._refuse(differ, "may have the day or the month first. Write it as 2024-01-31")
        self._require(np.isfinite(best[0]), "a date")
        return best[0]

    @property
    def _text(self) -> str:
        return f"(SELECT coalesce({trimmed(self.cell)}, '') AS text FROM cells)"

    def _doubles(self, source: str, *expressions: str) -> list[Array]:
        columns = (f"coalesce(({sql})::DOUBLE, 'nan') AS v{n}" for n, sql in enumerate(expressions))
        result = self.database.execute(f"SELECT {', '.join(columns)} FROM {source}")
        return list(result.fetchnumpy().values())

    @cached_property
    def _filled(self) -> Array:
        if self.numeric:
            return ~np.isnan(self._readings[0])
        return self._doubles(self._text, _FILLED)[0] > 0

    @cached_property
    def _readings(self) -> tuple[Array, Array]:
        """The values if the decimal mark is a point, and if it is a comma."""
        if self.numeric:
            [values] = self._doubles("cells", self.cell)
            return values, values
        swapped = "replace(replace(replace(text, ',', ';'), '.', ','), ';', '.')"
        both = f"(SELECT text, if(contains(text, ';'), '', {swapped}) AS swapped FROM {self._text})"
        with_point, with_comma = self._doubles(both, _as_number("text"), _as_number("swapped"))
        return with_point, with_comma

    def evident_mark(self) -> str | None:
        """The decimal mark with which more of the cells are numbers."""
        not_point, not_comma = (np.count_nonzero(np.isnan(each)) for each in self._readings)
        return None if not_point == not_comma else "," if not_comma < not_point else "."

    def _decimal_mark(self) -> str:
        """1,234 reads both ways. The other cells of the column, or else of the table, settle it."""
        with_point, with_comma = self._readings
        doubtful = _differ(with_point, with_comma)
        mark = self.decimal or self.evident_mark()
        if self.decimal or not doubtful.any():
            return mark or "."
        has_comma = np.abs(with_point) > np.abs(with_comma)
        if mark:
            # One cell alone with a mark between thousands is as likely to be a typo.
            doubtful &= has_comma == (mark == ".")
            mark = None if np.count_nonzero(doubtful) == 1 else mark
        else:
            numbers = (each for each in self.neighbours.values() if each.kind == "number")
            marks = {found for each in numbers if (found := each.evident_mark())}
            if len(marks) == 1 or not (marks or has_comma.any()):
                mark = marks.pop() if marks else "."
        if mark is None:
            problem = "may have decimals or thousands. Say which with the `decimal` option"
            self._refuse(doubtful, problem)
        return mark

    def _require(self, read: Array, what: str) -> None:
        if (wrong := self._filled & ~read).any():
            self._refuse(
                wrong,
                f"is not {what} that can be used. Correct or empty the cell, or train with the "
                "column ignored or categorical",
            )

    def _refuse(self, wrong: Array, problem: str) -> NoReturn:
        row, others = int(wrong.argmax()), int(wrong.sum()) - 1
        [text] = self.database.execute(f"FROM {self._text} LIMIT 1 OFFSET {row}").fetchone()
        more = f" (and {counted(others, 'other')})" if others else ""
        raise ValueError(f"Column {self.name!r}, row {row + 1}{more}: {text[:60]!r} {problem}.")

    def _date_readings(self, source: str) -> list[tuple[str, int]]:
        """SQL for each way to write a date, with the number of cells that it reads, best first."""
        ways = ["try_cast(text AS TIMESTAMP)"]
        ways += [f"try_strptime(text, {[day + time for time in _TIMES]})" for day in _DAYS]
        # Without a year in full, 01/02/03 would be a day in the year 1 or 3.
        ways = [rf"if(regexp_matches(text, '\d{{4}}'), epoch({way}) / 86400, NULL)" for way in ways]
        counting = ", ".join(f"count({way})" for way in ways)
        counts = self.database.execute(f"SELECT {counting} FROM {source}").fetchone()
        return sorted(zip(ways, counts, strict=True), key=lambda reading: -reading[1])


def _differ(a: Array, b: Array) -> Array:
    """Where both have a value, and not the same one."""
    return (a < b) | (a > b)


def _as_number(text: str) -> str:
    """SQL for the value of `text` with a decimal point, and perhaps commas between thousands."""
    return (
        f"try_cast(CASE WHEN contains({text}, '_') THEN NULL "
        f"WHEN contains({text}, ',') AND regexp_full_match({text}, '{_GROUPED}') "
        f"THEN replace({text}, ',', '') ELSE {text} END AS DOUBLE)"
    )

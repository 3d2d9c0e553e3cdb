"""Rows as people lay them out, in text or a workbook: a title, a header, and gaps between rows.

No library's sniffer is used: they drop the rows above an irregular one, or split at decimal commas.
We know some of the columns' names, and the row and separator that give them are better evidence.
"""

from __future__ import annotations

import csv
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.graph.types import Array
from dunnock.system.extras import optional
from dunnock.tables.matching import find, name_key
from dunnock.tables.reading.cells import ERRORS, TEXT, Cells, Grid, joined, spelled
from dunnock.tables.reading.conventions import Conventions, Edition, Options
from dunnock.tables.reading.numbers import exact_value
from dunnock.tables.wording import counted, listed, warn

NO_HEADER = "If the file has no header, say so with `header=False` or --no-header."

_HEADER_WITHIN = 50  # Rows with text, from the top.
_SEPARATORS = ",;\t|"
_CELLS_AT_ONCE = 2**17
_LONGEST_CELL = 2**31 - 1
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")

Row = list[Any]


@dataclass(frozen=True)
class Request:
    """The names that point out the header, and what else is known of the file."""

    wanted: Sequence[str]
    options: Options
    trained: Conventions


def from_text(path: Path, request: Request) -> Grid:
    encoding, trained = request.options.encoding, request.trained.options.encoding
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        with opener(path, "rb") as raw:
            marked = json.detect_encoding(raw.peek(4))  # Python's reader of byte-order marks.
            encoding = marked if marked in _MARKED_ENCODINGS else encoding
            with io.TextIOWrapper(raw, encoding, newline="") as file:
                lines, ahead = itertools.tee(file)
                top = list(itertools.islice(filter(str.strip, ahead), _HEADER_WITHIN))
                del ahead  # It would keep every line.
                separator = _separator_of(top, request)
                body = _DataRows(_records(lines, separator), request)
                columns = _stored(body)
    except UnicodeError as error:
        hint = f" The model was trained on {trained} text." if trained != encoding else ""
        raise ValueError(
            f"Can't read {path} as {encoding} text: {getattr(error, 'reason', error)}. Say what it "
            f"is with the `encoding` option, such as cp1252 or utf-16.{hint}"
        ) from None
    except (LookupError, csv.Error, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"Can't read {path} as a table: {error}.") from None
    finally:
        csv.field_size_limit(limit)
    return body.grid([Cells(text) for text in columns], separator)


def _records(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """The rows of a text. A quote that is left open would silently swallow those after it."""
    end: list[str] = []

    def noting_the_end() -> Iterator[str]:
        yield from lines
        end.append("")

    reader = csv.reader(noting_the_end(), delimiter=separator, skipinitialspace=True)
    line, above = 1, list[str]()
    for row in reader:
        if end or (reader.line_num > line and _holds_rows(row, above, separator)):
            raise ValueError(
                f"A quote on line {line} of the file is left open, so its cell takes in what "
                "follows. Close the quote, or remove it."
            )
        yield row
        line, above = reader.line_num + 1, row or above


def _holds_rows(row: Row, above: Row, separator: str) -> bool:
    """Whether a cell has a line that is like a row: as wide, with numbers in the same places."""

    def numbers(cells: Row) -> list[bool]:
        return [exact_value(cell.strip()) is not None for cell in cells]

    patterns = numbers(row), numbers(above)
    lines = [numbers(line.split(separator)) for cell in row for line in cell.splitlines()[1:]]
    alike = [line for line in lines if line in patterns and len(line) > 1]
    return any(map(any, alike)) or len(alike) == len(lines) > 2


def from_workbook(path: Path, request: Request) -> Grid:
    calamine = optional("python_calamine", extra="tables")
    # Earlier editions read an error, and the rest of a merged cell, as empty.
    current = request.trained.edition == Edition.CURRENT
    merged = current and path.suffix.lower() != ".ods"  # Calamine can't find those of an .ods.
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            sheets = {
                each.name: book.get_sheet_by_name(each.name, load_merged_cells=merged)
                for each in book.sheets_metadata
                if each.typ == calamine.SheetTypeEnum.WorkSheet
            }
    except calamine.CalamineError as error:
        raise ValueError(f"Can't read {path} as a workbook: {error}.") from None
    tops = {name: sheet.to_python(nrows=_HEADER_WITHIN) for name, sheet in sheets.items()}
    sheet = sheets[_sheet_of(tops, request)]
    rows = sheet.to_python(preserve_errors=current)
    if merged and rows:
        _fill_merged_cells(rows, sheet)
    body = _DataRows(([_cell_value(cell, calamine) for cell in row] for row in rows), request)
    columns = list(zip(*body, strict=True)) or [()] * len(body.names)
    return body.grid([Cells.of(values) for values in columns])


def _fill_merged_cells(rows: list[Row], sheet: Any) -> None:
    """A cell that is merged down a column holds its value only in its first row."""
    top, left = sheet.start
    for (first, column), (last, last_column) in sheet.merged_cell_ranges:
        if column == last_column and first > top and 0 <= column - left < len(rows[0]):
            for row in rows[first - top + 1 : last - top + 1]:
                row[column - left] = rows[first - top][column - left]


def _cell_value(cell: Any, calamine: Any) -> Any:
    if isinstance(cell, calamine.CellError):
        # LibreOffice has errors of its own, such as Err:502, and translates the usual ones.
        return cell.value if cell.value.lower() in {*ERRORS, "#n/a"} else "#ERROR!"
    # A workbook holds every number as a float, and 12 is not the name "12.0".
    is_whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return int(cell) if is_whole else cell


class _DataRows:
    """The rows below the header that hold something, each with a cell for every name."""

    def __init__(self, rows: Iterable[Row], request: Request) -> None:
        rows, ahead = itertools.tee(rows)
        filled = ((number, row) for number, row in enumerate(ahead) if any(map(spelled, row)))
        top = dict(itertools.islice(filled, _HEADER_WITHIN))
        if not top:
            raise ValueError("The table is empty.")
        self._headed = request.options.header is not False
        if self._headed:
            place = list(top)[_header_among(list(top.values()), request.wanted)[0]]
            self.names = list(map(spelled, top[place]))
            _warn_of_rows_above([row for n, row in top.items() if n < place], self.names)
            self._needed = max(number for number, name in enumerate(self.names, 1) if name)
        else:
            place, first = -1, next(iter(top.values()))
            self.names, self._needed = _names_for(len(first), request.trained), len(first)
        self._rows = itertools.islice(rows, place + 1, None)
        self._count, self._gaps = 0, dict[int, bool]()  # For each empty row: could it be data?

    def __iter__(self) -> Iterator[Row]:
        width = len(self.names)
        for row in self._rows:
            self._count += 1
            if not any(map(spelled, row)):
                self._gaps[self._count] = len(row) > 1 or width == 1
            elif len(row) == width:
                yield row
            elif len(row) >= self._needed and not any(map(spelled, row[width:])):
                yield (row + [""] * width)[:width]
            else:
                raise ValueError(self._irregular(row))

    def grid(self, columns: list[Cells], separator: str | None = None) -> Grid:
        numbers = np.delete(np.arange(self._count), np.array(list(self._gaps), int) - 1) + 1
        skipped = [number for number, has_cells in self._gaps.items() if has_cells]
        return Grid(self.names, columns, numbers, skipped, separator=separator)

    def _irregular(self, row: Row) -> str:
        """The error for a row of the wrong width, whose cells may be under the wrong names."""
        first, below = ("header", " below it") if self._headed else ("first row", "")
        return (
            f"The {first} has {counted(len(self.names), 'cell')}, but row {self._count}{below} has "
            f"{'more' if len(row) > len(self.names) else len(row)}: {str(row)[:100]}."
        )


def _stored(body: _DataRows) -> list[Array]:
    parts: list[list[Array]] = [[] for _ in body.names]
    rows, count = iter(body), _CELLS_AT_ONCE // len(parts) + 1
    while block := list(itertools.islice(rows, count)):
        for part, cells in zip(parts, zip(*block, strict=True), strict=True):
            part.append(np.strings.strip(np.array(cells, TEXT)))
    return [joined(parts.pop(0)) for _ in body.names]  # Each is freed as it is joined.


def _separator_of(lines: Sequence[str], request: Request) -> str:
    """The separator that gives the best header, and the most rows as wide as it."""
    merits = {}
    for separator in _SEPARATORS if lines else "":
        rows = [next(csv.reader([line], delimiter=separator), []) for line in lines]
        header, found = _header_among(rows, request.wanted)
        width = len(rows[header])
        alike = sum(len(row) == width for row in rows)
        if request.options.header is False:
            # With no names to go by, a comma is the last choice: it may be the decimal mark.
            merits[separator] = [width > 1, alike, separator != ",", width]
        else:
            merits[separator] = [found, width > 1, -header, width, alike]
    return max(merits, key=merits.__getitem__, default=",")


def _header_among(rows: Sequence[Row], wanted: Sequence[str]) -> tuple[int, int]:
    """The first row with the most wanted names that isn't mostly empty, and how many it has."""
    keys = [[name_key(name.strip('"')) for name in map(spelled, row) if name] for row in rows]
    sought, widest = set(map(name_key, wanted)), max(map(len, keys))
    merits = [(len(sought.intersection(row)), 2 * len(row) > widest) for row in keys]
    return merits.index(max(merits)), max(merits)[0]


def _names_for(width: int, trained: Conventions) -> list[str]:
    """The names of the columns of a table with no header."""
    if not trained.layouts:
        return [f"column{number + 1}" for number in range(width)]
    for names in trained.layouts:
        if len(names) == width:
            return names
    whole, inputs = map(len, trained.layouts)
    raise ValueError(
        f"The table has {counted(width, 'column')} and no header. It needs the {whole} that "
        f"training had, in their order, or the {inputs} without the targets."
    )


def _sheet_of(sheets: dict[str, list[Row]], request: Request) -> str:
    """The sheet that was asked for, or else the one that has the names."""
    names, asked = list(sheets), request.options.sheet
    if asked is not None:
        if (number := find([asked], names, name_key)[0]) < 0:
            raise ValueError(f"The workbook has no sheet {asked!r}. It has {listed(names)}.")
        return names[number]
    tops = {name: rows for name, rows in sheets.items() if rows}
    if not tops:
        raise ValueError("The table is empty.")
    found = {name: _header_among(rows, request.wanted)[1] for name, rows in tops.items()}
    best = [name for name in found if found[name] == max(found.values())]
    if len(best) > 1 and (found[best[0]] or request.options.header is False):
        raise ValueError(
            f"The table could be in the sheet {listed(best, 'or')}. Say which with the `sheet` "
            "option."
        )
    return best[0]


def _warn_of_rows_above(rows: Sequence[Row], names: Sequence[str]) -> None:
    """A title is narrower than the header. A row that is as wide may be data."""
    width = max(sum(map(bool, names)), 2)
    if full := sum(sum(bool(spelled(cell)) for cell in row) >= width for row in rows):
        warn(
            f"The header is taken to be {listed(names)}, which leaves out {counted(full, 'row')} "
            f"above it with as many cells. {NO_HEADER}"
        )

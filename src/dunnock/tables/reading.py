"""A CSV file, a Parquet file or a DataFrame, as named columns.

DuckDB decodes and parses, but its sniffer is not used: that drops the rows above an irregular one,
splits at decimal commas, and takes a column with one slip in it for text. We know some of the
columns' names, and the row and the separator that give them are better evidence.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dunnock.system.extras import optional
from dunnock.system.interrupts import raising_interrupts
from dunnock.tables.cells import Column, trimmed
from dunnock.tables.wording import counted, find, listed, name_key, tidied, warn

_HEADER_WITHIN = 50  # Rows from the top.
_NUMBER_TYPE = re.compile(r"\w*INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)")
_SEPARATORS = ",;\t|"
# No cell is taken for null, so that a null is always a cell that a short row lacks.
_AS_A_GRID = (
    "$path, encoding = $encoding, delim = $separator, columns = $columns, auto_detect = false, "
    "header = false, null_padding = true, nullstr = '\x1f', strict_mode = false, "
    "parallel = false, hive_partitioning = false"
)


class Table:
    """The columns that have names. Their cells stay in the database until they are asked for."""

    def __init__(self, database: Any, names: Sequence[str], decimal: str | None) -> None:
        self.rows: int = database.execute("SELECT count(*) FROM cells").fetchone()[0]
        types = [row[1] for row in database.execute("DESCRIBE cells").fetchall()]
        self.columns: dict[str, Column] = {}
        for number, name in enumerate(names):
            if name in self.columns:
                raise ValueError(f"Two columns are named {name!r}. Rename one of them.")
            numeric = bool(_NUMBER_TYPE.fullmatch(types[number]))
            column = Column(name, database, f"c{number}", numeric, decimal, self.columns)
            if name:
                self.columns[name] = column
            elif column.labels.names:
                warn(f"Column {number + 1} has no name, so it is left out.")

    def require(self, names: Sequence[str]) -> list[Column]:
        """The columns with these names, perhaps in another case or with spaces for underscores."""
        found = find(names, list(self.columns), name_key)
        if absent := [name for name, number in zip(names, found, strict=True) if number < 0]:
            raise ValueError(
                f"The table has no column {listed(absent, 'or')}. "
                f"It has {listed(list(self.columns), most=20)}."
            )
        if shared := [name for name, n in zip(names, found, strict=True) if found.count(n) > 1]:
            raise ValueError(f"{listed(shared)} name the same column of the table.")
        columns = list(self.columns.values())
        return [columns[number] for number in found]


@contextlib.contextmanager
def opened(
    source: Any, wanted: Sequence[str], decimal: str | None, encoding: str
) -> Iterator[Table]:
    """The table at a path or in a DataFrame. In text, the `wanted` names point out the header."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"The decimal mark is '.' or ',', not {decimal!r}.")
    duckdb = optional("duckdb", extra="tables")
    is_path = isinstance(source, str | os.PathLike)
    # Left to itself, DuckDB downloads extensions, and spills into the working folder.
    settings = {"autoinstall_known_extensions": False, "temp_directory": ""}
    with raising_interrupts(), duckdb.connect(config=settings) as database:
        database.execute("SET enable_progress_bar = false")
        try:
            if is_path:
                names = _from_file(database, Path(source), wanted, encoding)
            else:
                names = _from_frame(database, source)
            yield Table(database, [tidied(name) for name in names], decimal)
        except duckdb.Error as error:
            name = source if is_path else "the DataFrame"
            cause = str(error).partition("\n")[0][:300]
            hint = f" If it is text, but not {encoding}, say what it is with the `encoding` option."
            unparsed = is_path and isinstance(error, duckdb.InvalidInputException)
            raise ValueError(f"Can't read {name} as a table: {cause}.{hint * unparsed}") from None


def _from_frame(database: Any, frame: Any) -> list[str]:
    if not hasattr(frame, "set_axis") or not hasattr(frame, "columns"):
        raise TypeError(f"A table is a path or a pandas DataFrame, not a {type(frame).__name__}.")
    numbered = frame.set_axis([f"c{number}" for number in range(frame.shape[1])], axis=1)
    for name in numbered.select_dtypes("datetimetz"):  # The time on the clock, as text gives it.
        numbered[name] = numbered[name].dt.tz_localize(None)
    database.register("frame", numbered)
    database.execute("CREATE TABLE cells AS FROM frame")
    return [str(name) for name in frame.columns]


def _from_file(database: Any, path: Path, wanted: Sequence[str], encoding: str) -> list[str]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty.")
    suffix, pattern = path.suffix.lower(), glob.escape(str(path.absolute()))
    if suffix in (".xls", ".xlsx", ".ods"):
        raise ValueError(f"{path} is a workbook. Save its sheet as CSV.")
    if suffix not in (".parquet", ".pq"):
        return _from_text(database, pattern, wanted, encoding)
    database.execute("SET TimeZone = 'UTC'")  # Not that of whichever machine reads the file.
    file = "read_parquet(?, hive_partitioning = false)"
    names = [row[0] for row in database.execute(f"DESCRIBE FROM {file}", [pattern]).fetchall()]
    numbered = ", ".join(f"c{number}" for number in range(len(names)))
    database.execute(f"CREATE TABLE cells AS FROM {file} AS file({numbered})", [pattern])
    return names


def _from_text(database: Any, pattern: str, wanted: Sequence[str], encoding: str) -> list[str]:
    file = {"path": pattern, "encoding": encoding}
    lines = database.execute(
        f"FROM read_csv({_AS_A_GRID}, quote = '', escape = '') LIMIT {2 * _HEADER_WITHIN}",
        file | {"separator": "\x1e", "columns": {"line": "VARCHAR"}},
    ).fetchall()
    separator, width = _separator_of([line or "" for (line,) in lines], wanted)
    cells = [f"c{number}" for number in range(width + 1)]  # One more shows a row that is too long.
    database.execute(
        f"CREATE TABLE cells AS FROM read_csv({_AS_A_GRID}, quote = '\"', escape = '\"') "
        f"WHERE {_any_text(cells)}",
        file | {"separator": separator, "columns": dict.fromkeys(cells, "VARCHAR")},
    )
    top = database.execute(f"FROM cells LIMIT {_HEADER_WITHIN}").fetchall()
    if not top:
        raise ValueError("The table is empty.")
    header, _ = _header_among(top, wanted)
    names = [name for name in top[header] if name is not None]
    database.execute(f"DELETE FROM cells WHERE rowid <= {header}")
    _check_rows(database, cells, names, separator, header)
    return names


def _check_rows(
    database: Any, cells: Sequence[str], names: Sequence[str], separator: str, header: int
) -> None:
    """Refuse a row whose cells may be under the wrong names, and point out rows inside a cell."""
    last = max((number for number, name in enumerate(names) if tidied(name)), default=0)
    irregular = database.execute(
        f"SELECT rowid - {header}, * FROM cells "
        f"WHERE c{last} IS NULL OR {_any_text(cells[len(names) :])} LIMIT 1"
    ).fetchone()
    if irregular:
        row, *found = (cell for cell in irregular if cell is not None)
        raise ValueError(
            f"The header has {counted(len(names), 'cell')}, but row {row} below it has "
            f"{'more' if len(found) > len(names) else len(found)}: {separator.join(found)[:80]!r}."
        )
    a_row = f"\\n([^\\n{separator}]*[{separator}]){{{min(len(names) - 1, 100)}}}"
    within = " OR ".join(f"(contains({c}, chr(10)) AND regexp_matches({c}, $row))" for c in cells)
    query = f"SELECT rowid - {header} FROM cells WHERE {within} LIMIT 1"
    if swallowing := database.execute(query, {"row": a_row}).fetchone():
        warn(f"A cell in row {swallowing[0]} seems to hold further rows. Is a quote left open?")


def _any_text(cells: Sequence[str]) -> str:
    return " OR ".join(f"{trimmed(cell)} <> ''" for cell in cells) or "false"


def _separator_of(lines: Sequence[str], wanted: Sequence[str]) -> tuple[str, int]:
    """The separator that gives the best header, and the most cells that it gives a row."""
    merits = {}
    for separator in _SEPARATORS:
        rows = [[cell.strip(' "') for cell in line.split(separator)] for line in lines] or [[]]
        header, found = _header_among(rows, wanted)
        width = len(rows[header])
        merits[separator, max(map(len, rows))] = found, width > 1, -header, width
    return max(merits, key=merits.__getitem__)


def _header_among(rows: Sequence[Sequence[str | None]], wanted: Sequence[str]) -> tuple[int, int]:
    """The first row with the most wanted names that isn't mostly empty, and how many it has."""
    keys = [[name_key(cell) for cell in row if cell and tidied(cell)] for row in rows]
    sought, widest = set(map(name_key, wanted)), max(map(len, keys))
    merits = [(len(sought.intersection(row)), 2 * len(row) > widest) for row in keys]
    return merits.index(max(merits)), max(merits)[0]

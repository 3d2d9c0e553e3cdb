"""A text file, a workbook, a Parquet file or a DataFrame, as named columns."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.tables.matching import find, name_key, tidied
from dunnock.tables.reading import frames, sheets
from dunnock.tables.reading.cells import Grid
from dunnock.tables.reading.columns import Column, TableContext
from dunnock.tables.reading.conventions import Conventions, Edition, Options
from dunnock.tables.reading.numbers import exact_value
from dunnock.tables.reading.summaries import summary_rows
from dunnock.tables.wording import listed, numbered, warn

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class Table:
    """The columns that have names."""

    def __init__(self, grid: Grid, options: Options, trained: Conventions) -> None:
        self.row_numbers, self.edition = grid.row_numbers, trained.edition
        self.rows = len(grid.row_numbers)
        self._names, self._options = list(map(tidied, grid.names)), options
        self._may_lack_header = not grid.marks_gaps and options.header is None
        self.columns: dict[str, Column] = {}
        context = TableContext(options, grid, trained.edition)
        learned = list(trained.notations)
        matches = find(self._names, learned, name_key)
        for number, (name, cells) in enumerate(zip(self._names, grid.columns, strict=True)):
            if name in self.columns:
                raise ValueError(f"Two columns are named {name!r}. Rename one of them.{self._hint}")
            notation = trained.notations[learned[matches[number]]] if matches[number] >= 0 else None
            column = Column(name, cells, context, notation)
            if name:
                self.columns[name] = column
                context.columns.append(column)
            elif column.labels.names:
                warn(f"Column {number + 1} has no name, so it is left out.")
        self._context = context

    def __enter__(self) -> Table:
        return self

    def __exit__(self, *_: object) -> None:
        """Break the columns' reference cycle, so that their memory is freed at once."""
        self._context.columns.clear()

    def require(self, names: Sequence[str]) -> list[Column]:
        """The columns with these names, perhaps in another case or with spaces for underscores."""
        found = find(names, list(self.columns), name_key)
        if absent := [name for name, number in zip(names, found, strict=True) if number < 0]:
            raise ValueError(
                f"The table has no column {listed(absent, 'or')}. "
                f"It has {listed(list(self.columns), most=20)}.{self._hint}"
            )
        uses = Counter(found)
        if shared := [name for name, n in zip(names, found, strict=True) if uses[n] > 1]:
            raise ValueError(f"{listed(shared)} name the same column of the table.")
        columns = list(self.columns.values())
        return [columns[number] for number in found]

    def conventions(self, used: Sequence[Column], targets: Sequence[Column]) -> Conventions:
        """What a model of the `used` columns must remember, to read another table as this one."""
        predicted = {column.name for column in targets}
        layouts = [self._names, [name for name in self._names if name not in predicted]]
        notations = {each.name: each.notation for each in used}
        return Conventions(self._options, layouts, notations, int(self.edition))

    def warn_if_header_is_data(self) -> None:
        """A name is like a cell if it is a number above numbers, or a label in its own column."""
        if not self._may_lack_header or self._names == list(map(str, range(len(self._names)))):
            return  # The latter is how pandas writes a frame that has no names.
        alike = [
            exact_value(name) is not None if column.kind == "number" else column.holds(name)
            for name, column in self.columns.items()
        ]
        if np.mean(alike) >= 0.5:
            warn(
                f"The header, {listed(self._names)}, looks like a row of data. {sheets.NO_HEADER} "
                "If it is one, `header=True` or --header says so."
            )

    @property
    def _hint(self) -> str:
        numbers = any(exact_value(name) is not None for name in self._names)
        return f" {sheets.NO_HEADER}" if self._may_lack_header and numbers else ""


def opened(
    source: Any,
    wanted: Sequence[str],
    options: Options,
    trained: Conventions | None = None,
    *,
    every_row: bool = False,
) -> Table:
    """The table at a path or in a DataFrame. In a file, the `wanted` names point out the header.

    With `every_row`, a row that holds no data keeps its place, so that results line up.
    """
    trained = trained or Conventions()
    options = trained.completed(options)
    if isinstance(source, str | os.PathLike):
        grid = _from_file(Path(source), sheets.Request(wanted, options, trained))
    else:
        grid = frames.from_frame(source)
    must_stay_whole = every_row and grid.marks_gaps
    if trained.edition == Edition.CURRENT and not must_stay_whole:
        grid = _without_summaries(grid)
    return Table(grid.with_skipped() if every_row else grid, options, trained)


def _without_summaries(grid: Grid) -> Grid:
    if not len(rows := summary_rows(grid)):
        return grid
    warn(f"Leaving out the totals or averages in {numbered(grid.row_numbers[rows].tolist())}.")
    return grid.without(rows)


def _from_file(path: Path, request: sheets.Request) -> Grid:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name one file in it.")
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.is_file() and not path.stat().st_size:
        raise ValueError(f"{path} is empty.")
    if path.suffix.lower() in _WORKBOOKS:
        return sheets.from_workbook(path, request)
    if request.options.sheet is not None:
        raise ValueError(f"{path} is not a workbook, so it has no sheets.")
    if path.suffix.lower() in (".parquet", ".pq"):
        return frames.from_parquet(path)
    return sheets.from_text(path, request)

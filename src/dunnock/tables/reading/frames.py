"""DataFrames and Parquet files, whose cells have types, and which mark their own gaps."""

from __future__ import annotations

import glob
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.system.extras import optional
from dunnock.system.interrupts import raising_interrupts
from dunnock.tables.reading.cells import Cells, Grid


def from_frame(frame: Any) -> Grid:
    if not hasattr(frame, "iloc") or not hasattr(frame, "columns"):
        raise TypeError(f"A table is a path or a pandas DataFrame, not a {type(frame).__name__}.")
    columns = [_cells(series) for _, series in frame.items()]
    return Grid(list(map(str, frame.columns)), columns, np.arange(len(frame)) + 1, marks_gaps=True)


def from_parquet(path: Path) -> Grid:
    duckdb = optional("duckdb", extra="tables")
    optional("pandas", extra="tables")
    # Left to itself, DuckDB downloads extensions, and spills into the working folder.
    settings = {"autoinstall_known_extensions": False, "temp_directory": ""}
    try:
        with raising_interrupts(), duckdb.connect(config=settings) as database:
            database.execute("SET enable_progress_bar = false")
            database.execute("SET TimeZone = 'UTC'")  # Not that of whichever machine reads it.
            query = "FROM read_parquet(?, hive_partitioning = false)"
            frame = database.execute(query, [glob.escape(str(path.absolute()))])
            return from_frame(frame.df(date_as_object=True))
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0][:300]
        raise ValueError(f"Can't read {path} as a table: {cause}.") from None


def _cells(series: Any) -> Cells:
    kind = series.dtype.kind
    if kind == "f" or (kind in "iu" and not series.hasnans):
        values = series.to_numpy(na_value=np.nan) if kind == "f" else series.to_numpy()
        if values.dtype.kind == kind:
            return Cells(None, values)
    pairs = zip(series.astype(object).tolist(), series.isna().tolist(), strict=True)
    cells = Cells.of([None if missing else value for value, missing in pairs])
    return replace(cells, categorical=series.dtype.name == "category")

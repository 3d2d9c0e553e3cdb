"""Finding the rows that only sum up others, such as a spreadsheet's Total."""

from __future__ import annotations

import re

import numpy as np

from dunnock.graph.types import Array
from dunnock.tables.reading.cells import Cells, Grid
from dunnock.tables.reading.numbers import amount_and_unit, values_in

_WORDS = r"(grand |sub-?)?total[es]?|sum|summe|gesamt|totaal|average|mean|итого|合计|合計"
_HEADING = re.compile(rf"({_WORDS}):?", re.IGNORECASE)
_IN_HEADING = re.compile(rf"\b({_WORDS})\b", re.IGNORECASE)
_HEADED_WITHIN = 3  # Columns, from the left.
_ENOUGH_ROWS = 10  # To rule out a coincidence.


def summary_rows(grid: Grid) -> Array:
    """Their positions. Total is also a brand, so within the table the figures must agree too."""
    last = len(grid.row_numbers) - 1
    texts = [cells.text for cells in grid.columns[:_HEADED_WITHIN] if cells.text is not None]
    for text in texts if last >= 2 else ():
        headings = {t for t in set(text.tolist()) if len(t) < 60 and _IN_HEADING.search(t)}
        if not headings:
            continue
        rows = np.flatnonzero([cell in headings for cell in text.tolist()])
        figures = (values for cells in grid.columns for values in _readings(cells, slice(None)))
        alone = rows[0] == last >= _ENOUGH_ROWS and _HEADING.fullmatch(text[last])
        if alone or any(_are_summaries(values, rows) for values in figures):
            return rows
    unheaded = last >= _ENOUGH_ROWS and any(map(_ends_in_its_sum, grid.columns))
    return np.array([last] if unheaded else [], int)


def _readings(cells: Cells, rows: slice) -> list[Array]:
    """The values with each decimal mark, and 0 for a cell that has none."""
    if cells.text is None:
        return [np.nan_to_num(np.asarray(cells.typed, float)[rows], posinf=0, neginf=0)]
    amounts = [(amount_and_unit(cell) or [cell])[0] for cell in cells.text[rows].tolist()]
    text = np.array(amounts, cells.text.dtype)
    return [np.nan_to_num(values_in(text, mark), posinf=0, neginf=0) for mark in ".,"]


def _are_summaries(values: Array, rows: Array) -> bool:
    """Whether each of `rows` is the sum or the mean of all the data, or of the rows just above."""
    is_data = np.ones(len(values), bool)
    is_data[rows] = False
    sums, counts = np.cumsum(values * is_data), np.cumsum(is_data)
    agrees = np.zeros(len(rows), bool)
    above = np.diff(sums[rows], prepend=0), np.diff(counts[rows], prepend=0)
    for total, count in (above, (sums[-1], counts[-1])):
        for expected in (total, total / np.maximum(count, 1)):
            agrees |= np.isclose(values[rows], expected, rtol=1e-3, atol=0)
    # Among whole numbers that vary little, a row of data may well equal the mean.
    return bool(
        agrees.all() and values[rows].any() and not np.isin(values[rows], values[is_data]).all()
    )


def _ends_in_its_sum(cells: Cells) -> bool:
    # The first rows rule out nearly every column, which then needn't be read whole.
    ends = zip(
        _readings(cells, slice(_ENOUGH_ROWS)), _readings(cells, slice(-1, None)), strict=True
    )
    if not any(first.min() >= 0 and 0 < first.sum() <= 1.001 * end[0] for first, end in ends):
        return False
    return any(
        values.min() >= 0
        and np.count_nonzero(values[:-1]) >= _ENOUGH_ROWS
        and values[:-1].max() < 0.5 * values[-1]
        and np.isclose(values[:-1].sum(), values[-1], rtol=1e-6, atol=0)
        for values in _readings(cells, slice(None))
    )

"""Data that stays where it is, such as in a file, until some of its rows are asked for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from dunnock.data.arrays import as_numbers
from dunnock.graph.types import Array, ShapeError


class LazyRows:
    """Rows of an array or an HDF5 data set: all of them, or those `chosen`, each in `row_shape`.

    Indexing reads rows as an array, and `np.asarray` reads them all.
    """

    def __init__(
        self, source: Any, *, chosen: Array | None = None, row_shape: tuple[int, ...] | None = None
    ) -> None:
        self._source, self._chosen = source, chosen
        rows = len(source if chosen is None else chosen)
        self.shape = (rows, *(source.shape[1:] if row_shape is None else row_shape))
        self.dtype, self.ndim = np.dtype(source.dtype), len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Array:
        if isinstance(index, tuple):
            rows = self[index[0]]
            return rows[(slice(None),) * (rows.ndim == self.ndim) + index[1:]]
        index = index if self._chosen is None else self._chosen[index]
        if isinstance(self._source, np.ndarray | LazyRows) or _is_plain(index):
            rows = np.asarray(self._source[index])
        else:
            # HDF5 reads rows only in rising order, and each once.
            rising, places = np.unique(_numbers(index, len(self._source)), return_inverse=True)
            rows = self._source[rising][places]
        return rows.reshape(rows.shape[: rows.ndim - self._source.ndim + 1] + self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self[:], dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<LazyRows {self.dtype} data of shape {self.shape}>"


Stored = LazyRows  # Its name in the pickles of 0.1.0.


def _is_plain(index: Any) -> bool:
    return isinstance(index, int) or (isinstance(index, slice) and (index.step or 1) > 0)


def _numbers(index: Any, rows: int) -> Array:
    """An index as row numbers. The usual case avoids an `arange` over the whole data set."""
    usual = isinstance(index, np.ndarray) and index.dtype.kind == "i" and (index >= 0).all()
    return index if usual else np.arange(rows)[index]


def as_rows(value: Any, what: str) -> Array | LazyRows:
    """Like `as_numbers`, but data in an HDF5 file stays there."""
    if not isinstance(value, LazyRows):
        if not hasattr(value, "read_direct") or not value.shape:
            return as_numbers(value, what)
        value = LazyRows(value)
    if value.dtype.kind not in "biuf":
        raise ShapeError(f"Expected real numbers for {what}, got a data set of {value.dtype}.")
    return value

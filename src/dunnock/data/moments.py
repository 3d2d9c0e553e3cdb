"""The running mean and variance of each feature."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dunnock.data.lazy_rows import as_rows
from dunnock.data.ragged import Ragged, values_of
from dunnock.graph.types import Array, ShapeError

# A feature whose spread is below so many units in its last place varies only by rounding.
_CONSTANT_SPREAD = 8
_ELEMENTS_AT_ONCE = 2**20


class Moments:
    """The running `count`, `mean` and `std` of each feature, in float64.

    Data is an array, a `dn.Ragged` or a list of sequences, with the features on its last axis.
    """

    def __init__(self, data: Any = None) -> None:
        self.count = 0
        self.mean: Array = np.zeros(())
        self._squares: Array = np.zeros(())
        if data is not None:
            self.update(data)

    @property
    def std(self) -> Array:
        """Each feature's standard deviation, dividing by `count`."""
        return np.sqrt(self._squares / max(self.count, 1))

    def update(self, data: Any) -> None:
        """Take in more rows. If one is not finite, nothing changes."""
        listed = isinstance(data, list | tuple) and any(np.ndim(item) > 1 for item in data)
        values = as_rows(values_of(Ragged(data) if listed else data), "the data")
        features = values.shape[-1] if values.ndim > 1 else 0
        if not features or (self.count and features != len(self.mean)):
            wanted = f"{len(self.mean)} features" if self.count else "features"
            raise ShapeError(f"Expected data with rows of {wanted}, got shape {values.shape}.")

        count, mean, squares = self.count, self.mean, self._squares
        size = math.prod(values.shape[1:])
        rows = max(1, _ELEMENTS_AT_ONCE // max(size, 1))
        for start in range(0, len(values) if size else 0, rows):
            part = np.asarray(values[start : start + rows], float).reshape(-1, features)
            if not (finite := np.isfinite(part).all(0)).all():
                raise ValueError(f"Feature {np.argmin(finite)} has NaN or infinite values.")
            # Chan, Golub and LeVeque's merge, which never subtracts two large sums.
            centre = part[0] + (part - part[0]).mean(0)  # Exact for a constant feature.
            share = len(part) / (count + len(part))
            between = np.square(centre - mean) * (count * share)
            squares = squares + np.square(part - centre).sum(0) + between
            count, mean = count + len(part), mean + (centre - mean) * share
        self.count, self.mean, self._squares = count, mean, squares

    def scaling(self, dtype: Any = "float32") -> tuple[Array, Array]:
        """The `(offset, scale)` that give each feature zero mean and unit variance.

        A feature that varies by no more than the rounding of `dtype` is only centred.
        """
        if not self.count:
            raise ValueError("There are no rows to fit a scaling to.")
        return -self.mean, 1 / np.where(is_constant(self.mean, self.std, dtype), 1, self.std)

    def __repr__(self) -> str:
        return f"<Moments of {self.mean.size if self.count else 0} features, {self.count:,} rows>"


def is_constant(mean: Array, std: Array, dtype: Any) -> Array:
    """For each feature, whether it varies by no more than the rounding of `dtype`."""
    limits = np.finfo(dtype)
    return np.asarray(std <= np.maximum(_CONSTANT_SPREAD * limits.eps * abs(mean), limits.tiny))

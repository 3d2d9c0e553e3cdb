"""A batch of sequences of different lengths."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dunnock.graph.types import Array, ShapeError
from dunnock.runtime.arrays import as_numbers


class Ragged:
    """Sequences stored end to end, with no padding.

    It is made from a list of arrays of shape `(time, ...)`, or one array of shape
    `(batch, time, ...)`. An integer index gives one sequence; a slice, a mask or an array of
    indices gives another `Ragged`.
    """

    __slots__ = ("_lengths", "_starts", "_values")

    def __init__(self, sequences: Any) -> None:
        if isinstance(sequences, Ragged):
            values, lengths = sequences.values, sequences.lengths
        elif len(getattr(sequences, "shape", ())) > 1:
            array = as_numbers(sequences, "the sequences")
            batch, time, *step = array.shape
            values, lengths = array.reshape(batch * time, *step), np.full(batch, time)
        else:
            values, lengths = _join(sequences)
        self._set(values, lengths)

    @classmethod
    def from_values(cls, values: Any, lengths: Any) -> Ragged:
        """Sequences that are already end to end in `values`, which is not copied."""
        values, lengths = as_numbers(values, "the values"), as_numbers(lengths, "the lengths")
        steps = len(values) if values.ndim else -1
        whole = (
            lengths.ndim == 1 and ((lengths >= 0) & (lengths <= steps) & (lengths % 1 == 0)).all()
        )
        if not whole or lengths.sum() != steps:
            raise ShapeError(
                f"The lengths must be whole numbers that add up to the rows of the values, which "
                f"have shape {values.shape}; got {lengths}."
            )
        return cls.__new__(cls)._set(values, lengths)

    def _set(self, values: Array, lengths: Array) -> Ragged:
        self._values, self._lengths = values, lengths.astype(np.int64)
        self._lengths.flags.writeable = False
        self._starts = self._lengths.cumsum() - self._lengths
        return self

    @property
    def values(self) -> Array:
        """Every step of every sequence, in order: shape `(steps, ...)`."""
        return self._values

    @property
    def lengths(self) -> Array:
        """The number of steps in each sequence."""
        return self._lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        starts, lengths = self._starts[index], self._lengths[index]
        if lengths.ndim == 0:
            return self._values[starts : starts + lengths]
        if isinstance(index, slice) and index.step in (None, 1) and len(starts):
            rows: Any = slice(starts[0], starts[-1] + lengths[-1])
        else:
            rows = np.arange(lengths.sum()) + np.repeat(
                starts - (lengths.cumsum() - lengths), lengths
            )
        return Ragged.__new__(Ragged)._set(self._values[rows], lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged.from_values, (self._values, self._lengths)

    def __repr__(self) -> str:
        step = f"{self._values.dtype}{list(self._values.shape[1:])}"
        return f"Ragged({len(self)} sequences, {len(self._values)} steps of {step})"


def _join(sequences: Any) -> tuple[Array, Array]:
    if not isinstance(sequences, Iterable) or isinstance(sequences, dict | str):
        raise ShapeError(f"Expected a list of sequences, got {type(sequences).__name__}.")
    arrays = [as_numbers(sequence, f"sequence {n}") for n, sequence in enumerate(sequences)]
    # An empty list says nothing about the shape or the type of a step.
    present = [array for array in arrays if array.shape[:1] != (0,)]
    present = present or [max(arrays, key=np.ndim, default=np.zeros(0))]
    for number, array in enumerate(arrays):
        if array.ndim == 0:
            raise ShapeError(f"Sequence {number} is one number. Put a single sequence in a list.")
        if len(array) and array.shape[1:] != present[0].shape[1:]:
            raise ShapeError(
                f"The steps of sequence {number} have shape {array.shape[1:]}, but those before "
                f"it have {present[0].shape[1:]}. Time is the first axis of each sequence."
            )
    return np.concatenate(present), np.array([len(array) for array in arrays])

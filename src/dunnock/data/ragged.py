"""A batch of sequences of different lengths."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dunnock.data.arrays import as_numbers
from dunnock.graph.batch import ranges
from dunnock.graph.types import Array, ShapeError
from dunnock.system.resources import LARGE_BYTES, require_memory


class EndToEnd(NamedTuple):
    """Values and lengths that are known to agree, which `Ragged` takes without checking."""

    values: Array
    lengths: Array


class Ragged:
    """Sequences stored end to end, with no padding.

    It is made from a list of arrays of shape `(time, ...)`, or one array of shape
    `(batch, time, ...)`. An integer index gives one sequence; a slice, a mask or an array of
    indices gives another `Ragged`.
    """

    __slots__ = ("_lengths", "_starts", "_values")

    def __init__(self, sequences: Any) -> None:
        if isinstance(sequences, (EndToEnd, Ragged)):
            self._set(sequences.values, sequences.lengths)
        else:
            pieces, lengths, _ = _checked(sequences)
            self._set(_end_to_end(pieces), lengths)

    @classmethod
    def from_values(cls, values: Any, lengths: Any) -> Ragged:
        """Sequences that are already end to end in `values`, which is not copied."""
        values, lengths = as_numbers(values, "the values"), as_numbers(lengths, "the lengths")
        steps = len(values) if values.ndim else -1
        whole = (
            lengths.ndim == 1 and ((lengths >= 0) & (lengths <= steps) & (lengths % 1 == 0)).all()
        )
        if not whole or lengths.astype(np.int64).sum() != steps:
            raise ShapeError(
                f"The lengths must be whole numbers that add up to the rows of the values, which "
                f"have shape {values.shape}; got {lengths}."
            )
        return cls(EndToEnd(values, lengths))

    def _set(self, values: Array, lengths: Array) -> None:
        # Generated code trusts these two to agree. Others get only views, so that reshaping one in
        # place changes nothing here.
        self._values, self._lengths = values.view(), lengths.astype(np.int64)
        self._lengths.setflags(write=False)
        self._starts: Array | None = None

    @property
    def values(self) -> Array:
        """Every step of every sequence, in order: shape `(steps, ...)`."""
        return self._values.view()

    @property
    def lengths(self) -> Array:
        """The number of steps in each sequence."""
        return self._lengths.view()

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if self._starts is None:
            self._starts = self._lengths.cumsum() - self._lengths
        starts, lengths = self._starts[index], self._lengths[index]
        if lengths.ndim == 0:
            return self._values[starts : starts + lengths]
        if isinstance(index, slice) and index.step in (None, 1) and len(starts):
            rows: Any = slice(starts[0], starts[-1] + lengths[-1])
        else:
            rows = ranges(starts, starts + lengths)
        return Ragged(EndToEnd(self._values[rows], lengths))

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged.from_values, (self.values, self.lengths)

    def __repr__(self) -> str:
        step = f"{self._values.dtype}{list(self._values.shape[1:])}"
        return f"Ragged({len(self)} sequences, {self._lengths.sum()} steps of {step})"


class _Unjoined(Ragged):
    """A large batch whose sequences are concatenated only when some are read."""

    __slots__ = ("_pieces", "empty")

    def __init__(self, pieces: Any, lengths: Array, empty: Array) -> None:
        self._pieces, self.empty = pieces, empty
        self._set(empty, lengths)

    @property
    def values(self) -> Array:
        return _end_to_end(self._pieces)

    def __getitem__(self, index: Any) -> Any:
        lengths = self._lengths[index]
        if lengths.ndim == 0:
            return self._pieces[index].view()
        # Whichever are chosen, their steps have the shape and the type of all.
        values = _end_to_end(self._pieces[index]) if lengths.any() else self._values
        return Ragged(EndToEnd(values.astype(self._values.dtype, copy=False), lengths))

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self._pieces,)


def as_sequences(sequences: Any) -> Ragged:
    """Like `Ragged(sequences)`, but a large data set is not copied until its `values` are read."""
    if isinstance(sequences, Ragged):
        return sequences
    pieces, lengths, size = _checked(sequences)
    if size < LARGE_BYTES or (isinstance(pieces, np.ndarray) and pieces.flags.c_contiguous):
        return Ragged(EndToEnd(_end_to_end(pieces), lengths))
    if isinstance(pieces, np.ndarray):
        return _Unjoined(pieces.view(), lengths, _end_to_end(pieces[:0]))
    empty = np.concatenate([piece[:0] for piece in pieces if len(piece)])
    return _Unjoined(np.fromiter(map(np.ndarray.view, pieces), object, len(pieces)), lengths, empty)


def values_of(data: Any) -> Any:
    """The steps of a `Ragged`, end to end, or else `data` itself."""
    return data.values if isinstance(data, Ragged) else data


def no_steps(sequences: Ragged) -> Array:
    """An empty array with the shape and the type of their steps, at no cost."""
    return sequences.empty if isinstance(sequences, _Unjoined) else sequences.values[:0]


def _end_to_end(pieces: Any) -> Array:
    if isinstance(pieces, np.ndarray) and pieces.ndim > 1:
        batch, time, *step = pieces.shape
        require_memory(0 if pieces.flags.c_contiguous else pieces.nbytes)
        return pieces.reshape(batch * time, *step)
    # An empty list says nothing about the shape or the type of a step.
    present = [array for array in pieces if len(array)]
    require_memory(sum([array.nbytes for array in present]))
    return np.concatenate(present or [max(pieces, key=np.ndim, default=np.zeros(0))])


def _checked(sequences: Any) -> tuple[Any, Array, int]:
    """Check that the steps' shapes agree. Gives the array or arrays, their lengths and bytes."""
    if len(getattr(sequences, "shape", ())) > 1:
        array = as_numbers(sequences, "the sequences")
        return array, np.full(*array.shape[:2]), array.nbytes
    if not isinstance(sequences, Iterable) or isinstance(sequences, dict | str):
        raise ShapeError(f"Expected a list of sequences, got {type(sequences).__name__}.")
    arrays = [as_numbers(sequence, f"sequence {n}") for n, sequence in enumerate(sequences)]
    step = next((array.shape[1:] for array in arrays if array.shape[:1] != (0,)), ())
    size = 0
    for number, array in enumerate(arrays):
        if array.ndim == 0:
            raise ShapeError(f"Sequence {number} is one number. Put a single sequence in a list.")
        if len(array) and array.shape[1:] != step:
            raise ShapeError(
                f"The steps of sequence {number} have shape {array.shape[1:]}, but those before "
                f"it have {step}. Time is the first axis of each sequence."
            )
        size += array.nbytes
    return arrays, np.array([len(array) for array in arrays]), size

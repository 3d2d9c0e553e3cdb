"""From a caller's data to the arrays and the batch that an executable takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dunnock.data.arrays import as_numbers, cast
from dunnock.data.lazy_rows import LazyRows, as_rows
from dunnock.data.ragged import Ragged, as_sequences, no_steps, values_of
from dunnock.graph.batch import Batch
from dunnock.graph.types import ITEM_BYTES, Array, ShapeError, Steps, Type
from dunnock.ops.control import SampleError
from dunnock.system.resources import require_memory

Data = Array | Ragged | LazyRows


class Shared(NamedTuple):
    """An input or a target that belongs to the whole batch, such as a PINN's boundary points.

    It may have any number of rows, and `fit` gives all of them to every step.
    """

    array: Any


@dataclass(frozen=True)
class Field:
    """One argument: what messages call it, and the type that the traced code gives it."""

    name: str
    type: Type

    @classmethod
    def like(cls, name: str, type: Type) -> Field:
        """A field of a value's type. A sequence gets its own layout, to be checked at a call."""
        if isinstance(type.rows, Steps):
            return cls(name, type.with_shape((Steps(name), *type.row_shape)))
        return cls(name, type)

    def read(self, value: Any) -> Data:
        """`value` as an array or as sequences, with its shape checked and its type as it came."""
        rows, expected = self.type.rows, self.type.row_shape
        if isinstance(value, Shared):
            raise ShapeError(f"Only predicting and training take dn.Shared, as {self.name} is.")
        if isinstance(rows, Steps):
            sequences = as_sequences(value)
            steps = no_steps(sequences)
            if steps.ndim == 1 and not sequences.lengths.any():
                return Ragged.from_values(steps.reshape(0, *expected), sequences.lengths)
            if steps.shape[1:] != expected:
                raise ShapeError(
                    f"Expected steps of shape {expected} for {self.name}, got {steps.shape[1:]}. "
                    f"Pass a list of sequences, each of shape {_format_shape('time', *expected)}."
                )
            return sequences
        if isinstance(value, Ragged):
            raise ShapeError(
                f"Got sequences for {self.name}, which was not declared as a sequence."
            )
        array = as_rows(value, self.name)
        if rows and array.shape == (0,):
            return np.asarray(array).reshape(0, *expected)
        if array.shape[bool(rows) :] != expected or array.ndim != len(self.type.shape):
            wanted = _format_shape("batch", *expected) if rows else expected
            hint = " A single sample needs a batch axis." if array.shape == expected else ""
            raise ShapeError(f"Expected shape {wanted} for {self.name}, got {array.shape}.{hint}")
        return array


class OneSequence(Field):
    """A batch of one sequence, passed as a plain array of its steps. Results come back so too."""

    def steps(self, value: Any) -> Array:
        if isinstance(value, Ragged) and len(value) == 1:  # It has been read already.
            value = value.values
        array, expected = as_numbers(value, self.name), self.type.row_shape
        if array.shape == (0,):
            return array.reshape(0, *expected)
        if array.shape[1:] != expected or not array.ndim:
            wanted = _format_shape("steps", *expected)
            raise ShapeError(f"Expected shape {wanted} for {self.name}, got {array.shape}.")
        return array

    def read(self, value: Any) -> Data:
        steps = self.steps(value)
        return Ragged.from_values(steps, [len(steps)])


class _InOrder(np.ndarray):
    """An array whose axes are known to be in the model's order. Its batches keep the class."""


@dataclass(frozen=True)
class Reordered(Field):
    """An input whose axes came from a file in another order. An array that fits both is refused."""

    order: tuple[int, ...]  # The file's axis for each of ours.
    declared: tuple[int, ...]  # The file's extents, with 0 for an open one.

    def read(self, value: Any) -> Data:
        data = super().read(value)
        shape = () if isinstance(value, _InOrder | LazyRows) else getattr(value, "shape", ())
        if len(shape) == len(self.order):
            fits = all(extent in (0, n) for extent, n in zip(self.declared, shape, strict=True))
            if fits and any(shape[a] > 1 for a, source in enumerate(self.order) if a != source):
                raise ShapeError(
                    f"The shape {tuple(shape)} of {self.name} fits both the model's order of axes "
                    f"and that of the file that it came from. Pass a list of samples: `list(x)`, "
                    f"or `list(x.transpose{self.order})` if x is as the file takes it."
                )
        return data.view(_InOrder) if isinstance(data, np.ndarray) else data

    @classmethod
    def of(cls, field: Field, order: tuple[int, ...], declared: tuple[int, ...]) -> Field:
        """`field` itself, if no array of its shape could fit the file's."""
        rows = (0, 0) if isinstance(field.type.rows, Steps) else (0,)
        own = (*rows, *field.type.row_shape)
        pairs = zip(own, declared, strict=False)
        if len(own) == len(declared) and all(a == b or 0 in (a, b) for a, b in pairs):
            return cls(field.name, field.type, order, declared)
        return field


def _format_shape(*extents: object) -> str:
    return f"({extents[0]},)" if len(extents) == 1 else f"({', '.join(map(str, extents))})"


def count_samples(fields: Sequence[Field], data: Sequence[Data]) -> int:
    counts = {f.name: len(x) for f, x in zip(fields, data, strict=True) if f.type.rows}
    if len(set(counts.values())) > 1:
        found = " but ".join(f"{count} in {name}" for name, count in counts.items())
        raise ShapeError(f"The numbers of samples differ: {found}.")
    return next(iter(counts.values()), 0)


def batch_of(fields: Sequence[Field], data: Sequence[Data], first: int = 0) -> Batch:
    lengths = {
        str(field.type.rows.source): x.lengths
        for field, x in zip(fields, data, strict=True)
        if isinstance(field.type.rows, Steps) and isinstance(x, Ragged)
    }
    return Batch(count_samples(fields, data), lengths, first)


def feed(
    fields: Sequence[Field], values: Sequence[Any], first: int = 0
) -> tuple[Batch, list[Array]]:
    data = [field.read(value) for field, value in zip(fields, values, strict=True)]
    batch = batch_of(fields, data, first)
    arrays = []
    for field, x in zip(fields, data, strict=True):
        try:
            arrays.append(cast(np.asarray(values_of(x)), field.type.dtype, field.name))
        except SampleError as error:
            rows, row = field.type.rows, error.sample
            sample = None if not rows or row is None else first + int(batch.owners(rows)[row])
            raise SampleError(error.cause, sample) from None
    return batch, arrays


def require_lengths(field: Field, layout: Steps, batch: Batch) -> None:
    """Raise unless the field's sequences are as long as those that they are combined with."""
    assert isinstance(field.type.rows, Steps)
    given, needed = batch.lengths(field.type.rows), batch.lengths(layout)
    if given.tobytes() != needed.tobytes():
        sample = int(np.argmax(given != needed))
        cause = (
            f"Expected {needed[sample]} steps in {field.name}, one for each step it is paired with"
        )
        raise SampleError(f"{cause}, but got {given[sample]}", batch.first + sample)


def bytes_of(types: Iterable[Type], batch: Batch) -> int:
    return sum(math.prod(batch.shape(type.shape)) * ITEM_BYTES[type.dtype] for type in types)


def concatenated(
    parts: Iterable[Sequence[Data]], types: Sequence[Type], batch: Batch
) -> list[Array]:
    """The outputs for a whole batch, from those for its parts, each dropped once it is copied."""
    require_memory(bytes_of(types, batch))
    outputs = [np.empty(batch.shape(type.shape), type.dtype) for type in types]
    filled = [0] * len(types)
    for part in parts:
        for number, (type, y) in enumerate(zip(types, part, strict=True)):
            values, start = values_of(y), filled[number]
            filled[number] += len(values) if type.rows else 0
            outputs[number][slice(start, filled[number]) if type.rows else ...] = values
    return outputs

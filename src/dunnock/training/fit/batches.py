"""Where `fit` gets its batches: from arrays, or from a loader."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.data.arrays import is_usable
from dunnock.data.fields import Data, Field, count_samples
from dunnock.data.lazy_rows import LazyRows
from dunnock.data.ragged import Ragged
from dunnock.graph.types import Array, positive
from dunnock.ops.control import LocatedError
from dunnock.training.examples import Nesting
from dunnock.training.fit.loaders import Arguments, Loader, as_arguments, loader_for_validation
from dunnock.training.problem import Problem

# Batches, each with its samples' numbers in the data set, or its own number in a loader.
Epoch = Generator[tuple[Arguments, Array | int], None, None]

# With similar lengths, this many batches' worth of shuffled samples are sorted together.
_SORTED_BATCHES = 32


def renumbered(error: LocatedError, place: Array | int) -> Exception:
    """An error in a batch, given its samples' numbers in the data or its own in a loader."""
    if isinstance(place, int):
        error.add_note(f"In batch {place} of the loader, counting from 0.")
    elif error.sample is not None:
        return type(error)(error.cause, int(place[error.sample]), error.step)
    return error


class Dataset:
    """Examples that are checked once, and are neither copied nor cast until a batch is taken."""

    def __init__(self, problem: Problem, x: Any, y: Any, sample_weight: Any) -> None:
        self._problem = problem
        self._signature, values = problem.reader.describe(x, y, sample_weight, {})
        self._data = self._signature.read(values)
        self.size = count_samples(self._signature.fields, self._data)
        self.lengths = next((x.lengths for x in self._data if isinstance(x, Ragged)), None)
        only_target = self._signature.arrangement == Nesting((None,), False, (), False)
        self._shared = [n for n, (field, _) in enumerate(self.columns) if not field.type.rows]
        self._batched = [x for field, x in self.columns if field.type.rows]
        self._plain = (
            only_target and not self._shared and not problem.model.internals.blueprint.inputs
        )

    @property
    def columns(self) -> list[tuple[Field, Data]]:
        return list(zip(self._signature.fields, self._data, strict=True))

    def take(self, indices: Any) -> Arguments:
        # `take` is the quicker, but first copies the whole of a strided or unaligned array.
        parts = [
            x.take(indices, 0) if type(x) is np.ndarray and is_usable(x) else x[indices]
            for x in self._batched
        ]
        return (parts[0], parts[1], None) if self._plain else self._with_shared(parts)

    def _with_shared(self, parts: list[Any]) -> Arguments:
        for place in self._shared:
            parts.insert(place, self._data[place])
        return self._problem.reader.arguments(self._signature, parts)

    def take_share(self, indices: Array) -> Arguments:
        """This rank's part of a batch."""
        group = self._problem.group
        if group.size > 1:
            lengths = None if self.lengths is None else self.lengths[indices]
            indices = indices[group.share(len(indices), lengths)]
        return self.take(indices)

    def view(self, indices: Array) -> Arguments:
        """Like `take`, but arrays aren't copied, since they may be larger than memory."""
        parts = [
            x[indices] if isinstance(x, Ragged) else LazyRows(x, chosen=indices)
            for x in self._batched
        ]
        return self._with_shared(parts)

    def split(self, fraction: float, rng: np.random.Generator) -> tuple[Array, Array]:
        """The indices to train on, and those to validate on."""
        held = round(self.size * fraction) if 0 < fraction < 1 else 0
        if not 0 < held < self.size:
            raise ValueError(
                f"A validation fraction of {fraction} can't split {self.size} samples in two. "
                "It must be between 0 and 1, and leave a sample on each side."
            )
        order = rng.permutation(self.size)
        return np.sort(order[held:]), np.sort(order[:held])


@dataclass(frozen=True)
class FromArrays:
    dataset: Dataset
    indices: Array
    batch_size: int
    shuffle: bool
    similar_lengths: bool

    @property
    def count(self) -> int:
        return -(-len(self.indices) // self.batch_size)

    def epoch(self, rng: np.random.Generator, done: int) -> Epoch:
        """The batches after the first `done`."""
        order = rng.permutation(self.indices) if self.shuffle else self.indices
        starts: Sequence[int] = range(0, len(order), self.batch_size)
        if self.similar_lengths:
            assert self.dataset.lengths is not None
            pool = np.arange(len(order)) // (_SORTED_BATCHES * self.batch_size)
            order = order[np.lexsort((self.dataset.lengths[order], pool))]
            starts = rng.permutation(starts).tolist() if self.shuffle else starts
        for start in starts[done:]:
            chosen = order[start : start + self.batch_size]
            yield self.dataset.take_share(chosen), chosen


@dataclass(frozen=True)
class FromLoader:
    problem: Problem
    loader: Loader

    @property
    def count(self) -> int | None:
        return self.loader.count

    def epoch(self, rng: np.random.Generator, done: int) -> Epoch:
        for number, arguments in enumerate(self.loader.batches(rng, done), done):
            if self.problem.group.size > 1:
                dataset = Dataset(self.problem, *arguments)
                self.problem.group.require_same_data(dataset.size)
                arguments = dataset.take_share(np.arange(dataset.size))
            yield arguments, number


@dataclass(frozen=True)
class HeldOut:
    """Data to evaluate on. If it was split off, `samples` are its numbers in the whole."""

    data: Arguments | Loader
    seed: int
    samples: Array | None = None

    def evaluated(
        self, evaluate: Callable[[Iterable[Arguments]], dict[str, float]]
    ) -> dict[str, float]:
        place: Array | int | None = self.samples

        def numbered(loader: Loader) -> Iterator[Arguments]:
            nonlocal place
            # A fixed seed gives a function the same validation batches at every epoch.
            for number, batch in enumerate(loader.batches(np.random.default_rng([self.seed, 4]))):
                place = number
                yield batch

        try:
            return evaluate(numbered(self.data) if isinstance(self.data, Loader) else [self.data])
        except LocatedError as error:
            raise error if place is None else renumbered(error, place) from None


def held_out(problem: Problem, validation: Any, seed: int) -> HeldOut | None:
    """The validation data, unless there is none or it is a fraction."""
    if validation is None or isinstance(validation, numbers.Real):
        return None
    if loader := loader_for_validation(problem, validation):
        return HeldOut(loader, seed)
    arguments = as_arguments(validation, "Validation data, unless it is a loader,")
    Dataset(problem, *arguments)  # Check it now, and not after the first epoch.
    return HeldOut(arguments, seed)


def from_arrays(
    problem: Problem,
    given: Arguments,
    fraction: Any,
    batch_size: int,
    shuffle: bool,
    similar_lengths: bool,
    seed: int,
) -> tuple[FromArrays, HeldOut | None]:
    """The training batches, and any `fraction` of the samples that is held out."""
    dataset, held = Dataset(problem, *given), None
    problem.group.require_same_data(dataset.size)
    if not dataset.size:
        raise ValueError("There are no samples to train on.")
    if similar_lengths and dataset.lengths is None:
        raise ValueError("similar_lengths needs sequences, and this model has none.")
    indices = np.arange(dataset.size)
    if fraction:
        indices, others = dataset.split(fraction, np.random.default_rng([seed, 1]))
        held = HeldOut(dataset.view(others), seed, others)
    batch_size = positive(batch_size, "The batch size")
    return FromArrays(dataset, indices, batch_size, shuffle, similar_lengths), held

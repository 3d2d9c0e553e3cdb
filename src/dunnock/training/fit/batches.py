"""Where `fit` gets its batches: from arrays, or from a function of the user's."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.data.arrays import is_usable
from dunnock.data.fields import count_samples
from dunnock.data.lazy_rows import LazyRows
from dunnock.data.ragged import Ragged
from dunnock.graph.types import Array, positive
from dunnock.training.problem import Problem

Arguments = tuple[Any, Any, Any]  # x, y and the sample weights.

# With similar lengths, this many batches' worth of shuffled samples are sorted together.
_SORTED_BATCHES = 32


def as_arguments(given: Any, what: str) -> Arguments:
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise ValueError(
            f"{what} is (x, y) or (x, y, sample_weight), not a {type(given).__name__}."
        )
    return given[0], given[1], given[2] if len(given) == 3 else None


class Dataset:
    """Examples that are checked once, and are neither copied nor cast until a batch is taken."""

    def __init__(self, problem: Problem, x: Any, y: Any, sample_weight: Any) -> None:
        self._problem = problem
        self._signature, values = problem.describe(x, y, sample_weight, {})
        self._data = self._signature.read(values)
        self.size = count_samples(self._signature.fields, self._data)
        self.lengths = next((x.lengths for x in self._data if isinstance(x, Ragged)), None)
        self._plain = (
            len(self._data) == 2 and not isinstance(x, dict) and not isinstance(y, dict | None)
        )

    def take(self, indices: Any) -> Arguments:
        # `take` is the quicker, but first copies the whole of a strided or unaligned array.
        parts = [
            x.take(indices, 0) if type(x) is np.ndarray and is_usable(x) else x[indices]
            for x in self._data
        ]
        if self._plain:
            return parts[0], parts[1], None
        return self._problem.arguments(self._signature, parts)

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
            x[indices] if isinstance(x, Ragged) else LazyRows(x, chosen=indices) for x in self._data
        ]
        return self._problem.arguments(self._signature, parts)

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
    def count(self) -> int | None:
        return -(-len(self.indices) // self.batch_size)

    def epoch(
        self, rng: np.random.Generator, done: int
    ) -> Iterator[tuple[Arguments, Array | None]]:
        """The batches after the first `done`, each with its samples' numbers in the data set."""
        order = rng.permutation(self.indices) if self.shuffle else self.indices
        starts: Sequence[int] = range(0, len(order), self.batch_size)
        if self.similar_lengths:
            if self.dataset.lengths is None:
                raise ValueError("similar_lengths needs sequences, and this model has none.")
            pool = np.arange(len(order)) // (_SORTED_BATCHES * self.batch_size)
            order = order[np.lexsort((self.dataset.lengths[order], pool))]
            starts = rng.permutation(starts).tolist() if self.shuffle else starts
        for start in starts[done:]:
            chosen = order[start : start + self.batch_size]
            yield self.dataset.take_share(chosen), chosen


@dataclass(frozen=True)
class FromFunction:
    problem: Problem
    function: Callable[[np.random.Generator], Iterable[Any]]
    count = None

    def epoch(
        self, rng: np.random.Generator, done: int
    ) -> Iterator[tuple[Arguments, Array | None]]:
        for batch in itertools.islice(self.function(rng), done, None):
            arguments = as_arguments(batch, "A batch")
            if self.problem.group.size > 1:
                dataset = Dataset(self.problem, *arguments)
                self.problem.group.require_same_data(dataset.size)
                arguments = dataset.take_share(np.arange(dataset.size))
            yield arguments, None


def sources(
    problem: Problem,
    given: Arguments,
    validation: Any,
    batch_size: int,
    shuffle: bool,
    similar_lengths: bool,
) -> tuple[FromArrays | FromFunction, Arguments | None]:
    """The training batches, and the validation data."""
    is_fraction = isinstance(validation, numbers.Real)
    held = (
        None if is_fraction or validation is None else as_arguments(validation, "Validation data")
    )
    if held is not None:
        Dataset(problem, *held)  # A mistake in it shouldn't wait for the end of an epoch.
    if callable(given[0]):
        if (is_fraction and validation) or given[1] is not None or given[2] is not None:
            raise ValueError(
                "When x is a function, it yields the targets, and validation is a pair."
            )
        return FromFunction(problem, given[0]), held

    dataset = Dataset(problem, *given)
    problem.group.require_same_data(dataset.size)
    if not dataset.size:
        raise ValueError("There are no samples to train on.")
    indices = np.arange(dataset.size)
    if is_fraction and validation:
        indices, others = dataset.split(validation, np.random.default_rng([problem.model.seed, 1]))
        held = dataset.view(others)
    batch_size = positive(batch_size, "The batch size")
    return FromArrays(dataset, indices, batch_size, shuffle, similar_lengths), held

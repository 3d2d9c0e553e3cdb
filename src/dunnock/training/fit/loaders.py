"""Data that comes in batches: from a loader, or from a function of a random generator."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.data.ragged import Ragged
from dunnock.training.problem import Problem

Arguments = tuple[Any, Any, Any]  # x, y and the sample weights.


def as_arguments(given: Any, what: str) -> Arguments:
    if not isinstance(given, tuple | list) or len(given) not in (1, 2, 3):
        raise ValueError(
            f"{what} is (x, y) or (x, y, sample_weight), not a {type(given).__name__}."
        )
    x, y, sample_weight = list(given) + [None] * (3 - len(given))
    return x, y, sample_weight


@dataclass(frozen=True)
class Loader:
    source: Any

    @property
    def count(self) -> int | None:
        """The number of batches, if the source knows it."""
        with contextlib.suppress(TypeError):  # PyTorch's has `__len__` even where it doesn't.
            return len(self.source) if isinstance(self.source, Sized) else None
        return None

    def batches(self, rng: np.random.Generator, done: int = 0) -> Iterator[Arguments]:
        batches = self.source if isinstance(self.source, Iterable) else self.source(rng)
        return (as_arguments(each, "A batch") for each in itertools.islice(batches, done, None))

    def require_repeatable(self, what: str) -> None:
        if isinstance(self.source, Iterator):
            raise ValueError(
                f"{what} is an iterator, which one epoch would use up. Pass a list, a loader, or a "
                "function that makes the batches: lambda rng: batches()."
            )


def loader_for_inputs(problem: Problem, x: Any, y: Any, sample_weight: Any) -> Loader | None:
    """The loader that `x` is, unless it is the model's inputs."""
    alone = y is None and sample_weight is None
    if isinstance(x, Sequence):
        # Take a list of dicts for batches, so that its error message describes a batch.
        batched = _starts_with_a_batch(problem, x) or (len(x) > 0 and isinstance(x[0], Mapping))
        is_loader = alone and batched and not _is_input(problem, [x[0]])
    else:  # If targets are given, an iterable may be the sequences, and not a loader.
        takes_steps = problem.model.internals.blueprint.has_steps
        is_loader = callable(x) or (_is_stream(x) and (alone or not takes_steps))
    if alone and not is_loader and _is_data_set(x):
        raise ValueError("x gives (input, target) one sample at a time. Wrap it in a DataLoader.")
    if is_loader and not alone:
        raise ValueError("When x is a loader or a function, it yields the targets and the weights.")
    return Loader(x) if is_loader else None


def loader_for_validation(problem: Problem, given: Any) -> Loader | None:
    """The loader that `given` is, unless it is `(x, y)`."""
    if isinstance(given, Sequence):
        is_loader = _starts_with_a_batch(problem, given) and not _is_input(problem, given[0])
    else:
        is_loader = callable(given) or _is_stream(given)
    return Loader(given) if is_loader else None


def _is_stream(value: Any) -> bool:
    is_data = (
        isinstance(value, Mapping | Ragged)
        or hasattr(value, "__array__")
        or hasattr(value, "shape")
    )
    return isinstance(value, Iterable) and not is_data


def _is_data_set(value: Any) -> bool:
    """Whether it is like PyTorch's `Dataset`, which has only a length and items."""
    if isinstance(value, Iterable) or not hasattr(value, "__len__") or not len(value):
        return False
    return hasattr(value, "__getitem__") and isinstance(value[0], tuple)


def _starts_with_a_batch(problem: Problem, items: Sequence[Any]) -> bool:
    first = items[0] if len(items) else None
    return isinstance(first, tuple | list) and 0 < len(first) <= 3 and _is_input(problem, first[0])


def _is_input(problem: Problem, x: Any) -> bool:
    inference = problem.model.internals.inference
    try:
        for field, value in zip(*inference.described(x), strict=True):
            field.read(value)
    except ValueError:
        return False
    return True

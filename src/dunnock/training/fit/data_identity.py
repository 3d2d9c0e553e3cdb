"""Telling a run's data from other data, by checksums of the values as the model reads them."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.data.ragged import Ragged, values_of
from dunnock.training.fit.batches import Dataset, FromArrays, FromLoader, HeldOut
from dunnock.training.fit.loaders import Arguments, Loader
from dunnock.training.fit.run import AFRESH
from dunnock.training.problem import Problem

SAMPLES, _FIRST = "number of training samples", "first batch"
_FEW_SAMPLES, _ELEMENTS_AT_ONCE = 16, 2**20


class DataIdentity:
    """`found` has the data's size and checksums by name, and `batches` are those to train on.

    With `whole`, as for a checkpoint, it reads all the data. Otherwise it reads a few samples.
    """

    def __init__(
        self, problem: Problem, batches: FromArrays | FromLoader, held: HeldOut | None, whole: bool
    ) -> None:
        self._problem, self.batches, self._function = problem, batches, None
        self.found: dict[str, Any] = {}
        if isinstance(batches, FromArrays):
            self.found[SAMPLES] = len(batches.indices)
            self.found |= _of_samples("training", batches.dataset, whole)
        elif whole and not isinstance(batches.loader.source, Iterable):
            self._function = batches.loader
            self.batches = FromLoader(problem, Loader(self._noting_the_first))
        elif whole:
            self.found |= self._of_list("training", batches.loader)
        if held and held.samples is None and whole:
            if isinstance(held.data, Loader):
                self.found |= self._of_list("validation", held.data)
            else:
                self.found |= _of_samples("validation", Dataset(problem, *held.data), whole)

    def require_same(self, theirs: Mapping[str, Any]) -> None:
        """Raise if a checkpoint's checksums differ. One that either side lacks isn't compared."""
        for name, value in self.found.items():
            if theirs.get(name, value) != value:
                raise ValueError(
                    f"The checkpoint is from other data: the {name} is {theirs[name]} there, and "
                    f"{value} here. {AFRESH}"
                )
        if self._function and _FIRST in theirs:
            state, checksum = theirs[_FIRST]
            # A mismatch proves nothing unless the function is deterministic, so call it twice.
            if checksum != (ours := self._first_from(state)) and ours == self._first_from(state):
                raise ValueError(f"The checkpoint is from other data: x's batches differ. {AFRESH}")

    def _noting_the_first(self, rng: np.random.Generator) -> Iterator[Arguments]:
        assert self._function
        state = rng.bit_generator.state
        for batch in self._function.batches(rng):
            if _FIRST not in self.found:
                self.found[_FIRST] = [state, self._of_batch(batch)]
            yield batch

    def _first_from(self, state: Any) -> int:
        assert self._function
        rng = np.random.default_rng()
        rng.bit_generator.state = state
        return next(map(self._of_batch, self._function.batches(rng)), 0)

    def _of_batch(self, batch: Arguments) -> int:
        dataset = Dataset(self._problem, *batch)
        return _checksum(dataset, np.arange(dataset.size))

    def _of_list(self, kind: str, loader: Loader) -> dict[str, int]:
        """Only a list has a checksum: reading another loader might consume or reshuffle it."""
        if not isinstance(loader.source, Sequence):
            return {}
        batches = loader.batches(np.random.default_rng(0))
        return {f"checksum of the {kind} batches": sum(map(self._of_batch, batches)) % 2**32}


def _of_samples(kind: str, dataset: Dataset, whole: bool) -> dict[str, int]:
    few = np.linspace(0, dataset.size - 1, min(dataset.size, _FEW_SAMPLES)).astype(int)
    found = {f"checksum of some {kind} samples": _checksum(dataset, few)}
    if whole:
        found[f"checksum of the {kind} data"] = _checksum(dataset, np.arange(dataset.size))
    return found


def _checksum(dataset: Dataset, samples: np.ndarray) -> int:
    """A CRC of some samples, which doesn't depend on the order of the targets in their dict."""
    total = 0
    for field, data in dataset.columns:
        dtype = "<f4" if field.type.dtype.startswith("float") else "<f8"
        steps = max(int(data.lengths.max(initial=1)), 1) if isinstance(data, Ragged) else 1
        step, checksum = max(_ELEMENTS_AT_ONCE // (steps * field.type.row_size or 1), 1), 0
        parts = (data[samples[start : start + step]] for start in range(0, len(samples), step))
        for part in parts if field.type.rows else [data]:
            checksum = zlib.crc32(np.ascontiguousarray(values_of(part), dtype).data, checksum)
        lengths = data.lengths[samples] if isinstance(data, Ragged) else np.zeros(0)
        total ^= zlib.crc32(
            field.name.encode(errors="replace") + lengths.astype("<i8").tobytes(), checksum
        )
    return total

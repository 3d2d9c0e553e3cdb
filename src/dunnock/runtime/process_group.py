"""The process group: the processes that train one model together. By default, just this one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from dunnock.graph.batch import Batch, balanced_edges
from dunnock.graph.types import Array, Rows, Steps


class ProcessGroup:
    """A group of one. In a larger one, every rank must make the same calls in the same order."""

    rank, size = 0, 1

    def sharing_errors(self) -> AbstractContextManager[None]:
        """An error that one rank raises in here is raised on all."""
        return contextlib.nullcontext()

    def sharing_interrupts(self) -> AbstractContextManager[None]:
        """In here, Ctrl-C on any rank stops them all at the same place."""
        return contextlib.nullcontext()

    def all_gather(self, number: int) -> list[int]:
        """Each rank's number."""
        return [number]

    def all_gather_objects(self, value: Any) -> list[Any]:
        """Each rank's value, which can be anything that pickles."""
        return [value]

    def broadcast(self, make: Callable[[], Any]) -> Any:
        """What `make()` gives on rank 0, which alone calls it."""
        return make()

    def all_reduce(self, arrays: Sequence[Array], function: str) -> None:
        """Overwrite arrays of one type with their "add" or "maximum" over the ranks."""

    def any(self, condition: bool) -> bool:
        return any(self.all_gather(int(condition)))

    def offset(self, samples: int) -> int:
        """Where this rank's samples begin, among those of all the ranks in order."""
        return sum(self.all_gather(samples)[: self.rank])

    def share(self, samples: int, lengths: Array | None = None) -> slice:
        """This rank's part of some samples. Sequences are balanced by their `lengths`."""
        return slice(*balanced_edges(samples, self.size, lengths)[self.rank : self.rank + 2])

    def require_same(self, what: str, value: Any) -> None:
        for rank, other in enumerate(values := self.all_gather_objects(value)):
            if rank and other != values[0]:
                raise ValueError(f"Rank {rank} differs from rank 0 in {what}.")

    def require_same_data(self, samples: int) -> None:
        if len(set(counts := self.all_gather(samples))) > 1:
            raise ValueError(
                "fit and evaluate divide the data themselves, so each rank must pass all of it, "
                f"but the ranks have {counts} samples."
            )


SINGLE_PROCESS = ProcessGroup()


class DistributedBatch(Batch):
    """One rank's part of the batch that all the ranks' samples make, in order."""

    def __init__(self, own: Batch, group: ProcessGroup) -> None:
        super().__init__(own.samples, own.sources, own.first)
        self.group = group
        counts = group.all_gather(own.samples)
        self._joined = Batch.joined(
            counts, group.all_gather_objects(own.sources) if own.sources else []
        )
        self._earlier = self._joined.part(0, sum(counts[: group.rank]))

    @property
    def whole(self) -> Batch:
        return self._joined

    @property
    def samples_before(self) -> int:
        return self._earlier.samples

    def first_row(self, rows: Rows | int) -> int:
        return self._earlier.size(rows) if isinstance(rows, Steps) else super().first_row(rows)

    def all_reduced(self, partial: Array, function: str) -> Array:
        total = partial.copy()
        self.group.all_reduce([total], function)
        return total

    def confirm(self) -> None:
        self.group.all_gather(0)

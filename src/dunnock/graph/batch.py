"""The values of a graph's dynamic sizes in one call: the sample count and sequence lengths."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from dunnock.graph.pairs import Pairs
from dunnock.graph.types import MAXIMUM_LENGTH, Array, Rows, Samples, Shape, Steps


class Batch:
    """A number of samples, and the lengths of their sequences in each named input.

    If the batch is part of a larger one, `first` is the number of its first sample there.
    """

    row_zero = 0  # The index in the data set of the sample that `dn.arange` numbers 0.

    def __init__(
        self, samples: int, lengths: Mapping[str, Array] | None = None, first: int = 0
    ) -> None:
        self.samples, self.first = samples, first
        self.sources = lengths or {}
        self._totals: dict[Steps, int] = {}

    @classmethod
    def joined(cls, samples: Sequence[int], lengths: Sequence[Mapping[str, Array]]) -> Batch:
        names = lengths[0] if lengths else ()
        return cls(sum(samples), {n: np.concatenate([part[n] for part in lengths]) for n in names})

    @property
    def whole(self) -> Batch:
        """The batch that counts and sums are over, which may span several processes."""
        return self

    def all_reduced(self, partial: Array, function: str) -> Array:
        """The all-reduce ("add" or "maximum") of a partial result, over the whole batch."""
        return partial

    def confirm(self) -> None:
        """Raise if a check failed in another process."""

    def first_row(self, rows: Rows | int) -> int:
        return self.first - self.row_zero if isinstance(rows, Samples) else 0

    def on_its_own(self) -> Batch:
        """This batch with its rows numbered from 0, whatever data set it is a part of."""
        moved = copy.copy(self)
        moved.row_zero = self.first - self.samples_before
        return moved

    @property
    def samples_before(self) -> int:
        """How many of the whole batch's samples belong to earlier processes."""
        return 0

    def lengths(self, layout: Steps) -> Array:
        source = layout.source
        lengths = self.sources[source] if isinstance(source, str) else np.full(self.samples, source)
        # The upper bound prevents overflow, and `size` then reports the length as too great.
        return layout.length(lengths, lambda n: np.clip(n, 0, MAXIMUM_LENGTH + 1))

    def starts(self, layout: Steps) -> Array:
        """The row at which each sequence begins."""
        lengths = self.lengths(layout)
        return np.add.accumulate(lengths) - lengths

    def owners(self, rows: Rows) -> Array:
        """The sample to which each row belongs."""
        samples = np.arange(self.samples)
        return samples.repeat(self.lengths(rows)) if isinstance(rows, Steps) else samples

    def times(self, layout: Steps) -> Array:
        """The position of each row in its sequence."""
        return np.arange(self.size(layout)) - self.starts(layout).repeat(self.lengths(layout))

    def seen(self, pairs: Pairs) -> tuple[Array, Array, Array]:
        """For each query: its sample's first row of keys, and the range of times that it sees."""
        samples, queries, keys = np.arange(self.size(pairs.samples)), pairs.queries, pairs.keys
        if isinstance(queries, Steps):
            owners, times = self.owners(queries), self.times(queries)
        else:
            owners, times = samples.repeat(queries), np.tile(np.arange(queries), len(samples))
        if isinstance(keys, Steps):
            return self.starts(keys)[owners], *pairs.seen_by(times, self.lengths(keys)[owners])
        return owners * keys, *pairs.seen_by(times, keys)

    def pairs(self, pairs: Pairs) -> tuple[Array, Array, Array]:
        """For each pair: its query's row, its key's row, and its key's time."""
        firsts, starts, stops = self.seen(pairs)
        queries, times = np.arange(len(firsts)).repeat(stops - starts), ranges(starts, stops)
        return queries, firsts[queries] + times, times

    def size(self, extent: Rows | int) -> int:
        if isinstance(extent, Pairs):
            _, starts, stops = self.seen(extent)
            return int((stops - starts).sum())
        if not isinstance(extent, Steps):
            return extent if isinstance(extent, int) else self.samples
        total = self._totals.get(extent)
        if total is None:
            total = int(self.lengths(extent).sum())
            if total > MAXIMUM_LENGTH:
                raise ValueError(f"A batch holds at most {MAXIMUM_LENGTH} steps, not {total}.")
            self._totals[extent] = total
        return total

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return (self.size(shape[0]), *shape[1:]) if shape else ()

    def of_size(self, samples: int | None) -> Batch:
        """The batch of a loop's body, whose scans may be over a number of samples of their own."""
        return self if samples in (None, self.samples) else Batch(samples or 0)

    def part(self, start: int, stop: int) -> Batch:
        if (start, stop) == (0, self.samples):
            return self
        lengths = {name: whole[start:stop] for name, whole in self.sources.items()}
        return Batch(stop - start, lengths, self.first + start)


def ranges(starts: Array, stops: Array) -> Array:
    """The numbers from each start up to its stop, end to end."""
    counts = stops - starts
    return np.arange(counts.sum()) + (stops - counts.cumsum()).repeat(counts)


def balanced_edges(samples: int, parts: int, work: Array | None = None) -> list[int]:
    """Where to cut samples into parts of about equal `work`, which by default is one for each."""
    if work is None or parts == 1 or not work.any():
        return [samples * part // parts for part in range(parts + 1)]
    ends = work.cumsum()
    cuts = (ends - work / 2).searchsorted([ends[-1] * part / parts for part in range(1, parts)])
    return [0, *cuts.tolist(), samples]

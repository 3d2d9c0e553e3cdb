"""A function that the ranks of a group call together, as one call on their joined batch."""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from dunnock.data.fields import Data, count_samples, feed
from dunnock.data.ragged import Ragged
from dunnock.graph.node import Graph
from dunnock.graph.printing import format_graph
from dunnock.graph.types import FLOATS, ShapeError
from dunnock.runtime.function import Function
from dunnock.runtime.process_group import DistributedBatch, ProcessGroup
from dunnock.runtime.variant import Signature


class DistributedFunction(Function):
    """Results with rows are a rank's own, and all others are the same on every rank.

    Each rank passes its own samples or, if the function `divides`, all of them.
    """

    def __init__(self, *definition: Any, group: ProcessGroup, divides: bool) -> None:
        super().__init__(*definition)
        self._group, self._divides = group, divides
        self._lower = functools.partial(self._backend.lower, distributed=True)
        self._compile = functools.partial(self._backend.executable_for, distributed=True)
        self._compared: weakref.WeakSet[Graph] = weakref.WeakSet()

    def _call_in_python(self, *arguments: Any) -> Any:
        with self._group.sharing_errors():
            signature, data, total, offset = self._read_on_every_rank(arguments)
            return self._run(signature, data, 0, total, offset)

    def in_parts(self, *arguments: Any, samples: int | None = None) -> Iterator[Any]:
        signature, data, total, offset = self._read_on_every_rank(arguments)
        start = 0
        while True:
            size = samples or self._part_size(signature, data, start)
            if self._divides and not samples:
                size = min(self._group.all_gather(size)) * self._group.size
            stop = min(start + size, total)
            yield self._run(signature, data, start, stop, offset)
            if not self._group.any((start := stop) < total):
                return

    def _read_on_every_rank(
        self, arguments: Sequence[Any]
    ) -> tuple[Signature, list[Data], int, int]:
        """The signature, the data, its number of samples, and the number of the first."""
        signature, values = self.describe(*arguments)
        data = signature.read(values)
        if len(set(self._group.all_gather(_digest(signature)))) > 1:
            signature = self._agreed(signature, data)
            data = signature.read(values)
        total = count_samples(signature.fields, data)
        if self._divides:
            self._group.require_same_data(total)
        return signature, data, total, 0 if self._divides else self._group.offset(total)

    def _agreed(self, signature: Signature, data: Sequence[Data]) -> Signature:
        """An empty list has no dtype, so a rank with data decides, and floats beat integers."""
        rows = [
            int(x.lengths.sum()) if isinstance(x, Ragged) else len(x) if x.ndim else 0 for x in data
        ]
        pairs = zip(signature.fields, rows, strict=True)
        floats = sum(field.type.dtype in FLOATS for field, count in pairs if count)
        offers = self._group.all_gather_objects(
            ((sum(map(bool, rows)), floats, sum(rows)), signature)
        )
        for rank, (_, other) in enumerate(offers):
            if other.arrangement != signature.arrangement:
                ours, theirs = ([field.name for field in s.fields] for s in (signature, other))
                raise ShapeError(
                    f"Rank {self._group.rank} passes {ours}, and rank {rank} {theirs}."
                )
        return max(offers, key=lambda offer: offer[0])[1]

    def _run(
        self, signature: Signature, data: Sequence[Data], start: int, stop: int, offset: int
    ) -> Any:
        if self._divides:
            lengths = next((x.lengths[start:stop] for x in data if isinstance(x, Ragged)), None)
            own = self._group.share(stop - start, lengths)
            start, stop = start + own.start, start + own.stop
        part = signature.samples(data, start, stop)
        batch, arrays = feed(signature.fields, part, first=offset + start)
        batch = DistributedBatch(batch, self._group)
        variant = self.variant(signature, batch)
        if variant.graph not in self._compared:
            code = zlib.crc32(format_graph(variant.graph).encode(errors="replace"))
            self._group.require_same("its network, loss or optimizer", code)
            # A CPU and a GPU would combine their sums in different orders.
            self._group.require_same("its back end", type(self._backend).__name__)
            self._compared.add(variant.graph)
        return variant.run(batch, arrays)


@functools.lru_cache(maxsize=64)
def _digest(signature: Signature) -> int:
    return zlib.crc32(repr(signature).encode())

"""Where a program's buffers lie in one allocation, for batches of up to some size."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from dunnock.compiler.buffers import Buffer, Life, place
from dunnock.compiler.cuda.batch_tables import Shards, TimeSlots
from dunnock.compiler.cuda.indices import round_up
from dunnock.compiler.passes.lowered import Running
from dunnock.graph.types import Rows

_VECTOR_BYTES, _LINE_BYTES = 32, 256


def counted_rows(rows: Rows | None) -> Rows | None:
    """The batch's row type whose count determines, or bounds, that of `rows`."""
    if isinstance(rows, Running):
        return rows.layout.samples
    return counted_rows(rows.rows) if isinstance(rows, Shards) else rows


class Capacity(dict[Rows, int]):
    """The most rows of each type that a memory layout has room for."""

    def of(self, rows: Rows | None) -> int:
        if isinstance(rows, Shards):
            return rows.sharding.max_count(self.of(rows.rows))
        base = counted_rows(rows)
        return self[base] if base else 1

    def holds(self, sizes: Mapping[Rows, int], slack: int) -> bool:
        """Whether a batch fits, and fills at least 1 / `slack` of it. Time slots must be exact."""
        return all(
            size == self[rows]
            if isinstance(rows, TimeSlots)
            else size <= self[rows] <= slack * size
            for rows, size in sizes.items()
        )

    def bytes(self, buffer: Buffer) -> int:
        return max(self.of(buffer.type.rows), 1) * buffer.row_bytes


def end_to_end(
    buffers: Iterable[Buffer], capacity: Capacity, start: int = 0
) -> tuple[dict[Buffer, int], int]:
    """Offsets, and their end. The largest is last, so a copy can leave out its spare rows."""
    offsets = {}
    for buffer in sorted(buffers, key=capacity.bytes):
        size = capacity.bytes(buffer)
        offsets[buffer] = round_up(start, _LINE_BYTES if size > _LINE_BYTES else _VECTOR_BYTES)
        start = offsets[buffer] + size
    return offsets, round_up(start, _LINE_BYTES)


class MemoryLayout:
    """What is `sent` from the host comes first, then what is `returned`, and then the scratch.

    A staging buffer has the first two at the same offsets, so each takes one copy.
    """

    def __init__(
        self,
        capacity: Capacity,
        sent: Sequence[Buffer],
        returned: Sequence[Buffer],
        scratch: Mapping[Buffer, Life],
    ) -> None:
        self.capacity = capacity
        up, self.returned_start = end_to_end(sent, capacity)
        down, self.host_bytes = end_to_end(returned, capacity, self.returned_start)
        self.last_sent, self.last_returned = (next(reversed(each)) for each in (up, down))
        others, size = place(scratch, lambda buffer: round_up(capacity.bytes(buffer), _LINE_BYTES))
        self.offsets = up | down | {x: self.host_bytes + offset for x, offset in others.items()}
        self.bytes = self.host_bytes + size

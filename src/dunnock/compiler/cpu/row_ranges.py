"""How threads share a batch that has fewer samples than there are threads: by ranges of rows.

A step may read any other step of its sequence, so the threads meet after every task. They all see
one shard's buffers, and each has its own partial sums, which are merged as those of shards are.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from dunnock.compiler.buffers import Buffer, Home, Life, place
from dunnock.compiler.cpu.schedule import RowBlocks, Task
from dunnock.compiler.kernels import Access, Attention, Nest, Unique
from dunnock.compiler.llvm.builder import Pointer, Value
from dunnock.compiler.llvm.target import CACHE_LINE, odd_multiple
from dunnock.compiler.plan import Call, TimeLoop
from dunnock.graph.types import Rows, Steps

# Finding a row's owner pays once the row's work, times the number of threads, is this much.
LEAST_SCATTERED_WORK = 192
_IDS_AT_ONCE = 1024


class Sharing(enum.Enum):
    ROWS = "each thread takes a range of the rows"
    OWNERS = "each thread takes the rows that a scatter sends to its range of the result"
    HEADS = "each thread takes some of attention's heads"
    EVERY = "each thread clears its own partial sum"
    FIRST = "only the first thread works"


class Scatter(NamedTuple):
    """A call's access of `ids`, the `rows` that they name, and how many an id reaches."""

    ids: int
    rows: Rows
    reach: int


def sharing_of(task: Task) -> Sharing:
    if isinstance(task, RowBlocks):
        return Sharing.ROWS
    if isinstance(task, TimeLoop) or isinstance(task.kernel, Unique):
        return Sharing.FIRST
    if isinstance(task.kernel, Attention):
        return Sharing.HEADS
    steps = row_strides(task.kernel)
    if all(
        buffer.home is Home.PARTIAL or (buffer.type.rows and steps[store.access])
        for buffer, store in zip(task.written, task.kernel.stores, strict=True)
    ):
        return Sharing.ROWS if task.rows else Sharing.EVERY
    return Sharing.OWNERS if scatter_of(task) else Sharing.FIRST


def row_strides(nest: Nest) -> list[int]:
    """How far each access moves from one of the call's rows to the next."""
    return [
        sum(
            x.extent * stride for x, stride in zip(nest.axes, each.strides, strict=True) if x.scaled
        )
        for each in nest.accesses
    ]


def scatter_of(call: Call) -> Scatter | None:
    """The call as a scatter with one id for each row, if that is all that it shares among rows."""
    nest = call.kernel
    assert isinstance(nest, Nest)
    steps = row_strides(nest)
    shared = {store.access for store in nest.stores if not steps[store.access]}
    if len(shared) != 1:
        return None
    table, rows = nest.accesses[slot := shared.pop()], call.views[slot].buffer.type.rows
    if not table.lookup or not isinstance(rows, Steps):
        return None

    def span(access: Access) -> int:
        pairs = zip(nest.axes, access.strides, strict=True)
        return sum((axis.extent - 1) * abs(stride) for axis, stride in pairs)

    if span(nest.accesses[table.lookup.ids]):
        return None
    return Scatter(table.lookup.ids, rows, span(table) // table.lookup.stride + 1)


def rounds_of(task: Task) -> int:
    """Windows that overlap are added in two rounds, so that neighbouring ranges never meet."""
    scatter = sharing_of(task) is Sharing.OWNERS and isinstance(task, Call) and scatter_of(task)
    return 2 if scatter and scatter.reach > 1 else 1


def owned_runs(
    ids: Pointer, stride: int, count: Value, first: Value, height: Value
) -> Iterator[tuple[Value, Value]]:
    """The start and length of each run of rows whose ids lie in `height` rows from `first`.

    A branch on each id would often be mispredicted, so the runs' ends are listed without one.
    """
    code = count.code
    ends = code.allocate(code.word, _IDS_AT_ONCE + 2)
    for start in map(code.index, code.range(0, count, _IDS_AT_ONCE)):
        stop, found = (start + _IDS_AT_ONCE).at_most(count), code.variable(0)
        was_owned = code.variable(0)
        for row in map(code.index, code.range(start, stop)):
            target = ids[row * stride].convert(code.word.element).at_least(0)  # -1 is no row.
            is_owned = (target - first).within(height).convert(code.word.element)
            ends[found.load()] = row
            found.store(found.load() + (is_owned ^ was_owned.load()))
            was_owned.store(is_owned)
        ends[found.load()] = stop
        for run in code.range(0, found.load(), 2):
            yield ends[run], ends[run + 1] - ends[run]


def private_places(task: RowBlocks) -> tuple[dict[Buffer, int], int]:
    """Where a thread keeps one block of each private buffer, and the bytes that takes."""
    lives: dict[Buffer, Life] = {}
    for time, call in enumerate(task.calls):
        for buffer in (view.buffer for view in call.views if view.buffer in task.private):
            lives[buffer] = lives.get(buffer, (time, time))[0], time
    return place(lives, lambda buffer: odd_multiple(task.size * buffer.row_bytes, CACHE_LINE))

"""A program, and its frame: the table of addresses and sizes that its functions read."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dunnock.compiler.buffers import Buffer, Home, StridedView
from dunnock.compiler.cpu import row_ranges
from dunnock.compiler.cpu.memory import MemoryPlan, region_of
from dunnock.compiler.cpu.schedule import (
    Mode,
    RowBlocks,
    Schedule,
    Stage,
)
from dunnock.compiler.kernels import Kernel
from dunnock.compiler.llvm.builder import (
    BYTE,
    INT64,
    POINTER,
    STORED,
    FunctionBuilder,
    Index,
    Pointer,
    Value,
)
from dunnock.graph.lazy import cached_property
from dunnock.graph.types import Rows, Steps


class Word(enum.IntEnum):
    """The frame begins with these words. The addresses of the external buffers follow."""

    DISPATCH = 0  # void(pool, stage, frame, parts), which runs a stage's parts on threads.
    POOL = 1
    THREADS = 2
    SHARDS = 3
    SHARD_TABLE = 4  # Per shard: its partial results, then (first, count, scratch) by row type.
    SCRATCH = 5
    SEGMENT = 6  # The only segment to run, counting from 1, or 0 for all.
    COUNTERS = 7  # If timed: (ticks, rows) for each call, and then the clock as the run ends.
    SAMPLES = 8  # From here to WORK, only `batching.py` uses them. Exported code doesn't.
    ARENA = 9  # The memory that the shards' scratch is cut from.
    ARENA_BYTES = 10
    NEEDED_BYTES = 11  # Written when the arena is too small, so that the caller can enlarge it.
    SHARD_WORK = 12  # What another shard costs, in units of work.
    WORK = 13  # The estimated work of this call.
    VERSIONS = 14  # Of the weights: their sum at the last prologue, their count, their addresses.
    INTERRUPTS = 15  # Two functions: one takes a pending Ctrl-C, and one puts it back.
    BY_ROWS = 16  # Whether the threads share one shard, as `row_ranges.py` describes.
    ROUND = 17  # If so: which round of a stage's tasks they are in.
    FUNCTIONS = 18  # A table: the address of each `Entry`, and then those of the kernels.
    EXTERNAL = 19


class Entry(enum.IntEnum):
    """The functions of a hosted program that the runtime calls, each as `function(frame)`."""

    MEASURE = 0
    PREPARE = 1
    RUN = 2


@dataclass(frozen=True)
class Program:
    schedule: Schedule
    memory: MemoryPlan
    row_types: Sequence[Rows]
    timed: bool = False
    is_hosted: bool = False  # Whether it runs under Python, and not as exported code.

    @cached_property
    def slots(self) -> dict[Buffer, int]:
        """The word of the frame that holds each external buffer's address."""
        external = [*self.schedule.arguments, *self.schedule.bound]
        return {buffer: Word.EXTERNAL + number for number, buffer in enumerate(external)}

    @cached_property
    def kernels(self) -> list[Kernel]:
        """The distinct kernels, in the order of their first calls."""
        calls = *self.schedule.prologue.calls, *self.schedule.calls
        return list(dict.fromkeys(call.kernel for call in calls))

    @property
    def shard_words(self) -> int:
        return 1 + 3 * len(self.row_types)

    @cached_property
    def shares_rows(self) -> bool:
        """Whether a call may set `Word.BY_ROWS`."""
        return self.is_hosted and any(isinstance(rows, Steps) for rows in self.row_types)

    def shares_rows_in(self, stage: Stage) -> bool:
        return self.shares_rows and stage.mode is Mode.SHARDED

    @cached_property
    def private_bytes(self) -> int:
        """What a thread that shares rows needs for its blocks. It follows its partial results."""
        tasks = (task for stage in self.schedule.stages for task in stage.tasks)
        blocks = (task for task in tasks if isinstance(task, RowBlocks))
        return max((row_ranges.private_places(task)[1] for task in blocks), default=0)


def function_at(frame: Pointer, place: int) -> Value:
    """An address from `Word.FUNCTIONS`, which another thread may replace at any time."""
    entry = Pointer(frame.to(POINTER)[Word.FUNCTIONS], POINTER) + int(place)
    return frame.address.code.emit(POINTER, f"load atomic ptr, {entry.address} unordered, align 8")


class _Region(NamedTuple):
    """A shard's part of one row type."""

    first: Value
    rows: Value
    scratch: Value


class Frame:
    """Reads the frame, which is the function's first parameter."""

    def __init__(self, code: FunctionBuilder, program: Program) -> None:
        self.code, self.program = code, program
        self.words = Pointer(code.parameters[0], code.word)
        self._regions: dict[tuple[Index, Rows], _Region] = {}

    def address(self, word: int) -> Value:
        return self.words.to(POINTER)[int(word)]

    def word(self, word: Word) -> Value:
        return self.words[int(word)]

    def counters(self, call: int) -> Pointer:
        return Pointer(self.address(Word.COUNTERS), INT64) + 2 * call

    def shard(self, shard: Index, rows: Rows | None = None) -> Pointer:
        """A shard's words, or those for one row type among them."""
        within = 0 if rows is None else 1 + 3 * self.program.row_types.index(rows)
        table = Pointer(self.address(Word.SHARD_TABLE), self.code.word)
        return table + (shard * self.program.shard_words + within)

    def region(self, shard: Index, rows: Rows) -> _Region:
        """The loads are emitted once and reused, so the first use must dominate the others."""
        if (shard, rows) not in self._regions:
            words = self.shard(shard, rows)
            self._regions[shard, rows] = _Region(words[0], words[1], words.to(POINTER)[2])
        return self._regions[shard, rows]

    def count(self, shard: Index, rows: Rows) -> Value:
        return self.region(shard, rows).rows

    def buffer(self, buffer: Buffer, shard: Index) -> Pointer:
        region = region_of(buffer)
        rows = region if isinstance(region, Rows) else None
        offset: Index
        if buffer.home is Home.EXTERNAL:
            base = self.address(self.program.slots[buffer])
            offset = self.region(shard, rows).first * buffer.row_bytes if rows else 0
        elif rows:
            base = self.region(shard, rows).scratch
            offset = self.count(shard, rows) * self.program.memory.offsets[buffer]
        else:
            partial = buffer.home is Home.PARTIAL
            base = self.shard(shard).to(POINTER)[0] if partial else self.address(Word.SCRATCH)
            offset = self.program.memory.offsets[buffer]
        return (Pointer(base, BYTE) + offset).to(STORED[buffer.type.dtype])

    def moved(self, start: Pointer, view: StridedView) -> Pointer:
        """A view's first element, given that of its buffer."""
        for counter, stride in view.moves:
            start += self.buffer(counter, 0).load().convert(self.code.word.element) * stride
        return start + view.offset

"""The memory of one executable: its frame, its scratch, and how a batch is cut into shards."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Generator
from typing import Any

import numpy as np

from dunnock.compiler.buffers import Home
from dunnock.compiler.passes.lowered import Running, ShardTable
from dunnock.compiler.program import Program, Word
from dunnock.compiler.schedule import Mode
from dunnock.compiler.scheduler import THREAD_WORK
from dunnock.data.arrays import aligned_copy, aligned_zeros
from dunnock.graph.batch import Batch, balanced_edges
from dunnock.graph.devices import on_host
from dunnock.graph.lazy import cached_property
from dunnock.graph.node import Node, Op
from dunnock.graph.types import Array, Rows, Steps
from dunnock.ops.leaves import Measure, Variable
from dunnock.runtime.native.pool import pool
from dunnock.runtime.process_group import ProcessGroup
from dunnock.system.resources import LARGE_BYTES, require_memory

# What it costs, in units of work, to add in one element of another core's partial result.
_MERGE_WORK = 24


class Workspace:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._frame = aligned_zeros((Word.EXTERNAL + len(program.slots),), "int64")
        self._words = self._frame.data.cast("B").cast("q")  # Quicker to write, a word at a time.
        self.address = self._frame.ctypes.data
        self._held: dict[int, Array] = {}  # Everything that the frame points to, by word.
        sizes = program.memory.sizes
        self._partial_bytes = sizes.get(Home.PARTIAL, 0)
        self._row_bytes = [(rows, sizes.get(rows, 0)) for rows in program.row_types]
        self._point(Word.SCRATCH, aligned_zeros((sizes.get(Home.SCRATCH, 0),), "uint8"))
        self.counters = np.zeros(
            (len(program.schedule.calls) + 1, 2) if program.timed else 0, "int64"
        )
        self._point(Word.COUNTERS, self.counters)
        self._arena, self._arena_address = aligned_zeros((0,), "uint8"), 0

        self._tables: dict[Node, list[int]] = defaultdict(list)
        first_of_kind: dict[Op, Node] = {}
        for buffer in program.schedule.bound:
            leaf, word = buffer.leaf, program.slots[buffer]
            assert leaf
            if isinstance(leaf.op, Measure):
                self._tables[first_of_kind.setdefault(leaf.op, leaf)].append(word)
            elif not isinstance(leaf.op, Variable):
                self._point(word, aligned_copy(leaf.op.evaluate(Batch(0)), leaf.dtype))
            elif on_host(leaf.op.storage.array):
                self._point(word, leaf.op.storage.array)
            else:
                raise ValueError(
                    "Code for the CPU can't read a model whose weights are on the GPU. Give both "
                    "the same back end."
                )

        stages = program.schedule.stages
        self._splits = any(stage.mode is Mode.SPLIT for stage in stages)
        self._work_per_row: Counter[Rows] = Counter()
        self._work_per_shard = THREAD_WORK * sum(stage.mode is Mode.SHARDED for stage in stages)
        for stage in stages:
            for call in stage.calls:
                if isinstance(call.rows, Rows):
                    rows = call.rows.layout if isinstance(call.rows, Running) else call.rows
                    self._work_per_row[rows] += call.nest.work
                elif stage.mode is Mode.MERGE and call.rows:
                    self._work_per_shard += _MERGE_WORK * call.rows

    def prepare(self, batch: Batch, other_bytes: int = 0) -> None:
        """Raises `MemoryError` unless the scratch fits, together with `other_bytes`."""
        require_memory(other_bytes)
        shards = [*itertools.starmap(batch.part, itertools.pairwise(self._shard_edges(batch)))]
        self._words[Word.THREADS], self._words[Word.SHARDS] = pool.threads, len(shards)
        if len(shards) > 1 or (self._splits and pool.threads > 1):
            self._frame[[Word.DISPATCH, Word.POOL]] = pool.start()
        self._lay_out(shards, other_bytes)
        for leaf, words in self._tables.items():
            if isinstance(leaf.op, ShardTable) and len(shards) > 1:
                table = np.concatenate([leaf.op.evaluate(shard) for shard in shards])
            else:
                table = leaf.op.evaluate(batch)
            self._fill(words, table, leaf.dtype)

    def is_brief(self, batch: Batch) -> bool:
        """Whether all of a call is less work than another thread would be given."""
        fixed = (call for call in self._program.schedule.calls if not isinstance(call.rows, Rows))
        work = sum(call.nest.work * batch.size(call.rows or 1) for call in fixed)
        return work + self._row_work(batch) < THREAD_WORK

    def _row_work(self, batch: Batch) -> int:
        return sum(batch.size(rows) * each for rows, each in self._work_per_row.items())

    def mark(self, batch: Batch | None, version: int) -> None:
        """Tell the gates what the frame is prepared for."""
        self._words[Word.BATCH], self._words[Word.VERSION] = id(batch), version

    def segments(self, group: ProcessGroup) -> Generator[None, None, None]:
        """Select each segment in turn and, once it has run, total its partial results."""
        try:
            for number, merges in enumerate(self._merges, 1):
                self._frame[Word.SEGMENT] = number
                yield
                for (dtype, function), spans in merges.items():
                    group.all_reduce([self._arena[span].view(dtype) for span in spans], function)
        finally:
            self._frame[Word.SEGMENT] = 0

    @cached_property
    def _merges(self) -> list[dict[tuple[str, str], list[slice]]]:
        """For each segment, where the first shard's partial results are, by type and function."""
        found: list[dict[tuple[str, str], list[slice]]] = []
        for *_, last in self._program.schedule.segments:
            found.append(defaultdict(list))
            for call in last.calls if last.mode is Mode.MERGE else ():
                [buffer], [store] = call.written, call.nest.stores
                start = self._program.memory.offsets[buffer]
                span = slice(start, start + buffer.row_bytes)
                found[-1][buffer.type.dtype, str(store.combine)].append(span)
        return found

    def _shard_edges(self, batch: Batch) -> list[int]:
        """Whole samples, balanced by their work, in as many shards as make the step quicker."""
        if pool.threads == 1:
            return [0, batch.samples]
        work = self._row_work(batch)
        counts = range(1, min(pool.threads, max(batch.samples, 1)) + 1)
        count = min(counts, key=lambda n: work / n + self._work_per_shard * (n - 1) ** 0.5)
        layouts = [rows for rows in self._work_per_row if isinstance(rows, Steps)]
        if count == 1 or not layouts:
            return balanced_edges(batch.samples, count)
        each = sum(batch.lengths(rows) * float(self._work_per_row[rows]) for rows in layouts)
        return sorted(set(balanced_edges(batch.samples, count, np.asarray(each))))

    def _lay_out(self, shards: list[Batch], other_bytes: int) -> None:
        words: list[int] = []
        offsets: list[int] = []  # The words that become addresses, once the arena is known.
        size = 0
        firsts = [0] * len(self._row_bytes)
        for shard in shards:
            offsets.append(len(words))
            words.append(size)
            size += self._partial_bytes
            for number, (rows, row_bytes) in enumerate(self._row_bytes):
                count = shard.size(rows)
                offsets.append(len(words) + 2)
                words += firsts[number], count, size
                firsts[number] += count
                size += count * row_bytes
        if size > self._arena.size:
            # Some room to grow, since the next batch of sequences may be a little longer.
            spare = min(size // 4, LARGE_BYTES)
            self._arena = aligned_zeros((0,), "uint8")  # The old one may be what leaves no room.
            require_memory(size + spare + other_bytes)
            self._arena = aligned_zeros((size + spare,), "uint8")
            self._arena_address = self._arena.ctypes.data
        for word in offsets:
            words[word] += self._arena_address
        self._fill([Word.SHARD_TABLE], words, "int64")

    def _fill(self, words: list[int], values: Any, dtype: str) -> None:
        """Write a table, in the memory that it had last time if that is large enough."""
        size = 1 if isinstance(values, int) else len(values)
        table = self._held.get(words[0])
        if table is None or table.size < size:
            table = np.empty(2 * size, dtype)
            for word in words:
                self._point(word, table)
        table[:size] = values

    def _point(self, word: int, array: Array) -> None:
        self._held[word] = array
        self._frame[word] = array.ctypes.data

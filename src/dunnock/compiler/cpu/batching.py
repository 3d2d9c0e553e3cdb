"""The code that fits a program to a batch: its shards, their memory and the tables of its rows.

`measure(frame)` counts the rows and chooses the number of shards. If the arena and the pool are
large enough, it gives 1, and `prepare(frame)` then lays out the arena and fills in the tables.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dunnock.compiler.buffers import Buffer, Home
from dunnock.compiler.cpu.program import Program, Word
from dunnock.compiler.cpu.schedule import Mode
from dunnock.compiler.cpu.threads import Shared
from dunnock.compiler.kernels import Attention
from dunnock.compiler.llvm.builder import (
    BYTE,
    INT32,
    INT64,
    POINTER,
    STORED,
    VOID,
    FunctionBuilder,
    Index,
    Module,
    Pointer,
    Value,
)
from dunnock.compiler.llvm.target import CACHE_LINE
from dunnock.compiler.passes.lowered import LongestFirst, Owners, Running, Starts
from dunnock.graph.pairs import Pairs
from dunnock.graph.types import MAXIMUM_LENGTH, Rows, Samples, Steps
from dunnock.ops.leaves import Count, Iota, Lengths, Measure, Times


@dataclass(frozen=True)
class BatchWords:
    """The words that follow the external buffers in a frame.

    A row type has three: its rows in this batch, those that other MPI ranks have, and the number
    of its first row. A source has the address of its sequences' lengths, as int64.
    """

    rows: dict[Rows, int]
    sources: dict[str, int]
    end: int

    @classmethod
    def of(cls, program: Program) -> BatchWords:
        kinds = dict.fromkeys([*program.row_types, *map(_rows_of, _tables(program))])
        sources = dict.fromkeys(
            rows.source
            for rows in kinds
            if isinstance(rows, Steps) and isinstance(rows.source, str)
        )
        first = Word.EXTERNAL + len(program.slots)
        after = first + 3 * len(kinds)
        return cls(
            {rows: first + 3 * number for number, rows in enumerate(kinds)},
            {source: after + number for number, source in enumerate(sources)},
            after + len(sources),
        )


def _tables(program: Program) -> dict[Measure, list[Buffer]]:
    tables = defaultdict(list)
    for buffer in program.schedule.bound:
        if buffer.leaf and isinstance(buffer.leaf.op, Measure):
            tables[buffer.leaf.op].append(buffer)
    return tables


def _rows_of(table: Measure) -> Rows:
    [rows] = vars(table).values()
    return rows


def emit_batching(module: Module, program: Program) -> None:
    with module.function("measure", INT32, POINTER, public=True) as code:
        _Batching(code, program).measure()
    with module.function("prepare", VOID, POINTER, public=True) as code:
        _Batching(code, program).prepare()


class _Batching:
    """Sizes and work are added up as doubles, which can't wrap."""

    def __init__(self, code: FunctionBuilder, program: Program) -> None:
        self.code, self.program, self.words = code, program, BatchWords.of(program)
        self.frame = Pointer(code.parameters[0], INT64)
        self.samples, self.tables = self.frame[Word.SAMPLES], _tables(program)
        self.work_per_row: Counter[Rows] = Counter()
        self.fixed_work = 0
        for call in program.schedule.calls:
            kernel = call.kernel
            if (
                isinstance(kernel, Attention)
                and kernel.is_ragged
                and call.rows == kernel.pairs.samples
            ):
                self.work_per_row[kernel.pairs] += kernel.pair_work
            elif isinstance(call.rows, Rows):
                rows = call.rows.layout if isinstance(call.rows, Running) else call.rows
                self.work_per_row[rows] += call.kernel.work
            else:
                self.fixed_work += call.kernel.work * (call.rows or 1)

    def measure(self) -> None:
        code, frame = self.code, self.frame
        pool = Pointer(frame.to(POINTER)[Word.POOL], INT64)
        threads = pool[Shared.WANTED]
        ready = threads > 0
        for rows, word in self.words.rows.items():
            frame[word] = count = self._count(rows, 0, self.samples)
            ready &= count <= MAXIMUM_LENGTH
        work = self._weighted(self.work_per_row, self._total)
        shards = self._quickest_shards(work, threads)
        needed = self._shard_bytes(shards) + self._double(self._shard_table_bytes(shards))
        for table in self.tables:
            needed += self._double(self._table_bytes(table))

        frame[Word.THREADS], frame[Word.SHARDS] = threads, shards
        frame[Word.DISPATCH] = pool[Shared.DISPATCH]
        frame[Word.WORK] = (work + float(self.fixed_work)).convert("i64")
        frame[Word.NEEDED_BYTES] = needed = needed.convert("i64")
        splits = any(stage.mode is Mode.SPLIT for stage in self.program.schedule.stages)
        alone = (threads if splits else shards).equals(1)
        ready &= (alone | (pool[Shared.STARTED] >= threads)) & (needed <= frame[Word.ARENA_BYTES])
        code.finish(ready.convert("i32"))

    def _quickest_shards(self, work: Value, threads: Value) -> Value:
        code, shard_work = self.code, self._double(self.frame[Word.SHARD_WORK])
        best, least = code.variable(1), code.variable(work)
        for count in code.range(2, threads.at_most(self.samples) + 1):
            shards = self._double(count)
            time = work / shards + shard_work * (shards - 1).intrinsic("sqrt")
            with code.when(time < least.load()):
                best.store(code.index(count))
                least.store(time)
        return best.load()

    def prepare(self) -> None:
        code, frame, sizes = self.code, self.frame, self.program.memory.sizes
        arena, shards = Pointer(frame.to(POINTER)[Word.ARENA], BYTE), frame[Word.SHARDS]
        shard_table = arena + self._shard_bytes(shards).convert("i64")
        frame[Word.SHARD_TABLE] = shard_table.address
        place, tables = shard_table + self._shard_table_bytes(shards), {}
        for table, buffers in self.tables.items():
            tables[table] = place.to(STORED[table.infer().dtype])
            for buffer in buffers:
                frame[self.program.slots[buffer]] = place.address
            place += self._table_bytes(table)

        used, firsts = code.variable(0), {rows: code.variable(0) for rows in self.program.row_types}
        for shard, start, stop in self._shards(shards):
            words = shard_table.to(INT64) + shard * self.program.shard_words
            words[0] = (arena + used.load()).address
            offset = used.load() + sizes.get(Home.PARTIAL, 0)
            spans: dict[Rows | None, tuple[Value, Value]] = {None: (code.index(0), code.index(1))}
            for number, (rows, first) in enumerate(firsts.items()):
                own, count = words + (1 + 3 * number), self._count(rows, start, stop)
                own[0], own[1], own[2] = first.load(), count, (arena + offset).address
                offset += count * sizes.get(rows, 0)
                spans[rows] = first.load(), count
                first.store(first.load() + count)
            used.store(offset)
            for table, pointer in tables.items():
                first_row, count = spans[table.infer().rows]
                self._fill(table, pointer + first_row, start, stop, first_row, count)

    def _shards(self, shards: Value) -> Iterator[tuple[Index, Value, Value]]:
        """Each shard's number and its range of samples, balanced by their work."""
        code = self.code
        layouts = {
            rows: n for rows, n in self.work_per_row.items() if not isinstance(rows, Samples)
        }
        total = self._weighted(layouts, self._total)
        edge, done = code.variable(0), code.variable(self._double(0))

        def work() -> Value:
            sample = edge.load().at_most(self.samples - 1)
            return self._weighted(layouts, lambda rows: self._length(rows, sample))

        for shard in code.range(0, shards):
            start, after = edge.load(), code.index(shard + 1)
            by_work = (after < shards) & (total > 0)
            with code.when(~by_work):
                edge.store(self.samples * after // shards)
            if layouts:
                share = total * self._double(after) / self._double(shards)
                with (
                    code.when(by_work),
                    code.loop(
                        lambda: (edge.load() < self.samples) & (done.load() + work() * 0.5 < share)  # noqa: B023
                    ),
                ):
                    done.store(done.load() + work())
                    edge.store(edge.load() + 1)
            yield shard, start, edge.load()

    def _fill(
        self, table: Measure, out: Pointer, start: Value, stop: Value, first: Value, count: Value
    ) -> None:
        """A shard's part of a table: `count` rows from `first`, for samples `start` to `stop`."""
        code, rows = self.code, _rows_of(table)
        word = self.words.rows[rows]
        if isinstance(table, Count):
            out.store(self.frame[word] + self.frame[word + 1])
        elif isinstance(table, Iota):
            for row in code.range(0, count):
                out[row] = (self.frame[word + 2] + first + row).convert("i32")
        elif isinstance(table, LongestFirst):
            self._sort(out, count, lambda sample: self._length(rows, start + sample))
        else:
            before = code.variable(0)
            for sample in code.range(0, stop - start):
                length = self._length(rows, start + sample)
                if isinstance(table, Lengths | Starts):
                    value = length if isinstance(table, Lengths) else before.load()
                    out[sample] = value.convert("i32")
                else:
                    assert isinstance(table, Owners | Times)
                    for time in code.range(0, length):
                        value = code.index(sample if isinstance(table, Owners) else time)
                        out[before.load() + time] = value.convert("i32")
                before.store(before.load() + length)

    def _sort(self, order: Pointer, count: Value, length: Callable[[Value], Value]) -> None:
        """Shell sort: the longest sequences first, and equal ones in their own order."""
        code = self.code

        def rank(sample: Value) -> Value:
            return sample.convert("i64") - (length(sample.convert("i64")) << 31)

        def is_out_of_order(here: Value, gap: Value) -> Value:
            return (here >= gap) & (rank(order[(here - gap).at_least(0)]) > rank(order[here]))

        for place in code.range(0, count):
            order[place] = code.index(place).convert("i32")
        gaps, moving = code.variable(count), code.variable(0)
        with code.loop(lambda: gaps.load() > 1):
            gap = (gaps.load() * 5 // 11).at_least(1)
            gaps.store(gap)
            for place in code.range(gap, count):
                moving.store(code.index(place))
                with code.loop(lambda: is_out_of_order(moving.load(), gap)):
                    here = moving.load()
                    order[here], order[here - gap] = order[here - gap], order[here]
                    moving.store(here - gap)

    def _length(self, rows: Rows, sample: Index) -> Value:
        """As `Batch.lengths`, for one sample. Of pairs, which only weigh work, it is a guess."""
        if isinstance(rows, Pairs):
            queries, keys = (
                self._length(side, sample) if isinstance(side, Steps) else self.code.index(side)
                for side in (rows.queries, rows.keys)
            )
            keys = keys.at_most((queries + 1) // 2) if rows.causal else keys
            return queries * keys.at_most(rows.window or MAXIMUM_LENGTH)
        assert isinstance(rows, Steps)
        if isinstance(rows.source, str):
            length = Pointer(self.frame.to(POINTER)[self.words.sources[rows.source]], INT64)[sample]
        else:
            length = self.code.index(rows.source)
        return resized(length, rows)

    def _count(self, rows: Rows, start: Index, stop: Value) -> Value:
        if isinstance(rows, Samples):
            return stop - start
        count = self.code.variable(0)
        for sample in self.code.range(start, stop):
            count.store(count.load() + self._length(rows, sample))
        return count.load()

    def _total(self, rows: Rows) -> Value:
        if isinstance(rows, Pairs):
            return self._count(rows, 0, self.samples)
        return self.frame[self.words.rows[rows]]

    def _shard_bytes(self, shards: Value) -> Value:
        sizes = self.program.memory.sizes
        rows = {rows: sizes.get(rows, 0) for rows in self.program.row_types}
        return self._weighted(rows, self._total) + self._double(shards * sizes.get(Home.PARTIAL, 0))

    def _shard_table_bytes(self, shards: Value) -> Value:
        return whole_lines(shards * (8 * self.program.shard_words))

    def _table_bytes(self, table: Measure) -> Index:
        rows = table.infer().rows
        return whole_lines(self._total(rows) * 4) if rows else CACHE_LINE

    def _weighted(self, weights: Mapping[Any, int], count: Callable[[Rows], Value]) -> Value:
        terms = (self._double(count(rows)) * float(weight) for rows, weight in weights.items())
        return sum(terms, self._double(0))

    def _double(self, number: Index) -> Value:
        return self.code.index(number).convert("double")


def resized(length: Value, layout: Steps) -> Value:
    """A sequence's length in a layout, given its length in the layout's source."""
    for factor, offset, stride in layout.resizes:
        new = (length * factor + offset).at_least(0) // stride
        length = (length > 0).select(
            new.at_most(MAXIMUM_LENGTH + 1) if new.kind == INT64 else new, 0
        )
    return length


def whole_lines(size: Value) -> Value:
    return (size + (CACHE_LINE - 1)) & -CACHE_LINE

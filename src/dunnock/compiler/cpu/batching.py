"""Generates a call's set-up: it cuts the batch into shards, and fills in their index tables.

`measure(frame)` counts the rows and chooses the number of shards. If the arena and the pool are
large enough, it gives 1, and `prepare(frame)` then lays out the arena and fills in the tables.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dunnock.compiler.buffers import Buffer, Home
from dunnock.compiler.cpu.frame import Program, Word
from dunnock.compiler.cpu.row_ranges import Sharing, rounds_of, sharing_of
from dunnock.compiler.cpu.schedule import THREAD_WORK, Mode, RangeCall, Task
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
    Pointer,
    Value,
)
from dunnock.compiler.llvm.module import Module
from dunnock.compiler.llvm.target import CACHE_LINE
from dunnock.compiler.passes.lowered import LongestFirst, Owners, Running, Starts
from dunnock.compiler.plan import Call
from dunnock.graph.pairs import Pairs
from dunnock.graph.types import MAXIMUM_LENGTH, Rows, Samples, Steps
from dunnock.ops.leaves import Count, Iota, Lengths, Measure, Times

_ROUND_COST = 0.5  # Of starting a stage: within one, the threads are already awake.
_Length = Callable[[Index], Value]  # From a sample's number to its sequence's length.


@dataclass(frozen=True)
class BatchWords:
    """The words that follow the external buffers in a frame.

    A row type has three: its rows in this batch, those that other MPI ranks have, and the number
    of its first row. A source has the address of its sequences' lengths, as int64. The
    last word is the most threads that a call may use.
    """

    rows: dict[Rows, int]
    sources: dict[str, int]
    most_threads: int

    @classmethod
    def of(cls, program: Program) -> BatchWords:
        kinds = dict.fromkeys([*program.row_types, *map(rows_of, _tables(program))])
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

    @property
    def end(self) -> int:
        return self.most_threads + 1


def _tables(program: Program) -> dict[Measure, list[Buffer]]:
    tables = defaultdict(list)
    for buffer in program.schedule.bound:
        if buffer.leaf and isinstance(buffer.leaf.op, Measure):
            tables[buffer.leaf.op].append(buffer)
    return tables


def rows_of(table: Measure) -> Rows:
    [rows] = vars(table).values()
    return rows


def emit_measure(module: Module, name: str, program: Program) -> None:
    with module.function(name, INT32, POINTER, public=True) as code:
        _Batching(code, program).measure()


def emit_prepare(module: Module, name: str, program: Program) -> None:
    with module.function(name, VOID, POINTER, public=True) as code:
        _Batching(code, program).prepare()


def _work_per_row(calls: Iterable[Call]) -> Counter[Rows]:
    work: Counter[Rows] = Counter()
    for call in calls:
        kernel = call.kernel
        if isinstance(kernel, Attention) and kernel.is_ragged and call.rows == kernel.pairs.samples:
            work[kernel.pairs] += kernel.pair_work
        elif call.rows:
            work[call.rows.layout if isinstance(call.rows, Running) else call.rows] += kernel.work
    return work


def _shared_work_per_row(tasks: Iterable[Task]) -> dict[Rows, int]:
    """The work that threads can divide within one sample."""
    shared = (task for task in tasks if sharing_of(task) is not Sharing.FIRST)
    calls = (call for task in shared for call in ([task] if isinstance(task, Call) else task.calls))
    return {rows: n for rows, n in _work_per_row(calls).items() if not isinstance(rows, Samples)}


class _Batching:
    """Sizes and work are added up as doubles, which can't wrap."""

    def __init__(self, code: FunctionBuilder, program: Program) -> None:
        self.code, self.program, self.words = code, program, BatchWords.of(program)
        self.frame = Pointer(code.parameters[0], INT64)
        self.samples, self.tables = self.frame[Word.SAMPLES], _tables(program)
        self.work_per_row = _work_per_row(program.schedule.calls)
        fixed = (call for call in program.schedule.calls if not call.rows)
        self.fixed_work = sum(x.work if isinstance(x, RangeCall) else x.kernel.work for x in fixed)
        # A loop may run for long, so a call that has one must not keep the GIL.
        self.fixed_work += THREAD_WORK * any(stage.loop for stage in program.schedule.stages)

    def measure(self) -> None:
        code, frame = self.code, self.frame
        pool = Pointer(frame.to(POINTER)[Word.POOL], INT64)
        threads = pool[Shared.WANTED].at_most(frame[self.words.most_threads])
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
        """The number of shards that best trades parallel work against synchronisation.

        It sets `Word.BY_ROWS` if that many threads should share one shard instead.
        """
        code, shard_work = self.code, self._double(self.frame[Word.SHARD_WORK])
        best, least = code.variable(1), code.variable(work)

        def consider(most: Value, parallel: Value, meetings: float, *, by_rows: bool) -> None:
            for count in code.range(2, most + 1):
                shards = self._double(count)
                waiting = shard_work * meetings * (shards - 1).intrinsic("sqrt")
                time = work - parallel + parallel / shards + waiting
                with code.when(time < least.load()):
                    best.store(code.index(count))
                    least.store(time)
                    self.frame[Word.BY_ROWS] = code.index(int(by_rows))

        self.frame[Word.BY_ROWS] = code.index(0)
        consider(threads.at_most(self.samples), work, 1.0, by_rows=False)
        if stages := [*filter(self.program.shares_rows_in, self.program.schedule.stages)]:
            tasks = [task for stage in stages for task in stage.tasks]
            meetings = 1 + _ROUND_COST * sum(map(rounds_of, tasks)) / len(stages)
            with code.when(self.samples < threads):
                parallel = self._weighted(_shared_work_per_row(tasks), self._total)
                consider(threads, parallel, meetings, by_rows=True)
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
        with_rows = (frame[Word.BY_ROWS] > 0).select(1, shards)
        for shard, start, stop in self._shards(with_rows):
            words = shard_table.to(INT64) + shard * self.program.shard_words
            words[0] = (arena + used.load()).address
            offset = used.load() + self._own_bytes()
            firsts_here = {rows: first.load() for rows, first in firsts.items()}
            for number, (rows, first) in enumerate(firsts.items()):
                own, count = words + (1 + 3 * number), self._count(rows, start, stop)
                own[0], own[1], own[2] = first.load(), count, (arena + offset).address
                offset += count * sizes.get(rows, 0)
                first.store(first.load() + count)
            used.store(offset)
            for table, pointer in tables.items():
                self._fill(table, pointer, firsts_here, start, stop)
        if self.program.shares_rows:  # The other threads get the first's rows.
            for thread in code.range(with_rows, shards):
                words = shard_table.to(INT64) + thread * self.program.shard_words
                words[0] = (arena + used.load()).address
                used.store(used.load() + self._own_bytes())
                for word in code.range(1, self.program.shard_words):
                    words[word] = shard_table.to(INT64)[word]

    def _fill(
        self, table: Measure, out: Pointer, firsts: dict[Rows, Value], start: Value, stop: Value
    ) -> None:
        rows, table_rows = rows_of(table), table.infer().rows
        here, elsewhere, rank_first = (self.frame[self.words.rows[rows] + n] for n in range(3))
        first = firsts[table_rows] if table_rows else 0

        def length(sample: Index) -> Value:
            return self._length(rows, start + sample)

        fill_table(table, out + first, stop - start, rank_first + first, here + elsewhere, length)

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

    def _length(self, rows: Rows, sample: Index) -> Value:
        """As `Batch.lengths`, for one sample. For attention it is an estimate, to balance work."""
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
        return length_in(rows, length)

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
        return self._weighted(rows, self._total) + self._double(shards * self._own_bytes())

    def _own_bytes(self) -> Value:
        """A thread's memory, apart from its rows."""
        private = self.frame[Word.BY_ROWS] * self.program.private_bytes
        return private + self.program.memory.sizes.get(Home.PARTIAL, 0)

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


def fill_table(
    table: Measure, out: Pointer, samples: Index, first: Index, total: Value, length: _Length
) -> None:
    """Write what `table.evaluate` gives for a shard of `samples`.

    Of the rows that the table describes, the batch has `total`, and the shard's start at `first`.
    """
    code = total.code
    if isinstance(table, Count):
        out.store(total.convert("i64"))
    elif isinstance(table, LongestFirst):
        _sort(out, samples, length)
    elif isinstance(table, Iota) and isinstance(table.rows, Samples):
        for sample in code.range(0, samples):
            out[sample] = code.index(first + sample).convert("i32")
    else:
        before = code.variable(0)
        for sample in code.range(0, samples):
            start, steps = before.load(), length(sample)
            if isinstance(table, Lengths | Starts):
                out[sample] = (steps if isinstance(table, Lengths) else start).convert("i32")
            else:
                for time in code.range(0, steps):
                    values = {Owners: sample, Times: time, Iota: first + start + time}
                    out[start + time] = code.index(values[type(table)]).convert("i32")
            before.store(start + steps)


def _sort(order: Pointer, count: Index, length: _Length) -> None:
    """Shell sort: the longest sequences first, with ties in their original order."""
    code = order.address.code

    def rank(sample: Value) -> Value:
        return sample.convert("i64") - (length(sample.convert("i64")) << 31)

    def is_out_of_order(here: Value, gap: Value) -> Value:
        return (here >= gap) & (rank(order[(here - gap).at_least(0)]) > rank(order[here]))

    for place in code.range(0, count):
        order[place] = code.index(place).convert("i32")
    if count == 1:
        return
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


def length_in(layout: Steps, steps: Value) -> Value:
    """`layout.length` in generated code. A 64-bit length saturates, as in `Batch.lengths`."""

    def clamp(n: Value) -> Value:
        return n.at_least(0).at_most(MAXIMUM_LENGTH + 1) if n.kind == INT64 else n.at_least(0)

    return layout.length(steps, clamp)


def whole_lines(size: Value) -> Value:
    return (size + (CACHE_LINE - 1)) & -CACHE_LINE

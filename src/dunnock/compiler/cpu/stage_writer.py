"""The function of one stage, which runs one thread's part of its tasks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from dunnock.compiler.buffers import Buffer, Home, StridedView
from dunnock.compiler.cpu import row_ranges
from dunnock.compiler.cpu.frame import Frame, Program, Word, function_at
from dunnock.compiler.cpu.prefetch import new_queue
from dunnock.compiler.cpu.row_ranges import Sharing, rounds_of, sharing_of
from dunnock.compiler.cpu.schedule import (
    Mode,
    RangeCall,
    RowBlocks,
    Stage,
    Task,
)
from dunnock.compiler.kernels import Attention, Kernel, Matmul, Nest
from dunnock.compiler.llvm.builder import (
    BYTE,
    INT64,
    POINTER,
    VOID,
    FunctionBuilder,
    Index,
    Pointer,
    Value,
)
from dunnock.compiler.plan import Call, TimeLoop

_RANGE_MULTIPLE = 48  # Whole cache lines, and whole tiles of every height.

# How to call each kernel: by its name in the module, or by its place in `Word.FUNCTIONS`.
Callees = Mapping[Kernel, str | int]


def clock(code: FunctionBuilder) -> Value:
    """Ticks at a steady rate, which the caller measures."""
    if code.target.architecture == "aarch64":  # User code may not read its cycle counter.
        return code.emit(INT64, 'call i64 asm sideeffect "mrs $0, cntvct_el0", "=r"()')
    return code.intrinsic("readcyclecounter", INT64)


class StageWriter:
    """Writes `void stage(frame, part, parts)`."""

    def __init__(
        self, code: FunctionBuilder, program: Program, kernels: Callees, stage: Stage
    ) -> None:
        self.code, self.kernels, self.stage = code, kernels, stage
        self.frame = Frame(code, program)
        _, self.part, self.parts = code.parameters
        self.written = {buffer for call in stage.calls for buffer in call.written}

    def write(self) -> None:
        for task in self.stage.tasks:
            self._task(task)

    def _task(self, task: Task) -> None:
        if isinstance(task, TimeLoop):
            self._time_loop(task)
        elif isinstance(task, RowBlocks):
            self._row_blocks(task, self.frame.count(self.part, task.rows), self._buffer)
        elif isinstance(task, RangeCall) and self.stage.mode is not Mode.SERIAL:
            self._range(task)
        else:
            self._call(task, self._count(task), self._pointers(task))

    def _count(self, call: Call) -> Index:
        if isinstance(call, RangeCall):
            return call.extent
        return self.frame.count(self.part, call.rows) if call.rows else 1

    def _pointer(self, view: StridedView) -> Pointer:
        return self.frame.moved(self._buffer(view.buffer), view)

    def _buffer(self, buffer: Buffer) -> Pointer:
        total = buffer.home is Home.PARTIAL and buffer not in self.written
        own = self.stage.mode is Mode.SHARDED and not total
        return self.frame.buffer(buffer, self.part if own else 0)

    def _pointers(
        self, call: Call, find: Callable[[Buffer], Pointer] | None = None
    ) -> list[Pointer]:
        found = functools.cache(find or self._buffer)
        return [self.frame.moved(found(view.buffer), view) for view in call.views]

    def _call(
        self, call: Call, rows: Index, pointers: Sequence[Pointer], heads: Sequence[Index] = ()
    ) -> None:
        code, program = self.code, self.frame.program
        arguments = [code.index(rows), *(pointer.address for pointer in pointers)]
        if isinstance(call.kernel, Attention):
            arguments += map(code.index, heads or (0, call.kernel.heads))
        place = self.kernels[call.kernel]
        callee = place if isinstance(place, str) else function_at(self.frame.words, place)
        start = clock(code) if program.timed else None
        code.call(callee, VOID, *arguments)
        if start:
            counters = self.frame.counters([*map(id, program.schedule.calls)].index(id(call)))
            for word, amount in enumerate([clock(code) - start, arguments[0]]):
                code.emit(INT64, f"atomicrmw add {(counters + word).address}, {amount} monotonic")

    def _range(self, call: RangeCall) -> None:
        """Run this thread's part of a call. A merge does so once for each other shard."""
        extent = call.extent
        multiple = _RANGE_MULTIPLE if extent >= 16 * _RANGE_MULTIPLE else 1
        units = -(-extent // multiple)
        start, stop = (
            (part * units // self.parts * multiple).at_most(extent)
            for part in (self.part, self.part + 1)
        )
        pairs = zip(self._pointers(call), call.kernel.accesses, strict=True)
        pointers = [pointer + start * access.strides[0] for pointer, access in pairs]
        if self.stage.mode is Mode.SPLIT:
            self._call(call, stop - start, pointers)
            return
        for shard in self.code.range(1, self.frame.word(Word.SHARDS)):
            theirs = self.frame.buffer(call.views[0].buffer, shard) + start
            self._call(call, stop - start, [theirs, pointers[1]])

    def _row_blocks(self, task: RowBlocks, count: Value, find: Callable[[Buffer], Pointer]) -> None:
        """There is always a block, so that a sum over no rows still writes its zero."""
        code = self.code
        for start in map(code.index, code.range(0, count, task.size, once=True)):

            def in_block(buffer: Buffer, start: Value = start) -> Pointer:
                whole = find(buffer)
                if buffer in task.totals:
                    total = self._buffer(task.totals[buffer])
                    chosen = (start > 0).select(whole.address, total.address)
                    return Pointer(chosen, whole.element)
                moves = buffer.type.rows and buffer not in task.private
                return whole + start * StridedView.whole(buffer).strides[0] if moves else whole

            rows = (count - start).at_most(task.size)
            next_rows = (count - start - rows).at_most(task.size)
            ranges = [
                (in_block(x).to(BYTE) + task.size * x.row_bytes, next_rows * x.row_bytes)
                for x in task.prefetched
            ]
            queue = [Pointer(new_queue(code, ranges), POINTER)] if ranges else []
            for call in task.calls:
                if isinstance(call, RangeCall):  # It merges this block's sum into the total.
                    with code.when(start > 0):
                        self._call(call, call.extent, self._pointers(call))
                elif isinstance(call.kernel, Matmul) and call.kernel.prefetches:
                    self._call(call, rows, self._pointers(call, in_block) + queue)
                else:
                    self._call(call, rows, self._pointers(call, in_block))

    def _time_loop(self, loop: TimeLoop) -> None:
        """Sequences are visited longest first, so those still running are always a prefix."""
        code, word = self.code, self.code.word.element
        order, starts, lengths, rows = map(self._pointer, loop.views[:4])
        pointers = [self._pointers(call) for call in loop.calls]
        running = code.variable(self.frame.count(self.part, loop.layout.samples))
        time = code.variable(0)
        with code.loop(lambda: running.load() > 0):
            now, found = time.load(), code.variable(0)
            for place in code.range(0, running.load()):
                sample = order[place].convert(word)
                length = lengths[sample].convert(word)
                step = length - 1 - now if loop.reverse else now
                rows[place] = starts[sample] + step.convert("i32")
                found.store(found.load() + (length > now).convert(word))
            running.store(found.load())
            for call, arguments in zip(loop.calls, pointers, strict=True):
                self._call(call, running.load(), arguments)
            time.store(now + 1)


class RowRangeWriter(StageWriter):
    """Writes a sharded stage that can also run one round of one shard, if `Word.BY_ROWS` is set.

    A thread that has a shard to itself is the only one of its team, so most code serves both.
    """

    def write(self) -> None:
        code, frame = self.code, self.frame
        for rows in frame.program.row_types:
            frame.region(self.part, rows)  # Load these before any branch.
        self.by_rows = frame.word(Word.BY_ROWS) > 0
        self.member, self.team = self.part * self.by_rows, self.by_rows.select(self.parts, 1)
        now = frame.word(Word.ROUND)
        for task in self.stage.tasks:
            with code.when(~self.by_rows | now.within(rounds_of(task))):
                self._shared(task, now)
            now -= rounds_of(task)

    def _shared(self, task: Task, round_: Value) -> None:
        sharing = sharing_of(task)
        if isinstance(task, RowBlocks):
            self._own_blocks(task)
        elif sharing is Sharing.EVERY:
            self._task(task)
        elif isinstance(task, TimeLoop) or not task.rows:
            with self.code.when(self.member.equals(0)):
                self._task(task)
        elif isinstance(task.kernel, Attention):
            heads = self._own_range(task.kernel.heads)
            self._call(task, self._count(task), self._pointers(task), heads)
        elif sharing is Sharing.ROWS:
            start, stop = self._own_range(self._count(task))
            self._on_rows(task, self._pointers(task), start, stop - start)
        elif sharing is Sharing.OWNERS:
            self._scatter(task, round_)
        else:  # The others call it on no rows, so that any partial sum of theirs is zero.
            self._call(task, self._count(task) * self.member.equals(0), self._pointers(task))

    def _own_range(self, count: Index) -> tuple[Value, Value]:
        return self.member * count // self.team, (self.member + 1) * count // self.team

    def _on_rows(self, call: Call, pointers: list[Pointer], start: Value, count: Value) -> None:
        assert isinstance(call.kernel, Nest)
        pairs = zip(pointers, row_ranges.row_strides(call.kernel), strict=True)
        self._call(call, count, [x + start * stride if stride else x for x, stride in pairs])

    def _own_blocks(self, task: RowBlocks) -> None:
        start, stop = self._own_range(self.frame.count(self.part, task.rows))
        partials = Pointer(self.frame.shard(self.part).to(POINTER)[0], BYTE)
        own = partials + self.frame.program.memory.sizes.get(Home.PARTIAL, 0)
        places, _ = row_ranges.private_places(task)

        def find(buffer: Buffer) -> Pointer:
            whole = self._buffer(buffer)
            if buffer in places:
                chosen = self.by_rows.select((own + places[buffer]).address, whole.address)
                return Pointer(chosen, whole.element)
            return (
                whole + start * StridedView.whole(buffer).strides[0] if buffer.type.rows else whole
            )

        self._row_blocks(task, stop - start, find)

    def _scatter(self, call: Call, round_: Value) -> None:
        """Each row of the result has one owner, so no sum needs a lock or a private copy."""
        code, scatter, pointers = self.code, row_ranges.scatter_of(call), self._pointers(call)
        assert scatter and isinstance(call.kernel, Nest)
        count, ranges = code.index(self._count(call)), self.team * rounds_of(call)
        divided = self.by_rows & (self.team * call.kernel.work >= row_ranges.LEAST_SCATTERED_WORK)
        with code.when(~self.by_rows | (~divided & (self.member + round_).equals(0))):
            self._call(call, count, pointers)
        with code.when(divided):
            height = (self.frame.count(self.part, scatter.rows) + ranges - 1) // ranges
            height = height.at_least(scatter.reach)
            first = (self.member * rounds_of(call) + round_) * height
            ids, stride = pointers[scatter.ids], row_ranges.row_strides(call.kernel)[scatter.ids]
            for start, length in row_ranges.owned_runs(ids, stride, count, first, height):
                self._on_rows(call, pointers, start, length)

"""The functions that run a schedule, and the frame: their table of addresses and sizes."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dunnock.compiler.buffers import Buffer, Home, StridedView
from dunnock.compiler.cpu.attention import emit_attention
from dunnock.compiler.cpu.kernels.elementwise import emit_loop
from dunnock.compiler.cpu.kernels.elimination import emit_elimination
from dunnock.compiler.cpu.kernels.transpose import emit_transpose, is_transpose
from dunnock.compiler.cpu.kernels.unique import emit_unique
from dunnock.compiler.cpu.low_precision.bfloat16_kernel import emit_bfloat16_matmul
from dunnock.compiler.cpu.low_precision.integer_kernel import emit_integer_matmul
from dunnock.compiler.cpu.matmul.blocking import emit_matmul
from dunnock.compiler.cpu.memory import MemoryPlan, region_of
from dunnock.compiler.cpu.schedule import THREAD_WORK, Mode, RangeCall, RowBlocks, Schedule, Stage
from dunnock.compiler.kernels import Attention, Elimination, Kernel, Map, Matmul, Unique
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
from dunnock.compiler.plan import Call, TimeLoop
from dunnock.graph.lazy import cached_property
from dunnock.graph.types import Rows

_RANGE_MULTIPLE = 48  # Whole cache lines, and whole tiles of every height.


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
    EXTERNAL = 15


@dataclass(frozen=True)
class Program:
    schedule: Schedule
    memory: MemoryPlan
    row_types: Sequence[Rows]
    timed: bool = False

    @cached_property
    def slots(self) -> dict[Buffer, int]:
        """The word of the frame that holds each external buffer's address."""
        external = [*self.schedule.arguments, *self.schedule.bound]
        return {buffer: Word.EXTERNAL + number for number, buffer in enumerate(external)}

    @property
    def shard_words(self) -> int:
        return 1 + 3 * len(self.row_types)


def emit_program(
    module: Module, program: Program, prefix: str = "", kernels: dict[Kernel, str] | None = None
) -> str:
    """Add a program to a module, and give the name of its `i32 run(frame)`: the fault code.

    `kernels` names the kernels already in the module, which its programs share. New ones are added.
    """
    word, prologue = module.word, program.schedule.prologue
    kernels = {} if kernels is None else kernels
    for kernel in (call.kernel for call in (*prologue.calls, *program.schedule.calls)):
        if kernel not in kernels:
            kernels[kernel] = name = f"{prefix}kernel{len(kernels)}"
            with module.function(name, VOID, word, *[POINTER] * len(kernel.accesses)) as code:
                _emitter(kernel)(code, kernel, code.parameters[0], code.parameters[1:])

    for number, stage in enumerate(program.schedule.stages):
        with module.function(f"{prefix}stage{number}", VOID, POINTER, word, word) as code:
            _StageWriter(code, program, kernels, stage).write()

    if prologue.tasks:
        with module.function(prefix + "prologue", VOID, POINTER, word, word) as code:
            _StageWriter(code, dataclasses.replace(program, timed=False), kernels, prologue).write()

    with module.function(prefix + "stages", INT32, POINTER) as code:
        frame = _Frame(code, program)
        if prologue.tasks:
            with _if_weights_changed(frame):
                code.call(prefix + "prologue", VOID, code.parameters[0], *map(code.index, (0, 1)))
        functions = (Value(code, POINTER, f"@{prefix}stage{n}") for n in itertools.count())
        only = frame.word(Word.SEGMENT)
        for number, segment in enumerate(program.schedule.segments, 1):
            with code.when(only.equals(0) | only.equals(number)):
                for stage in segment:
                    _run_stage(frame, stage, next(functions))
        if program.timed:
            frame.counters(len(program.schedule.calls)).store(_clock(code))
        code.finish(code.literal(0, INT32))

    with module.function(prefix + "run", INT32, POINTER, public=not prefix) as code:
        with denormals_flushed(code):
            fault = code.call(prefix + "stages", INT32, *code.parameters)
        code.finish(fault)
    return prefix + "run"


def _emitter(kernel: Kernel) -> Callable[[FunctionBuilder, Any, Value, Sequence[Value]], None]:
    match kernel:
        case Map():
            return emit_transpose if is_transpose(kernel) else emit_loop
        case Matmul():
            narrow = {"int8": emit_integer_matmul, "bfloat16": emit_bfloat16_matmul}
            return narrow.get(kernel.narrowed_to, emit_matmul)
        case Elimination():
            return emit_elimination
        case Attention():
            return emit_attention
        case Unique():
            return emit_unique


@contextlib.contextmanager
def denormals_flushed(code: FunctionBuilder) -> Iterator[None]:
    """Treat denormal numbers, which can be a hundred times slower, as zero; then undo that."""
    if code.target.architecture == "x86_64":
        saved, ours = code.allocate(INT32), code.variable(code.literal(0x9FC0, INT32))
        code.intrinsic("x86.sse.stmxcsr", VOID, saved.address)
        code.intrinsic("x86.sse.ldmxcsr", VOID, ours.address)
        yield
        code.intrinsic("x86.sse.ldmxcsr", VOID, saved.address)
    elif code.target.architecture == "aarch64":
        mode = code.intrinsic("aarch64.get.fpcr", INT64)
        code.intrinsic("aarch64.set.fpcr", VOID, code.literal(1 << 24, INT64))
        yield
        code.intrinsic("aarch64.set.fpcr", VOID, mode)
    else:
        yield


def _clock(code: FunctionBuilder) -> Value:
    """Ticks at a steady rate, which the caller measures."""
    if code.target.architecture == "aarch64":  # User code may not read its cycle counter.
        return code.emit(INT64, 'call i64 asm sideeffect "mrs $0, cntvct_el0", "=r"()')
    return code.intrinsic("readcyclecounter", INT64)


class _Region(NamedTuple):
    """A shard's part of one row type."""

    first: Value
    rows: Value
    scratch: Value


class _Frame:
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


@contextlib.contextmanager
def _if_weights_changed(frame: _Frame) -> Iterator[None]:
    """Versions only grow, so their sum changes whenever one of them does."""
    code, table = frame.code, Pointer(frame.address(Word.VERSIONS), INT64)
    now = code.variable(0)
    for number in code.range(0, table[1]):
        now.store(now.load() + Pointer(table.to(POINTER)[number + 2], INT64).load())
    then = code.emit(INT64, f"load atomic i64, {table.address} acquire, align 8")
    with code.when(~then.equals(now.load())):
        yield
        code.emit(VOID, f"store atomic {now.load()}, {table.address} release, align 8")


def _run_stage(frame: _Frame, stage: Stage, function: Value) -> None:
    """Run a stage, in as many parts as its mode and its size call for."""
    code, one = frame.code, frame.code.index(1)
    if stage.mode is Mode.GUARD:
        fault = frame.buffer(frame.program.schedule.fault, 0).load()
        with code.when(fault > 0):
            code.finish(fault)
        return
    if stage.mode is Mode.SERIAL:
        parts = one
    elif stage.mode is Mode.SHARDED:
        parts = frame.word(Word.SHARDS)
    else:
        work = sum(call.work for call in stage.calls if isinstance(call, RangeCall))
        # A merge reads other cores' caches, so it is far slower than its arithmetic suggests.
        work *= 8 if stage.mode is Mode.MERGE else 1
        threads = frame.word(Word.SHARDS if stage.mode is Mode.MERGE else Word.THREADS)
        parts = threads.at_most(min(max(1, work // THREAD_WORK), 2**16))
    with code.when(parts.equals(1)):
        code.call(function, VOID, code.parameters[0], code.index(0), one)
    with code.when(parts > 1):
        dispatch, pool = frame.address(Word.DISPATCH), frame.address(Word.POOL)
        code.call(dispatch, VOID, pool, function, code.parameters[0], parts)


class _StageWriter:
    """Writes `void stage(frame, part, parts)`."""

    def __init__(
        self, code: FunctionBuilder, program: Program, kernels: dict[Kernel, str], stage: Stage
    ) -> None:
        self.code, self.kernels, self.stage = code, kernels, stage
        self.frame = _Frame(code, program)
        _, self.part, self.parts = code.parameters
        self.written = {buffer for call in stage.calls for buffer in call.written}

    def write(self) -> None:
        for task in self.stage.tasks:
            if isinstance(task, TimeLoop):
                self._time_loop(task)
            elif isinstance(task, RowBlocks):
                self._row_blocks(task)
            elif isinstance(task, RangeCall):
                self._range(task)
            else:
                rows = self.frame.count(self.part, task.rows) if task.rows else 1
                self._call(task, rows, self._pointers(task))

    def _pointer(self, view: StridedView) -> Pointer:
        return self._buffer(view.buffer) + view.offset

    def _buffer(self, buffer: Buffer) -> Pointer:
        total = buffer.home is Home.PARTIAL and buffer not in self.written
        own = self.stage.mode is Mode.SHARDED and not total
        return self.frame.buffer(buffer, self.part if own else 0)

    def _pointers(
        self, call: Call, find: Callable[[Buffer], Pointer] | None = None
    ) -> list[Pointer]:
        found = functools.cache(find or self._buffer)
        return [found(view.buffer) + view.offset for view in call.views]

    def _call(self, call: Call, rows: Index, pointers: Sequence[Pointer]) -> None:
        code, program = self.code, self.frame.program
        arguments = [code.index(rows), *(pointer.address for pointer in pointers)]
        start = _clock(code) if program.timed else None
        code.call(self.kernels[call.kernel], VOID, *arguments)
        if start:
            counters = self.frame.counters([*map(id, program.schedule.calls)].index(id(call)))
            for word, amount in enumerate([_clock(code) - start, arguments[0]]):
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

    def _row_blocks(self, task: RowBlocks) -> None:
        """There is always a block, so that a sum over no rows still writes its zero."""
        code, count = self.code, self.frame.count(self.part, task.rows)
        for start in map(code.index, code.range(0, count, task.size, once=True)):

            def in_block(buffer: Buffer, start: Value = start) -> Pointer:
                whole = self._buffer(buffer)
                if buffer in task.totals:
                    total = self._buffer(task.totals[buffer])
                    chosen = (start > 0).select(whole.address, total.address)
                    return Pointer(chosen, whole.element)
                moves = buffer.type.rows and buffer not in task.private
                return whole + start * StridedView.whole(buffer).strides[0] if moves else whole

            rows = (count - start).at_most(task.size)
            for call in task.calls:
                if isinstance(call, RangeCall):  # It merges this block's sum into the total.
                    with code.when(start > 0):
                        self._call(call, call.extent, self._pointers(call))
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

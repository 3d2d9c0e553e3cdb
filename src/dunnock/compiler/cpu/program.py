"""The functions that run a schedule."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dunnock.compiler.cpu.attention import emit_attention
from dunnock.compiler.cpu.frame import Frame, Program, Word
from dunnock.compiler.cpu.kernels.elementwise import emit_loop
from dunnock.compiler.cpu.kernels.elimination import emit_elimination
from dunnock.compiler.cpu.kernels.unique import emit_unique
from dunnock.compiler.cpu.low_precision.bfloat16_kernel import emit_bfloat16_matmul
from dunnock.compiler.cpu.low_precision.integer_kernel import emit_integer_matmul
from dunnock.compiler.cpu.matmul.blocking import emit_matmul
from dunnock.compiler.cpu.row_ranges import rounds_of
from dunnock.compiler.cpu.schedule import THREAD_WORK, Mode, RangeCall, Stage
from dunnock.compiler.cpu.stage_writer import Callees, RowRangeWriter, StageWriter, clock
from dunnock.compiler.kernels import Attention, Elimination, Kernel, Map, Matmul, Unique
from dunnock.compiler.llvm.builder import (
    INT32,
    INT64,
    POINTER,
    VOID,
    FunctionBuilder,
    Index,
    Pointer,
    Value,
)
from dunnock.compiler.llvm.module import Module
from dunnock.compiler.plan import Call, CountedLoop

INTERRUPTED = -1  # The fault code of a call that Ctrl-C ended, before any update.
_WORK_BETWEEN_POLLS = 2_000 * THREAD_WORK
_CALL_WORK, _USUAL_ROWS = 500, 64  # To guess the time that a pass takes.


def emit_program(
    module: Module, program: Program, prefix: str = "", kernels: dict[Kernel, str] | None = None
) -> str:
    """Add a program to a module, and give the name of its `i32 run(frame)`: the fault code.

    `kernels` names the kernels already in the module, which its programs share. New ones are added.
    """
    kernels = {} if kernels is None else kernels
    for kernel in program.kernels:
        if kernel not in kernels:
            kernels[kernel] = f"{prefix}kernel{len(kernels)}"
            emit_kernel(module, kernels[kernel], kernel)
    emit_run(module, prefix + "run", program, kernels, prefix, public=not prefix)
    return prefix + "run"


def emit_kernel(module: Module, name: str, kernel: Kernel, *, public: bool = False) -> None:
    """Add `void kernel(rows, *pointers)`. A prefetch queue or a range of heads may follow."""
    word, pointers = module.word, [POINTER] * len(kernel.accesses)
    queue = [POINTER] if isinstance(kernel, Matmul) and kernel.prefetches else []
    heads = [word, word] if isinstance(kernel, Attention) else []
    with module.function(name, VOID, word, *pointers, *queue, *heads, public=public) as code:
        _emitter(kernel)(code, kernel, code.parameters[0], code.parameters[1:])


def emit_run(
    module: Module,
    name: str,
    program: Program,
    kernels: Callees,
    prefix: str = "",
    *,
    public: bool = True,
) -> None:
    """Add the function that runs a program's stages. Theirs have names that begin with `prefix`."""
    word, prologue = module.word, program.schedule.prologue
    for number, stage in enumerate(program.schedule.stages):
        with module.function(f"{prefix}stage{number}", VOID, POINTER, word, word) as code:
            writer = RowRangeWriter if program.shares_rows_in(stage) else StageWriter
            writer(code, program, kernels, stage).write()

    if prologue.tasks:
        with module.function(prefix + "prologue", VOID, POINTER, word, word) as code:
            StageWriter(code, dataclasses.replace(program, timed=False), kernels, prologue).write()

    with module.function(prefix + "stages", INT32, POINTER) as code:
        frame = Frame(code, program)
        if prologue.tasks:
            with _if_weights_changed(frame):
                code.call(prefix + "prologue", VOID, code.parameters[0], *map(code.index, (0, 1)))
        functions = (Value(code, POINTER, f"@{prefix}stage{n}") for n in itertools.count())
        only, unpolled = frame.word(Word.SEGMENT), code.variable(code.literal(0, INT64))
        for number, segment in enumerate(program.schedule.segments, 1):
            with code.when(only.equals(0) | only.equals(number)):
                _run_stages(frame, iter(segment), functions, unpolled)
        if program.timed:
            frame.counters(len(program.schedule.calls)).store(clock(code))
        code.finish(code.literal(0, INT32))

    with module.function(name, INT32, POINTER, public=public) as code:
        with denormals_flushed(code):
            fault = code.call(prefix + "stages", INT32, *code.parameters)
        code.finish(fault)


def _emitter(kernel: Kernel) -> Callable[[FunctionBuilder, Any, Value, Sequence[Value]], None]:
    match kernel:
        case Map():
            return emit_loop
        case Matmul():
            if "int8" in kernel.narrowed_to:
                return emit_integer_matmul
            return emit_bfloat16_matmul if kernel.narrowed_to else emit_matmul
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


@contextlib.contextmanager
def _if_weights_changed(frame: Frame) -> Iterator[None]:
    """Versions only grow, so their sum changes whenever one of them does."""
    code, table = frame.code, Pointer(frame.address(Word.VERSIONS), INT64)
    now = code.variable(0)
    for number in code.range(0, table[1]):
        now.store(now.load() + Pointer(table.to(POINTER)[number + 2], INT64).load())
    then = code.emit(INT64, f"load atomic i64, {table.address} acquire, align 8")
    with code.when(~then.equals(now.load())):
        yield
        code.emit(VOID, f"store atomic {now.load()}, {table.address} release, align 8")


def _run_stages(
    frame: Frame, stages: Iterator[Stage], functions: Iterator[Value], unpolled: Pointer
) -> int:
    """Run stages until they, or the loop that they are in, end. Give a guess of their own work."""
    work = 0
    for stage in stages:
        function = next(functions)
        if stage.mode is Mode.END:
            break
        if stage.loop:
            with _each_pass(frame, stage.loop):
                each = _run_stages(frame, stages, functions, unpolled)
                if frame.program.is_hosted:
                    _poll_for_ctrl_c(frame, unpolled, each)
        else:
            _run_stage(frame, stage, function)
            work += sum(map(_guessed_work, stage.calls))
    return work


def _guessed_work(call: Call) -> int:
    rows = call.extent if isinstance(call, RangeCall) else _USUAL_ROWS if call.rows else 1
    return _CALL_WORK + rows * call.kernel.work


@contextlib.contextmanager
def _each_pass(frame: Frame, loop: CountedLoop) -> Iterator[None]:
    code, done = frame.code, frame.code.variable(0)
    status = frame.moved(frame.buffer(loop.status.buffer, 0), loop.status)

    def goes_on() -> Value:
        running = status.load().equals(0)
        return running & (done.load() < loop.length) if loop.length else running

    with code.loop(goes_on):
        number = loop.length - 1 - done.load() if loop.length and loop.reverse else done.load()
        frame.buffer(loop.counter, 0).store(number.convert("i32"))
        yield
        done.store(done.load() + 1)


def _poll_for_ctrl_c(frame: Frame, unpolled: Pointer, work: int) -> None:
    """A poll takes the GIL, so it is made only after some tens of milliseconds of work."""
    code, functions = frame.code, Pointer(frame.address(Word.INTERRUPTS), POINTER)
    unpolled.store(unpolled.load() + work)
    with code.when(unpolled.load() > _WORK_BETWEEN_POLLS, rarely=True):
        unpolled.store(code.literal(0, INT64))
        with code.when(code.call(functions[0], INT32) > 0):
            code.call(functions[1], VOID)
            code.finish(code.literal(INTERRUPTED, INT32))


def _run_stage(frame: Frame, stage: Stage, function: Value) -> None:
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
        rounds: Index = 1
        if shares_rows := frame.program.shares_rows_in(stage):
            rounds = (frame.word(Word.BY_ROWS) * sum(map(rounds_of, stage.tasks))).at_least(1)
        for number in code.range(0, rounds):
            if shares_rows:
                frame.words[Word.ROUND] = code.index(number)
            code.call(dispatch, VOID, pool, function, code.parameters[0], parts)

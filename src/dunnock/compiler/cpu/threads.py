"""The thread pool's native half: how parts of a stage are claimed, and how threads wait.

Any thread claims any part, its own first, so a stage never waits for a thread that the system
has not scheduled: only for parts that have been started.
"""

from __future__ import annotations

import enum

from dunnock.compiler.cpu.program import denormals_flushed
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
from dunnock.compiler.llvm.target import Target

MAXIMUM_THREADS = 256
# A waiter yields this often, for some hundred microseconds in all, and then sleeps.
_SPINS = 400


class Shared(enum.IntEnum):
    """The pool's words. Those of different writers are 128 bytes apart, to avoid false sharing."""

    YIELD = 0
    ACQUIRE = 1
    RELEASE = 2
    STOP = 3
    DISPATCH = 4
    WANTED = 5  # The number of threads to use, or 0 until it is decided.
    STARTED = 6
    BUSY = 16
    JOB = 32  # Counts the stages started.
    STAGE = 33
    FRAME = 34
    PARTS = 35
    DONE = 48
    THREADS = 64


class Own(enum.IntEnum):
    """Each thread's words. The caller is thread 0."""

    UNCLAIMED = 0
    ASLEEP = 1
    LOCK = 2
    SIZE = 16


POOL_WORDS = Shared.THREADS + MAXIMUM_THREADS * Own.SIZE


class _Pool:
    def __init__(self, code: FunctionBuilder) -> None:
        self.code = code
        self.words = Pointer(code.parameters[0], INT64)

    def shared(self, word: Shared) -> Pointer:
        return self.words + int(word)

    def own(self, thread: Index, word: Own) -> Pointer:
        return self.words + (thread * int(Own.SIZE) + int(Shared.THREADS + word))

    def read(self, word: Pointer) -> Value:
        return self.code.emit(INT64, f"load atomic i64, {word.address} seq_cst, align 8")

    def change(self, operation: str, word: Pointer, operand: int) -> Value:
        """Atomically exchange or add, giving the value before."""
        return self.code.emit(INT64, f"atomicrmw {operation} {word.address}, i64 {operand} seq_cst")

    def take(self, flag: Pointer) -> Value:
        """Clear a flag, and tell whether this thread was the one that cleared it."""
        taken = self.code.variable(self.read(flag))  # Test, then test-and-set.
        with self.code.when(taken.load() > 0):
            taken.store(self.change("xchg", flag, 0))
        return taken.load() > 0

    def system(self, word: Shared, *arguments: Value) -> None:
        self.code.call(self.shared(word).to(POINTER).load(), INT32, *arguments)

    def wake(self, thread: Index) -> None:
        with self.code.when(self.take(self.own(thread, Own.ASLEEP))):
            self.system(Shared.RELEASE, self.own(thread, Own.LOCK).to(POINTER).load())

    def wait_for_change(self, thread: Index, word: Pointer, seen: Value) -> None:
        """Return once `word` differs from `seen`, or when woken."""
        code, spins = self.code, self.code.variable(0)
        with code.loop(lambda: self.read(word).equals(seen) & (spins.load() < _SPINS)):
            self.system(Shared.YIELD)
            spins.store(spins.load() + 1)
        with code.when(self.read(word).equals(seen)):
            asleep = self.own(thread, Own.ASLEEP)
            self.change("xchg", asleep, 1)
            # If we clear the flag, no wake-up is coming. If a waker does, it releases the lock.
            sleep = code.variable(self.read(word).equals(seen))
            with code.when(~sleep.load()):
                sleep.store(~self.take(asleep))
            with code.when(sleep.load()):
                lock = self.own(thread, Own.LOCK).to(POINTER).load()
                self.system(Shared.ACQUIRE, lock, code.literal(1, INT32))

    def run_parts(self, thread: Index) -> None:
        code, count = self.code, self.read(self.shared(Shared.PARTS))
        for turn in code.range(0, (count > thread).select(count, 0)):
            part = code.index(turn + thread)
            part = (part < count).select(part, part - count)
            with code.when(self.take(self.own(part, Own.UNCLAIMED))):
                # Read after the claim: this may be a later stage than the one we were woken for.
                stage, frame = (
                    self.shared(w).to(POINTER).load() for w in (Shared.STAGE, Shared.FRAME)
                )
                parts = self.read(self.shared(Shared.PARTS))
                code.call(stage, VOID, frame, part, parts)
                with code.when(self.change("add", self.shared(Shared.DONE), 1).equals(parts - 1)):
                    self.wake(0)


def emit_pool(target: Target) -> Module:
    module = Module(target)
    with module.function("dispatch", VOID, POINTER, POINTER, POINTER, INT64, public=True) as code:
        _dispatch(_Pool(code), *code.parameters[1:])
    with module.function("work", VOID, POINTER, INT64, public=True) as code:
        _work(_Pool(code), code.parameters[1])
    with module.function("stop", VOID, POINTER, public=True) as code:
        pool = _Pool(code)
        pool.change("xchg", pool.shared(Shared.STOP), 1)
        _announce(pool, code.index(MAXIMUM_THREADS))
    return module


def _announce(pool: _Pool, threads: Value) -> None:
    pool.change("add", pool.shared(Shared.JOB), 1)
    for thread in pool.code.range(1, threads):
        pool.wake(thread)


def _dispatch(pool: _Pool, stage: Value, frame: Value, parts: Value) -> None:
    code, done = pool.code, pool.shared(Shared.DONE)
    with code.when(pool.change("xchg", pool.shared(Shared.BUSY), 1) > 0):
        for part in code.range(0, parts):  # Another Python thread has the pool.
            code.call(stage, VOID, frame, code.index(part), parts)
        code.finish()
    for word, value in ((Shared.STAGE, stage), (Shared.FRAME, frame), (Shared.PARTS, parts)):
        pool.shared(word).store(value)
    done.store(code.index(0))
    for part in code.range(0, parts):
        pool.change("xchg", pool.own(part, Own.UNCLAIMED), 1)
    _announce(pool, parts)
    pool.run_parts(0)
    finished = code.variable(pool.read(done))
    with code.loop(lambda: finished.load() < parts):
        pool.wait_for_change(0, done, finished.load())
        finished.store(pool.read(done))
    pool.change("xchg", pool.shared(Shared.BUSY), 0)


def _work(pool: _Pool, thread: Value) -> None:
    code, job = pool.code, pool.shared(Shared.JOB)
    seen = code.variable(pool.read(job))
    with denormals_flushed(code), code.loop(lambda: pool.read(pool.shared(Shared.STOP)).equals(0)):
        pool.run_parts(thread)
        pool.wait_for_change(thread, job, seen.load())
        seen.store(pool.read(job))

"""Unoptimised machine code, made on several threads while Python writes the rest of the IR."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import queue
import threading
from collections.abc import Iterable
from typing import Any

from llvmlite.binding import ffi

from dunnock.compiler.llvm.target import Target
from dunnock.runtime.native import codegen, llvm
from dunnock.system.interrupts import uninterrupted
from dunnock.system.locks import new_lock

_MOST_THREADS = 4  # Three keep up with the one that writes and parses the IR.
# llvmlite holds one lock round every call. LLVM needs none for a module and a machine that no
# other thread uses, so this is the function without it.
_emit_unlocked = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn  # noqa: SLF001

_lock = new_lock()
atexit.register(_lock.acquire)  # As with llvmlite's lock, every thread must leave LLVM first.


def compile_drafts(sources: Iterable[str], target: Target, threads: int) -> list[bytes]:
    """An object file for each source. It computes the same bits as optimised code, more slowly."""
    processor = llvm.processor_of(target, llvm.UNOPTIMISED)
    waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()
    modules, objects = [], {}

    def work(machine: Any) -> None:
        while (module := waiting.get()) is not None:
            objects[id(module)] = _object_file(machine, module)

    # Not a `ThreadPoolExecutor`: a fork takes that module's lock, and then waits for ours.
    workers: list[threading.Thread] = []
    with _lock, contextlib.ExitStack() as opened:
        with llvm.in_llvm():
            copies = range(min(threads, _MOST_THREADS))
            own, *others = (codegen.target_machine(processor, copy) for copy in copies)
        try:
            with uninterrupted(), contextlib.suppress(RuntimeError):  # Python may be shutting down.
                for machine in others:
                    (worker := threading.Thread(target=work, args=[machine], daemon=True)).start()
                    workers.append(worker)
            for source in sources:
                with llvm.in_llvm():
                    modules.append(opened.enter_context(codegen.parsed(source, processor)))
                    waiting.put(modules[-1])
        finally:
            with uninterrupted():  # No module may be freed while a worker has it.
                for _ in copies:
                    waiting.put(None)
                work(own)
                for worker in workers:
                    worker.join()
                opened.close()
    return [objects[id(module)] for module in modules]


def _object_file(machine: Any, module: Any) -> bytes:
    """As `machine.emit_object(module)`."""
    with ffi.OutputString() as error:
        if not (buffer := _emit_unlocked(machine, module, True, error)):
            raise RuntimeError(str(error))
    start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code

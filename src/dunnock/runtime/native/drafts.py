"""Unoptimised machine code, made on several threads while Python writes the rest of the IR."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llvmlite.binding import ffi

from dunnock.compiler.llvm.target import Target
from dunnock.runtime.native import codegen, llvm
from dunnock.system.interrupts import uninterrupted
from dunnock.system.locks import new_lock

_MOST_THREADS = 3  # So many keep up with the one thread that writes and parses the IR.
# llvmlite holds one lock round every call. LLVM needs none for a module and a machine that no
# other thread uses, so this is the function without it.
_emit_unlocked = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn  # noqa: SLF001
_lock = new_lock()  # For the machines.


def compile_drafts(sources: Iterable[str], target: Target, threads: int) -> list[bytes]:
    """An object file for each source. It computes the same bits as optimised code, more slowly."""
    processor, threads = llvm.processor_of(target, llvm.UNOPTIMISED), min(threads, _MOST_THREADS)
    with _lock:
        with llvm.in_llvm():  # Copy 0 is for this thread.
            idle = [codegen.target_machine(processor, n) for n in range(1, threads + 1)]
        workers, modules = ThreadPoolExecutor(threads, "dunnock-draft"), contextlib.ExitStack()
        try:
            results = []
            for source in sources:
                with llvm.in_llvm():
                    module = modules.enter_context(codegen.parsed(source, processor))
                    results.append(workers.submit(_object_file, module, idle))
            return [result.result() for result in results]
        finally:
            with uninterrupted():  # No module may be freed while a worker has it.
                workers.shutdown(cancel_futures=True)
                modules.close()


def _object_file(module: Any, idle: list[Any]) -> bytes:
    """As `machine.emit_object(module)`, with one of the `idle` machines."""
    machine = idle.pop()
    with ffi.OutputString() as error:
        buffer = _emit_unlocked(machine, module, True, error)
        idle.append(machine)
        if not buffer:
            raise RuntimeError(str(error))
    start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code

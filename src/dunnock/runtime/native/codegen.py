"""From LLVM IR to machine code. It imports only llvmlite, so it starts quickly as a script."""

from __future__ import annotations

import contextlib
import functools
import marshal
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm

# The triple, the processor's name, its features, relocation, code model and optimisation level.
Processor = tuple[str, str, str, str, str, int]


@functools.cache
def target_machine(processor: Processor, copy: int) -> Any:
    """A machine can compile only one module at a time, so each thread needs its own `copy`."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()  # On Arm, the profile's clock is inline assembly.
    triple, cpu, features, relocation, model, level = processor
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=level, reloc=relocation, codemodel=model
    )


@contextlib.contextmanager
def parsed(source: str, processor: Processor) -> Iterator[Any]:
    """A module that shares nothing with any other."""
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple = processor[0]
        module.data_layout = str(target_machine(processor, 0).target_data)
        module.verify()
        yield module


def generate(source: str, processor: Processor, assembly: bool) -> Any:
    with parsed(source, processor) as module:
        machine = target_machine(processor, 0)
        # The kernels are written as they should run; they need only inlining, and registers.
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
        return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def _exit_with(parent: int) -> None:
    """A parent that is killed, or is a `multiprocessing` worker, can't end its helper."""
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)


if __name__ == "__main__":
    if sys.platform != "win32":  # There a parent's id outlives it, so only a failed write tells.
        threading.Thread(target=_exit_with, args=[int(sys.argv[1])], daemon=True).start()
    # LLVM tells each function's frame size only as a remark, on standard error.
    llvm.set_option("dunnock", "-pass-remarks-analysis=prologepilog")
    for job in marshal.loads(sys.stdin.buffer.read()):
        marshal.dump(generate(*job), sys.stdout.buffer)
        sys.stdout.flush()

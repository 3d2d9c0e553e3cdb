"""The multiply-add peak of one core, measured with a loop that touches no memory."""

import ctypes

from benchmarks.timing import timed
from dunnock.compiler.llvm.builder import INT64, POINTER, VOID, Kind, Pointer
from dunnock.compiler.llvm.module import Module
from dunnock.runtime.native import llvm

PASSES = 2_000_000


def peak_flops() -> float:
    target = llvm.host()
    lanes, chains, module = target.lanes("float32"), target.registers - 4, Module(target)
    with module.function("spin", VOID, POINTER, INT64, public=True) as code:
        memory = Pointer(code.parameters[0], Kind("float"))
        factor = memory.load(lanes)
        sums = [code.variable((memory + 1 + n).load(lanes)) for n in range(chains)]
        for _ in code.range(0, code.parameters[1]):
            for total in sums:
                total.store(factor.multiply_add(factor, total.load()))
        for number, total in enumerate(sums):
            (memory + number * lanes).store(total.load())
    library = llvm.load(module, ["spin"])
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library["spin"])
    memory = (ctypes.c_float * (lanes * (chains + 2)))()
    return 2 * lanes * chains * PASSES / min(timed(spin, memory, PASSES)[0] for _ in range(40))

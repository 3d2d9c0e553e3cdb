"""A graph's kernels, which every model with that graph shares, in memory and on disk."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from dataclasses import dataclass

from dunnock.compiler.canonical import Canonical
from dunnock.compiler.cuda.program import Compiled, Program, compile_graph
from dunnock.runtime.code_cache import cached
from dunnock.runtime.cuda.device import Device, Handle
from dunnock.runtime.native import llvm

_MOST_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_POLL_SECONDS = 0.1  # On Windows, Ctrl-C can't interrupt a wait.


@dataclass(frozen=True, eq=False)
class LoadedProgram:
    program: Program
    module: Handle
    kernels: dict[str, int]


def ptx_of(compiled: Compiled) -> str:
    return llvm.machine_code(str(compiled.module), compiled.module.target, assembly=True)


def code_for(canonical: Canonical, device: Device, *, distributed: bool) -> LoadedProgram:
    def build() -> tuple[Program, str]:
        compiled = compile_graph(canonical.graph(), device.gpu, distributed=distributed)
        return compiled.program, ptx_of(compiled)

    def load(program: Program, ptx: str) -> LoadedProgram:
        cuda, module, kernels = device.driver, _load_module(device, ptx), {}
        launches = (launch for segment in program.segments for launch in segment.launches)
        with device:
            for name, shared_bytes in {x.kernel: x.shared_bytes for x in launches}.items():
                kernels[name] = cuda.result_of("cuModuleGetFunction", module.value, name.encode())
                cuda.cuFuncSetAttribute(kernels[name], _MOST_SHARED_BYTES, shared_bytes)
        return LoadedProgram(program, module, kernels)

    description = f"{device.gpu} {distributed} {canonical.key}"
    return cached(device.gpu.target, description, build, load, device)


def _load_module(device: Device, ptx: str) -> Handle:
    """The driver may compile PTX for seconds. On another thread, that doesn't hold up Ctrl-C."""
    module: Future[Handle] = Future()

    def load() -> None:
        try:
            module.set_result(device.create("cuModuleLoadData", "cuModuleUnload", ptx.encode()))
        except Exception as error:
            module.set_exception(error)

    thread = threading.Thread(target=load, name="dunnock-ptx", daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(_POLL_SECONDS)
    return module.result()

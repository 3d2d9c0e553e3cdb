"""The back ends "cuda", "cuda:0", "cuda:1" and so on."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from dunnock.compiler.canonical import Canonical
from dunnock.compiler.cuda.program import compile_graph
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.printing import format_graph
from dunnock.graph.types import Array
from dunnock.runtime.backend import Backend
from dunnock.runtime.cuda.code import ptx_of
from dunnock.runtime.cuda.device import Device, DeviceArray
from dunnock.runtime.cuda.driver import driver
from dunnock.runtime.cuda.executable import CudaExecutable
from dunnock.runtime.cuda.profile import profile
from dunnock.runtime.distributed.launchers import local_rank
from dunnock.runtime.profile import Profile
from dunnock.system.locks import new_lock

_lock = new_lock()
_backends: dict[int, CudaBackend] = {}


class CudaBackend(Backend):
    queues_calls = True

    def __init__(self, device: Device) -> None:
        self.device = device

    def allocate(self, values: Array) -> Any:
        return DeviceArray(self.device, values)

    def compile(self, graph: Graph, *, distributed: bool = False) -> CudaExecutable:
        return CudaExecutable(graph, self.device, distributed=distributed)

    def forms(self, graph: Graph) -> dict[str, Callable[[], object]]:
        compiled = compile_graph(Canonical(graph).graph(), self.device.gpu)
        return {
            "lowered": lambda: format_graph(compiled.lowered),
            "schedule": lambda: compiled.program,
            "llvm": lambda: compiled.module,
            "assembly": lambda: ptx_of(compiled),
        }

    def profile(
        self, graph: Graph, batch: Batch, arguments: Sequence[Array], seconds: float
    ) -> Profile:
        return profile(self.compile(graph), batch, arguments, seconds)


def cuda_backend(number: int | None) -> CudaBackend:
    """By default the first GPU, except that the MPI ranks of one host take one each in turn."""
    with _lock:
        count = driver().result_of("cuDeviceGetCount", kind=ctypes.c_int)
        number = local_rank() % max(count, 1) if number is None else number
        if number >= count:
            raise ValueError(
                f"There is no 'cuda:{number}': this process sees {count} GPUs, from 0."
            )
        if number not in _backends:
            _backends[number] = CudaBackend(Device(number))
        return _backends[number]

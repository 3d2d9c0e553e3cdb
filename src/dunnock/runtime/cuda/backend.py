"""The back ends "cuda", "cuda:0", "cuda:1" and so on."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dunnock.compiler.canonical import Canonical
from dunnock.compiler.cuda.launches import Launch
from dunnock.compiler.cuda.program import LaunchLoop, compile_graph
from dunnock.compiler.cuda.queueing import QueueMode
from dunnock.compiler.kernels import Matmul
from dunnock.compiler.passes.lowered import Running
from dunnock.compiler.plan import Call
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.printing import format_graph
from dunnock.graph.types import Array
from dunnock.runtime.backend import Backend
from dunnock.runtime.cuda.code import ptx_of
from dunnock.runtime.cuda.device import Device, DeviceArray
from dunnock.runtime.cuda.driver import driver
from dunnock.runtime.cuda.executable import CudaExecutable
from dunnock.runtime.distributed.launchers import local_rank
from dunnock.runtime.profile import KernelTime, Profile, time_calls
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
        """The kernels that share a launch run at the same time, so they are timed together."""
        executable = self.compile(graph)
        [segment] = executable.program.segments
        observe = functools.partial(_launch_times, executable, batch, arguments)
        rounds, whole = time_calls(executable, batch, arguments, seconds, observe)
        loops = [item for item in segment.items if isinstance(item, LaunchLoop)]
        repeated = {launch for loop in loops for launch in loop.launches}
        kernels = []
        for launch in segment.launches:
            calls = [call for task in (*launch.tasks, launch.tail) if task for call in task.calls]
            layers = ", ".join(dict.fromkeys(call.origin for call in calls if call.origin))
            work = " | ".join(str(call.kernel) for call in calls)
            looped = launch in repeated or any(isinstance(call.rows, Running) for call in calls)
            time = float(np.median([each[launch] for each in rounds]))
            flops = sum(_flops(call, batch) for call in calls)
            kernels.append(KernelTime(layers, work, looped, time, flops))
        return Profile(tuple(kernels), whole)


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


def _flops(call: Call, batch: Batch) -> int:
    if not isinstance(call.kernel, Matmul):
        return 0
    rows = call.rows.layout if isinstance(call.rows, Running) else call.rows
    return 2 * call.kernel.work * batch.size(rows or 1)


def _launch_times(
    executable: CudaExecutable, batch: Batch, arguments: Sequence[Array]
) -> dict[Launch, float]:
    """Time one call. It is launched without its CUDA graph, with an event after each kernel."""
    device, cuda = executable.device, executable.device.driver
    with device:
        call = executable.send(batch, arguments, QueueMode.FIRST)
        # Prepare everything first: any time that the GPU waits for Python counts as a kernel's.
        nodes = list(call.binding.graphs.nodes(executable.program.segments[0]))
        shapes = [(*node.grid, *node.block, node.shared_bytes) for _, node in nodes]
        events = [device.event(timed=True) for _ in range(len(nodes) + 1)]
        cuda.cuEventRecord(events[0].value, device.stream)
        for (_, node), shape, event in zip(nodes, shapes, events[1:], strict=True):
            cuda.cuLaunchKernel(node.function, *shape, device.stream, node.parameters, None)
            cuda.cuEventRecord(event.value, device.stream)
        cuda.cuStreamSynchronize(device.stream)
        times: dict[Launch, float] = defaultdict(float)
        for (launch, _), pair in zip(nodes, itertools.pairwise(events), strict=True):
            handles = (event.value for event in pair)
            milliseconds = cuda.result_of("cuEventElapsedTime", *handles, kind=ctypes.c_float)
            times[launch] += milliseconds / 1000
    return times

"""Where a call's time goes on a GPU, launch by launch."""

from __future__ import annotations

import ctypes
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from dunnock.compiler.cuda.launches import Launch
from dunnock.compiler.cuda.program import LaunchLoop
from dunnock.compiler.cuda.queueing import QueueMode
from dunnock.compiler.kernels import Matmul
from dunnock.compiler.passes.lowered import Running
from dunnock.compiler.plan import Call
from dunnock.graph.batch import Batch
from dunnock.graph.types import Array
from dunnock.runtime.cuda.executable import CudaExecutable
from dunnock.runtime.profile import KernelTime, Profile, measured


def profile(
    executable: CudaExecutable, batch: Batch, arguments: Sequence[Array], seconds: float
) -> Profile:
    """The kernels that share a launch run at the same time, so they are timed together."""
    [segment] = executable.program.segments
    rounds, whole = measured(
        executable, batch, arguments, seconds, lambda: _launch_times(executable, batch, arguments)
    )
    repeated = {x for item in segment.items if isinstance(item, LaunchLoop) for x in item.launches}
    kernels = []
    for launch in segment.launches:
        calls = [call for task in (*launch.tasks, launch.tail) if task for call in task.calls]
        layers = ", ".join(dict.fromkeys(call.origin for call in calls if call.origin))
        work = " | ".join(str(call.kernel) for call in calls)
        looped = launch in repeated or any(isinstance(call.rows, Running) for call in calls)
        time = float(np.median([each[launch] for each in rounds]))
        kernels.append(KernelTime(layers, work, looped, time, sum(_flops(x, batch) for x in calls)))
    return Profile(tuple(kernels), whole)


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
    events, launches = [], []

    def record() -> None:
        events.append(device.create("cuEventCreate", "cuEventDestroy_v2", 0))
        cuda.cuEventRecord(events[-1].value, device.stream)

    with device:
        call = executable.send(batch, arguments, QueueMode.FIRST)
        record()
        for launch, node in call.binding.graphs.nodes(executable.program.segments[0]):
            shape = *node.grid, *node.block, node.shared_bytes
            cuda.cuLaunchKernel(node.function, *shape, device.stream, node.parameters, None)
            launches.append(launch)
            record()
        cuda.cuStreamSynchronize(device.stream)
        times: dict[Launch, float] = defaultdict(float)
        for launch, pair in zip(launches, itertools.pairwise(events), strict=True):
            handles = (event.value for event in pair)
            times[launch] += (
                cuda.result_of("cuEventElapsedTime", *handles, kind=ctypes.c_float) / 1000
            )
    return times

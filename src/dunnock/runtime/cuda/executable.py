"""A call on a GPU: one host-to-device copy, one CUDA graph launch, and one copy back."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.compiler.buffers import Buffer
from dunnock.compiler.canonical import Canonical
from dunnock.compiler.cuda.queueing import SKIPPED, QueueMode
from dunnock.data.fields import bytes_of
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.types import Array, require
from dunnock.ops.control import Check
from dunnock.ops.leaves import Variable
from dunnock.runtime.cuda.code import code_for
from dunnock.runtime.cuda.device import Device, Handle
from dunnock.runtime.cuda.workspace import BatchBinding, Workspace, address_on
from dunnock.runtime.executable import Executable, QueuedCall, row_elements
from dunnock.runtime.process_group import DistributedBatch
from dunnock.runtime.variables import versions_of
from dunnock.system.locks import new_lock
from dunnock.system.resources import require_memory

_MOST_QUEUED, _QUEUED_BYTES = 32, 2**26  # Pinned memory is scarce, so fewer large batches queue.
_CHUNK_FACTOR = 8  # A large data set goes in chunks this much larger than on a CPU.


@dataclass
class _Staging:
    """One call's pinned staging buffer, and the event that marks the end of its use."""

    block: Array
    address: int
    event: Handle
    is_in_use: bool = False  # The GPU may yet read or write the block.


class CudaExecutable(Executable):
    def __init__(self, graph: Graph, device: Device, *, distributed: bool = False) -> None:
        super().__init__(graph)
        written = (leaf.op for leaf, _ in graph.updates)
        assert all(isinstance(op, Variable) and address_on(device, op) for op in written)
        canonical = Canonical(graph)
        code = code_for(canonical, device, distributed=distributed)
        self.device, self.program = device, code.program
        self.workspace = Workspace(device, code, canonical.parameters)
        self._versions = versions_of(leaf for leaf, _ in graph.updates)
        self._idle: list[_Staging] = []
        self._lock = new_lock()  # A call's copies and launch go into the stream together.
        scratch = self.workspace.row_bytes // (4 * _CHUNK_FACTOR)
        self.elements_per_row = scratch + row_elements(graph.inputs + graph.outputs)

    def _run(self, batch: Batch, arguments: Sequence[Array]) -> list[Array]:
        require_memory(bytes_of((y.type for y in self.graph.outputs), batch))
        return self._start(batch, arguments, QueueMode.FIRST).results()

    def start(
        self, batch: Batch, arguments: Sequence[Array], behind: QueuedCall | None
    ) -> CudaCall:
        mode = QueueMode.FIRST
        if isinstance(behind, CudaCall) and behind.executable is self:
            mode = QueueMode.BEHIND
        elif isinstance(behind, CudaCall) and not behind.succeeds():
            mode = QueueMode.CANCELLED  # It can't see another executable's fault on the GPU.
        return self.access.run(lambda: self._start(batch, arguments, mode))

    def _start(self, batch: Batch, arguments: Sequence[Array], mode: QueueMode) -> CudaCall:
        device, cuda = self.device, self.device.driver
        with self._lock, device:
            for version in self._versions:
                version.array[...] += 1
            call = self.send(batch, arguments, mode)
            graphs, staging = call.binding.graphs, call.staging
            for segment, graph in zip(self.program.segments, graphs.segments, strict=True):
                if graph:
                    cuda.cuGraphLaunch(graph.value, device.stream)
                if segment.partials and isinstance(batch, DistributedBatch):
                    self._all_reduce(batch, segment.partials, graphs.addresses)
            start = graphs.layout.returned_start
            source, size = graphs.arena.value + start, call.binding.returned_bytes
            cuda.cuMemcpyDtoHAsync_v2(staging.address + start, source, size, device.stream)
            cuda.cuEventRecord(staging.event.value, device.stream)
        return call

    def send(self, batch: Batch, arguments: Sequence[Array], mode: QueueMode) -> CudaCall:
        """Queue the copy of a call's inputs."""
        binding = self.workspace.bind(batch)
        call = CudaCall(self, batch, binding, self._staging(binding.graphs.layout.host_bytes))
        weakref.finalize(call, self._idle.append, call.staging).atexit = False
        call.staging.is_in_use = True
        call.staging.block.view("int32")[binding.count_places] = binding.counts
        for buffer, array in zip(self.program.inputs, arguments, strict=False):
            place = call.array(buffer)
            require(array.shape == place.shape, "An array changed its shape in use.")
            place[...] = array
        call.array(self.program.inputs[-1])[...] = mode
        for buffer, evaluate in self.workspace.per_call.items():
            values = np.asarray(evaluate(batch))
            call.array(buffer, values.shape)[...] = values
        copy, arena = self.device.driver.cuMemcpyHtoDAsync_v2, binding.graphs.arena.value
        copy(arena, call.staging.address, binding.sent_bytes, self.device.stream)
        return call

    def _staging(self, size: int) -> _Staging:
        if self._idle and (staging := self._idle.pop()).block.size >= size:
            if staging.is_in_use:  # Its call was cancelled, or Ctrl-C ended the wait for it.
                self.device.driver.cuStreamSynchronize(self.device.stream)
            return staging
        block = self.device.pinned(size)
        return _Staging(block, block.ctypes.data, self.device.event(timed=False))

    def _all_reduce(
        self, batch: DistributedBatch, partials: Mapping[Buffer, str], addresses: dict[Buffer, int]
    ) -> None:
        """Combine the ranks' partial results on the host, in one message for each dtype and op."""
        for kind in dict.fromkeys((x.type.dtype, combine) for x, combine in partials.items()):
            alike = [x for x, combine in partials.items() if (x.type.dtype, combine) == kind]
            alike = [x for x in alike if x in addresses]
            arrays = [np.empty(x.type.row_size, x.type.dtype) for x in alike]
            for buffer, array in zip(alike, arrays, strict=True):
                self.device.download(array, addresses[buffer])
            batch.group.all_reduce(arrays, kind[1])
            for buffer, array in zip(alike, arrays, strict=True):
                self.device.upload(addresses[buffer], array)


class CudaCall(QueuedCall):
    executable: CudaExecutable

    def __init__(
        self, executable: CudaExecutable, batch: Batch, binding: BatchBinding, staging: _Staging
    ) -> None:
        self.executable, self.batch = executable, batch
        self.binding, self.staging = binding, staging
        self.room = max(min(_QUEUED_BYTES // staging.block.size, _MOST_QUEUED), 2)
        self._fault: int | None = None

    def array(self, buffer: Buffer, shape: tuple[int, ...] | None = None) -> Array:
        """A buffer's view in the staging memory."""
        shape = self.batch.shape(buffer.type.shape) if shape is None else shape
        offset = self.binding.graphs.layout.offsets[buffer]
        return np.ndarray(shape, buffer.type.dtype, self.staging.block, offset)

    @property
    def arguments(self) -> list[Array]:
        return [self.array(buffer) for buffer in self.executable.program.inputs[:-1]]

    def cancel(self) -> None:
        """This works until the stream reaches the call's copy, which reads the staging memory."""
        if self._fault is None:
            self.array(self.executable.program.inputs[-1])[...] = QueueMode.CANCELLED

    def wait(self, *, is_over: bool = False) -> None:
        if self._fault is None:
            if not is_over:
                with (device := self.executable.device):
                    device.driver.cuEventSynchronize(self.staging.event.value)
            self._fault = int(self.array(self.executable.program.fault))
            self.staging.is_in_use = False

    def failure(self) -> Check | None:
        self.wait()
        if not self._fault or self._fault == SKIPPED:
            return None
        return self.executable.program.checks[-self._fault]

    def succeeds(self) -> bool:
        self.wait()
        return not self._fault

    def results(self) -> list[Array]:
        if failure := self.failure():
            self.executable.explain_failure(failure, self.batch, self.arguments)
        return [self.array(buffer).copy() for buffer in self.executable.program.outputs]

"""A program's launches as CUDA graphs, for one layout of its memory."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator

import numpy as np

from dunnock.compiler.buffers import Buffer
from dunnock.compiler.cuda.batch_tables import TimeSlots
from dunnock.compiler.cuda.gpu import THREADS
from dunnock.compiler.cuda.launches import BlockCount, Launch
from dunnock.compiler.cuda.program import LaunchList, LaunchLoop
from dunnock.graph.types import ITEM_BYTES
from dunnock.runtime.cuda.code import LoadedProgram
from dunnock.runtime.cuda.device import Device, DeviceArray, Handle
from dunnock.runtime.cuda.driver import KernelNode
from dunnock.runtime.cuda.memory_layout import MemoryLayout


class CudaGraphs:
    """`segments` has an executable graph for each segment that launches anything."""

    def __init__(
        self,
        device: Device,
        code: LoadedProgram,
        layout: MemoryLayout,
        arena: Handle,
        bound: dict[Buffer, int],
    ) -> None:
        self._device, self._code, self.layout, self.arena = device, code, layout, arena
        self.addresses = {x: arena.value + offset for x, offset in layout.offsets.items()} | bound
        self._tables: list[DeviceArray] = []
        self.segments = [*map(self._instantiate, code.program.segments)]

    def nodes(self, segment: LaunchList) -> Iterator[tuple[Launch, KernelNode]]:
        """Each launch in turn, with its loops unrolled. A node keeps its parameters alive."""
        capacity = self.layout.capacity
        for item in segment.items:
            launches = item.launches if isinstance(item, LaunchLoop) else [item]
            times = capacity[TimeSlots(item.layout)] if isinstance(item, LaunchLoop) else 1
            described = [(launch, *self._words(launch)) for launch in launches]
            for time in range(times):
                for launch, words, drifts, blocks in described:
                    parameter = words + time * drifts
                    if launch.in_memory:
                        self._tables.append(DeviceArray(self._device, parameter))
                        parameter = np.array([self._tables[-1].address])
                    parameters = ctypes.pointer(parameter.ctypes.data_as(ctypes.c_void_p))
                    shape = (blocks, 1, 1), (THREADS, 1, 1), launch.shared_bytes
                    kernel = self._code.kernels[launch.kernel]
                    yield launch, KernelNode(kernel, *shape, parameters)

    def _words(self, launch: Launch) -> tuple[np.ndarray, np.ndarray, int]:
        """A launch's parameters, their increments for each time step, and its grid size."""
        words, blocks = np.zeros((2, len(launch.words)), "int64"), 0
        for number, word in enumerate(launch.words):
            if isinstance(word, BlockCount):
                words[0, number] = each = word.code.blocks(self.layout.capacity.of(word.rows))
                blocks += each * word.tasks
            else:
                view, size = word.view, ITEM_BYTES[word.view.buffer.type.dtype]
                words[0, number] = self.addresses[view.buffer] + view.offset * size
                words[1, number] = word.drift * size
        return words[0], words[1], blocks

    def _instantiate(self, segment: LaunchList) -> Handle | None:
        if not segment.items:
            return None
        device, cuda = self._device, self._device.driver
        with device:
            graph, last = cuda.result_of("cuGraphCreate", 0), None
            try:
                for _, node in self.nodes(segment):
                    after = (ctypes.byref(ctypes.c_void_p(last)), 1) if last else (None, 0)
                    last = cuda.result_of("cuGraphAddKernelNode", graph, *after, ctypes.byref(node))
                return device.create("cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, 0)
            finally:
                cuda.cuGraphDestroy(graph)

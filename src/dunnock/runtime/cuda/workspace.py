"""A program's memory on a GPU, bound to one model's arrays, and its graphs for each size."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.compiler.buffers import Buffer, place
from dunnock.compiler.canonical import Parameter
from dunnock.compiler.cuda.batch_tables import PersistentScalar, RowCount, TimeSlots
from dunnock.compiler.cuda.indices import MOST_INDICES, ceil_pow2, floor_pow2, round_up
from dunnock.graph.batch import Batch
from dunnock.graph.types import Array, Rows
from dunnock.ops.leaves import Constant, Variable
from dunnock.runtime.cuda.code import LoadedProgram
from dunnock.runtime.cuda.device import Device, DeviceArray, Handle
from dunnock.runtime.cuda.graphs import CudaGraphs
from dunnock.runtime.cuda.memory_layout import Capacity, MemoryLayout, counted_rows, end_to_end
from dunnock.system.bounded_cache import BoundedCache

_MOST_GRAPHS = 16
_SLACK = 4  # A graph serves batches down to this fraction of its capacity.
_LARGE_BYTES = 2**28  # Past this, a capacity is rounded up by an eighth at most, and not doubled.


@dataclass(frozen=True)
class BatchBinding:
    """The graphs and the copy sizes for every batch with the same numbers of rows.

    `counts` are row counts for the kernels, and `count_places` their int32 indices in staging.
    """

    graphs: CudaGraphs
    count_places: Array
    counts: Array
    sent_bytes: int
    returned_bytes: int


class Workspace:
    """Calls run one after another on the GPU, so they all share one arena.

    Tables, and variables that aren't on this GPU, such as a learning rate, are uploaded with each
    batch. `per_call` has the function that gives each one's value.
    """

    def __init__(
        self, device: Device, code: LoadedProgram, parameters: Sequence[Variable | Constant]
    ) -> None:
        self._device, self._code, program = device, code, code.program
        lives = program.lives
        self._returned = [program.fault, *program.outputs]
        self._scratch = {x: lives[x] for x in lives if not x.leaf and x not in self._returned}
        self._bound: dict[Buffer, int] = {}
        self._counts: dict[Buffer, RowCount] = {}
        self.per_call: dict[Buffer, Callable[[Batch], Array]] = {}
        constants: dict[Buffer, Array] = {}
        for buffer in (each for each in lives if each not in program.inputs):
            op = buffer.leaf and buffer.leaf.op
            op = parameters[op.index] if isinstance(op, Parameter) else op
            if isinstance(op, Constant | PersistentScalar):
                constants[buffer] = op.array if isinstance(op, Constant) else np.zeros((), "int32")
            elif isinstance(op, Variable) and (address := address_on(device, op)):
                self._bound[buffer] = address
            elif isinstance(op, RowCount):
                self._counts[buffer] = op
            elif op:
                self.per_call[buffer] = op.evaluate
        self._bind_constants(constants)

        self._sent = [*self._counts, *self.per_call, *program.inputs]
        used = [each.type.rows for each in (*lives, *self._sent, *self._returned)]
        used += [op.rows for op in self._counts.values()]
        self._rows = list(dict.fromkeys(filter(None, map(counted_rows, used))))
        self._arena: tuple[Handle | None, int] = None, 0
        self._graphs: deque[CudaGraphs] = deque(maxlen=_MOST_GRAPHS)
        self._bindings: BoundedCache[tuple[int, ...], BatchBinding] = BoundedCache()

    def _bind_constants(self, constants: dict[Buffer, Array]) -> None:
        offsets, size = end_to_end(constants, Capacity())
        block = np.zeros(size, "uint8")
        for buffer, array in constants.items():
            np.ndarray(array.shape, array.dtype, block, offsets[buffer])[...] = array
        self._constants = DeviceArray(self._device, block)
        self._bound |= {x: self._constants.address + offset for x, offset in offsets.items()}

    @property
    def row_bytes(self) -> int:
        """About how much scratch a call takes for each row of its batch."""
        lives = {
            x: life for x, life in self._scratch.items() if counted_rows(x.type.rows) == x.type.rows
        }
        return place(lives, lambda buffer: buffer.row_bytes * bool(buffer.type.rows))[1]

    def bind(self, batch: Batch) -> BatchBinding:
        sizes = tuple(
            rows.count(batch) if isinstance(rows, TimeSlots) else batch.size(rows)
            for rows in self._rows
        )
        binding = self._bindings.get(sizes)
        if binding is None:
            binding = self._new_binding(batch, dict(zip(self._rows, sizes, strict=True)))
            self._bindings[sizes] = binding
        return binding

    def _new_binding(self, batch: Batch, sizes: dict[Rows, int]) -> BatchBinding:
        for rows, per_row in self._code.program.widest.items():
            if (count := per_row * Capacity(sizes).of(rows)) > MOST_INDICES:
                raise MemoryError(
                    f"On a GPU one operation takes at most {MOST_INDICES:,} values, and this has "
                    f"{count:,}. Use a smaller batch."
                )
        wanted = {rows: max(size, 1) for rows, size in sizes.items()}
        fitting = (x for x in self._graphs if x.layout.capacity.holds(wanted, _SLACK))
        graphs = next(fitting, None) or self._new_graphs(wanted)
        layout, offsets = graphs.layout, graphs.layout.offsets
        sent, returned = (
            offsets[last] + Capacity(sizes).of(last.type.rows) * last.row_bytes
            for last in (layout.last_sent, layout.last_returned)
        )
        places = np.array([offsets[buffer] // 4 for buffer in self._counts], int)
        counts = np.array([op.evaluate(batch) for op in self._counts.values()], "int32")
        return BatchBinding(graphs, places, counts, sent, returned - layout.returned_start)

    def _new_graphs(self, sizes: dict[Rows, int]) -> CudaGraphs:
        layout = self._layout(sizes, ceil_pow2)
        if layout.bytes > _LARGE_BYTES:
            layout = self._layout(sizes, lambda size: round_up(size, floor_pow2(size // 8)))
        if layout.bytes > self._arena[1] or len(self._graphs) == _MOST_GRAPHS:
            self._bindings.clear()  # They would keep evicted graphs alive.
        if layout.bytes > self._arena[1]:
            self._graphs.clear()
            self._arena = None, 0  # Free the old arena first, to make room.
            self._arena = self._device.allocate(layout.bytes), layout.bytes
        assert self._arena[0]
        graphs = CudaGraphs(self._device, self._code, layout, self._arena[0], self._bound)
        self._graphs.append(graphs)
        return graphs

    def _layout(self, sizes: dict[Rows, int], rounded: Callable[[int], int]) -> MemoryLayout:
        capacity = {x: n if isinstance(x, TimeSlots) else rounded(n) for x, n in sizes.items()}
        return MemoryLayout(Capacity(capacity), self._sent, self._returned, self._scratch)


def address_on(device: Device, variable: Variable) -> int | None:
    array: object = variable.storage.array
    return array.address if isinstance(array, DeviceArray) and array.device is device else None

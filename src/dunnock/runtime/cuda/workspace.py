"""A program's memory on a GPU, bound to one model's arrays, and its graphs for each size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.compiler.buffers import Buffer, place
from dunnock.compiler.canonical import Parameter
from dunnock.compiler.cuda.indices import MOST_INDICES, power_above, power_below, round_up
from dunnock.compiler.cuda.tables import Cell, RowCount, TimeSlots
from dunnock.graph.batch import Batch
from dunnock.graph.node import Op
from dunnock.graph.types import Array, Rows
from dunnock.ops.leaves import Constant, Variable
from dunnock.runtime.cuda.code import Code
from dunnock.runtime.cuda.device import Device, DeviceArray, Owned
from dunnock.runtime.cuda.graphs import Graphs
from dunnock.runtime.cuda.layout import Capacity, Layout, counted_rows, end_to_end
from dunnock.system.bounded_cache import BoundedCache

_MOST_GRAPHS = 16
_SLACK = 4  # A graph serves batches down to this fraction of its capacity.
_LARGE_BYTES = 2**28  # Past this, a capacity is rounded up by an eighth at most, and not doubled.


@dataclass(frozen=True)
class Fit:
    """What serves every batch with the same numbers of rows.

    `counts` go to `count_places`, which number the int32s of the host's block.
    """

    graphs: Graphs
    count_places: Array
    counts: Array
    sent_bytes: int
    returned_bytes: int


class Workspace:
    """Calls run one after another on the GPU, so they all share one arena.

    Variables that aren't on this GPU, such as a learning rate, travel with each batch, as its
    tables do. `travelling` has the function that gives each.
    """

    def __init__(
        self, device: Device, code: Code, parameters: Sequence[Variable | Constant]
    ) -> None:
        self._device, self._code, program = device, code, code.program
        lives = program.lives
        self._returned = [program.fault, *program.outputs]
        self._scratch = {x: lives[x] for x in lives if not x.leaf and x not in self._returned}
        self._bound: dict[Buffer, int] = {}
        self._counts: dict[Buffer, Op] = {}
        self.travelling: dict[Buffer, Callable[[Batch], Array]] = {}
        constants: dict[Buffer, Array] = {}
        for buffer in (each for each in lives if each not in program.inputs):
            op = buffer.leaf and buffer.leaf.op
            op = parameters[op.index] if isinstance(op, Parameter) else op
            if isinstance(op, Constant | Cell):
                constants[buffer] = op.array if isinstance(op, Constant) else np.zeros((), "int32")
            elif isinstance(op, Variable) and (address := address_on(device, op)):
                self._bound[buffer] = address
            elif isinstance(op, RowCount):
                self._counts[buffer] = op
            elif op:
                self.travelling[buffer] = op.evaluate
        self._bind_constants(constants)

        self._sent = [*self._counts, *self.travelling, *program.inputs]
        used = [each.type.rows for each in (*lives, *self._sent, *self._returned)]
        used += [op.rows for op in self._counts.values() if isinstance(op, RowCount)]
        self._rows = list(dict.fromkeys(filter(None, map(counted_rows, used))))
        self._arena: tuple[Owned | None, int] = None, 0
        self._graphs: BoundedCache[int, Graphs] = BoundedCache(_MOST_GRAPHS)
        self._fits: BoundedCache[tuple[int, ...], Fit] = BoundedCache()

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

    def fit(self, batch: Batch) -> Fit:
        sizes = tuple(
            rows.count(batch) if isinstance(rows, TimeSlots) else batch.size(rows)
            for rows in self._rows
        )
        fit = self._fits.get(sizes)
        if fit is None:
            fit = self._new_fit(batch, dict(zip(self._rows, sizes, strict=True)))
            self._fits[sizes] = fit
        return fit

    def _new_fit(self, batch: Batch, sizes: dict[Rows, int]) -> Fit:
        for rows, per_row in self._code.program.widest.items():
            if (count := per_row * Capacity(sizes).of(rows)) > MOST_INDICES:
                raise MemoryError(
                    f"On a GPU one operation takes at most {MOST_INDICES:,} values, and this has "
                    f"{count:,}. Use a smaller batch."
                )
        wanted = {rows: max(size, 1) for rows, size in sizes.items()}
        fitting = (x for x in self._graphs.values() if x.layout.capacity.holds(wanted, _SLACK))
        graphs = next(fitting, None) or self._new_graphs(wanted)
        layout, offsets = graphs.layout, graphs.layout.offsets
        sent, returned = (
            offsets[last] + Capacity(sizes).of(last.type.rows) * last.row_bytes
            for last in (layout.last_sent, layout.last_returned)
        )
        places = np.array([offsets[buffer] // 4 for buffer in self._counts], int)
        counts = np.array([op.evaluate(batch) for op in self._counts.values()], "int32")
        return Fit(graphs, places, counts, sent, returned - layout.returned_start)

    def _new_graphs(self, sizes: dict[Rows, int]) -> Graphs:
        layout = self._layout(sizes, power_above)
        if layout.bytes > _LARGE_BYTES:
            layout = self._layout(sizes, lambda size: round_up(size, power_below(size // 8)))
        if layout.bytes > self._arena[1] or len(self._graphs) == _MOST_GRAPHS:
            self._fits.clear()  # They would keep the graphs that are dropped.
        if layout.bytes > self._arena[1]:
            self._graphs.clear()
            self._arena = None, 0  # The old one may be what leaves no room.
            self._arena = self._device.allocate(layout.bytes), layout.bytes
        assert self._arena[0]
        graphs = Graphs(self._device, self._code, layout, self._arena[0], self._bound)
        self._graphs[id(graphs)] = graphs
        return graphs

    def _layout(self, sizes: dict[Rows, int], rounded: Callable[[int], int]) -> Layout:
        capacity = {x: n if isinstance(x, TimeSlots) else rounded(n) for x, n in sizes.items()}
        return Layout(Capacity(capacity), self._sent, self._returned, self._scratch)


def address_on(device: Device, variable: Variable) -> int | None:
    array: object = variable.storage.array
    return array.address if isinstance(array, DeviceArray) and array.device is device else None

"""Vectors that hold several rows each, for a last axis as short as a pixel's colours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from dunnock.compiler.cpu.kernels.elements import Elements, reduce_lanes
from dunnock.compiler.cpu.kernels.iteration import Lanes, Position
from dunnock.compiler.kernels import Map, Role, Store
from dunnock.compiler.llvm.builder import FunctionBuilder, Value
from dunnock.compiler.llvm.functions import FUNCTIONS

_MOST_REGISTERS = 3


def rows_per_vector(nest: Map, lanes: int) -> int:
    """The fewest rows that fill whole registers, or 1 if rows can't or needn't be joined."""
    if len(nest.axes) < 2:
        return 1
    *_, rows, columns = nest.axes
    if columns.scaled or columns.role is not Role.KEPT or not 0 < 2 * columns.extent <= lanes:
        return 1
    width = math.lcm(columns.extent, lanes)
    count = width // columns.extent
    if width > _MOST_REGISTERS * lanes or rows.extent % count:
        return 1

    written = {store.access for store in nest.stores}
    for slot, access in enumerate(nest.accesses):
        strides = access.strides[-2:]
        planar = strides[0] == 1 and slot not in written
        if access.lookup or not (planar or strides in ((columns.extent, 1), (0, 1), (0, 0))):
            return 1
    return 1 if any(store.accumulates for store in nest.stores) else count


class JoinedRows(Elements):
    """The elements of a nest whose last axis now runs through `count` rows, as one vector.

    An access is contiguous, or the same for every row. An operand may also be planar: for each
    column, its rows lie side by side.
    """

    def __init__(
        self, code: FunctionBuilder, nest: Map, addresses: Sequence[Value], count: int
    ) -> None:
        *outer, rows, columns = nest.axes
        self._rows, self._columns = count, columns.extent
        self._strides = [access.strides[-2:] for access in nest.accesses]
        rows = replace(rows, extent=rows.extent // count)
        columns = replace(columns, extent=columns.extent * count)
        accesses = tuple(
            replace(access, strides=(*access.strides[:-2], down * count, int(bool(down or across))))
            for access, (down, across) in zip(nest.accesses, self._strides, strict=True)
        )
        joined = replace(nest, axes=(*outer, rows, columns), accesses=accesses)
        super().__init__(code, joined, addresses, len(nest.axes) - 1)

    def load(self, slot: int, position: Position, lanes: Lanes) -> Value:
        (down, across), columns, width = self._strides[slot], self._columns, lanes.width
        if (down, across) == (0, 1):
            return self.locate(slot, position).load(columns).shuffle([*range(columns)] * self._rows)
        if down != 1:
            return super().load(slot, position, lanes)
        start, rows = self.locate(slot, position), [lane // columns for lane in range(width)]
        vector = start.load(self._rows).shuffle(rows)
        for column in range(1, columns if across else 1):
            plane = (start + column * across).load(self._rows).shuffle(rows)
            blend = [lane + width * (lane % columns == column) for lane in range(width)]
            vector = vector.shuffle(blend, plane)
        return vector

    def write(self, store: Store, position: Position, lanes: Lanes, value: Value) -> None:
        if store.combine and self._strides[store.access] == (0, 1):
            value = reduce_lanes(FUNCTIONS[store.combine], value, self._columns)
            lanes = Lanes(self._columns, self._columns)
        super().write(store, position, lanes, value)

"""Panels of a matmul's right operand, one tile wide: read in place, or packed on the stack."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.compiler.cpu.kernels.elements import Elements, load_vector
from dunnock.compiler.cpu.kernels.iteration import Lanes, Position, Span, Walker
from dunnock.compiler.cpu.kernels.transpose import copy_columns
from dunnock.compiler.cpu.matmul.tiling import lanes_for
from dunnock.compiler.kernels import RIGHT, Matmul, Role
from dunnock.compiler.llvm.builder import Pointer, Value, offset
from dunnock.compiler.llvm.target import CACHE_LINE

_L1_SETS, _L1_WAYS = 64, 8
_NEAR_BYTES = 128 * 1024  # Weights this small stay in L2, which feeds a tile fast enough.


@dataclass(frozen=True)
class Panel:
    """The right operand's columns that one tile reads."""

    pointer: Pointer
    strides: Sequence[int]
    vectors: Sequence[Lanes]
    overlap: int = 0  # The last vector begins this many columns early, so that it needs no mask.
    padding: int = 0  # It ends with this many lanes that aren't columns.

    @property
    def live_half(self) -> range | None:
        """The half of the last vector that holds all its real columns, if they fit in half."""
        width = self.vectors[-1].width
        if 2 * max(self.overlap, self.padding) < width:
            return None
        return range(width // 2, width) if self.overlap else range(width // 2)

    def load(self, k: Position) -> list[Value]:
        start, width = self.pointer + offset(self.strides, k), self.vectors[0].width
        columns = [number * width for number in range(len(self.vectors))]
        columns[-1] -= self.overlap
        return [load_vector(start + n, each) for n, each in zip(columns, self.vectors, strict=True)]

    def in_order(self, sums: list[Value]) -> list[Value]:
        """A row of sums, with the last vector shifted to undo the overlap."""
        if not self.overlap:
            return sums
        return [
            *sums[:-1],
            sums[-1].shuffle(range(self.overlap, self.overlap + sums[-1].kind.lanes)),
        ]


class Panels:
    def __init__(self, nest: Matmul, elements: Elements, walker: Walker) -> None:
        self.elements, self.walker = elements, walker
        self.code, self.nest, self.axis = elements.code, nest, elements.axis
        dtype, columns = self.nest.accesses[RIGHT].dtype, self.nest.axes[self.axis].extent
        self.lanes = lanes_for(self.code.target, dtype, self.nest.packed or columns)
        self.element = elements.pointers[RIGHT].element
        self.strides = self.nest.accesses[RIGHT].strides

    def crowd_l1(self, vectors: int, depth_block: int) -> bool:
        """Whether an unpacked panel would straddle cache lines or cause conflict misses."""
        depth = self.nest.axes_of(Role.REDUCED)
        pitch = abs(self.strides[depth[-1]]) * self.element.bits // 8
        compact = pitch <= 2 * vectors * self.code.target.vector_bits // 8
        near = not self.nest.axes[depth[0]].scaled and pitch * self.nest.size(depth) <= _NEAR_BYTES
        if compact or near or self.nest.is_depthwise or self.code.target.has_small_stack:
            return False
        sets = _L1_SETS * CACHE_LINE // max(math.gcd(pitch, _L1_SETS * CACHE_LINE), CACHE_LINE)
        conflicts = sets <= _L1_SETS // 4 and depth_block > sets * _L1_WAYS // 2
        return conflicts or (pitch % CACHE_LINE > 0 and pitch > 8 * CACHE_LINE)

    def in_place(self, at: Position, vectors: Sequence[Lanes]) -> Panel:
        pointer, (*others, last) = self.elements.locate(RIGHT, at), vectors
        assert isinstance(last.count, int)
        if self.nest.packed:
            return self._filled(pointer, self.strides, vectors)
        if self.nest.axes[self.axis].extent < self.lanes or self.nest.is_depthwise:
            return Panel(pointer, self.strides, vectors)
        whole = [*others, Lanes(self.lanes, self.lanes)]
        return Panel(pointer, self.strides, whole, self.lanes - last.count)

    def packed(self, at: Position, depth: list[Span], vectors: Sequence[Lanes]) -> Panel:
        """Copy a panel to the stack, row after row, filling its last vector with zeros."""
        strides = [0] * len(self.nest.axes)
        size = len(vectors) * self.lanes
        for span in reversed(depth):
            strides[span.axis], size = size, size * span.most
        starts = {span.axis: span.start for span in depth}
        copy = self.code.allocate(self.element, size) + (0 - offset(strides, starts))

        *outer, last = depth
        transposed = self.elements.is_scattered(RIGHT) and self.strides[last.axis] == 1
        for k in self.walker.grid(outer if transposed else depth):
            row = copy + offset(strides, k)
            with self.elements.relative_to(at | k):
                if transposed:
                    self._transpose(last, vectors, row, strides[last.axis])
                    continue
                for number, lanes in enumerate(vectors):
                    column = number * self.lanes
                    row[column] = self.elements.load(RIGHT, {self.axis: column}, lanes)
        return self._filled(copy, strides, vectors)

    def _transpose(self, depth: Span, vectors: Sequence[Lanes], copy: Pointer, pitch: int) -> None:
        """A square takes many instructions, so the vectors are a loop and are not unrolled."""
        columns = Span(self.axis, 0, sum(each.count for each in vectors), len(vectors) * self.lanes)
        stride = self.strides[self.axis]
        for column, lanes in self.walker.vectors(columns, [self.lanes]):
            source = self.elements.locate(RIGHT, {self.axis: column})
            copy_columns(self.walker, depth, lanes, source, stride, copy + column, pitch, fill=True)

    def _filled(self, pointer: Pointer, strides: Sequence[int], vectors: Sequence[Lanes]) -> Panel:
        """A panel whose last vector is filled with zeros."""
        whole, count = [Lanes(self.lanes, self.lanes)] * len(vectors), vectors[-1].count
        assert isinstance(count, int)
        return Panel(pointer, strides, whole, padding=self.lanes - count)

"""The ways that kernels walk their axes: in blocks, in grids and in vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dunnock.compiler.kernels import Axis
from dunnock.compiler.llvm.builder import BOOL, FunctionBuilder, Index, Value

Position = dict[int, Index]  # An index for each axis, by its number. A missing one is 0.


@dataclass(frozen=True)
class Span:
    """Part of an axis: `count` indices from `start`, and never more than `most`."""

    axis: int
    start: Index
    count: Index
    most: int


@dataclass(frozen=True)
class Lanes:
    """A vector of `width` lanes, of which all but the first `count` are masked."""

    width: int
    count: Index

    @property
    def is_full(self) -> bool:
        return isinstance(self.count, int) and self.count == self.width

    def mask(self, code: FunctionBuilder) -> Value:
        if isinstance(self.count, int):
            return code.vector([int(lane < self.count) for lane in range(self.width)], "i1")
        return code.vector(range(self.width), "i32") < self.count.convert("i32").splat(self.width)


class Walker:
    """Emits loops over the axes of a nest that is called with `rows` rows."""

    def __init__(self, code: FunctionBuilder, axes: Sequence[Axis], rows: Value) -> None:
        self.code, self.axes, self.rows = code, axes, rows

    def whole(self, numbers: Sequence[int]) -> list[Span]:
        return [Span(n, 0, self.extent(n), self.axes[n].extent) for n in numbers]

    def extent(self, number: int) -> Index:
        axis = self.axes[number]
        return self.rows * axis.extent if axis.scaled else axis.extent

    def grid(self, spans: Sequence[Span], unroll: int = 1) -> Iterator[Position]:
        """Nested loops, of which the innermost are unrolled up to `unroll` passes in all."""
        if not spans:
            yield {}
            return
        last = spans[-1]
        unrolled = isinstance(last.count, int) and 0 < last.count <= unroll
        for position in self.grid(spans[:-1], unroll // last.most if unrolled else 1):
            for index in self.code.range(0, last.count, unroll=unroll):
                yield position | {last.axis: last.start + index}

    def blocks(
        self, numbers: Sequence[int], budget: int, multiple: int = 1
    ) -> Iterator[tuple[list[Span], Value | None]]:
        """Cover some axes in blocks of about `budget` indices, innermost axes whole first.

        There is always a block, so that an empty sum still writes its zero. With each comes
        whether it is the first, or `None` if it is the only one.
        """
        if not numbers:
            yield [], None
            return
        number, axis = numbers[-1], self.axes[numbers[-1]]
        if not axis.scaled and axis.extent <= budget:
            for spans, first in self.blocks(numbers[:-1], budget // max(axis.extent, 1)):
                yield spans + self.whole([number]), first
            return
        size = budget if axis.scaled else -(-axis.extent // -(-axis.extent // budget))
        size = -(-size // multiple) * multiple
        extent = self.extent(number)
        even = not axis.scaled and axis.extent % size == 0
        for spans, first in self.blocks(numbers[:-1], 1):
            for start in self.code.range(0, extent, size, once=True):
                count = size if even else self.code.index(extent - start).at_most(size)
                outer_first = first or self.code.literal(True, BOOL)
                is_first = outer_first & self.code.index(start).equals(0)
                yield [*spans, Span(number, start, count, size)], is_first

    def vectors(self, span: Span, widths: Sequence[int]) -> Iterator[tuple[Index, Lanes]]:
        """Cover a span with the widest vectors that fit, and then one partial vector."""
        done: Index = 0
        for width in widths:
            stop = span.count // width * width
            for offset in self.code.range(done, stop, width):
                yield span.start + offset, Lanes(width, width)
            done = stop
        rest = span.count - done
        if isinstance(rest, Value):
            with self.code.when(rest > 0):
                yield span.start + done, Lanes(widths[-1], rest)
        elif rest:
            yield span.start + done, Lanes(widths[-1], rest)

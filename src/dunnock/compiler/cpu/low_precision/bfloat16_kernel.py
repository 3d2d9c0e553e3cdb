"""The matmul that rounds its operands to bfloat16, and sums in float32.

The operands are float32 in memory, with any strides. A block of each is rounded onto the stack as
words, which hold two neighbouring terms of the sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from dunnock.compiler.cpu.kernels.elements import Elements
from dunnock.compiler.cpu.kernels.iteration import Lanes, Position, Span
from dunnock.compiler.cpu.low_precision import instructions
from dunnock.compiler.cpu.matmul.blocking import in_blocks
from dunnock.compiler.cpu.matmul.panels import Panel
from dunnock.compiler.cpu.matmul.tiles import Tiles
from dunnock.compiler.cpu.matmul.tiling import UNBLOCKED_DEPTH, Tiling, choose_tiling
from dunnock.compiler.kernels import LEFT, RIGHT, Axis, Matmul, Role
from dunnock.compiler.llvm.builder import INT32, FunctionBuilder, Index, Pointer, Value

_DEPTH_BLOCK = 256
_BLOCK_BYTES = 96 * 1024  # Of the rounded left operand.
_FEW_ROWS = 4  # These don't repay rounding the other operand, so they stay in float32.


def emit_bfloat16_matmul(
    code: FunctionBuilder, nest: Matmul, rows: Value, addresses: Sequence[Value]
) -> None:
    tiles = _RoundedTiles(code, nest, rows, addresses)
    row_axis, registers = nest.axes[tiles.rows[-1]], code.target.registers
    vectors = -(-nest.axes[tiles.columns[-1]].extent // tiles.lanes)
    if row_axis.scaled and nest.size(tiles.rows) <= _FEW_ROWS:
        with code.when(rows * nest.size(tiles.rows) <= _FEW_ROWS):
            pack = tiles.elements.is_scattered(RIGHT)
            in_blocks(tiles, choose_tiling(Axis(1), vectors, registers), pack=pack)
            code.finish()
    tiles.multiply(choose_tiling(row_axis, vectors, registers), addresses)


@dataclass(frozen=True)
class _Block:
    """Words of the left operand, with the distances between rows and between steps of the sum."""

    words: Pointer
    rows: Sequence[Span]
    row_pitch: int
    step_pitch: int

    def row(self, at: Position) -> Pointer:
        return self.words + _place(self.rows, at) * self.row_pitch


def _place(spans: Sequence[Span], at: Position) -> Index:
    """The number of a position within a block, of which only the outermost span is ever partial."""
    place: Index = 0
    for span in spans:
        place = place * span.most + (at.get(span.axis, span.start) - span.start)
    return place


def _halved(count: Index) -> Index:
    return (count + 1) >> 1


class _RoundedTiles(Tiles):
    def multiply(self, tiling: Tiling, addresses: Sequence[Value]) -> None:
        nest, walker = self.nest, self.walker
        whole = nest.size(self.depth) <= UNBLOCKED_DEPTH and not nest.axes[self.depth[0]].scaled
        depth_block = nest.size(self.depth) if whole else _DEPTH_BLOCK
        row_block = min(max(_BLOCK_BYTES // (2 * depth_block), 96), 384)
        along_depth = nest.accesses[LEFT].strides[self.depth[-1]] == 1
        left = Elements(self.code, nest, addresses, (self.depth if along_depth else self.rows)[-1])
        round_left = self._along_depth if along_depth else self._along_rows
        for shared in walker.grid(walker.whole(nest.axes_of(Role.KEPT))):
            for rows, _ in walker.blocks(self.rows, row_block, tiling.heights[0]):
                for depth, first in walker.blocks(self.depth, depth_block, 2):
                    block = round_left(left, shared, rows, depth)
                    for columns, vectors in self.strips(walker.whole(self.columns), tiling):
                        at = shared | columns
                        source, panel = self._round_right(at, depth, vectors)
                        for corner, height in self.corners(rows, tiling):
                            sums = self._tile(block, corner, height, depth, panel, len(vectors))
                            self.write(at | corner, [*map(source.in_order, sums)], vectors, first)

    def _tile(
        self,
        block: _Block,
        at: Position,
        height: int,
        depth: list[Span],
        panel: Pointer,
        width: int,
    ) -> list[list[Value]]:
        code, lanes = self.code, self.lanes
        kernel = instructions.for_bfloat16(code.target)
        assert kernel
        zero = code.literal(0, self.element.times(lanes))
        sums = [[code.variable(zero) for _ in range(width)] for _ in range(height)]
        steps = math.prod(span.count for span in depth[:-1]) * _halved(depth[-1].count)
        start = block.row(at)
        for step in code.range(0, steps):
            left, right = start + step * block.step_pitch, panel + step * (width * lanes)
            words = [left[row * block.row_pitch] for row in range(height)]
            kernel.add(sums, words, [(right + n * lanes).load(lanes) for n in range(width)])
        return [[total.load() for total in row_sums] for row_sums in sums]

    def _round_right(
        self, at: Position, depth: list[Span], vectors: Sequence[Lanes]
    ) -> tuple[Panel, Pointer]:
        if self.elements.is_scattered(RIGHT):
            source = self.panels.packed(at, depth, vectors)
        else:
            source = self.panels.in_place(at, vectors)
        pitch = len(vectors) * self.lanes
        panel = self.code.allocate(INT32, _most_steps(depth) * pitch)
        for step, words_of in self._pairs(depth):
            for number, words in enumerate(words_of(source.load)):
                panel[step * pitch + number * self.lanes] = words
        return source, panel

    def _along_rows(
        self, left: Elements, at: Position, rows: list[Span], depth: list[Span]
    ) -> _Block:
        """Round a left operand whose rows lie side by side, as in the gradient of weights."""
        pitch = self._odd_lines(math.prod(span.most for span in rows) + self.lanes)
        block = _Block(self.code.allocate(INT32, _most_steps(depth) * pitch), rows, 1, pitch)
        for step, words_of in self._pairs(depth):
            for outer in self.walker.grid(rows[:-1]):
                for row, lanes in self.walker.vectors(rows[-1], [self.lanes]):
                    here = at | outer | {rows[-1].axis: row}
                    [words] = words_of(lambda k, p=here, n=lanes: [left.load(LEFT, p | k, n)])
                    block.row(here)[step * pitch] = words
        return block

    def _along_depth(
        self, left: Elements, at: Position, rows: list[Span], depth: list[Span]
    ) -> _Block:
        """Round a left operand whose terms lie side by side. A run overwrites the last's excess."""
        *outer, last = depth
        pitch = self._odd_lines(_most_steps(depth) + self.lanes)
        stack = self.code.allocate(INT32, math.prod(span.most for span in rows) * pitch)
        block = _Block(stack, rows, pitch, 1)
        for row in self.walker.grid(rows):
            for k in self.walker.grid(outer, unroll=3):
                run = block.row(row) + _place(outer, k) * _halved(last.most)
                for term, lanes in self.walker.vectors(last, [2 * self.lanes]):
                    terms = left.load(LEFT, at | row | k | {last.axis: term}, lanes)
                    run[(term - last.start) >> 1] = instructions.round_to_pairs(terms)
        return block

    def _pairs(self, depth: list[Span]) -> Iterator[tuple[Index, Callable[..., list[Value]]]]:
        """Each step of the sum, and a function from a loader of vectors to the step's words."""
        *outer, last = depth
        for k in self.walker.grid(outer):
            for term, pair in self.walker.vectors(last, [2]):

                def words_of(
                    load: Callable[[Position], list[Value]],
                    k: Position = k,
                    term: Index = term,
                    pair: Lanes = pair,
                ) -> list[Value]:
                    even = load(k | {last.axis: term})
                    odd = load(k | {last.axis: term + 1}) if pair.is_full else [0] * len(even)
                    return list(map(_interleaved, even, odd))

                yield _place(outer, k) * _halved(last.most) + ((term - last.start) >> 1), words_of

    def _odd_lines(self, words: int) -> int:
        """A pitch that spreads a column over the whole cache."""
        return (-(-words // self.lanes) | 1) * self.lanes


def _most_steps(depth: Sequence[Span]) -> int:
    return math.prod(span.most for span in depth[:-1]) * -(-depth[-1].most // 2)


def _interleaved(even: Value, odd: Value | int) -> Value:
    lanes = even.kind.lanes
    halves = instructions.round_to_pairs(even.shuffle(range(2 * lanes), even.like(odd)))
    order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    return instructions.bits_as(instructions.bits_as(halves, "i16").shuffle(order), "i32")

"""The matmul that rounds its operands to bfloat16, and sums in float32.

The operands are float32 in memory, with any strides. A block of each is rounded and packed on the
stack, as 32-bit words that hold two consecutive terms of the sum.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from dunnock.compiler.cpu.kernels.elements import Elements
from dunnock.compiler.cpu.kernels.iteration import Lanes, Position, Span
from dunnock.compiler.cpu.low_precision import instructions
from dunnock.compiler.cpu.matmul.blocking import in_blocks
from dunnock.compiler.cpu.matmul.panels import Panel
from dunnock.compiler.cpu.matmul.tiles import CacheBlock, Sums, Tile, Tiles, read
from dunnock.compiler.cpu.matmul.tiling import UNBLOCKED_DEPTH, Tiling, choose_tiling
from dunnock.compiler.kernels import LEFT, RIGHT, Axis, Matmul
from dunnock.compiler.llvm.builder import INT32, FunctionBuilder, Index, Pointer, Value
from dunnock.compiler.llvm.target import odd_multiple

_DEPTH_BLOCK = 256
_BLOCK_BYTES = 96 * 1024  # Of the rounded left operand.
_FEW_ROWS = 4  # With so few rows, rounding the right operand costs more than it saves.


def emit_bfloat16_matmul(
    code: FunctionBuilder, nest: Matmul, rows: Value, addresses: Sequence[Value]
) -> None:
    tiles = _RoundedTiles(code, nest, rows, addresses)
    row_axis, vectors, registers = tiles.row_axis, tiles.vectors, code.target.registers
    if row_axis.scaled and nest.size(tiles.rows) <= _FEW_ROWS:
        with code.when(rows * nest.size(tiles.rows) <= _FEW_ROWS):
            pack = tiles.elements.is_scattered(RIGHT)
            in_blocks(tiles, choose_tiling(Axis(1), vectors, registers), pack=pack)
            code.finish()
    tiles.emit(choose_tiling(row_axis, vectors, registers), addresses)


@dataclass(frozen=True)
class _RoundedLeft:
    """Words of the left operand, with the distances between rows and between steps of the sum."""

    words: Pointer
    rows: Sequence[Span]
    row_pitch: int
    step_pitch: int

    def row(self, at: Position) -> Pointer:
        return self.words + _place(self.rows, at) * self.row_pitch


def _place(spans: Sequence[Span], at: Position) -> Index:
    """The row-major index of a position in a block. Only the outermost span can be partial."""
    place: Index = 0
    for span in spans:
        place = place * span.most + (at.get(span.axis, span.start) - span.start)
    return place


def _halved(count: Index) -> Index:
    return (count + 1) >> 1


class _RoundedTiles(Tiles):
    def emit(self, tiling: Tiling, addresses: Sequence[Value]) -> None:
        nest = self.nest
        whole = nest.size(self.depth) <= UNBLOCKED_DEPTH and not nest.axes[self.depth[0]].scaled
        depth_block = nest.size(self.depth) if whole else _DEPTH_BLOCK
        row_block = min(max(_BLOCK_BYTES // (2 * depth_block), 96), 384)
        along_depth = nest.accesses[LEFT].strides[self.depth[-1]] == 1
        left = Elements(self.code, nest, addresses, (self.depth if along_depth else self.rows)[-1])
        round_left = self._along_depth if along_depth else self._along_rows
        for block in self.blocks(tiling, row_block, depth_block, multiple=2):
            rounded = round_left(left, block)
            micro_kernel = functools.partial(self._rounded_sums, rounded)
            self.multiply(block, tiling, micro_kernel, self._round_right)

    def _rounded_sums(self, rounded: _RoundedLeft, tile: Tile) -> Sums:
        at, height, depth, panel = tile
        lanes, width = self.lanes, len(panel.vectors)
        dot = instructions.for_bfloat16(self.code.target)
        assert dot
        sums = self.accumulators(height, [lanes] * width)
        steps = math.prod(span.count for span in depth[:-1]) * _halved(depth[-1].count)
        start = rounded.row(at)
        for step in self.code.range(0, steps):
            left, right = start + step * rounded.step_pitch, panel.pointer + step * (width * lanes)
            words = [left[row * rounded.row_pitch] for row in range(height)]
            dot.add(sums, words, [(right + n * lanes).load(lanes) for n in range(width)])
        return [*map(panel.in_order, read(sums))]

    def _round_right(self, at: Position, depth: list[Span], vectors: Sequence[Lanes]) -> Panel:
        """A dense panel of words, whose columns overlap as the float panel's do."""
        if self.elements.is_scattered(RIGHT):
            source = self.panels.packed(at, depth, vectors)
        else:
            source = self.panels.in_place(at, vectors)
        pitch = len(vectors) * self.lanes
        panel = self.code.allocate(INT32, _most_steps(depth) * pitch)
        for step, words_of in self._pairs(depth):
            for number, words in enumerate(words_of(source.load)):
                panel[step * pitch + number * self.lanes] = words
        return replace(source, pointer=panel)

    def _along_rows(self, left: Elements, block: CacheBlock) -> _RoundedLeft:
        """Round a left operand that is contiguous along its rows, as in a weight gradient."""
        at, rows, depth, _ = block
        pitch = odd_multiple(math.prod(span.most for span in rows) + self.lanes, self.lanes)
        rounded = _RoundedLeft(
            self.code.allocate(INT32, _most_steps(depth) * pitch), rows, 1, pitch
        )
        for step, words_of in self._pairs(depth):
            for outer in self.walker.grid(rows[:-1]):
                for row, lanes in self.walker.vectors(rows[-1], [self.lanes]):
                    here = at | outer | {rows[-1].axis: row}
                    [words] = words_of(lambda k, p=here, n=lanes: [left.load(LEFT, p | k, n)])
                    rounded.row(here)[step * pitch] = words
        return rounded

    def _along_depth(self, left: Elements, block: CacheBlock) -> _RoundedLeft:
        """Round a left operand that is contiguous along the depth."""
        at, rows, depth, _ = block
        *outer, last = depth
        pitch = odd_multiple(_most_steps(depth) + self.lanes, self.lanes)
        stack = self.code.allocate(INT32, math.prod(span.most for span in rows) * pitch)
        rounded = _RoundedLeft(stack, rows, pitch, 1)
        for row in self.walker.grid(rows):
            for k in self.walker.grid(outer, unroll=3):
                run = rounded.row(row) + _place(outer, k) * _halved(last.most)
                for term, lanes in self.walker.vectors(last, [2 * self.lanes]):
                    terms = left.load(LEFT, at | row | k | {last.axis: term}, lanes)
                    # A whole vector is stored. The next run overwrites any excess.
                    run[(term - last.start) >> 1] = instructions.round_to_pairs(terms)
        return rounded

    def _pairs(self, depth: list[Span]) -> Iterator[tuple[Index, Callable[..., list[Value]]]]:
        """Each pair of terms: its index, and a function that loads both and packs their words."""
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


def _most_steps(depth: Sequence[Span]) -> int:
    return math.prod(span.most for span in depth[:-1]) * -(-depth[-1].most // 2)


def _interleaved(even: Value, odd: Value | int) -> Value:
    lanes = even.kind.lanes
    halves = instructions.round_to_pairs(even.shuffle(range(2 * lanes), even.like(odd)))
    order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    return instructions.bits_as(instructions.bits_as(halves, "i16").shuffle(order), "i32")

"""A queue of memory to prefetch, which matmuls work through as they multiply.

Elementwise kernels wait for memory, and matmuls leave it idle. So the matmuls of one block of rows
fetch the next block's operands and results: a cache line at each step of a sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.compiler.llvm.builder import BYTE, POINTER, FunctionBuilder, Index, Pointer, Value
from dunnock.compiler.llvm.target import CACHE_LINE


@dataclass(frozen=True)
class Prefetcher:
    """Prefetches at a cursor, and moves it on by `step` bytes."""

    cursor: Pointer
    step: Index

    def advance(self) -> None:
        line = Pointer(self.cursor.load(), BYTE)
        line.prefetch()
        self.cursor.store((line + self.step).address)


def new_queue(code: FunctionBuilder, ranges: Sequence[tuple[Pointer, Value]]) -> Value:
    """A queue on the stack. Each range is a start and a number of bytes, and an empty one ends it.

    The queue is the address of a pointer to its first range, which is a pair of words.
    """
    words = code.allocate(code.word, 2 * len(ranges) + 2)
    for number, (start, size) in enumerate([*ranges, (words, code.index(0))]):
        words.to(POINTER)[2 * number], words[2 * number + 1] = start.address, size
    return code.variable(words.address).address


def take_lines(queue: Value, count: Index) -> Prefetcher:
    """Remove `count` lines from the queue's first range. They may run past that range's end."""
    code, head = queue.code, Pointer(queue, POINTER)
    first = Pointer(head.load(), code.word)
    start, left = Pointer(first.to(POINTER).load(), BYTE), first[1]
    has_lines = left > 0
    step = code.index(CACHE_LINE) * has_lines
    taken = step * count
    first.to(POINTER)[0], first[1] = (start + taken).address, left - taken
    head.store((first + code.index(2) * (has_lines & (left <= taken))).address)
    # With nothing to fetch, the cursor stays on a line that is certainly cached.
    return Prefetcher(code.variable(has_lines.select(start.address, first.address)), step)

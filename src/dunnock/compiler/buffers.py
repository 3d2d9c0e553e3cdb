"""Buffers, strided views of them, and their placement in an arena."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from dunnock.compiler.passes.lowered import Unpacked
from dunnock.graph.node import Node, Op
from dunnock.graph.types import ITEM_BYTES, Rows, Shape, Type
from dunnock.ops.shapes import Broadcast, Flip, Reshape, Slice, Transpose, replaced
from dunnock.ops.windows import Windows

Key = TypeVar("Key")
Life = tuple[int, int]  # A live range: the times of the first use and the last.


class Home(enum.Enum):
    EXTERNAL = "external"  # The caller's memory: arguments, results, variables and constants.
    SCRATCH = "scratch"
    PARTIAL = "partial"  # A sum over rows, to which each thread or MPI rank adds its own part.


@dataclass(frozen=True, eq=False)
class Buffer:
    type: Type
    home: Home
    leaf: Node | None = None
    padding: int = 0  # The bytes after each row.

    @property
    def row_bytes(self) -> int:
        """The distance between rows, or the whole size of a fixed buffer."""
        return self.type.row_size * ITEM_BYTES[self.type.dtype] + self.padding


@dataclass(frozen=True)
class StridedView:
    """Element `index` is at `offset + sum(index * strides)` in the buffer.

    Inside a counted loop it may also move: each of `moves` is a loop's counter, and a stride.
    """

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]
    moves: tuple[tuple[Buffer, int], ...] = ()

    @classmethod
    def whole(cls, buffer: Buffer) -> StridedView:
        shape = buffer.type.row_shape
        pitch = (buffer.row_bytes // ITEM_BYTES[buffer.type.dtype],) if buffer.type.rows else ()
        return cls(buffer, 0, (*pitch, *(math.prod(shape[n + 1 :]) for n in range(len(shape)))))

    def viewed(self, op: Op, shape: Shape) -> StridedView | None:
        """The view of `op` of a tensor of `shape`, or `None` if that needs a copy."""
        offset, strides = self.offset, self.strides
        match op:
            case Reshape(new):
                rows = 1 if shape and isinstance(shape[0], Rows) else 0
                fixed = _reshaped(shape[rows:], strides[rows:], new[rows:])
                if fixed is None:
                    return None
                strides = strides[:rows] + fixed
            case Transpose(axes):
                strides = tuple(strides[axis] for axis in axes)
            case Broadcast(new):
                kept = (0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))
                strides = (*(0,) * (len(new) - len(shape)), *kept)
            case Slice(axis, start):
                offset += start * strides[axis]
            case Flip(axis):
                offset += (shape[axis] - 1) * strides[axis]
                strides = replaced(strides, axis, -strides[axis])
            case Windows(axis, sizes, steps, dilations):
                own = strides[axis : axis + len(sizes)]
                sliding = (a * b for a, b in zip(own + own, steps + dilations, strict=True))
                strides = (*strides[:axis], *sliding, *strides[axis + len(sizes) :])
            case Unpacked(axis):
                strides = (*strides[:axis], *strides[axis + 1 : -1], strides[axis] // shape[-1])
            case _:
                raise NotImplementedError(op)
        return StridedView(self.buffer, offset, strides, self.moves)

    def sliced(self, axis: int, counter: Buffer) -> StridedView:
        """The slice along `axis` that a loop's counter picks."""
        moves = (*self.moves, (counter, self.strides[axis]))
        return StridedView(self.buffer, self.offset, replaced(self.strides, axis), moves)


def _reshaped(shape: Shape, strides: tuple[int, ...], new: Shape) -> tuple[int, ...] | None:
    if 0 in shape:
        return (0,) * len(new)
    runs: list[tuple[int, int]] = []  # Stretches of axes that step evenly: (extent, stride).
    for extent, stride in zip(shape, strides, strict=True):
        if runs and extent != 1 and runs[-1][1] == extent * stride:
            runs[-1] = runs[-1][0] * extent, stride
        elif extent != 1:
            runs.append((extent, stride))
    result = []
    remaining = stride = 1
    for extent in new:
        if remaining == 1 and extent != 1:
            remaining, stride = runs.pop(0)
        if remaining % extent:
            return None
        remaining //= extent
        result.append(stride * remaining)
    return tuple(result)


def place(lives: Mapping[Key, Life], size_of: Callable[[Key], int]) -> tuple[dict[Key, int], int]:
    """First-fit offsets, at which buffers with disjoint lives share bytes, and the arena's size."""
    offsets: dict[Key, int] = {}
    taken: list[tuple[int, int, int]] = []  # Start, end, last use.
    total = 0
    for key, (first, last) in sorted(lives.items(), key=lambda life: life[1][0]):
        taken = sorted(block for block in taken if block[2] >= first)
        offset, size = 0, size_of(key)
        for start, end, _ in taken:
            if start - offset >= size:
                break
            offset = end
        offsets[key] = offset
        taken.append((offset, offset + size, last))
        total = max(total, offset + size)
    return offsets, total

"""Writing KANN's nodes, and moving elements into the order in which an operation needs them.

KANN has no transpose and no broadcasting. So a tensor is held as a node's buffer and the place of
each element in it: views only change the places, and nodes are added only when an order is needed.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.formats.kann.file import CONSTANT, POOLING, VARIABLE, Code, Entry, reach
from dunnock.graph.types import Array, require

_MAXIMUM_PIECES = 4096
_NEED_GRADIENTS = (Code.MAX, Code.MAX1D, Code.MAX2D, Code.STDNORM)


@dataclass(frozen=True)
class Computed:
    """One sample of a tensor: where each of its elements is in the buffer of node `index`."""

    index: int
    places: Array


@dataclass(frozen=True)
class Stored:
    """A tensor that is the same for every sample: `values[places]`, from the `trained` weights."""

    values: Array
    places: Array
    trained: frozenset[str] = frozenset()

    @classmethod
    def of(cls, array: Array | float, trained: frozenset[str] = frozenset()) -> Stored:
        return cls(np.ravel(array), numbered(np.shape(array)), trained)

    @property
    def array(self) -> Array:
        return np.asarray(self.values[self.places])


def numbered(shape: Sequence[int], order: Sequence[int] | None = None) -> Array:
    """The places of a buffer that holds the axes of `shape` in `order`."""
    order = range(len(shape)) if order is None else order
    places = np.arange(math.prod(shape)).reshape([shape[axis] for axis in order])
    return places.transpose(np.argsort(order).tolist())


def _stride(places: Array, axis: int) -> int:
    line = places[tuple(slice(2) if each == axis else 0 for each in range(places.ndim))]
    return abs(int(line[-1] - line[0]))


def order_of(x: Computed) -> list[int]:
    """The axes from the slowest in the buffer to the fastest."""
    return sorted(range(x.places.ndim), key=lambda axis: -(_stride(x.places, axis) or math.inf))


class NodeWriter:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._known: dict[object, int] = {}

    def add(self, entry: Entry) -> int:
        self.entries.append(entry)
        return len(self.entries) - 1

    def size(self, index: int) -> int:
        return math.prod(self.entries[index].shape)

    def apply(
        self,
        code: Code,
        *operands: int,
        aux: Sequence[int] = (),
        shape: Sequence[int] | None = None,
        pooling: bool = False,
    ) -> int:
        """A new node. Unless a shape is given, it has that of the first operand."""
        if code in _NEED_GRADIENTS:  # KANN would use memory that it hasn't allocated.
            operands = tuple(map(self.with_gradient, operands))
        flags = VARIABLE if any(map(self.has_gradient, operands)) else 0
        flags |= POOLING if pooling else 0
        shape = self.entries[operands[0]].shape if shape is None else tuple(shape)
        return self.add(Entry(code, operands, tuple(aux), shape, flags))

    def leaf(self, array: Array | float, trained: frozenset[str] = frozenset()) -> int:
        """A constant or, if it comes from trained weights, a variable that their uses share."""
        values = np.asarray(array, "float32")
        key = trained, values.shape, values.tobytes()
        if key not in self._known:
            flags = VARIABLE if trained else CONSTANT
            self._known[key] = self.add(Entry(shape=values.shape, flags=flags, values=values))
        return self._known[key]

    def shaped(self, index: int, shape: Sequence[int]) -> int:
        """The same buffer in a shape whose axis 0 grows with the batch."""
        if self.entries[index].shape == tuple(shape):
            return index
        return self.apply(Code.RESHAPE, index, aux=(-1, *shape[1:]), shape=shape)

    def flat(self, index: int) -> int:
        return self.shaped(index, (1, self.size(index)))

    def sliced(self, index: int, axis: int, start: int, count: int) -> int:
        shape = list(self.entries[index].shape)
        if count == shape[axis]:
            return index
        shape[axis] = count
        return self.apply(Code.SLICE, index, aux=(axis, start, start + count), shape=shape)

    def joined(self, pieces: Sequence[int], axis: int) -> int:
        if len(pieces) == 1:
            return pieces[0]
        shape = list(self.entries[pieces[0]].shape)
        shape[axis] = sum(self.entries[piece].shape[axis] for piece in pieces)
        # KANN's backward pass doesn't advance its offset past a piece that has no gradient.
        last = max((n for n, piece in enumerate(pieces) if self.has_gradient(piece)), default=0)
        pieces = [*map(self.with_gradient, pieces[:last]), *pieces[last:]]
        return self.apply(Code.CONCAT, *pieces, aux=[axis], shape=shape)

    def is_compact(self, x: Computed) -> bool:
        """Whether `x` has each element of its buffer once."""
        return x.places.size == self.size(x.index) == np.count_nonzero(np.bincount(x.places.flat))

    def gathered(self, index: int, places: Array, shape: Sequence[int] | None = None) -> int:
        """A node whose buffer holds these `places` of another's, in row-major order."""
        for axis in reversed(order_of(Computed(index, places))):
            index, places = self._narrowed(index, places, _stride(places, axis))
        size = self.size(index)
        if not np.array_equal(places.ravel(), np.arange(size)):
            pieces: list[int] = []
            for block in _blocks(places.ravel(), size):
                require(len(pieces) < _MAXIMUM_PIECES, "It rearranges more than KANN's slices can.")
                if (index, block) not in self._known:
                    self._known[index, block] = self._block(index, *block)
                pieces.append(self._known[index, block])
            index = self.joined(pieces, 1)
        return index if shape is None else self.shaped(index, shape)

    def _narrowed(self, index: int, places: Array, stride: int) -> tuple[int, Array]:
        """The buffer as rows of `stride`, without the columns that none of `places` is in."""
        if stride < 2 or self.size(index) % stride:
            return index, places
        rows, columns = np.divmod(places, stride)
        first, run = int(columns.min()), int(np.ptp(columns)) + 1
        if run == stride:
            return index, places
        block = self._block(index, first, run, stride, self.size(index) // stride)
        return block, rows * run + columns - first

    def _block(self, index: int, start: int, run: int, stride: int, count: int) -> int:
        if count == 1:
            return self.sliced(self.flat(index), 1, start, run)
        rows = self.shaped(index, (1, self.size(index) // stride, stride))
        rows = self.sliced(rows, 1, start // stride, count)
        return self.flat(self.sliced(rows, 2, start % stride, run))

    def repeating(self, x: Stored, places: Array) -> int:
        """The shortest leaf that gives these places of `x` when KANN tiles it to broadcast."""
        flat = places.ravel()
        periods = np.flatnonzero(flat == flat[0])[1:]
        fitting = (n for n in periods[flat.size % periods == 0] if (flat[n:] == flat[:-n]).all())
        return self.leaf(x.values[flat[: next(fitting, flat.size)]], x.trained)

    def zeros(self, like: int, size: int) -> int:
        """`size` zeros for each sample of node `like`. The tanh prevents `inf * 0`."""
        column = self.apply(Code.TANH, self.sliced(self.flat(like), 1, 0, 1))
        return self.apply(Code.CMUL, column, self.leaf(np.zeros((size, 1))), shape=(1, size))

    def with_batch(self, x: Computed | Stored, like: int) -> Computed:
        """`x` with a batch axis, which a stored tensor takes from node `like`."""
        if isinstance(x, Computed):
            return x
        zeros = self.zeros(like, x.places.size)
        total = self.apply(Code.ADD, zeros, self.repeating(x, x.places))
        return Computed(total, numbered(x.places.shape))

    def has_gradient(self, index: int) -> bool:
        """KANN allocates gradients and scratch memory only for nodes that depend on a variable."""
        return bool(self.entries[index].flags & VARIABLE)

    def with_gradient(self, index: int) -> int:
        """The same value with a gradient buffer: if it lacks one, add a dummy variable times 0."""
        if self.has_gradient(index):
            return index
        idle = self.apply(Code.MUL, self.leaf(0.0, frozenset(["idle"])), self.leaf(0.0))
        return self.apply(Code.ADD, index, idle)

    def within_loop(self, index: int) -> set[int]:
        return reach(
            [index], lambda n: () if self.entries[n].is_pivot else self.entries[n].operands
        )

    def finished(self, roots: Iterable[int]) -> list[Entry]:
        """The nodes that `roots` need, numbered afresh."""
        kept = sorted(reach(roots, lambda n: self.entries[n].operands))
        numbers = {old: new for new, old in enumerate(kept)}
        return [
            dataclasses.replace(
                entry,
                operands=tuple(numbers[operand] for operand in entry.operands),
                pre=None if entry.pre is None else numbers.get(entry.pre),
            )
            for entry in (self.entries[index] for index in kept)
        ]


def _blocks(places: Array, size: int) -> Iterator[tuple[int, int, int, int]]:
    """`places` as (start, run, stride, count): equal runs, one in each row of a matrix."""
    edges = np.flatnonzero(np.diff(places, prepend=-2) != 1)
    starts, runs = places[edges].tolist(), np.diff(edges, append=places.size).tolist()
    first = 0
    while first < len(starts):
        start, run, count = starts[first], runs[first], 1
        stride = starts[first + 1] - start if first + 1 < len(starts) else 0
        if stride > 0 and size % stride == 0 and start % stride + run <= stride:
            while first + count < len(starts) and (starts[first + count], runs[first + count]) == (
                start + count * stride,
                run,
            ):
                count += 1
        yield start, run, stride if count > 1 else 0, count
        first += count

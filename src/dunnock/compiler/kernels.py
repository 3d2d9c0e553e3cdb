"""What a kernel computes, as plain data. Equal kernels are compiled once."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from dunnock.compiler.costs import cost
from dunnock.graph.pairs import Pairs
from dunnock.ops.leaves import lowest

LEFT, RIGHT = 0, 1  # The accesses that are a matmul's operands.
SEGMENT, ROW, HEAD = 0, 1, 2  # Attention's strides. Within a head, values lie side by side.
_TYPICAL_LENGTH = 64


class Role(enum.Enum):
    KEPT = "kept"  # In a matmul: an axis of both operands and the result.
    REDUCED = "reduced"
    ROW = "row"  # Of a matmul's left operand and its result.
    COLUMN = "column"  # Of a matmul's right operand and its result.


@dataclass(frozen=True)
class Axis:
    """A loop. A `scaled` one has `extent` passes for each row that the call is given."""

    extent: int
    role: Role = Role.KEPT
    scaled: bool = False


@dataclass(frozen=True)
class Lookup:
    """A further offset of `stride` times an id. An id outside `[0, limit)` touches nothing.

    In a time loop, the next step's id will be `drift` further on.
    """

    ids: int
    stride: int
    limit: int | None
    drift: int = 0


@dataclass(frozen=True)
class Access:
    """How one pointer argument is addressed: a stride in elements for each axis."""

    dtype: str
    strides: tuple[int, ...]
    lookup: Lookup | None = None


@dataclass(frozen=True)
class Term:
    """A function of earlier terms, a "literal", a "load" of an access, or the "matmul"."""

    function: str
    dtype: str
    operands: tuple[int, ...] = ()
    source: int | float = 0


@dataclass(frozen=True)
class Store:
    """Writes a term. `combine` reduces the values that go to one address.

    Those values lie along the reduced axes. If the store `accumulates`, as a scatter does, they may
    come from any iteration, and are combined with what the memory already holds.
    """

    term: int
    access: int
    combine: str | None = None
    accumulates: bool = False


def identity(combine: str, dtype: str) -> float:
    return 0 if combine == "add" else lowest(dtype)


@dataclass(frozen=True)
class Nest:
    """Loops around terms and stores."""

    axes: tuple[Axis, ...]
    accesses: tuple[Access, ...]
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]

    @property
    def reductions(self) -> list[Store]:
        """The stores that combine values along the reduced axes, unlike those of a scatter."""
        return [store for store in self.stores if store.combine and not store.accumulates]

    def size(self, numbers: Sequence[int]) -> int:
        return math.prod(self.axes[number].extent for number in numbers)

    def axes_of(self, role: Role) -> list[int]:
        return [number for number, axis in enumerate(self.axes) if axis.role is role]

    def coalesced(self) -> Self:
        """The same nest, with adjacent loops merged where every access is contiguous in them."""
        axes: list[Axis] = []
        columns: list[list[int]] = []
        for number, axis in enumerate(self.axes):
            strides = [access.strides[number] for access in self.accesses]
            if axis.extent == 1 and not axis.scaled:
                continue
            continues = axes and axes[-1].role is axis.role and not axis.scaled
            if continues and axes[-1].scaled and axis.role is Role.COLUMN:
                continues = False  # A matmul's vectors run along a fixed axis.
            if continues and columns[-1] == [stride * axis.extent for stride in strides]:
                axes[-1] = dataclasses.replace(axes[-1], extent=axes[-1].extent * axis.extent)
                columns[-1] = strides
            else:
                axes.append(axis)
                columns.append(strides)
        # The emitters expect an innermost loop of each role that they use.
        needed = [] if axes else [Role.KEPT]
        for role in [Role.ROW, Role.REDUCED] if isinstance(self, Matmul) else needed:
            if all(axis.role is not role for axis in axes):
                axes.append(Axis(1, role))
                columns.append([0] * len(self.accesses))
        accesses = tuple(
            dataclasses.replace(access, strides=tuple(column[slot] for column in columns))
            for slot, access in enumerate(self.accesses)
        )
        return dataclasses.replace(self, axes=tuple(axes), accesses=accesses)

    def __str__(self) -> str:
        def extent(axis: Axis) -> str:
            text = str(axis.extent)
            if axis.scaled:
                text = f"rows*{text}" if axis.extent > 1 else "rows"
            return f"({text})" if axis.role is Role.REDUCED else text

        functions = [t.function for t in self.terms if t.function not in ("load", "literal")]
        functions += [f"reduce-{store.combine}" for store in self.stores if store.combine]
        return f"[{', '.join(map(extent, self.axes))}] {' '.join(functions) or 'copy'}"


@dataclass(frozen=True)
class Map(Nest):
    """Elementwise work, with the gathers that feed it and the reductions and scatters it feeds."""

    @property
    def term_cost(self) -> int:
        return _term_cost(self.terms, self.stores)

    @property
    def work(self) -> int:
        """Roughly, the simple operations on single elements, for each row if an axis is scaled."""
        return math.prod(axis.extent for axis in self.axes) * self.term_cost


@dataclass(frozen=True)
class Matmul(Nest):
    """Its first term is the product of `LEFT` and `RIGHT`, and the others are its epilogue."""

    packed: int = 0  # The width of the right operand's panels, if it is in panels.
    narrowed_to: str = ""  # The type in which the operands are multiplied, if it is narrower.
    prefetches: bool = False  # Whether it also takes a queue of memory to prefetch for others.

    @property
    def is_depthwise(self) -> bool:
        """Whether the left operand varies along the columns too, as in a depthwise convolution."""
        return self.accesses[LEFT].strides[self.axes_of(Role.COLUMN)[-1]] != 0

    @property
    def work(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    def __str__(self) -> str:
        return super().__str__().replace("matmul", f"{self.narrowed_to} matmul".lstrip())


@dataclass(frozen=True)
class Elimination(Nest):
    """An `Eliminate` op. Its axes are those of the stack, and its last access is the result."""

    method: str
    height: int
    columns: int
    strides: tuple[tuple[int, ...], ...]  # For each access: those within a matrix.

    @property
    def work(self) -> int:
        return math.prod(axis.extent for axis in self.axes) * self.height**2 * (self.columns + 8)

    def __str__(self) -> str:
        return super().__str__().replace("copy", f"{self.method} of {self.height} x {self.columns}")


class Dots(NamedTuple):
    """The accesses whose products are a "dots" term."""

    queries: int
    keys: int
    size: int


class Sums(NamedTuple):
    """A weighted sum: the store's term is the weights, and the access `vectors` is the values."""

    store: Store
    vectors: int
    size: int
    for_keys: bool


class History(NamedTuple):
    """A KV cache: the accesses of the new rows and the cached ones, and any ring buffer's size."""

    present: int
    past: int
    ring: int | None


@dataclass(frozen=True)
class Attention:
    """Terms for each pair of a segment and a head. The first accesses are the `Segments`.

    A "load" gives a query's own value. A store that isn't one of `sums` combines a query's pairs.
    """

    segments: Axis
    heads: int
    accesses: tuple[Access, ...]
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    pairs: Pairs
    queries: int | None  # The most that a segment has, where that is known.
    keys: int | None
    dots: tuple[Dots, ...]
    sums: tuple[Sums, ...]
    histories: tuple[History, ...]

    @property
    def is_ragged(self) -> bool:
        return self.queries is None or self.keys is None

    @property
    def keyed(self) -> set[int]:
        """The accesses that have a row for each key, and not for each query."""
        keyed = {each.keys for each in self.dots} | {each.past for each in self.histories}
        return keyed | {each.store.access if each.for_keys else each.vectors for each in self.sums}

    def reductions(self, combine: str) -> list[Store]:
        """The stores that give one number for each query."""
        weighted = [each.store for each in self.sums]
        return [each for each in self.stores if each.combine == combine and each not in weighted]

    @property
    def pair_work(self) -> int:
        products = sum(each.size for each in self.dots) + sum(each.size for each in self.sums)
        return self.heads * (products + _term_cost(self.terms, self.stores))

    @property
    def work(self) -> int:
        queries, keys = (_TYPICAL_LENGTH if n is None else n for n in (self.queries, self.keys))
        pairs = queries * min(keys, self.pairs.window or keys)
        return self.segments.extent * pairs * self.pair_work

    def __str__(self) -> str:
        products = f"{len(self.dots)} dots, {len(self.sums)} weighted sums"
        return f"[{self.pairs}, {self.segments.extent * self.heads}] attend: {products}"


@dataclass(frozen=True)
class Unique:
    """For each of `count` ids, the first place that holds the same id.

    Its accesses are the ids, the result, and a hash table of `2 ** bits` places.
    """

    count: int
    bits: int
    accesses: tuple[Access, ...]

    @property
    def stores(self) -> tuple[Store, ...]:
        return (Store(0, 1),)

    @property
    def work(self) -> int:
        return 2 * self.count

    def __str__(self) -> str:
        return f"[({self.count})] first_places"


Kernel = Map | Matmul | Elimination | Attention | Unique


def needed_terms(terms: Sequence[Term], stores: Sequence[Store]) -> list[int]:
    """The numbers of the terms from which some stores are computed, in order."""
    needed = {store.term for store in stores}
    for number in reversed(range(len(terms))):
        needed.update(terms[number].operands if number in needed else ())
    return sorted(needed)


def _term_cost(terms: Sequence[Term], stores: Sequence[Store]) -> int:
    return sum(cost(term.function) for term in terms) + len(stores)

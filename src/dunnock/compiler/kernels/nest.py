"""What a kernel computes, as plain data. Equal nests are compiled once."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.compiler.kernels.functions import cost

LEFT, RIGHT = 0, 1  # The accesses that are a matmul's operands.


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

    They lie along the reduced axes or, if the store `accumulates`, anywhere, and then include what
    the memory held before.
    """

    term: int
    access: int
    combine: str | None = None
    accumulates: bool = False


@dataclass(frozen=True)
class Nest:
    """Loops around terms and stores. A matmul's right operand may be in panels `packed` wide."""

    axes: tuple[Axis, ...]
    accesses: tuple[Access, ...]
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    packed: int = dataclasses.field(default=0, kw_only=True)
    narrowed_to: str = dataclasses.field(default="", kw_only=True)  # A matmul's operands.

    @property
    def is_matmul(self) -> bool:
        return self.terms[0].function == "matmul"

    @property
    def term_cost(self) -> int:
        return sum(cost(term.function) for term in self.terms) + len(self.stores)

    @property
    def work(self) -> int:
        """Roughly, the simple operations on single elements, for each row if an axis is scaled."""
        elements = math.prod(axis.extent for axis in self.axes)
        return elements if self.is_matmul else elements * self.term_cost

    def size(self, numbers: Sequence[int]) -> int:
        return math.prod(self.axes[number].extent for number in numbers)

    def axes_of(self, role: Role) -> list[int]:
        return [number for number, axis in enumerate(self.axes) if axis.role is role]

    def coalesced(self) -> Nest:
        """The same nest in the fewest loops: neighbours that every access runs through merge."""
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
        for role in (Role.ROW, Role.REDUCED) if self.is_matmul else () if axes else (Role.KEPT,):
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
            text = ("rows" + f"*{axis.extent}" * (axis.extent > 1)) if axis.scaled else axis.extent
            return f"({text})" if axis.role is Role.REDUCED else str(text)

        functions = [t.function for t in self.terms if t.function not in ("load", "literal")]
        functions[:0] = [self.narrowed_to] * bool(self.narrowed_to)
        functions += [f"reduce-{store.combine}" for store in self.stores if store.combine]
        return f"[{', '.join(map(extent, self.axes))}] {' '.join(functions) or 'copy'}"

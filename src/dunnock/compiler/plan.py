"""The plan: kernel calls and time loops over buffers, in an order in which they can run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dunnock.compiler.buffers import Buffer, StridedView
from dunnock.compiler.kernels import Kernel, Nest
from dunnock.graph.types import Rows, Steps


class Time(NamedTuple):
    """Work on rows is in the odd stages, and work on fixed shapes in the even ones."""

    stage: int
    depth: int

    @property
    def is_on_rows(self) -> bool:
        return self.stage % 2 == 1

    def later(self) -> Time:
        return Time(self.stage, self.depth + 1)


@dataclass(frozen=True)
class Call:
    """A kernel on one view per access. `rows` scales its scaled axis."""

    kernel: Kernel
    views: tuple[StridedView, ...]
    rows: Rows | None
    origin: str

    @property
    def written(self) -> list[Buffer]:
        return [self.views[store.access].buffer for store in self.kernel.stores]

    @property
    def read(self) -> list[Buffer]:
        """The buffers that it reads, including those that it accumulates into."""
        unread = {store.access for store in self.kernel.stores if not store.accumulates}
        if isinstance(self.kernel, Nest):
            unread -= {term.source for term in self.kernel.terms if term.function == "load"}
        return [view.buffer for slot, view in enumerate(self.views) if slot not in unread]


@dataclass(frozen=True, eq=False)
class TimeLoop:
    """Calls that run once per time step, on the sequences that are long enough to have it."""

    layout: Steps
    reverse: bool
    order: StridedView
    starts: StridedView
    lengths: StridedView
    rows: StridedView  # Filled in at each step: the row of each running sequence.
    calls: tuple[Call, ...]

    @property
    def views(self) -> tuple[StridedView, ...]:
        inner = (view for call in self.calls for view in call.views)
        return (self.order, self.starts, self.lengths, self.rows, *inner)

    def __str__(self) -> str:
        return f"for each time of {self.layout}{', backwards' if self.reverse else ''}:"


@dataclass(frozen=True, eq=False)
class CountedLoop:
    """Work that runs `length` times, or until `status` isn't 0. Only the CPU's plans have it."""

    length: int | None
    reverse: bool
    counter: Buffer
    status: StridedView
    views: tuple[StridedView, ...]  # Its operands and results, which outlast a pass.
    start: Sequence[Timed]  # It gives the carries their initial values.
    body: Sequence[Timed]

    def __str__(self) -> str:
        passes = f"for up to {self.length} passes" if self.length else "until it stops"
        return f"{passes}{', backwards' if self.reverse else ''}:"


Timed = tuple[Time, Call | TimeLoop | CountedLoop]


@dataclass(frozen=True)
class Plan:
    """`work` writes only scratch and outputs. `updates` run after it, unless a check has failed."""

    prologue: Sequence[Call]  # It runs first if a weight has changed since it last did.
    work: Sequence[Timed]
    updates: Sequence[Timed]
    arguments: Sequence[Buffer]  # Given anew at each call: the inputs, then the outputs.
    bound: Sequence[Buffer]  # The other leaves: variables, constants and the batch's tables.
    fault: Buffer


class BufferNames(dict[Buffer, str]):
    """Prints calls, and numbers each buffer as it first appears."""

    def __missing__(self, buffer: Buffer) -> str:
        kind = buffer.leaf.op.name if buffer.leaf else buffer.home.value
        return self.setdefault(buffer, f"{kind}{len(self)}")

    def line(self, call: Call) -> str:
        stores = {store.access for store in call.kernel.stores}
        written, read = (
            ", ".join(self[x.buffer] for n, x in enumerate(call.views) if (n in stores) == side)
            for side in (True, False)
        )
        return f"{written} = {call.kernel} <- {read}".removesuffix(" <- ")

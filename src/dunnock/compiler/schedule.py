"""The schedule: kernel calls and time loops over buffers, in stages."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dunnock.compiler.buffers import Buffer, StridedView
from dunnock.compiler.kernels.nest import Access, Axis, Nest, Store, Term
from dunnock.graph.types import Rows, Steps


@dataclass(frozen=True)
class Call:
    """A kernel on one view per access. `rows` scales its scaled axis."""

    nest: Nest
    views: tuple[StridedView, ...]
    rows: Rows | int | None
    origin: str

    @property
    def written(self) -> list[Buffer]:
        return [self.views[store.access].buffer for store in self.nest.stores]


def merging(part: Buffer, total: Buffer, combine: str, origin: str) -> Call:
    """The call that joins one partial result to another."""
    dtype = total.type.dtype
    nest = Nest(
        (Axis(1, scaled=True),),
        (Access(dtype, (1,)),) * 2,
        (Term("load", dtype),),
        (Store(0, 1, combine, accumulates=True),),
    )
    views = StridedView(part, 0, (1,)), StridedView(total, 0, (1,))
    return Call(nest, views, total.type.row_size, origin)


@dataclass(frozen=True)
class RowBlocks:
    """Calls that all run on `size` rows, and then on the next.

    Nothing else uses the `private` buffers, so every block has their first rows. A sum over rows
    goes to a key of `totals`, which the next call merges. The first block's goes straight there.
    """

    rows: Rows
    size: int
    calls: tuple[Call, ...]
    private: frozenset[Buffer]
    totals: Mapping[Buffer, Buffer]

    @property
    def views(self) -> tuple[StridedView, ...]:
        return tuple(view for call in self.calls for view in call.views)


@dataclass(frozen=True)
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


Task = Call | RowBlocks | TimeLoop


class Mode(enum.Enum):
    SERIAL = "on one thread"
    SHARDED = "on shards of samples"
    SPLIT = "on ranges of each call"
    MERGE = "adding the other shards' partial results to the first's"
    GUARD = "stop here if a check failed"


@dataclass(frozen=True)
class Stage:
    """The work between two barriers."""

    mode: Mode
    tasks: tuple[Task, ...]

    @property
    def calls(self) -> Iterator[Call]:
        for task in self.tasks:
            yield from [task] if isinstance(task, Call) else task.calls


@dataclass(frozen=True)
class Schedule:
    stages: Sequence[Stage]
    arguments: Sequence[Buffer]  # Given anew at each call: the inputs, then the outputs.
    bound: Sequence[Buffer]  # The other leaves: variables, constants and the batch's tables.
    fault: Buffer
    prologue: Stage  # It runs first if a weight has changed since it last did.

    @property
    def calls(self) -> list[Call]:
        return [call for stage in self.stages for call in stage.calls]

    @property
    def segments(self) -> list[list[Stage]]:
        """The stages, split at each all-reduce: after a merge, MPI ranks add their results too."""
        segments: list[list[Stage]] = [[]]
        for stage in self.stages:
            segments[-1].append(stage)
            segments += [[]] if stage.mode is Mode.MERGE else []
        return segments

    def __str__(self) -> str:
        names: dict[Buffer, str] = {}

        def name(view: StridedView) -> str:
            buffer = view.buffer
            kind = buffer.leaf.op.name if buffer.leaf else buffer.home.value
            return names.setdefault(buffer, f"{kind}{len(names)}")

        def lines(task: Task) -> Iterator[str]:
            if isinstance(task, TimeLoop):
                yield f"for each time of {task.layout}{', backwards' * task.reverse}:"
            elif isinstance(task, RowBlocks):
                yield f"for each block of {task.size} rows:"
            if not isinstance(task, Call):
                yield from ("  " + line for call in task.calls for line in lines(call))
                return
            stores = {store.access for store in task.nest.stores}
            written, read = (
                ", ".join(name(x) for slot, x in enumerate(task.views) if (slot in stores) == side)
                for side in (True, False)
            )
            yield f"{written} = {task.nest} <- {read}".removesuffix(" <- ")

        text = ["if the weights have changed:"] * bool(self.prologue.tasks)
        text += ["  " + line for task in self.prologue.tasks for line in lines(task)]
        for stage in self.stages:
            text.append(stage.mode.value + ":" * bool(stage.tasks))
            text += ["  " + line for task in stage.tasks for line in lines(task)]
        return "\n".join(text)

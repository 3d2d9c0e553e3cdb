"""The schedule: kernel calls and time loops over buffers, in stages."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dunnock.compiler.buffers import Buffer, StridedView
from dunnock.compiler.kernels import Access, Axis, Map, Store, Term
from dunnock.compiler.plan import BufferNames, Call, TimeLoop
from dunnock.graph.types import Rows


def merging(part: Buffer, total: Buffer, combine: str, origin: str) -> Call:
    """The call that joins one partial result to another."""
    dtype = total.type.dtype
    nest = Map(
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

    def __str__(self) -> str:
        return f"for each block of {self.size} rows:"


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
        names = BufferNames()

        def lines(task: Task) -> Iterator[str]:
            if isinstance(task, Call):
                yield names.line(task)
            else:
                yield str(task)
                yield from ("  " + names.line(call) for call in task.calls)

        text = ["if the weights have changed:"] * bool(self.prologue.tasks)
        text += ["  " + line for task in self.prologue.tasks for line in lines(task)]
        for stage in self.stages:
            text.append(stage.mode.value + ":" * bool(stage.tasks))
            text += ["  " + line for task in stage.tasks for line in lines(task)]
        return "\n".join(text)

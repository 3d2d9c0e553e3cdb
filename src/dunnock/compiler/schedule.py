"""The schedule: kernel calls and time loops over buffers, in stages."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dunnock.compiler.kernels.nest import Nest
from dunnock.compiler.layout import Buffer, Layout
from dunnock.graph.types import Rows, Steps


@dataclass(frozen=True)
class Call:
    """A kernel on one layout per access. `rows` scales its scaled axis."""

    nest: Nest
    layouts: tuple[Layout, ...]
    rows: Rows | int | None
    origin: str

    @property
    def written(self) -> list[Buffer]:
        return [self.layouts[store.access].buffer for store in self.nest.stores]


@dataclass(frozen=True)
class TimeLoop:
    """Calls that run once per time step, on the sequences that are long enough to have it."""

    layout: Steps
    reverse: bool
    order: Layout
    starts: Layout
    lengths: Layout
    rows: Layout  # Filled in at each step: the row of each running sequence.
    calls: tuple[Call, ...]

    @property
    def layouts(self) -> tuple[Layout, ...]:
        inner = (layout for call in self.calls for layout in call.layouts)
        return (self.order, self.starts, self.lengths, self.rows, *inner)


class Mode(enum.Enum):
    SERIAL = "on one thread"
    SHARDED = "on shards of samples"
    SPLIT = "on ranges of each call"
    MERGE = "adding the other shards' partial results to the first's"
    GUARD = "stop here if a check failed"


@dataclass(frozen=True)
class Stage:
    """Work between two points at which the threads meet."""

    mode: Mode
    steps: tuple[Call | TimeLoop, ...]

    @property
    def calls(self) -> Iterator[Call]:
        for step in self.steps:
            yield from step.calls if isinstance(step, TimeLoop) else [step]


@dataclass(frozen=True)
class Schedule:
    stages: Sequence[Stage]
    arguments: Sequence[Buffer]  # Given anew at each call: the inputs, then the outputs.
    bound: Sequence[Buffer]  # The other leaves: variables, constants and the batch's tables.
    fault: Buffer

    @property
    def calls(self) -> list[Call]:
        return [call for stage in self.stages for call in stage.calls]

    @property
    def segments(self) -> list[list[Stage]]:
        """The stages, cut after each merge: where processes that share a batch must meet."""
        segments: list[list[Stage]] = [[]]
        for stage in self.stages:
            segments[-1].append(stage)
            segments += [[]] if stage.mode is Mode.MERGE else []
        return segments

    def __str__(self) -> str:
        names: dict[Buffer, str] = {}

        def name(layout: Layout) -> str:
            buffer = layout.buffer
            kind = buffer.leaf.op.name if buffer.leaf else buffer.home.value
            return names.setdefault(buffer, f"{kind}{len(names)}")

        def lines(step: Call | TimeLoop) -> Iterator[str]:
            if isinstance(step, TimeLoop):
                yield f"for each time of {step.layout}{', backwards' * step.reverse}:"
                yield from ("  " + line for call in step.calls for line in lines(call))
                return
            stores = {store.access for store in step.nest.stores}
            written, read = (
                ", ".join(
                    name(x) for slot, x in enumerate(step.layouts) if (slot in stores) == side
                )
                for side in (True, False)
            )
            yield f"{written} = {step.nest} <- {read}".removesuffix(" <- ")

        text = []
        for stage in self.stages:
            text.append(stage.mode.value + ":" * bool(stage.steps))
            text += ["  " + line for step in stage.steps for line in lines(step)]
        return "\n".join(text)

"""A task is what a range of a launch's blocks do: one job, a chain of them, or a level's tail."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from dunnock.compiler.buffers import StridedView
from dunnock.compiler.cuda.batch_tables import TableBuffers
from dunnock.compiler.cuda.builder import GpuBuilder
from dunnock.compiler.cuda.chains import PRODUCT_ROWS, chain_sharding
from dunnock.compiler.cuda.gpu import WARPS, Gpu
from dunnock.compiler.cuda.indices import Sharding, Span, div_mod, maximum
from dunnock.compiler.cuda.jobs import Job, typical_rows
from dunnock.compiler.cuda.routines.matmul import TiledMatmul, short_tile
from dunnock.compiler.cuda.routines.routine import Routine
from dunnock.compiler.kernels import Access
from dunnock.compiler.llvm.builder import INT32, STORED, Index, Pointer, Value
from dunnock.compiler.passes.lowered import Running
from dunnock.compiler.plan import Call
from dunnock.graph.types import Rows


class Argument(NamedTuple):
    """A pointer. In a loop that is launched step by step, it advances `drift` elements a step."""

    view: StridedView
    drift: int = 0


class TaskCode(Protocol):
    """What a task's blocks run, as plain data, so that equal tasks are compiled once."""

    @property
    def blocks_at_once(self) -> int:
        """How many blocks one SM should hold, which limits their registers."""

    def blocks(self, rows: int) -> int:
        """The grid size for up to `rows` rows. Spare blocks return at once."""

    def emit(self, code: GpuBuilder, block: Value, addresses: Sequence[Value]) -> None: ...


@dataclass(frozen=True, eq=False)
class Task:
    code: TaskCode
    rows: Rows | None
    arguments: Sequence[Argument]
    calls: Sequence[Call]
    widths: Sequence[tuple[Rows | None, int]]  # Each index space's size, per row of a type.
    title: str  # For `explain`, if it has several calls.


@dataclass(frozen=True)
class JobCode:
    """Its arguments: the row count if `counted`, the fault code if `guarded`, then the views."""

    routine: Routine[Any]
    counted: bool = False
    guarded: bool = False
    part_strides: tuple[int, ...] = ()

    def emit(self, code: GpuBuilder, given: Iterator[Value], piece: _Piece | None = None) -> None:
        """Do one piece of the job, or all of it."""
        routine = self.routine
        rows = Pointer(next(given), INT32).load() if self.counted else 1
        allowed = Pointer(next(given), INT32).load().equals(0) if self.guarded else None
        pointers = [Pointer(next(given), STORED[each.dtype]) for each in routine.kernel.accesses]
        span, tiles = routine.cut.whole(rows), None
        if piece:
            per_unit = routine.cut.per_row // piece.units
            span, tiles = Span(*(end * per_unit for end in piece.span)), piece.tiles
            for slot, stride in enumerate(self.part_strides):
                pointers[slot] += code.index(piece.shard).convert("i64") * stride if stride else 0
        with code.when(allowed or True):
            for tile in tiles or code.range(0, routine.tiles(rows)):
                routine.emit(code, [each.address for each in pointers], rows, tile, span)


class _Piece(NamedTuple):
    """One block's part of a job: a shard, its span in units, and its tiles (`None` for all)."""

    shard: Index
    span: Span
    units: int
    tiles: Sequence[Index] | None


def side_by_side(code: GpuBuilder, count: int) -> Iterator[None]:
    """A scope for each of `count` independent jobs, so that small ones get different warps."""
    for number in range(count):
        with code.scope(first_warp=number * WARPS // count):
            yield


@dataclass(frozen=True)
class PhasedCode:
    """Phases of independent jobs, with block barriers between the phases.

    Each block takes one shard of every job or, if there is one job, one tile of a shard. With no
    `sharding`, one block does everything.
    """

    phases: tuple[tuple[JobCode, ...], ...]
    sharding: Sharding | None
    blocks_at_once = 2

    def _tiles(self, rows: Any) -> Any:
        [first, *others] = (job for phase in self.phases for job in phase)
        return None if others else first.routine.tiles(rows)

    def blocks(self, rows: int) -> int:
        if not self.sharding:
            return 1
        return max(self.sharding.max_count(rows) * (self._tiles(rows) or 1), 1)

    def emit(self, code: GpuBuilder, block: Value, addresses: Sequence[Value]) -> None:
        if not (sharding := self.sharding):
            self._emit_phases(code, addresses, None)
            return
        rows = Pointer(addresses[0], INT32).load() if self.phases[0][0].counted else 1
        tiles = self._tiles(rows)
        shard, tile = (block, None) if tiles is None else div_mod(block, maximum(tiles, 1))
        needed = shard < sharding.count(rows)
        with code.when(needed & (tiles > 0) if isinstance(tiles, Value) else needed):
            own = None if tile is None else [tile]
            piece = _Piece(shard, sharding.span(shard, rows), sharding.units, own)
            self._emit_phases(code, addresses, piece)

    def _emit_phases(
        self, code: GpuBuilder, addresses: Sequence[Value], piece: _Piece | None
    ) -> None:
        given = iter(addresses)
        for number, phase in enumerate(self.phases):
            if number:
                code.barrier()
            for _, job in zip(side_by_side(code, len(phase)), phase, strict=True):
                job.emit(code, given, piece)


def choose_sharding(jobs: Sequence[Job], gpu: Gpu) -> Sharding:
    """A chain's sharding. It also sets the number of partial results of the chain's sums."""
    sharding = chain_sharding(jobs, gpu) if len(jobs) > 1 else jobs[0].sharding
    assert sharding
    for shards in filter(None, (job.shards for job in jobs)):
        shards.sharding = sharding
    return sharding


def task_of(
    phases: Sequence[Sequence[Job]],
    sharding: Sharding | None,
    tables: TableBuffers,
    fault: StridedView,
) -> Task:
    jobs = [job for phase in phases for job in phase]

    def code_of(job: Job) -> JobCode:
        routine, cut = job.routine, job.routine.cut
        if not sharding:
            routine = routine.in_spans(cut.size(typical_rows(job.call.rows)))
        elif len(jobs) > 1 and isinstance(routine, TiledMatmul):
            routine = short_tile(routine, PRODUCT_ROWS)
        elif len(jobs) > 1:
            routine = routine.in_spans(sharding.smallest * cut.per_row // sharding.units)
        return JobCode(routine, job.call.rows is not None, job.guarded, job.part_strides)

    arguments = []
    for job in jobs:
        if isinstance(rows := job.call.rows, Rows):
            arguments.append(Argument(tables.count_of(rows), drift=int(isinstance(rows, Running))))
        if job.guarded:
            arguments.append(Argument(fault))
        arguments += map(Argument, job.call.views, map(drift_of, job.call.kernel.accesses))
    code = PhasedCode(tuple(tuple(map(code_of, phase)) for phase in phases), sharding)
    first = jobs[0].call.rows
    title = "each block, on its own rows:" if sharding else "then the last block:"
    calls = [job.call for job in jobs]
    return Task(
        code, first if isinstance(first, Rows) else None, arguments, calls, widths_of(jobs), title
    )


def widths_of(jobs: Sequence[Job]) -> list[tuple[Rows | None, int]]:
    return [
        (rows if space.scaled and isinstance(rows := job.call.rows, Rows) else None, space.per_row)
        for job in jobs
        for space in job.routine.spaces()
    ]


def drift_of(access: Access) -> int:
    """How far an access advances at each time step, in elements."""
    return access.lookup.drift * access.lookup.stride if access.lookup else 0

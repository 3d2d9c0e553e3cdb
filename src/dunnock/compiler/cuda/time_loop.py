"""A time loop as one persistent kernel: a block takes one sequence through every step.

Sequences are independent, so block barriers are enough. The state stays in shared memory, and the
weights in registers or shared memory as far as they fit. Any routine can be part of the step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dunnock.compiler.buffers import Buffer, StridedView
from dunnock.compiler.cuda.batch_tables import FirstRows, RowCount, TableBuffers
from dunnock.compiler.cuda.builder import ALIGNMENT, VECTOR, GpuBuilder
from dunnock.compiler.cuda.gpu import THREADS, Gpu
from dunnock.compiler.cuda.indices import ONE_SHARD, round_up
from dunnock.compiler.cuda.jobs import Job, JobFactory, aligned_slots
from dunnock.compiler.cuda.levels import dependences, in_phases
from dunnock.compiler.cuda.routines.elements import offset_by
from dunnock.compiler.cuda.routines.persistent_matvec import (
    PersistentMatvec,
    Weights,
    is_row_times_matrix,
)
from dunnock.compiler.cuda.routines.routine import Routine
from dunnock.compiler.cuda.splitting import with_shared_axes_kept
from dunnock.compiler.cuda.tasks import Argument, JobCode, Task, drift_of, side_by_side, widths_of
from dunnock.compiler.kernels import RIGHT, SEGMENT, Attention, Kernel, Matmul, Nest, Role
from dunnock.compiler.llvm.builder import INT32, STORED, Pointer, Value
from dunnock.compiler.passes.lowered import Running
from dunnock.compiler.plan import Call, TimeLoop
from dunnock.graph.types import ITEM_BYTES

# Past this many multiplications a row, a launch for each step on the whole GPU beats one block.
_MOST_WORK = 200_000
# Of a thread's 255 registers: the most for weights, and the most that lets two blocks share an SM.
_WEIGHT_REGISTERS, _FEW_REGISTERS = 144, 32
_PREFETCHED_STEPS, _SECTOR_BYTES = 2, 32
_COUNT, _ORDER, _LENGTHS, _FIRSTS = range(4)  # The first arguments.


def is_stepwise(loop: TimeLoop) -> bool:
    """Whether a cell is so large that each of its steps is better launched over all sequences."""
    calls = (call.kernel for call in loop.calls if isinstance(call.kernel, Nest))
    return sum(x.work if isinstance(x, Matmul) else x.work // VECTOR for x in calls) > _MOST_WORK


def body_calls(loop: TimeLoop, tables: TableBuffers) -> list[Call]:
    """The loop's calls, addressing rows from each sequence's first, plus a drift for each step."""
    firsts = tables[FirstRows(loop.layout, loop.reverse)]

    def view(old: StridedView) -> StridedView:
        return replace(old, buffer=firsts.buffer) if old.buffer is loop.rows.buffer else old

    return [replace(call, views=tuple(map(view, call.views))) for call in loop.calls]


class _Row(NamedTuple):
    """An argument with a row for each running sequence. A block may keep its row `in_shared`."""

    argument: int
    dtype: str
    size: int
    in_shared: bool
    is_given: bool  # Whether it has a value before the loop, as a state does.


class _Operand(NamedTuple):
    """An access: its offset from an argument, its advance per step, and how much to prefetch."""

    argument: int
    dtype: str
    offset: int
    drift: int
    prefetched: int


@dataclass(frozen=True)
class _LoopJob:
    routine: Routine[Any] | PersistentMatvec
    operands: tuple[_Operand, ...]


@dataclass(frozen=True)
class _PersistentLoop:
    phases: tuple[tuple[_LoopJob, ...], ...]
    rows: tuple[_Row, ...]
    blocks_at_once: int

    def blocks(self, rows: int) -> int:
        return max(rows, 1)

    def emit(self, code: GpuBuilder, block: Value, addresses: Sequence[Value]) -> None:
        count, order, lengths, firsts = (Pointer(each, INT32) for each in addresses[: _FIRSTS + 1])
        with code.when(block < count.load()):
            homes = list(addresses)
            homes[_FIRSTS] = code.variable(firsts[block]).address
            for row in self.rows:
                homes[row.argument] = self._home(code, block, row, addresses[row.argument])
            self._loop(code, homes, lengths[order[block]], firsts[block])

    def _home(self, code: GpuBuilder, block: Value, row: _Row, address: Value) -> Value:
        """The address of this block's row, which is copied to shared memory if it has room."""
        own = Pointer(address, STORED[row.dtype]) + block.convert("i64") * row.size
        if not row.in_shared:
            return own.address
        near = code.shared(own.element, row.size)
        for index in code.range(code.thread, row.size, THREADS) if row.is_given else ():
            near[index] = own[index]
        return near.address

    def _loop(self, code: GpuBuilder, homes: Sequence[Value], length: Value, first: Value) -> None:
        def pointer(operand: _Operand, time: Value | None = None) -> Pointer:
            home = Pointer(homes[operand.argument], STORED[operand.dtype])
            start, drift = offset_by(home, operand.offset), operand.drift
            return start + time.convert("i64") * drift if time and drift else start

        jobs = [job for phase in self.phases for job in phase]
        weights: dict[_LoopJob, list[Weights]] = {
            job: job.routine.load_weights(code, [pointer(x).address for x in job.operands])
            for job in jobs
            if isinstance(job.routine, PersistentMatvec)
        }
        ahead = dict.fromkeys(x for job in jobs for x in job.operands if x.prefetched)
        code.barrier()
        for time in map(code.index, code.range(0, length)):
            for operand in ahead:  # Steps are serial, so only prefetching hides a load's latency.
                index = code.thread * (_SECTOR_BYTES // ITEM_BYTES[operand.dtype])
                with code.when((index < operand.prefetched) & (time + _PREFETCHED_STEPS < length)):
                    row = first.convert("i64") * abs(operand.drift)
                    code.prefetch(pointer(operand, time + _PREFETCHED_STEPS) + row + index)
            for phase in self.phases:
                plain = [job for job in phase if job not in weights]
                for _, job in zip(side_by_side(code, len(plain)), plain, strict=True):
                    assert isinstance(job.routine, Routine)
                    operands = (pointer(operand, time).address for operand in job.operands)
                    JobCode(job.routine).emit(code, operands)
                for job in (each for each in phase if each in weights):
                    assert isinstance(job.routine, PersistentMatvec)
                    addresses = [pointer(operand, time).address for operand in job.operands]
                    job.routine.emit(code, addresses, weights[job])
                code.barrier()


def persistent_loop(loop: TimeLoop, tables: TableBuffers, gpu: Gpu) -> Task:
    jobs = [job for call in body_calls(loop, tables) for job in _jobs(call, gpu)]
    firsts = tables[FirstRows(loop.layout, loop.reverse)]
    views = [tables[RowCount(loop.layout.samples)], loop.order, loop.lengths, firsts]
    numbers = {firsts.buffer: _FIRSTS}
    own: dict[Buffer, None] = {}
    for job in jobs:
        for slot, view in enumerate(job.call.views):
            if view.buffer not in numbers:
                numbers[view.buffer] = len(views)
                views.append(StridedView.whole(view.buffer))
            if _has_rows(job.call.kernel, slot) and view.buffer is not firsts.buffer:
                own[view.buffer] = None

    room = gpu.shared_bytes - max(job.routine.shared_bytes for job in jobs)
    rows = []
    for buffer in sorted(own, key=lambda each: each.row_bytes):
        size, type = round_up(buffer.row_bytes, ALIGNMENT), buffer.type
        is_given = not isinstance(type.rows, Running)
        rows.append(_Row(numbers[buffer], type.dtype, type.row_size, size <= room, is_given))
        room -= size if size <= room else 0
    pending = [job for job in jobs if isinstance(job.routine, _PendingMatvec)]
    matvecs, registers = _place_weights(pending, room)

    def code_of(job: Job) -> _LoopJob:
        kernel = _for_one_row(job.call.kernel)
        operands = (
            _Operand(
                numbers[view.buffer], x.dtype, view.offset, drift_of(x), _prefetched(job, slot)
            )
            for slot, (view, x) in enumerate(zip(job.call.views, kernel.accesses, strict=True))
        )
        routine = matvecs.get(job) or replace(job.routine, kernel=kernel)
        if isinstance(routine, Routine):
            routine = routine.in_spans(routine.cut.per_row)
        return _LoopJob(routine, tuple(operands))

    phases = tuple(tuple(map(code_of, phase)) for phase in in_phases(jobs, dependences(jobs)))
    code = _PersistentLoop(phases, tuple(rows), 2 if registers <= _FEW_REGISTERS else 1)
    arguments, calls = [*map(Argument, views)], [job.call for job in jobs]
    return Task(code, loop.layout.samples, arguments, calls, widths_of(jobs), str(loop))


@dataclass(frozen=True)
class _PendingMatvec(Routine[Matmul]):
    """A placeholder for a `PersistentMatvec`, until registers and shared memory are allotted."""

    shared_bytes = 0


def _jobs(call: Call, gpu: Gpu) -> Iterator[Job]:
    if isinstance(call.kernel, Matmul) and not _has_rows(call.kernel, RIGHT):
        nest = with_shared_axes_kept(call.kernel)
        if is_row_times_matrix(_for_one_row(nest)):
            routine = _PendingMatvec(_for_one_row(nest), aligned_slots(call))
            return iter([Job(call, routine, ONE_SHARD)])
    return JobFactory(gpu, one_block=True).of(call)


def _place_weights(jobs: Sequence[Job], room: int) -> tuple[dict[Job, PersistentMatvec], int]:
    """Allot registers, then `room` bytes of shared memory. Also gives the registers used."""
    matvecs, spare = {}, _WEIGHT_REGISTERS * 4
    for job in jobs:
        matvec = PersistentMatvec(job.routine.kernel, job.routine.aligned)
        size = matvec.vector_bytes
        near = min(matvec.vectors, spare // size)
        shared = min(matvec.vectors - near, room // (size * THREADS))
        matvecs[job] = replace(matvec, in_registers=near, in_shared=shared)
        spare, room = spare - near * size, room - shared * size * THREADS
    return matvecs, _WEIGHT_REGISTERS - spare // 4


def _has_rows(kernel: Kernel, slot: int) -> bool:
    """Whether an access has a part for each running sequence."""
    strides = kernel.accesses[slot].strides
    if isinstance(kernel, Nest):
        return any(
            stride and axis.scaled for stride, axis in zip(strides, kernel.axes, strict=True)
        )
    return bool(strides[SEGMENT])


def _for_one_row(kernel: Any) -> Any:
    if isinstance(kernel, Attention):
        return replace(kernel, segments=replace(kernel.segments, scaled=False))
    return replace(kernel, axes=tuple(replace(axis, scaled=False) for axis in kernel.axes))


def _prefetched(job: Job, slot: int) -> int:
    """How many elements to prefetch: those that one step reads of a whole-sequence input."""
    kernel = job.call.kernel
    access = kernel.accesses[slot]
    if not drift_of(access) or any(store.access == slot for store in kernel.stores):
        return 0
    assert isinstance(kernel, Nest)
    pairs = zip(access.strides, kernel.axes, strict=True)
    return 1 + sum(
        max(n, 0) * (x.extent - 1) for n, x in pairs if x.role is not Role.ROW or not x.scaled
    )

"""Chooses a routine for each kernel call of the plan, and how thread blocks divide its work."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dunnock.compiler.cuda import splitting
from dunnock.compiler.cuda.batch_tables import Shards
from dunnock.compiler.cuda.builder import VECTOR
from dunnock.compiler.cuda.gpu import THREADS, WARPS, Gpu
from dunnock.compiler.cuda.indices import ONE_SHARD, Sharding, ceil_divide, ceil_pow2, floor_pow2
from dunnock.compiler.cuda.routines.attention import AttentionSide
from dunnock.compiler.cuda.routines.elements import kept_and_reduced
from dunnock.compiler.cuda.routines.matmul import choose_tiling, spaces_of
from dunnock.compiler.cuda.routines.routine import Routine
from dunnock.compiler.cuda.routines.row_loop import RowLoop, clashing_axes
from dunnock.compiler.cuda.routines.scatter import Scatter
from dunnock.compiler.cuda.routines.unique import FirstOccurrences
from dunnock.compiler.kernels import Attention, Map, Matmul, Role, Store, Unique
from dunnock.compiler.plan import Call
from dunnock.graph.lazy import cached_property
from dunnock.graph.types import Rows, Steps

# Code is generated before any batch is seen, so it is tuned for these sizes.
_TYPICAL_SAMPLES, _TYPICAL_STEPS = 64, 2048
_SHORT_SUM = 32  # A dot product up to this long is computed by one thread.
_FEW_IDS = 256  # A scatter with up to this many ids is a serial loop in each thread.
# Limits on one thread's serial sum: for speed if SMs are idle, and for float32's accuracy always.
_MANY_TERMS, _MOST_TERMS = 64, 1024


@dataclass(frozen=True, eq=False)
class Job:
    """A call and its routine. If `guarded`, it is skipped once a check has failed.

    A reduction that is split among blocks (split-K) writes `shards` of partial results, which a
    later job adds up. `part_strides` has each access's stride between shards.
    """

    call: Call
    routine: Routine[Any]
    sharding: Sharding
    guarded: bool = False
    shards: Shards | None = None
    part_strides: tuple[int, ...] = ()

    @cached_property
    def round_trips(self) -> float:
        """Its cost if one block does it all, which is unbounded if it grows with the batch."""
        rows = self.call.rows
        if self.shards or not (rows is None or isinstance(rows, Shards)):
            return math.inf
        return self.routine.round_trips(typical_rows(rows))


def typical_rows(rows: Rows | int | None) -> int:
    if isinstance(rows, Shards):
        return rows.typical
    return _TYPICAL_STEPS if isinstance(rows, Steps) else _TYPICAL_SAMPLES if rows else 1


def aligned_slots(call: Call) -> frozenset[int]:
    return frozenset(slot for slot, view in enumerate(call.views) if view.offset % VECTOR == 0)


class JobFactory:
    """With `one_block`, as in a time loop, one block runs a call on one row, so no sum is split."""

    def __init__(self, gpu: Gpu, *, one_block: bool = False) -> None:
        self._gpu, self._one_block = gpu, one_block

    def of(self, call: Call) -> Iterator[Job]:
        match kernel := call.kernel:
            case Unique():
                yield Job(call, FirstOccurrences(kernel, frozenset()), ONE_SHARD)
            case Attention():
                yield from map(self._attention, splitting.split_attention(call, kernel))
            case Matmul():
                yield from self._matmul(call, splitting.with_shared_axes_kept(kernel))
            case Map() if all(axis.extent or axis.role is Role.REDUCED for axis in kernel.axes):
                for each in splitting.split_scatters(call, kernel):
                    yield from self._map(each)

    def _rows(self, call: Call) -> int:
        return 1 if self._one_block else typical_rows(call.rows)

    def _attention(self, call: Call) -> Job:
        kernel = call.kernel
        assert isinstance(kernel, Attention)
        spare = 0 if self._one_block else 2 * self._gpu.enough_blocks
        for_keys = kernel.stores[0].access in kernel.keyed
        return Job(call, AttentionSide(kernel, frozenset(), for_keys, spare), ONE_SHARD)

    def _matmul(self, call: Call, nest: Matmul) -> Iterator[Job]:
        call, count = replace(call, kernel=nest), self._rows(call)
        products, rows, columns, depth = spaces_of(nest)
        height, width = rows.size(count), columns.size(count)
        by_channel = (products.last or 0) > (columns.last or 0)
        tiles = min(height, width, depth.size(count)) > VECTOR and not by_channel
        if not tiles and not depth.scaled and depth.per_row <= _SHORT_SUM:
            yield from self._row_loop(call, nest)
            return

        bare, *epilogue = splitting.split_epilogue(call, nest)
        assert isinstance(bare.kernel, Matmul)
        if not tiles:
            yield from self._map(splitting.as_map(bare, bare.kernel))
        else:
            may_split = not self._one_block
            tile = partial(choose_tiling, rows=count, gpu=self._gpu, may_split_k=may_split)
            routine, sharding = tile(nest, aligned_slots(call))
            totals = nest.reductions
            if not routine.split_k and not totals:
                yield Job(call, routine, sharding)
                return
            if not routine.split_k and kept_and_reduced(nest)[1] == rows and may_split:
                wanted = max(self._gpu.enough_blocks // routine.tiles(count), 1)
                sharding = replace(sharding, wanted=wanted, largest=_MANY_TERMS * routine.height)
                yield from self._with_partial_sums(call, routine, sharding, totals)
                return
            routine, sharding = tile(bare.kernel, aligned_slots(bare))
            stores = list(bare.kernel.stores) if routine.split_k else []
            yield from self._with_partial_sums(bare, routine, sharding, stores)
        for each in epilogue:
            yield from self._map(each)

    def _map(self, call: Call) -> Iterator[Job]:
        nest = call.kernel
        assert isinstance(nest, Map)
        _, ids = kept_and_reduced(nest)
        if not clashing_axes(nest) or (not ids.scaled and ids.per_row <= _FEW_IDS):
            yield from self._row_loop(call, nest)
            return
        scatter, count = Scatter(nest, frozenset(), owners=1), self._rows(call)
        warps = WARPS * (1 if self._one_block else self._gpu.enough_blocks)
        table = call.written[0].type
        size = table.row_size * typical_rows(table.rows) // max(scatter.spaces()[2].per_row, 1)
        owners = min(floor_pow2(warps // scatter.warps(count)), ceil_pow2(size))
        yield Job(call, replace(scatter, owners=owners), ONE_SHARD)

    def _row_loop(self, call: Call, nest: Map | Matmul, *, whole: bool = False) -> Iterator[Job]:
        kept, reduced = kept_and_reduced(nest)
        results, terms = (max(space.size(self._rows(call)), 1) for space in (kept, reduced))
        routine = RowLoop(nest, aligned_slots(call), (results, terms))
        blocks = self._gpu.enough_blocks
        fewest = max(routine.fewest_kept, floor_pow2(THREADS // terms))
        each = max(min(floor_pow2(results // blocks), VECTOR * THREADS), fewest)
        by_results = routine.in_spans(each)

        passes = ceil_divide(terms, by_results.one_pass[1])
        idle = ceil_divide(results, each) < self._gpu.multiprocessors
        long = reduced.scaled or passes > (_MANY_TERMS if idle else _MOST_TERMS)
        if whole or self._one_block or not long or not nest.reductions:
            yield Job(call, by_results, Sharding(kept.per_row, kept.scaled, each))
            return
        routine = replace(routine, split_k=True)
        step, wanted = routine.one_pass[1], max(blocks // routine.tiles(self._rows(call)), 1)
        sharding = Sharding(
            reduced.per_row, reduced.scaled, VECTOR * step, wanted, _MOST_TERMS * step
        )
        yield from self._with_partial_sums(call, routine, sharding, nest.reductions)

    def _with_partial_sums(
        self, call: Call, routine: Routine[Any], sharding: Sharding, stores: list[Store]
    ) -> Iterator[Job]:
        """A job that writes partial sums for `stores`, then one that adds them up if need be."""
        if not stores or (not sharding.scaled and sharding.count(0) == 1):
            yield Job(call, routine, sharding)
            return
        rows = call.rows if sharding.scaled and isinstance(call.rows, Rows) else None
        shards = Shards(rows, sharding, sharding.count(self._rows(call)))
        first, strides, adding = splitting.split_reduction(call, routine.kernel, stores, shards)
        routine = replace(routine, kernel=first.kernel, aligned=_aligned_parts(first, strides))
        yield Job(first, routine, sharding, shards=shards, part_strides=strides)
        assert isinstance(adding.kernel, Map)
        yield from self._row_loop(adding, adding.kernel, whole=True)


def _aligned_parts(call: Call, strides: tuple[int, ...]) -> frozenset[int]:
    return frozenset(slot for slot in aligned_slots(call) if strides[slot] % VECTOR == 0)

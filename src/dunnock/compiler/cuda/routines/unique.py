"""Finds each id's first occurrence, with an open-addressing hash table that one block fills.

Threads race for slots, but each slot ends with its id's least position, so results don't vary.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dunnock.compiler.cuda.builder import GpuBuilder
from dunnock.compiler.cuda.gpu import THREADS
from dunnock.compiler.cuda.indices import Span
from dunnock.compiler.cuda.routines.routine import Routine
from dunnock.compiler.kernels import Unique
from dunnock.compiler.llvm.builder import INT32, Index, Kind, Pointer, Value
from dunnock.ops.elementwise import MIX_SPREAD

_EMPTY = -1
_ORDERING = 'syncscope("block") monotonic'


@dataclass(frozen=True)
class FirstOccurrences(Routine[Unique]):
    def emit(
        self, code: GpuBuilder, addresses: Sequence[Value], rows: Index, tile: Index, span: Span
    ) -> None:
        ids, result, table = (Pointer(address, INT32) for address in addresses)
        [id_stride], [result_stride], _ = (access.strides for access in self.kernel.accesses)
        bits = self.kernel.bits

        def places(count: int) -> Iterator[Value]:
            return map(code.index, code.range(code.thread, count, THREADS))

        def id_at(place: Value) -> Value:
            return ids[place.convert("i64") * id_stride]

        def claim(place: Value) -> tuple[Pointer, Value]:
            """Find or insert the id at `place`. Gives its slot, and the position stored there."""
            id_, held = id_at(place), code.variable(0)
            slot = code.variable((id_ * MIX_SPREAD).unsigned_shift(32 - bits) - 1)
            with code.loop(lambda: ~id_at(held.load()).equals(id_), once=True):
                slot.store((slot.load() + 1) & (2**bits - 1))
                cell = (table + slot.load()).address
                swap = f"cmpxchg {cell}, i32 {_EMPTY}, {place} {_ORDERING} monotonic"
                old = code.emit(INT32, f"extractvalue {code.emit(Kind('{i32, i1}'), swap)}, 0")
                held.store(old.equals(_EMPTY).select(place, old))
            return table + slot.load(), held.load()

        for slot in places(2**bits):
            table[slot] = code.index(_EMPTY)
        code.barrier()
        for place in places(self.kernel.count):
            code.emit(INT32, f"atomicrmw min {claim(place)[0].address}, {place} {_ORDERING}")
        code.barrier()
        for place in places(self.kernel.count):
            result[place.convert("i64") * result_stride] = claim(place)[1]
        code.barrier()

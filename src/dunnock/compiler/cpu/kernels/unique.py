"""The kernel that finds where each id first occurs, through a hash table in scratch."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from dunnock.compiler.kernels import Unique
from dunnock.compiler.llvm.builder import INT32, FunctionBuilder, Pointer, Value
from dunnock.ops.elementwise import MIX_SPREAD


def emit_unique(
    code: FunctionBuilder, kernel: Unique, rows: Value, addresses: Sequence[Value]
) -> None:
    ids, result, table = (Pointer(address, INT32) for address in addresses)
    [id_stride], [result_stride], _ = (access.strides for access in kernel.accesses)
    word, slot = code.word.element, code.variable(0)

    def id_at(place: Value) -> Value:
        return ids[place.at_least(0).convert(word) * id_stride]

    def is_collision(id_: Value) -> Value:
        place = table[slot.load()]
        return (place >= 0) & ~id_at(place).equals(id_)

    for each in code.range(0, 2**kernel.bits):
        table[each] = code.literal(-1, INT32)
    for each in code.range(0, kernel.count):
        place = code.index(each).convert("i32")
        id_ = id_at(place)
        slot.store((id_ * MIX_SPREAD).unsigned_shift(32 - kernel.bits).convert(word))
        with code.loop(functools.partial(is_collision, id_)):
            slot.store((slot.load() + 1) & (2**kernel.bits - 1))
        found = table[slot.load()]
        table[slot.load()] = result[each * result_stride] = (found < 0).select(place, found)

"""The kernel that finds where each id first occurs, through a hash table in scratch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.compiler.buffers import Buffer, Home, StridedView
from dunnock.compiler.kernels.builder import INT32, FunctionBuilder, Pointer, Value
from dunnock.compiler.kernels.nest import Access, Axis, Nest, Role, Store, Term
from dunnock.compiler.schedule import Call
from dunnock.graph.types import Type
from dunnock.ops.elementwise import MIX_SPREAD


@dataclass(frozen=True)
class FirstPlacesNest(Nest):
    """Its accesses are the ids, the result, and a table of `2 ** bits` places."""

    bits: int


def first_places_call(ids: StridedView, result: StridedView, origin: str) -> Call:
    count = result.buffer.type.row_size
    bits = count.bit_length() + 1  # The table is never half full, so a search always ends.
    views = ids, result, StridedView.whole(Buffer(Type("int32", (2**bits,)), Home.SCRATCH))
    accesses = tuple(Access("int32", view.strides) for view in views)
    work = (Axis(count, Role.REDUCED),), accesses, (Term("first_places", "int32"),), (Store(0, 1),)
    return Call(FirstPlacesNest(*work, bits), views, None, origin)


def emit_first_places(
    code: FunctionBuilder, nest: Nest, rows: Value, addresses: Sequence[Value]
) -> None:
    assert isinstance(nest, FirstPlacesNest)
    ids, result, table = (Pointer(address, INT32) for address in addresses)
    [id_stride], [result_stride], _ = (access.strides for access in nest.accesses)
    word, slot = code.word.element, code.variable(0)

    def id_at(place: Value) -> Value:
        return ids[place.at_least(0).convert(word) * id_stride]

    def is_anothers(id_: Value) -> Value:
        place = table[slot.load()]
        return (place >= 0) & ~id_at(place).equals(id_)

    for each in code.range(0, 2**nest.bits):
        table[each] = code.literal(-1, INT32)
    for each in code.range(0, nest.axes[0].extent):
        place = code.index(each).convert("i32")
        id_ = id_at(place)
        slot.store((id_ * MIX_SPREAD).unsigned_shift(32 - nest.bits).convert(word))
        with code.loop(functools.partial(is_anothers, id_)):
            slot.store((slot.load() + 1) & (2**nest.bits - 1))
        found = table[slot.load()]
        table[slot.load()] = result[each * result_stride] = (found < 0).select(place, found)

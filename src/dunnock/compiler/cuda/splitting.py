"""Splits a kernel call into several, each of which a routine can run without atomics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dunnock.compiler.buffers import Buffer, Home, StridedView
from dunnock.compiler.cuda.batch_tables import Shards
from dunnock.compiler.cuda.indices import Space
from dunnock.compiler.cuda.routines.elements import kept_and_reduced, moves_along
from dunnock.compiler.cuda.routines.row_loop import clashing_axes
from dunnock.compiler.kernels import (
    LEFT,
    RIGHT,
    Access,
    Attention,
    Axis,
    Map,
    Matmul,
    Role,
    Store,
    Term,
    needed_terms,
)
from dunnock.compiler.plan import Call
from dunnock.graph.types import Rows, Type
from dunnock.ops.quantization import SIGNED_ZERO


def with_shared_axes_kept(nest: Matmul) -> Matmul:
    """Make a depthwise product's channels a batch axis. The plan has them as columns."""
    axes = (
        replace(axis, role=Role.KEPT)
        if axis.role is Role.COLUMN and moves_along(nest, LEFT, n)
        else axis
        for n, axis in enumerate(nest.axes)
    )
    return replace(nest, axes=tuple(axes))


def split_scatters(call: Call, nest: Map) -> list[Call]:
    """A call for each scatter whose ids may repeat, and one for the other stores."""
    scatters = [each for each in nest.stores if clashing_axes(replace(nest, stores=(each,)))]
    calls = []
    for store in scatters:
        alone = replace(nest, stores=(store,))
        calls.append(_pruned(call, _reducing(alone, clashing_axes(alone)), call.views))
    if others := tuple(store for store in nest.stores if store not in scatters):
        calls.append(_pruned(call, replace(nest, stores=others), call.views) if calls else call)
    return calls


def split_attention(call: Call, kernel: Attention) -> list[Call]:
    """A call for the results that have a row for each query, and one for those of the keys."""
    calls = []
    for for_keys in (False, True):
        stores = tuple(x for x in kernel.stores if (x.access in kernel.keyed) == for_keys)
        side = replace(
            kernel, stores=stores, sums=tuple(x for x in kernel.sums if x.store in stores)
        )
        # A side waits for the other's results only if it reads them.
        terms = (kernel.terms[number] for number in needed_terms(kernel.terms, stores))
        read = {term.source for term in terms if term.function == "load"}
        unused = {store.access for store in kernel.stores if store not in stores} - read
        views = (call.views[0] if slot in unused else x for slot, x in enumerate(call.views))
        if stores:
            calls.append(replace(call, kernel=side, views=tuple(views)))
    return calls


def split_epilogue(call: Call, nest: Matmul) -> list[Call]:
    """The bare product, and then any epilogue as a map."""
    [store, *others], product = nest.stores, nest.terms[0]
    if not (others or store.term or store.combine or nest.accesses[store.access].lookup):
        return [call]
    results = Space.of(nest, (n for n, x in enumerate(nest.axes) if x.role is not Role.REDUCED))
    access, view = _dense(nest, results, product.dtype, call.rows)
    slot, views = len(nest.accesses), (*call.views, view)
    nest = replace(nest, accesses=(*nest.accesses, access))
    terms = Term("load", product.dtype, source=slot), *nest.terms[1:]
    axes = tuple(Axis(1) if axis.role is Role.REDUCED else axis for axis in nest.axes)
    epilogue = _reducing(
        Map(axes, nest.accesses, terms, nest.stores), kept_and_reduced(nest)[1].numbers
    )
    return [
        _pruned(call, replace(nest, stores=(Store(0, slot),)), views),
        _pruned(call, epilogue, views),
    ]


def as_map(call: Call, nest: Matmul) -> Call:
    """A bare product as a sum of products, for a long sum that has too few results to tile."""
    dtype = nest.terms[0].dtype
    terms = [Term("load", nest.accesses[slot].dtype, source=slot) for slot in (LEFT, RIGHT)]
    if nest.narrowed_to == "int8":
        terms += [Term("cast", dtype, (RIGHT,)), Term("literal", dtype, source=SIGNED_ZERO)]
        terms += [Term("subtract", dtype, (2, 3)), Term("cast", dtype, (LEFT,))]
    terms.append(Term("multiply", dtype, (len(terms) - 2, len(terms) - 1)))
    store = Store(len(terms) - 1, nest.stores[0].access, "add")
    whole = Map(nest.axes, nest.accesses, tuple(terms), (store,))
    return _pruned(call, _reducing(whole, nest.axes_of(Role.REDUCED)), call.views)


def split_reduction(
    call: Call, nest: Map | Matmul, stores: Sequence[Store], shards: Shards
) -> tuple[Call, tuple[int, ...], Call]:
    """Split-K: a call that writes partial sums, their strides by access, and the call that adds."""
    kept, _ = kept_and_reduced(nest)
    # A buffer has one dynamic extent. If the results have it, the number of shards is static.
    count = shards.sharding.count(0) if kept.scaled else 1
    rows = call.rows if kept.scaled else shards
    accesses, views, distances = list(nest.accesses), list(call.views), [0] * len(call.views)
    totals: list[tuple[Access, StridedView]] = []
    for store in stores:
        slot, total = store.access, nest.accesses[store.access]
        parts, views[slot] = _dense(nest, kept, total.dtype, rows, count)
        accesses[slot], distances[slot] = parts, kept.per_row
        totals.append((Access(total.dtype, (*parts.strides, kept.per_row)), views[slot]))
        totals.append((Access(total.dtype, (*total.strides, 0)), call.views[slot]))
    axes = [
        replace(x, role=Role.KEPT) if n in kept.numbers else Axis(1)
        for n, x in enumerate(nest.axes)
    ]
    adding = Map(
        (*axes, Axis(count, Role.REDUCED, scaled=not kept.scaled)),
        tuple(access for access, _ in totals),
        tuple(
            Term("load", totals[slot][0].dtype, source=slot) for slot in range(0, len(totals), 2)
        ),
        tuple(Store(n, 2 * n + 1, store.combine or "add") for n, store in enumerate(stores)),
    )
    first = replace(call, kernel=replace(nest, accesses=tuple(accesses)), views=tuple(views))
    second = Call(adding.coalesced(), tuple(view for _, view in totals), rows, call.origin)
    return first, tuple(distances), second


def _dense(
    nest: Map | Matmul, space: Space, dtype: str, rows: Rows | int | None, copies: int = 1
) -> tuple[Access, StridedView]:
    """A new contiguous scratch buffer over a space, with `copies` of each row."""
    strides, size = [0] * len(nest.axes), 1
    for number, extent in zip(space.numbers[::-1], space.extents[::-1], strict=True):
        strides[number], size = size, size * extent
    if space.scaled and copies > 1:  # A row's copies lie together.
        strides[space.numbers[0]] *= copies
    leading: tuple[Any, ...] = (rows,) if space.scaled or isinstance(rows, Shards) else ()
    type = Type(dtype, (*leading, size * copies))
    return Access(dtype, tuple(strides)), StridedView.whole(Buffer(type, Home.SCRATCH))


def _reducing(nest: Map, numbers: Sequence[int]) -> Map:
    roles = (Role.REDUCED if n in numbers else Role.KEPT for n in range(len(nest.axes)))
    return replace(
        nest, axes=tuple(replace(x, role=r) for x, r in zip(nest.axes, roles, strict=True))
    )


def _pruned(call: Call, nest: Map | Matmul, views: Sequence[StridedView]) -> Call:
    """The call of a nest, without the terms and the accesses that its stores don't need."""
    numbers = needed_terms(nest.terms, nest.stores)
    loads = [nest.terms[n].source for n in numbers if nest.terms[n].function == "load"]
    used = {*map(int, loads), *(store.access for store in nest.stores)}
    used |= {LEFT, RIGHT} if isinstance(nest, Matmul) else set()
    slots = sorted(used | {lookup.ids for slot in used if (lookup := nest.accesses[slot].lookup)})

    def access(old: Access) -> Access:
        return replace(
            old, lookup=old.lookup and replace(old.lookup, ids=slots.index(old.lookup.ids))
        )

    def term(old: Term) -> Term:
        source = slots.index(int(old.source)) if old.function == "load" else old.source
        return replace(old, operands=tuple(map(numbers.index, old.operands)), source=source)

    new = replace(
        nest,
        accesses=tuple(access(nest.accesses[slot]) for slot in slots),
        terms=tuple(term(nest.terms[number]) for number in numbers),
        stores=tuple(
            replace(x, term=numbers.index(x.term), access=slots.index(x.access))
            for x in nest.stores
        ),
    ).coalesced()
    rows = call.rows if any(axis.scaled for axis in new.axes) else None
    return Call(new, tuple(views[slot] for slot in slots), rows, call.origin)

"""Ops that write elements at positions, and GatherND, which reads where ScatterND writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dunnock.formats.importing import folding, symbolic
from dunnock.formats.importing.calls import Converter, OpCall
from dunnock.formats.importing.values import (
    Value,
    aligned,
    elementwise,
    expanded,
    joined,
    part,
    reshaped,
)
from dunnock.formats.operators.indexing import from_start, require_index_for_each_row, take
from dunnock.formats.rows import with_common_rows
from dunnock.graph.types import NUMBERS, require
from dunnock.ops import aggregates, arithmetic, indexing, leaves, reductions, shapes
from dunnock.ops.reductions import Max
from dunnock.ops.tensor import Tensor

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "none": lambda _, new: new,
    "add": arithmetic.add,
    "mul": arithmetic.multiply,
    "max": arithmetic.maximum,
    "min": arithmetic.minimum,
}


def overwritten(x: Value, corner: Sequence[int], new: Value) -> Value:
    """`x` with the block `new` in it, from `corner` on."""
    for axis, start in enumerate(corner):
        if new.shape[axis] != x.shape[axis]:
            stop = start + new.extent(axis)
            middle = overwritten(part(x, axis, start, stop), corner, new)
            pieces = part(x, axis, 0, start), middle, part(x, axis, stop, x.extent(axis))
            return joined([piece for piece in pieces if piece.extent(axis)], axis)
    return new


def _scattered(table: Tensor, ids: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """Table (*shared, count, *item), with updates (*shared, n, *item) at ids (*shared, n)."""
    axis, count = ids.ndim - 1, table.shape[ids.ndim - 1]
    if reduction == "add":
        [numbers] = arithmetic.promote(updates, accepts=NUMBERS)
        return (table + indexing.ScatterAdd(axis, table.shape)(numbers, ids)).astype(table.dtype)
    hits = ids[..., None, :] == leaves.arange(count)[:, None]  # (*shared, count, n)
    spread = (..., *[None] * (table.ndim - ids.ndim))
    if reduction == "none":  # Where indices repeat, the last update wins.
        last = Max((axis + 1,))(arithmetic.where(hits, leaves.arange(ids.shape[-1]), -1))[..., 0]
        return arithmetic.where((last >= 0)[spread], indexing.Take(axis)(updates, last), table)
    own, others = shapes.expand_dims(table, axis + 1), shapes.expand_dims(updates, axis)
    terms = arithmetic.where(
        hits[spread], others, leaves.ones_like(own) if reduction == "mul" else own
    )
    reduce = {"mul": aggregates.prod, "max": reductions.max, "min": reductions.min}[reduction]
    return _COMBINE[reduction](table, reduce(terms, axis + 1)).astype(table.dtype)


def _scatter_elements(call: OpCall) -> Value:
    (x, ids, updates), reduction = call.values, call.choice("reduction", *_COMBINE)
    axis = x.axis(call.get("axis", 0))
    require(ids.ndim == updates.ndim, "Its inputs differ in rank.")
    require_index_for_each_row(call)
    block = x
    for other in set(x.fixed) & set(ids.fixed) - {axis, x.batch}:
        block = part(block, other, 0, ids.extent(other))
    held = [value.axes_last(axis) for value in aligned(block, ids, updates)]
    table, places, new = with_common_rows(*(value.tensor for value in held))
    places = shapes.broadcast_to(places, (*table.shape[:-1], places.shape[-1]))
    new = shapes.broadcast_to(new, places.shape)
    result = _scattered(table, from_start(places, table.shape[-1]), new, reduction)
    return overwritten(x, [0] * x.ndim, held[0].with_tensor(result))


def counts_samples(ids: Value) -> bool:
    """Whether it is `arange(batch)`, broadcast along any other axes."""
    if ids.batch != 0 or not folding.is_known(ids.tensor):
        return False
    return all(n == symbolic.SAMPLE_NUMBER for n in symbolic.evaluate(ids.tensor.node).flat)


def _within_samples(ids: Value) -> Value:
    """Indices whose first column is the sample's own number, without that column."""
    node, first = ids.tensor.node, part(ids, -1, 0, 1)
    if node.op == shapes.Concatenate(ids.position(-1)):  # The other columns may depend on data.
        first = part(ids.with_tensor(Tensor(node.inputs[0])), -1, 0, 1)
    require(counts_samples(first), "It indexes across the batch.")
    return part(ids, -1, 1, ids.extent(-1))


def flat_ids(columns: Sequence[Value], extents: Sequence[int]) -> Value:
    """Indices into several axes, as indices into those axes flattened."""

    def combine(*tensors: Tensor) -> Tensor:
        flat = leaves.zeros((), "int32")
        for ids, extent in zip(tensors, extents, strict=True):
            flat = flat * extent + from_start(ids, extent)
        return flat

    return elementwise(combine, *columns)


def _columns(ids: Value) -> list[Value]:
    return [part(ids, -1, n, n + 1).squeezed(-1) for n in range(ids.extent(-1))]


def _gather_nd(call: OpCall) -> Value:
    (x, ids), shared = call.values, call.get("batch_dims", 0)
    if x.batch == 0 == shared:
        ids, shared = _within_samples(ids), 1
    depth = ids.extent(-1)
    if depth == 1:
        return take(x, ids.squeezed(-1), shared, shared)
    extents = [x.extent(axis) for axis in range(shared, shared + depth)]
    table = reshaped(x, (*x.shape[:shared], math.prod(extents), *x.shape[shared + depth :]))
    return take(table, flat_ids(_columns(ids), extents), shared, shared)


def _scatter_nd(call: OpCall) -> Value:
    (x, ids, updates), reduction = call.values, call.choice("reduction", *_COMBINE)
    if x.batch != 0 or x.is_merged:
        return _scatter_items(x, ids, updates, reduction)
    ids = _within_samples(ids)
    x, ids, updates = (
        expanded(v, (x.shape[0], *v.shape[1:])).without(0) for v in (x, ids, updates)
    )
    return replace(_scatter_items(x, ids, updates, reduction).with_gap(0), batch=0)


def _scatter_items(x: Value, ids: Value, updates: Value, reduction: str) -> Value:
    depth = ids.extent(-1)
    extents, item = [x.extent(axis) for axis in range(depth)], x.shape[depth:]
    require(
        updates.shape == ids.shape[:-1] + item,
        f"Updates {updates.shape} don't fit data {x.shape} at indices {ids.shape}.",
    )
    if block := _as_block(ids, extents):  # An assignment to a slice, as to a KV cache.
        corner, sizes = block
        old = x
        for axis, (start, size) in enumerate(zip(corner, sizes, strict=True)):
            old = part(old, axis, start, start + size)
        new = reshaped(updates, (*sizes, *item))
        new = new if reduction == "none" else elementwise(_COMBINE[reduction], old, new)
        return overwritten(x, corner, new)
    flat = reshaped(flat_ids(_columns(ids), extents), (-1,))
    table = reshaped(x, (math.prod(extents), *item)).in_order()
    new = reshaped(updates, (flat.extent(0), *item)).in_order()
    whole, places, items = with_common_rows(table.tensor, flat.tensor, new.tensor)
    return reshaped(table.with_tensor(_scattered(whole, places, items, reduction)), x.shape)


def _as_block(ids: Value, extents: Sequence[int]) -> tuple[list[int], list[int]] | None:
    """The corner and the sizes of a block, if known indices list its elements in order."""
    tensor = ids.in_order().tensor
    known = symbolic.evaluate(tensor.node) if folding.is_known(tensor) else None
    if known is None or not known.size or known.dtype == object:
        return None
    places = known.reshape(-1, len(extents))
    corner, sizes = places[0], places[-1] - places[0] + 1
    inside = (corner >= 0).all() and (sizes > 0).all() and (corner + sizes <= extents).all()
    if not inside or math.prod(sizes.tolist()) != len(places):
        return None
    listed = np.indices(sizes.tolist()).reshape(len(extents), -1).T + corner
    return (corner.tolist(), sizes.tolist()) if (listed == places).all() else None


CONVERTERS: dict[str, Converter] = {
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
}

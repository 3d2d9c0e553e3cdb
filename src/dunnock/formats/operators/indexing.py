"""Ops that choose elements by position."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dunnock.formats.importing import folding
from dunnock.formats.importing.bounds import Bounds, bounds_of
from dunnock.formats.importing.calls import Converter, OpCall, Pairwise
from dunnock.formats.importing.values import (
    Value,
    aligned,
    elementwise,
    entries_of,
    joined,
    only,
)
from dunnock.formats.operators.attention import from_table
from dunnock.formats.operators.padding import without_last_steps
from dunnock.formats.rows import broadcast_rows, with_common_rows
from dunnock.graph.types import INTEGERS, Steps, require
from dunnock.ops import arithmetic, indexing, leaves, sequences, shapes
from dunnock.ops.tensor import Tensor

_ENDLESS = 10**9  # Exporters write any large number for the end of an axis.


def take(table: Value, ids: Value, axis: int, shared: int = 0) -> Value:
    """Gather along `axis`. The first `shared` axes of both operands are GatherND's batch_dims."""
    require(ids.dtype in INTEGERS, "Its indices must be whole numbers.")
    axis, added = table.axis(axis), ids.ndim - shared
    source = table.in_order()
    placed = ids.in_order().renumbered(lambda a: a if a < shared else a - shared + axis)
    kept = source.renumbered(lambda a: a + (added - 1) * (a > axis))
    batch = only([kept.batch, placed.batch], "batch")
    before = tuple(a for a in source.fixed if a < axis)
    after = tuple(a + added - 1 for a in source.fixed if a > axis)
    chosen = tuple(a for a in placed.fixed if a >= shared)
    common = len(placed.fixed) - len(chosen)
    require(common == sum(a < shared for a in before), "Its inputs differ in their batch axes.")

    if axis == table.time:
        require(not common, "It can't share a fixed axis while it indexes the time axis.")
        times = broadcast_rows(placed.tensor)
        if times.rows == source.tensor.rows and bounds_of(times) == Bounds(0, 0, 1):
            # Each step reads itself, which a stream can do too.
            own = shapes.expand_dims(source.tensor, range(1, times.ndim))
            steps = shapes.broadcast_to(own, times.shape + source.tensor.type.row_shape)
            return Value(steps, chosen + before + after, batch, placed.time)
        counts = broadcast_rows(sequences.lengths(source.tensor), times.rows)
        times = arithmetic.where(times < 0, times + sequences.per_row(counts, times), times)
        steps = sequences.take_steps(source.tensor, times)
        return Value(steps, chosen + before + after, batch, placed.time)

    position, known = source.position(axis), folding.constant_value(placed.tensor)
    time = only([kept.time, placed.time], "time")
    if known is not None and known.ndim <= 1 and known.size and (entries := entries_of(table)):
        chosen_entries = [entries[index] for index in known.ravel().tolist()]
        return (
            joined([each.unsqueezed(0) for each in chosen_entries], 0)
            if known.ndim
            else chosen_entries[0]
        )
    if known is not None and known.ndim == 0:
        element = source.tensor[(slice(None),) * position + (int(known),)]
        return Value(element, before + after, batch, time)
    if not source.tensor.rows and not common:  # An embedding: all rows share the table.
        result = _at(shapes.moveaxis(source.tensor, position, 0), placed.tensor, 0)
        return Value(result, chosen + before + after, batch, time)
    x, indices = with_common_rows(source.tensor, placed.tensor)
    lead = bool(x.rows) + common
    result = _at(shapes.moveaxis(x, bool(x.rows) + len(before), lead), indices, lead)
    return Value(result, before[:common] + chosen + before[common:] + after, batch, time)


def from_start(ids: Tensor, count: int) -> Tensor:
    """Indices into an axis of `count`, bounds-checked and with negative ones wrapped."""
    require(ids.dtype in INTEGERS, "Its indices must be whole numbers.")
    ids = indexing.as_ids(ids, count, "index", lowest=-count)
    return arithmetic.where(ids < 0, ids + count, ids)


def _at(table: Tensor, ids: Tensor, axis: int) -> Tensor:
    return indexing.Take(axis)(table, from_start(ids, table.shape[axis]))


def require_index_for_each_row(call: OpCall) -> None:
    """The indices of GatherElements and ScatterElements don't broadcast: fewer mean fewer rows."""
    x, ids = call.x, call.value(1)
    require(x.ndim == ids.ndim, "Its inputs differ in rank.")
    for axis in {x.batch, x.time} - {None}:
        assert axis is not None
        spelled = axis == x.batch and not x.is_merged and ids.shape[axis] == call.context.batch_size
        require(
            spelled or ids.shape[axis] == x.shape[axis],
            f"Its indices {ids.shape} cover only a part of the batch or time axis of {x.shape}.",
        )


def _gather_elements(call: OpCall) -> Value:
    require_index_for_each_row(call)
    (x, indices), axis = call.values, call.x.axis(call.get("axis", 0))
    if axis == indices.time != x.time:  # Each step picks one element of a fixed axis.
        y = _along_axis(x.unsqueezed(axis), indices.unsqueezed(axis + 1), axis + 1)
        return y.squeezed(axis + 1)
    return _along_axis(x, indices, axis)


def _along_axis(x: Value, indices: Value, axis: int) -> Value:
    x, indices = aligned(x, indices)
    table, ids = with_common_rows(x.tensor, indices.tensor)
    position = x.with_tensor(table).position(axis)
    for other in range(bool(table.rows), table.ndim):
        if other != position:
            table = shapes.Slice(other, 0, ids.shape[other])(table)
    return x.with_tensor(indexing.take_along_axis(table, ids, position))


def _slice(call: OpCall) -> Value | Pairwise:
    x, starts, ends = call.x, call.numbers(1, "starts"), call.extents(2, "ends")
    axes = call.numbers(3, "axes", range(len(starts)))
    steps = call.numbers(4, default=[1] * len(starts))
    size = None if x.is_merged else call.context.batch_size
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = x.axis(axis)
        extent = size if size and axis == x.batch else x.shape[axis]
        enough = extent if isinstance(extent, int) else _ENDLESS
        endless = end == x.shape[axis] or (isinstance(end, int) and end >= enough)
        if (start, step) == (0, 1) and endless:
            continue
        if axis == x.time:
            x = _slice_steps(x, start, None if endless else end, step)
            continue
        if isinstance(end, Steps) and (start, step) == (0, 1):  # `positional_embedding[:time]`
            if x.time is not None and axis == x.ndim - 1 == x.axis(axes[-1]):
                return from_table(x, end)
            x = take(x, Value(leaves.Times(end)(), (), time=0), axis)
            continue
        require(isinstance(end, int), f"Axis {axis} can't be cut at the batch or time extent.")
        start = max(start, -x.extent(axis))  # Going backwards, Python would start before the axis.
        if entries := (entries_of(x) or [])[start:end:step]:
            x = joined([each.unsqueezed(0) for each in entries], 0)
            continue
        x = x.with_tensor(x.tensor[(slice(None),) * x.position(axis) + (slice(start, end, step),)])
    return x


def _slice_steps(x: Value, start: int, end: int | None, step: int) -> Value:
    layout = sequences.layout_of(x.tensor)
    require(end is None or isinstance(end, int), "It cuts the time axis at another's extent.")
    if (start, step) == (-1, -1) and end is not None and end <= -_ENDLESS:
        return x.with_tensor(sequences.reverse_steps(x.tensor))
    if step == 1 and (start, end) in ((-1, None), (0, 1)) and x.time is not None:
        single = (sequences.last_step if start else sequences.first_step)(x.tensor)
        return Value(shapes.expand_dims(single, 1), (x.time, *x.fixed), x.batch)
    require(
        step > 0 and start >= 0 and (end is None or end < 0),
        f"The slice {start}:{end}:{step} of the dynamic time axis is not supported.",
    )
    if (start, step) == (0, 1) and end and (cut := without_last_steps(x.tensor, -end)) is not None:
        return x.with_tensor(cut)
    shorter = _resized(layout, (end or 0) - start + step - 1, step)
    return x.with_tensor(sequences.take_steps(x.tensor, leaves.Times(shorter)() * step + start))


def _resized(layout: Steps, offset: int, stride: int) -> Steps:
    """Trimming what a padded convolution added gives the layout that it started from."""
    if stride == 1 and offset < 0 and layout.resizes[-1:] == ((1, -offset, 1),):
        return replace(layout, resizes=layout.resizes[:-1])
    return layout.resized(1, offset, stride)


def _pad(call: OpCall) -> Value:
    x, pads = call.x, call.numbers(1, "pads")
    mode = call.choice("mode", "constant", "reflect", "edge", "wrap")
    [fill], axes = call.numbers(2, "value", 0), call.numbers(3, default=range(x.ndim))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if not before and not after:
            continue
        if x.axis(axis) == x.time:
            require(mode == "constant" and not fill, "The time axis takes only zeros as padding.")
            slide = sequences.StepWindows(sequences.layout_of(x.tensor), 1, 1, 1, before, after)
            x = x.with_tensor(slide(x.tensor)[:, 0])
            continue
        position, margins = x.position(axis), (max(before, 0), max(after, 0))
        if min(before, after) < 0:
            crop = shapes.Slice(position, max(-before, 0), x.extent(axis) + min(after, 0))
            x = x.with_tensor(crop(x.tensor))
        if mode == "constant":
            x = x.with_tensor(shapes.pad_axis(x.tensor, position, *margins, fill))
        else:
            call.context.spend(x.extent(axis) + sum(margins))
            places = np.pad(np.arange(x.extent(axis)), margins, mode)
            x = x.with_tensor(indexing.take_known(x.tensor, places, position))
    return x


def _arange(call: OpCall, shape: tuple[int, ...]) -> Value:
    call.context.spend(math.prod(shape))
    return Value.constant(np.arange(math.prod(shape)).reshape(shape))


def _triangle(call: OpCall) -> Value:
    x, side = call.x, 1 if call.get("upper", 1) else -1
    diagonal = call.value(1) if call.has(1) else Value.constant(0)
    row, column = _arange(call, (x.extent(-2), 1)), _arange(call, (x.extent(-1),))
    return elementwise(
        lambda x, i, j, k: arithmetic.where(side * (j - i - k) >= 0, x, leaves.zeros((), x.dtype)),
        *(x, row, column, diagonal),
    )


def _one_hot(call: OpCall) -> Value:
    ids, [count], (off, on) = call.x, call.numbers(1), call.numbers(2)
    axis, count = shapes.as_axis(call.get("axis", -1), ids.ndim + 1), int(count)
    whole = ids.tensor.astype("int64")
    ids = ids.with_tensor(arithmetic.where(whole < 0, whole + count, whole)).unsqueezed(axis)
    classes = _arange(call, (count, *(1,) * (ids.ndim - 1 - axis)))
    off, on = (Value.constant(each, call.setting(2).dtype) for each in (off, on))
    return elementwise(lambda i, c, a, b: arithmetic.where(i == c, a, b), ids, classes, on, off)


CONVERTERS: dict[str, Converter] = {
    "Gather": lambda call: take(call.x, call.value(1), call.get("axis", 0)),
    "GatherElements": _gather_elements,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Slice": _slice,
    "Trilu": _triangle,
}

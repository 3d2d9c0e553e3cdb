"""If, Loop and Scan. Branches and trip counts are resolved at import where they are known."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dunnock.formats.importing import folding
from dunnock.formats.importing.calls import (
    MAXIMUM_CONVERSIONS,
    Context,
    Converter,
    Entry,
    OpCall,
    Subgraph,
    TooLargeError,
)
from dunnock.formats.importing.values import Value, elementwise, joined
from dunnock.formats.rows import broadcast_rows
from dunnock.graph.types import Steps, require
from dunnock.ops import arithmetic, leaves, scan, sequences, shapes
from dunnock.ops.tensor import Tensor

State = tuple[Tensor, ...]
_MAXIMUM_TRIPS = 2048  # The loop is unrolled.
_UNKNOWN_TRIPS = "Its number of trips must be known at import, but depends on data."


def _if(call: OpCall) -> list[Entry]:
    otherwise, then, condition = call.get("else_branch"), call.get("then_branch"), call.x
    speculates = call.context.speculates and folding.depends_on_floats(condition.tensor)
    if folding.is_known(condition.tensor) or not speculates:
        [chosen] = call.numbers(0)
        return (then if chosen else otherwise)([])
    # It depends on the data, so both branches run.
    require(condition.batch is None, "Its condition has an entry for each sample.")
    pairs = zip(then([]), otherwise([]), strict=True)
    return [_either(condition, *map(call.context.value, pair)) for pair in pairs]


def _either(condition: Value, a: Value, b: Value) -> Value:
    require(a.shape == b.shape, f"The data chooses between the shapes {a.shape} and {b.shape}.")
    return elementwise(arithmetic.where, condition.squeezed(*range(condition.ndim)), a, b)


def _loop(call: OpCall) -> list[Entry]:
    body, context = call.get("body"), call.context
    [count] = call.extents(0, default=[None])
    going = call.setting(1) if call.has(1) else Value.constant(True)
    carried = [entry for entry in call.operands[2:] if entry is not None]
    if isinstance(count, Steps):
        return _loop_over_time(call, body, count, going, [*map(context.value, carried)])
    require(count is None or isinstance(count, int), "It can't run once for each sample.")
    emitted: list[list[Value]] = [[] for _ in body.outputs[1 + len(carried) :]]
    speculates = (
        context.speculates and not emitted and count is not None and count <= _MAXIMUM_TRIPS
    )
    start = context.conversions
    for trip in itertools.count() if count is None else range(count):
        known = folding.constant_value(going.tensor)
        if known is not None and not known.all():
            break
        if known is None and not speculates:
            raise folding.DataDependentError(_UNKNOWN_TRIPS)
        if trip == 1:
            _require_few_trips(call, count, going, carried, context.conversions - start)
        again, *results = body([Value.constant(trip, "int64"), going, *carried])
        for parts, y in zip(emitted, results[len(carried) :], strict=True):
            parts.append(context.value(y).unsqueezed(0))
        if known is None:  # Once it has stopped, the remaining trips change nothing.
            pairs = zip((again, *results), (going, *carried), strict=False)
            again, *results = (_either(going, *map(context.value, pair)) for pair in pairs)
        going = context.value(again) if call.has(1) else going
        carried = results[: len(carried)]
    if not all(emitted):
        raise folding.DataDependentError(
            "It makes no trips, so the shape of what it collects is unknown."
        )
    return [*carried, *(joined(parts, 0) for parts in emitted)]


def _require_few_trips(
    call: OpCall, count: int | None, going: Value, carried: list[Entry], cost: int
) -> None:
    """Refuse a loop that is too long before unrolling it, given the `cost` of a trip in nodes.

    If its condition may end it early, only that part of the body is run ahead.
    """
    context, spent = call.context, call.context.conversions
    most = min(1 + (MAXIMUM_CONVERSIONS - spent) // cost, _MAXIMUM_TRIPS)
    if count is not None and count <= most:
        return
    body = call.get("body").condition_only()
    for trip in range(1, most + 1) if call.has(1) else ():
        known = folding.constant_value(going.tensor)
        if known is None:
            raise folding.DataDependentError(_UNKNOWN_TRIPS)
        if not known.all():
            context.conversions = spent
            return
        again, *carried = body([Value.constant(trip, "int64"), going, *carried])
        going = context.value(again)
    raise TooLargeError(f"It makes more than {most:,} trips, which are too many to unroll.")


def _loop_over_time(
    call: OpCall, body: Subgraph, layout: Steps, going: Value, carried: list[Value]
) -> list[Entry]:
    trips = leaves.Times(layout)().astype("int64")

    def step(before: list[Value]) -> list[Entry]:
        again, *results = body([Value(trips, ()), going, *before])
        if call.has(1):
            conditions = going, call.context.value(again)
            endless = all(_holds_until_the_end(each.tensor) for each in conditions)
            require(endless, "A loop over the dynamic time axis can't stop early.")
        return results

    finals, ys = _scanned(call.context, step, carried, trips, reverse=False)
    return [*finals, *(_along(y, 0) for y in ys)]


def _holds_until_the_end(condition: Tensor) -> bool:
    """Whether a loop's condition is true, except perhaps after a sequence's last step."""
    values = folding.along_steps(condition)
    return values is not None and bool((values[:-1] if condition.rows else values).all())


def _scan(call: OpCall) -> list[Value]:
    require(call.context.opset >= 9, "It needs opset 9 or later.")
    body, count, values = call.get("body"), call.get("num_scan_inputs"), call.values
    require(0 < count <= len(values), f"It can't scan {count} inputs.")
    carries = len(values) - count
    results = len(body.outputs) - carries
    [reverse] = set(call.choice("scan_input_directions", [0] * count, [1] * count))
    backwards = call.get("scan_output_directions", [0] * results)
    axes = call.get("scan_input_axes", [0] * count)
    output_axes = call.get("scan_output_axes", [0] * results)
    scanned = [*map(call.context.along_time, values[carries:], axes)]
    require(len(scanned) == count, f"It needs an axis for each of its {count} inputs.")
    shapes.common_extent(x.tensor.rows for x in scanned)
    steps = [x.without(x.time) for x in scanned if x.time is not None]
    outputs, ys = _scanned(
        call.context,
        lambda before: body(before + steps),
        values[:carries],
        steps[0].tensor,
        bool(reverse),
    )
    for y, axis, backward in zip(ys, output_axes, backwards, strict=True):
        y = y if backward == reverse else y.with_tensor(sequences.reverse_steps(y.tensor))
        outputs.append(_along(y, axis))
    return outputs


def _scanned(
    context: Context,
    body: Callable[[list[Value]], list[Entry]],
    carried: Sequence[Value],
    like: Tensor,
    reverse: bool,
) -> tuple[list[Value], list[Value]]:
    """The final states and the results of each step, for a body that sees one step of `like`."""
    initials = [state.with_tensor(broadcast_rows(state.tensor)) for state in carried]
    emitted: list[Value] = []

    def step(states: State, _: Any) -> tuple[State, State]:
        before = [
            initial.with_tensor(state) for initial, state in zip(initials, states, strict=True)
        ]
        outer, context.looping = context.looping, True
        outputs = [*map(context.value, body(before))]
        context.looping = outer
        emitted.extend(outputs[len(carried) :])
        after = [
            elementwise(lambda old, new: shapes.broadcast_arrays(old, new)[1], old, new)
            for old, new in zip(before, outputs, strict=False)
        ]
        return (
            tuple(new.reordered(*old.fixed).tensor for old, new in zip(before, after, strict=True)),
            tuple(broadcast_rows(y.tensor, like.rows) for y in emitted),
        )

    finals, ys = scan.scan(step, tuple(x.tensor for x in initials), like, reverse=reverse)
    return [*map(Value.with_tensor, initials, finals)], [*map(Value.with_tensor, emitted, ys)]


def _along(y: Value, axis: int) -> Value:
    """The results of all the steps, with time at `axis`."""
    axis = shapes.as_axis(axis, y.ndim + 1)
    return replace(y.with_gap(axis), time=axis).with_fixed_time()


CONVERTERS: dict[str, Converter] = {"If": _if, "Loop": _loop, "Scan": _scan}

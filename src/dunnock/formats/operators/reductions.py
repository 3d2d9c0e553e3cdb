"""Ops that combine elements along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from dunnock.formats.importing.bounds import bounds_of
from dunnock.formats.importing.calls import Converter, OpCall
from dunnock.formats.importing.extents import fixed_size, product
from dunnock.formats.importing.values import Value, as_number, elementwise, reshaped
from dunnock.formats.operators.arithmetic import logarithm
from dunnock.graph.types import Samples, Steps, require
from dunnock.ops import (
    activations,
    aggregates,
    arithmetic,
    leaves,
    reductions,
    scan,
    sequences,
    shapes,
)
from dunnock.ops.tensor import Tensor

Reduction = Callable[[Value, Sequence[int]], Value]


def _reduction(fixed: Callable[..., Tensor], steps: Callable[[Tensor], Tensor]) -> Reduction:
    """A keepdims reduction: `fixed` reduces fixed axes and the batch, and `steps` time."""

    def reduce(x: Value, axes: Sequence[int]) -> Value:
        axes = [x.axis(axis) for axis in axes]
        positions = [x.position(axis) for axis in axes if axis in x.fixed]
        x = x.with_tensor(fixed(x.tensor, positions, keepdims=True))
        if x.time is not None and x.time in axes:
            x = replace(x, tensor=steps(x.tensor), time=None).with_axis(x.time)
        if x.batch is not None and x.batch in axes:
            require(not isinstance(x.tensor.rows, Steps), "It mixes sequences step by step.")
            x = Value(fixed(x.tensor, 0, keepdims=True), (x.batch, *x.fixed))
        return x

    return reduce


total = _reduction(reductions.sum, sequences.sum_steps)
mean = _reduction(reductions.mean, sequences.mean_steps)
peak = _reduction(reductions.peak, sequences.max_steps)


def _composed(
    before: Callable[[Tensor], Tensor], reduce: Reduction, after: Callable[[Tensor], Tensor]
) -> Reduction:
    return lambda x, axes: elementwise(after, reduce(elementwise(before, x), axes))


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    finite = elementwise(lambda m: arithmetic.where(arithmetic.isfinite(m), m, 0), peak(x, axes))
    shift = elementwise(arithmetic.stop_gradient, finite)
    powers = elementwise(lambda x, shift: arithmetic.exp(x - shift), x, shift)
    return elementwise(lambda s, shift: arithmetic.log(s) + shift, total(powers, axes), shift)


def _product(x: Value, axes: Sequence[int]) -> Value:
    return x.with_tensor(aggregates.prod(x.tensor, [*map(x.position, axes)], keepdims=True))


def _mean(x: Value, axes: Sequence[int]) -> Value:
    if x.tensor.is_float:
        return mean(x, axes)
    count = as_number(product(tuple(x.shape[axis] for axis in axes)))
    return elementwise(arithmetic.truncated_divide, total(x, axes), count)


def _real(x: Tensor) -> Tensor:
    return x if x.is_float else x.astype("float64")


def _same(x: Tensor) -> Tensor:
    return x


REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": _composed(arithmetic.abs, total, _same),
    "ReduceL2": _composed(lambda x: arithmetic.square(_real(x)), total, arithmetic.sqrt),
    "ReduceLogSum": _composed(_same, total, arithmetic.log),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": peak,
    "ReduceMean": _mean,
    "ReduceMin": _composed(reductions.in_reverse_order, peak, reductions.in_reverse_order),
    "ReduceProd": _product,
    "ReduceSum": total,
    "ReduceSumSquare": _composed(arithmetic.square, total, _same),
}


def _reduce(call: OpCall) -> Value:
    x, axes = call.x, call.numbers(1, "axes", [])
    if not call.get("noop_with_empty_axes", 0) and not axes:
        axes = range(x.ndim)
    empty = any(x.shape[axis] == 0 for axis in axes)
    if empty and call.node.op_type in ("ReduceMax", "ReduceMin"):
        require(x.tensor.is_float, "An empty axis of whole numbers or booleans is not supported.")
    y = REDUCTIONS[call.node.op_type](x, axes)
    y = y.with_tensor(y.tensor.astype(x.dtype))
    return y if call.get("keepdims", 1) else y.squeezed(*axes)


def _extreme_position(call: OpCall) -> Value:
    x, axis = call.x, call.get("axis", 0)
    find = reductions.argmax if call.node.op_type == "ArgMax" else reductions.argmin
    position = x.position(axis)
    call.context.spend(x.extent(axis))
    if call.get("select_last_index", 0):
        found = x.extent(axis) - 1 - find(shapes.flip(x.tensor, position), position, keepdims=True)
    else:
        found = find(x.tensor, position, keepdims=True)
    y = x.with_tensor(found.astype("int64"))
    return y if call.get("keepdims", 1) else y.squeezed(axis)


def _along_one_axis(call: OpCall) -> tuple[Value, int]:
    """The operand of a softmax or a hardmax, and its axis."""
    x, old = call.x, call.context.opset < 13  # These flatten all the axes from theirs on.
    axis = x.axis(call.get("axis", 1 if old else -1))
    if old and axis < x.ndim - 1:
        require(set(range(axis, x.ndim)) <= set(x.fixed), "It flattens the batch or time axis.")
        x = reshaped(x, (*x.shape[:axis], fixed_size(x.shape[axis:])))
    return x, axis


def _softmax(call: OpCall) -> Value:
    (x, axis), in_logs = _along_one_axis(call), call.node.op_type == "LogSoftmax"
    if axis in x.fixed and not in_logs:
        y = x.with_tensor(activations.softmax(x.tensor, x.position(axis)))
    else:
        shifted = elementwise(lambda x, m: x - arithmetic.stop_gradient(m), x, peak(x, [axis]))
        sums = total(elementwise(arithmetic.exp, shifted), [axis])
        y = elementwise(arithmetic.subtract, shifted, sums.with_tensor(logarithm(sums.tensor)))
        y = y if in_logs else elementwise(arithmetic.exp, y)
    return y if y.ndim == call.x.ndim else reshaped(y, call.x.shape)


def _hardmax(call: OpCall) -> Value:
    x, axis = _along_one_axis(call)
    x = x.axes_last(axis)
    call.context.spend(count := x.tensor.shape[-1])
    chosen = x.tensor.argmax(-1, keepdims=True) == leaves.iota(count)
    y = x.with_tensor(chosen.astype(x.dtype))
    return y if y.ndim == call.x.ndim else reshaped(y, call.x.shape)


def _cumulative(call: OpCall) -> Value:
    x, [axis], multiplies = call.x, call.numbers(1), call.node.op_type == "CumProd"
    if x.axis(axis) == x.time:
        return _cumulative_over_steps(call, arithmetic.multiply if multiplies else arithmetic.add)
    position = x.position(axis)
    flipped = [position] if call.get("reverse", 0) else []
    tensor = shapes.flip(x.tensor, flipped)
    if call.get("exclusive", 0):
        later = shapes.pad_axis(tensor, position, 1, 0, int(multiplies))
        tensor = shapes.Slice(position, 0, x.extent(axis))(later)
    tensor = (aggregates.cumprod if multiplies else reductions.cumsum)(tensor, position)
    return x.with_tensor(shapes.flip(tensor, flipped).astype(x.dtype))


def _cumulative_over_steps(call: OpCall, combine: Callable[[Tensor, Tensor], Tensor]) -> Value:
    x, exclusive = call.x.tensor, call.get("exclusive", 0)
    if combine is arithmetic.add and bounds_of(x).number == 0:
        call.get("reverse", 0)
        return call.x  # Sums of zeros. Interval analysis of a mask can't see through a scan.

    def step(before: Tensor, each: Tensor) -> tuple[Tensor, Tensor]:
        after = combine(before, each).astype(x.dtype)
        return after, before if exclusive else after

    start = leaves.full((Samples(), *x.shape[1:]), int(combine is arithmetic.multiply), x.dtype)
    return call.x.with_tensor(scan.scan(step, start, x, reverse=bool(call.get("reverse", 0)))[1])


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(REDUCTIONS, _reduce),
    "ArgMax": _extreme_position,
    "ArgMin": _extreme_position,
    "CumProd": _cumulative,
    "CumSum": _cumulative,
    "GlobalAveragePool": lambda call: mean(call.x, range(2, call.x.ndim)),
    "GlobalMaxPool": lambda call: peak(call.x, range(2, call.x.ndim)),
    "Hardmax": _hardmax,
    "LogSoftmax": _softmax,
    "Softmax": _softmax,
}

"""Batch, layer, group and other normalisations."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.formats.importing.calls import Converter, ImportedWeight, Initializer, OpCall
from dunnock.formats.importing.extents import fixed_size
from dunnock.formats.importing.values import Value, elementwise, reshaped
from dunnock.formats.operators.reductions import REDUCTIONS, mean
from dunnock.graph.types import Steps, require
from dunnock.ops import arithmetic, control, images, normalization, shapes
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Windows


def _per_channel(x: Value, parameter: Value) -> Value:
    require(parameter.shape == x.shape[1:2], f"{parameter.shape} isn't one for each channel.")
    return reshaped(parameter, (*parameter.shape, *(1,) * (x.ndim - 2)))


def _standardised(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The result, the mean, and the reciprocal of the standard deviation."""
    centre = mean(x, axes)
    deviations = elementwise(arithmetic.subtract, x, centre)
    variance = mean(elementwise(arithmetic.square, deviations), axes)
    gain = elementwise(lambda v: (v + epsilon) ** -0.5, variance)
    return elementwise(arithmetic.multiply, deviations, gain), centre, gain


def _scaled_by_channel(x: Value, weight: Value, bias: Value) -> Value:
    weight, bias = _per_channel(x, weight), _per_channel(x, bias)
    return elementwise(lambda x, weight, bias: x * weight + bias, x, weight, bias)


def _batch_norm(call: OpCall) -> Value:
    call.choice("training_mode", 0)
    call.choice("spatial", 1)
    x, epsilon, momentum = call.x, call.get("epsilon", 1e-5), 1 - call.get("momentum", 0.9)
    stored = [entry for entry in call.operands[3:] if isinstance(entry, Initializer)]
    # Each node gets its own statistics, even where the file stores equal ones once.
    running = [call.context.new_weight(entry, None, trainable=False) for entry in stored]
    given = [call.value(1), call.value(2)]
    given += [p.value for p in running] if len(running) == 2 else call.values[3:]

    def evaluation(x: Tensor, w: Tensor, b: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return normalization.by_running_statistics(x, w, b, mean, variance, epsilon).astype(x.dtype)

    y = elementwise(evaluation, x, *(_per_channel(x, each) for each in given))
    trains = len(running) == 2 and x.tensor.rows and not call.context.looping
    if not trains or any(each.tensor.rows for each in given):
        return y
    x, (w, b, mean, variance) = x.axes_last(1), (each.tensor for each in given)
    training, *moments = normalization.by_batch_statistics(x.tensor, w, b, mean, variance, epsilon)
    for parameter, moment in zip(running, moments, strict=True):
        move_towards(parameter, moment, momentum)
    return x.with_tensor(control.by_mode(training.astype(x.dtype), y.reordered(*x.fixed).tensor))


def move_towards(running: ImportedWeight, moment: Tensor, momentum: float) -> None:
    old = running.value.tensor if running.updated is None else running.updated
    running.updated = (old + momentum * (moment - old)).astype(old.dtype)


def _trailing_axes(call: OpCall) -> range:
    call.choice("stash_type", 1, 11)
    return range(call.x.axis(call.get("axis", -1)), call.x.ndim)


def _layer_norm(call: OpCall) -> list[Value]:
    x, axes, epsilon = call.x, _trailing_axes(call), call.get("epsilon", 1e-5)
    is_plain = len(axes) == 1 and axes[0] not in (x.batch, x.time)
    statistics: list[Value] = []
    if not is_plain or len(call.node.output) > 1:
        y, *statistics = _standardised(x, axes, epsilon)
    if is_plain:  # The same graph as nn.LayerNorm's.
        y = x.axes_last(-1)
        y = y.with_tensor(normalization.standardised(y.tensor, epsilon))
    y = elementwise(arithmetic.multiply, y, call.value(1))
    return [elementwise(arithmetic.add, y, call.value(2)) if call.has(2) else y, *statistics]


def _root_mean_square_norm(call: OpCall) -> Value:
    epsilon = call.get("epsilon", 1e-5)
    power = mean(elementwise(arithmetic.square, call.x), _trailing_axes(call))
    return elementwise(lambda x, p, w: x * (p + epsilon) ** -0.5 * w, call.x, power, call.value(1))


def _group_norm(call: OpCall) -> Value:
    call.choice("stash_type", 1, 11)
    x, epsilon = call.x, call.get("epsilon", 1e-5)
    groups = call.get("num_groups") if call.node.op_type == "GroupNormalization" else x.extent(1)
    weight, bias = call.value(1), call.value(2)
    require(groups > 0 and x.extent(1) % groups == 0, f"It can't have {groups} groups.")
    if call.context.opset < 21 and weight.shape == bias.shape == (groups,) != x.shape[1:2]:
        # Until opset 21, GroupNormalization had a scale and a bias for each group.
        size = x.extent(1) // groups
        weight, bias = (
            each.with_tensor(shapes.repeat(each.tensor, size, each.position(0)))
            for each in (weight, bias)
        )
    # The usual case: the tensor's first axis is the samples, or their steps.
    leading = (0 in x.fixed) + bool(x.tensor.rows) == 1 and x.time != 0
    leading &= x.time is not None or not isinstance(x.tensor.rows, Steps)
    if (
        leading
        and x.batch in (0, None)
        and weight.tensor.shape == bias.tensor.shape == x.shape[1:2]
    ):
        x = x.axes_last(*sorted(set(x.fixed) - {1}), 1)
        return x.with_tensor(
            images.group_norm(x.tensor, groups, weight.tensor, bias.tensor, epsilon)
        )
    grouped = reshaped(x, shapes.replaced(x.shape, 1, groups, fixed_size(x.shape[1:2]) // groups))
    y, _, _ = _standardised(grouped, range(2, grouped.ndim), epsilon)
    return _scaled_by_channel(reshaped(y, x.shape), weight, bias)


def _unit_norm(call: OpCall) -> Value:
    norm = REDUCTIONS[f"ReduceL{call.choice('p', 2, 1)}"](call.x, [call.get("axis", -1)])
    return elementwise(lambda x, n: x / arithmetic.where(n == 0, 1, n), call.x, norm)


def _local_response_norm(call: OpCall) -> Value:
    x, size = call.x.axes_last(1), call.get("size")
    last = x.tensor.ndim - 1
    squares = shapes.pad_axis(x.tensor**2, last, (size - 1) // 2, size // 2)
    power = Windows(last, (size,), (1,), (1,))(squares).mean(-1)
    scale = call.get("bias", 1.0) + call.get("alpha", 1e-4) * power
    return x.with_tensor(x.tensor / scale ** call.get("beta", 0.75))


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LRN": _local_response_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _unit_norm,
    "RMSNormalization": _root_mean_square_norm,
}

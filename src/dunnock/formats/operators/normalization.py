"""Ops that bring values to a standard size."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.formats.importing.calls import Call, Converter, Initializer
from dunnock.formats.importing.values import Value, elementwise, fixed_size, reshaped
from dunnock.formats.operators.reductions import REDUCTIONS, mean
from dunnock.graph.types import require
from dunnock.ops import arithmetic, control, shapes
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


def _scaled_by_channel(call: Call, x: Value) -> Value:
    weight, bias = (_per_channel(x, call.value(index)) for index in (1, 2))
    return elementwise(lambda x, weight, bias: x * weight + bias, x, weight, bias)


def _batch_norm(call: Call) -> Value:
    call.choice("training_mode", 0)
    call.choice("spatial", 1)
    x, epsilon, momentum = call.x, call.get("epsilon", 1e-5), 1 - call.get("momentum", 0.9)
    weight, bias = call.value(1), call.value(2)
    stored = [entry for entry in call.operands[3:] if isinstance(entry, Initializer)]
    # Each node gets its own statistics, even where the file stores equal ones once.
    running = [call.context.new_weight(entry, None, trainable=False) for entry in stored]
    centre, variance = [p.value for p in running] if len(running) == 2 else call.values[3:]
    y = elementwise(
        lambda x, m, v, w, b: ((x - m) * (w * (v + epsilon) ** -0.5) + b).astype(x.dtype),
        x,
        *(_per_channel(x, each) for each in (centre, variance, weight, bias)),
    )
    trains = len(running) == 2 and x.tensor.rows and not call.context.looping
    if not trains or weight.tensor.rows or bias.tensor.rows:
        return y

    x = x.ending(1)
    moments = _batch_moments(x.tensor, centre.tensor, variance.tensor)
    for parameter, new in zip(running, moments[::2], strict=True):
        old = parameter.value.tensor
        parameter.updated = (old + momentum * (new - old)).astype(old.dtype)
    gain = weight.tensor * (moments[1] + epsilon) ** -0.5
    training = ((x.tensor - moments[0]) * gain + bias.tensor).astype(x.dtype)
    return x.holding(control.by_mode(training, y.ending(*x.fixed).tensor))


def _batch_moments(x: Tensor, *running: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, variance and unbiased variance; for one value, the running ones."""
    axes, count = range(x.ndim - 1), arithmetic.divide(x.size, x.shape[-1])
    divisor = arithmetic.maximum(count, 2)
    centre = arithmetic.where(count > 1, x.sum(axes) / divisor, running[0])
    squares = ((x - centre) ** 2).sum(axes)
    biased, unbiased = (
        arithmetic.where(count > 1, squares / n, running[1]) for n in (divisor, divisor - 1)
    )
    return centre, biased, unbiased


def _trailing_axes(call: Call) -> range:
    call.choice("stash_type", 1, 11)
    return range(call.x.axis(call.get("axis", -1)), call.x.ndim)


def _layer_norm(call: Call) -> list[Value]:
    y, centre, gain = _standardised(call.x, _trailing_axes(call), call.get("epsilon", 1e-5))
    y = elementwise(arithmetic.multiply, y, call.value(1))
    return [elementwise(arithmetic.add, y, call.value(2)) if call.has(2) else y, centre, gain]


def _root_mean_square_norm(call: Call) -> Value:
    epsilon = call.get("epsilon", 1e-5)
    power = mean(elementwise(arithmetic.square, call.x), _trailing_axes(call))
    return elementwise(lambda x, p, w: x * (p + epsilon) ** -0.5 * w, call.x, power, call.value(1))


def _instance_norm(call: Call) -> Value:
    y, _, _ = _standardised(call.x, range(2, call.x.ndim), call.get("epsilon", 1e-5))
    return _scaled_by_channel(call, y)


def _group_norm(call: Call) -> Value:
    call.choice("stash_type", 1, 11)
    x, groups = call.x, call.get("num_groups")
    grouped = reshaped(x, shapes.replaced(x.shape, 1, groups, fixed_size(x.shape[1:2]) // groups))
    y, _, _ = _standardised(grouped, range(2, grouped.ndim), call.get("epsilon", 1e-5))
    return _scaled_by_channel(call, reshaped(y, x.shape))


def _unit_norm(call: Call) -> Value:
    norm = REDUCTIONS[f"ReduceL{call.choice('p', 2, 1)}"](call.x, [call.get("axis", -1)])
    return elementwise(lambda x, n: x / arithmetic.where(n == 0, 1, n), call.x, norm)


def _local_response_norm(call: Call) -> Value:
    x, size = call.x.ending(1), call.get("size")
    last = x.tensor.ndim - 1
    squares = shapes.pad_axis(x.tensor**2, last, (size - 1) // 2, size // 2)
    power = Windows(last, (size,), (1,), (1,))(squares).mean(-1)
    scale = call.get("bias", 1.0) + call.get("alpha", 1e-4) * power
    return x.holding(x.tensor / scale ** call.get("beta", 0.75))


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LRN": _local_response_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _unit_norm,
    "RMSNormalization": _root_mean_square_norm,
}

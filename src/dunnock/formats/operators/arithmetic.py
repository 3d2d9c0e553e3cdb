"""Converters for ONNX's elementwise operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dunnock.formats.importing.calls import Converter, Entry, Initializer, OpCall, TensorList
from dunnock.formats.importing.element_types import cast_to
from dunnock.formats.importing.values import Value, elementwise
from dunnock.graph.types import Shape, require
from dunnock.ops import activations, bitwise, control, elementary, leaves, random
from dunnock.ops import arithmetic as ops
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.primitive import View
from dunnock.ops.reductions import Max, Sum
from dunnock.ops.tensor import Tensor


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return ops.clip(alpha * x + beta, 0, 1)


def logarithm(x: Tensor) -> Tensor:
    """`log(x)`. In a log-sum-exp the maximum's term is 1, so `log1p` of the rest is more exact."""
    if not isinstance(x.node.op, Sum) or x.node.inputs[0].op != Elementwise("exp"):
        return ops.log(x)
    powers, axes = x.node.inputs[0], x.node.op.axes
    shifted = powers.inputs[0]
    peak = shifted.inputs[-1] if shifted.op == Elementwise("subtract") else shifted
    while isinstance(peak.op, View) or peak.op == Elementwise("stop_gradient"):
        peak = peak.inputs[0]
    if peak.op != Max(axes) or peak.inputs != shifted.inputs[:1]:
        return ops.log(x)
    ones = (Tensor(shifted) == 0).astype(x.dtype)
    return ops.log1p(Sum(axes)(Tensor(powers) - ones) + (Sum(axes)(ones) - 1))


# A function of one tensor, and its attributes with their defaults.
UNARY: dict[str, tuple[Callable[..., Tensor], dict[str, Any]]] = {
    "Abs": (ops.abs, {}),
    "Acos": (elementary.acos, {}),
    "Acosh": (elementary.acosh, {}),
    "Asin": (elementary.asin, {}),
    "Asinh": (elementary.asinh, {}),
    "Atan": (elementary.atan, {}),
    "Atanh": (elementary.atanh, {}),
    "BitwiseNot": (bitwise.bitwise_invert, {}),
    "Ceil": (ops.ceil, {}),
    "Celu": (lambda x, alpha: alpha * activations.elu(x / alpha), {"alpha": 1.0}),
    "Cos": (ops.cos, {}),
    "Cosh": (elementary.cosh, {}),
    "Elu": (activations.elu, {"alpha": 1.0}),
    "Erf": (ops.erf, {}),
    "Exp": (ops.exp, {}),
    "Expm1": (ops.expm1, {}),
    "Floor": (ops.floor, {}),
    "HardSigmoid": (_hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": (lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5), {}),
    "IsNaN": (ops.isnan, {}),
    "LeakyRelu": (lambda x, alpha: activations.leaky_relu(x, slope=alpha), {"alpha": 0.01}),
    "Log": (logarithm, {}),
    "Log1p": (ops.log1p, {}),
    "Mish": (lambda x: x * ops.tanh(activations.softplus(x)), {}),
    "Neg": (ops.negative, {}),
    "Not": (ops.logical_not, {}),
    "Reciprocal": (ops.reciprocal, {}),
    "Relu": (activations.relu, {}),
    "Round": (lambda x: ops.rint(x) if x.is_float else x, {}),
    "Selu": (
        lambda x, alpha, gamma: gamma * activations.elu(x, alpha=alpha),
        {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805},
    ),
    "Shrink": (
        lambda x, bias, lambd: ops.where(abs(x) <= lambd, 0, x - ops.sign(x) * bias),
        {"bias": 0.0, "lambd": 0.5},
    ),
    "Sigmoid": (ops.sigmoid, {}),
    "Sign": (ops.sign, {}),
    "Sin": (ops.sin, {}),
    "Sinh": (elementary.sinh, {}),
    "Softplus": (activations.softplus, {}),
    "Softsign": (lambda x: x / (1 + abs(x)), {}),
    "Sqrt": (ops.sqrt, {}),
    "Swish": (lambda x, alpha: x * ops.sigmoid(alpha * x), {"alpha": 1.0}),
    "Tan": (ops.tan, {}),
    "Tanh": (ops.tanh, {}),
    "ThresholdedRelu": (lambda x, alpha: ops.where(x <= alpha, 0, x), {"alpha": 1.0}),
}


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_float else ops.truncated_divide(a, b)


# These keep their operands' type, and fold over any number of operands.
_ARITHMETIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": ops.add,
    "BitwiseAnd": bitwise.bitwise_and,
    "BitwiseOr": bitwise.bitwise_or,
    "BitwiseXor": bitwise.bitwise_xor,
    "Div": _divide,
    "Max": ops.maximum,
    "Min": ops.minimum,
    "Mul": ops.multiply,
    "PRelu": lambda x, slope: ops.where(x > 0, x, slope * x),
    "Sub": ops.subtract,
    "Sum": ops.add,
}
_LOGIC: dict[str, Callable[..., Tensor]] = {
    "And": ops.logical_and,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Or": ops.logical_or,
    "Where": ops.where,
    "Xor": ops.not_equal,
}


def _unary(call: OpCall) -> Value:
    function, defaults = UNARY[call.node.op_type]
    attributes = {name: call.get(name, default) for name, default in defaults.items()}
    y = function(call.x.tensor, **attributes)
    return call.x.with_tensor(y if y.dtype == "bool" else y.astype(call.x.dtype))


def _variadic(call: OpCall, function: Callable[[Tensor, Tensor], Tensor]) -> Value:
    dtypes = sorted({value.dtype for value in call.values})
    require(len(dtypes) == 1, f"Its inputs must have one type, not {dtypes}.")
    return elementwise(lambda *xs: functools.reduce(function, xs).astype(dtypes[0]), *call.values)


def _mean(call: OpCall) -> Value:
    total = _variadic(call, ops.add)
    return total.with_tensor(total.tensor / len(call.operands))


def _mod(call: OpCall) -> Value:
    return _variadic(call, ops.fmod if call.get("fmod", 0) else ops.remainder)


def _shift(call: OpCall) -> Value:
    """A shift by a negative amount, or by the type's width or more, leaves only the sign."""
    left, width = call.choice("direction", "LEFT", "RIGHT") == "LEFT", np.iinfo(call.x.dtype).bits
    shift = bitwise.bitwise_left_shift if left else bitwise.bitwise_right_shift

    def shifted(x: Tensor, places: Tensor) -> Tensor:
        inside = (places >= 0) & (places < width)
        sign = 0 if left else ops.where(x < 0, -1, 0)
        return ops.where(inside, shift(x, ops.where(inside, places, 0)), sign).astype(x.dtype)

    return elementwise(shifted, *call.values)


def _power(call: OpCall) -> Value:
    x, exponent = call.x, call.constant(1)
    if exponent is not None and exponent.size == 1:
        number = exponent.item()
        number = int(number) if not x.tensor.is_float and float(number).is_integer() else number
        y = x.with_tensor(ops.power(x.tensor, number)).with_rank(exponent.ndim)
    else:
        y = elementwise(ops.power if x.tensor.is_float else _power_of_integers, x, call.value(1))
    return y.with_tensor(y.tensor.astype(x.dtype))


def _power_of_integers(base: Tensor, exponent: Tensor) -> Tensor:
    """Rounded towards zero, so that a negative power of anything but 1 or -1 is 0."""
    whole = exponent.astype("int64")
    y = ops.power(base.astype("int64"), ops.where(whole < 0, whole % 2, whole))
    y = ops.where((whole < 0) & (abs(base) != 1), 0, y)
    if not exponent.is_float:
        return y
    return ops.where(whole == exponent, y, (base.astype("float64") ** exponent).astype("int64"))


def _clip(call: OpCall) -> Value:
    x = call.x
    for index, name in ((1, "min"), (2, "max")):
        given = call.get(name, None)
        if call.has(index) or given is not None:
            bound = call.setting(index) if given is None else Value.constant(given, x.dtype)
            x = elementwise(functools.partial(_bounded, name), x, bound)
    return x


def _bounded(side: str, x: Tensor, bound: Tensor) -> Tensor:
    known = bound.node.op.array if isinstance(bound.node.op, leaves.Constant) else None
    beyond = x < bound if side == "min" else x > bound
    may_be_nan = bound.is_float and (known is None or np.isnan(known).any())
    return ops.where(beyond | ops.isnan(bound) if may_be_nan else beyond, bound, x)


def _gelu(call: OpCall) -> Value:
    approximate = call.choice("approximate", "none", "tanh") == "tanh"
    return call.x.with_tensor(activations.gelu(call.x.tensor, approximate=approximate))


def _is_infinite(call: OpCall) -> Value:
    x = call.x.tensor
    above = (x == math.inf) & bool(call.get("detect_positive", 1))
    return call.x.with_tensor(above | ((x == -math.inf) & bool(call.get("detect_negative", 1))))


def _cast(call: OpCall) -> Value:
    # These affect only 8-bit floats, which we refuse. An attribute that nothing reads is an error.
    for name in ("saturate", "round_mode"):
        call.get(name, None)
    code = call.setting(1).element_type if call.has(1) else call.get("to")
    # Like ONNX Runtime, skip a cast that changes no type, rather than round the extra digits.
    return call.x if code == call.x.narrow else call.x.with_tensor(cast_to(call.x.tensor, code))


def _identity(call: OpCall) -> Entry:
    # PyTorch's exporter stores equal weights once and aliases them. They must train separately.
    source = call.entry(0)
    if isinstance(source, Initializer) and not call.context.hold:
        # Copies count against the import's size limit, except for small ones such as biases.
        call.context.allowance += min(source.array.size, 2**12)
        return Initializer(str(call.node.output[0]), source.array)
    return source if isinstance(source, Initializer | TensorList) else call.x


def dropped(x: Tensor, rate: float, shape: Shape | None = None) -> Tensor:
    """Dropout, with a draw for each element of `shape`, which broadcasts against `x`."""
    if rate == 1:
        return 0 * x
    return ops.where(random.bernoulli(rate, shape or x.shape), 0, x * (1 / (1 - rate)))


def _dropout(call: OpCall) -> list[Value]:
    x, [rate] = call.x, call.numbers(1, "ratio", 0.5)
    [always] = call.numbers(2, default=False)
    call.get("seed", None)  # The model's own seed takes its place.
    require(not (always and rate), "training_mode is not supported. Export in evaluation mode.")
    require(0 <= rate < 1, f"The ratio can't be {rate}.")
    # The generator stores an index for each element, which counts against the import's size limit.
    call.context.spend(x.tensor.type.row_size * bool(rate))
    y = dropped(x.tensor, rate) if rate else x.tensor
    y = control.by_mode(y, x.tensor) if rate and not call.context.always_drops else y
    return [x.with_tensor(y), x.with_tensor(leaves.ones_like(y, "bool"))]


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(UNARY, _unary),
    **dict.fromkeys(_ARITHMETIC, lambda call: _variadic(call, _ARITHMETIC[call.node.op_type])),
    **dict.fromkeys(_LOGIC, lambda call: elementwise(_LOGIC[call.node.op_type], *call.values)),
    "BitShift": _shift,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Dropout": _dropout,
    "Gelu": _gelu,
    "Identity": _identity,
    "IsInf": _is_infinite,
    "Mean": _mean,
    "Mod": _mod,
    "Pow": _power,
}

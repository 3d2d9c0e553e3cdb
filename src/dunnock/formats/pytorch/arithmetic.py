"""PyTorch's elementwise functions, and dropout."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from dunnock.formats.importing.values import Value
from dunnock.formats.operators.arithmetic import dropped
from dunnock.formats.operators.pairwise import pointwise
from dunnock.formats.pytorch.aten import AtenOp, Converter
from dunnock.formats.pytorch.gradients import has_gradient
from dunnock.ops import activations, elementary
from dunnock.ops import arithmetic as ops
from dunnock.ops.tensor import Tensor

_UNARY = {
    **{name: name.capitalize() for name in ("abs", "ceil", "erf", "exp", "expm1", "floor", "log")},
    **{name: name.capitalize() for name in ("log1p", "mish", "neg", "reciprocal", "relu", "round")},
    **{name: name.capitalize() for name in ("selu", "sigmoid", "sign", "sqrt")},
    **{
        f"{a}{name}{h}": f"{a}{name}{h}".capitalize()
        for a in ("", "a")
        for name in ("sin", "cos", "tan")
        for h in ("", "h")
    },
    "negative": "Neg",
    "sgn": "Sign",
}
_COMPARISONS = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}
_PLAIN_POWERS = 0.5, 0, -0.5, -1, -2  # Roots and quotients, whose gradients at 0 are PyTorch's.


def _hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """Unlike `clamp`, it has no gradient on a bound."""
    if not x.is_float:
        min_val, max_val = int(min_val), int(max_val)
    low = activations.relu(x) if min_val == 0 else ops.where(x <= min_val, min_val, x)
    return ops.where(x >= max_val, max_val, low)


def _hardsigmoid(x: Tensor) -> Tensor:
    return ops.where(x <= -3, 0, ops.where(x >= 3, 1, x / 6 + 0.5))


def _lerp(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    """Measured from the nearer end, so that a huge value at the other can't round it away."""
    return ops.where(abs(weight) < 0.5, a + weight * (b - a), b + (weight - 1) * (b - a))


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return ops.where(x * beta > threshold, x, activations.softplus(x * beta) / beta)


def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not x.is_float:
        return x
    largest = float(np.finfo(x.dtype).max)
    y = ops.where(x == np.inf, largest if posinf is None else posinf, x)
    y = ops.where(x == -np.inf, -largest if neginf is None else neginf, y)
    return ops.where(ops.isnan(x), nan or 0.0, y)


def atan2(y: Tensor, x: Tensor) -> Tensor:
    """PyTorch gives it no gradient at the origin, where the phase of a silent frame lies."""
    angle = elementary.atan2(y, x)
    return ops.where((y == 0) & (x == 0), ops.stop_gradient(angle), angle)


# Functions of one tensor in the result's type, and of the op's other arguments.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "celu": lambda x, alpha=1.0: alpha * activations.elu(x / alpha),
    "detach": ops.stop_gradient,
    "elu": lambda x, alpha=1.0: activations.elu(x, alpha=alpha),
    "erfc": ops.erfc,
    "exp2": lambda x: 2.0**x,
    "gelu": lambda x, approximate="none": activations.gelu(x, approximate=approximate == "tanh"),
    "hardshrink": lambda x, lambd=0.5: ops.where(abs(x) <= lambd, 0, x),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardtanh": _hardtanh,
    "leaky_relu": lambda x, negative_slope=0.01: activations.leaky_relu(x, slope=negative_slope),
    "log10": elementary.log10,
    "log2": elementary.log2,
    "log_sigmoid": lambda x: -activations.softplus(-x),
    "nan_to_num": _nan_to_num,
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "rsqrt": lambda x: x**-0.5,
    "silu": activations.silu,
    "softplus": _softplus,
    "softshrink": lambda x, lambd=0.5: ops.where(abs(x) <= lambd, 0, x - ops.sign(x) * lambd),
    "square": ops.square,
    "threshold": lambda x, threshold, value: ops.where(x <= threshold, value, x),
    "trunc": elementary.trunc,
}
# Functions of several tensors in the result's type.
_COMBINATIONS: dict[str, Callable[..., Tensor]] = {
    "atan2": atan2,
    "floor_divide": ops.floor_divide,
    "fmod": ops.fmod,
    "lerp": _lerp,
    "logaddexp": ops.logaddexp,
    "remainder": ops.remainder,
}
# Python's own operators, which a graph applies to sizes.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "floordiv", "mod", "mul", "neg", "pow", "sub")
    },
    "sym_float": lambda n: n.astype(float),
    "sym_max": ops.maximum,
    "sym_min": ops.minimum,
    "truediv": ops.divide,
}


def _unary(op_type: str, t: AtenOp, x: Value) -> Value:
    return t(op_type, *t.like_result(x))


def _function(
    function: Callable[..., Tensor], t: AtenOp, x: Value, *others: Any, **named: Any
) -> Value:
    y: Value = pointwise(lambda x: function(x, *others, **named), t.value(x, t.dtype))
    return y


def _combination(function: Callable[..., Tensor], t: AtenOp, *operands: Any) -> Value:
    y: Value = pointwise(function, *t.like_result(*operands))
    return y


def _on_sizes(function: Callable[..., Any], t: AtenOp, *operands: Any) -> Value:
    return Value.of(function(*(x.tensor if isinstance(x, Value) else x for x in operands)))


def _binary(op_type: str, t: AtenOp, a: Any, b: Any, alpha: Any = 1) -> Value:
    a, b = t.like_result(a, b)
    if t.dtype == "bool":
        op_type = {"Add": "Or", "Max": "Or", "Mul": "And", "Min": "And"}.get(op_type, op_type)
    return t(op_type, a, b if alpha == 1 else t("Mul", b, *t.like_result(alpha)))


def _bitwise(op_type: str, t: AtenOp, *operands: Any) -> Value:
    return t(op_type if t.dtype == "bool" else f"Bitwise{op_type}", *t.like_result(*operands))


def _compare(op_type: str, t: AtenOp, a: Any, b: Any) -> Value:
    """Both sides are rounded to one type first. A number or a 0-d tensor doesn't widen it."""
    return t(op_type, *(t.narrowed(t.value(x), t.promoted_type) for x in (a, b)))


def _divide(t: AtenOp, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _combination(ops.floor_divide, t, a, b)
    y = _binary("Div", t, a, b)
    return _combination(elementary.trunc, t, y) if rounding_mode else y


def _clamp(t: AtenOp, x: Value, min: Any = None, max: Any = None) -> Value:
    operands = [None if v is None else t.value(v, t.dtype) for v in (x, min, max)]
    y: Value = t("Clip", *operands)
    if isinstance(min, Value) and max is not None:
        y = pointwise(_flat_below_equal_bounds, y, *operands)
    return y


def _flat_below_equal_bounds(y: Tensor, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """There, PyTorch gives neither bound a gradient."""
    return ops.where((x < low) & (low == high), ops.stop_gradient(y), y)


def _power(t: AtenOp, x: Any, exponent: Any) -> Value:
    """PyTorch's gradients are infinite at 0 to a power below 1, where `dn.power`'s may be 0."""
    agrees = isinstance(exponent, int | float) and (exponent >= 1 or exponent in _PLAIN_POWERS)
    x, exponent = t.like_result(x, exponent)
    if agrees or not any(isinstance(v, Value) and has_gradient(v) for v in (x, exponent)):
        return t("Pow", x, exponent)

    def is_steep(x: Tensor, p: Tensor) -> Tensor:
        return (x == 0) & (p < 1) & (p != 0)

    def slopes(x: Tensor, p: Tensor) -> Tensor:
        by_base = _steep_zero(x, is_steep(x, p))
        return ops.where(p < 0, -by_base, by_base) - _steep_zero(p, (x == 0) & (p < 0))

    base = pointwise(lambda x, p: ops.where(is_steep(x, p), ops.stop_gradient(x), x), x, exponent)
    return t("Add", t("Pow", base, exponent), pointwise(slopes, x, exponent))


def _steep_zero(x: Tensor, steep: Tensor) -> Tensor:
    """Zero, whose derivative by `x` is infinite where `steep` holds, as a square root's is."""
    steep &= ops.isfinite(x)
    return ops.where(steep, ops.sqrt(ops.where(steep, x - ops.stop_gradient(x), 1)), 0)


def _where(t: AtenOp, condition: Value, a: Any, b: Any) -> Value:
    return t("Where", t.value(condition, "bool"), *t.like_result(a, b))


def _prelu(t: AtenOp, x: Value, weight: Value) -> Value:
    return t("PRelu", x, t("Reshape", weight, [-1, *[1] * (x.ndim - 2)]))


def _glu(t: AtenOp, x: Value, dim: int = -1) -> Value:
    a, b = t("Split", x, axis=dim, outputs=2)
    return t("Mul", a, t("Sigmoid", b))


def _dropout(t: AtenOp, x: Any, p: float, train: bool) -> Any:
    if not train or not p:
        return x
    return x.with_tensor(dropped(x.tensor, p)) if isinstance(x, Value) else t("Dropout", x, p)


def _channel_dropout(t: AtenOp, x: Value, p: float, train: bool) -> Value:
    if not train or not p:
        return x
    ones = t("Expand", t.value(1, x.dtype), [*x.shape[:2], *[1] * (x.ndim - 2)])
    return t("Mul", x, _dropout(t, ones, p, train))


def _add_scaled(op_type: str, t: AtenOp, x: Value, a: Value, b: Value, value: float = 1) -> Value:
    return _binary("Add", t, x, _binary(op_type, t, a, b), value)


def _partials(
    converter: Converter, table: dict[str, Any], prefix: str = ""
) -> dict[str, Converter]:
    return {prefix + name: functools.partial(converter, each) for name, each in table.items()}


_LOGIC = {"and": "And", "not": "Not", "or": "Or", "xor": "Xor"}
CONVERTERS: dict[str, Converter] = {
    **_partials(_unary, _UNARY),
    **_partials(_function, _FUNCTIONS),
    **_partials(_combination, _COMBINATIONS),
    **_partials(_on_sizes, _ON_SIZES, "python."),
    **_partials(_compare, _COMPARISONS),
    **_partials(
        _binary, {"add": "Add", "maximum": "Max", "minimum": "Min", "mul": "Mul", "sub": "Sub"}
    ),
    **_partials(_bitwise, _LOGIC, "bitwise_"),
    **_partials(_bitwise, _LOGIC, "logical_"),
    **_partials(_bitwise, {"__and__": "And", "__iand__": "And", "__ior__": "Or", "__or__": "Or"}),
    **_partials(_add_scaled, {"addcdiv": "Div", "addcmul": "Mul"}),
    "clamp": _clamp,
    "clamp_max": lambda t, x, max: _clamp(t, x, None, max),
    "clamp_min": _clamp,
    "clip": _clamp,
    "div": _divide,
    "dropout": _dropout,
    "feature_dropout": _channel_dropout,
    "glu": _glu,
    "isfinite": lambda t, x: x.with_tensor(ops.isfinite(x.tensor)),
    "isinf": lambda t, x: t("IsInf", x),
    "isnan": lambda t, x: t("IsNaN", x),
    "masked_fill": lambda t, x, mask, value: _where(t, mask, value, x),
    "ne": lambda t, a, b: t("Not", _compare("Equal", t, a, b)),
    "pow": _power,
    "prelu": _prelu,
    "rsub": lambda t, a, b, alpha=1: _binary("Sub", t, b, a, alpha),
    "true_divide": _divide,
    "where": _where,
}

"""Elementwise functions under NumPy's names, with its broadcasting."""

from __future__ import annotations

import math
import numbers

import numpy as np

from dunnock.graph.types import DTYPES, FLOATS, NUMBERS
from dunnock.ops import elementwise, leaves, scope, shapes
from dunnock.ops.tensor import Operand, Tensor


def promote(*operands: Operand, accepts: tuple[str, ...] = DTYPES) -> list[Tensor]:
    """The operands in one element type: the widest among the tensors that is accepted."""
    given = [operand.dtype for operand in operands if isinstance(operand, Tensor)]
    like = max(given, key=DTYPES.index, default=None)
    tensors = [leaves.as_tensor(operand, like) for operand in operands]
    dtype = max((tensor.dtype for tensor in tensors), key=DTYPES.index)
    if dtype not in accepts:
        dtype = scope.current().float_type if accepts == FLOATS else accepts[0]
    return [tensor.astype(dtype) for tensor in tensors]


def apply(function: str, *operands: Operand) -> Tensor:
    """An elementwise primitive, after promoting and broadcasting its operands."""
    tensors = promote(*operands, accepts=elementwise.DEFINITIONS[function].accepts)
    return elementwise.Elementwise(function)(*shapes.broadcast_arrays(*tensors))


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` holds and `b` elsewhere."""
    condition = elementwise.cast(condition, "bool")
    return elementwise.Where()(*shapes.broadcast_arrays(condition, *promote(a, b)))


def stop_gradient(x: Operand) -> Tensor:
    """`x`, as a constant to every derivative."""
    return apply("stop_gradient", x)


def add(a: Operand, b: Operand) -> Tensor:
    """As `np.add`."""
    return apply("add", a, b)


def subtract(a: Operand, b: Operand) -> Tensor:
    """As `np.subtract`."""
    return apply("subtract", a, b)


def multiply(a: Operand, b: Operand) -> Tensor:
    """As `np.multiply`."""
    return apply("multiply", a, b)


def divide(a: Operand, b: Operand) -> Tensor:
    """As `np.divide`."""
    return apply("divide", a, b)


def floor_divide(a: Operand, b: Operand) -> Tensor:
    """As `np.floor_divide`."""
    a, b = promote(a, b)
    return floor(_wide(a) / b).astype(a.dtype) if a.is_float else apply("floor_divide", a, b)


def remainder(a: Operand, b: Operand) -> Tensor:
    """As `np.remainder`."""
    a, b = promote(a, b, accepts=NUMBERS)
    quotient = floor_divide(_wide(a), b)
    return where(quotient == 0, a, _wide(a) - quotient * b).astype(a.dtype)


def _wide(x: Tensor) -> Tensor:
    """In float64, a quotient of float32s is exact enough to round down."""
    return x.astype("float64") if x.is_float else x


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of two values, or NaN if either is. A tie shares the gradient."""
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of two values, or NaN if either is. A tie shares the gradient."""
    return apply("minimum", a, b)


def clip(x: Operand, low: Operand = None, high: Operand = None) -> Tensor:
    """`x` held between two bounds. The gradient passes where `x` is within them or on one."""
    x = leaves.as_tensor(x)
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def negative(x: Operand) -> Tensor:
    """As `np.negative`."""
    return apply("negative", x)


def abs(x: Operand) -> Tensor:
    """As `np.abs`."""
    return apply("abs", x)


absolute = abs


def sign(x: Operand) -> Tensor:
    """As `np.sign`."""
    x = stop_gradient(x)
    return where(x > 0, 1, where(x < 0, -1, x))


def floor(x: Operand) -> Tensor:
    """As `np.floor`."""
    return apply("floor", x)


def ceil(x: Operand) -> Tensor:
    """As `np.ceil`."""
    return -floor(negative(x))


def rint(x: Operand) -> Tensor:
    """The nearest whole number; halves go to the even one."""
    return apply("rint", x)


def square(x: Operand) -> Tensor:
    """As `np.square`."""
    return multiply(x, x)


def sqrt(x: Operand) -> Tensor:
    """As `np.sqrt`."""
    return apply("sqrt", x)


def reciprocal(x: Operand) -> Tensor:
    """As `np.reciprocal`."""
    return divide(1.0, x)


def power(base: Operand, exponent: Operand) -> Tensor:
    """As `np.power`."""
    if isinstance(exponent, numbers.Real):
        if float(exponent) in range(-64, 65):
            return _whole_power(promote(base, exponent)[0], int(float(exponent)))
        if exponent in (0.5, -0.5):
            return _whole_power(sqrt(base), int(float(exponent) * 2))
    base, exponent = promote(base, exponent, accepts=FLOATS)
    zero = base == 0
    # A zero base is kept out of the logarithm, where it would make the gradient NaN.
    size = exp(exponent * log(abs(where(zero, 1, base))))
    size = where(zero & (exponent != 0), where(exponent > 0, 0.0 * size, math.inf), size)
    for small in (1, 2, 3):  # The powers whose first derivatives at zero aren't all zero.
        size = where(zero & (exponent == small), _whole_power(base, small), size)
    negative_power = where(exponent == floor(exponent), size * (1 - 2 * (exponent % 2)), math.nan)
    return where(base < 0, negative_power, size)


def _whole_power(base: Tensor, exponent: int) -> Tensor:
    """A power by repeated squaring, which is quick and right for a negative base."""
    if exponent < 0:
        return 1 / _whole_power(base, -exponent)
    if exponent < 2:
        return base if exponent else leaves.ones_like(base)
    even = square(_whole_power(base, exponent // 2))
    return even * base if exponent % 2 else even


def exp(x: Operand) -> Tensor:
    """As `np.exp`."""
    return apply("exp", x)


def expm1(x: Operand) -> Tensor:
    """As `np.expm1`."""
    return apply("expm1", x)


def log(x: Operand) -> Tensor:
    """As `np.log`."""
    return apply("log", x)


def log1p(x: Operand) -> Tensor:
    """As `np.log1p`."""
    return apply("log1p", x)


def logaddexp(a: Operand, b: Operand) -> Tensor:
    """`log(exp(a) + exp(b))`, without overflow."""
    peak = stop_gradient(maximum(a, b))
    peak = where(isfinite(peak), peak, 0)
    return peak + log(exp(a - peak) + exp(b - peak))


def sin(x: Operand) -> Tensor:
    """As `np.sin`."""
    return apply("sin", x)


def cos(x: Operand) -> Tensor:
    """As `np.cos`."""
    return apply("cos", x)


def tan(x: Operand) -> Tensor:
    """As `np.tan`."""
    return sin(x) / cos(x)


def tanh(x: Operand) -> Tensor:
    """As `np.tanh`."""
    return apply("tanh", x)


def erf(x: Operand) -> Tensor:
    """The error function."""
    return apply("erf", x)


def sigmoid(x: Operand) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return apply("sigmoid", x)


def equal(a: Operand, b: Operand) -> Tensor:
    """As `np.equal`."""
    return apply("equal", a, b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    """As `np.not_equal`."""
    return logical_not(equal(a, b))


def less(a: Operand, b: Operand) -> Tensor:
    """As `np.less`."""
    return apply("less", a, b)


def less_equal(a: Operand, b: Operand) -> Tensor:
    """As `np.less_equal`."""
    return apply("less_equal", a, b)


def greater(a: Operand, b: Operand) -> Tensor:
    """As `np.greater`."""
    return less(b, a)


def greater_equal(a: Operand, b: Operand) -> Tensor:
    """As `np.greater_equal`."""
    return less_equal(b, a)


def logical_and(a: Operand, b: Operand) -> Tensor:
    """As `np.logical_and`."""
    return apply("and", a, b)


def logical_or(a: Operand, b: Operand) -> Tensor:
    """As `np.logical_or`."""
    return apply("or", a, b)


def logical_not(x: Operand) -> Tensor:
    """As `np.logical_not`."""
    return apply("not", x)


def isfinite(x: Operand) -> Tensor:
    """As `np.isfinite`."""
    return abs(x) < np.inf


def isnan(x: Operand) -> Tensor:
    """As `np.isnan`."""
    return not_equal(x, x)

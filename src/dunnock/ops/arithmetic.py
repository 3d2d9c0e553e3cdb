"""Elementwise functions under NumPy's names, with its broadcasting."""

from __future__ import annotations

import math
import numbers
import operator

import numpy as np

from dunnock.graph.types import DTYPES, FLOATS, NUMBERS
from dunnock.ops import control, elementwise, leaves, powers, scope, shapes
from dunnock.ops.tensor import Operand, Tensor


def promote(*operands: Operand, accepts: tuple[str, ...] = DTYPES) -> list[Tensor]:
    """The operands in one element type: the widest among the tensors that is accepted."""
    given = [operand.dtype for operand in operands if isinstance(operand, Tensor)]
    like = max(given, key=DTYPES.index, default=None)
    tensors = [leaves.as_tensor(operand, like) for operand in operands]
    dtype = max((tensor.dtype for tensor in tensors), key=DTYPES.index)
    if dtype not in accepts:
        dtype = scope.current().float_type if accepts == FLOATS else accepts[0]
    # Python's integers take the type of the integers that they meet, or else have 64 bits.
    alone = dtype == "int32" and all(
        type(operand) is int or tensor.dtype == "bool"
        for operand, tensor in zip(operands, tensors, strict=True)
    )
    if dtype == "int64" or (alone and "int64" in accepts and int in map(type, operands)):
        return [elementwise.widened(tensor) for tensor in tensors]
    return [elementwise.cast(tensor, dtype) for tensor in tensors]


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
    if not a.is_float:
        return apply("floor_divide", a, b)
    rest = apply("fmod", a, b)
    quotient = rint((a - rest) / b) - _is_past_the_floor(rest, b)
    return where(b == 0, stop_gradient(a / b), quotient)


def remainder(a: Operand, b: Operand) -> Tensor:
    """As `np.remainder`."""
    a, b = promote(a, b, accepts=NUMBERS)
    if not a.is_float:
        return where(b == 0, 0, a - floor_divide(a, b) * b)
    rest = apply("fmod", a, b)
    return where(_is_past_the_floor(rest, b), rest + b, rest)


def fmod(a: Operand, b: Operand) -> Tensor:
    """As `np.fmod`: the remainder that has the sign of `a`."""
    a, b = promote(a, b, accepts=NUMBERS)
    return apply("fmod", a, b) if a.is_float else where(b == 0, 0, a - truncated_divide(a, b) * b)


def truncated_divide(a: Tensor, b: Operand) -> Tensor:
    """The quotient of integers, rounded towards zero."""
    floored = floor_divide(a, b)
    return floored + ((floored < 0) & (floored * b != a))


def _is_past_the_floor(rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether truncating the quotient rounded it up, given the `fmod` that this left."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of two values, or NaN if either is. A tie shares the gradient."""
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of two values, or NaN if either is. A tie shares the gradient."""
    return apply("minimum", a, b)


def clip(
    x: Operand,
    low: Operand = None,
    high: Operand = None,
    *,
    min: Operand = None,
    max: Operand = None,
) -> Tensor:
    """`x` held between two bounds. The gradient passes where `x` is within them or on one.

    `min` and `max` are other names for the bounds.
    """
    if (low is not None and min is not None) or (high is not None and max is not None):
        raise TypeError("A bound of clip was given twice, under each of its names.")
    low, high = low if min is None else min, high if max is None else max
    x = leaves.as_tensor(x)
    x = x if low is None else where(_or_nan(x < low, low), low, x)
    return x if high is None else where(_or_nan(x > high, high), high, x)


def _or_nan(beyond: Tensor, bound: Operand) -> Tensor:
    """A bound that is NaN makes the result NaN. An ordinary number needs no test."""
    return beyond if isinstance(bound, numbers.Real) and bound == bound else beyond | isnan(bound)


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


def _is_whole(x: Operand) -> bool:
    return leaves.as_tensor(x).dtype not in (*FLOATS, "bool")


def floor(x: Operand) -> Tensor:
    """As `np.floor`."""
    return leaves.as_tensor(x) if _is_whole(x) else apply("floor", x)


def ceil(x: Operand) -> Tensor:
    """As `np.ceil`."""
    return leaves.as_tensor(x) if _is_whole(x) else -floor(negative(*promote(x, accepts=FLOATS)))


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
    """As `np.power`, but an integer to a fixed negative power is a float."""
    may_be_whole = True
    if isinstance(exponent, numbers.Real):
        number = float(exponent)
        if isinstance(exponent, numbers.Integral) and number >= 0 and _is_whole(base):
            return powers.whole_power(promote(base, 0)[0], operator.index(exponent))
        if number.is_integer() and -powers.LARGEST_UNROLLED <= number <= powers.LARGEST_UNROLLED:
            accepted = FLOATS if number < 0 else DTYPES
            return powers.whole_power(promote(base, exponent, accepts=accepted)[0], int(number))
        if number in (0.5, -0.5):
            return powers.whole_power(sqrt(base), int(number * 2))
        may_be_whole = not 0 < number % 1 < 1
        if not may_be_whole and 1 < math.fabs(number) < powers.LARGEST_UNROLLED:
            # The error of `exp` and `log` grows with the exponent, so they get only its fraction.
            (fraction, whole), [base] = math.modf(number), promote(base, accepts=FLOATS)
            return powers.whole_power(abs(base), int(whole)) * powers.real_power(
                *promote(base, fraction), may_be_whole=False
            )
    elif _is_whole(base) and _is_whole(exponent):
        base, exponent = promote(base, exponent, accepts=NUMBERS)
        message = "An integer can't have the negative power {}: make the base a float"
        return powers.integer_power(base, control.check(exponent, exponent >= 0, message))
    return powers.real_power(*promote(base, exponent, accepts=FLOATS), may_be_whole=may_be_whole)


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
    a, b = promote(a, b, accepts=FLOATS)
    larger, smaller = where(a > b, a, b), where(a > b, b, a)
    equal_infinities = (a == b) & ~isfinite(a)
    return larger + apply("softplus", where(equal_infinities, 0, smaller - larger))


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


def erfc(x: Operand) -> Tensor:
    """`1 - erf(x)`, which stays accurate where that would round to zero."""
    return apply("erfc", x)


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

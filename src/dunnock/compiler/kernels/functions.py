"""The vector code of each elementwise primitive, and roughly what it costs."""

from __future__ import annotations

import operator
from collections.abc import Callable

from dunnock.compiler.kernels import vector_math
from dunnock.compiler.kernels.builder import Value
from dunnock.compiler.narrow.instructions import round_to_byte
from dunnock.ops.elementwise import MIX_ROUNDS, MIX_SPREAD


def _keeping_nan(a: Value, chosen: Value) -> Value:
    return a.equals(a).select(chosen, a) if a.kind.is_float else chosen


def _floor_divide(a: Value, b: Value) -> Value:
    # The processor traps on a division by 0, and on the lowest integer divided by -1.
    trapping = (b + 1).within(2)
    divisor = trapping.select(1, b)
    quotient = a // divisor
    inexact = ~(quotient * divisor).equals(a)
    floored = (inexact & ((a ^ divisor) < 0)).select(quotient - 1, quotient)
    return trapping.select(a * b, floored)


def _mix(a: Value, b: Value) -> Value:
    bits = a ^ (b * MIX_SPREAD)
    for shift, factor in MIX_ROUNDS:
        bits = (bits ^ bits.unsigned_shift(shift)) * factor
    return bits ^ bits.unsigned_shift(16)


# A name's emitter, and its cost in simple instructions. None of these fuses a multiplication with
# an addition, so a value is the same in every kernel that computes it.
FUNCTIONS: dict[str, tuple[Callable[..., Value], int]] = {
    "copy": (lambda x: x, 0),
    "add": (operator.add, 1),
    "subtract": (operator.sub, 1),
    "multiply": (operator.mul, 1),
    "divide": (operator.truediv, 6),
    "floor_divide": (_floor_divide, 10),
    "maximum": (lambda a, b: _keeping_nan(a, b.at_least(a)), 3),
    "minimum": (lambda a, b: _keeping_nan(a, b.at_most(a)), 3),
    "negative": (operator.neg, 1),
    "abs": (lambda x: x.intrinsic("fabs") if x.kind.is_float else x.at_least(-x), 1),
    "floor": (vector_math.floor, 8),
    "rint": (vector_math.rint, 5),
    "sqrt": (lambda x: x.intrinsic("sqrt"), 9),
    "exp": (vector_math.exp, 16),
    "expm1": (vector_math.expm1, 17),
    "log": (vector_math.log, 28),
    "log1p": (vector_math.log1p, 40),
    "sin": (vector_math.sin, 36),
    "cos": (vector_math.cos, 36),
    "tanh": (vector_math.tanh, 25),
    "erf": (vector_math.erf, 28),
    "sigmoid": (vector_math.sigmoid, 23),
    "softplus": (vector_math.softplus, 60),
    "relu": (lambda x: x.at_least(0.0), 1),
    "equal": (Value.equals, 1),
    "less": (operator.lt, 1),
    "less_equal": (operator.le, 1),
    "and": (operator.and_, 1),
    "or": (operator.or_, 1),
    "not": (operator.invert, 1),
    "where": (Value.select, 1),
    "round_to_byte": (round_to_byte, 4),
    "flip_bits": (operator.xor, 1),
    "mix": (_mix, 10),
}


def cost(function: str) -> int:
    return FUNCTIONS[function][1] if function in FUNCTIONS else 1

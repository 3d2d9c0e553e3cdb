"""The code of each elementwise primitive, on a scalar or a vector."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from dunnock.compiler.llvm import series
from dunnock.compiler.llvm.builder import BOOL, INT32, STORED, Kind, Value
from dunnock.ops.elementwise import MIX_ROUNDS, MIX_SPREAD, NARROW_FLOATS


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


def _round_to_byte(x: Value) -> Value:
    code = x.code
    # A Cortex-M's float comparisons are slow, and USAT clamps for free.
    if code.target.has_cortex_m_dsp and x.kind.bits == 32:
        result = code.literal(0, INT32.times(x.kind.lanes))
        for lane in range(x.kind.lanes):
            whole = x.lane(lane).intrinsic("arm.vcvtr").reinterpret("i32")
            byte = code.intrinsic("arm.usat", INT32, whole, code.literal(8, INT32))
            result = result.with_lane(lane, byte)
        return result.convert("i8")
    held = (x > 0).select(x, 0)
    held = (held < 255).select(held, 255)
    # Adding this leaves the nearest whole number in the low bits.
    rounder = 2.0**23 if x.kind.bits == 32 else 2.0**52
    return (held + rounder).reinterpret(f"i{x.kind.bits}").convert("i8")


# None of these fuses a multiplication with an addition, so a value is the same in every kernel
# that computes it.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    "copy": lambda x: x,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": _floor_divide,
    "fmod": series.fmod,
    "maximum": lambda a, b: _keeping_nan(a, b.at_least(a)),
    "minimum": lambda a, b: _keeping_nan(a, b.at_most(a)),
    "negative": operator.neg,
    "abs": lambda x: x.intrinsic("fabs") if x.kind.is_float else x.at_least(-x),
    "floor": series.floor,
    "rint": series.rint,
    **{
        f"round_to_{name}": functools.partial(series.round_to_narrow, *format_)
        for name, format_ in NARROW_FLOATS.items()
    },
    "sqrt": series.sqrt,
    "exp": series.exp,
    "expm1": series.expm1,
    "log": series.log,
    "log1p": series.log1p,
    "sin": series.sin,
    "cos": series.cos,
    "tanh": series.tanh,
    "erf": series.erf,
    "erfc": series.erfc,
    "sigmoid": series.sigmoid,
    "softplus": series.softplus,
    "relu": lambda x: x.at_least(0.0),
    "equal": Value.equals,
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": Value.select,
    "round_to_byte": _round_to_byte,
    "flip_bits": operator.xor,
    "mix": _mix,
}


def combine(function: str, a: Value, b: Value) -> Value:
    return FUNCTIONS[function](a, b)


def kind_of(dtype: str) -> Kind:
    """The type of an element in a register."""
    return BOOL if dtype == "bool" else STORED[dtype]


def cast(value: Value, kind: Kind) -> Value:
    to_boolean = kind.element == "i1" and value.kind != kind
    return ~value.equals(0) if to_boolean else value.convert(kind.element)

"""Transcendental functions as branch-free vector code that calls no library.

Each reduces its argument to a short interval and sums a series there, with as many terms as the
precision needs. Denormal numbers count as zero, as they do everywhere in generated code.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dunnock.compiler.llvm.builder import Value
from dunnock.ops import tails

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436026")
# The series of Bailey, Borwein and Plouffe, to enough bits to reduce the largest float.
_PI = Fraction(
    sum(
        (weight << 1200 - 4 * k) // (8 * k + shift)
        for k in range(300)
        for weight, shift in ((4, 1), (-2, 4), (-1, 5), (-1, 6))
    ),
    2**1200,
)


@dataclass(frozen=True)
class _Format:
    integer: str
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int
    sin_terms: int
    erf_terms: int
    erf_reach: float

    @property
    def rounder(self) -> float:
        """Adding this rounds to a whole number, which is left in the low bits."""
        return 1.5 * 2.0**self.mantissa

    @property
    def overflow(self) -> float:
        """A little past where `exp` overflows."""
        return (self.bias + 1.25) * math.log(2)


_FORMATS = {
    "float": _Format("i32", 23, 127, 5, 4, 6, 9, 4.0),
    "double": _Format("i64", 52, 1023, 11, 10, 10, 24, 6.0),
}


def _polynomial(x: Value, coefficients: Sequence[float | Value]) -> Value:
    """By Estrin's scheme, whose chain of dependent instructions is the shortest."""
    pairs = [
        x.multiply_add(high, low)
        for low, high in zip(coefficients[::2], coefficients[1::2], strict=False)
    ]
    terms = [*pairs, *coefficients[2 * len(pairs) :]]
    if len(terms) == 3:  # Horner's rule is as short here, and needs no further power.
        square = x * x
        return square.multiply_add(square.multiply_add(terms[2], terms[1]), terms[0])
    return _polynomial(x * x, terms) if len(terms) > 1 else x.like(terms[0])


@functools.cache
def _pieces(constant: Fraction, bits: int, count: int) -> list[float]:
    """Terms that sum to `constant`. All but the last are short, so their multiples are exact."""
    if count == 1:
        return [float(constant)]
    unit = Fraction(2) ** (math.frexp(constant)[1] - bits)
    leading = math.floor(constant / unit) * unit
    return [float(leading), *_pieces(constant - leading, bits, count - 1)]


def _remove_multiple(x: Value, multiple: Value, constant: Fraction, pieces: int) -> Value:
    for piece in _pieces(constant, _FORMATS[x.kind.element].mantissa // 2, pieces):
        x = multiple.multiply_add(-piece, x)
    return x


@functools.cache
def _exp_coefficients(terms: int) -> list[float]:
    """Of `(exp(r) - 1 - r) / r**2`. Chebyshev's economisation saves a term of Taylor's series."""
    reach, taylor = math.log(2) / 2, [1 / math.factorial(n + 2) for n in range(terms + 1)]
    chebyshev = np.polynomial.chebyshev.cheb2poly([0] * terms + [1]).tolist()
    dropped = [
        taylor[-1] * c / chebyshev[-1] * reach ** (terms - n) for n, c in enumerate(chebyshev)
    ]
    return [a - b for a, b in zip(taylor[:-1], dropped, strict=False)]


def _exponential(x: Value, shift: int = 0, pieces: int = 2) -> tuple[Value, Value]:
    """`(scale, fraction)` such that `exp(x) * 2**shift = scale * (1 + fraction)`."""
    format_ = _FORMATS[x.kind.element]
    rounder = format_.rounder + format_.bias + shift
    biased = x.multiply_add(1 / math.log(2), rounder)
    scale = (biased.reinterpret(format_.integer) << format_.mantissa).reinterpret(x.kind.element)
    r = _remove_multiple(x, biased - rounder, _LN2, pieces)
    series = _polynomial(r, _exp_coefficients(format_.exp_terms))
    return scale, series.multiply_add(r * r, r)


def exp(x: Value) -> Value:
    format_ = _FORMATS[x.kind.element]
    x = x.at_most(format_.overflow).at_least(-(format_.bias - 0.75) * math.log(2))
    # Half the scale, doubled afterwards, reaches the top binade and lets the lowest be zero.
    scale, fraction = _exponential(x, shift=-1)
    return fraction.multiply_add(2.0, 2.0) * scale


def expm1(x: Value) -> Value:
    scale, fraction = _exponential(x.at_most(_FORMATS[x.kind.element].overflow).at_least(-40.0), -1)
    return scale.multiply_add(fraction, scale - 0.5) * 2.0


def tanh(x: Value) -> Value:
    size = x.intrinsic("fabs").at_most(20.0)
    scale, fraction = _exponential(
        size + size, pieces=1
    )  # One piece of ln 2 is enough, as tanh saturates.
    grown = scale.multiply_add(fraction, scale - 1.0)
    return (grown / (grown + 2.0)).intrinsic("copysign", x)


def sigmoid(x: Value) -> Value:
    # At the upper bound the scale is 2**bias, so the quotient underflows to exactly zero.
    bound = _FORMATS[x.kind.element].bias * math.log(2)
    scale, fraction = _exponential((-x).at_most(bound).at_least(-40.0))
    return 1.0 / scale.multiply_add(fraction, scale + 1.0)


def softplus(x: Value) -> Value:
    return x.at_least(0.0) + log1p(exp(-x.intrinsic("fabs")))


def log(x: Value) -> Value:
    format_ = _FORMATS[x.kind.element]
    # x = m * 2**e with m near 1, and log(m) = 2 * atanh((m - 1) / (m + 1)).
    bits = x.reinterpret(format_.integer)
    exponent = (bits - x.like(math.sqrt(0.5)).reinterpret(format_.integer)) >> format_.mantissa
    m = (bits - (exponent << format_.mantissa)).reinterpret(x.kind.element)
    s = (m - 1.0) / (m + 1.0)
    series = _polynomial(s * s, [2 / (2 * n + 3) for n in range(format_.log_terms)])
    log_m = (series * (s * s)).multiply_add(s, s + s)
    result = _remove_multiple(log_m, -exponent.convert("i32").convert(x.kind.element), _LN2, 1)
    least = 2.0 ** (1 - format_.bias)  # Not every processor can flush denormals to zero.
    special = (x < least).select((x > -least).select(x.like(-math.inf), math.nan), x)
    return ((x >= least) & (x < math.inf)).select(result, special)


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    lost = (x - (rounded - 1.0)) / rounded  # The first-order effect of that rounding.
    return log(rounded) + lost.equals(lost).select(lost, 0.0)


def sqrt(x: Value) -> Value:
    """With no FPU, LLVM would call libm, so the root is then found a bit at a time."""
    if x.code.target.has_fpu:
        return x.intrinsic("sqrt")
    code, format_ = x.code, _FORMATS[x.kind.element]
    bits, one = x.reinterpret(format_.integer), 1 << format_.mantissa
    # A denormal is a whole multiple of the least one, and converting that multiple normalises it.
    multiple = bits.convert(x.kind.element).reinterpret(format_.integer)
    bits = (bits < one).select(multiple - (format_.bias + format_.mantissa - 1) * one, bits)
    exponent = (bits >> format_.mantissa) - format_.bias
    rest = code.variable((bits & one - 1 | one) << (exponent & 1) + 1)
    root, bit = code.variable(bits.like(0)), code.variable(bits.like(2 * one))
    for _ in code.range(0, format_.mantissa + 2):  # The last bit is for rounding; no root is a tie.
        left = rest.load() - (root.load() * 2 + bit.load())
        root.store((left < 0).select(root.load(), root.load() + bit.load()))
        rest.store((left < 0).select(rest.load(), left) << 1)
        bit.store(bit.load() >> 1)
    result = ((exponent >> 1) + (format_.bias - 1)) * one + (root.load() + 1 >> 1)
    special = (x < 0.0).select(math.nan, x)
    return ((x > 0.0) & (x < math.inf)).select(result.reinterpret(x.kind.element), special)


def _within_reach(x: Value, original: str) -> Value:
    """`x` modulo 2 pi, where it is too large for `_remove_multiple` to be exact.

    This is Payne and Hanek's reduction. Each half of `x` times each digit of 1 / pi is exact, and
    so is dropping the even part of that product. `x` was converted from the type `original`.
    """
    code, format_ = x.code, _FORMATS[x.kind.element]
    bits = format_.mantissa // 2
    huge, result = x.intrinsic("fabs") > 2.0 ** (bits + 1), code.variable(x)

    def less_turns(half_turns: Value) -> Value:
        return half_turns - rint(half_turns * 0.5) * 2.0

    with code.when(huge.any(), rarely=True):
        count = (_FORMATS[original].bias + format_.mantissa) // bits + 2
        digits = [int(2 ** (bits * n) / _PI) % 2**bits for n in range(1, count + 1)]
        table = code.table(digits, x.kind.element)
        high = (x.reinterpret(format_.integer) & -(2 << bits)).reinterpret(x.kind.element)
        halves, total = [code.variable(high), code.variable(x - high)], code.variable(x.like(0))
        for number in code.range(0, count):
            digit = table[number].splat(x.kind.lanes) if x.kind.lanes else table[number]
            for half in halves:
                half.store(scaled := half.load() * 2.0**-bits)
                total.store(less_turns(total.load() + less_turns(scaled * digit)))
        result.store(huge.select(total.load() * math.pi, x))
    return result.load()


def _sine(x: Value, half_turns: float) -> Value:
    """`sin(x + half_turns * pi)`."""
    element = x.kind.element
    # Doubles keep the reduction exact for large arguments, on the targets that have them.
    wide = _within_reach(x.convert("double") if x.code.target.has_float64 else x, element)
    format_ = _FORMATS[wide.kind.element]
    biased = wide.multiply_add(1 / math.pi, half_turns) + format_.rounder
    r = _remove_multiple(wide, biased - format_.rounder - half_turns, _PI, 4)
    sign = biased.reinterpret(format_.integer) << (wide.kind.bits - 1)
    r = (r.reinterpret(format_.integer) ^ sign).reinterpret(wide.kind.element).convert(element)
    terms = range(1, _FORMATS[element].sin_terms + 1)
    series = _polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    return (series * (r * r)).multiply_add(r, r).at_most(1.0).at_least(-1.0)


def sin(x: Value) -> Value:
    return _sine(x, 0.0)


def cos(x: Value) -> Value:
    return _sine(x, 0.5)


@functools.cache
def _erf_coefficients(terms: int, reach: float) -> list[float]:
    """Of `-log(erfc(x)) / x - 1`, fitted most closely where `erf` is most sensitive to it."""
    nodes = reach * np.sin(np.pi / 2 * (np.arange(16 * terms) + 0.5) / (16 * terms)) ** 2
    erfs, tails = (np.array([*map(function, nodes)]) for function in (math.erf, math.erfc))
    values = -np.where(nodes < 0.5, np.log1p(-erfs.clip(max=0.9)), np.log(tails)) / nodes - 1
    weights, fit = nodes * tails / erfs + tails[-1] * 100, np.zeros(terms)
    for _ in range(3):  # Later rounds remove the solver's own error.
        missed = values - np.polyval(fit, nodes)
        fit += np.polyfit(nodes, missed, terms - 1, rcond=1e-17, w=weights)
    return fit[::-1].tolist()


def erf(x: Value) -> Value:
    """`1 - exp(-u)`, where `u` is close to one polynomial until the result rounds to 1."""
    format_ = _FORMATS[x.kind.element]
    size = x.intrinsic("fabs").at_most(format_.erf_reach)
    series = _polynomial(size, _erf_coefficients(format_.erf_terms, format_.erf_reach))
    scale, fraction = _exponential(-size.multiply_add(series, size), pieces=1)
    return scale.multiply_add(fraction, scale - 1.0).intrinsic("copysign", x)


def erfc(x: Value) -> Value:
    dtype = "float32" if x.kind.bits == 32 else "float64"
    size = x.intrinsic("fabs").at_most(tails.REACH[dtype])
    inverse = 1.0 / (size + tails.CENTRE)
    series = _polynomial((size - tails.CENTRE) * inverse, tails.coefficients(dtype))
    tail = series * inverse * exp(-size * size)
    return (x < 0.0).select(2.0 - tail, tail)


def fmod(a: Value, b: Value) -> Value:
    """By long division, in which every subtraction is exact and at least halves the rest."""
    code, format_ = a.code, _FORMATS[a.kind.element]
    size, unit = a.intrinsic("fabs"), b.intrinsic("fabs")
    valid = (size < math.inf) & (unit >= 2.0 ** (1 - format_.bias))
    rest, unit = code.variable(valid.select(size, 0.0)), valid.select(unit, 1.0)
    fraction = (1 << format_.mantissa) - 1
    with code.loop(lambda: (rest.load() >= unit).any()):
        left = rest.load()
        exponent = left.reinterpret(format_.integer) & ~fraction
        bits = exponent | (unit.reinterpret(format_.integer) & fraction)
        multiple = bits.reinterpret(a.kind.element)
        multiple = (multiple > left).select(multiple * 0.5, multiple)
        rest.store((left >= unit).select(left - multiple, left))
    return valid.select(rest.load().intrinsic("copysign", a), math.nan)


def round_to_narrow(bits: int, lowest: int, highest: int, x: Value) -> Value:
    """The nearest float with so many `bits` of fraction, and exponents in that range."""
    format_ = _FORMATS[x.kind.element]
    size, dropped = x.intrinsic("fabs"), format_.mantissa - bits
    whole = size.reinterpret(format_.integer)
    odd = (whole >> dropped) & 1
    normal = ((whole + odd + (2 ** (dropped - 1) - 1)) & -(2**dropped)).reinterpret(x.kind.element)
    normal = (normal > (2 - 2.0**-bits) * 2.0**highest).select(math.inf, normal)
    rounder = 2.0 ** (lowest + dropped)  # Adding this leaves a multiple of the least denormal.
    return (size >= 2.0**lowest).select(normal, size + rounder - rounder).intrinsic("copysign", x)


def rint(x: Value) -> Value:
    whole = 2.0 ** _FORMATS[x.kind.element].mantissa
    size = x.intrinsic("fabs")
    return (size < whole).select((size + whole - whole).intrinsic("copysign", x), x)


def floor(x: Value) -> Value:
    nearest = rint(x)
    return (nearest > x).select(nearest - 1.0, nearest)

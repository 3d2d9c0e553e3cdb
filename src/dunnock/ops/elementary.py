"""More of NumPy's elementwise functions, composed from the primitives.

A branch that isn't taken is given a harmless operand, since an infinity in it would make the
gradient NaN.
"""

from __future__ import annotations

import math

import numpy as np

from dunnock.graph.types import FLOATS
from dunnock.ops import arithmetic, leaves
from dunnock.ops.arithmetic import exp, expm1, log, log1p, promote, sqrt, stop_gradient, where
from dunnock.ops.indexing import Take
from dunnock.ops.tensor import Operand, Tensor

_HUGE = 2.0**30  # Above this, 1 + x * x rounds to x * x in either float type.


def _float(x: Operand) -> Tensor:
    return promote(x, accepts=FLOATS)[0]


def positive(x: Operand) -> Tensor:
    """As `np.positive`."""
    return leaves.as_tensor(x)


def real(x: Operand) -> Tensor:
    """`x` itself, since tensors are real."""
    return leaves.as_tensor(x)


conj = conjugate = real
pow = arithmetic.power


def isinf(x: Operand) -> Tensor:
    """As `np.isinf`."""
    return abs(_float(x)) == math.inf


def signbit(x: Operand) -> Tensor:
    """Whether `x` is negative or -0.0. The sign of a NaN isn't read."""
    x = _float(x)
    return (x < 0) | (1 / x < 0)


def copysign(x: Operand, sign: Operand) -> Tensor:
    """As `np.copysign`."""
    x, sign = promote(x, sign, accepts=FLOATS)
    return where(signbit(x) == signbit(sign), x, -x)


def trunc(x: Operand) -> Tensor:
    """As `np.trunc`."""
    x = leaves.as_tensor(x)
    return where(x < 0, arithmetic.ceil(x), arithmetic.floor(x)) if x.is_float else x


def round(x: Operand, decimals: int = 0) -> Tensor:
    """As `np.round`: halves go to the even digit."""
    x, scale = leaves.as_tensor(x), 10 ** abs(decimals)
    if x.is_float:
        rint = arithmetic.rint
        return rint(x / scale) * scale if decimals < 0 else rint(x * scale) / scale
    if decimals >= 0:
        return x
    quotient, rest = x // scale, x % scale
    rounds_up = (rest > scale // 2) | ((rest == scale // 2) & (quotient % 2 == 1))
    return ((quotient + rounds_up) * scale).astype(x.dtype)


def nextafter(x: Operand, towards: Operand) -> Tensor:
    """As `np.nextafter`, except where the gap would be a denormal number, which counts as zero."""
    x, towards = promote(x, towards, accepts=FLOATS)
    info = np.finfo(x.dtype)
    # Just over half of the gap, which rounds to all of it (Rump et al., 2009).
    step = abs(x) * (float(info.eps) / 2 * (1 + float(info.eps)))
    moved = where(towards > x, x + step, x - step)
    moved = where(x == 0, copysign(float(info.smallest_subnormal), towards), moved)
    moved = where(isinf(x), copysign(float(info.max), x), moved)
    return stop_gradient(where((x == towards) | arithmetic.isnan(towards), towards, moved))


def hypot(a: Operand, b: Operand) -> Tensor:
    """As `np.hypot`. The gradient at the origin is zero."""
    a, b = promote(a, b, accepts=FLOATS)
    scale = stop_gradient(arithmetic.maximum(abs(a), abs(b)))
    origin, infinite = scale == 0, isinf(a) | isinf(b)
    scale = where(origin | infinite, 1, scale)
    length = scale * sqrt(where(origin, 1, (a / scale) ** 2 + (b / scale) ** 2))
    return where(origin, 0, where(infinite, math.inf, length))


def _logarithm(x: Tensor, base: int) -> Tensor:
    """The nearest power is divided out first, so that a power of the base comes out whole."""
    most = int(-math.log(np.finfo(x.dtype).tiny, base))
    powers = leaves.constant(
        [float(f"1e{n}") if base == 10 else 2.0**n for n in range(-most, most + 1)], x.dtype
    )
    whole = arithmetic.clip(arithmetic.rint(log(x) / math.log(base)).astype("int32"), -most, most)
    nearest = Take(0)(powers, (whole + most).astype("int32"))
    return whole.astype(x.dtype) + log(x / nearest) / math.log(base)


def log2(x: Operand) -> Tensor:
    """As `np.log2`."""
    return _logarithm(_float(x), 2)


def log10(x: Operand) -> Tensor:
    """As `np.log10`."""
    return _logarithm(_float(x), 10)


def sinh(x: Operand) -> Tensor:
    """As `np.sinh`."""
    half = 0.5 * _float(x)  # exp(x) would overflow before sinh(x) does.
    return 0.5 * (expm1(half) - expm1(-half)) * (exp(half) + exp(-half))


def cosh(x: Operand) -> Tensor:
    """As `np.cosh`."""
    half = sinh(0.5 * _float(x))
    return 1 + 2 * half * half


def _log_of_double(x: Tensor) -> Tensor:
    return log(where(x > _HUGE, x, 1)) + math.log(2)


def asinh(x: Operand) -> Tensor:
    """As `np.arcsinh`."""
    x = _float(x)
    size = where(x < 0, -x, x)  # The derivative of `abs` would be zero at zero.
    near = where(size > _HUGE, 0, size)
    result = log1p(near + near * near / (1 + sqrt(1 + near * near)))
    result = where(size > _HUGE, _log_of_double(size), result)
    return where(x < 0, -result, result)


def acosh(x: Operand) -> Tensor:
    """As `np.arccosh`."""
    x = _float(x)
    near = where(x > _HUGE, 2, x)
    return where(x > _HUGE, _log_of_double(x), log1p(near - 1 + sqrt(near - 1) * sqrt(near + 1)))


def atanh(x: Operand) -> Tensor:
    """As `np.arctanh`."""
    x = _float(x)
    return 0.5 * (log1p(x) - log1p(-x))


def _small_atan(x: Tensor) -> Tensor:
    """For `x` from -1 to 1: the series, about the nearest eighth of a circle."""
    turn = where(abs(x) > math.tan(math.pi / 8), arithmetic.sign(x), 0)
    rest = (x - turn) / (1 + x * turn)
    series: Operand = 0.0
    for term in reversed(range(1, 11 if x.dtype == "float32" else 24)):
        series = rest * rest * (series + (-1) ** term / (2 * term + 1))
    return turn * (math.pi / 4) + (rest + rest * series)


def atan2(y: Operand, x: Operand) -> Tensor:
    """As `np.arctan2`."""
    y, x = promote(y, x, accepts=FLOATS)
    both_infinite = isinf(x) & isinf(y)
    y = where(both_infinite, copysign(1.0, y), y)
    x = where(both_infinite | ((x == 0) & (y == 0)), copysign(1.0, x), x)
    steep = abs(y) > abs(x)
    angle = _small_atan(where(steep, x, y) / where(steep, y, x))
    half_turn = copysign(math.pi, y)
    return where(steep, 0.5 * half_turn - angle, where(x < 0, half_turn + angle, angle))


def atan(x: Operand) -> Tensor:
    """As `np.arctan`."""
    return atan2(x, 1.0)


def asin(x: Operand) -> Tensor:
    """As `np.arcsin`."""
    x = _float(x)
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Operand) -> Tensor:
    """As `np.arccos`."""
    x = _float(x)
    return atan2(sqrt((1 - x) * (1 + x)), x)


arcsin, arccos, arctan, arctan2 = asin, acos, atan, atan2
arcsinh, arccosh, arctanh = asinh, acosh, atanh

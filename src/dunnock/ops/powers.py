"""Powers of any base and exponent, from `exp` and `log`, with NumPy's special cases."""

from __future__ import annotations

import math

from dunnock.graph.types import ITEM_BYTES
from dunnock.ops import arithmetic, leaves
from dunnock.ops.tensor import Operand, Tensor

# Past this power, any base outside (1/2, 2) has left the range of the type.
_EXPONENT_BITS = {"float32": 8, "float64": 11}
LARGEST_UNROLLED = 64


def whole_power(base: Tensor, exponent: int) -> Tensor:
    """A power by repeated squaring, which is quick and right for a negative base."""
    if exponent == -1:
        return 1 / base
    if exponent < 0:
        # Dividing last rounds less, but its gradient would square the result, and overflow.
        return _with_value(whole_power(1 / base, -exponent), 1 / whole_power(base, -exponent), True)
    if exponent < 2:
        return base if exponent else leaves.ones_like(base)
    even = arithmetic.square(whole_power(base, exponent // 2))
    return even * base if exponent % 2 else even


def integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """A power of integers of one type, which wraps as their products do. None is negative."""
    return _by_squaring(base, exponent, 8 * ITEM_BYTES[base.dtype] - 1)


def _by_squaring(base: Tensor, exponent: Tensor, bits: int) -> Tensor:
    """A power whose exponent is a whole number of so many bits."""
    product = leaves.ones_like(base)
    for _ in range(bits):
        half = arithmetic.floor(exponent * 0.5) if exponent.is_float else exponent // 2
        product = arithmetic.where(half + half < exponent, product * base, product)
        exponent, base = half, base * base
    return product


def real_power(base: Tensor, exponent: Tensor, *, may_be_whole: bool) -> Tensor:
    """`base ** exponent`, for floats of one type."""
    where = arithmetic.where
    zero, length = base == 0, abs(base)
    # These are 1 whatever the other operand is, so that stays out of the product: 0 * inf is NaN.
    endless = abs(exponent) == math.inf
    unit = ((length == 1) & endless) | ((base == 1) & arithmetic.isnan(exponent))
    flat = zero | ((exponent == 0) & ~arithmetic.isfinite(base))
    size = arithmetic.exp(where(unit, 0, exponent) * arithmetic.log(where(flat, 1, length)))
    size = where(zero & (exponent > 0), 0, where(zero & (exponent < 0), math.inf, size))
    if not may_be_whole:
        return where((base < 0) & (base > -math.inf), math.nan, size)

    whole = exponent == arithmetic.floor(exponent)
    size = _made_exact(size, length, exponent, whole)
    odd = whole & (exponent * 0.5 != arithmetic.floor(exponent * 0.5))
    power = where(odd & ((base < 0) | (1 / base < 0)), -size, size)  # 1 / -0.0 is negative.
    for small in (1, 2, 3):  # The powers whose first derivatives at zero aren't all zero.
        chosen = zero & (exponent == small)
        power = where(chosen, whole_power(where(chosen, base, 0), small), power)
    return where((base < 0) & (base > -math.inf) & ~whole, math.nan, power)


def _made_exact(size: Tensor, length: Tensor, exponent: Tensor, whole: Tensor) -> Tensor:
    """`size` with its derivatives, but at the value of repeated squaring where that is the better.

    Squaring is exact if the type can hold the result. Its error grows with the exponent, and that
    of `exp` and `log` with the logarithm of the result.
    """
    bits, left = _EXPONENT_BITS[size.dtype], abs(exponent)
    far_from_one = (length >= 2) | (length <= 0.5)
    better = whole & ((left <= LARGEST_UNROLLED) | (far_from_one & (left < 2**bits)))
    product = _by_squaring(length, left, bits)
    return _with_value(size, arithmetic.where(exponent < 0, 1 / product, product), better)


def _with_value(smooth: Tensor, exact: Tensor, better: Operand) -> Tensor:
    """The derivatives of `smooth`, at the value of `exact` wherever that is `better`."""
    exact, zero = arithmetic.stop_gradient(exact), smooth - arithmetic.stop_gradient(smooth)
    return arithmetic.where(arithmetic.isfinite(smooth) & better, exact + zero, smooth)

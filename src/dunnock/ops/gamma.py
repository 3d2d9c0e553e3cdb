"""The logarithm of the gamma function, and its derivative.

Both are tensor code: Stirling's series for large arguments, a Taylor series that recurrences reach
from the small ones, and reflection for negative ones. Each series is taken about a zero of the
function, to keep the relative error small there. A branch that isn't taken is given a harmless
operand, since an infinity in it would make the gradient NaN.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from dunnock.graph.types import FLOATS
from dunnock.ops.arithmetic import cos, floor, log, log1p, promote, rint, sin, where
from dunnock.ops.tensor import Operand, Tensor

# Bernoulli's numbers B(2), B(4), ..., by their index.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_EULER = 0.5772156649015329
# The positive zero of digamma, and what rounding it to float64 leaves out.
_ROOT, _ROOT_REST = 1.4616321449683622, 9.549995429965697e-17
_STIRLING_FROM = {"float32": 6, "float64": 12}
_TAYLOR_TERMS = {"float32": 15, "float64": 30}


def _zeta(power: int, start: float) -> float:
    """Hurwitz's sum of `(start + n) ** -power`, with its tail by Euler and Maclaurin's formula."""
    end = start + 32
    terms = [(start + n) ** -power for n in range(32)]
    terms += [end ** (1 - power) / (power - 1), end**-power / 2]
    for n, number in _BERNOULLI.items():
        terms.append(number * math.comb(power + n - 2, n - 1) / n * end ** (1 - power - n))
    return math.fsum(terms)


def _polynomial(x: Tensor, coefficients: Iterable[float]) -> Tensor:
    """The coefficients are lowest first."""
    *lower, highest = coefficients
    result: Operand = highest
    for coefficient in reversed(lower):
        result = result * x + coefficient
    return promote(result)[0]


def lgamma(x: Operand) -> Tensor:
    """The logarithm of the absolute value of the gamma function. It is infinite at the poles."""
    [x] = promote(x, accepts=FLOATS)
    reflected = x < -0.5
    result = _lgamma_from_minus_half(where(reflected, -x, x))
    negative = where(reflected, x, -0.5)
    sine = abs(sin(math.pi * (negative - rint(negative))))
    result = where(reflected, -log(sine * (negative / -math.pi)) - result, result)
    return where(abs(x) == math.inf, math.inf, result)


def _lgamma_from_minus_half(x: Tensor) -> Tensor:
    limit = _STIRLING_FROM[x.dtype]
    small, large = where(x < limit, x, 2), where(x < limit, limit, x)
    whole = rint(small)
    rest = small - whole
    taylor = ((-1) ** n * _zeta(n, 2) / n for n in range(2, _TAYLOR_TERMS[x.dtype]))
    near_two = rest * _polynomial(rest, [1 - _EULER, *taylor])
    factors = math.prod(where(whole > n, rest + n, 1) for n in range(2, limit))
    stepped = log(where(whole < 1, abs(small), factors))
    near = near_two - where(whole < 2, log1p(rest), 0) + where(whole < 1, -stepped, stepped)

    inverse = 1 / large
    series = _polynomial(inverse * inverse, (b / (n * (n - 1)) for n, b in _BERNOULLI.items()))
    far = (large - 0.5) * (log(large) - 1) + ((math.log(2 * math.pi) - 1) / 2 + inverse * series)
    return where(x < limit, near, far)


def digamma(x: Operand) -> Tensor:
    """The derivative of `lgamma`. It is NaN at the poles: 0 and the negative integers."""
    [x] = promote(x, accepts=FLOATS)
    reflected = x < 0
    result = _digamma_of_positive(where(reflected, 1 - x, x))
    negative = where(reflected, x, -0.5)
    rest = negative - rint(negative)
    result -= where(reflected, math.pi * cos(math.pi * rest) / sin(math.pi * rest), 0)
    return where((x == 0) | (rest == 0), math.nan, result)


def _digamma_of_positive(x: Tensor) -> Tensor:
    limit, root = _STIRLING_FROM[x.dtype], float(np.array(_ROOT, x.dtype))
    small, large = where(x < limit, x, 1), where(x < limit, limit, x)
    whole = floor(small)
    reduced = small - (whole - 1)
    offset = reduced - root - (_ROOT - root + _ROOT_REST)
    taylor = ((-1) ** n * _zeta(n, _ROOT + 1) for n in range(2, _TAYLOR_TERMS[x.dtype]))
    near = offset * (1 / (_ROOT * reduced) + _polynomial(offset, taylor))
    near += sum(where(whole > n + 1, 1 / (reduced + n), 0) for n in range(limit - 2))
    near -= where(whole < 1, 1 / small, 0)

    inverse = 1 / large
    series = _polynomial(inverse * inverse, (b / n for n, b in _BERNOULLI.items()))
    return where(x < limit, near, log(large) - inverse * (0.5 + inverse * series))

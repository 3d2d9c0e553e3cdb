"""`lgamma` and `digamma` over their whole range, beside SciPy."""

import numpy as np
import pytest
from support import peer

import dunnock as dn


def positives(dtype):
    near = np.geomspace(np.finfo(dtype).eps, 0.5, 60)
    zeros = (zero + sign * near for zero in (1, 1.4616321449683623, 2) for sign in (-1, 1))
    span = np.geomspace(np.finfo(dtype).tiny * 4, np.finfo(dtype).max / 1e4, 500)
    return np.concatenate([span, np.arange(1, 2000) / 100, *zeros]).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_accuracy(dtype):
    special, epsilon = peer("scipy.special"), np.finfo(dtype).eps
    both = dn.jit(lambda x: (dn.lgamma(x), dn.digamma(x)))
    x = positives(dtype)
    lgamma, digamma = both(x)
    wide = x.astype(float)
    # SciPy's own relative error is large next to the zeros at 1 and 2.
    slack = 4 * np.finfo(float).eps
    np.testing.assert_allclose(lgamma, special.gammaln(wide), rtol=6 * epsilon, atol=slack)
    np.testing.assert_allclose(digamma, special.digamma(wide), rtol=6 * epsilon)

    # Reflection subtracts terms of about 1, so next to its zeros the error is absolute.
    x = -np.where(x == np.rint(x), 0.3, x).astype(dtype)
    lgamma, digamma = both(x)
    wide = x.astype(float)
    rest = wide - np.rint(wide)
    reflected = special.digamma(1 - wide) - np.pi / np.tan(np.pi * rest)
    np.testing.assert_allclose(lgamma, special.gammaln(wide), rtol=6 * epsilon, atol=24 * epsilon)
    np.testing.assert_allclose(digamma, reflected, rtol=6 * epsilon, atol=24 * epsilon)


def test_poles_and_zeros():
    x = np.array([0, -0.0, -1, -7, -1e300, np.inf, -np.inf, np.nan, 1, 2, 1 + 2**-40])
    lgamma, digamma = dn.jit(lambda x: (dn.lgamma(x), dn.digamma(x)))(x)
    np.testing.assert_array_equal(lgamma[:-1], [np.inf] * 7 + [np.nan, 0, 0])
    np.testing.assert_array_equal(digamma[:8], [np.nan] * 5 + [np.inf, np.nan, np.nan])
    np.testing.assert_allclose(lgamma[-1], -np.euler_gamma * 2**-40, rtol=1e-11)


@pytest.mark.parametrize("name", ["lgamma", "digamma"])
def test_derivatives_are_the_polygamma_functions(name):
    special, function = peer("scipy.special"), getattr(dn, name)
    x = np.concatenate(
        [np.arange(1, 60) / 4, [1e-8, 1e4, 1e20], 0.25 - np.arange(1, 9) / 2, [-0.5]]
    )
    first = int(name == "digamma")
    for order in range(first, first + 3):
        function = dn.grad(lambda x, f=function: f(x).sum())
        ours = dn.jit(function, backend="numpy")(x)
        np.testing.assert_allclose(ours, special.polygamma(order, x), rtol=1e-11)

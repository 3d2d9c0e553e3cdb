"""The error of each generated function, in units of the last place, against higher precision."""

import math

import numpy as np
import pytest

import dunnock as dn


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def erf(x):
    return np.vectorize(math.erf)(x.astype(float)).astype(x.dtype)


# Ours, the reference, the largest argument in each precision, and the bound.
FUNCTIONS = {
    "exp": (dn.exp, np.exp, (86, 707), 2),
    "expm1": (dn.expm1, np.expm1, (86, 707), 3),
    "log": (dn.log, np.log, (1e38, 1e308), 3),
    "log1p": (dn.log1p, np.log1p, (1e38, 1e308), 4),
    "tanh": (dn.tanh, np.tanh, (1e38, 1e308), 4),
    "sigmoid": (dn.sigmoid, sigmoid, (86, 707), 4),
    "softplus": (dn.softplus, lambda x: np.logaddexp(x, 0), (86, 707), 5),
    "sin": (dn.sin, np.sin, (1e8, 1e8), 3),
    "cos": (dn.cos, np.cos, (1e8, 1e8), 3),
    "erf": (dn.erf, erf, (1e38, 1e308), 4),
    "floor": (dn.floor, np.floor, (1e38, 1e308), 0),
    "rint": (dn.rint, np.rint, (1e38, 1e308), 0),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_bound(name, dtype, vector_bits, rng):
    function, reference, limits, bound = FUNCTIONS[name]
    limit = limits[dtype == np.float64]
    sizes = np.exp(rng.uniform(math.log(1e-15), math.log(limit), 20_000))
    x = np.concatenate([sizes, -sizes, rng.uniform(-8, 8, 20_000), np.arange(-8, 8, 0.25)]).astype(
        dtype
    )
    with np.errstate(all="ignore"):
        exact = reference(x.astype(np.longdouble))
    finite = np.isfinite(exact)
    ours = dn.jit(function)(x)
    np.testing.assert_array_equal(ours[~finite], exact[~finite])
    spacing = np.spacing(np.abs(exact[finite]).astype(dtype))
    assert (np.abs(ours[finite] - exact[finite]) / spacing).max() <= bound


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_infinities_nan_and_extremes(name, dtype, vector_bits):
    function, reference, *_ = FUNCTIONS[name]
    huge = [np.finfo(dtype).max, np.finfo(dtype).min, 800, -800]
    x = np.array([np.inf, -np.inf, np.nan, 0.0, -0.0, -1, *huge], dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(dn.jit(function)(x), reference(x), rtol=1e-6)


def test_exp_reaches_the_largest_float():
    x = np.array([88.72, 88.73], np.float32)
    np.testing.assert_allclose(dn.jit(dn.exp)(x), [math.exp(x[0]), np.inf], rtol=1e-6)


def test_sine_stays_bounded_past_its_accurate_range():
    assert np.abs(dn.jit(dn.sin)(np.logspace(9, 300, 500))).max() <= 1

"""Functions and their gradients at the ends of their ranges, and integers at the ends of theirs."""

import math

import numpy as np
import pytest
from support import assert_identical

import dunnock as dn
from dunnock.ops import arithmetic

BACKENDS = ["numpy", "native", "cuda"]
FLOATS = [np.float32, np.float64]
erfc = np.vectorize(math.erfc)


# A function, its value and its derivative in float64, and the points.
TAILS = {
    "erfc": (dn.erfc, erfc, lambda x: -2 / math.sqrt(math.pi) * np.exp(-x * x), [-3, 0, 1, 4, 9]),
    "gelu": (
        dn.gelu,
        lambda x: x * erfc(-x / math.sqrt(2)) / 2,
        lambda x: erfc(-x / math.sqrt(2)) / 2 + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
        [-9, -6, 0.5, 7],
    ),
    "elu": (dn.elu, np.expm1, np.exp, [-60, -20, -1e-9]),
    "inverse power": (lambda x: x**-8, lambda x: x**-8, lambda x: -8 * x**-9, [1e-3, -1e-4, 1e4]),
    "real power": (lambda x: x**2.5, lambda x: x**2.5, lambda x: 2.5 * x**1.5, [1e-14, 3, 1e15]),
    "cosh": (dn.cosh, np.cosh, np.sinh, [1e-20, -1e-3, 88]),
    "norm": (
        lambda x: dn.norm(dn.stack([3 * x, 4 * x]), 0),
        lambda x: 5 * x,
        lambda x: 5 + 0 * x,
        [1e-30, 1, 1e30],
    ),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", TAILS)
def test_values_and_gradients_keep_their_relative_accuracy(name, dtype, backend):
    function, value, slope, points = TAILS[name]
    x = np.array(points, dtype)
    found = dn.jit(
        lambda x: (function(x), dn.grad(lambda x: function(x).sum())(x)), backend=backend
    )
    for ours, exact in zip(found(x), (value, slope), strict=True):
        np.testing.assert_allclose(ours, exact(x.astype(float)), rtol=128 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "end"), [(np.float32, 9.1), (np.float64, 26.4)])
def test_erfc_is_within_its_bound(dtype, end, vector_bits):
    x = np.linspace(-6, end, 20_001).astype(dtype)
    error = abs(dn.jit(dn.erfc)(x) / erfc(x.astype(float)) - 1) / np.finfo(dtype).eps
    assert (error <= 6 + x * x / 2).all()
    ends = dn.jit(dn.erfc)(np.array([-np.inf, 40, np.inf, np.nan], dtype))
    np.testing.assert_array_equal(ends, [2, 0, 0, np.nan])


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("dtype", FLOATS)
def test_sines_of_huge_angles(dtype, backend, rng):
    x = (
        np.exp(rng.uniform(10, np.log(np.finfo(dtype).max), 500)) * rng.choice([-1, 1], 500)
    ).astype(dtype)
    sines, cosines = dn.jit(lambda x: (dn.sin(x), dn.cos(x)), backend=backend)(x)
    exact = x.astype(float)
    np.testing.assert_allclose(
        [sines, cosines], [np.sin(exact), np.cos(exact)], rtol=0, atol=16 * np.finfo(dtype).eps
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_remainders_are_exact(dtype, backend, rng):
    sizes = [1.0, 0.1, 3.0, 1e17, 1e-20, 1e30, 0.0, np.inf, np.nan, *rng.uniform(0, 9, 6)]
    a, b = (x.astype(dtype) for x in np.meshgrid(*[[*sizes, *np.negative(sizes)]] * 2))
    found = dn.jit(lambda a, b: (a % b, a // b, arithmetic.fmod(a, b)), backend=backend)(a, b)
    with np.errstate(all="ignore"):
        assert_identical(found, (a % b, a // b, np.fmod(a, b)))


def total(x):
    return dn.sum_steps(dn.as_sequences(x))


IDS = np.array([1, 0, 1])
# Each as we write it, and as NumPy does.
INTEGERS = {
    "matmul": (lambda x: x @ x.T, lambda x: x @ x.T),
    "einsum": (lambda x: dn.einsum("ij,ik->j", x, x), lambda x: np.einsum("ij,ik->j", x, x)),
    "tensordot": (lambda x: dn.tensordot(x, x), lambda x: np.tensordot(x, x)),
    "segments": (
        lambda x: dn.segment_sum(x, IDS, 2),
        lambda x: np.stack([x[n == IDS].sum(0) for n in (0, 1)]),
    ),
    "sum over time": (total, lambda x: x.sum(1)),
    "max over time": (lambda x: dn.max_steps(dn.as_sequences(x)), lambda x: x.max(1)),
    "rounding": (lambda x: [dn.floor(x), dn.ceil(x), dn.round(x)], lambda x: [x, x, x]),
    "relu": (dn.relu, lambda x: np.maximum(x, 0)),
    "fixed power": (lambda x: x**67, lambda x: x**67),
    "power": (lambda x: x ** (x % 100), lambda x: x ** (x % 100)),
    "hundreds": (
        lambda x: dn.round(x // 2, -2),
        lambda x: np.array([[round(int(n), -2) for n in row] for row in x // 2], x.dtype),
    ),
    "fmod": (lambda x: arithmetic.fmod(x, -7), lambda x: np.fmod(x, -7)),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_are_exact_and_wrap_as_numpys_do(dtype, backend):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([[high, high - 2, 500], [low, low + 1, -700], [high // 3, 2**24 + 1, 7]], dtype)
    found = dn.jit(lambda x: {n: f(x) for n, (f, _) in INTEGERS.items()}, backend=backend)(x)
    for name, (_, expected) in INTEGERS.items():
        np.testing.assert_array_equal(found[name], expected(x), name, strict=True)


def test_a_negative_power_of_an_integer_is_refused():
    with pytest.raises(ValueError, match="negative power -1: make the base a float"):
        dn.jit(dn.power)(np.array([2, 2]), np.array([1, -1]))


def test_another_float_type_leaves_the_work_on_ids_alone(tmp_path):
    def net(ids, x):
        halves = ids.astype("float64") / 2
        return dn.floor(halves).astype("int64"), halves * 0 + x

    inputs = {"ids": dn.Input((), dtype="int64"), "x": dn.Input(())}
    dn.Model(net, inputs, dtype="float64").save(tmp_path / "m.safetensors")
    ids = np.array([2**26 + 2, 123_456_789])
    halves, y = dn.load(tmp_path / "m.safetensors", dtype="float32").predict({"ids": ids, "x": ids})
    assert_identical((halves, y), (ids // 2, ids.astype("float32")))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_to_float16(dtype, backend, rng):
    ties = np.arange(1, 4000, 2) * 2.0 ** rng.integers(-26, 5, 2000)
    x = np.concatenate(
        [ties, -np.exp(rng.uniform(-20, 12, 2000)), [65519.9, 65520, np.inf, np.nan]]
    )
    x = x.astype(dtype)
    with np.errstate(over="ignore"):
        expected = x.astype("float16").astype(dtype)
    rounded = dn.jit(lambda x: arithmetic.apply("round_to_float16", x), backend=backend)
    assert_identical(rounded(x), expected)


def test_a_causal_convolution_never_lets_a_later_step_reach_back(rng):
    model = dn.Model(dn.nn.Conv1d(128, 3, padding="causal"), dn.Input((64, 128)))
    x = rng.standard_normal((1, 64, 128))
    spoiled = np.where(np.arange(64)[:, None] < 31, x, np.nan)
    assert_identical(model.predict(spoiled)[:, :31], model.predict(x)[:, :31])


@pytest.mark.parametrize("backend", BACKENDS)
def test_causal_attention_never_lets_a_later_value_reach_back(backend, rng):
    q, k, v = rng.standard_normal((3, 1, 20, 2, 4))
    attend = dn.jit(lambda *operands: dn.attention(*operands, causal=True), backend=backend)
    spoiled = attend(q, k, np.where(np.arange(20)[:, None, None] == 13, np.inf, v))
    assert_identical(spoiled[:, :13], attend(q, k, v)[:, :13])
    assert np.isnan(spoiled[:, 13:]).all()

"""Every op: generated code against the evaluator, the evaluator against NumPy, and derivatives
against finite differences."""

import numpy as np
import pytest
from gpus import assert_matches_on_gpu
from support import assert_close, assert_derivatives, assert_matches_oracle, with_derivatives

import dunnock as dn
from dunnock.ops import elementwise
from dunnock.ops.reductions import Max
from dunnock.ops.windows import Windows

IDS = np.array([[2, 0, 2], [-1, 4, 1]])
COLUMNS = np.array([[3, 3, 0, 18]] * 7)

# Each is written once, for a namespace `m` that is dunnock or NumPy.
LIKE_NUMPY = {
    "arithmetic": (lambda m, a, b: (a + b) * a - b / (2 + a * a) - (-a), (7, 19), (19,)),
    "broadcast both": (lambda m, a, b: a * b, (5, 1, 33), (3, 1)),
    "scalars": (lambda m, a, b: a * b + 1, (), ()),
    "extremes": (lambda m, a, b: m.maximum(a, b) + 2 * m.minimum(a, 0.1), (3, 17), (3, 17)),
    "clip": (lambda m, a: m.clip(a, -0.5, 0.7) * a + abs(a) * m.sign(a), (67,)),
    "rounding": (lambda m, a: a * (m.floor(3 * a) + m.ceil(a) + m.rint(a)) + a % 0.7, (41,)),
    "exponentials": (lambda m, a: m.exp(a) + m.expm1(a) + m.tanh(a), (3, 11)),
    "logarithms": (lambda m, a: m.log(1 + a * a) + m.log1p(a * a) + m.sqrt(2 + a * a), (35,)),
    "trigonometry": (lambda m, a: m.sin(3 * a) + m.cos(a) + m.tan(a / 4), (2, 9)),
    "whole powers": (lambda m, a: a**3 + (2 + a * a) ** -2 + a**0, (13,)),
    "real powers": (lambda m, a, b: (1 + a * a) ** b + 2**a + (1 + b * b) ** -0.5, (13,), (13,)),
    "logaddexp": (lambda m, a, b: m.logaddexp(a, b), (4, 5), (5,)),
    "where": (
        lambda m, a, b: m.where((a > 0) & ~(b >= 0.3) | (a == b), a * b, 2 - a),
        (6, 9),
        (9,),
    ),
    "sum of all": (lambda m, a: a.sum() / 50, (3, 5, 701)),
    "sum of rows": (lambda m, a: a.sum(-1) / 9, (5, 71)),
    "sum of columns": (lambda m, a: a.sum(0, keepdims=True) / 9, (301, 45)),
    "sum of outer axes": (lambda m, a: m.sum(a, (0, 2)) + a.mean(), (3, 5, 7)),
    "sums both ways": (lambda m, a: a.sum(0) * a.sum(1, keepdims=True), (5, 6)),
    "maximum": (lambda m, a: a.max(1, keepdims=True) - a.min(0) + a.max(), (9, 37)),
    "variance": (lambda m, a: a.var(0) + a.std(1, ddof=1, keepdims=True), (9, 10)),
    "cumsum": (lambda m, a: m.cumsum(a, axis=1), (2, 11, 3)),
    "transpose": (lambda m, a: a.transpose(2, 0, 1) * m.moveaxis(a, 2, 0), (3, 18, 5)),
    "reshape of a transpose": (lambda m, a: m.swapaxes(a, 0, 1).reshape(-1, 3) ** 2, (3, 4, 5)),
    "slices": (lambda m, a: a[1:, ::-1][..., 2:9:3] * a[-1, None, :, 10:1:-3], (4, 5, 11)),
    "split": (lambda m, a: (lambda p, q, r: p * m.tanh(q) + r)(*m.split(a, 3, axis=1)), (5, 27)),
    "concatenate": (lambda m, a, b: m.concatenate([a, m.exp(b), a, a * 2], -1), (3, 5), (3, 12)),
    "stack": (lambda m, a, b: m.stack([a * b, b, a], 1).reshape(4, -1), (4, 3), (4, 3)),
    "pad": (lambda m, a: m.pad(a * a, [(0, 1), (2, 3)]) + 1, (3, 7)),
    "repeat and flip": (lambda m, a: m.repeat(m.flip(a), 3, axis=1), (2, 5)),
    "take": (lambda m, a: a[IDS] * m.take(a, IDS[0, :1], axis=1)[:3], (5, 19)),
    "flat": (lambda m, a: m.take(a, IDS) + m.expand_dims(m.cumsum(a)[3:6], (0, -2)), (2, 4)),
    "take columns": (lambda m, a: a[:, IDS], (3, 5)),
    "take pairs": (lambda m, a: a[np.arange(3), IDS[0]], (3, 5, 2)),
    "take along an axis": (lambda m, a: m.take_along_axis(a, COLUMNS, axis=1), (7, 19)),
    "matrices": (lambda m, a, b: a @ b / 6, (25, 37), (37, 50)),
    "transposed matrices": (lambda m, a, b: a.T @ b.T / 4, (19, 13), (35, 19)),
    "a long sum": (lambda m, a, b: m.tanh(a @ b / 30), (3, 777), (777, 9)),
    "a long transposed sum": (lambda m, a, b: a @ b.T / 30, (2, 601), (19, 601)),
    "one row": (lambda m, a, b: a @ b / 5, (23,), (23, 100)),
    "one column": (lambda m, a, b: a @ b, (9, 23), (23,)),
    "dot": (lambda m, a, b: m.dot(a, b) + m.outer(a, b), (23,), (23,)),
    "stacked matrices": (lambda m, a, b: a @ b, (2, 1, 5, 7), (3, 7, 9)),
    "einsum": (lambda m, a, b: m.einsum("abc,dcb->da", a, b) / 3, (9, 4, 5), (2, 5, 4)),
    "einsum by channel": (lambda m, a, b: m.einsum("nkc,kc->nc", a, b), (3, 4, 17), (4, 17)),
    "inverse trigonometry": (
        lambda m, a, b: m.atan2(a, b) + m.arctan(3 * a) + m.asin(m.tanh(a)) * m.arccos(m.tanh(b)),
        (37,),
        (37,),
    ),
    "hyperbolic": (
        lambda m, a: (
            m.sinh(a) + m.cosh(a) * m.asinh(a) + m.acosh(2 + a * a) + m.atanh(m.sin(a) / 2)
        ),
        (21,),
    ),
    "other bases": (lambda m, a: m.log2(a * a + 0.1) + m.log10(m.hypot(a, 2 * a + 1)), (21,)),
    "signs and digits": (
        lambda m, a: m.copysign(a, a[::-1]) * m.trunc(3 * a) + m.round(a, 1) * m.pow(a, 2),
        (21,),
    ),
    "products": (
        lambda m, a: m.prod(a, axis=(0, 2)) + m.cumulative_prod(a, axis=1)[0, :, 0],
        (2, 5, 3),
    ),
    "differences": (
        lambda m, a: (
            m.diff(a, n=2, prepend=1.0) * m.cumulative_sum(a, axis=1, include_initial=True)[:, 2:]
        ),
        (3, 6),
    ),
    "sort": (lambda m, a: m.sort(a) * m.sort(a, axis=0) + m.argsort(a), (3, 11)),
    "searching": (
        lambda m, a, b: (
            b * m.searchsorted(m.sort(a), b)
            + m.isin(m.floor(b), m.floor(a[:2]))
            + m.count_nonzero(a > 0)
        ),
        (6,),
        (2, 5),
    ),
    "roll and tile": (
        lambda m, a: m.tile(m.roll(a, (1, -7), (0, 1)) * m.roll(a, 2), (2, 1, 3)),
        (3, 5),
    ),
    "triangles": (
        lambda m, a: m.tril(a, -1) * 2 + m.triu(m.matrix_transpose(a), 1).mT + m.eye(3, 4, k=1),
        (2, 3, 4),
    ),
    "grids": (
        lambda m, a, b: m.concat([*m.meshgrid(a, b), m.linspace(a, 2 * a, 5)], axis=None),
        (3,),
        (4,),
    ),
    "unstack": (
        lambda m, a: m.repeat(
            m.unstack(m.moveaxis(a, (0, 1), (2, 0)), axis=1)[1], [2, 0, 1], axis=0
        ),
        (2, 3, 4),
    ),
    "mirrors": (
        lambda m, a: (
            m.pad(a, [(1, 2), (5, 0)], mode="reflect") * m.pad(a, [(3, 0), (1, 4)], mode="wrap")
        ),
        (3, 4),
    ),
    "tensordot": (
        lambda m, a, b: m.tensordot(a, b, ([0, 2], [1, 0])) + m.vecdot(a, a[0]).sum(),
        (2, 3, 4),
        (4, 2, 5),
    ),
    "einsum of any rank": (
        lambda m, a, b: m.einsum("...ij,j...k->k...i", a, b),
        (2, 1, 3, 4),
        (4, 5, 6),
    ),
    "empty": (lambda m, a, b: (a @ b).sum(0) + m.exp(a).sum() + b.sum(0), (3, 0), (0, 5)),
}

OURS_ALONE = {
    "relu": (lambda m, a: m.relu(a) * m.leaky_relu(a, slope=0.2) + m.elu(a), (3, 21)),
    "gelu": (lambda m, a: m.gelu(2 * a) + m.gelu(a, approximate=True) + m.erf(a), (45,)),
    "sigmoids": (lambda m, a: m.sigmoid(a) + m.silu(a) + m.softplus(3 * a), (45,)),
    "softmax": (lambda m, a: m.softmax(a) + m.log_softmax(a, 0) + m.logsumexp(a), (7, 10)),
    "windows": (lambda m, a: Windows(1, (2, 3), (2, 1), (1, 2))(a) ** 2, (2, 7, 8, 3)),
    "first maximum": (lambda m, a: Max((1, 2), first=True)(a), (3, 2, 3, 9)),
    "top k": (lambda m, a: m.top_k(a, 2)[0] * m.top_k(a, 9)[0][:, -2:], (3, 10)),
    "segments": (lambda m, a: m.segment_sum(a, IDS % 3, 4) ** 2, (2, 3, 5)),
    "norms": (lambda m, a: m.norm(a, 1) + m.norm(a, 1, ord=3) * m.norm(a, ord=np.inf), (3, 7)),
    "one hot": (lambda m, a: m.one_hot(a.argmax(-1), 9) * a, (4, 9)),
}
CASES = LIKE_NUMPY | OURS_ALONE


def case(name, rng, dtype="float64"):
    function, *shapes = CASES[name]
    arguments = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    return (lambda *tensors: function(dn, *tensors)), arguments


def with_gradient(function):
    def both(*tensors):
        return function(*tensors), dn.grad(lambda each: (function(*each) ** 2).sum())(tensors)

    return both


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_evaluator_agrees_with_numpy(name, rng):
    function, arguments = case(name, rng)
    assert_close(dn.jit(function, backend="numpy")(*arguments), CASES[name][0](np, *arguments))


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name, rng):
    function, arguments = case(name, rng)
    assert_derivatives(function, *arguments)


@pytest.mark.parametrize(
    ("dtype", "vector_bits"),
    [("float32", 128), ("float32", 256), ("float32", 512), ("float64", 128)]
    + [pytest.param("float64", bits, marks=pytest.mark.slow) for bits in (256, 512)],
    indirect=["vector_bits"],
)
@pytest.mark.parametrize("name", CASES)
def test_generated_code(name, dtype, vector_bits, rng):
    function, arguments = case(name, rng, dtype)
    assert_matches_oracle(with_gradient(function), *arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_generated_code_for_a_gpu(name, dtype, rng):
    function, arguments = case(name, rng, dtype)
    assert_matches_on_gpu(with_gradient(function), *arguments)


@pytest.mark.parametrize("name", ["matrices", "softmax", "windows", "take", "split"])
@pytest.mark.parametrize(
    "check", [assert_matches_oracle, pytest.param(assert_matches_on_gpu, marks=pytest.mark.gpu)]
)
def test_generated_second_derivatives(name, check, rng):
    function, arguments = case(name, rng)
    check(with_derivatives(function), arguments, case(name, rng)[1])


@pytest.mark.parametrize("wrong", ["slope", "curvature"])
def test_the_checker_notices_a_slightly_wrong_rule(wrong, monkeypatch, rng):
    def slope(d, y, x):
        return d * y * 1.0001 if wrong == "slope" else d * dn.stop_gradient(y)

    monkeypatch.setitem(elementwise.DEFINITIONS, "exp", elementwise.Definition(np.exp, (slope,)))
    with pytest.raises(AssertionError):
        assert_derivatives(dn.exp, rng.standard_normal(5))


def test_integers_and_booleans(vector_bits):
    a = np.array([7, -7, 7, -7, 5, -(2**31), 0, 2**31 - 1, 3], np.int32)
    b = np.array([2, 2, -2, -2, 0, -1, 3, 7, 3], np.int32)

    def function(a, b):
        signs = dn.stack([a < b, a >= b, a != b])
        return a // b, a % 5, abs(b), dn.maximum(a, b), signs, signs.sum(0), dn.any(signs, 1), a / 2

    assert_matches_oracle(function, a, b)
    assert_matches_oracle(function, a.astype(np.int64), b)
    np.testing.assert_array_equal(dn.jit(function)(a, b)[0][:4], [3, -4, -4, 3])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "float32"])
def test_casts_saturate(dtype, vector_bits):
    x = np.array([0.0, -0.9, 1.5, -2.5, 300, 1e30, -1e30, np.inf, np.nan])
    assert_matches_oracle(lambda x: (x.astype(dtype), x.astype(dtype).astype("float64")), x)


def test_maxima_pass_nan_on(vector_bits):
    x = np.arange(40, dtype=np.float32).reshape(2, 20)
    x[0, 11] = np.nan

    def function(x):
        return x.max(1), x.max(0), dn.relu(x), dn.maximum(1, x), dn.minimum(x, 1), x.argmax(1)

    results = dn.jit(function)(x)
    assert [np.isnan(result).sum() for result in results[:5]] == [1] * 5
    assert results[5].tolist() == [11, 19]


def test_large_remainders_and_sums_of_bytes():
    a, b = np.float32([1e9, 1, -7.5]), np.float32([2 * np.pi, np.inf, 2])
    assert_close(dn.jit(dn.remainder)(a, b), a % b)
    assert dn.jit(dn.sum)(np.full(9_000_000, 255, np.uint8)) == 2_295_000_000


def test_ties_share_the_gradient():
    x = np.array([1.0, 3, 3, 0])
    assert dn.grad(lambda x: x.max())(x).tolist() == [0, 0.5, 0.5, 0]
    assert dn.grad(lambda x: Max((0,), first=True)(x).sum())(x).tolist() == [0, 1, 0, 0]
    assert dn.grad(lambda x: dn.relu(x).sum())(x).tolist() == [1, 1, 1, 0]


def test_powers_of_zero_and_of_negative_numbers():
    base = np.array([0.0, 0, 0, -2, -2, -2, 3])
    exponent = np.array([0.0, 2.5, -1, 3, 2, 0.5, 0])
    with np.errstate(all="ignore"):
        assert_close(dn.jit(dn.power)(base, exponent), base**exponent)
    assert dn.grad(lambda x: (x ** np.arange(4)).sum())(0.0) == 1
    assert dn.grad(dn.grad(dn.power))(0.0, 2.0) == 2
    assert dn.grad(lambda x: (x**2.5).sum())(np.zeros(2)).tolist() == [0, 0]


@pytest.mark.parametrize("threads", [2, 3])
def test_large_fixed_work_is_split_across_threads(threads, rng):
    a, b = rng.standard_normal((1001, 130)), rng.standard_normal((130, 77))
    dn.set_threads(threads)
    assert_matches_oracle(lambda a, b: (dn.tanh(a @ b), dn.exp(a), dn.exp(a).sum(1), a.T @ a), a, b)


def test_a_float32_sum_over_a_million_rows():
    x = np.full((1_000_000, 3), 0.1, np.float32)
    sums = dn.jit(lambda x: (x.sum(0), x.sum() / 3, (x.T @ x)[0] * 10))(x)
    for total in sums:
        np.testing.assert_allclose(total, 1e5, rtol=2e-4)

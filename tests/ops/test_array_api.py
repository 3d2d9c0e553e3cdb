"""The composed functions at their edges, against NumPy. test_ops.py has their derivatives."""

import numpy as np
import pytest
from support import assert_close, assert_identical

import dunnock as dn

EDGES = [0.0, 1e-20, 1e-4, 0.3, 0.42, 0.999, 1, 1.0001, 2.5, 8, 89, 1000, 1e10, 1e30, np.inf]
EDGES = np.array([*EDGES, *np.negative(EDGES), np.nan])
UNARY = "asin acos atan asinh acosh atanh sinh cosh log2 log10 trunc round isinf signbit".split()  # noqa: SIM905
BINARY = ["atan2", "hypot", "copysign", "nextafter"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_edges(dtype):
    x = EDGES.astype(dtype)

    def every(m, x):
        pairs = {name: getattr(m, name)(x[:, None], x) for name in BINARY}
        return {name: getattr(m, name)(x) for name in UNARY} | pairs

    ours, info = dn.jit(lambda x: every(dn, x))(x), np.finfo(dtype)
    with np.errstate(all="ignore"):
        expected = every(np, x)
    for name, values in expected.items():
        exact = name in ("nextafter", "copysign", "trunc", "round")
        relative = 0 if exact else 6 * info.eps
        np.testing.assert_allclose(
            ours[name], values, relative, info.tiny, err_msg=name, strict=True
        )


def test_a_power_of_the_base_has_a_whole_logarithm():
    n = np.arange(-30.0, 30)
    twos, tens = 2**n, np.array([float(f"1e{each:.0f}") for each in n])
    for dtype in ("float32", "float64"):
        found = dn.jit(lambda a, b: (dn.log2(a), dn.log10(b)))(
            twos.astype(dtype), tens.astype(dtype)
        )
        assert_identical(found, [n.astype(dtype)] * 2)


def test_gradients_at_zero():
    def total(x):
        return (dn.asinh(x) + dn.atan(x) + dn.asin(x) + dn.hypot(x, x)).sum() + dn.norm(x)

    assert_close(dn.grad(total)(np.zeros(2)), np.full(2, 3.0))
    assert dn.grad(dn.prod)(np.array([2.0, 0, 3])).tolist() == [0, 6, 0]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_bits(dtype):
    info = np.iinfo(dtype)
    x = np.array([0, 1, 2, 77, info.max, info.max - 5, info.min, info.min + 3], dtype)
    places = np.array([0, 1, 5, info.bits - 2, info.bits - 1, info.bits, 99], dtype)

    def every(x, places):
        a = x[:, None]
        return a & x, a | x, a ^ x, ~x, x & 12, a << places, a >> places

    assert_identical(dn.jit(every)(x, places), every(x, places))


@pytest.mark.parametrize("count", [0, 1, 2, 13, 100])
def test_ties_keep_their_order_and_nan_is_largest(count, rng):
    x = rng.choice([np.nan, -np.inf, np.inf, 0, 1, 2], (3, count))
    ranks = np.nan_to_num(x, nan=9, posinf=8, neginf=-8)
    up, down = np.argsort(ranks, stable=True), np.argsort(-ranks, stable=True)
    few = min(count, 3)
    found = dn.jit(lambda x: (dn.argsort(x), dn.argsort(x, descending=True), dn.top_k(x, few)[1]))(
        x
    )
    assert_close(found, (up, down, down[:, :few]))
    for side in ("left", "right"):
        table = np.sort(x[0])
        assert_close(dn.jit(dn.searchsorted)(table, x, side), np.searchsorted(table, x, side))


def test_segments_of_a_batch(rng):
    x, ids = rng.integers(0, 99, (9, 2)), rng.integers(0, 4, 9)
    inputs = {"x": dn.Input(2, dtype="int64"), "ids": dn.Input((), dtype="int32")}
    model = dn.Model(lambda x, ids: dn.segment_sum(x, ids, 4), inputs)
    expected = np.stack([x[ids == each].sum(0) for each in range(4)])
    assert_identical(model.predict({"x": x, "ids": ids}), expected)
    with pytest.raises(
        ValueError, match="segment 4 is not a whole number from 0 to 3, in sample 0"
    ):
        model.predict({"x": x, "ids": ids * 0 + 4})


def test_questions_about_types():
    x = dn.zeros(2, "int32")
    assert dn.result_type(x, "float64", 1) == "float64" and dn.can_cast(x, "int64")
    assert dn.isdtype(x.dtype, ("real floating", "int32")) and not dn.isdtype("bool", "numeric")
    assert dn.iinfo(x).bits == dn.finfo(dn.astype(x, "float32")).bits == 32


def test_numpys_norm_takes_its_order_first(rng):
    x = rng.standard_normal((3, 4))

    def norms(x):
        return np.linalg.norm(x[0], 1), np.linalg.norm(x, 3, 1), np.linalg.norm(x, "fro")

    np.testing.assert_allclose(*(np.hstack(f(x)) for f in (dn.jit(norms), norms)))
    with pytest.raises(ValueError, match="ord=2 over 2 axes"):
        dn.jit(lambda x: np.linalg.norm(x, 2))(x)


def test_arithmetic_on_positions_does_not_wrap():
    def large(x):
        return dn.stack([dn.argsort(x), dn.top_k(x, 3)[1], dn.searchsorted(dn.sort(x), x)]) * 2**30

    assert (dn.jit(large)(np.array([5.0, 1, 3])) >> 30).tolist() == [
        [1, 2, 0],
        [0, 2, 1],
        [2, 0, 1],
    ]

"""Every function at the edges of its types: NumPy's values, and PyTorch's gradients."""

import functools
import itertools

import numpy as np
import pytest
from support import peer

import dunnock as dn
from dunnock import nn


def edges(dtype):
    if dtype.startswith("int"):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([low, low + 1, -7, -1, 0, 1, 2, 3, 46341, high - 1, high], dtype)
    sizes = [0, 1e-30, 0.5, 1, 2, 3, 2.5, 1e30, np.inf]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def pairs(values):
    return np.array(list(itertools.product(values, repeat=2)), values.dtype).T.copy()


def called(name, *extra, **options):
    return lambda m, *x: getattr(m, name)(*x, *extra, **options)


def family(names, arguments, dtypes, *extra, **options):
    return {name: (called(name, *extra, **options), arguments, dtypes) for name in names.split()}


def one(dtype):
    return [edges(dtype)]


def two(dtype):
    return list(pairs(edges(dtype)))


def rows(dtype):
    return [pairs(edges(dtype)).T]


def moderate(dtype):
    """Without the values whose squares or periods are past the type."""
    return [x[~((abs(x) > 1e20) & np.isfinite(x)).reshape(len(x), -1).any(1)] for x in rows(dtype)]


def empty(dtype):
    return [np.zeros((3, 0), dtype)]


FLOATS, INTEGERS = ("float32", "float64"), ("int32", "int64")
ALL = FLOATS + INTEGERS
# The function of a namespace `m`, what makes its arguments, and their types.
VALUES = {
    **family("negative abs sign floor ceil rint square isfinite isnan logical_not", one, ALL),
    **family("sqrt reciprocal exp expm1 log log1p tanh", one, FLOATS),
    **family("isinf trunc round log2 log10", one, FLOATS),
    **family("sinh cosh asinh acosh atanh atan asin acos", one, FLOATS),
    **family("hypot atan2 copysign", two, FLOATS),
    **family("bitwise_and bitwise_or bitwise_xor", two, INTEGERS),
    **family("prod cumprod sort", rows, ALL, 1),
    **family("sin cos tan", moderate, FLOATS),
    **family("add subtract multiply divide maximum minimum floor_divide", two, ALL),
    **family("equal not_equal less less_equal greater greater_equal", two, ALL),
    **family("logical_and logical_or logaddexp", two, ALL),
    **family("remainder", two, ("float32", *INTEGERS)),
    **family("power", two, FLOATS),
    **family("sum mean max min argmax argmin any all cumsum", rows, ALL, 1),
    **family("var std", moderate, FLOATS, 1),
    "clip": (lambda m, a, b: m.clip(a, b, 2), two, ALL),
    "real power": (lambda m, a: m.power(a, 2.5) + 0 * m.power(abs(a) + 1, -0.3), one, FLOATS),
    "no freedom": (lambda m, a: m.var(a, 1, ddof=3), moderate, FLOATS),
    "empty sums": (lambda m, a: m.stack([m.sum(a, 1), m.mean(a, 1), m.std(a, 1)]), empty, ALL),
    "empty logic": (lambda m, a: m.stack([m.any(a, 1), m.all(a, 1)]), empty, ALL),
    "empty rest": (
        lambda m, a: m.max(a, 0) + m.cumsum(a, 1)[:, 1:] + a[:, ::-1][:, :0],
        empty,
        ALL,
    ),
    "captured int64": (lambda m, a: a * np.array([100_000]), one, INTEGERS),
    "captured int32": (lambda m, a: a * np.int32(3) + 2, one, INTEGERS),
    "a table": (lambda m, a: m.asarray([5, 2**30])[(a > 0) * 1] * 8, one, INTEGERS),
    "positions": (lambda m, a: (m.arange(59_999, 60_001)[:, None] + (a > 0)) ** 2, one, INTEGERS),
    "a position": (lambda m, a: m.argmax(a, 1) * 2**30 * 4, rows, ALL),
    "a count": (
        lambda m, a: (a > 0).sum(1) * 2**30 + m.where(a[:, 0] > 0, 2**30, 1) * 4,
        rows,
        ALL,
    ),
    "masks": (lambda m, a: (1 - (a > 0)) * 0.5 + ((a < 0) * 2**20 * 2**20) / 4, one, FLOATS),
    "a huge number": (lambda m, a: a + 10**25, one, FLOATS),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize("dtype", ALL)
def test_values_are_numpys(dtype, backend):
    cases = {
        name: (f, make(dtype)) for name, (f, make, dtypes) in VALUES.items() if dtype in dtypes
    }

    def every(arguments):
        return {name: cases[name][0](dn, *each) for name, each in arguments.items()}

    found = dn.jit(every, backend=backend)({name: tuple(x) for name, (_, x) in cases.items()})
    for name, (function, arguments) in cases.items():
        ours, theirs = found[name], function(np, *arguments)
        assert ours.shape == theirs.shape, name
        if ours.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs, name, strict=True)
        else:  # Denormal numbers count as zero, and a power has the error of its logarithm.
            relative = np.finfo(ours.dtype).eps * (1000 if "power" in name else 16)
            np.testing.assert_allclose(
                ours, theirs, relative, np.finfo(ours.dtype).tiny, True, name
            )


SIZES = np.array([0, 1e-12, 0.5, 1, 3, 50, 1e12])
SIGNED = np.concatenate([SIZES, -SIZES[1:]])
LEVEL = np.array([[2, 2, 2], [0, 0, 0], [1, 2, 4], [1e-12, 0, 0], [1e12, 1e11, -1e12], [5, 5, 1]])
# The function of dunnock or torch, and its arguments.
GRADIENTS = {
    **{name: (called(name), SIGNED) for name in ["abs", "sign", "square", "tanh", "sigmoid"]},
    **{name: (called(name), SIGNED) for name in ["erf", "exp", "expm1", "reciprocal", "floor"]},
    **{name: (called(name), SIZES) for name in ["sqrt", "log", "log1p"]},
    **{name: (called(name), *pairs(SIGNED)) for name in ["maximum", "minimum", "logaddexp"]},
    **{name: (called(name, 1), LEVEL) for name in ["mean", "logsumexp", "cumsum"]},
    "divide": (called("divide"), *pairs(SIGNED[1:])),
    "remainder": (called("remainder"), *pairs(np.array([0.5, -3, 50, 7.25]))),
    "remainder of 0": (lambda m, a: a % 3, SIZES[:3]),
    "clip": (lambda m, a: m.clip(a, -0.75, 2), SIGNED),
    "std": (lambda m, a: a.std(1, ddof=1) if m is dn else a.std(1), LEVEL),
    "std of one": (lambda m, a: a.std(1) if m is dn else a.std(1, correction=0), LEVEL[:, :1]),
    "softmax": (lambda m, a: m.softmax(a, 1)[:, 0] + m.log_softmax(a, 1)[:, 1], LEVEL),
    "fixed powers": (lambda m, a: m.stack([a**0, a**1, a**2, a**1.5, a**2.5]), SIZES),
    "powers": (lambda m, a, b: a**b, *np.meshgrid(SIZES, [0, 1, 1.5, 2, 3])),
    "negative bases": (lambda m, a: a ** m.asarray([[-2], [1], [3]]), -SIZES[1:]),
    "an infinite logit": (called("logaddexp"), np.array([-np.inf, 3, np.inf]), np.ones(3)),
}


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients_are_pytorchs(dtype):
    torch = peer("torch")
    arguments = {name: tuple(x.astype(dtype) for x in case[1:]) for name, case in GRADIENTS.items()}
    found = dn.grad(lambda x: sum(GRADIENTS[name][0](dn, *x[name]).sum() for name in x))(arguments)
    for name, given in arguments.items():
        leaves = [torch.tensor(x, requires_grad=True) for x in given]
        GRADIENTS[name][0](torch, *leaves).sum().backward()
        for ours, leaf in zip(found[name], leaves, strict=True):
            tolerance = 200 * np.finfo(dtype).eps
            np.testing.assert_allclose(ours, leaf.grad, tolerance, tolerance / 50, err_msg=name)


@pytest.mark.parametrize("dtype", FLOATS)
def test_whole_powers_are_exact(dtype):
    base, exponent = np.meshgrid(np.arange(-9, 10), np.arange(8))
    twos = np.arange(np.finfo(dtype).minexp + 1, np.finfo(dtype).maxexp - 1).astype(dtype)
    found = dn.jit(lambda a, b, k: (a**b, 2**k))(base.astype(dtype), exponent, twos)
    np.testing.assert_array_equal(found[0], base**exponent)
    np.testing.assert_array_equal(found[1], 2**twos)
    assert dn.jit(lambda n: n**-2)(np.int32([100_000, 2])).tolist() == [1e-10, 0.25]


def test_a_models_integer_outputs_keep_their_types(tmp_path):
    def net(x):
        best = x.argmax(-1)
        narrow = best, best + 1, dn.cumsum(x > 0, 1), (x > 0).sum(1), dn.where(x > 0, 1, 0)
        narrow += dn.where(best > 0, best, dn.zeros_like(best)), dn.asarray([7, 8, 9])[best]
        return (
            narrow,
            (best.astype("int64"), (best * 2**30 * 4).astype("int64")),
            best * 2**30 * 4.0,
        )

    dn.Model(net, dn.Input(3)).save(tmp_path / "m.safetensors")
    narrow, wide, floats = dn.load(tmp_path / "m.safetensors").predict([[0, 1, 2]])
    assert {x.dtype.name for x in narrow} == {"int32"} and {x.dtype.name for x in wide} == {"int64"}
    assert wide[1] == floats == 2**33
    with pytest.raises(ValueError, match=r"2147483648 doesn't fit int32.*sample 1"):
        dn.Model(lambda x: x.argmax(-1) * 2**30, dn.Input(3)).predict([[0, 1, 0], [0, 1, 2]])


def test_a_scan_can_carry_positions_in_int32():
    def greedy(x):
        start = dn.zeros((x.shape[0].samples,), "int32")
        return dn.scan(lambda n, step: (n + step.argmax(-1), n), start, x)[0]

    found = dn.jit(greedy)(dn.Ragged([np.eye(3), np.eye(3)[:2]]))
    assert found.tolist() == [3, 1] and found.dtype == "int32"


def test_a_distant_step_reads_zeros():
    read = dn.jit(lambda x: dn.take_steps(x, dn.lengths(x) * 0 + 2**32))
    assert read(dn.Ragged([np.ones(5)])) == 0


@pytest.mark.parametrize(
    "function, error, message",
    [
        (lambda x, n: x[True], ValueError, "A mask can't"),
        (lambda x, n: x[0, False], ValueError, "A mask can't"),
        (lambda x, n: x[:, :0].max(1), ValueError, "empty axis"),
        (lambda x, n: dn.argmin(x[:, :0], 1), ValueError, "empty axis"),
        (lambda x, n: n + np.uint64(2**63), ValueError, "doesn't fit int64"),
        (lambda x, n: x + np.ma.masked_equal([1, 2], 2), ValueError, "masked"),
        (lambda x, n: x.sum(n), TypeError, "can't be an axis.*argument"),
        (lambda x, n: dn.softmax(x, n), TypeError, "can't be an axis.*argument"),
        (lambda x, n: dn.concatenate([x, x], n), TypeError, "can't be an axis.*argument"),
        (lambda x, n: x.reshape(n, -1), TypeError, "a size.*argument"),
        (lambda x, n: dn.split(x, n), TypeError, "a count.*argument"),
        (lambda x, n: x[:n], TypeError, "a slice's.*argument"),
        (lambda x, n: sum(x for _ in range(n)), TypeError, "a count.*argument"),
        (lambda x, n: x.sum(0, keepdims=n), TypeError, "argument"),
    ],
)
def test_what_has_no_value_is_refused(function, error, message):
    with pytest.raises(error, match=message):
        dn.jit(function)(np.ones((2, 2)), 1)
    assert dn.jit(functools.partial(dn.sum, axis=0))(np.ones((2, 2))).tolist() == [2, 2]


def test_masked_values_are_refused_at_any_depth():
    hidden, clear = np.ma.masked_equal([1.0, -9], -9), np.ma.array([2.0, 3])
    model = dn.Model(nn.Flatten(), dn.Input((1, 2)))
    for x in ([[clear], [hidden]], ([[1, np.ma.masked]],)):
        with pytest.raises(ValueError, match="masked"):
            model.predict(x)
    with pytest.raises(ValueError, match="masked"):
        dn.Ragged([[clear, hidden]])
    assert model.predict([[clear]]).tolist() == [[2, 3]]


@pytest.mark.parametrize("width", [1, 2])
def test_slices_of_nothing_have_zero_gradients(width):
    def emphasised(x):
        joined = dn.concatenate([x, x[:, :0]], 1)
        return ((joined[:, width:] - 0.85 * x[:, :-width]) ** 2).sum() + x.sum()

    assert (dn.grad(emphasised)(np.ones((3, width))) == 1).all()

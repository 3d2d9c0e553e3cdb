"""Values at the edges of float32, and the processor's floating-point mode."""

import contextlib
import ctypes
import platform

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, peer

import dunnock as dn
from dunnock import nn
from dunnock.ops.elementwise import DEFINITIONS, Elementwise

HUGE = np.array([-3e38, -1e20, -1e4, -100, 100, 1e4, 1e20, 3e38], np.float32)


def every_function_reduced(a, b):
    """The lanes past the end of a row hold zeros, of which some functions make NaN."""
    results = [(0 / b + a).sum(), ((a - b) / (a + b)).sum(1)]
    for name, definition in DEFINITIONS.items():
        if a.dtype in definition.accepts and not definition.returns:
            operands = (a, dn.broadcast_to(b, a.shape))[: len(definition.derivatives)]
            y = Elementwise(name)(*operands)
            results += [y.sum(1), y.max(1)]
    return results


@pytest.mark.parametrize(
    ("width", "dtype"), [(2, "float32"), (19, "float32"), (36, "float32"), (9, "float64")]
)
def test_padding_lanes_never_reach_a_reduction(width, dtype, vector_bits, rng):
    a, b = (rng.uniform(0.5, 2, shape).astype(dtype) for shape in ((3, width), width))
    expected = dn.jit(every_function_reduced, backend="numpy")(a, b)
    assert_close(dn.jit(every_function_reduced)(a, b), expected)


def with_slope(function):
    return dn.jit(lambda x: (function(x), dn.grad(lambda x: function(x).sum())(x)))


def pytorchs(function, x):
    x = peer("torch").tensor(x.astype(float), requires_grad=True)
    y = function(x)
    y.sum().backward()
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize(
    "name",
    ["relu", "leaky_relu", "elu", "gelu", "tanh gelu", "silu", "softplus", "sigmoid", "tanh"],
)
def test_activations_of_huge_values(name):
    functions = peer("torch").nn.functional
    ours, theirs = getattr(dn, name.split()[-1]), getattr(functions, name.split()[-1])
    options = ({"approximate": True}, {"approximate": "tanh"}) if " " in name else ({}, {})
    expected = pytorchs(lambda x: theirs(x, **options[1]), HUGE)
    found = with_slope(lambda x: ours(x, **options[0]))(HUGE)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("size", [100, 1e4, 1e30])
def test_cross_entropy_of_huge_and_masked_logits(size, rng):
    torch = peer("torch")
    logits = (size * rng.standard_normal((9, 21))).astype(np.float32)
    logits[:3] = -abs(logits[:3])
    logits[3], logits[:, 20] = -size, -np.inf
    labels = rng.integers(0, 20, 9)
    expected = pytorchs(
        lambda z: torch.nn.functional.cross_entropy(z, torch.tensor(labels)), logits
    )
    for target in (labels, np.eye(21, dtype="float32")[labels]):
        loss = dn.value_and_grad(lambda z, y: dn.losses.cross_entropy(z, y).mean())
        assert_close(loss(logits, target), expected)
    assert_close(dn.jit(dn.softmax)(logits), torch.tensor(logits).softmax(-1))


def test_a_network_that_masks_a_class_trains_and_has_curvature(rng):
    layers, mask = mlp(5, 3), np.array([0, -np.inf, 0])
    model = dn.Model(nn.Sequential(layers, lambda z: z + mask), dn.Input(4), seed=0)
    finite = dn.Model(nn.Sequential(layers, lambda z: z + mask.clip(-1e4)), dn.Input(4), seed=0)
    x, y, v = rng.standard_normal((8, 4)), [0, 2] * 4, rng.standard_normal(len(model.get_flat()))

    def results(model):
        objective = dn.Objective(model, dn.losses.cross_entropy)
        trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.sgd(0.1))
        return objective.hvp(x, y, v), objective.gauss_newton(x, y, v), trainer.step(x, y)

    assert_close(results(model), results(finite))


@pytest.mark.parametrize("width", [3, 100, 1000])
def test_layer_norm_of_equal_or_nearly_equal_values(width, rng):
    functions = peer("torch").nn.functional
    model = dn.Model(nn.LayerNorm(), dn.Input(width))
    x = np.float32([0, 0.1, -7.3, 1234.567, 1e7 / 3, 1e20])[:, None].repeat(width, 1)
    assert not model.predict(x).any()
    x = np.concatenate([x, 1e4 + rng.standard_normal((2, width), np.float32)])
    dy = rng.standard_normal(x.shape, np.float32)
    centred = x - x[:, :1].astype(float)
    expected = pytorchs(lambda x: functions.layer_norm(x, [width]) * x.new_tensor(dy), centred)
    assert_close(model.predict(x) * dy, expected[0])
    assert_close(model.backward(x, dy)[0], expected[1])


@pytest.mark.parametrize("threads", [1, 3])
def test_sums_over_a_million_rows(threads, always_shard, rng):
    dn.set_threads(threads)
    x, y = 10 + rng.random((1_000_003, 3), np.float32), np.full((1_000_003, 2), -0.1, np.float32)
    model = dn.Model(nn.Dense(2, name="only"), dn.Input(3), seed=0)
    error = x @ model.get_weights()["only.weight"].astype(float) - y
    expected = np.float32((error**2).mean()), np.append(x.T @ error, error.sum(0)) / len(x)
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0))
    assert_close(trainer.gradient(x, y), expected)
    assert_close(dn.Objective(model, dn.losses.mse).gradient(x, y), expected)
    assert_close(trainer.evaluate(x, y)["loss"], expected[0])
    assert_close(dn.jit(lambda y: y.sum())(y), y.sum(dtype=float))
    assert_close(dn.jit(lambda x: x.mean(0))(x), x.mean(0, dtype=float))


def test_a_million_terms_scattered_to_one_place():
    tenths, ids = np.full((10**6, 1), 0.1, np.float32), np.zeros(10**6, int)
    assert_close(dn.jit(dn.sum_steps)(dn.Ragged([tenths])), np.float32([[1e5]]))
    model = dn.Model(nn.Embedding(2, 1), dn.Input((), dtype="int32"))
    assert_close(model.backward(ids, tenths)[1], np.float32([1e5, 0]))


def test_batch_norm_of_a_constant_channel(rng):
    x = np.c_[np.full(999, 1234.567), rng.normal(1e4, 1, 999)].astype(np.float32)
    trainer = dn.Trainer(dn.Model(nn.BatchNorm(), dn.Input(2)), dn.losses.mse, dn.optim.sgd(0))
    centred = x - x.mean(0, dtype=float)
    assert_close(
        trainer.step(x, x * 0, return_output=True)[1], centred / (centred.var(0) + 1e-5) ** 0.5
    )


@pytest.mark.parametrize("spread", [0, 30])
def test_ctc_of_ten_thousand_flat_or_peaked_steps(spread, rng):
    logits = dn.Ragged([spread * rng.standard_normal((10_000, 9), np.float32)])
    exact, labels = dn.Ragged([logits[0].astype(float)]), dn.Ragged([[1, 2, 2]])
    loss = dn.jit(dn.losses.ctc)
    assert_close(loss(logits, labels), loss(exact, labels))


def test_denormals_are_flushed_on_every_thread(always_shard):
    dn.set_threads(4)
    model = dn.Model(lambda x: x * 1e30, dn.Input(64))
    tiny = np.full((20_000, 64), 1e-40, np.float32)
    assert not any(model.predict(tiny).any() for _ in range(20))
    assert (tiny * 3).all()


@pytest.mark.skipif(
    (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"),
    reason="reads the control register from glibc's fenv_t",
)
@pytest.mark.parametrize("threads", [1, 3])
def test_every_call_leaves_the_callers_mode_and_ignores_it(threads, always_shard, rng):
    dn.set_threads(threads)
    libm, towards_zero = ctypes.CDLL("libm.so.6"), 0xC00

    def mode():
        libm.fegetenv(environment := (ctypes.c_uint32 * 8)())
        return environment[7] & ~0x3F  # Without the flags that any arithmetic may raise.

    model = dn.Model(mlp(5, 3), dn.Input(4))
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.sgd(0))
    x, y = rng.standard_normal((50, 4), np.float32), np.arange(50) % 3
    trainer.step(x, y)
    expected = model.predict(x)
    libm.fesetround(towards_zero)
    try:
        before, found = mode(), model.predict(x)
        for batch in [(x, y), (x, y + 1), (x * np.nan, y), (x[:0], y[:0])]:
            with contextlib.suppress(ValueError, FloatingPointError):
                trainer.step(*batch)
            assert mode() == before
    finally:
        libm.fesetround(0)
    assert_identical(found, expected)

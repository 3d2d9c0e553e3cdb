"""Curvature products, against central differences, whole matrices and PyTorch."""

import pickle
import tracemalloc

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, peer, sequences

import dunnock as dn
from benchmarks.sides.dunnock_side import Minimal
from dunnock import losses, nn
from dunnock.runtime import function
from dunnock.runtime.native.executable import NativeExecutable

LENGTHS = [6, 1, 0, 9, 4]


class WithSlopes(nn.Layer):
    """A network whose outputs are its body's first and second derivatives by the input."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        slope = dn.grad(lambda x: dn.sin(self.body(x)).sum())
        return dn.concatenate(dn.jvp(slope, (x,), (1,)), axis=-1)


def classes(rng):
    return rng.integers(0, 3, len(LENGTHS))


def step_classes(rng):
    return dn.Ragged(rng.integers(0, 3, n) for n in LENGTHS)


def shares(rng):
    return rng.uniform(size=(len(LENGTHS), 3))


def labels(rng):
    return dn.Ragged([[1, 1, 2], [2], [], [2, 1, 2, 2], []])


def with_head(*layers):
    return nn.Sequential(*layers, nn.Dense(3))


VECTOR, IMAGE, STEPS = dn.Input(4), dn.Input((6, 6, 2)), dn.Input(3, sequence=True)
ENTROPY = losses.cross_entropy
COMPILED = {
    "dense": (mlp(6, 5, 3), VECTOR, ENTROPY, classes),
    "convolutional": (
        with_head(nn.Conv2d(3, 3, padding="same"), dn.tanh, nn.MaxPool2d(2), nn.Flatten()),
        IMAGE,
        ENTROPY,
        classes,
    ),
    "normalised": (
        with_head(nn.Dense(5), nn.BatchNorm(), dn.gelu, nn.Dropout(0.5), nn.LayerNorm()),
        VECTOR,
        losses.mse,
        shares,
    ),
    "bidirectional LSTM": (
        with_head(nn.Bidirectional(nn.LSTM(4), nn.LSTM(3, learn_initial=True))),
        STEPS,
        ENTROPY,
        step_classes,
    ),
    "user cell": (with_head(nn.Recurrent(Minimal(5)), nn.Last()), STEPS, ENTROPY, classes),
    "CTC": (with_head(nn.GRU(4)), STEPS, losses.ctc, labels),
    "derivatives in the network": (with_head(WithSlopes(mlp(5, 2))), VECTOR, losses.mse, shares),
}
# These add no new kind of kernel, so the array evaluator saves the time to compile them.
EVALUATED = {
    "derivatives of a scan": (with_head(WithSlopes(nn.GRU(3))), STEPS, ENTROPY, step_classes),
    "derivatives in the loss": (
        mlp(5, 3),
        VECTOR,
        lambda y, t: dn.grad(lambda z: ENTROPY(z, t).sum())(y) ** 2 + dn.jvp(dn.sin, (y,), (y,))[1],
        classes,
    ),
    "other cells": (
        with_head(
            nn.LSTM(3, layer_norm=True),
            nn.Final(nn.Bidirectional(nn.RNN(3), nn.GRU(3, reset_before=True))),
        ),
        STEPS,
        losses.sigmoid_cross_entropy,
        shares,
    ),
    "along time": (
        with_head(
            nn.Conv1d(3, 3, padding="same"),
            dn.silu,
            nn.Upsample1d(2),
            nn.AveragePool1d(2),
            nn.Residual(nn.Reverse(nn.Dense(3))),
            nn.MeanOverTime(),
        ),
        STEPS,
        losses.huber(delta=0.3),
        shares,
    ),
    "embedding": (
        with_head(nn.Embedding(2, 4), dn.elu, nn.MaxOverTime()),
        dn.Input((), dtype="int32", sequence=True),
        losses.absolute_error,
        shares,
    ),
    "images": (
        nn.Sequential(
            nn.Conv2d(4, 2, stride=2, groups=2),
            dn.softplus,
            nn.Upsample2d(2),
            nn.ZeroPad2d(1),
            nn.AveragePool2d(3),
            nn.GlobalAveragePool2d(),
            nn.Dense(3),
            dn.tanh,
        ),
        IMAGE,
        losses.tanh_cross_entropy,
        shares,
    ),
    "CTC that skips": (
        with_head(nn.RNN(3)),
        STEPS,
        losses.ctc(skip_impossible=True),
        lambda rng: dn.Ragged([[1, 2], [1, 1], [2], [2], [1]]),
    ),
}


def case(name, rng, *, backend=None, dtype="float64", **options):
    net, inputs, loss, targets = (COMPILED | EVALUATED)[name]
    backend = backend or ("native" if name in COMPILED else "numpy")
    model = dn.Model(net, inputs, seed=0, dtype=dtype, backend=backend)
    model.set_flat(model.get_flat() + 0.2 * rng.standard_normal(model.get_flat().size))
    if inputs.dtype:
        x = dn.Ragged(rng.integers(0, 2, n) for n in LENGTHS)
    elif inputs.sequence:
        x = dn.Ragged(sequences(rng, LENGTHS, *inputs.shape))
    else:
        x = rng.standard_normal((len(LENGTHS), *inputs.shape))
    return dn.Objective(model, loss, **options), x, targets(rng)


def differences(f, at, v, step=1e-6):
    return (f(at + step * v) - f(at - step * v)) / (2 * step)


def values(x):
    return x.values if isinstance(x, dn.Ragged) else x


@pytest.mark.parametrize("name", COMPILED | EVALUATED)
def test_the_hessian_matches_differences_and_is_symmetric(name, rng):
    objective, x, y = case(name, rng)
    weights = objective.model.get_flat()
    at, u, v = rng.standard_normal((3, weights.size)) * [[0.1], [1], [1]]
    at += weights
    gradient, product = objective.hvp(x, y, v, at=at)
    assert_close(gradient, objective.gradient(x, y, at=at)[1])
    assert_close(product, differences(lambda w: objective.gradient(x, y, at=w)[1], at, v), 1e-6)
    assert u @ product == pytest.approx(v @ objective.hvp(x, y, u, at=at)[1], rel=1e-10)
    assert_identical(objective.model.get_flat(), weights)


@pytest.mark.parametrize("name", COMPILED | EVALUATED)
def test_gauss_newton_is_the_hessian_of_the_linearised_network(name, rng):
    objective, x, y = case(name, rng)
    model, weights = case(name, rng, backend="numpy")[0].model, objective.model.get_flat()
    u, v = rng.standard_normal((2, weights.size))

    def outputs(at):
        model.set_flat(at)
        return values(model.predict(x))

    # The loss alone, as the objective of a model whose weights are added to fixed outputs.
    class Moves(nn.Layer):
        def forward(self, z):
            return z @ self.weight("mix", (3, 1), [[1], [0], [0]])[:, 0]

    stacked = np.stack([outputs(weights), *(differences(outputs, weights, d) for d in (u, v))], -1)
    sequence = isinstance(model.predict(x), dn.Ragged)
    z = dn.Ragged.from_values(stacked, LENGTHS) if sequence else stacked
    linear = dn.Model(
        Moves(), dn.Input((3, 3), sequence=sequence), dtype="float64", backend="numpy"
    )
    slope = dn.Objective(linear, objective.loss).gradient
    expected = differences(lambda w: slope(z, y, at=w)[1], np.eye(3)[0], np.eye(3)[2])

    gradient, product = objective.gauss_newton(x, y, v)
    assert [u @ product, v @ product] == pytest.approx(expected[1:], rel=1e-6, abs=1e-8)
    assert u @ gradient == pytest.approx(slope(z, y)[1][1], rel=1e-6)


def test_whole_matrices_match_pytorch(rng):
    torch = peer("torch")
    objective, x, y = case("dense", rng, penalty=losses.l2(0.3, "*"))
    model, scale = objective.model, rng.uniform(size=len(x))
    shapes = [w.shape for w in model.get_weights().values()]

    def network(flat):
        pieces = flat.split([int(np.prod(shape)) for shape in shapes])
        w1, b1, w2, b2, w3, b3 = map(torch.reshape, pieces, shapes)
        return ((torch.tensor(x) @ w1 + b1).tanh() @ w2 + b2).tanh() @ w3 + b3

    def loss(logits):
        each = torch.nn.functional.cross_entropy(logits, torch.tensor(y), reduction="none")
        return (each * torch.tensor(scale)).mean()

    at, identity = torch.tensor(model.get_flat()), np.eye(model.get_flat().size)
    derive = torch.autograd.functional
    hessian = derive.hessian(lambda w: loss(network(w)), at).numpy()
    jacobian = derive.jacobian(network, at).flatten(0, 1).numpy()
    outer = derive.hessian(loss, network(at)).reshape(len(jacobian), -1).numpy()
    for product, operator, expected in [
        (objective.hvp, objective.hessian_operator, hessian),
        (objective.gauss_newton, objective.gauss_newton_operator, jacobian.T @ outer @ jacobian),
    ]:
        found = np.array([product(x, y, v, sample_weight=scale)[1] for v in identity])
        assert_close(found, expected + 0.6 * identity)
        assert_close(operator(x, y, sample_weight=scale) @ identity, found)


@pytest.mark.parametrize("name", ["dense", "bidirectional LSTM", "CTC", "CTC that skips"])
@pytest.mark.parametrize("threads", [1, 2])
def test_parts_and_threads_give_the_result_of_one_batch(
    name, threads, rng, monkeypatch, always_shard
):
    objective, x, y = case(name, rng)
    v = rng.standard_normal(objective.model.get_flat().size)
    whole = objective.gauss_newton(x, y, v), objective.hvp(x, y, v, at=v / 3)
    monkeypatch.setattr(function, "_CHUNK_ELEMENTS", 1)
    dn.set_threads(threads)
    assert_close((objective.gauss_newton(x, y, v), objective.hvp(x, y, v, at=v / 3)), whole)


def test_a_loss_that_combines_samples_is_not_cut_up(rng, monkeypatch):
    model = dn.Model(mlp(3, 2), VECTOR, seed=0, dtype="float64", backend="numpy")
    objective = dn.Objective(model, lambda y, _: (y - y.mean(0)) ** 2)
    x = rng.standard_normal((20, 4))
    monkeypatch.setattr(function, "_CHUNK_ELEMENTS", 1)
    assert objective.value(x) == pytest.approx(model.predict(x).var(0).mean())
    with pytest.raises(ValueError, match="combines the samples"):
        objective.per_sample_gradients(x)


def test_memory_does_not_grow_with_the_data(rng, monkeypatch):
    objective, _, _ = case("dense", rng)
    v = objective.model.get_flat()
    monkeypatch.setattr(function, "_CHUNK_ELEMENTS", 2**18)
    x, y = rng.standard_normal((200_000, 4)), rng.integers(0, 3, 200_000)
    objective.hvp(x[:2], y[:2], v, at=v)
    tracemalloc.start()
    objective.hvp(x, y, v, at=v)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2


@pytest.mark.parametrize("sequence", [False, True])
def test_a_convolution_never_stores_its_windows(sequence, rng, executables):
    net = nn.Sequential(nn.Conv1d(8, 1), dn.tanh, nn.Conv1d(2, 33, padding="same"))
    inputs = dn.Input(1, sequence=True) if sequence else dn.Input((40, 1))
    x = rng.standard_normal((3, 40, 1))
    ours, oracle = (
        dn.Objective(dn.Model(net, inputs, seed=0, backend=each), lambda y, _: y**2)
        for each in ("native", "numpy")
    )
    v = ours.model.get_flat()
    assert_close(ours.hvp(x, None, v), oracle.hvp(x, None, v))
    [executable] = [each for each in executables if isinstance(each, NativeExecutable)]
    assert executable.elements_per_row < 2 * 33 * 8 * (1 if sequence else 40)


def test_float32_agrees_with_float64():
    found = []
    for dtype in ("float32", "float64"):
        objective, x, y = case("CTC", np.random.default_rng(0), dtype=dtype)
        found.append(objective.gauss_newton(x, y, objective.model.get_flat()))
        assert found[-1][1].dtype == dtype
    assert_close(*found)


def test_named_outputs_that_feed_each_other(rng):
    first, second = nn.Dense(2), nn.Dense(1, init=[[2.0], [3.0]], bias=False)

    def net(x):
        code = first(x)
        return {"code": code, "again": code, "id": code.argmax(-1), "sum": second(code)}

    def loss(y, _):
        return (y["code"] * y["again"]).sum(-1) + y["sum"][:, 0] ** 2

    objective = dn.Objective(dn.Model(net, VECTOR, dtype="float64", backend="numpy"), loss)
    model, x = objective.model.copy(), rng.standard_normal((5, 4))
    weights, v = model.get_flat(), rng.standard_normal(12)

    def outputs(at):
        model.set_flat(at)
        return np.hstack([model.predict(x)[name] for name in ("code", "sum")])

    gradient, product = objective.gauss_newton(x, None, v)
    assert_close(gradient, objective.gradient(x)[1])
    assert v @ product == pytest.approx(2 * (differences(outputs, weights, v) ** 2).sum() / 5)


@pytest.mark.parametrize("name", ["dense", "bidirectional LSTM", "CTC"])
def test_per_sample_gradients(name, rng):
    objective, x, y = case(name, rng, backend=None if name == "dense" else "numpy")
    at = rng.standard_normal(objective.model.get_flat().size) / 2
    found = objective.per_sample_gradients(x, y, at=at)
    counts = np.array(LENGTHS if name == "bidirectional LSTM" else [1] * len(x))
    for n, alone in enumerate(np.eye(len(x))):
        share = objective.gradient(x, y, at=at, sample_weight=alone)[1]
        assert_close(found[n] * counts[n] / counts.sum(), share)
    assert_close(objective.per_sample_gradient_norms(x, y, at=at), np.linalg.norm(found, axis=1))
    assert objective.per_sample_gradients(x[:0], y[:0]).shape == (0, at.size)


@pytest.mark.parametrize("name", ["convolutional", "bidirectional LSTM", "user cell"])
def test_input_jacobian(name, rng, monkeypatch):
    objective, x, _ = case(name, rng, backend=None if name == "user cell" else "numpy")
    model = objective.model
    monkeypatch.setattr(function, "_CHUNK_ELEMENTS", 3000)
    found = dn.input_jacobian(model, x)
    assert isinstance(found, list) == isinstance(x, dn.Ragged)
    for jacobian, sample in zip(found, x, strict=True):
        assert jacobian.shape == model.predict_one(sample).shape + sample.shape
        move = rng.standard_normal(sample.shape)
        expected = differences(model.predict_one, sample, move)
        assert_close(np.tensordot(jacobian, move, move.ndim), expected, 1e-6)


def test_input_jacobian_with_names(rng):
    inputs = {"a": dn.Input(2), "b": dn.Input(()), "id": dn.Input((), dtype="int32")}
    model = dn.Model(lambda a, b, id: {"y": a * b[:, None], "z": b * id}, inputs, dtype="float64")
    x = {"a": rng.standard_normal((4, 2)), "b": rng.standard_normal(4), "id": np.arange(4)}
    found = dn.input_jacobian(model, x)
    assert {name: list(each) for name, each in found.items()} == {"y": ["a", "b"], "z": ["a", "b"]}
    assert_close(found["y"], [x["b"][:, None, None] * np.eye(2), x["a"]])
    assert_close(found["z"], [np.zeros((4, 2)), np.arange(4.0)])
    with pytest.raises(ValueError, match="combines samples"):
        dn.input_jacobian(dn.Model(lambda x: x - x.mean(0), VECTOR), np.ones((2, 4)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG", "trust-ncg"])
def test_scipy_finds_the_least_squares_solution(method, dtype, rng):
    minimize = peer("scipy.optimize").minimize
    x, y = rng.standard_normal((30, 4)), rng.standard_normal((30, 1))
    model = dn.Model(nn.Dense(1, bias=False), VECTOR, seed=0, dtype=dtype)
    f = dn.Objective(model, losses.mse).for_scipy(x, y)
    result = minimize(f, f.x0, jac=True, method=method, hessp=None if "BFGS" in method else f.hessp)
    assert result.x == pytest.approx(np.linalg.lstsq(x, y)[0][:, 0], abs=1e-3)
    assert_close(f.gauss_newton(f.x0, result.x), 2 * x.T @ x @ result.x / 30, 1e-5)
    assert f.x0.dtype == f(f.x0)[1].dtype == f.hessp(f.x0, f.x0).dtype == np.float64


def test_an_operator_stays_at_its_weights_and_suits_eigsh(rng):
    eigsh = peer("scipy.sparse.linalg").eigsh
    objective, x, y = case("dense", rng)
    operator = objective.hessian_operator(x, y)
    whole = operator.T @ np.eye(operator.shape[0])
    objective.model.set_flat(np.zeros(len(whole)))
    assert_close(eigsh(operator, 3, which="LA")[0], np.linalg.eigvalsh(whole)[-3:], 1e-9)


def test_mistakes_are_named(rng):
    objective, x, y = case("dense", rng, backend="numpy")
    v = objective.model.get_flat()
    for call, message in [
        (lambda: objective.hvp(x, y, v[1:]), r"Expected shape \(83,\) for v"),
        (lambda: objective.hvp(x, y, None), "not None"),
        (lambda: objective.gauss_newton(x, y, v, at=[1]), "for at"),
        (lambda: objective.hvp(x[:0], y[:0], v), "no samples"),
        (lambda: objective.hessian_operator(x, y[1:]), "numbers of samples differ"),
        (lambda: objective.hessian_operator(x, y, at=v[1:]), "vector of 83 values"),
        (lambda: objective.per_sample_gradients(x, [0, 1, 2, 3, 0]), "sample 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_identical(pickle.loads(pickle.dumps(objective)).hvp(x, y, v), objective.hvp(x, y, v))

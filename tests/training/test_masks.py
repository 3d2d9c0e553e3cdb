"""Masked losses and losses with several terms, against NumPy and against dropping the rows."""

import numpy as np
import pytest
from support import assert_close, peer, sequences

import dunnock as dn
from dunnock import losses, nn
from dunnock.losses import Masked


def trainer(loss, shape=3, backend="numpy", **options):
    model = dn.Model(nn.Dense(4), dn.Input(shape, **options), seed=0, backend=backend)
    return dn.Trainer(model, loss, dn.optim.sgd(0.1))


@pytest.fixture
def data(rng):
    return rng.standard_normal((8, 3)), rng.standard_normal((8, 4))


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("shape", [(8, 4), (8, 1), (8,), (4,)])
def test_any_mask_gives_the_mean_of_what_is_kept(shape, averaged, data, rng):
    (x, y), weights = data, rng.random(8)
    mask = np.arange(np.prod(shape)).reshape(shape) % 3 > 0
    full = np.broadcast_to(mask[:, None] if shape == (8,) else mask, y.shape)

    def loss(output, target):
        errors = losses.mse(output, target["y"]) if averaged else (output - target["y"]) ** 2
        return Masked(errors, target.get("mask", mask))

    learner = trainer(loss, backend="native" if averaged else "numpy")
    target = {"y": np.where(full, y, np.nan)} | ({} if shape == (4,) else {"mask": mask})
    error = full * (learner.model.predict(x) - y)
    slope = 2 * error * weights[:, None] / full.sum()
    value = (error**2 * weights[:, None]).sum() / full.sum()
    found = learner.evaluate(x, target, sample_weight=weights, batch_size=3)
    assert found == {
        "loss": pytest.approx(value),
        "skipped": (~mask).sum() * (8 if shape == (4,) else 1),
    }
    gradient = learner.gradient(x, target, sample_weight=weights)[1]
    assert_close(gradient, np.append(x.T @ slope, slope.sum(0)))


@pytest.mark.parametrize("backend", ["native", "cuda"])
def test_ignored_labels_at_each_position_match_pytorch(backend, rng):
    torch = peer("torch")
    x, y = rng.standard_normal((5, 6, 3), np.float32), rng.integers(-1, 4, (5, 6))
    learner = trainer(lambda o, t: Masked(losses.cross_entropy(o, t), t >= 0), (6, 3), backend)
    weight = torch.tensor(learner.model.get_flat()[:12].reshape(3, 4), requires_grad=True)
    logits = (torch.tensor(x) @ weight).reshape(-1, 4)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(y).ravel(), ignore_index=-1)
    loss.backward()
    value, gradient = learner.gradient(x, y)
    assert_close((np.float32(value), gradient[:12]), (loss.detach(), weight.grad.ravel()))
    y[3, 2] = 4
    with pytest.raises(ValueError, match=r"label 4 .* sample 3"):
        learner.step(x, y)


def variance_loss(output, target):
    mean, log_variance = output[:, :3], output[:, 3:]
    return ((mean - dn.log(target[:, :3])) ** 2 * dn.exp(-log_variance) + log_variance).sum(-1)


def looked_up(output, target):
    return -dn.take_along_axis(dn.log_softmax(output), target[:, :1] // 9, 1)[:, 0]


@pytest.mark.parametrize(
    "loss",
    [
        variance_loss,
        looked_up,
        losses.sigmoid_cross_entropy,
        lambda o, t: ((o - t) @ np.eye(4)) ** 2,
    ],
)
@pytest.mark.parametrize("filler", [np.nan, -100, np.inf])
def test_left_out_rows_have_no_effect_on_any_derivative(loss, filler, data, rng):
    x, y, v = data[0], rng.uniform(0.1, 1, (8, 4)), rng.standard_normal(16)
    y[[2, 5]], kept = filler, [0, 1, 3, 4, 6, 7]
    model = trainer(loss).model
    masked = dn.Objective(model, lambda o, t: Masked(loss(o, t), abs(t[:, 0]) < 2))
    for product in ("hvp", "gauss_newton"):
        expected = getattr(dn.Objective(model, loss), product)(x[kept], y[kept], v)
        assert_close(getattr(masked, product)(x, y, v), expected)


def test_a_left_out_sequence_may_have_impossible_labels(rng):
    x, labels = sequences(rng, [5, 2, 4], 3), [[1, 2], [-1, 3, 3, 3], [3]]

    def loss(output, target):
        return Masked(losses.ctc(output, target), dn.first_step(target) > 0)

    expected = trainer(losses.ctc, sequence=True).gradient(x[::2], labels[::2])
    assert_close(trainer(loss, backend="native", sequence=True).gradient(x, labels)[1], expected[1])


def masked(output, target):
    return Masked(losses.mse(output, target), ~dn.isnan(target[:, 0]))


@pytest.mark.parametrize(
    "combine",
    [
        lambda f, o, t: 0.5 * f(o, t) + 1,
        lambda f, o, t: dn.sqrt(f(o, t)) + f(-o, t) + losses.huber(o, t),
        lambda f, o, t: f(o, t).mean() * 3,
        lambda f, o, t: f(o, t).sum(),
        lambda f, o, t: Masked(f(o, t), o[:, 0] > 0),
    ],
)
def test_arithmetic_keeps_the_mask(combine, data):
    x, y = data
    y[2] = np.nan
    ours = trainer(lambda o, t: combine(masked, o, t)).gradient(x, y)
    plain = trainer(lambda o, t: combine(losses.mse, o, t))
    expected = plain.gradient(np.delete(x, 2, 0), np.delete(y, 2, 0))
    assert_close(np.float32(np.append(*ours)), np.append(*expected))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda o, t: dn.mean(masked(o, t)), "went through a reduction"),
        (lambda o, t: masked(o, t) + Masked(o[:, 0], t[:, 0] > 0), "different masks"),
        (lambda o, t: Masked((o - t).sum(-1), t > 0), "before summing"),
        (lambda o, t: Masked((o - t).mean(), t[:, 0] > 0), "before taking its mean"),
        (lambda o, t: {"loss": o}, "a name of its own"),
    ],
)
def test_what_would_lose_the_mask_is_refused(loss, message, data):
    with pytest.raises(ValueError, match=message):
        trainer(loss).step(*data)


def test_each_term_has_its_own_mean_and_its_own_line(data):
    (x, y), model = data, trainer(losses.mse).model
    y[:3] = np.nan
    errors, sizes = (model.predict(x) - y)[3:] ** 2, model.predict(x) ** 2
    expected = {"error": errors.mean(), "size": sizes.mean(), "skipped": 3}
    expected["loss"] = errors.mean() + sizes.mean() + 0.1 * (model.get_flat() ** 2).sum()

    def loss(output, target):
        return {"error": masked(output, target), "size": output**2}

    learner = dn.Trainer(model, loss, dn.optim.sgd(0), penalty=losses.l2(0.1))
    assert learner.evaluate(x, y, batch_size=3) == pytest.approx(expected)
    assert learner.step(x, y) == pytest.approx(expected["loss"])
    history = learner.fit(x, y, batch_size=3, validation=(x, y), progress=False)
    for name, value in expected.items():
        assert history[name] + history[f"validation_{name}"] == pytest.approx([value] * 2)
    history = dn.HessianFree(model, loss, penalty=losses.l2(0.1)).fit(x, y, progress=False)
    assert [history[name][0] for name in ("loss", "size")] == pytest.approx(
        [expected["loss"], sizes.mean()]
    )


def test_class_weights_as_a_dict_and_a_positive_weight(data, rng):
    torch = peer("torch")
    z, labels, shares = data[1] * 30, rng.integers(0, 4, 8), rng.random((8, 4)).round(1)
    by_id, listed = (losses.cross_entropy(class_weights=w) for w in ({2: 5, 0: 0}, [0, 1, 5, 1]))
    assert_close(dn.jit(by_id)(z, labels), dn.jit(listed)(z, labels))
    with pytest.raises(ValueError, match=r"weights for \[4, 'cat'\]"):
        dn.jit(losses.cross_entropy(class_weights={4: 1, "cat": 2}))(z, labels)
    weight = np.array([1, 3, 0.5, 9])
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        torch.tensor(z), torch.tensor(shares), pos_weight=torch.tensor(weight), reduction="none"
    )
    ours = dn.jit(losses.sigmoid_cross_entropy(positive_weight=weight))(z, shares)
    assert_close(ours, expected.mean(1))

"""Losses, penalties and metrics."""

import numpy as np
import pytest
from support import assert_close, peer

import dunnock as dn
from dunnock import losses, nn
from dunnock.runtime import function


class Given(nn.Layer):
    """Gives its weights as its output, so that their gradient is the loss's."""

    def __init__(self, logits):
        super().__init__()
        self.logits = logits

    def forward(self, ids):
        return self.weight("weight", self.logits.shape, self.logits)[ids]


def value_and_gradient(loss, logits, target, dtype="float64", penalty=None, **options):
    model = dn.Model(Given(np.asarray(logits)), dn.Input((), dtype="int32"), dtype=dtype)
    objective = dn.Objective(model, loss, penalty=penalty)
    return objective.gradient(np.arange(len(logits)), target, **options)


RNG = np.random.default_rng(0)
LABELS, SHARES = RNG.integers(0, 5, 7), RNG.dirichlet(np.ones(5), 7)
WEIGHTS = RNG.uniform(0.5, 2, 5)


def summed(f, o, t, **options):
    return f.cross_entropy(o, t, reduction="sum", **options) / len(o)


CASES = {
    "mse": (losses.mse, SHARES, lambda f, o, t: f.mse_loss(o, t)),
    "absolute": (losses.absolute_error, SHARES, lambda f, o, t: f.l1_loss(o, t)),
    "huber": (losses.huber(delta=0.7), SHARES, lambda f, o, t: f.huber_loss(o, t, delta=0.7)),
    "ids": (losses.cross_entropy, LABELS, summed),
    "probabilities": (losses.cross_entropy, SHARES, summed),
    **{
        f"weighted and smoothed {target.ndim}": (
            losses.cross_entropy(class_weights=WEIGHTS, label_smoothing=0.1),
            target,
            lambda f, o, t: summed(f, o, t, weight=o.new_tensor(WEIGHTS), label_smoothing=0.1),
        )
        for target in (LABELS, SHARES)
    },
    "sigmoid": (
        losses.sigmoid_cross_entropy,
        SHARES.round(1),
        lambda f, o, t: f.binary_cross_entropy_with_logits(o, t),
    ),
    "tanh": (
        lambda o, t: losses.tanh_cross_entropy(dn.tanh(o), t),
        2 * SHARES - 1,
        lambda f, o, t: f.binary_cross_entropy((o.tanh() + 1) / 2, (t + 1) / 2),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_losses_match_pytorch(name, rng):
    torch = peer("torch")
    loss, target, theirs = CASES[name]
    logits = torch.tensor(2 * rng.standard_normal((7, 5)), requires_grad=True)
    expected = theirs(torch.nn.functional, logits, torch.tensor(target))
    expected.backward()
    ours = value_and_gradient(loss, logits.detach(), target)
    assert_close(ours, (expected.item(), logits.grad.ravel()))


def test_extreme_and_masked_logits():
    logits = [[1e4, -1e4, -np.inf], [0, -np.inf, 0]]
    for target in ([1, 0], [[0, 1, 0], [1, 0, 0]]):
        value, gradient = value_and_gradient(losses.cross_entropy, logits, target, "float32")
        assert value == pytest.approx((2e4 + np.log(2)) / 2)
        assert gradient.tolist() == [0.5, -0.5, 0, -0.25, 0, 0.25]
    logits, target = [[1e4, -1e4, np.inf, -np.inf]], [[0, 0, 1, 0]]
    value, gradient = value_and_gradient(losses.sigmoid_cross_entropy, logits, target, "float32")
    assert (value, gradient.tolist()) == (2500, [0.25, 0, 0, 0])
    assert np.isfinite(value_and_gradient(losses.tanh_cross_entropy, [[1.0, -1]], [[-1, -1]])[0])


def test_sample_weights_and_penalties(rng):
    logits, weights = rng.standard_normal((4, 1)), np.array([0, 1, 2, 3])
    penalty = [losses.l1(0.1), losses.l2(0.01)]
    ours = value_and_gradient(
        losses.mse, logits, np.zeros(4), penalty=penalty, sample_weight=weights
    )
    w = logits.ravel()
    value = (weights * w**2).mean() + 0.1 * np.abs(w).sum() + 0.01 * (w**2).sum()
    assert_close(ours, (value, weights * w / 2 + 0.1 * np.sign(w) + 0.02 * w))


def test_a_loss_over_several_outputs(rng):
    def loss(output, target):
        return losses.mse(output["size"], target["size"]) + losses.cross_entropy(
            output["kind"], target["kind"]
        )

    model = dn.Model(
        lambda x: {"size": nn.Dense(1)(x), "kind": nn.Dense(3)(x)}, dn.Input(2), seed=0
    )
    x = rng.standard_normal((200, 2))
    y = {"kind": np.digitize(x[:, 0], [-0.5, 0.5]), "size": x[:, 0] - x[:, 1]}
    history = dn.Trainer(model, loss, dn.optim.adam(0.05)).fit(x, y, epochs=20, progress=False)
    assert history["loss"][-1] < 0.3 * history["loss"][0]
    assert_close(model.predict(x)["size"][:, 0], y["size"], tolerance=0.02)


@pytest.mark.parametrize(
    ("loss", "target", "message"),
    [
        (losses.mse, np.zeros(3), r"\(samples, 3\), but the target has \(samples,\)"),
        (losses.mse, np.zeros((2, 3)), "3 in the input but 2 in the target"),
        (losses.mse, None, "no target"),
        (losses.cross_entropy, [0, 3, 1], "label 3 is not a whole number from 0 to 2, in sample 1"),
        (losses.cross_entropy, [0, 1, 2**32], "label 4294967296 .* sample 2"),
        (losses.cross_entropy, [0.5, 1, 1], "label 0.5 .* sample 0"),
        (losses.cross_entropy, np.zeros((3, 2)), "class ids of shape"),
        (losses.sigmoid_cross_entropy, -np.eye(3), "target -1.0 is not between 0 and 1"),
    ],
)
def test_a_bad_target_is_named(loss, target, message):
    with pytest.raises(ValueError, match=message):
        value_and_gradient(loss, np.eye(3), target)


def test_a_loss_that_combines_samples_is_evaluated_whole(monkeypatch, rng):
    monkeypatch.setattr(function, "_CHUNK_ELEMENTS", 500)
    x, model = np.sort(rng.standard_normal((999, 1)), 0), dn.Model(nn.Dense(1, init=1), dn.Input(1))
    trainer = dn.Trainer(model, lambda y, _: (y - y.mean(0)) ** 2, dn.optim.sgd(0))
    assert trainer.evaluate(x)["loss"] == pytest.approx(x.var(), rel=1e-5)


def test_metrics(rng):
    logits, labels = rng.standard_normal((300, 8)).round(1), rng.integers(0, 8, 300)
    trainer = dn.Trainer(
        dn.Model(Given(logits), dn.Input((), dtype="int32")), losses.cross_entropy, dn.optim.sgd(0)
    )

    def confidence(output, target):
        return dn.softmax(output).max(-1)

    ranked = np.argsort(-logits, kind="stable") == labels[:, None]
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    expected = {
        "loss": -np.log(shares[np.arange(300), labels]).mean(),
        "accuracy": ranked[:, 0].mean(),
        "top3": ranked[:, :3].sum(1).mean(),
        "confidence": shares.max(1).mean(),
    }
    metrics = ["accuracy", "top3", confidence]
    for batch_size in (None, 7):
        scores = trainer.evaluate(np.arange(300), labels, metrics=metrics, batch_size=batch_size)
        assert scores == pytest.approx(expected, rel=1e-5)
    matrix = dn.metrics.confusion_matrix(logits, labels)
    assert matrix.trace() == ranked[:, 0].sum()
    assert matrix.sum(1).tolist() == np.bincount(labels).tolist()

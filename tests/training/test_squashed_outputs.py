"""A loss that takes logits finds them behind a model's final softmax or sigmoid."""

import numpy as np
import pytest
from support import assert_close, sequences

import dunnock as dn
from dunnock import nn

RNG = np.random.default_rng(0)
X, LABELS = 30 * RNG.standard_normal((9, 4)), np.arange(9) % 3
TAGS, STEPS = RNG.integers(0, 2, (9, 3)), sequences(RNG, [5, 3], 4)


def ending_in(*functions, sequence=False):
    net = nn.Sequential(nn.Dense(3), *functions)
    return dn.Model(net, dn.Input(4, sequence=sequence), seed=0, dtype="float64")


def masked(output, target):
    return dn.losses.Masked(dn.losses.cross_entropy(output, target), target > 0)


@pytest.mark.parametrize(
    ("last", "loss", "data"),
    [
        (dn.softmax, dn.losses.cross_entropy, (X, LABELS)),
        (nn.Sequential(dn.softmax, nn.Flatten()), masked, (X, LABELS)),
        (dn.sigmoid, dn.losses.cross_entropy(label_smoothing=0.1), (X, LABELS)),
        (dn.sigmoid, dn.losses.sigmoid_cross_entropy, (X, TAGS)),
        (dn.softmax, dn.losses.ctc, (STEPS, [[1, 2], [2]])),
    ],
)
def test_it_is_the_loss_of_the_model_without_its_last_function(last, loss, data):
    def results(*ending):
        model = ending_in(*ending, sequence=loss is dn.losses.ctc)
        curvature = dn.Objective(model, loss).gauss_newton(*data, np.arange(15.0))
        trainer = dn.Trainer(model, loss, dn.optim.sgd(0.1))
        return curvature, trainer.step(*data), trainer.evaluate(*data)["loss"], model.get_flat()

    assert_close(results(last), results())


def test_binary_cross_entropy_of_a_softmax_is_that_of_its_probabilities():
    model = ending_in(dn.softmax)
    p = model.predict(X / 30)
    found = dn.Objective(model, dn.losses.sigmoid_cross_entropy).value(X / 30, TAGS)
    assert found == pytest.approx(-np.log(np.where(TAGS, p, 1 - p)).mean())


def test_other_losses_and_the_metrics_see_probabilities():
    model, v = ending_in(dn.sigmoid), np.arange(15.0)
    p, flat = model.predict(X / 30), model.get_flat()
    found = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0)).evaluate(
        X / 30, TAGS, metrics="binary_accuracy"
    )
    assert found["loss"] == pytest.approx(((p - TAGS) ** 2).mean())
    assert found["binary_accuracy"] == pytest.approx(((p > 0.5) == TAGS).mean())
    _, product = dn.Objective(model, dn.losses.mse).gauss_newton(X / 30, TAGS, v)
    model.set_flat(flat + 1e-8 * v)
    slopes = (model.predict(X / 30) - p) / 1e-8
    assert v @ product == pytest.approx(2 * (slopes**2).mean(), rel=1e-5)

"""Optimizers and schedules, step for step against PyTorch."""

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, peer

import dunnock as dn
from dunnock import optim

CASES = [
    ("sgd", "SGD", {}),
    ("sgd", "SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("sgd", "SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("adagrad", "Adagrad", {"weight_decay": 0.1}),
    ("rmsprop", "RMSprop", {}),
    ("rmsprop", "RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True}),
    ("adam", "Adam", {}),
    ("adam", "Adam", {"betas": (0.0, 0.9), "weight_decay": 0.1}),
    ("adamw", "AdamW", {}),
]


@pytest.fixture
def model():
    return dn.Model(mlp(5, 3), dn.Input(4), seed=0, dtype="float64")


@pytest.fixture
def batch(rng):
    return rng.standard_normal((8, 4)), rng.integers(0, 3, 8)


@pytest.mark.parametrize(("ours", "theirs", "options"), CASES)
def test_steps_match_pytorch(ours, theirs, options, model, batch):
    torch = peer("torch")
    weights = [torch.tensor(each, requires_grad=True) for each in model.get_weights().values()]
    optimizer = getattr(torch.optim, theirs)(weights, lr=0.05, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    rule = getattr(optim, ours)(optim.cosine_decay(0.05, 10), **options)
    trainer = dn.Trainer(model, dn.losses.cross_entropy, rule, clip_norm=0.6)
    x, y = map(torch.tensor, batch)
    for _ in range(10):
        optimizer.zero_grad()
        logits = (x @ weights[0] + weights[1]).tanh() @ weights[2] + weights[3]
        loss = torch.nn.functional.cross_entropy(logits, y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 0.6)
        optimizer.step()
        schedule.step()
        assert trainer.step(*batch) == pytest.approx(loss.item(), rel=1e-10)
        assert_close(model.get_weights(), [each.detach() for each in weights], tolerance=1e-9)


def test_schedules():
    def rates(schedule):
        return pytest.approx([schedule(updates) for updates in range(6)])

    assert rates(optim.step_decay(1, 2, factor=0.5)) == [1, 1, 0.5, 0.5, 0.25, 0.25]
    assert rates(optim.step_decay(1, [1, 4])) == [1, 0.1, 0.1, 0.1, 0.01, 0.01]
    assert rates(optim.exponential_decay(32, 0.25, every=2)) == [32, 16, 8, 4, 2, 1]
    assert rates(optim.warm_up(optim.cosine_decay(4, 2, final=2), 2)) == [2, 4, 4, 3, 2, 2]


def moves(model, optimizer, batch):
    """Each weight's change in one step, over its gradient."""
    trainer, before = dn.Trainer(model, dn.losses.cross_entropy, optimizer), model.get_flat()
    gradient = dn.Objective(model, dn.losses.cross_entropy).gradient(*batch)[1]
    trainer.step(*batch)
    return (before - model.get_flat()) / gradient


def test_groups_take_the_first_glob_and_none_freezes(model, batch):
    groups = {"head.bias": None, "head.*": optim.sgd(0.5), "*": optim.sgd(lambda updates: 0.1)}
    assert_close(moves(model, groups, batch), np.repeat([0.1, 0.5, 0], [25, 15, 3]), 1e-9)


def test_rates_per_element(model, batch):
    flat = np.linspace(0, 1, 43)
    assert_close(moves(model, optim.sgd(flat), batch), flat, 1e-9)
    scaled = optim.sgd(0.1).scaled({"head.bias": [1, 2, 3]})
    assert_close(moves(model, scaled, batch), np.r_[[0.1] * 41, 0.2, 0.3], 1e-9)


def test_a_rule_of_the_users_own(model, batch):
    def signed_momentum(direction, step):
        return dn.sign(step.update("mean", 0.5 * step.state("mean") + direction)) / step.count

    trainer = dn.Trainer(model, dn.losses.cross_entropy, optim.Optimizer(0.01, signed_momentum))
    expected, mean = model.get_flat(), 0
    for count in (1, 2, 3):
        mean = 0.5 * mean + trainer.gradient(*batch)[1]
        expected -= 0.01 * np.sign(mean) / count
        trainer.step(*batch)
    assert_close(model.get_flat(), expected)


def test_clipping_tames_a_gradient_whose_square_overflows():
    model = dn.Model(mlp(2), dn.Input(1), seed=0)
    trainer, before = dn.Trainer(model, dn.losses.mse, optim.sgd(1), clip_norm=1), model.get_flat()
    trainer.apply_gradient(np.full(4, 1e30))
    assert_close(model.get_flat(), before - 0.5)


def test_reset_starts_the_optimizer_again(model, batch):
    def make(model):
        return dn.Trainer(
            model, dn.losses.cross_entropy, optim.adagrad(optim.step_decay(1, 1), initial=1)
        )

    trainer = make(model)
    trainer.step(*batch)
    fresh = make(model.copy())
    trainer.reset()
    for each in (trainer, fresh):
        each.step(*batch)
    assert_identical(model.get_flat(), fresh.model.get_flat())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"haed.*": None, "*": optim.sgd(1)}, "matches no trainable weight"),
        (lambda: {"head.*": optim.sgd(1)}, "No glob matches"),
        (lambda: optim.sgd(np.ones(7)), "don't fit"),
        (lambda: optim.sgd(-1), "rate must be"),
        (lambda: optim.sgd(1, nesterov=True), "needs a momentum"),
    ],
)
def test_a_bad_optimizer_is_named(make, message, model):
    with pytest.raises(ValueError, match=message):
        dn.Trainer(model, dn.losses.mse, make())

"""`model.apply` and optimizers as tensor code, held to what a trainer does."""

import numpy as np
import pytest
from support import assert_close, mlp, sequences

import dunnock as dn
from dunnock import nn, optim


def lion(direction, step):
    mean = step.state("mean", initial=0.5)
    step.update("mean", 0.99 * mean + 0.01 * direction)
    return dn.sign(0.9 * mean + 0.1 * direction) * (2 if step.name == "head.bias" else 1)


# Each takes a function that makes its numbers tensors, or leaves them alone.
OPTIMIZERS = {
    "sgd": lambda n: optim.sgd(n(0.1), momentum=n(0.8), dampening=n(0.3), weight_decay=n(0.1)),
    "no momentum": lambda n: optim.sgd(n(0.1), momentum=n(0.0), dampening=n(0.3)),
    "nesterov": lambda n: optim.sgd(optim.step_decay(n(0.1), 2), momentum=n(0.8), nesterov=True),
    "adagrad": lambda n: optim.adagrad(optim.step_decay(0.1, [1, 3]), initial=n(0.2)),
    "rmsprop": lambda n: optim.rmsprop(
        optim.exponential_decay(n(0.01), n(0.5), every=3), alpha=n(0.9), centered=True, momentum=0.5
    ),
    "adam": lambda n: optim.adam(n(0.01), betas=(n(0.0), n(0.9)), epsilon=n(1e-3)),
    "adamw": lambda n: optim.adamw(optim.warm_up(optim.cosine_decay(n(0.1), 2, final=0.01), 2)),
    "by name": lambda n: optim.adam().scaled({"head.bias": n(3.0)}).scaled(np.arange(26) / 9),
    "own rule": lambda n: optim.Optimizer(n(0.01), lion),
}


def small_model(seed=0, backend="numpy"):
    return dn.Model(mlp(4, 2), dn.Input(3), seed=seed, dtype="float64", backend=backend)


def train(model, optimizer, weights, x, y, steps=5):
    def step(carry, _):
        weights, state = carry
        gradient = dn.grad(lambda w: dn.losses.mse(model.apply(w, x), y).mean())(weights)
        return optimizer.update(weights, gradient, state), None

    return dn.loop(step, (weights, optimizer.init(weights)), length=steps)[0][0]


def by_a_trainer(model, optimizer, x, y, steps=5):
    trainer = dn.Trainer(model, dn.losses.mse, optimizer)
    for _ in range(steps):
        trainer.step(x, y)
    return model.get_weights()


@pytest.mark.parametrize("number", [float, dn.asarray])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_takes_a_trainers_steps(name, number, rng):
    x, y, model = rng.standard_normal((6, 3)), rng.standard_normal((6, 2)), small_model()
    run = dn.jit(lambda w: train(model, OPTIMIZERS[name](number), w, x, y), backend="numpy")
    assert_close(run(model.get_weights()), by_a_trainer(model, OPTIMIZERS[name](float), x, y))


def test_whole_runs_are_mapped_over_seeds_and_rates(rng):
    x, y = rng.standard_normal((6, 3)), rng.standard_normal((6, 2))
    models, rates = [small_model(seed) for seed in range(3)], np.array([0.1, 0.01, 0.03])
    stacked = dn.tree_map(lambda *each: np.stack(each), *(m.get_weights() for m in models))
    run = dn.vmap(lambda weights, rate: train(models[0], optim.adam(rate), weights, x, y))
    found = run(stacked, rates)
    for number, model in enumerate(models):
        expected = by_a_trainer(model, optim.adam(rates[number]), x, y)
        assert_close({name: each[number] for name, each in found.items()}, expected)
    with pytest.raises(ValueError, match=r"rate must be at least 0 .* not -0\.1"):
        run(stacked, -rates)


def test_an_optimizer_updates_any_tree_of_arrays():
    weights = [{"a": np.ones(2, "float32")}, (np.float32(3), None)]
    optimizer = optim.sgd(0.5, momentum=0.5)
    weights, state = optimizer.update(weights, weights, optimizer.init(weights))
    optimizer.rate = 0.25
    weights, state = optimizer.update(weights, weights, state)
    assert weights[0]["a"].dtype == "float32" and state["updates"] == 2
    assert_close(weights, [{"a": np.full(2, 0.25)}, (0.75, None)])


def test_an_optimizer_refuses_what_it_cannot_use():
    weights, adam = {"w": np.ones(2)}, optim.adam()
    with pytest.raises(ValueError, match="its gradient is"):
        adam.update(weights, {"w": np.ones(1)}, adam.init(weights))
    with pytest.raises(ValueError, match="from another optimizer"):
        adam.update(weights, weights, optim.sgd(0.1).init(weights))
    with pytest.raises(ValueError, match="only a Trainer"):
        optim.adam(optim.on_plateau(0.1)).update(weights, weights, adam.init(weights))


def test_apply_gives_a_steps_statistics_and_gradient(rng):
    net = nn.Sequential(nn.Rescale(1.0, 2.0), nn.Dense(4), nn.BatchNorm(), nn.Dense(2))
    model = dn.Model(net, dn.Input(3), dtype="float64", backend="numpy")
    x, y = rng.standard_normal((6, 3)), rng.standard_normal((6, 2))

    def loss(weights):
        output, statistics = model.apply(weights, x, training=True)
        return dn.losses.mse(output, y).mean(), statistics

    weights = model.get_weights()
    gradient, statistics = dn.jit(dn.grad(loss, has_aux=True), backend="numpy")(weights)
    assert list(statistics) == ["2.running_mean", "2.running_variance"]
    assert list(model.get_weights(trainable=False)) == ["0.offset", "0.scale", *statistics]
    moved = {name: weights[name] - gradient[name] for name in weights} | statistics
    assert_close(moved, by_a_trainer(model, optim.sgd(1.0), x, y, 1))


def test_apply_takes_any_batch_axes_and_some_of_the_weights(rng):
    model, x = small_model(), rng.standard_normal((2, 5, 3))
    expected = model.predict(x.reshape(10, 3)).reshape(2, 5, 2) + 1
    for part in (np.s_[:], np.s_[0], np.s_[0, 0]):
        assert_close(model.apply({"head.bias": np.ones(2)}, x[part]), expected[part])
    with pytest.raises(ValueError, match=r"no weight 'head\.bais'"):
        model.apply({"head.bais": np.ones(2)}, x)
    with pytest.raises(ValueError, match=r"Expected shape \(2,\) for 'head.bias'"):
        model.apply({"head.bias": np.ones((5, 2))}, x)
    with pytest.raises(ValueError, match="takes a tensor of shape"):
        model.apply({}, x[..., :2])


def test_apply_runs_sequences_as_arrays_or_as_rows(rng):
    net = nn.Sequential(nn.Conv1d(3, 2, stride=2), nn.GRU(3))
    models = [
        dn.Model(net, dn.Input(2, sequence=True), seed=n, dtype="float64", backend="numpy")
        for n in range(2)
    ]
    stacked = dn.tree_map(lambda *each: np.stack(each), *(m.get_weights() for m in models))
    x, ragged = rng.standard_normal((3, 6, 2)), dn.Ragged(sequences(rng, [4, 7], 2))
    expected = np.array([list(model.predict(x)) for model in models])
    assert_close(dn.jit(dn.vmap(models[0].apply, (0, None)), backend="numpy")(stacked, x), expected)
    assert_close(models[0].apply(models[1].get_weights(), x[1]), expected[1, 1])
    assert_close(models[0].apply(models[1].get_weights(), ragged), models[1].predict(ragged))


@pytest.mark.parametrize("bad", [2**32 + 1, 1.5])
def test_apply_refuses_an_id_that_a_cast_would_change(bad):
    model = dn.Model(nn.Embedding(5, 2), dn.Input((), dtype="int32"), backend="numpy")
    assert_close(model.apply({}, np.array([3.0, 1.0])), model.predict([3, 1]))
    with pytest.raises(ValueError, match=f"input {bad} is not a whole number"):
        model.apply({}, np.array([3, bad]))


def test_apply_draws_anew_for_each_pass_and_member():
    model = dn.Model(nn.Dropout(0.5), dn.Input(64), backend="numpy")

    def passes(x):
        return dn.loop(lambda _, __: (None, model.apply({}, x, training=True)[0]), None, length=2)[
            1
        ]

    masks = dn.jit(dn.vmap(passes), backend="numpy", seed=0)(np.ones((2, 64)))
    assert len(np.unique(masks.reshape(4, 64), axis=0)) == 4

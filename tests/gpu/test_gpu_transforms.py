"""Loops, `vmap` and training as tensor code on the CUDA back end, beside the evaluator."""

import numpy as np
import pytest
from gpus import assert_matches_on_gpu
from support import assert_close, mlp, sequences

import dunnock as dn
from dunnock import nn


@dn.custom_vjp
def rounded(x):
    return dn.round(x)


rounded.defvjp(lambda x: (rounded(x), x), lambda x, d: (d * dn.cos(x),))


def through_a_loop(w, x):
    return dn.loop(lambda h, v: (dn.tanh(h @ w + v), h.sum()), x[0], x)[1].sum()


def until_small(w, x):
    shrink = lambda h: 0.5 * dn.tanh(h @ w) * abs(h).max()  # noqa: E731
    return dn.while_loop(lambda h: abs(h).max() > 0.3, shrink, x[0], max_steps=6).sum()


def loops_in_a_loop(w, x):
    return dn.loop(lambda total, v: (total + through_a_loop(w, x * v), None), 0.0, x[:2])[0]


FUNCTIONS = {
    "loop": dn.value_and_grad(through_a_loop),
    "hand-written": dn.grad(lambda w, x: (rounded(x @ w) * x).sum()),
    "hessian": lambda w, x: dn.hessian(lambda v: dn.tanh(v @ w).sum())(x[0]),
}
SLOW = {"while": dn.value_and_grad(until_small), "nested": dn.value_and_grad(loops_in_a_loop)}


@pytest.mark.parametrize(
    "name", [*FUNCTIONS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_mapped_transforms(name, rng):
    w, x = rng.standard_normal((3, 3)), rng.standard_normal((5, 4, 3))
    assert_matches_on_gpu(dn.vmap((FUNCTIONS | SLOW)[name], (None, 0)), w, x)


@pytest.mark.slow
def test_whole_runs_are_mapped_over_rates(rng):
    model = dn.Model(mlp(4, 3), dn.Input(3), seed=0, dtype="float64", backend="numpy")

    def run(weights, x, rate):
        optimizer = dn.optim.adam(dn.optim.cosine_decay(rate, 4))

        def step(carry, batch):
            gradient = dn.grad(lambda w: dn.losses.mse(model.apply(w, batch), batch).mean())
            return optimizer.update(carry[0], gradient(carry[0]), carry[1]), None

        return dn.loop(step, (weights, optimizer.init(weights)), x)[0]

    x, rates = rng.standard_normal((3, 5, 3)), np.array([0.1, 0.01])
    assert_matches_on_gpu(dn.vmap(run, (None, None, 0)), model.get_weights(), x, rates)


@pytest.mark.slow
def test_an_ensemble_with_a_loop_trains_beside_a_shared_input(rng):
    member = nn.Sequential(nn.Final(nn.GRU(3)), nn.Dropout(0.2), nn.Dense(2))
    members, field = nn.Ensemble(member, 3), nn.Dense(2)

    def net(x, edge):
        flowed = dn.loop(lambda h, _: (dn.tanh(field(h)), None), members(x), length=2)[0]
        return flowed, field(edge)

    def loss(output, target):
        return {"x": (output[0] ** 2).sum((1, 2)), "edge": target["weight"] * output[1] ** 2}

    inputs, results = {"x": dn.Input(2, sequence=True), "edge": dn.Input(2)}, []
    x = {"x": sequences(rng, [3, 0, 2, 4], 2), "edge": dn.Shared(rng.standard_normal((3, 2)))}
    for backend in ("cuda", "numpy"):
        model = dn.Model(net, inputs, seed=0, dtype="float64", backend=backend)
        trainer = dn.Trainer(model, loss, dn.optim.sgd(0.1))
        history = trainer.fit(x, {"weight": 2.0}, batch_size=2, progress=False)
        results.append(
            [
                dict(history),
                model.get_weights(),
                model.apply({}, x | {"x": dn.Ragged(x["x"])}),
            ]
        )
    assert_close(*results, 1e-8)

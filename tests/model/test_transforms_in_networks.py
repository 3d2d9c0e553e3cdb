"""Loops and hand-written gradients in cells, streams and losses, beside their plain forms."""

import numpy as np
import pytest
from support import assert_close, sequences

import dunnock as dn
from dunnock import nn

STEPS = dn.Input(3, sequence=True)


@dn.custom_vjp
def squash(x):
    return dn.tanh(x)


squash.defvjp(lambda x: (squash(x), x), lambda x, d: (d * (1 - squash(x) ** 2),))


def plain(layer, x):
    return dn.tanh(layer(dn.tanh(layer(x) + x[:, 1:2])) + x[:, :1])


def looped(layer, x):
    def one(row):
        step = lambda h, shift: (dn.tanh(layer(h) + shift),) * 2  # noqa: E731
        return dn.loop(step, row, row[:2], reverse=True)[1][0]

    return dn.vmap(one)(x)


def until(layer, x):
    def one(row):
        step = lambda c: (c[0] - 1, dn.tanh(layer(c[1]) + row[c[0]]))  # noqa: E731
        return dn.while_loop(lambda c: c[0] >= 0, step, (1, row), max_steps=3)[1]

    return dn.vmap(one)(x)


def hand_written(layer, x):
    return squash(layer(squash(layer(x) + x[:, 1:2])) + x[:, :1])


def model_of(form, inputs, *, in_a_cell=False, backend="numpy"):
    layer = nn.Dense(3)

    def net(x):
        if in_a_cell:
            return dn.scan(lambda h, step: (form(layer, h + step),) * 2, dn.zeros(3), x)[1]
        return form(layer, x)

    return dn.Model(net, inputs, seed=0, dtype="float64", backend=backend)


@pytest.mark.parametrize("in_a_cell", [False, True])
@pytest.mark.parametrize("form", [looped, until, hand_written])
def test_it_streams_and_trains_on_sequences(form, in_a_cell, rng):
    x, results = sequences(rng, [3, 0, 2], 3), []
    for each in (form, plain):
        model = model_of(each, STEPS, in_a_cell=in_a_cell)
        dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1)).step(x, x)
        stream = model.stream()
        results.append([stream(x[0][0]), stream.process(x[0][1:]), model.get_flat()])
    assert_close(*results)


def test_a_cell_with_dropout_on_its_state_streams(rng):
    model = model_of(lambda layer, h: nn.Dropout(0.5)(layer(h)), STEPS, in_a_cell=True)
    x, stream = rng.standard_normal((3, 3)), model.stream()
    assert_close(np.array([*map(stream, x)]), model.predict_one(x))


@pytest.mark.parametrize("form", [looped, until])
def test_a_loop_runs_on_fixed_shapes_as_on_rows(form, rng):
    x, results = rng.standard_normal((2, 3)), []  # As many rows as passes, so that a swap shows.
    for each in (form, plain):
        model = model_of(each, dn.Input(3))
        own = dn.Objective(model, dn.losses.mse).per_sample_gradients(x, x)
        results.append([model.predict_one(x[0]), model.apply({}, x), own])
    assert_close(*results)


def test_a_mask_keeps_nan_out_of_a_loop_in_a_loss(rng):
    def gradient(score):
        loss = lambda y, t: dn.losses.Masked(score(y, t), t[:, 0] == t[:, 0])  # noqa: E731
        return dn.Objective(model, loss).gradient(x, target)[1]

    def by_a_loop(y, t):
        return dn.loop(lambda total, each: (total + each**2 / 3, None), 0.0, y - t)[0]

    model, (x, target) = model_of(plain, dn.Input(3)), rng.standard_normal((2, 4, 3))
    target[1] = np.nan
    assert_close(gradient(dn.vmap(by_a_loop)), gradient(dn.losses.mse))


def test_what_a_loop_cannot_do_in_a_network_is_named():
    def repeated(layer, x, length=65):
        return dn.loop(lambda h, _: (layer(h), None), x, length=length)[0]

    with pytest.raises(dn.ShapeError, match="at most 64, not 65"):
        model_of(repeated, STEPS, in_a_cell=True)
    with pytest.raises(dn.ShapeError, match="running_mean' is updated inside a loop"):
        dn.Model(lambda x: repeated(nn.BatchNorm(), x), dn.Input(3))


def evaluated(function, *arguments):
    return dn.jit(function, backend="numpy")(*arguments)


def test_a_hand_written_gradient_holds_for_the_calls_that_it_makes_itself():
    steeper = dn.custom_vjp(lambda x, *, scale=1: dn.exp(x))
    steeper.defvjp(lambda x: (steeper(x),) * 2, lambda y, d: (2 * y * d,))
    assert evaluated(dn.grad(dn.grad(dn.grad(steeper))), 0.0) == 8
    with pytest.raises(TypeError, match="positional arguments"):
        steeper(1.0, scale=2)


def test_a_result_that_is_returned_twice_gets_both_cotangents():
    assert evaluated(lambda x: dn.vjp(lambda v: (v * v,) * 2, x)[1]((1.0, 2.0)), 5.0) == (30,)


@pytest.mark.parametrize(
    "carry, step",
    [
        (np.int32(0), lambda total, x: (total + x, None)),
        (False, lambda total, x: (total + x, None)),
        (np.zeros(2), lambda total, x: ((x, x), None)),
        ({"a": 0.0}, lambda total, x: (total.update(a=dn.ones(2)) or total, None)),
    ],
)
def test_a_carry_is_never_changed_to_fit(carry, step):
    with pytest.raises(dn.ShapeError, match="carry enters a pass as"):
        dn.loop(step, carry, np.array([2**40]))

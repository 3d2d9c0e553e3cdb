import gc
import weakref

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, peer, sequences

import dunnock as dn
from dunnock import nn


def small(seed=0, **options):
    return dn.Model(mlp(8, 2), dn.Input(3), seed=seed, **options)


def normed(seed=0, **options):
    layers = nn.Dense(8), nn.BatchNorm(), nn.Dropout(0.5, name="hidden"), nn.Dense(2, name="head")
    return dn.Model(nn.Sequential(*layers), dn.Input(3), seed=seed, **options)


def trainer_of(model, optimizer=None):
    return dn.Trainer(model, dn.losses.mse, optimizer or dn.optim.adam(0.01))


def critic_net(state, action):
    return mlp(8, 1)(dn.concatenate([state, action], axis=-1))


@pytest.fixture
def x(rng):
    return rng.standard_normal((16, 3), np.float32)


@pytest.fixture
def y(rng):
    return rng.standard_normal((16, 2), np.float32)


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_blend_moves_every_weight(backend, x, y):
    ours, theirs = normed(0, backend=backend), normed(1, backend="numpy")
    trainer_of(theirs).step(x, y)
    before, towards = ours.get_weights(), theirs.get_weights()
    ours.blend(theirs, 0)
    assert_identical(ours.get_weights(), before)
    for amount in (0.005, 0.75):
        ours.blend(theirs, amount)
        before = {name: (1 - amount) * before[name] + amount * towards[name] for name in before}
        assert_close(ours.get_weights(), before, 1e-6)
    for amount in (1, 0.3):
        ours.blend(theirs, amount)
        assert_identical(ours.get_weights(), towards)
    assert_identical(theirs.get_weights(), towards)


def test_blending_does_not_keep_the_other_model_alive():
    model, other = small(), small(1)
    model.blend(other, 0.5)
    array = weakref.ref(other.internals.weights.arrays["head.bias"])
    del other
    gc.collect()
    gc.collect()
    assert array() is None


def test_predict_one_sees_every_change_at_once(x, y):
    model, other = small(), small(1)
    changes = [
        lambda: trainer_of(model).step(x, y),
        lambda: model.blend(other, 0.5),
        lambda: model.copy_from(other),
        lambda: model.set_flat(model.get_flat() * 2),
    ]
    for change in changes:
        before = model.predict_one(x[0])
        change()
        w = model.get_weights()
        expected = np.tanh(x[0] @ w["0.weight"] + w["0.bias"]) @ w["head.weight"] + w["head.bias"]
        assert abs(expected - before).max() > 1e-3
        assert_close(model.predict_one(x[0]), expected)


def test_copy_and_compare(x, y):
    model = normed(backend="numpy")
    copy = model.copy()
    assert model.compare(copy) == {}
    copy.set_weights({"head.bias": [0.25, -0.5], "1.running_mean": np.full(8, np.nan)})
    found = model.compare(copy)
    assert list(found) == ["1.running_mean", "head.bias"]
    assert found["head.bias"] == 0.5 and np.isnan(found["1.running_mean"])
    assert copy.compare(copy.copy()) == {}
    copy.copy_from(model)
    assert model.compare(copy) == {}


def test_models_that_do_not_match_raise():
    model, scaled = small(), small()
    model.blend(scaled, 0.5)
    scaled.set_scaling(input=(0, 1))
    before = model.get_weights()
    for other, message in [(dn.Model(mlp(8, 3), dn.Input(3)), r"\(8, 3\)"), (scaled, "missing")]:
        for action in (model.copy_from, model.compare, lambda m: model.blend(m, 0.5)):
            with pytest.raises(ValueError, match=f"don't match.*{message}"):
                action(other)
    for amount in (-0.1, 1.5, np.nan, "1"):
        with pytest.raises(ValueError, match="from 0 to 1"):
            model.blend(small(1), amount)
    with pytest.raises(TypeError, match=r"another dn\.Model"):
        model.copy_from(before)
    assert_identical(model.get_weights(), before)


def test_activations_and_replacements(x, rng):
    model, new = small(), rng.standard_normal((16, 8), np.float32)
    w = model.get_weights()
    assert_close(model.activations(x)["0"], x @ w["0.weight"])
    expected = np.tanh(new) @ w["head.weight"]
    assert_close(model.predict(x, replace={"0": new}), expected)
    assert_close(model.predict(x, replace={"0": new[3].tolist()}), np.tile(expected[3], (16, 1)))
    for row in (0, 1):
        assert_close(model.predict_one(x[0], replace={"0": new[row]}), expected[row])
    assert_close(model.predict_one(x[0], replace={"0": new[2]}, noise={"0": 0}), expected[2])


def test_noise_is_gaussian_fresh_and_passes_through_later_layers(x):
    model, std = small(), np.array([0.5, 2], np.float32)
    clean = model.predict_one(x[0])
    ones = np.array([model.predict_one(x[0], noise={"head": std}) for _ in range(4000)])
    batch = model.predict(np.tile(x[0], (4000, 1)), noise={"head": std})
    for draws in ((ones - clean) / std, (batch - clean) / std):
        assert peer("scipy.stats").kstest(draws.ravel(), "norm").pvalue > 0.01
        assert abs(np.corrcoef(draws[1:, 0], [draws[:-1, 0], draws[1:, 1]])[0, 1:]).max() < 0.06
    assert_identical(model.predict_one(x[0]), clean)

    model.set_weights({"head.weight": np.eye(8, 2)})  # Now the outputs are two of the tanh units.
    assert 0.99 < abs(model.predict(x, noise={"0": 100.0})).max() <= 1


def test_noise_follows_the_seed(x):
    def draws(model):
        return [model.predict_one(x[0], noise={"0": 0.1 * n}) for n in (1, 2, 3)]

    model = small()
    assert_identical(draws(model.copy()), draws(small()))
    assert_close(draws(small(backend="numpy")), draws(small()))
    assert not np.allclose(draws(model.copy(seed=1)), draws(model))


def test_edits_of_a_sequence_model(rng):
    net = nn.Sequential(nn.GRU(4, name="gru"), nn.Dense(2, name="head"))
    model = dn.Model(net, dn.Input(3, sequence=True), seed=0, backend="numpy")
    [x], [new] = sequences(rng, [500], 3), sequences(rng, [500], 4)
    expected = new @ model.get_weights()["head.weight"]
    assert_close(model.predict_one(x, replace={"gru": new}), expected)
    assert_close(model.predict_one(x, replace={"gru": new[0]})[7], expected[0])
    noise = model.predict_one(x, noise={"head": 3}) - model.predict_one(x)
    assert noise.std() == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": {"tail": 1.0}}, "no layer 'tail'"),
        ({"noise": {"head": -1.0}}, "can't be -1"),
        ({"noise": {"head": np.nan}}, "can't be nan"),
        ({"noise": {"head": np.ones(3)}}, r"shape \(2,\)"),
        ({"noise": 0.1}, "dicts"),
        ({"replace": {"head": np.ones(3)}}, "the replacement for 'head'"),
    ],
)
def test_bad_edits(options, message, x):
    model = small()
    with pytest.raises(ValueError, match=message):
        model.predict(x, **options)
    with pytest.raises(ValueError, match=message):
        model.predict_one(x[0], **options)


def test_backward_equals_pytorchs_in_the_users_units(x, y):
    torch, model = peer("torch"), small()
    model.set_scaling(input=([1, 2, 3], [0.5, 0, 2]), output=(4, [0.1, 3]))
    w = {name: torch.tensor(v, requires_grad=True) for name, v in model.get_weights().items()}
    given = torch.tensor(x, requires_grad=True)
    normal = (given + w["scaling.input.offset"]) * w["scaling.input.scale"]
    output = (normal @ w["0.weight"] + w["0.bias"]).tanh() @ w["head.weight"] + w["head.bias"]
    (output / w["scaling.output.scale"] - 4).backward(torch.tensor(y))
    flat = np.concatenate([v.grad.ravel() for name, v in w.items() if "scaling" not in name])
    assert_close(model.backward(x, y), (given.grad.numpy(), flat))


def test_backward_with_sequences_ids_and_several_outputs(rng):
    def net(frames, speaker):
        states = nn.GRU(4)(nn.Conv1d(3, 2)(frames))
        return {"steps": states, "last": nn.Last()(states) * nn.Embedding(3, 4)(speaker)}

    inputs = {"frames": dn.Input(3, sequence=True), "speaker": dn.Input((), dtype="int32")}
    model = dn.Model(net, inputs, seed=0, dtype="float64", backend="numpy")
    frames, flat = dn.Ragged(sequences(rng, [5, 3], 3)), model.get_flat()
    dy = {"steps": dn.Ragged(sequences(rng, [4, 2], 4)), "last": rng.standard_normal((2, 4))}
    move, turn = rng.standard_normal(frames.values.shape), rng.standard_normal(flat.shape)

    def total(distance):
        moved = model.copy()
        moved.set_flat(flat + distance * turn)
        shifted = dn.Ragged.from_values(frames.values + distance * move, frames.lengths)
        y = moved.predict({"frames": shifted, "speaker": [2, 0]})
        return (y["steps"].values * dy["steps"].values).sum() + (y["last"] * dy["last"]).sum()

    x = {"frames": frames, "speaker": [2, 0]}
    dx, dw = model.backward(x, dy)
    assert dx["speaker"] is None
    slope = (dx["frames"].values * move).sum() + dw @ turn
    assert slope == pytest.approx((total(1e-6) - total(-1e-6)) / 2e-6, rel=1e-6)
    assert_close(sum(model.backward(x, {key: dy[key]})[1] for key in dy), dw)
    with pytest.raises(ValueError, match="nested as the outputs"):
        model.backward(x, dy["last"])
    with pytest.raises(ValueError, match="Expected 4 steps"):
        model.backward(x, {"steps": sequences(rng, [5, 3], 4)})


def test_a_critic_in_a_loss_is_read_live_and_not_trained(x):
    actor = small()
    critic = dn.Model(critic_net, {"state": dn.Input(3), "action": dn.Input(2)}, seed=1)
    trainer = dn.Trainer(actor, lambda action, state: -critic(state, action), dn.optim.sgd(0.1))
    for _ in range(2):
        given = {"state": x, "action": actor.predict(x)}
        slope = critic.backward(given, np.full((16, 1), -1 / 16))[0]["action"]
        expected, kept = actor.get_flat() - 0.1 * actor.backward(x, slope)[1], critic.get_flat()
        assert trainer.step(x, x) == pytest.approx(-critic.predict(given).mean(), rel=1e-5)
        assert_close(actor.get_flat(), expected)
        assert_identical(critic.get_flat(), kept)
        critic.set_flat(-2 * kept)
    with pytest.raises(ValueError, match=r"takes the inputs \['state', 'action'\]"):
        dn.Objective(actor, lambda action, state: critic(action)).value(x, x)


def test_a_dicts_order_never_matters(x):
    model = dn.Model(lambda a, b: a - 2 * b, {"a": dn.Input(3), "b": dn.Input(3)})
    one, other = x[0], x[1]
    for given in [{"b": one, "a": one}, {"b": one, "a": other}, {"a": one, "b": other}] * 2:
        assert_close(model.predict_one(given), given["a"] - 2 * given["b"])


def test_a_model_inside_a_network_is_live_until_saved(x, tmp_path):
    inner = small()
    outer = dn.Model(nn.Sequential(inner, nn.Dense(1)), dn.Input(3), seed=0)
    assert list(outer.get_weights()) == ["1.weight", "1.bias"]
    before = outer.predict(x)
    outer.save(tmp_path / "outer.safetensors")
    inner.set_flat(0 * inner.get_flat())
    assert before.any() and not outer.predict(x).any()
    assert_close(dn.load(tmp_path / "outer.safetensors").predict(x), before)


def test_as_layer_fine_tunes_a_copy_with_a_new_head(x, y, tmp_path):
    old = normed(backend="numpy")
    old.fit_scaling(3 * x + 1, y)
    trainer_of(old).step(x, y)
    kept = old.get_weights()
    net = nn.Sequential(old.as_layer("hidden", name="body"), nn.Dense(1, name="head"))
    new = dn.Model(net, dn.Input(3), seed=5)
    assert not [name for name in new.get_weights() if name.startswith("body.head")]
    assert_close(new.activations(x)["body"], old.activations(x)["hidden"])
    assert_close(new.activations(x)["body.0"], old.activations(x)["0"])

    before, trainer = new.copy(), trainer_of(new, {"body.1.*": None, "*": dn.optim.sgd(0.1)})
    assert trainer.gradient(x, y[:, 0])[0] != trainer.gradient(x, y[:, 0])[0]  # Dropout is on.
    trainer.step(x, y[:, 0])
    changed = new.compare(before).keys()
    assert {"body.0.weight", "body.1.running_mean", "head.weight"} <= changed
    assert not {"body.1.weight", "body.scaling.input.scale"} & changed
    assert_identical(old.get_weights(), kept)
    new.save(tmp_path / "new.safetensors")
    assert_identical(dn.load(tmp_path / "new.safetensors").predict(x), new.predict(x))


def test_as_layer_keeps_a_whole_model_in_another_float_type(x, y):
    old = small(backend="numpy")
    old.fit_scaling(x, 5 * y)
    new = dn.Model(old.as_layer(), dn.Input(3), dtype="float64", backend="numpy")
    assert new.compare(old) == {}
    assert trainer_of(new).step(x, y) == pytest.approx(trainer_of(old).step(x, y), rel=1e-5)
    with pytest.raises(ValueError, match="no layer 'tail'"):
        old.as_layer("tail")

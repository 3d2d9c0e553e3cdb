import pickle

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, sequences

import dunnock as dn
from dunnock import nn
from dunnock.model.model import from_record
from dunnock.network.scaling import with_scaling


def small(**options):
    return dn.Model(mlp(8, 2), dn.Input(3), seed=0, **options)


def two_heads():
    def net(state, action):
        joined = dn.concatenate([state, nn.Embedding(4, 2)(action)], axis=-1)
        return {"value": nn.Dense(1)(joined), "logits": nn.Dense(4)(joined)}

    inputs = {"state": dn.Input(3), "action": dn.Input((), dtype="int32")}
    return dn.Model(net, inputs, seed=0, backend="numpy")


@pytest.fixture
def data(rng):
    x = rng.normal([100, -3, 0], [20, 0.1, 1e-3], (64, 3))
    return x, rng.normal([5e3, 1], [300, 0.01], (64, 2))


def standard(values):
    return (values - values.mean(0)) / values.std(0)


def test_predict_works_in_the_users_units(data):
    (x, y), plain, model = data, small(dtype="float64"), small(dtype="float64")
    model.predict_one(x[0])  # What was compiled before the scaling must not be used after it.
    model.fit_scaling(x, y)
    expected = plain.predict(standard(x)) * y.std(0) + y.mean(0)
    assert_close(model.predict(x), expected)
    assert_close(model.predict_one(x[0]), expected[0])
    assert_close(model.activations(x)["scaling.input"], standard(x))
    assert_identical(model.get_flat(), plain.get_flat())


def test_training_sees_normalised_targets_and_metrics_do_not(data):
    (x, y), plain, model = data, small(dtype="float64"), small(dtype="float64")
    ours, theirs = (dn.Trainer(m, dn.losses.mse, dn.optim.adam(0.01)) for m in (model, plain))
    model.fit_scaling(x, y)
    for _ in range(3):
        assert ours.step(x, y) == pytest.approx(theirs.step(standard(x), standard(y)), rel=1e-10)
    assert_close(model.get_flat(), plain.get_flat(), 1e-9)
    figures = ours.evaluate(x, y, metrics="mse")
    assert figures["mse"] == pytest.approx(((model.predict(x) - y) ** 2).mean())
    assert figures["loss"] == pytest.approx(theirs.evaluate(standard(x), standard(y))["loss"])


def test_a_scaling_is_saved_copied_and_pickled(data, tmp_path):
    (x, y), model = data, small(backend="numpy")
    model.fit_scaling(x, y)
    model.save(tmp_path / "scaled.safetensors")
    loaded = dn.load(tmp_path / "scaled.safetensors", backend="numpy")
    for other in (loaded, model.copy(), pickle.loads(pickle.dumps(model))):
        assert_identical(other.predict(x), model.predict(x))
        assert_identical(other.get_scaling(), model.get_scaling())
        losses = (dn.Objective(each, dn.losses.mse).value(x, y) for each in (model, other))
        assert len(set(losses)) == 1


def test_a_record_can_be_scaled_and_an_input_scale_can_be_zero(rng):
    plain, x = small(backend="numpy"), rng.standard_normal((5, 3))
    record = with_scaling(plain.internals.record({}), input=(1, [2, 0, 3]), output=([4, 5], 0.5))
    model = from_record(record, "numpy")
    assert_close(model.predict(x), plain.predict((x + 1) * [2, 0, 3]) / 0.5 - [4, 5])
    assert plain.get_scaling() == {"input": None, "output": None}


def test_constant_features_are_centred_and_tiny_ones_kept(rng):
    noise = rng.standard_normal(1000)
    columns = [np.full(1000, 0.1), 1e6 + 0.05 * noise, 1e-20 * noise, 0 * noise, 1e-9 + 0 * noise]
    model = dn.Model(nn.Dense(1), dn.Input(5))
    model.fit_scaling(np.stack(columns, 1).astype("float32"))
    offset, scale = model.get_scaling()["input"]
    np.testing.assert_allclose(scale, [1, 1, 1e20 / noise.std(), 1, 1], rtol=1e-5)
    np.testing.assert_allclose(offset[:2], [-0.1, -1e6], rtol=1e-6)


def test_running_moments_equal_those_of_all_the_data(rng):
    x, moments = rng.normal(1e8, [1, 1e3], (1000, 2)), dn.Moments()
    for part in np.split(x, [1, 1, 300]):
        moments.update(part)
    for bad in ([[1, np.nan]], np.zeros((4, 3)), np.zeros(2)):
        with pytest.raises(ValueError, match=r"Feature 1 has NaN|rows of 2 features"):
            moments.update(bad)
    assert moments.count == 1000
    np.testing.assert_allclose([moments.mean, moments.std], [x.mean(0), x.std(0)], rtol=1e-8)


def test_values_change_under_a_running_trainer_but_the_graph_cannot(data):
    (x, y), model = data, small(backend="numpy")
    model.set_scaling(input=(0, 1))
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.0))
    before = trainer.step(x, y)
    model.fit_scaling(dn.Moments(x))
    assert before != trainer.step(x, y) == pytest.approx(((model.predict(x) - y) ** 2).mean())
    kept = model.get_weights()
    with pytest.raises(ValueError, match="can't be added"):
        model.fit_scaling(2 * x, y)
    assert_identical(model.get_weights(), kept)
    model.copy().fit_scaling(x, y)


def test_named_inputs_and_outputs(rng):
    model, plain = two_heads(), two_heads()
    x = {"state": rng.normal(9, 3, (20, 3)), "action": rng.integers(4, size=20)}
    y = {"value": rng.normal(-50, 7, 20), "label": rng.integers(4, size=20)}
    model.fit_scaling(x, {"value": y["value"]})

    def loss(output, target):
        error = (output["value"][:, 0] - target["value"]) ** 2
        return error + dn.losses.cross_entropy(output["logits"], target["label"])

    normalised = x | {"state": standard(x["state"])}, y | {"value": standard(y["value"])}
    expected = dn.Objective(plain, loss).value(*normalised)
    assert dn.Objective(model, loss).value(x, y) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="same key"):
        dn.Objective(model, loss).value(x, {"label": y["label"]})


def test_sequences_streams_and_running_statistics(rng):
    net = nn.Sequential(nn.BatchNorm(), nn.GRU(4), nn.Dense(2))
    model = dn.Model(net, dn.Input(3, sequence=True), seed=0, backend="numpy")
    x, y = ([50 + 9 * each for each in sequences(rng, [5, 2], n)] for n in (3, 2))
    model.fit_scaling(x, y)
    assert dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1)).step(x, y) < 5
    assert abs(model.get_weights()["0.running_mean"]).max() < 1e-5
    stream = model.stream()
    assert_close(np.stack([stream(step) for step in x[0]]), model.predict(x)[0])


@pytest.mark.parametrize(
    ("scalings", "message"),
    [
        ({"input": (0, 1), "output": (0, [1, 0])}, "can be 0"),
        ({"input": ([0, 0], 1)}, r"shape \(3,\) for the offset"),
        ({"input": (0, 1e60)}, "finite float32"),
        ({"input": np.ones(3)}, "a pair"),
        ({"output": {"value": (0, 1)}}, "no output 'value'"),
    ],
)
def test_a_bad_scaling_changes_nothing(scalings, message):
    model = small()
    with pytest.raises(ValueError, match=message):
        model.set_scaling(**scalings)
    assert list(model.get_weights()) == list(small().get_weights())


def test_ids_and_reserved_names_are_refused():
    with pytest.raises(ValueError, match="input 'action' is int32"):
        two_heads().set_scaling(input={"action": (0, 1)})
    model = dn.Model(nn.Sequential(nn.Rescale(name="scaling.input")), dn.Input(3))
    with pytest.raises(ValueError, match="kept for scaling"):
        model.set_scaling(input=(0, 1))


def test_curvature_and_jacobians_follow_the_scaling(rng):
    model = dn.Model(nn.Dense(2), dn.Input(3), dtype="float64")
    x, y, v = rng.standard_normal((9, 3)), rng.standard_normal((9, 2)), rng.standard_normal(8)
    plain = dn.input_jacobian(model, x)
    model.set_scaling(input=(1, 3), output=(2, 0.5))
    assert_close(dn.input_jacobian(model, x), 6 * plain)
    objective = dn.Objective(model, dn.losses.mse)
    assert_close(objective.gauss_newton(x, y, v), objective.hvp(x, y, v))  # The net is linear.

"""Inputs and targets that belong to the whole batch: numbers, and `dn.Shared` arrays."""

import numpy as np
import pytest
from support import assert_close, mlp

import dunnock as dn
from dunnock import nn
from dunnock.runtime.function import Function

POINTS = {"inside": dn.Input(2), "edge": dn.Input(2)}


def field(backend="numpy"):
    u = mlp(4, 1)

    def net(inside, edge):
        slope = dn.vmap(dn.grad(lambda point: u(point)[0]))(inside)
        return {"slope": slope.sum(1), "edge": u(edge)[:, 0]}

    return dn.Model(net, POINTS, seed=0, dtype="float64", backend=backend)


def loss(output, target):
    edge = target["weight"] * (output["edge"] - target["edge"]) ** 2
    return {"inside": (output["slope"] - target["slope"]) ** 2, "edge": edge}


def by_hand(weights, inside, edge):
    first, bias, last, offset = weights.values()
    slope = (1 - np.tanh(inside @ first + bias) ** 2) * last[:, 0] @ first.T
    return {"slope": slope.sum(1), "edge": (np.tanh(edge @ first + bias) @ last + offset)[:, 0]}


@pytest.fixture
def data(rng):
    inside, edge = rng.standard_normal((12, 2)), rng.standard_normal((3, 2))
    x = {"inside": inside, "edge": dn.Shared(edge)}
    return x, {"slope": inside[:, 0], "edge": dn.Shared(edge[:, 1]), "weight": 2}


def test_inputs_have_their_own_numbers_of_rows(data):
    (x, y), model = data, field()
    plain = {"inside": x["inside"], "edge": x["edge"].array}
    expected = by_hand(model.get_weights(), **plain)
    assert_close(model.predict(x), expected)
    assert_close(model.apply({}, x), expected)
    terms = loss(expected, y | {"edge": y["edge"].array})
    found = dn.Trainer(model, loss, dn.optim.adam()).evaluate(x, y, batch_size=5)
    means = {name: each.mean() for name, each in terms.items()}
    assert found == pytest.approx({"loss": sum(means.values())} | means)


@pytest.mark.parametrize("batch_size", [3, 12])
def test_fit_gives_every_step_the_whole_of_what_is_shared(data, batch_size):
    (x, y), model = data, field()
    weights, edge = model.get_weights(), x["edge"].array

    def total(weights, inside):
        output = model.apply(weights, {"inside": inside, "edge": edge})
        target = {"slope": inside[:, 0], "edge": edge[:, 1], "weight": 2}
        return sum(each.mean() for each in loss(output, target).values())

    gradient = dn.jit(dn.grad(total), backend="numpy")
    for inside in x["inside"].reshape(-1, batch_size, 2):
        weights = dn.tree_map(lambda w, g: w - 0.1 * g, weights, gradient(weights, inside))
    trainer = dn.Trainer(model, loss, dn.optim.sgd(0.1))
    trainer.fit(x, y, batch_size=batch_size, shuffle=False, progress=False)
    assert_close(model.get_weights(), weights)


def test_shared_values_go_through_validation_accumulation_and_checkpoints(data, tmp_path):
    (x, y), seen = data, []
    metrics = {"edges": dn.metrics.OnDataSet(lambda output, target: seen.append(target) or 0)}
    options = {"batch_size": 3, "accumulate": 2, "validation": 0.25, "metrics": metrics}
    options |= {"checkpoint": tmp_path / "run", "progress": False}
    dn.Trainer(field(), loss, dn.optim.adam()).fit(x, y, **options)
    assert_close([seen[0]["edge"], seen[0]["weight"]], [y["edge"].array, 2.0])
    assert dn.Trainer(field(), loss, dn.optim.adam()).fit([(x, y)], progress=False).epochs == 1
    with pytest.raises(ValueError, match="from other data"):
        dn.Trainer(field(), loss, dn.optim.adam()).fit(x, y | {"weight": 3}, epochs=2, **options)


@pytest.mark.parametrize("samples", [3, 12])  # The first is also the number of shared rows.
def test_sample_weights_leave_out_the_terms_of_shared_rows(data, samples, rng):
    (x, y), model, weights = data, field(), rng.uniform(2, 3, samples)
    x, y = x | {"inside": x["inside"][:samples]}, y | {"slope": y["slope"][:samples]}
    output = by_hand(model.get_weights(), x["inside"], x["edge"].array)
    terms = loss(output, y | {"edge": y["edge"].array})
    means = {"inside": (terms["inside"] * weights).mean(), "edge": terms["edge"].mean()}
    expected = {"loss": sum(means.values())} | means
    trainer = dn.Trainer(model, loss, dn.optim.sgd(0.0))
    assert trainer.evaluate(x, y, sample_weight=weights, batch_size=5) == pytest.approx(expected)
    history = trainer.fit(x, y, sample_weight=weights, batch_size=3, progress=False)
    assert {name: each[0] for name, each in history.items()} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (lambda terms: terms["edge"], "weights would have no effect"),
        (lambda terms: terms | {"inside": terms["inside"].mean()}, "not their mean"),
    ],
)
def test_sample_weights_are_never_ignored(data, part, message):
    objective = dn.Objective(field(), lambda output, target: part(loss(output, target)))
    with pytest.raises(dn.ShapeError, match=message):
        objective.value(*data, sample_weight=np.ones(12))


def test_a_python_integer_is_a_float_in_fit_too(rng):
    x, model = rng.standard_normal((4, 2)), dn.Model(nn.Dense(2), dn.Input(2), backend="numpy")
    trainer = dn.Trainer(model, lambda output, t: 2 ** -t["k"] * output**2, dn.optim.sgd(0.0))
    found = trainer.fit(x, {"k": 2}, progress=False)["loss"]
    assert found == pytest.approx([(model.predict(x) ** 2).mean() / 4], rel=1e-5)


def test_changing_a_number_traces_nothing_and_stays_native(rng, monkeypatch):
    x, traces = rng.standard_normal((4, 2)).astype("float32"), []

    def scaled(output, target):
        traces.append(target["beta"].type)
        return target["beta"] * dn.losses.mse(output, target["y"])

    model = dn.Model(nn.Dense(2), dn.Input(2))
    trainer, mean = (
        dn.Trainer(model, scaled, dn.optim.sgd(0.0)),
        ((model.predict(x) - x) ** 2).mean(),
    )
    for beta in (0, 1, np.float32(3), np.array(4.0), 0.25, 0.5):
        assert trainer.step(x, {"y": x, "beta": beta}) == pytest.approx(beta * mean, rel=1e-5)
    assert [str(each) for each in traces] == ["float32[]"]
    monkeypatch.setattr(Function, "_run_whole", None)
    assert trainer.step(x, {"y": x, "beta": 7.0}) == pytest.approx(7 * mean, rel=1e-5)


def test_sequences_can_be_beside_a_shared_input(rng):
    gru, dense = nn.Final(nn.GRU(3)), nn.Dense(3)
    inputs = {"text": dn.Input(2, sequence=True), "items": dn.Input(4)}
    model = dn.Model(lambda text, items: (gru(text), dense(items)), inputs, backend="numpy")
    text, items = rng.standard_normal((2, 6, 2)), rng.standard_normal((5, 4))
    found = model.predict({"text": text, "items": dn.Shared(items)})
    assert_close(found[0], model.predict({"text": text, "items": items[:2]})[0])
    assert_close(found[1], model.predict({"text": np.zeros((5, 1, 2)), "items": items})[1])


@pytest.mark.parametrize(
    "net",
    [
        lambda inside, edge: inside + edge,
        lambda inside, edge: (inside - inside.mean(0), edge),
        lambda inside, edge: (inside, dn.zeros(edge.shape)),
    ],
)
def test_rows_that_the_network_ties_together_cannot_be_shared(net, data):
    with pytest.raises(dn.ShapeError, match="inputs have different rows"):
        dn.Model(net, POINTS, backend="numpy").predict(data[0])


def test_a_mismatch_is_still_an_error(data):
    (x, y), trainer = data, dn.Trainer(field(), loss, dn.optim.adam())
    with pytest.raises(dn.ShapeError, match="numbers of samples differ"):
        trainer.step(x | {"edge": x["edge"].array}, y | {"edge": y["edge"].array})
    with pytest.raises(dn.ShapeError, match="Only predicting and training"):
        dn.input_jacobian(trainer.model, x)
    with pytest.raises(dn.ShapeError, match="Some input must not be"):
        trainer.step(x | {"inside": x["edge"]}, y)

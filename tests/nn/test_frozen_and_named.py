"""Frozen layers, named tensors, predictions in training mode, and how layers print."""

import copy
import inspect

import numpy as np
import pytest
from support import assert_close, assert_identical, sequences

import dunnock as dn
from dunnock import nn


def body():
    return nn.Sequential(nn.Dense(5), nn.BatchNorm(), dn.relu, nn.Dropout(0.5))


@pytest.mark.parametrize("pretrained", [False, True])
def test_fine_tuning_leaves_frozen_features_as_they_were(pretrained, tmp_path, rng):
    x, y = rng.standard_normal((32, 3)), rng.standard_normal((32, 2))
    features = dn.Model(body(), dn.Input(3), seed=1).as_layer() if pretrained else body()
    model = dn.Model(nn.Sequential(nn.Frozen(features), nn.Dense(2)), dn.Input(3), seed=0)
    plain = dn.Model(nn.Sequential(features, nn.Dense(2)), dn.Input(3), seed=0)
    assert list(model.activations(x)) == list(plain.activations(x))
    assert not model.compare(plain) and len(model.get_flat()) == 12

    before = model.activations(x)["0"]
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.adamw(0.1))
    assert_close(model.predict(x), trainer.step(x, y, return_output=True)[1])
    trainer.fit(x, y, epochs=2, progress=False)
    model.save(tmp_path / "m.safetensors")
    assert_identical(dn.load(tmp_path / "m.safetensors").activations(x)["0"], before)
    assert set(model.compare(plain)) == {"1.weight", "1.bias"}


def test_gradients_pass_through_a_frozen_layer(rng):
    x, first, second = rng.standard_normal((4, 3)), nn.Dense(2), nn.Dense(1)
    frozen, plain = (
        dn.Model(lambda x, last=last: last(first(x)), dn.Input(3), seed=0)
        for last in (nn.Frozen(second), second)
    )
    assert list(frozen.get_weights()) == list(plain.get_weights())
    assert_close(frozen.backward(x, x[:, :1])[1], plain.backward(x, x[:, :1])[1][:8])
    with pytest.raises(ValueError, match=r"both inside nn\.Frozen and outside"):
        dn.Model(lambda x: first(x) + nn.Frozen(first)(x), dn.Input(3))


class Gated(nn.Cell):
    def step(self, h, x):
        gate = dn.named(dn.sigmoid(h + x), "gate")
        return gate * x, gate * x


def test_a_named_tensor_is_listed_even_inside_a_cell(rng):
    def net(x):
        return nn.Dense(1)(dn.named(2 * nn.Recurrent(Gated(2))(x), "twice"))

    model, x = dn.Model(net, dn.Input(2, sequence=True)), sequences(rng, [3, 1], 2)
    gates, h = [], 0
    for step in x[0]:
        gates.append(1 / (1 + np.exp(-h - step)))
        h = gates[-1] * step
    found = model.activations(x)
    assert_close(found["gate"][0], np.array(gates))
    assert_close(found["twice"][0], 2 * np.array(gates) * x[0])
    assert_close(dn.Model(model.as_layer("gate"), model.inputs).predict(x), found["gate"])
    trainer = dn.Trainer(model, lambda output, _: output**2, dn.optim.sgd(0.1))
    assert "gate" in str(trainer.inspect(x))
    assert not model.predict(x, replace={"twice": np.zeros(2)}).values.any()
    with pytest.raises(ValueError, match="'gate' would have no effect"):
        model.predict(x, replace={"gate": np.zeros(2)})
    assert dn.jit(lambda x: dn.named(x, "nowhere"))(2.0) == 2


def test_predicting_as_a_step_would(rng):
    model = dn.Model(nn.Sequential(nn.BatchNorm(), nn.Dropout(0.5)), dn.Input(3), seed=0)
    x, before = 5 + rng.standard_normal((40, 3)), model.get_weights()
    draws = [model.predict(x, training=True) for _ in range(4)]
    normal = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
    for each in draws:
        assert_close(each, np.where(each == 0, 0, 2 * normal))
    assert (
        len({each.tobytes() for each in draws}) == 4 and 0.4 < np.mean(draws == np.float32(0)) < 0.6
    )
    assert_identical(model.get_weights(), before)
    assert_close(model.predict(x), x)


class Net(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.width, self.blocks = width, [nn.GRU(width), nn.Dense(1, init=np.ones((width, 1)))]


def test_layers_print_as_the_calls_that_made_them():
    net = nn.Sequential(nn.Conv2d(8, 3, stride=2), dn.relu, nn.Frozen(nn.MaxPool2d(2)))
    assert (
        repr(copy.deepcopy(net)) == "Sequential(Conv2d(8, 3, stride=2), relu, Frozen(MaxPool2d(2)))"
    )
    assert repr(nn.Sequential(net, net)) == f"Sequential(\n    {net},\n    {net},\n)"
    assert repr(Net(9)) == (
        "Net(9)\n    blocks: [GRU(9), Dense(1, init=<float64 array of shape (9, 1)>)]"
    )
    assert list(inspect.signature(nn.Flatten).parameters) == ["name"]

"""`nn.Ensemble`, held to separate models of its layer."""

import numpy as np
import pytest
from support import assert_close, mlp, peer, sequences

import dunnock as dn
from dunnock import nn

STEPS = dn.Input(4, sequence=True)


def twice(layer):
    return lambda x: layer(dn.tanh(layer(x)))


class Naming(nn.Cell):
    def step(self, state, x):
        state = dn.named(dn.tanh(state @ self.weight("weight", (4, 4), "glorot") + x), "state")
        return state, state


LAYERS = {
    "perceptron": (lambda: nn.Sequential(nn.Flatten(), mlp(5, 2)), dn.Input((2, 2))),
    "images": (
        lambda: nn.Sequential(nn.Conv2d(3, 3), nn.BatchNorm(), nn.MaxPool2d(2), nn.Conv2d(2, 2)),
        dn.Input((6, 6, 2)),
    ),
    "statistics moved twice": (lambda: twice(nn.BatchNorm()), dn.Input(3)),
    "frozen": (lambda: nn.Sequential(nn.Dense(3), nn.Frozen(nn.BatchNorm())), dn.Input(3)),
    "embedding": (
        lambda: nn.Sequential(nn.Embedding(5, 3), nn.Final(nn.GRU(2))),
        dn.Input((), dtype="int32", sequence=True),
    ),
    "recurrent": (lambda: nn.Bidirectional(nn.LSTM(3), nn.RNN(2, learn_initial=True)), STEPS),
    "named in a cell": (lambda: nn.Recurrent(Naming(4)), STEPS),
    "attention": (lambda: nn.TransformerBlock(2, 6, causal=True), STEPS),
    "pretrained": (lambda: dn.Model(mlp(3, 2), dn.Input(3), seed=0).as_layer(), dn.Input(3)),
    "nested": (lambda: nn.Ensemble(nn.Sequential(nn.Dense(2), nn.BatchNorm()), 2), dn.Input(3)),
}


def batch_for(declared, rng):
    if declared.dtype:
        return [rng.integers(5, size=length) for length in (3, 0, 5)]
    if declared.sequence:
        return sequences(rng, [3, 0, 5], *declared.shape)
    return rng.standard_normal((5, *declared.shape))


def values(y):
    return y.values if isinstance(y, dn.Ragged) else y


def step(model, x):
    def total(y, _):
        return dn.sin(y + 1).sum(range(1, y.ndim))

    dn.Trainer(model, total, dn.optim.sgd(0.1)).step(x)


def assert_members_are_separate_models(name, backend, rng):
    make, declared = LAYERS[name]
    model = dn.Model(nn.Ensemble(make(), 3), declared, seed=0, dtype="float64", backend=backend)
    single, x = (
        dn.Model(make(), declared, dtype="float64", backend="numpy"),
        batch_for(declared, rng),
    )
    model.set_flat(model.get_flat() + 0.1 * rng.standard_normal(model.get_flat().shape))
    before, outputs, layers = model.get_weights(), model.predict(x), model.activations(x)
    step(model, x)
    for member in (0, 2):
        single.set_weights({name: each[member] for name, each in before.items()})
        assert_close(values(outputs)[:, member], single.predict(x))
        for layer, y in single.activations(x).items():
            found = values(layers[layer])
            assert_close(found[:, member] if found.ndim > values(y).ndim else found, y)
        step(single, x)
        after = {name: each[member] for name, each in model.get_weights().items()}
        assert_close(after, single.get_weights(), 1e-9)


@pytest.mark.parametrize("name", LAYERS)
def test_members_predict_and_train_as_separate_models(name, rng):
    assert_members_are_separate_models(name, "numpy", rng)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["images", "embedding", "attention"])
def test_generated_code_runs_the_members(name, rng):
    assert_members_are_separate_models(name, "native", rng)


def test_each_member_starts_from_its_own_draw_of_the_initialiser():
    net = nn.Ensemble(nn.Dense(4, init="orthogonal"), 3)
    weight = dn.Model(net, dn.Input(4), backend="numpy").get_weights()["weight"]
    assert_close(weight @ weight.swapaxes(1, 2), np.tile(np.eye(4), (3, 1, 1)))
    assert len(np.unique(weight, axis=0)) == 3


@pytest.mark.parametrize("pretrained", [False, True])
def test_each_member_has_its_own_dropout(pretrained):
    layer = dn.Model(nn.Dropout(0.5), dn.Input(64)).as_layer() if pretrained else nn.Dropout(0.5)
    model = dn.Model(nn.Ensemble(nn.Ensemble(layer, 2), 3), dn.Input(64), seed=0, backend="numpy")
    masks = model.predict(np.ones((2, 64)), training=True)
    assert masks.shape == (2, 3, 2, 64) and 0.9 < masks.mean() < 1.1
    assert len(np.unique(masks.reshape(12, 64), axis=0)) == 12


def test_a_layer_inside_can_be_replaced(rng):
    model = dn.Model(nn.Ensemble(mlp(3, 2), 4), dn.Input(3), backend="numpy")
    hidden = rng.standard_normal((5, 4, 3))
    expected = np.einsum("nmi,mio->nmo", np.tanh(hidden), model.get_weights()["head.weight"])
    assert_close(model.predict(np.ones((5, 3)), replace={"0": hidden}), expected)


def test_an_ensemble_is_saved_and_streamed(rng, tmp_path):
    net = nn.Sequential(nn.Conv1d(4, 2, padding="causal"), nn.GRU(4), nn.Attention(2, causal=True))
    model = dn.Model(nn.Ensemble(net, 3), STEPS, backend="numpy")
    model.save(tmp_path / "model.safetensors")
    stream = dn.load(tmp_path / "model.safetensors", backend="numpy").stream()
    x = rng.standard_normal((5, 4))
    assert_close(np.array([stream(each) for each in x]), model.predict_one(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["perceptron", "images"])
def test_onnx_runtime_runs_an_ensemble(name, rng, tmp_path):
    make, declared = LAYERS[name]
    model, x = dn.Model(nn.Ensemble(make(), 3), declared, backend="numpy"), batch_for(declared, rng)
    model.save(tmp_path / "model.onnx")
    session = peer("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    [y] = session.run(None, {session.get_inputs()[0].name: x.astype("float32")})
    assert_close(y, model.predict(x))


def test_what_members_cannot_have_is_refused():
    with pytest.raises(ValueError, match="can't be sparse"):
        dn.Model(nn.Ensemble(nn.Embedding(4, 2, sparse=True), 2), dn.Input((), dtype="int32"))
    with pytest.raises(ValueError, match="number of members"):
        nn.Ensemble(nn.Dense(2), 0)

"""Models and the plain layers."""

import copy
import pickle

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, peer

import dunnock as dn
from dunnock import nn
from dunnock.runtime import function


@pytest.fixture
def model():
    return dn.Model(mlp(5, 3), dn.Input(4), seed=0)


@pytest.fixture
def x(rng):
    return rng.standard_normal((6, 4)).astype(np.float32)


def training_output(net, x, **options):
    """What a network gives in training mode, at two successive updates."""
    model = dn.Model(
        nn.Sequential(nn.Dense(x.shape[1], init="identity"), net), dn.Input(x.shape[1]), **options
    )
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.0))
    assert_close(model.predict(x), x)
    return [trainer.step(x, x, return_output=True)[1] for _ in range(2)]


@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_predict(backend, dtype, x):
    model = dn.Model(mlp(5, 3), dn.Input(4), dtype=dtype, backend=backend)
    w = model.get_weights()
    expected = np.tanh(x @ w["0.weight"] + w["0.bias"]) @ w["head.weight"] + w["head.bias"]
    assert model.predict(x).dtype == dtype
    assert_close(model.predict(x), expected)
    assert_close(model.predict_one(x[2]), expected[2])
    assert_close(model.predict_one(x[2].tolist()), expected[2])
    assert model.predict(x[:0]).shape == model.predict([]).shape == (0, 3)


def test_layers_match_pytorch(rng):
    torch = peer("torch")
    net = nn.Sequential(
        nn.Embedding(9, 6, name="table"),
        nn.LayerNorm(name="norm"),
        nn.Residual(nn.Dense(6, bias=False, name="inner"), dn.gelu),
        nn.Flatten(),
        nn.Rescale(1.0, np.arange(18.0)),
    )
    model = dn.Model(net, dn.Input(3, dtype="int32"), dtype="float64")
    model.set_flat(rng.standard_normal(model.get_flat().size))
    w = {
        name: torch.tensor(value, requires_grad=True) for name, value in model.get_weights().items()
    }
    ids, functional = rng.integers(0, 9, (5, 3)), torch.nn.functional
    h = functional.layer_norm(w["table.weight"][ids], [6], w["norm.weight"], w["norm.bias"])
    y = ((h + functional.gelu(h @ w["inner.weight"])).flatten(1) + 1) * torch.arange(18)
    y.square().mean().backward()
    assert_close(model.predict(ids), y.detach())
    gradient = dn.Objective(model, dn.losses.mse).gradient(ids, np.zeros((5, 18)))[1]
    assert_close(
        gradient, torch.cat([each.grad.ravel() for each in w.values() if each.grad is not None])
    )


@pytest.mark.parametrize(
    "name", ["relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "tanh", "softplus"]
)
def test_activations_match_pytorch(name):
    torch = peer("torch")
    x = torch.tensor(
        [-800, -19, -3, -0.5, 0, 1e-3, 2, 19, 800], dtype=torch.float64, requires_grad=True
    )
    y = getattr(torch.nn.functional, name)(x)
    ours, values = getattr(dn, name), x.detach().numpy()
    np.testing.assert_allclose(dn.jit(ours)(values), y.detach(), atol=1e-13)
    slopes = dn.grad(lambda x: ours(x).sum())(values)
    np.testing.assert_allclose(slopes, torch.autograd.grad(y.sum(), x)[0], atol=1e-13)


def test_names_follow_paths_unless_given():
    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.towers = [nn.Dense(2), nn.Sequential(dn.relu, nn.Dense(2, bias=False))]
            self.last = nn.Dense(1, name="out")

        def forward(self, x):
            return self.last(sum(tower(x) for tower in self.towers)) * self.weight("gain", (), 2.0)

    model = dn.Model(Net(), dn.Input(3))
    weights = model.get_weights()
    names = [
        "towers.0.weight",
        "towers.0.bias",
        "towers.1.1.weight",
        "out.weight",
        "out.bias",
        "gain",
    ]
    assert list(weights) == names
    assert_identical(model.get_flat(), np.concatenate([w.ravel() for w in weights.values()]))
    assert "towers.1.1  Dense" in model.summary()
    assert "18 trainable values" in model.summary()


def test_named_inputs_and_outputs_with_shared_weights(x):
    tower = nn.Dense(2)

    def net(left, right):
        return {"left": tower(left), "distance": abs(tower(left) - tower(right)).sum(-1)}

    model = dn.Model(net, {"left": dn.Input(4), "right": dn.Input(4)})
    assert list(model.get_weights()) == ["0.weight", "0.bias"]
    assert model.inputs == {"left": dn.Input(4), "right": dn.Input(4)}
    weight = model.get_weights()["0.weight"]
    expected = {"left": x @ weight, "distance": np.abs(2 * x @ weight).sum(-1)}
    assert_close(model.predict({"right": -x, "left": x}), expected)
    assert_close(model.predict_one({"left": x[0], "right": -x[0]})["left"], expected["left"][0])
    with pytest.raises(ValueError, match="6 in input 'left' but 2 in input 'right'"):
        model.predict({"left": x, "right": x[:2]})
    with pytest.raises(ValueError, match=r"\['left', 'right'\]"):
        model.predict({"left": x})


def test_weights_are_copies_and_every_call_sees_new_ones(model, x):
    before = model.predict(x), model.predict_one(x[0])
    model.get_weights()["head.bias"][:] = model.get_flat()[:] = 9
    assert_identical(model.predict(x), before[0])
    model.set_weights({"head.bias": [1, 2, 3]})
    assert_close(
        (model.predict(x), model.predict_one(x[0])), [y + np.float32([1, 2, 3]) for y in before]
    )


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"head.bais": np.ones(3)}, "head.bias"), ({"head.weight": np.ones((3, 5))}, r"\(5, 3\)")],
)
def test_a_wrong_weight_changes_nothing(model, wrong, message):
    before = model.get_flat()
    with pytest.raises(ValueError, match=message):
        model.set_weights({"0.bias": np.ones(5), **wrong})
    with pytest.raises(ValueError, match="43 values"):
        model.set_flat(np.ones(42))
    assert_identical(model.get_flat(), before)


@pytest.mark.parametrize(
    "duplicate", [dn.Model.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_shares_nothing(duplicate, model, x):
    model.metadata["notes"] = ["first"]
    twin, before = duplicate(model), model.predict(x)
    model.set_flat(0 * model.get_flat())
    model.metadata["notes"].clear()
    assert_identical(twin.predict(x), before)
    assert (twin.seed, twin.metadata) == (0, {"notes": ["first"]})


def test_a_seed_fixes_the_weights():
    net = mlp(5, 3)
    fresh, other = (dn.Model(net, dn.Input(4)) for _ in range(2))
    assert_identical(dn.Model(net, dn.Input(4), seed=fresh.seed).get_flat(), fresh.get_flat())
    assert not np.array_equal(fresh.get_flat(), other.get_flat())


def test_initialisers(rng):
    assert nn.init.glorot(rng, (300, 100)).var() == pytest.approx(2 / 400, rel=0.03)
    assert nn.init.he(rng, (3, 3, 40, 100)).var() == pytest.approx(2 / 360, rel=0.03)
    wide, tall = nn.init.orthogonal(rng, (4, 9)), nn.init.orthogonal(rng, (9, 4))
    assert_close((wide @ wide.T, tall.T @ tall), (np.eye(4), np.eye(4)))


def test_dropout():
    first, second = training_output(nn.Dropout(0.25), np.ones((500, 100), np.float32), seed=0)
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3])
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.25**2, abs=0.01)


def test_noise_depends_on_neither_threads_nor_back_end(always_shard):
    x, net = np.zeros((300, 100), np.float32), nn.GaussianNoise(0.5)
    alone = training_output(net, x, seed=3)
    assert alone[0].std() == pytest.approx(0.5, abs=0.01)
    dn.set_threads(3)
    assert_identical(training_output(net, x, seed=3), alone)
    assert_close(training_output(net, x, seed=3, backend="numpy"), alone)


def test_a_layer_with_running_state(x):
    class Centre(nn.Layer):
        def forward(self, x):
            total = self.weight("total", 4, 0.0, trainable=False)
            self.update("total", total + x.sum(0))
            return dn.by_mode(x, x - total) * self.weight("gain", (), 1.0)

    model = dn.Model(Centre(), dn.Input(4))
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1))
    assert [trainer.step(x, x), trainer.step(x, x)] == [0, 0]
    assert_close(model.predict(x), x - 2 * x.sum(0))
    assert_close(model.get_weights()["total"], 2 * x.sum(0))
    assert model.get_flat().size == 1


def unaligned(x):
    memory = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    memory[:] = x
    return memory


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: x.astype(">f4"),
        lambda x: x.astype(float),
        lambda x: x.astype(object),
        np.ndarray.tolist,
        unaligned,
    ],
)
def test_any_array_of_numbers(disguise, model, x):
    expected = model.predict(x), model.predict_one(x[1])
    for _ in range(2):  # The second call may take a shortcut.
        assert_identical((model.predict(disguise(x)), model.predict_one(disguise(x)[1])), expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.ones((2, 5)), r"\(batch, 4\) for the input, got \(2, 5\)"),
        (np.ones(4), "needs a batch axis"),
        ([["a"] * 4], "real numbers"),
        (np.ones((2, 4), complex), "real numbers"),
        ([[1, 2, 3, 4], [1]], "array of numbers"),
        (None, "got None"),
    ],
)
def test_bad_input_is_named(given, message, model):
    with pytest.raises(ValueError, match=message):
        model.predict(given)


@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize("bad", [5, -1, 2**32 + 1, 1.5, np.nan])
def test_a_bad_id_names_its_sample(bad, backend):
    model = dn.Model(nn.Embedding(5, 2), dn.Input((), dtype="int32"), backend=backend)
    with pytest.raises(ValueError, match=f"{bad} .*in sample 2"):
        model.predict([0, 4, bad])


def test_a_large_input_goes_in_parts(monkeypatch, rng):
    model = dn.Model(nn.Sequential(nn.Embedding(5, 8), nn.Dense(2)), dn.Input((), dtype="int32"))
    centred = dn.Model(lambda x: x - x.mean(0), dn.Input(1))
    ids = rng.integers(0, 5, 1000)
    whole = model.predict(ids)
    monkeypatch.setattr(function, "_CHUNK_ELEMENTS", 500)
    assert_close(model.predict(ids), whole)
    assert_close(centred.predict(ids[:, None]), ids[:, None] - ids.mean())
    ids[777] = 5
    with pytest.raises(ValueError, match="sample 777"):
        model.predict(ids)


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (lambda x: x[0], "holds the rows of the batch"),
        (lambda x: x + x.sum(-1), "can't be broadcast together"),
        (lambda x: x.reshape(-1, 2), "Each row must stay one row"),
        (nn.Sequential(nn.Dense(2, name="a"), nn.Dense(2, name="a")), "named 'a'"),
        (nn.Sequential(*[nn.Dense(2)] * 2), "called twice shares its weights"),
        (nn.Residual(nn.Dense(1)), "shortcut"),
    ],
)
def test_a_bad_network_is_named(net, message):
    with pytest.raises(ValueError, match=message):
        dn.Model(net, dn.Input(4))


def test_explain_shows_each_form(model, x):
    assert "contract(" in model.explain("graph")
    assert "[rows, 3, (5)] matmul add" in model.explain()
    assert "llvm.fmuladd" in model.explain("llvm")
    assert "kernel0:" in model.explain("assembly")
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.adam())
    assert "stop here if a check failed" in trainer.explain(x, x[:, :3])


def test_names_never_reach_generated_code():
    named = dn.Model(nn.Sequential(nn.Dense(3, name='a"\n; ネ')), {"b\n": dn.Input(4)})
    assert named.explain("llvm") == dn.Model(nn.Dense(3), dn.Input(4)).explain("llvm")

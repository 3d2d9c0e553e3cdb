import pickle
import struct
from itertools import pairwise

import kann_reference as kann
import numpy as np
import pytest
from support import SHARED, assert_close, assert_identical, mlp, shared

import dunnock as dn
from dunnock import nn

GOLDEN = sorted(path.stem for path in (SHARED / "data/kann").glob("*.kan")) or ["missing"]
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


def golden(name):
    path = shared(f"data/kann/{name}.kan")
    return path, dict(np.load(path.with_suffix(".npz")))


def predict(model, *inputs):
    """With KANN's time-major sequences on both sides."""
    declared = model.inputs if isinstance(model.inputs, dict) else {None: model.inputs}
    given = {
        name: x.swapaxes(0, 1) if each.sequence else x
        for (name, each), x in zip(declared.items(), inputs, strict=True)
    }
    result = model.predict(given.get(None, given))
    outputs = result.values() if isinstance(result, dict) else [result]
    return [np.stack(list(y), axis=1) if isinstance(y, dn.Ragged) else y for y in outputs]


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_outputs_and_gradients(name):
    path, data = golden(name)
    model = dn.load(path)
    np.testing.assert_allclose(predict(model, data["x"])[0], data["y"], **TOLERANCE)
    nodes = kann.parse(path.read_bytes())
    buffer = np.concatenate([node.value.ravel() for node in kann.leaves(nodes, 1)])
    np.testing.assert_array_equal(model.get_flat(), buffer)
    if "cost" not in data:
        return
    [cost] = [node for node in nodes if node.op in (4, 13, 22, 29)]
    weights = [nodes[index].value for index in cost.operands[2:]]
    x, truth = data["x"], data["truth"]
    if model.inputs.sequence:
        x, truth = x.swapaxes(0, 1), truth.swapaxes(0, 1) if truth.ndim == 3 else truth
    objective = dn.Objective(model, lambda a, b: kann.cost(cost.op, a, b, *weights))
    value, gradient = objective.gradient(x, truth)
    np.testing.assert_allclose(value, data["cost"], **TOLERANCE)
    np.testing.assert_allclose(gradient, data["gradient"], **TOLERANCE)


def assert_suits_kann(nodes):
    """What an exporter must avoid, because KANN would get it wrong."""
    below = set()
    trained, sometimes = (kann.with_gradients(nodes, steps) for steps in (all, any))
    for index, node in reversed(list(enumerate(nodes))):
        if index in below or kann.is_pivot(node):
            below.update(node.operands)
        if node.op in (16, 17, 18, 19, 28):
            assert not any(node.aux[2::4])
        if node.op in (17, 19, 21, 28, 32):  # It would write to a gradient that it never allocated.
            assert all(n in trained for n in node.operands)
        if node.op == 31:  # The gradient is misplaced after an operand that has none.
            assert not any(a not in trained and b in sometimes for a, b in pairwise(node.operands))
        if node.op in (10, 21, 35):
            assert node.flags & 4
        if node.pre >= 0:
            assert index in below and node.pre not in node.operands
            assert not any(node.pre in later.operands for later in nodes[index + 1 :])
    [cost] = [n for n, node in enumerate(nodes) if node.role & 8]
    assert cost in trained


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_models_go_back_to_kann(name, tmp_path):
    path, data = golden(name)
    original = kann.run(kann.parse(path.read_bytes()), data["x"], truth=data.get("truth"))
    for ours, key in zip(original, ("y", "cost"), strict=False):
        np.testing.assert_allclose(ours, data[key], **TOLERANCE)  # This tests the reference.
    dn.load(path).save(tmp_path / "again.kan")
    nodes = kann.parse((tmp_path / "again.kan").read_bytes())
    assert_suits_kann(nodes)
    np.testing.assert_allclose(kann.run(nodes, data["x"])[0], data["y"], **TOLERANCE)
    again = dn.load(tmp_path / "again.kan", backend="numpy")
    np.testing.assert_allclose(predict(again, data["x"])[0], data["y"], **TOLERANCE)


class Delayed(nn.Cell):
    """Its output reads the old state, and one state is only handed on."""

    def __init__(self):
        super().__init__((3, 3))
        self.dense = nn.Dense(3)

    def step(self, state, x):
        a, b = state
        return (dn.tanh(self.dense(dn.concatenate([x, a], -1))), a), b * 2 - a


class Keeper(nn.Cell):
    """One state never changes, one is the last input, and one is joined on after the input."""

    def __init__(self):
        super().__init__((3, 3, 3))
        self.dense = nn.Dense(3)

    def step(self, state, x):
        kept, last, h = state
        y = self.dense(dn.concatenate([x, last, h], -1))
        return (kept, x, dn.tanh(y)), dn.maximum(last, y) + kept


class Joining(nn.Cell):
    """Its state has a gradient only from the second step on, and the input before it has none."""

    def __init__(self):
        super().__init__(3)
        self.dense = nn.Dense(3)

    def step(self, h, x):
        h = dn.tanh(self.dense(dn.concatenate([x, h], -1)))
        return h, h


class Translator(nn.Layer):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.GRU(4), nn.RNN(4)

    def forward(self, source, target):
        return self.decoder(target, self.encoder.scan(source)[1])


class Joined(nn.Layer):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(3)

    def forward(self, x):
        return dn.concatenate([x, self.dense(x)], -1)


S, STEPS = nn.Sequential, dn.Input(3, sequence=True)
EXPORTS = {
    "classifier": (S(nn.Dense(6), dn.relu, nn.Dropout(0.2), nn.Dense(3), dn.softmax), dn.Input(5)),
    "normalised": (S(nn.LayerNorm(), nn.Dense(4), nn.BatchNorm(), nn.Rescale(1, 2)), dn.Input(5)),
    "activations": (
        S(nn.Dense(6), dn.leaky_relu, dn.elu, dn.silu, dn.softplus, lambda x: dn.clip(x, 0.6, 1)),
        dn.Input(5),
    ),
    "arithmetic": (lambda x: (2 - x) / (x[:, :1] - 9) + 1 / dn.cos(0.1 * abs(x)), dn.Input(5)),
    "views": (
        S(nn.Dense(4), lambda x: dn.softmax(x[:, ::-2].transpose(0, 2, 1), 1)),
        dn.Input((5, 3)),
    ),
    "images": (
        S(
            *(nn.Conv2d(4, 3, padding="same"), dn.relu, nn.MaxPool2d(3, stride=2, padding=1)),
            nn.Residual(nn.Conv2d(4, (2, 3), padding="same", dilation=(1, 2), groups=2)),
            *(nn.AveragePool2d(2), nn.Flatten(), nn.Dense(3)),
        ),
        dn.Input((7, 8, 2)),
    ),
    "resnet": (nn.resnet(8, classes=3, width=2), dn.Input((8, 8, 3))),
    "pooled input": (S(nn.MaxPool1d(2), nn.Conv1d(3, 2, stride=2)), dn.Input((9, 2))),
    "global pool": (S(nn.Conv2d(3, 2), nn.GlobalMaxPool2d()), dn.Input((4, 5, 2))),
    "two heads": (lambda x: {"a": dn.sigmoid(x), "b": x}, dn.Input(2)),
    "stacked": (S(nn.LSTM(4), nn.GRU(3, learn_initial=True), nn.Dense(2), dn.softmax), STEPS),
    "last": (S(nn.GRU(4, reset_before=True, layer_norm=True), nn.Last(), nn.Dense(2)), STEPS),
    "mean": (S(nn.RNN(4), nn.MeanOverTime()), STEPS),
    "sum": (S(nn.RNN(4), nn.SumOverTime(), nn.Dense(2)), STEPS),
    "max": (S(nn.LSTM(4), nn.MaxOverTime()), STEPS),
    "own cell": (nn.Recurrent(Delayed()), STEPS),
    "own cell, classified": (S(nn.Recurrent(Delayed()), nn.Dense(2), dn.softmax), STEPS),
    "own cell, last": (S(nn.Recurrent(Delayed()), nn.Last()), STEPS),
    "joining cell": (nn.Recurrent(Joining()), STEPS),
    "kept states": (nn.Recurrent(Keeper()), STEPS),
    "max of the input": (S(nn.MaxOverTime(), nn.Dense(2)), STEPS),
    "clipped input": (S(lambda x: dn.clip(x, -0.5, 0.5), nn.Dense(2)), dn.Input(5)),
    "joined input": (
        S(nn.Residual(nn.Frozen(nn.Dense(5))), Joined(), nn.Dense(2)),
        dn.Input(5),
    ),
    "frozen": (nn.Frozen(S(nn.Conv1d(3, 2), nn.MaxPool1d(2), nn.BatchNorm())), dn.Input((7, 2))),
    "named": (S(nn.Dense(4), lambda x: dn.named(dn.tanh(x), "code"), nn.Dense(2)), dn.Input(5)),
    "rms norm": (S(nn.RMSNorm(), nn.Dense(4), nn.RMSNorm()), dn.Input(5)),
    "group norm": (S(nn.Conv2d(4, 2), nn.GroupNorm(2)), dn.Input((4, 5, 2))),
    "two loops": (Translator(), {"source": STEPS, "target": STEPS}),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export(name, rng, tmp_path):
    model = dn.Model(*EXPORTS[name], seed=0, backend="numpy")
    model.set_flat(0.5 * rng.standard_normal(model.get_flat().shape))
    declared = model.inputs.values() if isinstance(model.inputs, dict) else [model.inputs]
    xs = [rng.normal(size=(*[5 + n] * x.sequence, 4, *x.shape)) for n, x in enumerate(declared)]
    model.save(tmp_path / "model.kan")
    nodes = kann.parse((tmp_path / "model.kan").read_bytes())
    assert_suits_kann(nodes)
    assert_close(kann.run(nodes, *xs), predict(model, *xs))
    assert_close(
        predict(dn.load(tmp_path / "model.kan", backend="numpy"), *xs), predict(model, *xs)
    )


@pytest.mark.parametrize("name", ["stacked", "own cell", "own cell, classified", "kept states"])
def test_an_export_streams_in_kann(name, rng, tmp_path):
    model, x = dn.Model(*EXPORTS[name], seed=0, backend="numpy"), rng.normal(size=(6, 3))
    model.save(tmp_path / "model.kan")
    nodes = kann.parse((tmp_path / "model.kan").read_bytes())
    assert_close(np.array(list(kann.stream(nodes, x))), model.predict([x])[0])


def test_advancing_the_states_leaves_the_softmax_last(rng, tmp_path):
    model = dn.Model(*EXPORTS["own cell, classified"], seed=0, backend="numpy")
    model.save(tmp_path / "model.kan")
    assert [node.op for node in kann.parse((tmp_path / "model.kan").read_bytes())[-2:]] == [13, 10]
    x = rng.normal(size=(4, 3))
    logits = dn.load(tmp_path / "model.kan", logits=True, backend="numpy").predict([x])[0]
    assert_close(np.exp(logits) / np.exp(logits).sum(-1, keepdims=True), model.predict([x])[0])


def test_a_frozen_model_gives_kann_nothing_to_change(rng, tmp_path):
    dn.Model(*EXPORTS["frozen"], seed=0).save(tmp_path / "model.kan")
    nodes, x = kann.parse((tmp_path / "model.kan").read_bytes()), rng.normal(size=(2, 7, 2))
    before, [idle] = kann.run(nodes, x), kann.leaves(nodes, 1)
    idle.value = idle.value + 5
    assert_identical(kann.run(nodes, x), before)


def test_a_quantised_model_is_refused(rng, tmp_path):
    model = dn.Model(nn.Dense(2), dn.Input(3), backend="numpy").quantize(rng.normal(size=(9, 3)))
    with pytest.raises(ValueError, match=r"KANN can't express.*quantised"):
        model.save(tmp_path / "model.kan")


def test_an_exported_classifier_trains_in_kann(rng, tmp_path):
    model = dn.Model(*EXPORTS["classifier"], seed=0, backend="numpy")
    model.save(tmp_path / "model.kan")
    nodes = kann.parse((tmp_path / "model.kan").read_bytes())
    assert [node.op for node in nodes if node.op] == [3, 1, 8, 15, 12, 3, 1, 14, 13]
    assert [node.shape for node in kann.leaves(nodes, 1)] == [(6, 5), (6,), (3, 6), (3,)]
    x, truth = rng.normal(size=(3, 5)), np.eye(3)
    assert_close(kann.run(nodes, x, truth=truth)[1], -np.log(np.diag(model.predict(x))).mean())


@pytest.mark.parametrize(
    ("net", "declared", "cause"),
    [
        (nn.Bidirectional(nn.RNN(2), nn.RNN(2)), STEPS, "backwards through time"),
        (nn.Conv1d(2, 2), STEPS, "step_windows"),
        (nn.Embedding(4, 2), dn.Input((), dtype="int32"), "floats, not int32"),
        (nn.Embedding(4, 2, sparse=True), dn.Input((), dtype="int32"), "floats, not int32"),
        (S(nn.Attention(1, name="mix")), STEPS, "Layer 'mix.* attention"),
        (S(nn.ConvTranspose1d(2, 2, name="up")), dn.Input((3, 2)), "Layer 'up'.* transposed conv"),
        (S(nn.Upsample1d(2), nn.ReflectPad1d(1, name="pad")), dn.Input((3, 2)), "by index"),
        (S(nn.GroupNorm(1, name="norm")), STEPS, "Layer 'norm'"),
        (dn.gelu, dn.Input(2), "erf"),
        (lambda x: x - x.mean(0), dn.Input(2), "whole batch"),
        (lambda x: dn.einsum("ni,nj->nij", x, x), dn.Input(2), "only by stored weights"),
        (lambda x: dn.last_step(x) + dn.mean_steps(x), STEPS, "only once"),
    ],
)
def test_what_kann_lacks_is_refused_by_name(net, declared, cause, tmp_path):
    with pytest.raises(ValueError, match=f"KANN can't express.*{cause}"):
        dn.Model(net, declared).save(tmp_path / "model.kan")
    assert not list(tmp_path.iterdir())


class Graph:
    """A KANN graph that none of the golden files has."""

    def __init__(self, folder):
        self.nodes, self.path, self.rng = [], folder / "graph.kan", np.random.default_rng(1)

    def add(self, node):
        self.nodes.append(node)
        return len(self.nodes) - 1

    def feed(self, *shape, label=0):
        return self.add(kann.Node(shape=(1, *shape), role=1, label=label))

    def leaf(self, *shape, value=None):
        stored = self.rng.normal(size=shape) if value is None else np.full(shape, value)
        return self.add(kann.Node(shape=shape, flags=1 if value is None else 2, value=stored))

    def op(self, op, *operands, **fields):
        return self.add(kann.Node(op, operands, **fields))

    def load(self, **options):
        self.nodes[-1].role |= 2
        self.path.write_bytes(kann.serialise(self.nodes))
        return dn.load(self.path, **options)

    def check(self, *shapes):
        model, xs = self.load(), [self.rng.normal(size=shape) for shape in shapes]
        assert_close(predict(model, *xs), kann.run(self.nodes, *xs))
        return model


@pytest.fixture
def g(tmp_path):
    return Graph(tmp_path)


def test_two_loops_with_a_computed_initial_state(g):
    def loop(x, h):
        total = g.op(1, g.op(3, x, g.leaf(4, 3)), g.op(3, h, g.leaf(4, 4)))
        return g.op(7, total, pre=h)

    summary = g.op(21, loop(g.feed(3, label=7), g.leaf(1, 4)), flags=4)
    decoded = g.op(2, loop(g.feed(3, label=2), g.op(6, summary)), summary)
    g.op(31, g.op(12, decoded, aux=[-2], flags=4), summary, aux=[1])
    assert list(g.check((5, 2, 3), (3, 2, 3)).inputs) == ["input7", "input2"]


def test_two_inputs_in_one_loop_and_a_stack_over_time(g):
    h = g.leaf(1, 3, value=0.5)
    new = g.op(7, g.op(1, g.op(2, g.feed(3), g.feed(3)), h), pre=h)
    stack = g.op(36, g.op(35, new, flags=4), aux=[0])
    g.op(26, g.op(14, g.op(20, g.op(2, stack, g.leaf(3)), aux=[2, 1, 3])), aux=[0])
    g.check((4, 2, 3), (4, 2, 3))


def test_repetition_folded_batches_and_stacks(g):
    x = g.op(1, g.feed(3, 4), g.leaf(6))  # 6 values don't line up with any axes of (3, 4).
    folded = g.op(3, x, g.leaf(2, 4))
    y = g.op(30, g.op(14, folded), aux=[-1, 6])
    g.op(25, g.op(2, g.op(35, y, g.op(5, y), flags=4), y), aux=[0])
    g.check((5, 3, 4))


@pytest.mark.parametrize("window", [(3, 2, 1, 0), (2, 1, 0, 1), (4, 3, 2, 1), (2, 3, 0, 0)])
def test_windows(g, window):
    image = g.op(16, g.feed(2, 9, 10), g.leaf(3, 2, window[0], window[0]), aux=window * 2)
    line = g.op(30, g.op(17, image, aux=window * 2), aux=[0, 1, -1])
    g.op(28, line, aux=window)
    g.check((2, 2, 9, 10))


def test_limits(g):
    x = g.feed(2**23)
    for _ in range(9):
        x = g.op(8, x)
    with pytest.raises(dn.FileFormatError, match=r"Node 9 \(relu\): The layers so far give over"):
        g.load()
    g.path.write_bytes(b"KAN\x01" + struct.pack("<i", 2**31 - 1))
    with pytest.raises(dn.FileFormatError, match="claims 2,147,483,647 nodes"):
        dn.load(g.path)


def test_stdnorm_of_a_constant_row_is_zero(g):
    g.op(32, g.feed(7))
    assert not g.load().predict(np.full((1, 7), 0.1)).any()


def test_random_draws(g):
    x, rate = g.feed(200), g.leaf(value=0.25)
    kept = g.op(12, x, g.op(15, x, rate, flags=16), aux=[0], role=2)
    g.op(10, kept, flags=4)
    g.op(24, g.op(2, x, g.leaf(value=3)), label=1)
    g.op(2, len(g.nodes) - 1, g.leaf(), label=1)
    model, ones = g.load(), np.ones((2, 30, 200))
    model.set_flat([1])
    assert (model.predict(ones)["output0"].values == 1).all()
    assert model.predict(ones)["output1"].values.std() == pytest.approx(3, rel=0.05)
    trainer = dn.Trainer(model, lambda y, _: y["output1"], dn.optim.sgd(0))
    first, second = trainer.step(ones, return_output=True)[1]["output0"]
    assert (first == first[0]).all() and (first != second).any()  # One draw for all the steps.
    assert_close(np.unique(first), np.array([0, 4 / 3]))


def test_an_import_is_an_ordinary_model(tmp_path):
    path, data = golden("lstm")
    model, x, truth = dn.load(path, logits=True), data["x"].swapaxes(0, 1), data["truth"]
    stream = model.stream()
    assert_close(np.array([stream(step) for step in x[0]]), model.predict(x)[0])
    assert [len(y) for y in model.predict([x[0], x[1, :0], x[2, :2]])] == [len(x[0]), 0, 2]
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.adam(0.02))
    losses = [trainer.step(x, truth.swapaxes(0, 1)) for _ in range(50)]
    assert losses[-1] < losses[0] / 2
    model.save(tmp_path / "model.safetensors")
    for copy in (dn.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))):
        assert_identical(copy.predict(x), model.predict(x))


def test_layers_and_weights_are_named_after_nodes():
    path, data = golden("conv2d_pool")
    model = dn.load(path, backend="numpy")
    assert list(model.get_weights()) == [
        "node2.weight",
        "node5.weight",
        "node9.weight",
        "node11.bias",
    ]
    assert model.activations(data["x"])["node3"].shape == (3, 3, 7, 8)
    silenced = model.predict(data["x"], replace={"node9": -model.get_weights()["node11.bias"]})
    assert_close(silenced, np.full((3, 3), 1 / 3))


def test_logits(rng, tmp_path):
    net, x = mlp(4, 3), rng.normal(size=(2, 5))
    for last in (dn.softmax, dn.sigmoid):
        model = dn.Model(S(net, last), dn.Input(5), backend="numpy")
        for name in ("model.safetensors", "model.kan"):
            model.save(tmp_path / name)
            logits = dn.load(tmp_path / name, logits=True, backend="numpy").predict(x)
            assert_close(logits, model.activations(x)["head"])
    for last in (dn.log_softmax, lambda y: dn.exp(y) / dn.exp(2 * y).sum(-1, keepdims=True)):
        dn.Model(S(net, last), dn.Input(5)).save(tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match="no output of this model ends in one"):
            dn.load(tmp_path / "model.safetensors", logits=True)


@pytest.mark.parametrize(
    ("index", "change", "cause"),
    [
        (2, {"operands": (0, 2)}, "Node 2: It refers to node 2"),
        (2, {"operands": (0, -3)}, "refers to node -3"),
        (2, {"pre": 9}, "refers to node 9"),
        (3, {"op": 37}, "no operation 37"),
        (3, {"op": 1}, "add has 1 operands"),
        (3, {"aux": (1,)}, "bytes of settings"),
        (0, {"shape": (1, 2, 2**15, 2**15)}, "A sample has"),
        (0, {"shape": (1, 2, 9, 10, 1)}, "5 axes"),
        (0, {"shape": (1, 3, 9, 10)}, r"Node 2 \(conv2d\): A kernel"),
        (1, {"shape": (2**31 - 1,) * 4}, "cut short"),
        (2, {"aux": (3, 0, 0, 0, 3, 1, 0, 0)}, "has the window"),
        (2, {"aux": (3, 1, 2**30, 0, 3, 1, 0, 0)}, "A sample has"),
        (7, {"aux": (2, 2, 0, 0, 2, 2, 0, 4)}, "all padding"),
        (12, {"role": 0}, "No node is marked as an output"),
        (12, {"op": 25, "aux": (0,)}, "different samples"),
        (11, {"operands": (9, 9)}, r"variables at nodes \[10\]"),
        (13, {"shape": (1, 4)}, "Node 14 compares"),
        (6, {"pre": 3}, "length|can't replace"),
    ],
)
def test_inconsistent_files(g, index, change, cause):
    nodes = kann.parse(golden("conv2d_pool")[0].read_bytes())
    vars(nodes[index]).update(change)
    g.path.write_bytes(kann.serialise(nodes))
    with pytest.raises(dn.FileFormatError, match=cause):
        dn.load(g.path)


@pytest.mark.parametrize("name", ["rnn_stack", "conv1d_pool", "shapes"])
def test_damaged_files_load_or_are_refused(name, rng, tmp_path):
    contents, path = golden(name)[0].read_bytes(), tmp_path / "damaged.kan"
    path.write_bytes(contents + b"a program's own data")
    dn.load(path)
    for length in range(0, len(contents), 7):
        path.write_bytes(contents[:length])
        with pytest.raises(dn.FileFormatError, match=r"cut short|begin"):
            dn.load(path)
    refused = 0
    for place in rng.integers(4, len(contents) // 2, 200):
        number = struct.pack("<i", rng.choice([-1, 0, 1, 2, 3, 12, 30, 2**20, 2**31 - 1]))
        path.write_bytes(contents[:place] + number + contents[place + 4 :])
        try:
            dn.load(path)
        except dn.FileFormatError:
            refused += 1
    assert refused > 50

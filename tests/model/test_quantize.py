"""`model.quantize`: its error, what it keeps in bytes, and that every back end agrees exactly."""

import pickle

import numpy as np
import pytest
from support import arrays, assert_close, assert_identical, peer, sequences

import dunnock as dn
from dunnock import nn
from dunnock.compiler.cpu.pipeline import compile_graph
from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.ops import control


class Residual(nn.Layer):
    def __init__(self, filters, stride=1):
        super().__init__()
        options = {"padding": 1, "bias": False}
        self.first = nn.Sequential(nn.Conv2d(filters, 3, stride=stride, **options), nn.BatchNorm())
        self.second = nn.Sequential(nn.Conv2d(filters, 3, **options), nn.BatchNorm())
        self.skip = nn.Conv2d(filters, 1, stride=stride) if stride > 1 else None

    def forward(self, x):
        return dn.relu(self.second(dn.relu(self.first(x))) + (self.skip(x) if self.skip else x))


def flat(x):
    return x.reshape(x.shape[0], -1)


def images():
    layers = nn.Conv2d(8, 3, padding="same"), dn.relu, nn.MaxPool2d(3, stride=2, padding=1)
    tail = Residual(8), Residual(20, 2), nn.GlobalAveragePool2d(), nn.Dense(5)
    return nn.Sequential(*layers, *tail), dn.Input((12, 10, 3))


def separable():
    depthwise = nn.Conv2d(18, 3, padding=1, groups=18), nn.BatchNorm(), lambda x: dn.clip(x, 0, 6)
    grouped = nn.Conv2d(12, 2, groups=3, dilation=2), dn.relu, nn.AveragePool2d(2)
    net = nn.Sequential(nn.Conv2d(18, (4, 3), stride=2), *depthwise, *grouped, flat, nn.Dense(1))
    return net, dn.Input((15, 14, 1))


def causal():
    layers = nn.Conv1d(10, 3, padding="causal"), nn.BatchNorm(), dn.relu
    depthwise = nn.Conv1d(10, 2, padding="causal", dilation=3, groups=10)
    return nn.Sequential(*layers, depthwise, nn.GRU(7), nn.Dense(4)), dn.Input(5, sequence=True)


def words():
    net = nn.Sequential(nn.Embedding(300, 16), nn.LSTM(12), dn.mean_steps, nn.Dense(70))
    return net, dn.Input((), dtype="int32", sequence=True)


NETWORKS = [images, separable, causal, words]


def prepared(network, rng, **options):
    """A model with weights of every kind that matter, and data for it."""
    model = dn.Model(*network(), seed=0, **options)
    weights = model.get_weights()
    vectors = {n: w + rng.uniform(-0.3, 0.3, w.shape) for n, w in weights.items() if w.ndim == 1}
    model.set_weights(vectors)
    if not model.inputs.sequence:
        return model, rng.standard_normal((21, *model.inputs.shape)).astype("float32")
    if model.inputs.dtype:
        return model, [rng.integers(300, size=length) for length in (9, 1, 14)]
    return model, sequences(rng, [11, 0, 30, 2], *model.inputs.shape)


def error(actual, expected):
    [actual], [expected] = arrays(actual), arrays(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def on_backend(model, backend, folder):
    model.save(folder / "model.safetensors")
    return dn.load(folder / "model.safetensors", backend=backend)


@pytest.mark.parametrize("network", NETWORKS)
def test_it_is_close_to_float_and_the_same_on_every_back_end(network, rng, tmp_path):
    model, x = prepared(network, rng)
    quantized = model.quantize(x)
    y = quantized.predict(x)
    assert 1e-4 < error(y, model.predict(x)) < 0.04
    assert all(w.dtype == np.uint8 for w in quantized.get_weights().values() if w.ndim > 1)
    for backend in ("numpy", "guarded", "cuda"):
        theirs = on_backend(quantized, backend, tmp_path).predict(x)
        # The gates of a recurrent layer are in float, so they may tip a rounding.
        assert_close(theirs, y, 0.01) if model.inputs.sequence else assert_identical(theirs, y)
    assert_identical(pickle.loads(pickle.dumps(quantized)).predict(x), y)


@pytest.mark.parametrize("network", [images, separable])
def test_integer_arithmetic_computes_what_the_saved_graph_says(network, rng):
    model, x = prepared(network, rng, backend="numpy")
    quantized = model.quantize(x)
    graph = control.bind(quantized.internals.blueprint.graph, training=False, key=dn.asarray(0))
    expected = evaluate(graph, Batch(len(x)), [x, *quantized.get_weights().values()])[0]
    rows = np.isclose(quantized.predict(x), expected, atol=1e-5).all(1)
    assert rows.mean() > 0.8  # Rounding in float tips a few levels.


def test_only_bytes_pass_from_layer_to_layer(rng):
    model, x = prepared(images, rng)
    graph = model.quantize(x).internals.inference.graph
    written = {b for call in compile_graph(graph).program.schedule.calls for b in call.written}
    assert {b.type.dtype for b in written if b.type.row_size > 20} == {"uint8"}


def test_it_streams(rng):
    model, x = prepared(causal, rng)
    quantized = model.quantize(x)
    stream = quantized.stream()
    steps = np.array([stream(each) for each in x[2]])
    assert_close(steps, quantized.predict(x)[2], 1e-5)


def test_sums_of_extreme_bytes_do_not_saturate():
    model = dn.Model(nn.Dense(33, bias=False), dn.Input(4099))
    signs = np.resize([1, -1], 33)
    model.set_flat(np.tile(signs, 4099))
    x = np.ones((3, 4099), "float32")
    assert_close(model.quantize(x).predict(x), np.tile(4099.0 * signs, (3, 1)), 1e-6)


def named():
    layers = nn.Dense(16, name="first"), nn.BatchNorm(name="norm"), dn.relu
    return nn.Sequential(*layers, nn.Dense(3, name="head")), dn.Input(6)


def test_keep_leaves_layers_in_float_and_the_report_shows_it(rng):
    model, x = prepared(named, rng, backend="numpy")
    whole = model.quantize(x)
    assert list(whole.get_weights()) == ["first.weight", "first.bias", "head.weight", "head.bias"]
    report = model.quantization_report(whole, x)
    assert report.folded == ["first"] and "folded" in str(report)
    assert report["norm"] == pytest.approx(
        error(whole.activations(x)["norm"], model.activations(x)["norm"]), rel=1e-4
    )
    assert report.output == pytest.approx(error(whole.predict(x), model.predict(x)), rel=1e-4)
    for name in ("first", "norm"):
        partly = model.quantize(x, keep=[name])
        assert_identical(partly.get_weights()["first.weight"], model.get_weights()["first.weight"])
        report = model.quantization_report(partly, x)
        assert report["norm"] == 0 < report["head"]


def test_a_scaling_stays_a_scaling(rng):
    model, x = prepared(named, rng, backend="numpy")
    model.fit_scaling(50 * x, 9 + rng.standard_normal((20, 3)))
    quantized = model.quantize(50 * x)
    assert_identical(quantized.get_scaling(), model.get_scaling())
    assert error(quantized.predict(50 * x), model.predict(50 * x)) < 0.01


def test_dead_layers_and_values_out_of_range(rng):
    model, x = prepared(named, rng)
    model.set_weights({"norm.weight": np.zeros(16), "norm.bias": -np.ones(16)})
    assert_close(model.quantize(x).predict(x), model.predict(x))
    quantized = prepared(named, rng)[0].quantize(x)
    far, farther = (quantized.predict(np.sign(x) * size) for size in (1e3, np.inf))
    assert_identical(far, farther)


def test_bad_calibration_and_training_are_refused(rng):
    model, x = prepared(named, rng)
    for value in (np.nan, np.inf, -np.inf):
        with pytest.raises(ValueError, match="calibration data holds NaN or infinity"):
            model.quantize(np.vstack([x, np.full((1, 6), value)]))
    with pytest.raises(ValueError, match="calibration data is empty"):
        model.quantize(x[:0])
    with pytest.raises(ValueError, match="calibration data is empty"):
        dn.Model(*causal(), backend="numpy").quantize([np.zeros((0, 5))])
    with pytest.raises(ValueError, match=r"no layer 'haed' to keep.*head"):
        model.quantize(x, keep=["haed"])
    with pytest.raises(ValueError, match="nothing to quantise"):
        model.quantize(x, keep=["first", "head"])
    quantized = model.quantize(x)
    with pytest.raises(ValueError, match="already quantised"):
        quantized.quantize(x)
    with pytest.raises(ValueError, match="holds uint8"):
        quantized.set_weights({"head.weight": model.get_weights()["head.weight"]})
    for attempt in (
        lambda: dn.Trainer(quantized, dn.losses.mse, dn.optim.sgd(0.1)),
        lambda: quantized.backward(x, np.ones((21, 3))),
        lambda: quantized.blend(quantized.copy(), 0.5),
        lambda: model.blend(quantized, 0.5),
        lambda: model.copy_from(quantized),
        quantized.as_layer,
    ):
        with pytest.raises(ValueError, match="quantised model is for inference"):
            attempt()


def test_a_head_trains_on_a_quantised_model(rng):
    model, x = prepared(named, rng, backend="numpy")
    both = dn.Model(nn.Sequential(model.quantize(x), nn.Dense(1)), dn.Input(6), backend="numpy")
    trainer = dn.Trainer(both, dn.losses.mse, dn.optim.sgd(0.02))
    first, *_, last = (trainer.step(x, np.ones((21, 1))) for _ in range(5))
    assert last < first


def test_a_large_file_is_a_quarter_of_the_size(rng, tmp_path):
    model = dn.Model(nn.Sequential(nn.Dense(512), dn.relu, nn.Dense(64)), dn.Input(512))
    paths = tmp_path / "float.safetensors", tmp_path / "int8.safetensors"
    model.save(paths[0])
    model.quantize(rng.standard_normal((4, 512))).save(paths[1])
    assert paths[1].stat().st_size < 0.27 * paths[0].stat().st_size


def test_a_pytorch_module_is_quantised_but_does_not_go_back():
    torch = peer("torch")
    torch.manual_seed(0)
    parts = torch.nn.Conv1d(3, 8, 3), torch.nn.BatchNorm1d(8), torch.nn.ReLU6(), torch.nn.Flatten()
    module = torch.nn.Sequential(*parts, torch.nn.Linear(64, 4)).eval()
    x = torch.randn(9, 3, 10)
    quantized = dn.from_torch(module, x, backend="numpy").quantize(x.numpy())
    assert list(quantized.get_weights()) == ["0.weight", "0.bias", "4.weight", "4.bias"]
    assert 1e-4 < error(quantized.predict(x.numpy()), module(x).detach().numpy()) < 0.02
    with pytest.raises(ValueError, match="quantised model is for inference"):
        dn.to_torch(quantized, module)


def test_a_sparse_embedding_is_quantised():
    net = nn.Sequential(nn.Embedding(300, 16, sparse=True, name="table"), nn.Dense(2))
    model, ids = dn.Model(net, dn.Input((), dtype="int32"), backend="numpy"), np.arange(300)
    quantized = model.quantize(ids)
    assert quantized.get_weights()["table.weight"].dtype == np.uint8
    assert error(quantized.predict(ids), model.predict(ids)) < 0.03

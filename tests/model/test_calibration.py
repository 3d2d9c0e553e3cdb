"""`model.quantize` on awkward data and weights, always against the float model's outputs."""

import numpy as np
import pytest
from support import arrays, assert_close, assert_identical, sequences

import dunnock as dn
from dunnock import nn
from dunnock.compiler.cpu.pipeline import compile_graph
from dunnock.network.quantizing.rounding import round_together


def error(actual, expected):
    [actual], [expected] = arrays(actual), arrays(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def in_float(model):
    return [n for n, w in model.get_weights().items() if w.ndim > 1 and w.dtype != np.uint8]


def model_of(*layers, shape=16, backend="numpy", **options):
    return dn.Model(nn.Sequential(*layers), dn.Input(shape, **options), seed=0, backend=backend)


def perceptron(**options):
    return model_of(nn.Dense(32, name="a"), dn.relu, nn.Dense(4, name="b"), **options)


@pytest.mark.parametrize("spike", [50, -1e3, 1e30])
@pytest.mark.parametrize(("samples", "spikes"), [(32, 1), (1000, 8)])
def test_spikes_do_not_set_the_range(spike, samples, spikes, rng):
    model, x = perceptron(), rng.standard_normal((samples, 16))
    calibration = x.copy()
    calibration[rng.choice(samples, spikes), rng.choice(16, spikes)] = spike
    quantized = model.quantize(calibration)
    assert not in_float(quantized) and error(quantized.predict(x), model.predict(x)) < 0.05


def test_spikes_of_every_size_at_once(rng):
    model, x = model_of(nn.Dense(4)), rng.standard_normal((1000, 16))
    for _ in range(5):
        calibration = x.copy()
        calibration[:12] *= 10 ** rng.uniform(0.3, 25, (12, 1))
        assert error(model.quantize(calibration).predict(x), model.predict(x)) < 0.05


def test_loud_samples_are_not_spikes_if_they_are_common(rng):
    model, x = perceptron(), rng.standard_normal((200, 16))
    x[20:] *= 1e-3
    assert error(model.quantize(x).predict(x[:20]), model.predict(x[:20])) < 0.03


def convolution(filters, name, **options):
    return nn.Conv2d(filters, 3, padding=1, name=name, **options)


def residual(x):
    x = dn.relu(convolution(8, "a")(x))
    x = dn.relu(x + convolution(8, "c")(dn.relu(convolution(5, "b")(x))))
    return nn.Dense(4, name="d")(nn.GlobalAveragePool2d()(x))


def channels_first(x):
    return dn.transpose(x, (0, 3, 1, 2))


IMAGE = {"shape": (6, 6, 3)}
# The layers, the input, those that write a channel, and which weights read channel 1 of 8.
LINKS = {
    "dense": lambda: ([nn.Dense(8, name="a"), dn.relu, nn.Dense(4, name="b")], {}, "a", {"b": 1}),
    "pooled and flattened": lambda: (
        [convolution(8, "a"), dn.relu, nn.MaxPool2d(2), nn.Flatten(), nn.Dense(4, name="b")],
        IMAGE,
        "a",
        {"b": np.s_[1::8]},
    ),
    "transposed and flattened": lambda: (
        [convolution(8, "a"), dn.relu, channels_first, nn.Flatten(), nn.Dense(4, name="b")],
        IMAGE,
        "a",
        {"b": np.s_[36:72]},
    ),
    "depthwise": lambda: (
        [convolution(8, "a"), dn.relu, convolution(8, "b", groups=8)],
        IMAGE,
        "a",
        {"b": np.s_[..., 1]},
    ),
    "residual": lambda: ([residual], IMAGE, "ac", {"b": np.s_[:, :, 1], "d": 1}),
    "leaky": lambda: (
        [nn.Dense(8, name="a"), dn.leaky_relu, nn.Dense(4, name="b")],
        {},
        "a",
        {"b": 1},
    ),
    "along time": lambda: (
        [nn.Dense(8, name="a"), dn.relu, nn.Conv1d(4, 3, padding="causal", name="b")],
        {"sequence": True},
        "a",
        {"b": np.s_[:, 1]},
    ),
}


@pytest.mark.parametrize("fault", ["wide", "dead"])
@pytest.mark.parametrize("link", LINKS)
def test_an_odd_channel_is_balanced(link, fault, rng):
    layers, options, writers, readers = LINKS[link]()
    model = model_of(*layers, **options)
    weights = {name.rpartition("0.")[2]: (name, w) for name, w in model.get_weights().items()}
    for name in writers:
        weights[f"{name}.weight"][1][..., 1] *= 1000 if fault == "wide" else 0
        weights[f"{name}.bias"][1][1] = 100 if fault == "wide" else -1
    for name, index in readers.items():
        weights[f"{name}.weight"][1][index] *= 1e-3 if fault == "wide" else 1e3
    model.set_weights(dict(weights.values()))
    x = rng.standard_normal((32, *model.inputs.shape))
    x = sequences(rng, [30, 0, 21], 16) if model.inputs.sequence else x
    quantized = model.quantize(x)
    assert not in_float(quantized) and error(quantized.predict(x), model.predict(x)) < 0.04
    assert "contract" not in [node.op.name for node in quantized.internals.inference.graph.nodes]
    assert max(model.quantization_report(quantized, x).values()) < 0.04


def test_a_ratio_of_sums_over_time_is_not_taken_for_a_mean(rng):
    """Factors for the channels would cancel in it, where a mean passes them on."""

    def shares(x):
        a, b = (dn.sum_steps(dn.relu(nn.Dense(8, bias_init=1, name=name)(x))) for name in "ab")
        total = a + b
        return nn.Dense(4)(a / total) + nn.Dense(4)(total) / 1000

    model, x = model_of(shares, sequence=True), sequences(rng, [9] * 40, 16)
    wide = {n: w * np.geomspace(0.1, 10, 8) for n, w in model.get_weights().items() if n[0] in "ab"}
    model.set_weights(wide)
    assert error(model.quantize(x).predict(x), model.predict(x)) < 0.02


def test_a_state_keeps_its_value_when_the_step_also_scales_it(rng):
    def integrator(x):
        dense = nn.Dense(8, init=nn.init.scaled("glorot", 0.5))

        def step(state, x):
            velocity = dense(dn.concatenate([*state, x], -1))
            position = dn.tanh(state[1] + 0.1 * velocity)
            return (velocity, position), position

        return dn.scan(step, (dn.zeros(8), dn.zeros(8)), x)[1]

    model, x = model_of(integrator, sequence=True), sequences(rng, [20, 9, 14], 16)
    quantized = model.quantize(x)
    assert not in_float(quantized) and error(quantized.predict(x), model.predict(x)) < 0.03


def test_a_max_pool_may_pad_sequences(rng):
    pool = nn.MaxPool1d(3, stride=2, padding=1)
    model, x = model_of(nn.Dense(8), pool, nn.Dense(4), sequence=True), sequences(rng, [20, 7], 16)
    quantized = model.quantize(x)
    assert not in_float(quantized) and error(quantized.predict(x), model.predict(x)) < 0.03


def test_a_wide_input_channel_is_balanced_wherever_its_axis_is(rng):
    layers = lambda x: dn.transpose(x, (0, 2, 3, 1)), convolution(8, "a")
    model, x = model_of(*layers, shape=(3, 6, 6)), rng.standard_normal((16, 3, 6, 6))
    model.set_weights({"a.weight": model.get_weights()["a.weight"] / [[1], [1000], [1]]})
    x[:, 1] *= 1000
    quantized = model.quantize(x)
    assert not in_float(quantized) and error(quantized.predict(x), model.predict(x)) < 0.03


@pytest.mark.parametrize("name", ["a", "named"])
def test_a_balanced_layer_can_be_read_and_replaced_in_its_own_units(name, rng, tmp_path):
    first, last = nn.Dense(32, name="a"), nn.Dense(4, name="b")
    model = model_of(first, lambda x: dn.named(dn.relu(x), "named"), last)
    x = rng.standard_normal((64, 16))
    weights, factors = model.get_weights(), np.geomspace(0.01, 100, 32)
    weights["a.weight"] *= factors
    weights["b.weight"] /= factors[:, None]
    model.set_weights(weights)
    model.quantize(x).save(tmp_path / "int8.safetensors")
    quantized, hidden = dn.load(tmp_path / "int8.safetensors"), model.activations(x)[name]
    assert error(quantized.activations(x)[name] / factors, hidden / factors) < 0.03
    assert error(quantized.predict(x, replace={name: hidden[::-1]}), model.predict(x)[::-1]) < 0.03


@pytest.mark.parametrize("last", [lambda x: x, dn.softmax, lambda x: dn.argmax(x, -1)])
def test_a_layer_that_bytes_would_ruin_stays_in_float(last, rng):
    """The middle layer subtracts an offset that is far larger than its input's variation."""
    layers = (nn.Dense(16, name=name) for name in "abc")
    model = model_of(next(layers), next(layers), dn.tanh, next(layers), last)
    offset = np.full(16, 500.0)
    model.set_weights({"a.bias": offset, "b.bias": -offset @ model.get_weights()["b.weight"]})
    x = rng.standard_normal((100, 16))
    quantized = model.quantize(x)
    report = model.quantization_report(quantized, x)
    assert in_float(quantized) == report.in_float == ["b.weight"]
    assert report["c"] < 0.04 and "In float: b.weight" in str(report)


def test_it_warns_if_every_layer_stays_in_float(rng):
    model, x = model_of(nn.Dense(4, name="a")), 500 + rng.standard_normal((50, 16))
    model.set_weights({"a.bias": -500 * model.get_weights()["a.weight"].sum(0)})
    with pytest.warns(UserWarning, match="would ruin every layer"):
        assert_close(model.quantize(x).predict(x), model.predict(x), 1e-3)


def test_constants_are_quantised_as_weights_are(rng):
    table, matrix = rng.standard_normal((300, 16)), rng.standard_normal((16, 8))
    model = model_of(lambda ids: dn.asarray(table)[ids] @ matrix, shape=(), dtype="int32")
    quantized, ids = model.quantize(np.arange(300)), np.arange(300)
    assert [w.dtype for w in quantized.get_weights().values()] == [np.uint8] * 2
    assert error(quantized.predict(ids), table @ matrix) < 0.03


def test_a_spectrogram_keeps_its_faint_bands(rng):
    front = nn.MelSpectrogram(8000, window=64, hop=32, bands=8, name="mel")
    model = model_of(front, nn.Dense(4), shape=(), sequence=True)
    x = [np.sin(np.arange(800) * step) + rng.normal(0, 1e-3, 800) for step in (0.2, 0.9, 2.1)]
    quantized, quiet = model.quantize(x), [0.3 * each for each in x]
    assert list(quantized.get_weights()) == ["1.weight"]
    assert error(quantized.predict(quiet), model.predict(quiet)) < 0.1


def test_rounding_errors_cancel(rng):
    x = rng.uniform(-64, 64, (3, 3, 20, 7))
    errors = (whole := round_together(x, (0, 1, 2), (0, 1))) - x
    assert_identical(whole, np.rint(whole))
    assert abs(errors).max() < 1 and errors.std() < 0.32
    assert abs(errors.sum((0, 1))).max() < 1 and abs(errors.sum((0, 1, 2))).max() <= 0.5


@pytest.mark.parametrize("backend", ["numpy", "native", "cuda"])
def test_nan_raises_where_it_would_become_a_byte(backend, rng, tmp_path):
    model, x = model_of(nn.Dense(8), lambda x: dn.sqrt(x + 9), nn.Dense(2)), rng.random((9, 16))
    model.quantize(x).save(tmp_path / "int8.safetensors")
    quantized = dn.load(tmp_path / "int8.safetensors", backend=backend)
    assert np.isfinite(quantized.predict(x)).all()
    x[4, 3] = np.nan
    with pytest.raises(ValueError, match=r"NaN reached a quantised layer.*sample 4"):
        quantized.predict(x)


def test_nan_that_the_network_makes_raises_too(rng):
    quantized = model_of(dn.log, nn.Dense(2)).quantize(x := 1 + rng.random((9, 16)))
    with pytest.raises(ValueError, match="NaN reached"):
        quantized.predict(-x)


@pytest.mark.slow
def test_a_stream_refuses_nan_and_goes_on(rng):
    def cell(x):
        dense, norm = nn.Dense(16), nn.LayerNorm()
        return dn.scan(lambda h, x: (norm(dense(h) + x),) * 2, dn.zeros(16), x)[1]

    x = sequences(rng, [20, 9], 16)
    quantized = model_of(nn.Dense(16), cell, sequence=True, backend="native").quantize(x)
    stream = quantized.stream()
    with pytest.raises(ValueError, match="NaN reached"):
        stream(np.full(16, np.nan))
    assert_close(np.array([*map(stream, x[1])]), quantized.predict(x)[1], 0.02)


def test_a_stream_with_a_history_of_bytes_is_reset(rng):
    model, x = model_of(nn.Conv1d(4, 3, padding="causal"), sequence=True), sequences(rng, [9], 16)
    stream = model.quantize(x).stream()
    first = [*map(stream, x[0])]
    stream.reset()
    assert_identical([*map(stream, x[0])], first)


def test_a_quantised_model_runs_in_a_loop_and_under_vmap(rng):
    quantized = model_of(nn.Dense(16), backend="native").quantize(x := rng.normal(size=(8, 16)))

    def both(x):
        twice, _ = dn.loop(lambda y, _: (quantized(y), None), x, length=2)
        return twice, dn.vmap(lambda row: quantized(row[None])[0])(x)

    twice, once = dn.jit(both)(x := x.astype("float32"))
    assert_close(once, quantized.predict(x), 1e-5)
    assert_close(twice, quantized.predict(once), 0.02)


def test_tied_weights_stay_one(rng):
    class Tied(nn.Layer):
        def forward(self, ids):
            table = self.weight("table", (300, 16), rng.standard_normal((300, 16)))
            return dn.tanh(table[ids]) @ table.T

    model, ids = model_of(Tied(), shape=(), dtype="int32"), np.arange(300)
    quantized = model.quantize(ids)
    assert len(quantized.get_weights()) == 1
    assert error(quantized.predict(ids), model.predict(ids)) < 0.03


def test_attention_reads_balanced_inputs(rng):
    model = model_of(nn.Dense(16), nn.TransformerBlock(2, 32), nn.Dense(3), sequence=True)
    x = [each * np.geomspace(0.01, 10, 16) for each in sequences(rng, [20, 7], 16)]
    assert error(model.quantize(x).predict(x), model.predict(x)) < 0.04


def test_bytes_cannot_leave_their_scales(rng):
    model, x = perceptron(), rng.standard_normal((20, 16))
    first = model.quantize(x)
    model.set_flat(4 * model.get_flat())  # The very same bytes, with other scales.
    expected = first.predict(x)
    with pytest.raises(ValueError, match="nothing without this model's scales"):
        first.set_weights(model.quantize(x).get_weights())
    assert_identical(first.predict(x), expected)


@pytest.mark.parametrize("when", ["declared", "before", "after"])
def test_a_model_takes_bytes(when, rng):
    layers = convolution(8, "a"), dn.relu, nn.GlobalAveragePool2d(), nn.Dense(4, name="b")
    x, mean = rng.integers(256, size=(16, 6, 6, 3), dtype="uint8"), np.array([120, 110, 100])
    if when == "declared":
        model = model_of(nn.Rescale(-mean, 1 / 64), *layers, **IMAGE, dtype="uint8")
        quantized, expected = model.quantize(x), model.predict(x)
    else:
        model, floats = model_of(*layers, **IMAGE), (x - mean) / 64
        on_bytes, expected = model.with_byte_input(-mean, 1 / 64), model.predict(floats)
        assert_close(on_bytes.predict(x), expected)
        after = model.quantize(floats).with_byte_input(-mean, 1 / 64)
        quantized = after if when == "after" else on_bytes.quantize(x)
    assert quantized.inputs.dtype == "uint8" and error(quantized.predict(x), expected) < 0.02
    calls = compile_graph(quantized.internals.inference.graph).program.schedule.calls
    assert {b.type.dtype for call in calls for b in call.written if b.type.row_size > 20} == {
        "uint8"
    }


@pytest.mark.parametrize("first", [lambda: nn.Dense(4), lambda: convolution(4, "a")])
def test_a_layer_reads_bytes_as_they_are(first, rng):
    model, x = model_of(first(), **IMAGE, dtype="uint8"), rng.integers(256, size=(9, 6, 6, 3))
    assert_close(model.predict(x), model_of(first(), **IMAGE).predict(x))
    assert error(model.quantize(x).predict(x), model.predict(x)) < 0.02


def test_the_input_that_takes_bytes_must_be_a_known_float():
    inputs = {"a": dn.Input(2), "ids": dn.Input(2, dtype="int32")}
    model = dn.Model(lambda a, ids: a + ids, inputs, backend="numpy")
    y = model.with_byte_input(1, 2, name="a").predict({"a": [[0, 255]], "ids": [[1, 1]]})
    assert y.tolist() == [[3, 513]]
    for options, message in [
        ({}, "Name the input"),
        ({"name": "ids"}, "is int32"),
        ({"name": "a", "scale": [1, 2, 3]}, "Expected shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.with_byte_input(**options)


def test_an_ensemble_is_quantised(rng):
    model = model_of(nn.Ensemble(nn.Sequential(nn.Dense(8), dn.relu, nn.Dense(3)), 3))
    quantized = model.quantize(x := rng.standard_normal((64, 16)) * np.geomspace(0.01, 10, 16))
    assert error(quantized.predict(x), model.predict(x)) < 0.04
    assert not model.quantization_report(quantized, x).in_float

"""Exports, checked by ONNX's checker, run by ONNX Runtime, and imported again."""

import os

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, peer, sequences

import dunnock as dn
from benchmarks.sides.dunnock_side import Minimal
from dunnock import nn
from dunnock.ops import sequences as steps

STEPS, IMAGE, VECTOR = dn.Input(4, sequence=True), dn.Input((8, 7, 4)), dn.Input(6)


class Countdown(nn.Cell):
    def step(self, h, _):
        return 0.5 * h - 1, h


def functions(x):
    y = dn.softplus(x) + dn.elu(x) + dn.gelu(x) + dn.log1p(abs(x)) + dn.sin(x) * dn.cos(x)
    whole = (dn.rint(5 * x).astype("int32") // 3 + x.argmax(-1, keepdims=True)).astype(x.dtype)
    picked = dn.take_along_axis(y, (x > 0).astype("int32"), -1)
    return {
        "y": y[:, ::-2],
        "whole": whole,
        "picked": picked,
        "flags": dn.where(x > 0, x > 1, x < -1),
    }


def gradient_of(function):
    return dn.grad(lambda x: dn.sin(function(x)).sum())


NETS = {
    "mlp": (lambda: nn.Sequential(mlp(5, 3), nn.Dropout(0.5), nn.LayerNorm(), dn.softmax), VECTOR),
    "functions": (lambda: functions, VECTOR),
    "assignments": (
        lambda: lambda x: x.at[:, [1, 1, 4]].set(x[:, 3:]).at[:, [0, 0]].max(x[:, 1:3]),
        VECTOR,
    ),
    "across the batch": (lambda: lambda x: x - x.mean(0), VECTOR),
    "convolutions": (
        lambda: nn.Sequential(
            *(nn.Conv2d(6, 3, padding="same"), nn.BatchNorm(), dn.relu),
            *(nn.MaxPool2d(3, stride=2, padding=1), nn.Conv2d(4, 2, groups=2, padding=1)),
            *(nn.AveragePool2d(2), nn.Upsample2d(2), nn.Flatten(), nn.Dense(2)),
        ),
        IMAGE,
    ),
    "cell": (lambda: nn.Bidirectional(nn.Recurrent(Minimal(3)), nn.GRU(2)), STEPS),
    "final": (
        lambda: nn.Final(nn.Bidirectional(nn.LSTM(3), nn.LSTM(3, learn_initial=True))),
        STEPS,
    ),
    "along time": (
        lambda: nn.Sequential(
            nn.Conv1d(3, 3, stride=2), nn.MaxPool1d(2), nn.Upsample1d(2), nn.RNN(2)
        ),
        STEPS,
    ),
    "reversed": (
        lambda: nn.Sequential(nn.Reverse(nn.Conv1d(3, 2, padding="causal")), nn.MaxOverTime()),
        STEPS,
    ),
    "whole maximum": (lambda: lambda x: dn.max_steps((x < 0) * -3 - 1).astype(x.dtype), STEPS),
    "ids": (
        lambda: nn.Sequential(nn.Embedding(5, 3), nn.MeanOverTime()),
        dn.Input((), dtype="int32", sequence=True),
    ),
    "fixed time": (
        lambda: lambda x: dn.scan(lambda h, x: (dn.tanh(h + x), h), x[:, 0], x)[1],
        IMAGE,
    ),
    "padded pool": (lambda: nn.MaxPool1d(3, stride=1, padding=1), STEPS),
    "all steps": (lambda: lambda x: x @ dn.einsum("ni,nj->ij", x, x) / x.size + x.sum(0), STEPS),
}
# These add values at computed places, which goes out as ScatterElements and doesn't come back.
DERIVATIVES = {
    "graph": (
        lambda: gradient_of(lambda x: dn.put_steps(x, dn.times(x) // 2, x, combine="max")),
        STEPS,
    ),
    "fold": (lambda: gradient_of(nn.Conv2d(2, 3, stride=2)), IMAGE),
    "scatter": (lambda: gradient_of(lambda x: x[:, [0, 2, 2]]), VECTOR),
    "fold steps": (
        lambda: gradient_of(nn.Sequential(nn.Conv1d(2, 2), nn.GRU(2), steps.last_step)),
        STEPS,
    ),
}


def exported(name, tmp_path, rng, **options):
    net, declared = (NETS | DERIVATIVES)[name]
    model = dn.Model(net(), declared, seed=0, backend="numpy", **options)
    model.set_flat(model.get_flat() + 0.2 * rng.standard_normal(model.get_flat().shape))
    model.save(tmp_path / "model.onnx")
    peer("onnx").checker.check_model(tmp_path / "model.onnx", full_check=True)
    return model, tmp_path / "model.onnx"


def batches(model, rng):
    declared = model.inputs
    if not declared.sequence:
        return [rng.standard_normal((n, *declared.shape)).astype(model.dtype) for n in (1, 3)]
    all_lengths = [5, 0, 9, 1], [0, 0], [2]
    if declared.dtype:
        return [[rng.integers(5, size=n) for n in lengths] for lengths in all_lengths]
    return [sequences(rng, lengths, *declared.shape) for lengths in all_lengths]


def in_onnx_runtime(path, model, x):
    session = peer("onnxruntime").InferenceSession(path)
    if not model.inputs.sequence:
        return session.run(None, {"input": x})
    lengths, dtype = np.array([len(each) for each in x]), model.inputs.dtype or model.dtype
    padded = np.full(
        (len(x), lengths.max(), *model.inputs.shape), 99 if "int" in dtype else np.nan, dtype
    )
    for row, each in zip(padded, x, strict=True):
        row[: len(each)] = each
    y, *resized = session.run(None, {"input": padded, "lengths": lengths})
    if not isinstance(model.predict(x), dn.Ragged):
        return y
    real = np.arange(y.shape[1]) < (resized[0] if resized else lengths)[:, None]
    assert not y[~real].any()
    return y[real]


@pytest.mark.parametrize("name", NETS | DERIVATIVES)
def test_onnx_runtime_gives_our_outputs(name, tmp_path, rng):
    model, path = exported(name, tmp_path, rng)
    for x in batches(model, rng):
        assert_close(in_onnx_runtime(path, model, x), model.predict(x))


@pytest.mark.parametrize("name", ["mlp", "convolutions", "cell", "along time"])
def test_float64(name, tmp_path, rng):
    model, path = exported(name, tmp_path, rng, dtype="float64")
    x = batches(model, rng)[0]
    assert_close(in_onnx_runtime(path, model, x), model.predict(x))


@pytest.mark.parametrize(
    ("name", "edited"), [*((n, False) for n in NETS | DERIVATIVES), *((n, True) for n in NETS)]
)
def test_exports_come_back(name, edited, tmp_path, rng):
    model, path = exported(name, tmp_path, rng)
    if edited:  # The nodes must then be read, and not the graph that the file carries.
        file = peer("onnx").load(path)
        file.graph.node[0].name = "edited"
        peer("onnx").save(file, path)
    again = dn.load(path, backend="numpy")
    assert again.inputs == model.inputs
    assert again.get_flat().size == model.get_flat().size
    for weight, value in model.get_weights().items():
        assert_identical(again.get_weights()[weight], value)
    for x in batches(model, rng):
        assert_close(again.predict(x), model.predict(x))


def test_random_exports_come_back(tmp_path, rng):
    graphs = peer("compiler.test_generated_graphs")
    for number in range(int(os.environ.get("ONNX_RANDOM_EXPORTS", 30))):
        sequence = bool(number % 2)
        names = list(graphs.STEPS | (graphs.SEQUENCE_STEPS if sequence else {}))
        program = [
            (rng.choice(names), *rng.integers(4, size=2).tolist(), int(rng.integers(1, 9)))
            for _ in range(4)
        ]
        windows = [
            nn.Conv1d(3, int(size), stride=int(stride), padding=int(padding) - 1)
            for size, stride, padding in rng.integers(1, 4, (2 * sequence, 3))
        ]
        net = nn.Sequential(*windows, graphs.Generated(program))
        model = dn.Model(net, dn.Input(4, sequence=sequence), seed=0, backend="numpy")
        model.save(tmp_path / "model.onnx")
        x = sequences(rng, [12, 1, 7], 4) if sequence else rng.standard_normal((3, 4))
        assert_close(dn.load(tmp_path / "model.onnx", backend="numpy").predict(x), model.predict(x))


@pytest.mark.parametrize("edit", ["weight", "node"])
def test_an_edit_to_an_export_counts(edit, tmp_path, rng):
    onnx, path = peer("onnx"), tmp_path / "model.onnx"
    net = nn.Sequential(nn.Conv1d(4, 2, stride=3, padding="same"), dn.tanh, nn.GRU(3), nn.Last())
    model, x = dn.Model(net, STEPS, backend="numpy"), sequences(rng, [12, 5], 4)
    model.save(path)
    file = onnx.load(path)
    if edit == "node":
        next(node for node in file.graph.node if node.op_type == "Tanh").op_type = "Relu"
    else:
        kernel = file.graph.initializer[0]
        kernel.raw_data = (2 * onnx.numpy_helper.to_array(kernel)).tobytes()
    onnx.save(file, path)
    expected = in_onnx_runtime(path, model, x)
    assert not np.allclose(expected, model.predict(x))
    assert_close(dn.load(path, backend="numpy").predict(x), expected)


def test_layers_go_out_as_their_own_ops(tmp_path, rng):
    _, path = exported("convolutions", tmp_path, rng)
    ops = {node.op_type for node in peer("onnx").load(path).graph.node}
    assert {"Conv", "MaxPool", "AveragePool", "MatMul"} <= ops
    assert not {"Gather", "Einsum"} & ops


def test_names_and_metadata_are_kept(tmp_path, rng):
    inputs = {"frames": STEPS, "bias": dn.Input(4)}
    model = dn.Model(lambda frames, bias: {"sum": steps.sum_steps(frames) + bias}, inputs)
    model.metadata["classes"] = ["é", "b"]
    model.save(tmp_path / "model.onnx")
    graph = peer("onnx").load(tmp_path / "model.onnx").graph
    assert [x.name for x in (*graph.input, *graph.output)] == [*inputs, "frames_lengths", "sum"]
    again = dn.load(tmp_path / "model.onnx")
    x = {"frames": sequences(rng, [2, 0], 4), "bias": np.ones((2, 4))}
    assert again.metadata == model.metadata
    assert_close(again.predict(x)["sum"], model.predict(x)["sum"])


def test_random_draws_are_refused(tmp_path):
    model = dn.Model(lambda x: x + dn.random.normal(x.shape), VECTOR)
    with pytest.raises(ValueError, match="random numbers"):
        model.save(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_inputs_of_every_kind_and_nested_outputs(tmp_path, rng):
    gru, decoder = nn.GRU(3), nn.Recurrent(Countdown(3))
    critic = dn.Model(nn.Dense(1), dn.Input(3), seed=0)

    def net(x, flags, pixels):
        y, h = gru.scan(x, reset=flags)
        return y, (critic(h) + pixels / 255, steps.lengths(x)), decoder.generate(h, 2)[1], x

    flags, pixels = dn.Input((), dtype="bool", sequence=True), dn.Input(1, dtype="uint8")
    model = dn.Model(net, {"x": STEPS, "flags": flags, "pixels": pixels}, backend="numpy")
    model.save(tmp_path / "model.onnx")
    peer("onnx").checker.check_model(tmp_path / "model.onnx", full_check=True)
    x = rng.standard_normal((2, 3, 4)).astype("float32")
    x = {"x": x, "flags": x[..., 0] > 0, "pixels": np.uint8([[7], [255]])}
    expected = model.predict(x)
    session = peer("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    y, *rest, same = session.run(None, x | {"x_lengths": np.array([3, 3])})
    assert_close([y.reshape(6, 3), *rest, same.reshape(6, 4)], expected)
    assert_close(dn.load(tmp_path / "model.onnx", backend="numpy").predict(x), expected)


@pytest.mark.parametrize("name", ["cell", "along time", "convolutions"])
def test_an_export_that_came_back_compiles_and_goes_out_again(name, tmp_path, rng):
    model, path = exported(name, tmp_path, rng)
    again, x = dn.load(path), batches(model, rng)[0]
    assert_close(again.predict(x), model.predict(x))
    again.save(path)
    assert_close(in_onnx_runtime(path, model, x), model.predict(x))

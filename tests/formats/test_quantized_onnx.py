"""Quantised models to and from ONNX, against ONNX Runtime and its own quantiser."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close, peer

import dunnock as dn
from dunnock import nn
from dunnock.cli.main import main
from dunnock.network.quantizing import qdq


def network(x):
    x = dn.relu(nn.BatchNorm()(nn.Conv2d(8, 3, padding=1)(x)))
    x = x + nn.Conv2d(8, 3, padding=1, groups=8)(x)
    x = nn.Conv2d(12, 2, groups=2)(nn.MaxPool2d(2)(x))
    return nn.Dense(6, name="head")(dn.relu(nn.GlobalAveragePool2d()(x)))


@pytest.fixture
def case(rng):
    model = dn.Model(network, dn.Input((8, 8, 3)), seed=0, backend="numpy")
    model.set_flat(rng.normal(0, 0.3, model.get_flat().size))
    return model, rng.standard_normal((16, 8, 8, 3), "float32")


def runtime_output(path, *inputs, level="ORT_ENABLE_ALL", careful=False):
    runtime = peer("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, level)
    # Otherwise the sums of its own files saturate on an x86 processor without VNNI.
    options.add_session_config_entry("session.x64quantprecision", str(int(careful)))
    session = runtime.InferenceSession(path, options)
    return session.run(
        None, {x.name: v for x, v in zip(session.get_inputs(), inputs, strict=True)}
    )[0]


def integer_products(model):
    """How many products there are, all of which must be on integers."""
    kinds = [node.op.name for node in model.internals.inference.graph.nodes]
    assert "contract" not in kinds
    return kinds.count("integer_contract")


def test_onnx_runtime_agrees_with_our_export_and_it_comes_back(case, tmp_path):
    (model, x), path, onnx = case, tmp_path / "int8.onnx", peer("onnx")
    quantized = model.quantize(x)
    quantized.save(path)
    onnx.checker.check_model(path, full_check=True)
    graph, expected = onnx.load(path).graph, quantized.predict(x)
    assert {"QuantizeLinear", "DequantizeLinear"} <= {node.op_type for node in graph.node}
    assert {w.data_type for w in graph.initializer if len(w.dims) > 1} == {onnx.TensorProto.INT8}
    # A value that falls near the middle of two levels may go to either.
    assert_close(runtime_output(path, x, level="ORT_DISABLE_ALL"), expected, 0.005)
    assert_close(runtime_output(path, x), expected, 0.02)
    again = dn.load(path, backend="numpy")
    assert_close(again.predict(x), expected, 0.005)
    assert integer_products(again) == 4


def first_layer(kind):
    return nn.Conv2d(16, 1, name="a") if kind == "convolution" else nn.Dense(16, name="a")


@pytest.mark.parametrize("kind", ["dense", "convolution"])
@pytest.mark.parametrize("faint", [1, 1e-7, 0])
@pytest.mark.parametrize("earlier", [False, True])
def test_onnx_runtime_neither_saturates_nor_loses_a_bias(
    kind, faint, earlier, rng, tmp_path, monkeypatch
):
    """Earlier releases gave weights their whole range, and took no account of the bias."""
    if earlier:
        monkeypatch.setattr(qdq, "SMALL_WEIGHT", 127)
        monkeypatch.setattr(qdq, "_LARGEST_BIAS", 1e30)
    shape = (2, 2, 8) if kind == "convolution" else (8,)
    net = nn.Sequential(first_layer(kind), dn.relu, nn.Flatten(), nn.Dense(4))
    model = dn.Model(net, dn.Input(shape), seed=0, backend="numpy")
    weights = model.get_weights()
    weights["a.weight"][..., 0] *= faint
    weights["a.bias"][0] = 1.01
    model.set_weights(weights)
    quantized = model.quantize(x := rng.standard_normal((64, *shape), "float32"))
    quantized.save(path := tmp_path / "int8.onnx")
    expected = quantized.predict(x)
    assert np.linalg.norm(runtime_output(path, x) - expected) < 0.003 * np.linalg.norm(expected)


def test_dynamic_quantisation_needs_no_float64(tmp_path):
    onnx = peer("onnx")
    file = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
    g (float[N, 2] x) => (float[N, 2] y) <int8[2, 2] w = {127, -128, 3, 100}, int8 b = {5}> {
        q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero, b)
        floats = Cast<to = 1>(sums)
        y = Mul(floats, scale)
    }""")
    onnx.save(file, path := tmp_path / "dynamic.onnx")
    model, x = dn.load(path, backend="numpy"), np.array([[-1, 2], [0.5, 0]], "float32")
    assert "float64" not in {node.dtype for node in model.internals.inference.graph.nodes}
    assert_close(model.predict(x), runtime_output(path, x, careful=True))


def test_a_recurrent_model_exports(rng, tmp_path):
    net = nn.Sequential(nn.Conv1d(8, 3, padding="causal"), nn.GRU(6), nn.Dense(2))
    x = rng.standard_normal((3, 7, 4), "float32")
    quantized = dn.Model(net, dn.Input(4, sequence=True), seed=0, backend="numpy").quantize(x)
    quantized.save(path := tmp_path / "int8.onnx")
    theirs = runtime_output(path, x, np.full(3, 7), level="ORT_DISABLE_ALL")
    assert_close(theirs, np.array(list(quantized.predict(x))), 0.01)


@pytest.mark.parametrize(
    ("form", "activations", "weights", "per_channel"),
    [
        ("QDQ", "QInt8", "QInt8", True),
        ("QDQ", "QUInt8", "QUInt8", False),
        ("QOperator", "QUInt8", "QInt8", True),
        ("QOperator", "QInt8", "QInt8", False),
        ("dynamic", None, "QUInt8", False),
    ],
)
def test_onnx_runtimes_files_run_on_integers(
    form, activations, weights, per_channel, case, tmp_path
):
    (model, x), quantization = case, peer("onnxruntime.quantization")
    model.save(source := tmp_path / "float.onnx")
    path, kinds = tmp_path / "int8.onnx", quantization.QuantType
    options = {"per_channel": per_channel, "weight_type": kinds[weights]}
    quantization.quant_pre_process(source, source, skip_symbolic_shape=True)
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, **options)
    else:
        feeds = iter([{"input": x}])
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        options |= {
            "quant_format": quantization.QuantFormat[form],
            "activation_type": kinds[activations],
        }
        quantization.quantize_static(source, path, reader, **options)
    ours = dn.load(path, backend="native" if form == "dynamic" else "numpy")
    # Its sums of unsigned by signed bytes saturate unless it may rewrite the graph.
    saturates = form == "QOperator" and activations != weights
    level = "ORT_ENABLE_EXTENDED" if saturates else "ORT_DISABLE_ALL"
    assert_close(ours.predict(x), runtime_output(path, x, level=level, careful=True), 0.02)
    assert integer_products(ours) == 4


def test_the_command_quantises(case, tmp_path, capsys):
    (model, x), names = case, ("float.safetensors", "int8.safetensors", "x.npz")
    source, destination, samples = (str(tmp_path / name) for name in names)
    model.save(source)
    np.savez(samples, x)
    assert main(["convert", source, destination, "--quantize", samples, "--keep", "head"]) == 0
    assert "(output)" in capsys.readouterr().out
    expected = model.quantize(x, keep=["head"]).predict(x)
    assert_close(dn.load(destination, backend="numpy").predict(x), expected, 0.005)
    assert main(["convert", source, destination, "--quantize", source]) == 1
    assert "isn't a .npy or .npz file" in capsys.readouterr().err

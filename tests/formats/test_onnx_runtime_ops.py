"""The ops that ONNX Runtime's tools leave in files, and GridSample, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from support import assert_close, peer

import dunnock as dn


@pytest.fixture
def draw(rng):
    return lambda *shape: rng.standard_normal(shape).astype("float32")


def file_of(body, feed, outputs="y", opset=16, **stored):
    onnx = peer("onnx")
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} g () => () {{ {body} }}")
    for name, x in feed.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, x.shape))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    for name, array in stored.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model.SerializeToString()


def theirs(data, feed):
    options = peer("onnxruntime").SessionOptions()
    options.intra_op_num_threads = 1  # Its quantised LSTM has a range for each thread's samples.
    return peer("onnxruntime").InferenceSession(data, options).run(None, feed)


def assert_as_onnx_runtime(body, feed, backend="numpy", **others):
    data = file_of(body, feed, **others)
    ours = peer("dunnock.onnx").InferenceSession(data, backend=backend).run(None, feed)
    for y, expected in zip(ours, theirs(data, feed), strict=True):
        assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(y, expected, rtol=2e-5, atol=2e-5, err_msg=body)


FUSED = [
    'FusedConv<activation = "Relu", pads = [1, 0, 1, 0]>(x, k, c)',
    'FusedConv<activation = "Clip", activation_params = [-1.0, 0.5]>(x, k)',
    'FusedConv<activation = "HardSigmoid", activation_params = [0.3, 0.4]>(x, k, c, x)',
    'FusedConv<activation = "LeakyRelu", activation_params = [0.3]>(x, k, , x)',
    'FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3, transB = 1>(m, m)',
    "FusedMatMul<alpha = 0.5, transB = 1>(x, x)",
    "FusedMatMul<transA = 1>(x, x)",
    "FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(x, x)",
    "FastGelu(x)",
    "FastGelu(x, b)",
    "BiasGelu(x, b)",
    "Gelu(x)",
    "QuickGelu<alpha = 1.5>(x)",
    "SkipLayerNormalization(s, s, b)",
]


@pytest.mark.parametrize("node", FUSED)
def test_a_fused_op(node, draw):
    feed = {"x": draw(2, 3, 4, 5), "m": draw(4, 5), "s": draw(2, 4, 5)}
    stored = {"k": draw(3, 3, 1, 1), "c": draw(3), "b": draw(5)}
    assert_as_onnx_runtime(f"y = com.microsoft.{node}", feed, **stored)


@pytest.mark.parametrize(
    "pool", ["MaxPool<", "LpPool<p = 3,", "AveragePool<", "AveragePool<count_include_pad = 1,"]
)
def test_a_pool_that_is_larger_than_its_input(pool, draw):
    body = f"y = {pool} kernel_shape = [3, 2], strides = [3, 2]>(x)"
    assert_as_onnx_runtime(body, {"x": draw(1, 2, 2, 6)})


@pytest.mark.parametrize(
    ("opset", "node"), [(18, "GroupNormalization<num_groups = 2>(x, s, b)"), (11, "Hardmax(x)")]
)
def test_an_op_means_what_it_did_in_its_opset(opset, node, draw):
    assert_as_onnx_runtime(f"y = {node}", {"x": draw(2, 4, 3)}, opset=opset, s=draw(2), b=draw(2))


def test_layer_norms_from_the_optimiser(draw):
    body = """n, , , z = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(x, skip, g, b, c)
        y = LayerNormalization(n, b, g)"""
    stored = {name: draw(5) for name in "gbc"}
    feed = {"x": draw(2, 4, 5), "skip": draw(1, 4, 5)}
    assert_as_onnx_runtime(body, feed, outputs="yz", opset=14, **stored)


def test_a_quantised_op_without_zero_points_keeps_its_type():
    body = 'q = com.microsoft.QLinearSigmoid(x, a, , b, "") y = Cast<to = 1>(q)'
    scales = {"a": np.float32(0.1), "b": np.float32(1 / 256)}
    for dtype in ("int8", "uint8"):
        assert_as_onnx_runtime(body, {"x": np.array([-20, 0, 40]).astype(dtype)}, **scales)


@pytest.mark.parametrize(("directions", "batch", "by_channel"), [(1, 1, False), (2, 3, True)])
def test_a_quantised_lstm(directions, batch, by_channel, rng, draw, tmp_path):
    grid = (directions, 16)[: 1 + by_channel]
    stored = {"b": draw(directions, 32), "z": np.zeros(grid, "int8")}
    stored |= {"s": rng.uniform(0.005, 0.02, grid).astype("float32")}
    for name, inputs in (("w", 3), ("r", 4)):  # In 7 bits, or AVX2's sums of pairs saturate.
        stored[name] = rng.integers(-63, 64, (directions, inputs, 16), "int8")
    way = ["forward", "bidirectional"][directions - 1]
    body = f"""y, h, c = com.microsoft.DynamicQuantizeLSTM<hidden_size = 4, direction = "{way}">
        (x, w, r, b, , , , , s, z, s, z)"""
    feed = {"x": draw(5, batch, 3)}
    assert_as_onnx_runtime(body, feed, "native", outputs="yhc", **stored)
    if batch == 1:
        (tmp_path / "m.onnx").write_bytes(data := file_of(body, feed, "h", **stored))
        samples = [feed["x"], 9 * draw(5, 1, 3)]
        y = dn.load(tmp_path / "m.onnx", backend="numpy").predict([x[:, 0] for x in samples])
        assert_close(y, np.concatenate([theirs(data, {"x": x})[0] for x in samples]))


@pytest.mark.parametrize("rank", [2, 3])
def test_every_kind_of_grid_sample(rank, draw):
    feed = {"x": draw(2, 3, *(4, 5, 2)[:rank]), "grid": 2 * draw(2, *(3, 6, 2)[:rank], rank)}
    modes = ("nearest", "linear", "cubic")[: 5 - rank]
    for mode, padding, corners in itertools.product(
        modes, ("zeros", "border", "reflection"), (0, 1)
    ):
        settings = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}'
        assert_as_onnx_runtime(f"y = GridSample<{settings}>(x, grid)", feed, opset=20)


def test_grid_sample_in_a_model_has_gradients(draw, tmp_path):
    torch, feed = peer("torch"), {"x": draw(1, 3, 4, 5), "grid": draw(1, 3, 6, 2)}
    (tmp_path / "m.onnx").write_bytes(file_of("y = GridSample(x, grid)", feed))
    batch = {"x": draw(2, 3, 4, 5), "grid": draw(2, 3, 6, 2)}
    given = [torch.tensor(x, requires_grad=True) for x in batch.values()]
    y, dy = torch.nn.functional.grid_sample(*given, align_corners=False), draw(2, 3, 3, 6)
    y.backward(torch.tensor(dy))
    model = dn.load(tmp_path / "m.onnx", backend="numpy")
    assert_close(model.predict(batch), y.detach().numpy())
    assert_close([*model.backward(batch, dy)[0].values()], [x.grad.numpy() for x in given])

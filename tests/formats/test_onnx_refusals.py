"""Files that are damaged, unsupported or too large get a quick error that says why."""

import tracemalloc

import numpy as np
import pytest
from support import assert_close, needs_posix, peer

import dunnock as dn

WEIGHT = np.arange(6, dtype="float32").reshape(3, 2)


def model_of(body="y = MatMul(x, w)", x="float[n, 3]", opset=18):
    onnx = peer("onnx")
    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{header} g ({x} x) => (float[n, 2] y) {{ {body} }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    return model


def assert_refused(model, path, message):
    (path / "model.onnx").write_bytes(model.SerializeToString())
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            dn.load(path / "model.onnx")
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>() "


PRODUCT = "y = MatMul(x, w)"
BAD_GRAPHS = {
    "ops are not supported: Det, MaxUnpool": "a = Det(w) y = MaxUnpool(a, a)",
    "not supported: other.Relu": "y = other.Relu(w)",
    "attribute gain is unknown": "y = MatMul<gain = 1>(x, w)",
    "attribute alpha is unknown in opset 18, or of the wrong type": 'y = Gemm<alpha = "a">(x, w)',
    "mode='sinc' is not supported": 'y = Resize<mode = "sinc">(x, , w)',
    "'b' is missing, or is part of a cycle": "a = Add(x, b) b = Relu(a) y = MatMul(b, w)",
    "'v' is missing": "y = Gemm(x, w, v)",
    "'y' is defined twice": f"{PRODUCT} {PRODUCT}",
    "MatMul node 'y'.*disagree": "a = Transpose(w) y = MatMul(x, a)",
    "can't have 1 inputs": "y = MatMul(w)",
    "ConstantOfShape.*too large": ints("s", 10**5, 10**5) + "y = ConstantOfShape(s)",
    "Tile.*too large": ints("s", 10**5, 10**5) + "y = Tile(w, s)",
    "Pad.*the file doesn't hold": ints("s", 0, 0, 0, 10**10) + 'y = Pad<mode = "edge">(w, s)',
    "Range.*the file doesn't hold": ints("a", 1) + ints("b", 10**10) + "y = Range(a, b, a)",
    "Dropout.*the file doesn't hold": ints("s", 10**4, 10**4)
    + "a = ConstantOfShape(s) r = Constant<value_float = 0.5>() y = Dropout(a, r) z = Relu(w)",
    "needs a tensor of shape .* too large": ints("s", 0, 1, 3)
    + ints("t", 0, 2)
    + "a = Reshape(x, s) b = MaxPool<kernel_shape = [1], pads = [0, 1000000000], "
    + "strides = [1000000000]>(a) y = Reshape(b, t) z = Relu(w)",
    "'s' is a setting": "s = Cast<to = 7>(x) y = Reshape(w, s)",
}


@pytest.mark.parametrize("message", BAD_GRAPHS)
def test_bad_graph(message, tmp_path):
    assert_refused(model_of(BAD_GRAPHS[message]), tmp_path, message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "complex64[n, 3]"}, "COMPLEX64"),
        ({"x": "float[n, 100000, 100000, 3]"}, "too large"),
        ({"x": "float[n, h, w, 3]"}, "only a batch and a time axis"),
        ({"opset": 999}, "Opset 999"),
    ],
)
def test_bad_header(options, message, tmp_path):
    assert_refused(model_of(**options), tmp_path, message)


@pytest.mark.parametrize("dims", [(10**6, 10**6), (-1, 2), (2, 2)])
def test_a_weight_must_have_its_bytes(dims, tmp_path):
    model = model_of()
    model.graph.initializer[0].dims[:] = dims
    assert_refused(model, tmp_path, "tensor 'w' can't be read")


def test_every_truncation(tmp_path):
    data = model_of().SerializeToString()
    for size in range(len(data)):
        (tmp_path / "model.onnx").write_bytes(data[:size])
        with pytest.raises(ValueError, match="truncated"):
            dn.load(tmp_path / "model.onnx")


def test_a_changed_byte_loads_or_is_refused(tmp_path, rng):
    body = (
        ints("s", -1, 3)
        + 'a = Reshape(x, s) b = Gemm<alpha = 2.0>(a, w) y = Gelu<approximate = "tanh">(b)'
    )
    data, refused = model_of(body, opset=20).SerializeToString(), 0
    for place in range(len(data)):
        damaged = bytearray(data)
        damaged[place] = rng.integers(256)
        (tmp_path / "model.onnx").write_bytes(damaged)
        try:
            dn.load(tmp_path / "model.onnx")
        except ValueError:
            refused += 1
    assert refused > len(data) / 2


def external(**fields):
    model = model_of()
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = weight.EXTERNAL
    for key, value in fields.items():
        weight.external_data.add(key=key, value=str(value))
    return model


@needs_posix
def test_external_data_stays_in_the_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for place in (tmp_path / "outside", folder / "inside"):
        place.write_bytes(WEIGHT.tobytes())
    (folder / "link").symlink_to(tmp_path / "outside")
    for location in ("../outside", tmp_path / "outside", "link"):
        assert_refused(external(location=location), folder, "outside the model's folder")
    assert_refused(external(location="absent"), folder, "no file 'absent'")
    for wrong in ({"offset": 4}, {"offset": -4}, {"length": 10**12}):
        assert_refused(external(location="inside", **wrong), folder, "doesn't hold its 24 bytes")

    (folder / "model.onnx").write_bytes(external(location="inside").SerializeToString())
    assert_close(dn.load(folder / "model.onnx", backend="numpy").predict(np.eye(3)), WEIGHT)


def test_resizing_time_must_repeat_its_steps(tmp_path):
    scales = "s = Constant<value_floats = [1.0, 2.0, 1.0]>() "
    body = scales + 'a = Resize<nearest_mode = "ceil">(x, , s) y = MatMul(a, w)'
    assert_refused(model_of(body, "float[n, t, 3]"), tmp_path, "interpolates along dynamic time")


LENGTH = "n = Shape<start = 1, end = 2>(x) " + ints("one", 1) + ints("two", 2) + ints("five", 5)


@pytest.mark.parametrize(
    "arithmetic",
    ["k = Mod(n, two)", "k = Min(n, five)", "e = Equal(n, five) k = Where(e, two, one)"],
)
def test_a_size_that_is_constant_for_only_some_lengths(arithmetic, tmp_path):
    body = f"{LENGTH} {arithmetic} r = Concat<axis = 0>(one, one, k) y = Tile(x, r)"
    assert_refused(model_of(body, "float[n, t, 3]"), tmp_path, "varies with the batch or time")


@pytest.mark.parametrize(
    "arithmetic",
    [
        "a = Add(n, one) k = Div(a, two)",
        "a = Sub(n, one) b = Div(a, two) k = Add(b, one)",
        "f = Cast<to = 1>(n) g = Cast<to = 1>(two) h = Div(f, g) c = Ceil(h) k = Cast<to = 7>(c)",
        "s = Shape(half) p = ReduceProd(s) b = Shape<end = 1>(x) c = Shape<start = 2>(x) "
        "d = Mul(b, c) k = Div(p, d)",
    ],
)
def test_any_formula_for_a_strided_length_is_recognised(arithmetic, tmp_path):
    body = LENGTH + ints("zero", 0) + ints("end", 2**62) + "half = Slice(x, zero, end, one, two) "
    body += f"{arithmetic} r = Concat<axis = 0>(one, k, one) y = Expand(half, r)"
    proto = model_of(body, "float[n, t, 3]")
    proto.graph.ClearField("initializer")
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    model = dn.load(tmp_path / "model.onnx", backend="numpy")
    for length in (4, 5):
        x = np.arange(3.0 * length).reshape(length, 3)
        assert_close(model.predict([x]), x[::2])

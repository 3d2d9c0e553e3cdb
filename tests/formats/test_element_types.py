"""Integers, narrow types and NaN through both importers, against ONNX Runtime and PyTorch."""

import numpy as np
import pytest
from support import assert_identical, peer

import dunnock as dn
from dunnock.onnx import InferenceSession

# Each is a graph's text from `a` and `b`, which have the shape (2, 3), to `y`.
GRAPHS = {
    "hash": ("t = Mul(a, b) y = Mod(t, b)", lambda a, b: a * b % b),
    "sum": ("t = Add(a, a) y = Max(t, b)", lambda a, b: np.maximum(a + a, b)),
    "difference": ("t = Sub(b, a) y = Min(t, a)", lambda a, b: np.minimum(b - a, a)),
    "bits": ("t = BitwiseNot(a) y = Max(t, b)", lambda a, b: np.maximum(~a, b)),
    "quotient": ("y = Div(a, b)", lambda a, b: (a - np.fmod(a, b)) // b),
    "remainder": ("y = Mod<fmod = 1>(a, b)", np.fmod),
    "least": ("y = ReduceMin(a)", lambda a, b: a.min(keepdims=True)),
    "product": ("t = Transpose(b) m = MatMul(a, t) y = Max(m, m)", lambda a, b: a @ b.T),
    "power": ("t = Pow(a, b) y = Max(t, b)", lambda a, b: np.maximum(a**b, b)),
    "like": ("w = Cast<to = 7>(a) t = Add(w, w) y = CastLike(t, b)", lambda a, b: a + a),
}


def run(text, **feed):
    model = peer("onnx").parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> g {text}')
    return InferenceSession(model.SerializeToString()).run(None, feed)[0]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"])
@pytest.mark.parametrize("name", GRAPHS)
def test_onnx_integers_are_exact_in_their_own_type(name, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a = np.array([[low, high, high - 1], [low + 1, high // 3, 7]], dtype)
    b = np.array([[3, 7, 100], [2, 11, 5]], dtype)
    nodes, expected = GRAPHS[name]
    ports = f"({dtype}[2, 3] a, {dtype}[2, 3] b) => ({dtype}[m, n] y)"
    assert_identical(run(f"{ports} {{ {nodes} }}", a=a, b=b), expected(a, b))


def stored_as(name):
    onnx = peer("onnx")
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 19]>
        g (float[2] x) => (float[2] y) { c = Cast<to = 1>(w) y = Add(x, c) }""")
    weight = onnx.helper.make_tensor("w", getattr(onnx.TensorProto, name), [2], [1.5, -2.0])
    model.graph.initializer.append(weight)
    [y] = InferenceSession(model.SerializeToString()).run(None, {"x": np.zeros(2, "float32")})
    return y.tolist()


@pytest.mark.parametrize("name", ["FLOAT16", "BFLOAT16"])
def test_narrow_onnx_weights_are_read_as_numbers(name):
    assert stored_as(name) == [1.5, -2.0]


def test_an_onnx_that_has_no_bfloat16_is_refused(monkeypatch):
    monkeypatch.setattr(peer("onnx").helper, "tensor_dtype_to_np_dtype", lambda _: np.float32)
    with pytest.raises(ValueError, match="misreads bfloat16"):
        stored_as("BFLOAT16")


def test_an_onnx_mean_of_integers_is_exact_and_truncated():
    x = np.array([[2**53 + 1, 2**53 + 2], [-3, 0]])
    text = (
        "(int64[2, 2] x) => (int64[2] y) <int64[1] k = {1}> { y = ReduceMean<keepdims = 0>(x, k) }"
    )
    assert run(text, x=x).tolist() == [2**53 + 1, -1]


@pytest.mark.parametrize("zero", [0, 1, 2, 127])
def test_a_quantised_sum_sends_ties_to_the_even_level(zero):
    stored = f"<float b = {{0.5}}, float s = {{1}}, uint8 z = {{{zero}}}>"
    text = f"(float[4] x) => (uint8[4] y) {stored} {{ t = Add(x, b) y = QuantizeLinear(t, s, z) }}"
    assert (run(text, x=np.arange(4, dtype="float32")) - zero).tolist() == [0, 2, 2, 4]


def imported(function, x):
    torch = peer("torch")
    module = type("Net", (torch.nn.Module,), {"forward": lambda _, x: function(torch, x)})()
    expected = [y.numpy() for y in module(torch.from_numpy(x))]
    return dn.from_torch(module, torch.from_numpy(x)).predict(x), expected


def test_pytorchs_integers():
    def function(torch, x):
        small = x.to(torch.int8)
        return (
            *((small * small).long(), (x.short() + x.short()).long(), -small > 0, x.min(1)[0]),
            *(x.amin(1), x.div(-7, rounding_mode="trunc"), x.fmod(7), x ** (x % 5), x.relu()),
            *(x.topk(2, largest=False)[0], x[:, None] @ x[..., None], x.floor(), x.byte() * 3),
        )

    x = np.array([[-(2**63), 2**63 - 1, 128], [2**53 + 1, -77, 20_000]])
    assert_identical(*imported(function, x))


def test_pytorchs_narrow_floats_and_nan(rng):
    def function(torch, x):
        shrink = torch.nn.functional.hardshrink
        return (
            *(x.half().float(), x.bfloat16().float(), shrink(x), x.clamp(min=x.flip(1))),
            *(*x.sort(dim=1, stable=True), x.sort(1, descending=True)[0], x.min(1)[0]),
            *(x.topk(2, largest=False)[0], x.topk(1)[0], x.topk(3, largest=False)[0]),
        )

    x = (rng.standard_normal((3, 9)) * 10.0 ** rng.integers(-9, 9, (3, 9))).astype("float32")
    x[0, 1], x[1, :7], x[2, 0] = np.nan, np.nan, 3.4e38
    assert_identical(*imported(function, x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_export_keeps_the_tails_and_the_integers(dtype, tmp_path):
    def net(x):
        ids = dn.as_sequences(x.astype("int32") + 2**24)
        return dn.erfc(x), x % 0.7, dn.max_steps(ids), dn.sum_steps(ids).astype("int64")

    model, x = dn.Model(net, dn.Input(5), dtype=dtype), np.array([[-2, 0.3, 1, 5, 8.5]], dtype)
    model.save(tmp_path / "m.onnx")
    session = peer("onnxruntime").InferenceSession(tmp_path / "m.onnx")
    for ours, theirs in zip(model.predict(x), session.run(None, {"input": x}), strict=True):
        np.testing.assert_allclose(theirs, ours, rtol=1e-5 * (ours.dtype.kind == "f"))

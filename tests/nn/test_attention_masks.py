"""Masks and biases that are functions of the two positions, and masks of keys."""

import numpy as np
import pytest
from support import assert_close, peer

import dunnock as dn
from dunnock import nn

SLOPES = np.array([0.5, 0.125])


def near(i, j):
    return (abs(i - j) <= 2) | (j == 0)


class Masked(nn.Layer):
    """ALiBi with learned slopes. A key whose first feature is negative is padding."""

    def __init__(self, causal):
        super().__init__()
        self.causal = causal

    def forward(self, x):
        slopes, heads = self.weight("slopes", 2, 1.0) * SLOPES, x.reshape(*x.shape[:-1], 2, 3)
        options = {"mask": near, "bias": lambda i, j: -slopes * abs(i - j), "causal": self.causal}
        return dn.attention(heads, heads, heads, key_mask=x[..., 0] > 0, **options).reshape(x.shape)


def reference(x, causal, gains=1.0):
    i, j = np.indices((len(x), len(x)))
    heads = x.reshape(len(x), 2, 3)
    scores = np.einsum("ihs,jhs->hij", heads, heads) / 3**0.5
    weights = np.exp(scores - (gains * SLOPES)[:, None, None] * abs(i - j))
    weights *= near(i, j) & (x[:, 0] > 0) & ((j <= i) | (not causal))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.einsum("hij,jhs->ihs", weights, heads).reshape(x.shape)


def sequences(*lengths):
    x = [np.random.default_rng(n).standard_normal((n, 6)) for n in lengths]
    x[0][:3, 0] = -1  # Left padding: under a causal mask, these see no key.
    return x


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_values_gradients_and_streams(backend):
    x = sequences(37, 1, 5)
    model = dn.Model(Masked(True), dn.Input(6, sequence=True), dtype="float64", backend=backend)
    assert_close(model.predict(x), np.concatenate([reference(each, True) for each in x]))
    stream = model.stream()
    assert_close(np.stack([stream(step) for step in x[0]]), reference(x[0], True))

    def total(gains):
        return sum(reference(each, True, gains).sum() for each in x)

    expected = [(total(1 + step) - total(1 - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    dx, weights = model.backward(x, [np.ones_like(each) for each in x])
    assert_close(weights, np.array(expected), 1e-6)
    assert np.isfinite(dx.values).all()


def test_a_fixed_length():
    x = np.stack(sequences(7, 7))
    model = dn.Model(Masked(False), dn.Input((7, 6)), backend="numpy")
    assert_close(model.predict(x), np.stack([reference(each, False) for each in x]))


@pytest.mark.slow
def test_files(tmp_path):
    runtime, x = peer("onnxruntime"), sequences(9)
    model = dn.Model(Masked(True), dn.Input(6, sequence=True))
    for name in ("model.safetensors", "model.onnx"):
        model.save(tmp_path / name)
        assert_close(dn.load(tmp_path / name).predict(x), reference(x[0], True))
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    given = x[0][None].astype("float32"), np.array([9])
    feed = {port.name: array for port, array in zip(session.get_inputs(), given, strict=False)}
    assert_close(session.run(None, feed)[0][0], reference(x[0], True))


def test_layers_take_them_too():
    block = nn.TransformerBlock(2, 8, mask=lambda i, j: (j <= i) & (i - j < 3))
    masked, windowed = (
        dn.Model(net, dn.Input(6, sequence=True), seed=0, backend="numpy")
        for net in (block, nn.TransformerBlock(2, 8, window=3))
    )
    assert_close(masked.predict(sequences(8, 2)), windowed.predict(sequences(8, 2)).values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.eye(4)}, "function of two positions"),
        ({"mask": lambda i, j: i - j}, "gives booleans"),
        ({"bias": lambda i, j: (i - j) * np.ones(3)}, "one for each head"),
        ({"bias": lambda i, j: ((i - j) * SLOPES).sum()}, "must be elementwise"),
        ({"key_mask": np.ones(4)}, "a boolean for each key"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        dn.Model(lambda x: dn.attention(x, x, x, **options), dn.Input((4, 2, 3)))

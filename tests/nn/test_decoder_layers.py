"""Normalisation, transposed convolution, resizing and padding, against PyTorch."""

import numpy as np
import pytest
from support import assert_close, peer, sequences

import dunnock as dn
from dunnock import nn


def transposed(axes, groups=1, **options):
    def theirs(f, x, weight, bias):
        *kernel, inputs, _ = weight.shape
        weight = weight.reshape(*kernel, inputs, groups, -1).movedim((-2, -3, -1), (0, 1, 2))
        function = f.conv_transpose1d if axes == 1 else f.conv_transpose2d
        return function(x, weight.flatten(0, 1), bias, groups=groups, **options)

    return theirs


def resized(factor, mode, corners):
    return lambda f, x: f.interpolate(x, scale_factor=factor, mode=mode, align_corners=corners)


ODD = {"stride": (3, 2), "padding": (0, 2), "output_padding": (2, 1), "groups": 2}
ON_IMAGES = {
    "4x4 transposed": (
        nn.ConvTranspose2d(5, 4, stride=2, padding=1),
        transposed(2, stride=2, padding=1),
    ),
    "odd transposed": (nn.ConvTranspose2d(6, (2, 3), **ODD), transposed(2, **ODD)),
    "group norm": (nn.GroupNorm(2), lambda f, x, *weights: f.group_norm(x, 2, *weights)),
    "rms norm": (
        nn.RMSNorm(),
        lambda f, x, w: f.rms_norm(x.movedim(1, -1), (4,), w).movedim(-1, 1),
    ),
    "bilinear": (nn.Upsample2d((2, 3), mode="bilinear"), resized((2, 3), "bilinear", False)),
    "corners": (
        nn.Upsample2d(2, mode="bilinear", align_corners=True),
        resized(2, "bilinear", True),
    ),
    "adaptive": (nn.AdaptiveAveragePool2d((3, 2)), lambda f, x: f.adaptive_avg_pool2d(x, (3, 2))),
    "reflect": (nn.ReflectPad2d([(1, 2), (3, 0)]), lambda f, x: f.pad(x, (3, 0, 1, 2), "reflect")),
}
ODD = {"stride": 3, "padding": 1, "output_padding": 2, "groups": 2}
ON_SIGNALS = {
    "transposed": (nn.ConvTranspose1d(6, 4, **ODD), transposed(1, **ODD)),
    "group norm": ON_IMAGES["group norm"],
    "linear": (nn.Upsample1d(3, mode="linear"), resized(3, "linear", False)),
    "corners": (nn.Upsample1d(3, mode="linear", align_corners=True), resized(3, "linear", True)),
    "adaptive": (nn.AdaptiveAveragePool1d(3), lambda f, x: f.adaptive_avg_pool1d(x, 3)),
    "reflect": (nn.ReflectPad1d((2, 1)), lambda f, x: f.pad(x, (2, 1), "reflect")),
}


def model_of(layer, inputs, rng, dtype="float64"):
    model = dn.Model(layer, inputs, dtype=dtype)
    model.set_flat(rng.standard_normal(model.get_flat().shape))
    return model


def assert_like_pytorch(model, theirs, x, rng):
    torch = peer("torch")
    given = [torch.tensor(each, requires_grad=True) for each in (x, *model.get_weights().values())]
    y = theirs(torch.nn.functional, given[0].movedim(-1, 1), *given[1:]).movedim(1, -1)
    dy = rng.standard_normal(y.shape)
    y.backward(torch.tensor(dy))
    assert_close(model.predict(x), y.detach().numpy())
    dx, *others = (each.grad.numpy() for each in given)
    assert_close(model.backward(x, dy), (dx, np.concatenate([[], *map(np.ravel, others)])))


@pytest.mark.parametrize("name", ON_IMAGES)
def test_images(name, rng):
    layer, theirs = ON_IMAGES[name]
    model = model_of(layer, dn.Input((5, 6, 4)), rng)
    assert_like_pytorch(model, theirs, rng.standard_normal((3, 5, 6, 4)), rng)


@pytest.mark.parametrize("name", ON_SIGNALS)
def test_each_sequence_is_as_a_signal_of_its_length(name, rng):
    layer, theirs = ON_SIGNALS[name]
    ragged, x = model_of(layer, dn.Input(4, sequence=True), rng), sequences(rng, [7, 0, 1], 4)
    outputs = ragged.predict(x)
    for number in (0, 2):
        fixed = dn.Model(layer, dn.Input(x[number].shape), dtype="float64")
        fixed.copy_from(ragged)
        assert_close(outputs[number], fixed.predict(x[number][None])[0])
        if number == 0:
            assert_like_pytorch(fixed, theirs, x[0][None], rng)
    assert not outputs[1].any()


def test_they_export_to_onnx(tmp_path, rng):
    runtime = peer("onnxruntime")
    layers = [layer for name, (layer, _) in ON_IMAGES.items() if name != "adaptive"]
    net = nn.Sequential(*layers[2:], *layers[1::-1], ON_IMAGES["adaptive"][0])
    model = model_of(net, dn.Input((2, 3, 4)), rng, "float32")
    x = rng.standard_normal((2, 2, 3, 4), np.float32)
    model.save(tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: x})[0], model.predict(x))


def test_output_padding_has_no_side_before_and_after():
    with pytest.raises(ValueError, match="one number for each axis"):
        nn.ConvTranspose1d(2, 3, stride=2, output_padding=(0, 1))

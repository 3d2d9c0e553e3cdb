"""Each way to compute a convolution, beside the evaluator and the guards."""

import os

import numpy as np
import pytest
from support import assert_close, lowered_nodes

import dunnock as dn
from dunnock import nn
from dunnock.ops.windows import Fold
from dunnock.runtime.native import llvm


def assert_matches(convolution, shape, rng, bits):
    """Gives the guarded model, and its input."""
    x, results = rng.standard_normal((3, *shape)), []
    net = nn.Sequential(nn.Dense(shape[-1]), convolution, dn.tanh)
    with llvm.vector_bits(bits):
        for backend in ("numpy", "guarded"):
            model = dn.Model(net, dn.Input(shape), seed=0, backend=backend)
            y = model.predict(x)
            results.append([y, model.backward(x, np.cos(np.arange(y.size)).reshape(y.shape))])
        assert_close(*results)
    return model, x


def trainer_of(model):
    return dn.Trainer(model, lambda y, _: y.reshape(y.shape[0], -1).sum(1), dn.optim.sgd(1))


def scatters_its_gradient(model, x, executables):
    trainer_of(model).step(x)
    return any(isinstance(node.op, Fold) for node in lowered_nodes(executables[-1]))


@pytest.mark.parametrize(
    ("convolution", "shape", "bits", "transformed"),
    [
        (nn.Conv2d(32, 3), (10, 9, 32), 512, True),
        (nn.Conv2d(35, 3, padding="same"), (6, 7, 37), 256, True),
        (nn.Conv2d(32, (2, 3), stride=(2, 1), dilation=(3, 1)), (9, 14, 32), 128, True),
        (nn.Conv2d(32, 3, padding=(3, 0), dilation=(1, 2)), (4, 19, 32), 256, True),
        (nn.Conv1d(40, 3, dilation=3, padding="same"), (23, 33), 512, True),
        (nn.Conv2d(48, (4, 5), padding=2), (8, 12, 48), 128, True),
        (nn.Conv2d(4, 3), (6, 6, 3), 512, False),
        (nn.Conv2d(32, 3, stride=2), (9, 9, 32), 512, False),
        (nn.Conv2d(32, 3, groups=2), (6, 6, 32), 512, False),
    ],
)
def test_winograd(convolution, shape, bits, transformed, rng):
    """A direct convolution is a product with one multiply-add for each output and each tap."""
    model, x = assert_matches(convolution, shape, rng, bits)
    with llvm.vector_bits(bits):
        direct = 2 * model.predict(x).size * model.get_weights()["1.weight"][..., 0].size
        inference, training = (
            [k for k in each.profile(x, seconds=0).kernels if k.flops and k.layer.startswith("1")]
            for each in (model, trainer_of(model))
        )
    for products in (inference, training):
        assert any(product.flops < direct for product in products) == transformed
    # The forward pass of training is always direct.
    assert [product.flops for product in training if product.layer == "1"] == [direct]


@pytest.mark.parametrize(
    ("convolution", "shape", "bits", "strided"),
    [
        (nn.Conv2d(64, 3, padding=1, groups=64), (7, 5, 64), 512, False),
        (nn.Conv2d(8, 3, stride=2, padding=1, groups=8), (9, 14, 8), 512, True),
        (
            nn.Conv2d(19, (2, 5), dilation=(2, 1), padding=(3, 1), groups=19),
            (5, 17, 19),
            256,
            False,
        ),
        (nn.Conv1d(3, 7, padding="causal", groups=3), (300, 3), 128, False),
    ],
)
def test_depthwise(convolution, shape, bits, strided, rng, executables):
    model, x = assert_matches(convolution, shape, rng, bits)
    with llvm.vector_bits(bits):
        assert scatters_its_gradient(model, x, executables) == strided


def test_an_imported_depthwise_gradient_is_gathered_too(tmp_path, executables):
    net = nn.Sequential(nn.Conv2d(8, 1), nn.Conv2d(8, 3, padding=1, groups=8), nn.Flatten())
    dn.Model(net, dn.Input((5, 5, 3))).save(tmp_path / "net.onnx")
    model = dn.load(tmp_path / "net.onnx", backend="numpy")
    assert not scatters_its_gradient(model, np.zeros((2, 5, 5, 3)), executables)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CONVOLUTIONS", 6))))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    axes, groups = int(rng.integers(1, 3)), int(rng.choice([1, 1, 1, 2, 5, 16, 21]))
    channels, filters = groups * rng.choice([1, 1, 1, 2] if groups > 2 else [1, 3, 4, 8, 33], 2)

    def each(*choices):
        return tuple(rng.choice(choices, axes).tolist())

    options = {"stride": each(1, 1, 1, 2), "dilation": each(1, 1, 2), "groups": groups}
    padding = tuple(zip(each(0, 1, 4), each(0, 1, 2), strict=True))
    kind = (nn.Conv1d, nn.Conv2d)[axes - 1]
    convolution = kind(int(filters), each(1, 2, 3, 3, 3, 4, 5), padding=padding, **options)
    assert_matches(
        convolution, (*each(9, 12, 14), int(channels)), rng, rng.choice([128, 256, 512]).item()
    )


def test_packed_weights_whose_columns_join_up(rng):
    """The gradient of the image has 3 x 4 columns, which were packed four at a time."""
    assert_matches(nn.Conv1d(3, 3, stride=2), (11, 4), rng, 512)


def test_depthwise_along_sequences(rng):
    x, results = dn.Ragged([rng.standard_normal((n, 21)) for n in (9, 0, 1, 30)]), []
    for backend in ("numpy", "guarded"):
        net = nn.Sequential(nn.Dense(21), nn.Conv1d(21, 3, padding="same", groups=21))
        model = dn.Model(net, dn.Input(21, sequence=True), seed=0, backend=backend)
        results.append([model.predict(x), model.backward(x, x)])
    assert_close(*results)

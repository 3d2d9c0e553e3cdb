"""Each way to compute a convolution, beside the evaluator and the guards."""

import os

import numpy as np
import pytest
from support import assert_close

import dunnock as dn
from dunnock import nn
from dunnock.runtime.native import llvm


def assert_matches(convolution, shape, rng, bits):
    """Gives the lowered graphs of inference and of training."""
    x, results = rng.standard_normal((3, *shape)), []
    net = nn.Sequential(nn.Dense(shape[-1]), convolution, dn.tanh)
    with llvm.vector_bits(bits):
        for backend in ("numpy", "guarded"):
            model = dn.Model(net, dn.Input(shape), seed=0, backend=backend)
            y = model.predict(x)
            results.append([y, model.backward(x, np.cos(np.arange(y.size)).reshape(y.shape))])
        assert_close(*results)
        trainer = dn.Trainer(model, lambda y, _: y.reshape(y.shape[0], -1).sum(1), dn.optim.sgd(1))
        return model.explain("lowered"), trainer.explain(x, form="lowered")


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
    inference, training = assert_matches(convolution, shape, rng, bits)
    assert ("'Ap" in inference) == ("'Ap" in training) == transformed
    assert "left='ny" in training  # The forward pass of training is direct.


@pytest.mark.parametrize(
    ("convolution", "shape", "bits"),
    [
        (nn.Conv2d(64, 3, padding=1, groups=64), (7, 5, 64), 512),
        (nn.Conv2d(8, 3, stride=2, padding=1, groups=8), (9, 14, 8), 512),
        (nn.Conv2d(19, (2, 5), dilation=(2, 1), padding=(3, 1), groups=19), (5, 17, 19), 256),
        (nn.Conv1d(3, 7, padding="causal", groups=3), (300, 3), 128),
    ],
)
def test_depthwise(convolution, shape, bits, rng):
    _, training = assert_matches(convolution, shape, rng, bits)
    assert ("fold" in training) == (shape[-1] == 8)  # Only with a stride.


def test_an_imported_depthwise_gradient_is_gathered_too(tmp_path):
    net = nn.Sequential(nn.Conv2d(8, 1), nn.Conv2d(8, 3, padding=1, groups=8), nn.Flatten())
    dn.Model(net, dn.Input((5, 5, 3))).save(tmp_path / "net.onnx")
    trainer = dn.Trainer(dn.load(tmp_path / "net.onnx"), lambda y, _: y.sum(1), dn.optim.sgd(1))
    assert "fold" not in trainer.explain(np.zeros((2, 5, 5, 3)), form="lowered")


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

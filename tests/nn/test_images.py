"""Convolution, pooling, batch normalisation and ResNets, against PyTorch."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import strategies as st
from support import assert_close, on_examples, peer, sequences

import dunnock as dn
from dunnock import nn
from dunnock.runtime import function
from dunnock.runtime.native import llvm


class AlsoInput(nn.Layer):
    """Adds a weight of zeros to the input, so that the flat gradient holds the input's too."""

    def __init__(self, layer, rows):
        super().__init__()
        self.layer, self.rows = layer, rows

    def forward(self, x):
        zeros = self.weight("input", (self.rows, *x.shape[1:]))
        return self.layer(x + zeros[dn.arange(x.shape[0])])


def assert_matches_pytorch(layer, theirs, x, dtype="float64"):
    """`theirs(functional, sample, *weights)` is channels-first; `x` is an array, or sequences."""
    torch = peer("torch")
    sequence = isinstance(x, dn.Ragged)
    values = x.values if sequence else x
    model = dn.Model(
        AlsoInput(layer, len(values)), dn.Input(values.shape[1:], sequence=sequence), dtype=dtype
    )
    rng = np.random.default_rng(1)
    model.set_weights(
        {n: rng.normal(0, 0.2, w.shape) for n, w in model.get_weights().items() if n != "input"}
    )
    _, *weights = (
        torch.tensor(w, dtype=torch.float64, requires_grad=True)
        for w in model.get_weights().values()
    )
    inputs = torch.tensor(values, requires_grad=True)
    kernels = [w.permute(-1, -2, *range(w.ndim - 2)) if w.ndim > 1 else w for w in weights]
    samples = inputs.split(x.lengths.tolist()) if sequence else inputs
    outputs = [
        theirs(torch.nn.functional, each.movedim(-1, 0)[None], *kernels)[0].movedim(0, -1)
        for each in samples
    ]
    assert_close(list(model.predict(x)), [each.detach() for each in outputs])

    sum(each.sin().sum() for each in outputs).backward()
    gradient = dn.Objective(model, lambda y, _: dn.sin(y).sum()).gradient(x)[1]
    assert_close(gradient, torch.cat([each.grad.ravel() for each in [inputs, *weights]]))


def pair(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


CHANNELS, BITS = st.sampled_from([1, 2, 3, 8, 16, 20]), st.sampled_from([128, 256, 512])
GROUPS, TYPES = st.sampled_from([1, 1, 2, 5]), st.sampled_from(["float32", "float64"])


@on_examples(
    40,
    pair(1, 4),
    pair(1, 3),
    pair(1, 2),
    pair(0, 2),
    pair(0, 2),
    CHANNELS,
    CHANNELS,
    GROUPS,
    BITS,
    TYPES,
)
def test_conv2d(kernel, stride, dilation, vertical, sideways, inputs, filters, groups, bits, dtype):
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    layer = nn.Conv2d(filters * groups, kernel, padding=(vertical, sideways), **options)
    x = np.random.default_rng(0).standard_normal((3, 9, 14, inputs * groups))

    def theirs(f, x, weight, bias):
        return f.conv2d(f.pad(x, sideways + vertical), weight, bias, **options)

    with llvm.vector_bits(bits):
        assert_matches_pytorch(layer, theirs, x, dtype)


@pytest.mark.usefixtures("always_shard")
@on_examples(
    30, st.integers(1, 4), pair(1, 3), pair(0, 3), CHANNELS, CHANNELS, GROUPS, BITS, st.booleans()
)
def test_conv1d(kernel, spacing, padding, inputs, filters, groups, bits, ragged):
    dn.set_threads(2)
    options = {"stride": spacing[0], "dilation": spacing[1], "groups": groups}
    layer, rng = (
        nn.Conv1d(filters * groups, kernel, padding=padding, **options),
        np.random.default_rng(0),
    )
    x = sequences(rng, [10, 31, 11, 70] if ragged else [17] * 3, inputs * groups)

    def theirs(f, x, weight, bias):
        return f.conv1d(f.pad(x, padding), weight, bias, **options)

    with llvm.vector_bits(bits):
        assert_matches_pytorch(layer, theirs, dn.Ragged(x) if ragged else np.stack(x))


FLAT = {
    "same": (
        nn.Conv2d(4, (2, 5), padding="same", bias=False),
        lambda f, x, w: f.conv2d(x, w, padding="same"),
    ),
    "max": (nn.MaxPool2d(2), lambda f, x: f.max_pool2d(x, 2)),
    "overlapping": (nn.MaxPool2d(3, stride=2, padding=1), lambda f, x: f.max_pool2d(x, 3, 2, 1)),
    "average": (
        nn.AveragePool2d((3, 2), stride=1, padding=1),
        lambda f, x: f.avg_pool2d(x, (3, 2), 1, 1),
    ),
    "global max": (nn.GlobalMaxPool2d(), lambda f, x: f.adaptive_max_pool2d(x, 1)[..., 0, 0]),
    "global average": (nn.GlobalAveragePool2d(), lambda f, x: x.mean((2, 3))),
    "pad": (nn.ZeroPad2d(((1, 0), (2, 3))), lambda f, x: f.pad(x, (2, 3, 1, 0))),
    "upsample": (nn.Upsample2d((2, 3)), lambda f, x: f.interpolate(x, scale_factor=(2, 3))),
}
ALONG_A_LINE = {
    "max": (nn.MaxPool1d(3, stride=2, padding=1), lambda f, x: f.max_pool1d(x, 3, 2, 1)),
    "average": (nn.AveragePool1d(2), lambda f, x: f.avg_pool1d(x, 2)),
    "global max": (nn.GlobalMaxPool1d(), lambda f, x: x.amax(2)),
    "global average": (nn.GlobalAveragePool1d(), lambda f, x: x.mean(2)),
    "pad": (nn.ZeroPad1d((2, 1)), lambda f, x: f.pad(x, (2, 1))),
    "upsample": (nn.Upsample1d(3), lambda f, x: f.interpolate(x, scale_factor=3)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", FLAT)
def test_other_image_layers(name, rng):
    assert_matches_pytorch(*FLAT[name], rng.standard_normal((2, 7, 8, 11)).round())  # With ties.


@pytest.mark.parametrize("name", ALONG_A_LINE)
def test_other_line_layers(name, rng):
    assert_matches_pytorch(*ALONG_A_LINE[name], rng.standard_normal((2, 9, 5)))
    assert_matches_pytorch(*ALONG_A_LINE[name], dn.Ragged(sequences(rng, [2, 9, 4], 5)))


def test_short_sequences_carry_their_new_lengths_forward(rng):
    net = nn.Sequential(nn.Conv1d(4, 3), nn.MaxPool1d(2), nn.GRU(3), nn.Conv1d(2, 3, padding=2))
    model, x = dn.Model(net, dn.Input(2, sequence=True)), sequences(rng, [0, 2, 3, 4, 9], 2)
    together = model.predict(x)
    assert together.lengths.tolist() == [0, 0, 0, 3, 5]
    assert_close(list(together), [model.predict_one(each) for each in x])
    assert np.isfinite(dn.Trainer(model, dn.losses.mse, dn.optim.adam()).step(x, together))


@pytest.mark.parametrize(
    ("net", "shape"), [(nn.Conv2d(8, 7), (40, 40, 8)), (nn.Conv1d(8, 49), (1600, 8))]
)
def test_windows_are_never_copied(net, shape, rng):
    x = rng.standard_normal((8, *shape), np.float32)
    declared = dn.Input(8, sequence=True) if len(shape) == 2 else dn.Input(shape)
    model = dn.Model(nn.Sequential(nn.Dense(8), net), declared)
    trainer = dn.Trainer(model, lambda y, _: y**2, dn.optim.sgd(0))
    trainer.step(x[:1])
    tracemalloc.start()
    trainer.step(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * x.nbytes  # The windows alone would be 35 to 48 times as large.


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("ragged", [False, True])
def test_batch_norm(ragged, threads, always_shard, rng):
    torch = peer("torch")
    dn.set_threads(threads)
    x = dn.Ragged(sequences(rng, [5, 0, 1, 8], 6)) if ragged else rng.normal(3, 2, (5, 4, 3, 6))
    values = x.values if ragged else x
    net = nn.Sequential(nn.Dense(6, bias=False, init="identity"), nn.BatchNorm())
    model = dn.Model(net, dn.Input(values.shape[1:], sequence=ragged), dtype="float64")
    theirs = torch.nn.Sequential(torch.nn.Linear(6, 6, False), torch.nn.BatchNorm1d(6)).double()
    torch.nn.init.eye_(theirs[0].weight)
    optimizer, rows = torch.optim.SGD(theirs.parameters(), 0.5), torch.tensor(values.reshape(-1, 6))
    trainer = dn.Trainer(model, lambda y, _: dn.sin(y + 1), dn.optim.sgd(0.5))
    for _ in range(3):
        optimizer.zero_grad()
        (theirs(rows) + 1).sin().mean().backward()
        optimizer.step()
        trainer.step(x)
    assert_close(model.get_weights()["1.running_variance"], theirs[1].running_var)
    assert_close(model.predict(x), theirs.eval()(rows).detach().reshape(values.shape))


def test_batch_norm_costs_no_pass_of_its_own_in_inference():
    net = nn.Sequential(nn.Conv2d(16, 3), nn.BatchNorm(), dn.relu)
    profile = dn.Model(net, dn.Input((8, 8, 16))).profile(np.ones((2, 8, 8, 16)), seconds=0)
    [only] = [kernel for kernel in profile.kernels if kernel.layer]
    assert only.flops


@pytest.mark.slow
def test_resnet_20_takes_pytorchs_first_steps(rng):
    torch = peer("torch")
    from benchmarks.published.modules import resnet20

    theirs, model = resnet20().double(), dn.Model(nn.resnet(20), dn.Input((32, 32, 3)), seed=0)
    trainable = [w for name, w in model.get_weights().items() if "running" not in name]
    for parameter, w in zip(theirs.parameters(), trainable, strict=True):
        parameter.data[...] = torch.tensor(w.transpose(3, 2, 0, 1) if w.ndim == 4 else w.T)
    options = {"momentum": 0.9, "nesterov": True, "weight_decay": 5e-4}
    optimizer = torch.optim.SGD(theirs.parameters(), 0.01, **options)
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.sgd(0.01, **options))
    for _ in range(3):
        x, y = rng.integers(0, 256, (8, 32, 32, 3), np.uint8), rng.integers(0, 10, 8)
        optimizer.zero_grad()
        logits = theirs(torch.tensor(x).double().permute(0, 3, 1, 2))
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(y))
        loss.backward()
        optimizer.step()
        assert trainer.step(x, y) == pytest.approx(loss.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("depth", "weights"), [(20, 269_722), (32, 464_154), (56, 853_018), (110, 1_727_962)]
)
def test_resnets_have_the_papers_sizes(depth, weights):
    assert dn.Model(nn.resnet(depth), dn.Input((32, 32, 3))).get_flat().size == weights


def test_random_crop_and_flip():
    image = np.arange(1, 61, dtype=np.float32).reshape(5, 4, 3)
    net = nn.Sequential(nn.RandomCrop(1), nn.RandomFlip(), nn.Dense(3, init="identity"))
    model, x = dn.Model(net, dn.Input(image.shape), seed=0), np.stack([image] * 1800)
    assert_close(model.predict(x[:2]), x[:2])
    _, output = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0)).step(x, x, return_output=True)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
    crops = [
        padded[i : i + 5, j : j + 4][:, ::way]
        for i in range(3)
        for j in range(3)
        for way in (1, -1)
    ]
    counts = [(output == crop).all((1, 2, 3)).sum() for crop in crops]
    assert sum(counts) == 1800 and min(counts) > 65 and max(counts) < 140


def test_bytes_are_never_all_made_floats(rng, monkeypatch):
    monkeypatch.setattr(function, "_CHUNK_ELEMENTS", 2**20)
    x, y = rng.integers(0, 256, (20_000, 16, 16, 3), np.uint8), rng.integers(0, 10, 20_000)
    net = nn.Sequential(
        nn.Rescale(-128, 1 / 128), nn.Conv2d(4, 4, stride=4), nn.Flatten(), nn.Dense(10)
    )
    trainer = dn.Trainer(
        dn.Model(net, dn.Input(x.shape[1:])), dn.losses.cross_entropy, dn.optim.adam()
    )
    tracemalloc.start()
    trainer.fit(x, y, validation=0.1, metrics=["accuracy", "top5"], progress=False)
    trainer.evaluate(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv2d(4, 9), "9 wide doesn't fit"),
        (lambda: nn.Conv2d(4, 3, groups=2), "3 channels and 4 filters"),
        (lambda: nn.Conv2d(4, 3, padding="full"), "Padding is 'valid'"),
        (lambda: nn.ZeroPad2d("same"), "Padding is a number"),
        (lambda: nn.Conv1d(4, 3), r"\(length, channels\)"),
        (lambda: nn.MaxPool2d(2, padding=2), "whole windows"),
        (lambda: nn.resnet(21), r"6n \+ 2"),
    ],
)
def test_a_bad_layer_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        dn.Model(make(), dn.Input((8, 8, 3)))

"""Each routine at the sizes that take its different paths, beside the evaluator."""

import numpy as np
import pytest
from gpus import assert_matches_on_gpu, launches, require_driver
from support import assert_close, assert_identical, sequences

import dunnock as dn
from dunnock import nn


def assert_layer_matches(net, x, dtype="float32", tolerance=None, **options):
    """Its outputs, and the gradients of its weights and its input."""
    ragged = isinstance(x, list)
    declared = dn.Input(x[0].shape[1:], sequence=True) if ragged else dn.Input(x.shape[1:])
    results = []
    for backend, extra in (("numpy", {}), ("cuda", options)):
        model = dn.Model(net, declared, seed=0, dtype=dtype, backend=backend, **extra)
        y = model.predict(x)
        values = y.values if isinstance(y, dn.Ragged) else y
        seed = np.cos(np.arange(values.size)).reshape(values.shape)
        seed = dn.Ragged.from_values(seed, y.lengths) if isinstance(y, dn.Ragged) else seed
        results.append([y, model.backward(x, seed)])
    assert_close(results[1], results[0], tolerance)
    return model, results


@pytest.mark.parametrize(
    ("rows", "inputs", "units", "dtype"),
    [
        (1, 3, 1, "float32"),
        (67, 37, 19, "float32"),
        (5, 2100, 12, "float32"),  # The sum is cut among blocks.
        (3, 4500, 2, "float32"),  # Too few columns for tiles.
        (300, 24, 136, "float32"),
        (33, 200, 70, "float64"),
    ],
)
def test_products(rows, inputs, units, dtype, rng):
    net = nn.Sequential(nn.Dense(units, bias_init=0.5), dn.tanh)
    assert_layer_matches(net, rng.standard_normal((rows, inputs)), dtype)


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("mk,kn->mn", (520, 16), (16, 260)),
        ("km,nk->mn", (50, 300), (9, 50)),
        ("bmk,bkn->bmn", (3, 21, 10), (3, 10, 18)),
        ("bmk,bnk->bnm", (2, 8, 68), (2, 40, 68)),
        ("k,kn->n", (300,), (300, 44)),
        ("k,nk->n", (300,), (44, 300)),
    ],
)
def test_products_of_any_layout(equation, left, right, rng):
    operands = (rng.standard_normal(shape, np.float32) for shape in (left, right))

    def product(a, b):
        whole = dn.einsum(equation, a, b)
        return whole, dn.einsum(equation, a[..., ::-1], b) * 2, (whole * whole).sum(0)

    assert_matches_on_gpu(product, *operands)


@pytest.mark.parametrize(("inputs", "units"), [(48, 40), (300, 150), (17, 16)])
def test_bfloat16_rounds_its_operands_only_on_tensor_cores(inputs, units, rng):
    require_driver()
    x = rng.standard_normal((70, inputs), np.float32)
    model, (exact, ours) = assert_layer_matches(
        nn.Dense(units, bias=False), x, tolerance=2e-2, precision="bfloat16"
    )
    code = model.explain("assembly")
    assert ("mma.sync" in code) == (".target sm_80" in code)

    def rounded(values):
        bits = values.view("uint32")
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view("float32")

    [weights] = model.get_weights().values()
    assert_close(ours[0], rounded(x) @ rounded(weights) if "mma.sync" in code else exact[0])
    assert "mma" not in dn.Model(nn.Dense(units), dn.Input(inputs), backend="cuda").explain(
        "assembly"
    )


IMAGE_LAYERS = {
    "padded": lambda: nn.Conv2d(12, 3, padding="same"),
    "strided": lambda: nn.Conv2d(8, (3, 4), stride=(2, 3), padding=1),
    "dilated": lambda: nn.Conv2d(5, 3, dilation=2),
    "dilated and strided": lambda: nn.Conv2d(5, 3, dilation=2, stride=2),
    "sparse windows": lambda: nn.Conv2d(6, 1, stride=2),
    "grouped": lambda: nn.Conv2d(12, 3, groups=2, padding=1),
    "depthwise": lambda: nn.Conv2d(8, 3, groups=8, padding=1),
    "strided depthwise": lambda: nn.Conv2d(8, 3, groups=8, stride=2),
    "transposed": lambda: nn.ConvTranspose2d(6, 4, stride=2, padding=1),
    "overlapping maxima": lambda: nn.MaxPool2d(3, stride=2),
    "overlapping means": lambda: nn.AveragePool2d(3, stride=1),
}


@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_windows_of_images(name, rng):
    assert_layer_matches(IMAGE_LAYERS[name](), rng.standard_normal((3, 9, 10, 8)))


TIME_LAYERS = {
    "causal": lambda: nn.Conv1d(12, 3, padding="causal", dilation=2),
    "strided": lambda: nn.Conv1d(6, 5, stride=2, padding=1),
    "depthwise": lambda: nn.Conv1d(8, 3, groups=8),
    "transposed": lambda: nn.ConvTranspose1d(5, 4, stride=2),
    "maxima": lambda: nn.MaxPool1d(5, stride=2),
    "means": lambda: nn.AveragePool1d(2),
    "over time": lambda: lambda x: dn.mean_steps(x) * dn.max_steps(x) + dn.last_step(x),
}


@pytest.mark.parametrize("name", TIME_LAYERS)
def test_windows_along_time(name, rng):
    assert_layer_matches(TIME_LAYERS[name](), sequences(rng, [70, 0, 1, 13, 6], 8))


class WideCell(nn.Cell):
    """Its step has a convolution, a product of two states, a gather, a softmax and a long sum."""

    def __init__(self):
        super().__init__(state_size=6 * 6 * 8)
        self.convolution = nn.Conv2d(8, 3, padding="same")

    def step(self, h, x):
        image = self.convolution(h.reshape(-1, 6, 6, 8)) + x[:, None, None]
        rows = image.reshape(-1, 36, 8)
        mixed = dn.softmax(rows @ rows[:, :9].transpose(0, 2, 1)) @ rows[:, :9]
        h = dn.tanh(mixed.reshape(-1, 288)[:, np.arange(288) * 7 % 100] + h.mean(1, keepdims=True))
        return h, h


CELLS = {
    "in registers": lambda: nn.Bidirectional(nn.GRU(10), nn.LSTM(7, layer_norm=True)),
    "beyond registers": lambda: nn.LSTM(136),
    "a launch for each step": lambda: nn.Bidirectional(nn.RNN(460), nn.RNN(460)),
    "any work": lambda: nn.Recurrent(WideCell()),
}


@pytest.mark.parametrize("name", CELLS)
def test_time_loops(name, rng):
    model, _ = assert_layer_matches(CELLS[name](), sequences(rng, [3, 0, 5, 1], 8), tolerance=1e-4)
    if model.backend == "cuda" and "launch" in (schedule := model.explain()):
        assert ("\nfor each time" in schedule) == (name == "a launch for each step")


@pytest.mark.parametrize(("rows", "width", "count"), [(7, 1, 900), (300, 70, 500), (1, 40, 300)])
def test_scatters_add_in_order(rows, width, count, rng):
    ids, values = rng.integers(0, rows, count), rng.standard_normal((count, width), np.float32)
    ids[: count // 3] = 0

    def gradient(table, ids, values):
        return dn.grad(lambda table: (table[ids] * values).sum())(table)

    assert_matches_on_gpu(gradient, np.zeros((rows, width), np.float32), ids, values)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint8", "bool"])
@pytest.mark.parametrize("shape", [(3, 5), (9000, 3), (2, 9001), (40, 12, 20), (0, 4), (4, 0)])
def test_reductions(shape, dtype, rng):
    x = (rng.standard_normal(shape) * (2**33 if dtype == "int64" else 90)).astype("int64")
    x = (x / 90 if dtype.startswith("float") else x > 0 if dtype == "bool" else x).astype(dtype)

    def reduced(x):
        peaks = [x.max(0), x.min(-1), x.argmax(0)] if x.size else []
        return x.sum(), x.sum(0), x.sum(-1), x.sum((0, -1)), dn.any(x, 0), peaks

    assert_matches_on_gpu(reduced, x)


@pytest.mark.slow
def test_float32_sums_over_a_million_rows():
    x = np.full((10**6, 5), 0.1, np.float32)
    found = dn.jit(lambda x: (x.sum(0), x.sum() / 5, x.T @ x * 10), backend="cuda")(x)
    for total in found:
        np.testing.assert_allclose(total, 10**5, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_infinity_and_denormals_are_as_on_the_cpu(dtype):
    require_driver()
    limits = np.finfo(dtype)
    x = np.array(
        [np.nan, np.inf, -np.inf, limits.max, limits.tiny, limits.tiny / 4, -0.0, 3], dtype
    )

    def function(x):
        casts = [x.astype(each) for each in ("int32", "int64", "uint8", "bool")]
        return dn.log(x), dn.sigmoid(x), x * 0.25, x > 0, x.max(), dn.exp(x), dn.sqrt(x), casts

    assert_identical(dn.jit(function, backend="cuda")(x), dn.jit(function)(x))


def test_more_arrays_than_a_kernel_has_parameters(rng):
    arrays = list(rng.standard_normal((300, 3), np.float32))
    assert_matches_on_gpu(lambda arrays: [dn.tanh(x) for x in arrays], arrays)


@pytest.mark.parametrize("net", [dn.softmax, dn.log_softmax, nn.LayerNorm()])
@pytest.mark.parametrize("shape", [(10,), (50, 256)])
def test_a_normalisation_is_one_launch(net, shape):
    require_driver()
    assert launches(dn.Model(net, dn.Input(shape), backend="cuda").explain()) == 1


def test_batch_normalisation_adds_three_launches_to_a_step(rng):
    """Two go forwards: the variance and the result. The mean comes from the convolution."""
    require_driver()

    def count(norm):
        layers = [x for _ in range(4) for x in (nn.Conv2d(16, 3, padding=1), norm(), dn.relu)]
        model = dn.Model(nn.Sequential(*layers), dn.Input((16, 16, 8)), backend="cuda")
        x, y = np.zeros((2, 16, 16, 8)), np.zeros((2, 16, 16, 16))
        return launches(dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1)).explain(x, y))

    assert count(nn.BatchNorm) <= count(lambda: dn.tanh) + 4 * 3

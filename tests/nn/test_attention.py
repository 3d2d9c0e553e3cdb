"""Attention against PyTorch, against each sequence alone, and against differences."""

import pickle

import numpy as np
import pytest
from support import (
    assert_close,
    assert_derivatives,
    assert_identical,
    assert_matches_oracle,
    peer,
    sequences,
)

import dunnock as dn
from dunnock import nn
from dunnock.ops.attention import rotary

LIMITS = [{}, {"causal": True}, {"window": 3}]


def ragged(rng, lengths, *step):
    return dn.Ragged.from_values(rng.standard_normal((sum(lengths), *step)), lengths)


def torch_attention(q, k, v, causal=False, window=None, scale=None):
    """For one sample, (time, heads, size)."""
    torch = peer("torch")
    age = torch.arange(len(q))[:, None] - torch.arange(len(k))
    seen = (age >= 0) & (age < (window or len(q))) if causal or window else age == age
    y = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), attn_mask=seen, scale=scale
    )
    return y.transpose(0, 1)


def with_gradients(**options):
    def function(q, k, v):
        gradients = dn.grad(lambda x: dn.sin(dn.attention(*x, **options)).sum())((q, k, v))
        return dn.attention(q, k, v, **options), gradients

    return function


def assert_matches_torch(operands, backends, **options):
    torch = peer("torch")
    samples = [[torch.tensor(each, requires_grad=True) for each in x] for x in operands]
    outputs = torch.cat([torch_attention(*each, **options) for each in zip(*samples, strict=True)])
    outputs.sin().sum().backward()
    expected = [outputs.detach(), *(torch.cat([each.grad for each in x]) for x in samples)]
    for backend in backends:
        y, gradients = dn.jit(with_gradients(**options), backend=backend)(*operands)
        for ours, theirs in zip((y, *gradients), expected, strict=True):
            values = ours.values if isinstance(ours, dn.Ragged) else ours
            assert_close(values.reshape(theirs.shape), theirs.numpy())


@pytest.mark.parametrize("limits", LIMITS, ids=str)
def test_sequences_match_pytorch(limits, rng):
    queries, keys = [5, 0, 1, 2, 37, 3, 9], [5, 2, 1, 0, 21, 40, 2]
    operands = ragged(rng, queries, 2, 5), ragged(rng, keys, 2, 5), ragged(rng, keys, 2, 3)
    assert_matches_torch(operands, ["numpy", "cuda", "guarded"], **limits)


@pytest.mark.parametrize("limits", [{}, {"causal": True}, {"window": 40}, {"window": 270}], ids=str)
@pytest.mark.slow
def test_long_sequences_match_pytorch(limits, rng):
    """Their keys take several chunks, and their queries several runs."""
    operands = [ragged(rng, [1100, 257], 1, 16) for _ in range(3)]
    operands = [dn.Ragged.from_values(x.values.astype("float32"), x.lengths) for x in operands]
    assert_matches_torch(operands, ["guarded", "cuda"], **limits)


def test_fixed_lengths_match_pytorch_at_every_vector_width(vector_bits, rng):
    shapes = (2, 19, 2, 70), (2, 35, 2, 70), (2, 35, 2, 1)
    operands = [rng.standard_normal(shape, "float32") for shape in shapes]
    assert_matches_torch(operands, ["guarded"], causal=True, scale=0.3)


def test_fixed_lengths_and_sequences_mix(rng):
    grid, steps = rng.standard_normal((3, 4, 2, 3)), ragged(rng, [2, 0, 6], 2, 3)
    assert_matches_torch((grid, steps, steps), ["numpy", "guarded", "cuda"], window=2)
    assert_matches_torch((steps, grid, grid), ["numpy", "guarded"], causal=True)


def test_threads_share_the_heads_of_one_sample(rng):
    dn.set_threads(3)
    operands = [rng.standard_normal((1, 90, 5, 8), "float32") for _ in range(3)]
    assert_matches_torch(operands, ["guarded"])


def test_operands_may_be_any_views(rng):
    def function(x):
        turned = dn.swapaxes(x, 2, 3)
        return dn.attention(turned, x[:, ::-1, :, ::-1], dn.broadcast_to(x[:, :, :1, :1], x.shape))

    assert_matches_oracle(function, rng.standard_normal((2, 5, 3, 3)))


def test_large_scores_do_not_overflow(rng):
    x = 100 * rng.standard_normal((1, 6, 1, 4), "float32")
    expected = torch_attention(*[peer("torch").tensor(x[0])] * 3).numpy()
    for backend in ("numpy", "native"):
        assert_close(dn.jit(dn.attention, backend=backend)(x, x, x)[0], expected)


def test_derivatives_to_the_second_order(rng):
    operands = ragged(rng, [4, 0, 1, 2], 2, 3), ragged(rng, [5, 1, 1, 0], 2, 3)

    def function(q, k, scale):
        return dn.attention(q, k, dn.sin(k), window=3, scale=scale)

    assert_derivatives(function, *operands, np.array(0.7))


class Decoder(nn.Cell):
    """A cell whose state asks the memory."""

    def __init__(self, memory, **options):
        super().__init__(4)
        self.memory, self.attention, self.mix = memory, nn.Attention(2, **options), nn.Dense(4)

    def step(self, state, x):
        state = dn.tanh(self.mix(dn.concatenate([x, self.attention(state, self.memory)], -1)))
        return state, state


def attending_scan(x, memory, **options):
    def step(state, x):
        state = dn.tanh(x + dn.attention(state, memory, 2 * memory, **options))
        return state, state

    return dn.scan(step, dn.ones((1, 2, 3)), x)[1]


@pytest.mark.parametrize("backend", ["numpy", "guarded", "cuda"])
@pytest.mark.parametrize("options", [{}, {"window": 2}], ids=str)
def test_a_step_attends_to_its_own_memory(backend, options, rng):
    x, memory = ragged(rng, [3, 0, 5, 2], 2, 3), ragged(rng, [4, 1, 20, 0], 2, 3)
    expected = []
    for steps, keys in zip(x, memory, strict=True):
        state = np.ones((2, 3))
        for time, step in enumerate(steps):
            seen = keys[max(time - 1, 0) : time + 1] if options else keys
            weights = np.exp(np.einsum("hs,khs->kh", state, seen) / 3**0.5)
            state = np.tanh(step + np.einsum("kh,khs->hs", weights / weights.sum(0), 2 * seen))
            expected.append(state)
    ours = dn.jit(lambda *x: attending_scan(*x, **options), backend=backend)(x, memory)
    assert_close(ours, np.array(expected))


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_step_that_attends_has_second_derivatives(backend, rng):
    x, memory = ragged(rng, [3, 0, 2], 2, 3), ragged(rng, [4, 1, 0], 2, 3)
    assert_derivatives(attending_scan, x, memory, backend=backend)


def test_a_step_may_attend_to_the_sequence_that_it_runs_along(rng):
    function = dn.grad(lambda x: dn.sin(attending_scan(x, x)).sum())
    assert_derivatives(lambda x: attending_scan(x, x), ragged(rng, [3, 1], 2, 3))
    assert_matches_oracle(function, ragged(rng, [3, 1], 2, 3))


def copy_to_torch(weights, layer):
    torch = peer("torch")
    names = {"norm1": "attention_norm", "norm2": "feed_forward_norm", "linear1": "up"}
    names |= {"linear2": "down", "self_attn.out_proj": "attention.output"}
    state = {}
    for part in ("weight", "bias"):
        state |= {f"{theirs}.{part}": weights[f"{ours}.{part}"].T for theirs, ours in names.items()}
        joined = [weights[f"attention.{name}.{part}"].T for name in ("query", "key", "value")]
        state[f"self_attn.in_proj_{part}"] = np.concatenate(joined)
    layer.load_state_dict({name: torch.tensor(value) for name, value in state.items()})


def test_a_block_is_pytorchs_encoder_layer(rng):
    torch = peer("torch")
    model = dn.Model(nn.TransformerBlock(2, 12), dn.Input(8, sequence=True), dtype="float64")
    model.set_flat(0.3 * rng.standard_normal(model.get_flat().shape))
    layer = torch.nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", norm_first=True).double()
    copy_to_torch(model.get_weights(), layer)
    x = sequences(rng, [4, 1, 19], 8)
    assert_close(list(model.predict(x)), [layer(torch.tensor(s)).detach().numpy() for s in x])


def test_rotary_scores_depend_on_the_distance_alone(rng):
    layer = nn.Attention(2, window=3, rotary=True)
    model = dn.Model(layer, dn.Input(8, sequence=True), seed=0, dtype="float64")
    tail = rng.standard_normal((3, 8))
    x = [np.concatenate([rng.standard_normal((before, 8)), tail]) for before in (0, 7, 4095)]
    first, *others = (y[-1] for y in model.predict(x))
    assert_close(others, [first, first])


def test_rotary_positions_multiply_complex_halves_by_a_phase(rng):
    x = rng.standard_normal((1, 5000, 2, 6))
    angles = np.arange(5000)[:, None, None] / 10_000 ** (np.arange(3) / 3)
    turned = (x[..., :3] + 1j * x[..., 3:]) * np.exp(1j * angles)
    assert_close(dn.jit(rotary, backend="numpy")(x), np.concatenate([turned.real, turned.imag], -1))


def varied(**options):
    def net(x, memory):
        encoded = nn.TransformerBlock(2, 6, dropout=0.2)(memory)
        x = nn.TransformerBlock(1, 6, window=4, rotary=True)(x)
        return nn.Recurrent(Decoder(encoded, window=5, dropout=0.3))(x)

    inputs = {"x": dn.Input(4, sequence=True), "memory": dn.Input(6, sequence=True)}
    return dn.Model(net, inputs, seed=0, **options)


@pytest.fixture
def batch(rng):
    return {"x": sequences(rng, [3, 0, 18, 1, 2], 4), "memory": sequences(rng, [20, 2, 1, 0, 5], 6)}


def test_a_layers_hessian_product_matches_differences_of_its_gradient(batch, rng):
    net = nn.Attention(2, causal=True)
    model, x = dn.Model(net, dn.Input(4, sequence=True), dtype="float64"), batch["x"]
    objective, weights = dn.Objective(model, dn.losses.mse), model.get_flat()
    v = rng.standard_normal(weights.size)
    product, gradients = objective.hvp(x, x, v)[-1], []
    for step in (1e-6, -1e-6):
        model.set_flat(weights + step * v)
        gradients.append(objective.gradient(x, x)[1])
    assert_close(product, (gradients[0] - gradients[1]) / 2e-6, 1e-7)


def test_each_sequence_equals_itself_alone(batch):
    model = varied()
    alone = [model.predict({name: [x[n]] for name, x in batch.items()})[0] for n in range(5)]
    assert_close(list(model.predict(batch)), alone)


@pytest.mark.slow
def test_training_with_dropout_is_the_same_on_threads_and_every_back_end(batch, always_shard):
    def trained(backend, threads=1):
        dn.set_threads(threads)
        model = varied(backend=backend)
        trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1))
        losses = [trainer.step(batch, batch["x"]) for _ in range(2)]
        return np.float32(losses), model.get_flat()

    expected = trained("numpy")
    for options in (("native",), ("native", 3), ("cuda",)):
        assert_close(trained(*options), expected)


def test_dropout_zeroes_its_share_of_the_weights_only_in_training():
    def net(x):
        return dn.attention(nn.Dense(40, init=0.0)(x), x, x, dropout=0.25)

    model, x = dn.Model(net, dn.Input((40, 2, 40)), seed=0), np.eye(40)[None, :, None].repeat(2, 2)
    assert_close(model.predict(x), np.full(x.shape, 1 / 40, "float32"))
    trainer = dn.Trainer(model, lambda y, _: y.sum((1, 2, 3)), dn.optim.sgd(0.1))
    weights = trainer.step(x.repeat(4, 0), return_output=True)[1] * 40
    assert_close(np.unique(weights.round(4)), np.array([0, 1.3333], "float32"))
    assert abs((weights == 0).mean() - 0.25) < 0.02
    for axis in range(4):  # No two samples, queries, heads or keys share a mask.
        assert abs((np.diff(weights == 0, axis=axis)).mean() - 0.375) < 0.03


def test_files_and_pickles_keep_a_model(batch, tmp_path):
    model = varied(backend="numpy")
    model.save(tmp_path / "model.safetensors")
    loaded = dn.load(tmp_path / "model.safetensors", backend="numpy")
    assert_identical(loaded.predict(batch), model.predict(batch))
    block = pickle.loads(pickle.dumps(nn.TransformerBlock(2, 3)))
    names = dn.Model(block.attention, dn.Input((3, 4))).get_weights()
    assert [name for name in names if "weight" in name] == [
        f"{name}.weight" for name in ("query", "key", "value", "output")
    ]


def run_in_onnx_runtime(model, batch, path):
    """With NaN in the padding."""
    model.save(path)
    peer("onnx").checker.check_model(str(path), full_check=True)
    feed = {}
    for name, x in batch.items():
        if isinstance(x, np.ndarray):
            feed[name] = x
            continue
        feed[f"{name}_lengths"] = np.array([len(each) for each in x])
        feed[name] = np.full((len(x), 21, x[0].shape[1]), np.nan, "float32")
        for row, each in zip(feed[name], x, strict=True):
            row[: len(each)] = each
    outputs = peer("onnxruntime").InferenceSession(str(path)).run(None, feed)[0]
    return [y[: len(x)] for y, x in zip(outputs, batch["x"], strict=True)]


@pytest.mark.parametrize("limits", LIMITS, ids=str)
@pytest.mark.parametrize("is_ragged", [True, False])
def test_onnx_runtime_agrees_and_the_file_loads_again(limits, is_ragged, batch, rng, tmp_path):
    def net(x, memory):
        return nn.Attention(2, **limits)(nn.Attention(1, rotary=True, **limits)(x), memory)

    inputs = {"x": dn.Input(4, sequence=True), "memory": dn.Input(6, sequence=True)}
    if not is_ragged:
        inputs = {"x": dn.Input((7, 4)), "memory": dn.Input((2, 6))}
        batch = {name: rng.standard_normal((3, *x.shape), "float32") for name, x in inputs.items()}
    model, path = dn.Model(net, inputs, backend="numpy"), tmp_path / "model.onnx"
    model.set_flat(rng.normal(0, 0.5, model.get_flat().size))
    expected = list(model.predict(batch))
    assert_close(run_in_onnx_runtime(model, batch, path), expected)
    assert_close(list(dn.load(path, backend="numpy").predict(batch)), expected)


def test_onnx_runtime_agrees_on_a_cell_and_on_a_gradient(batch, tmp_path):
    def gradient(x, memory):
        layer = nn.Attention(2, window=3)
        return dn.grad(lambda x: dn.sin(layer(x) + nn.Attention(1)(x, memory)).sum())(x)

    model = varied(backend="numpy")
    for each in (model, dn.Model(gradient, model.inputs, backend="numpy")):
        expected = list(each.predict(batch))
        assert_close(run_in_onnx_runtime(each, batch, tmp_path / "model.onnx"), expected)


def test_no_pair_is_stored_and_a_new_length_compiles_nothing(rng):
    model = dn.Model(nn.Attention(2, causal=True), dn.Input(4, sequence=True))
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1))
    short, long = sequences(rng, [2], 4), sequences(rng, [300, 5], 4)
    schedule = trainer.explain(short, short, form="schedule")
    assert schedule == trainer.explain(long, long, form="schedule")
    assert schedule.count("pairs") == schedule.count("attend") == 2


@pytest.mark.parametrize(
    ("net", "shape", "message"),
    [
        (lambda x: dn.attention(x, x, x), (3, 4), r"\(samples, time, heads, size\)"),
        (lambda x: dn.attention(x, x[..., :1], x), (3, 2, 2), r"same \(heads, size\)"),
        (lambda x: dn.attention(x, x, x[:, :2]), (3, 2, 2), "Each key needs a value"),
        (lambda x: dn.attention(x, x, x, window=0), (3, 2, 2), "window must be a whole number"),
        (lambda x: dn.attention(x, x, x, scale=[1, 2]), (3, 2, 2), "one number"),
        (lambda x: dn.attention(x, x, x, dropout=1), (3, 2, 2), "dropout rate"),
        (lambda x: dn.attention(x, x, x), (3, 1, 5000), "1 to 4,096 values"),
        (nn.Attention(3), (5, 4), "4 features don't divide into 3 heads"),
        (nn.Attention(2, rotary=True), (5, 6), "even size"),
        (nn.Attention(2), (4,), "sequences of vectors"),
    ],
)
def test_mistakes_are_named(net, shape, message):
    with pytest.raises(ValueError, match=message):
        dn.Model(net, dn.Input(shape))


def test_a_cell_cannot_attend_to_its_own_states(rng):
    def function(x):
        return dn.scan(lambda s, x: (dn.attention(x, s, s), s), dn.ones((1, 2, 3)), x)[1]

    with pytest.raises(dn.ShapeError, match=r"depend(s)? on the state"):
        dn.jit(function)(ragged(rng, [2], 2, 3))

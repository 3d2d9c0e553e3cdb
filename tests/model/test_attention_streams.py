"""Attention a step or a block at a time, and generation."""

import itertools

import numpy as np
import pytest
from support import assert_close, assert_identical

import dunnock as dn
from dunnock import nn


def shaken(net, inputs, **options):
    model = dn.Model(net, inputs, **options)
    model.set_flat(np.random.default_rng(0).normal(0, 0.4, model.get_flat().size))
    return model


def in_blocks(stream, x, rng):
    """Blocks of any size, some empty, with single steps among them."""
    outputs, start = [], 0
    while start < len(x):
        size = rng.choice([0, 1, 1, 2, 5, 23])
        step = size == 1 and not stream.latency
        outputs.append(stream(x[start])[None] if step else stream.process(x[start : start + size]))
        start += size
    return np.concatenate(outputs)


NETS = {
    "growing and windowed": lambda: [
        nn.TransformerBlock(2, 5, causal=True, rotary=True, dropout=0.5),
        nn.Attention(1, window=20, rotary=True),
        nn.Attention(2, window=1),
    ],
    "at two rates": lambda: [
        nn.Attention(2, causal=True),
        nn.Conv1d(4, 3, stride=2),
        nn.Attention(1, causal=True),
        nn.Attention(1, window=2),
    ],
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [*itertools.product(NETS, ["numpy", "native"]), ("growing and windowed", "cuda")],
)
def test_a_stream_equals_the_whole_sequence(name, backend, rng):
    model = shaken(nn.Sequential(*NETS[name]()), dn.Input(4, sequence=True), backend=backend)
    x, stream = rng.standard_normal((330, 4), "float32"), model.stream()
    expected = model.predict_one(x)
    assert_close(in_blocks(stream, x, rng), expected)
    stream.reset()
    assert_close(stream.process(x[:7]), model.predict_one(x[:7]))
    state, other = stream.get_state(), model.stream()
    other.set_state(state)
    assert_close(stream.process(x[7:]), expected[len(model.predict_one(x[:7])) :])
    assert_identical(other.get_state(), state)
    assert_close(other.process(x[7:50]), model.predict_one(x[:50])[len(model.predict_one(x[:7])) :])


def test_a_cache_stays_within_its_memory(rng):
    net = nn.Sequential(nn.Attention(2, causal=True), nn.Attention(1, window=4))
    model = shaken(net, dn.Input(6, sequence=True), backend="guarded")
    x = rng.standard_normal((40, 6), "float32")
    assert_close(in_blocks(model.stream(), x, rng), model.predict_one(x))


def test_a_window_bounds_the_state_and_a_cache_grows(rng):
    net = nn.Sequential(nn.Attention(2, window=4), nn.Attention(1, causal=True))
    stream = shaken(net, dn.Input(6, sequence=True), backend="numpy").stream()
    stream.process(rng.standard_normal((100, 6)))
    state = stream.get_state()
    assert [x.shape for x in state] == [(), (3, 2, 3), (3, 2, 3), (100, 1, 6), (100, 1, 6)]
    with pytest.raises(dn.ShapeError, match="differ in length"):
        stream.set_state([*state[:-1], state[-1][:5]])
    assert_identical(stream.get_state(), state)


class Asking(nn.Cell):
    def __init__(self, memory):
        super().__init__(4)
        self.memory, self.attention, self.mix = memory, nn.Attention(2, dropout=0.5), nn.Dense(4)

    def step(self, state, x):
        state = dn.tanh(self.mix(x) + self.attention(state, self.memory))
        return state, state


def translator(source, target):
    encoded = nn.Bidirectional(nn.GRU(2), nn.GRU(2))(source)
    x = nn.Attention(2, causal=True)(target) + nn.Attention(1, window=3)(target, encoded)
    return nn.Recurrent(Asking(encoded))(x + nn.Attention(2)(x, encoded), dn.mean_steps(encoded))


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_decoder_streams_over_an_encoders_output(backend, rng):
    inputs = {"source": dn.Input(3, sequence=True), "target": dn.Input(4, sequence=True)}
    model = shaken(translator, inputs, backend=backend)
    target = rng.standard_normal((30, 4))
    for length in (19, 0):
        source = rng.standard_normal((length, 3))
        stream = model.stream(source=source)
        for _ in range(2):
            expected = model.predict_one({"source": source, "target": target})
            assert_close(in_blocks(stream, target, rng), expected)
            model.set_flat(model.get_flat() * 0.9)
            stream.reset()
    with pytest.raises(ValueError, match=r"model\.stream\(name=sequence\)"):
        model.stream()


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (nn.Attention(2), "attention that isn't causal"),
        (lambda x: nn.Recurrent(Asking(x))(x), "a cell attends only"),
    ],
)
def test_attention_that_looks_ahead_is_refused(net, message):
    with pytest.raises(ValueError, match=message):
        dn.Model(net, dn.Input(4, sequence=True), backend="numpy").stream()


@pytest.fixture(scope="module")
def writer():
    net = nn.Sequential(nn.Embedding(4, 8), nn.TransformerBlock(2, 8, causal=True), nn.Dense(4))
    return shaken(net, dn.Input((), dtype="int32", sequence=True))


def log_probability(model, prompt, ids):
    logits = model.predict_one([*prompt, *ids[:-1]])[len(prompt) - 1 :].astype(float)
    return (logits[np.arange(len(ids)), ids] - np.log(np.exp(logits).sum(-1))).sum()


def test_generating_without_noise_takes_the_likeliest_ids(writer):
    ids = [1, 2]
    for _ in range(9):
        ids.append(int(writer.predict_one(ids)[-1].argmax()))
    stream = writer.stream()
    first = stream.generate([1, 2], 4, temperature=0)
    assert [*first, *stream.generate(first[-1:], 5, top_k=1)] == ids[2:]
    stream.reset()
    assert stream.generate([1, 2], 9, temperature=0, end=ids[2]).tolist() == ids[2:3]


def test_draws_follow_the_softmax_of_the_top_k_at_the_temperature():
    table = np.log([[0.1, 0.4, 0.3, 0.2]] * 4)
    for last in (lambda x: x, dn.softmax):
        net = nn.Sequential(nn.Embedding(4, 4, init=table), last)
        stream = dn.Model(net, dn.Input((), dtype="int32", sequence=True)).stream()
        ids = stream.generate([0], 4000, temperature=0.5, top_k=3, seed=0)
        np.testing.assert_allclose(
            np.bincount(ids) / 4000, np.array([0, 16, 9, 4]) / 29, atol=0.025
        )
        assert_identical(stream.generate([0], 50, temperature=0.5, top_k=3, seed=0), ids[:50])


@pytest.mark.parametrize("penalty", [0, 1])
def test_a_wide_beam_finds_what_trying_everything_does(penalty, writer):
    every = {
        ids[: ids.index(3) + 1] if 3 in ids else ids
        for ids in itertools.product(range(4), repeat=3)
    }
    scores = {ids: log_probability(writer, [2, 0], list(ids)) for ids in every}
    stream = writer.stream()
    found = stream.beam_search([2, 0], 3, width=64, end=3, length_penalty=penalty)
    expected = sorted(scores, key=lambda ids: -scores[ids] / len(ids) ** penalty)
    assert [tuple(ids) for ids, _ in found] == expected
    assert_close(np.float32([score for _, score in found]), np.array([*map(scores.get, expected)]))
    assert_close(stream(found[0][0][-1]), writer.predict_one([2, 0, *expected[0]])[-1])


def test_a_beam_of_one_is_greedy(writer):
    [(ids, _)] = writer.stream().beam_search([1], 6, width=1)
    assert_identical(ids, writer.stream().generate([1], 6, temperature=0))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "one or more ids"),
        ("text", {}, "one or more ids"),
        ([7], {}, "id"),
        ([2**40], {}, "can't hold"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"end": 4}, "below 4"),
        ([1], {"output": "scores"}, "which output"),
    ],
)
def test_mistakes_in_generation_are_named(prompt, options, message, writer):
    with pytest.raises(ValueError, match=message):
        writer.stream().generate(prompt, 3, **options)


def test_an_export_says_that_a_growing_cache_does_not_stream(writer, tmp_path):
    assert "grows without end" in str(writer.export(tmp_path / "net.o", name="net"))

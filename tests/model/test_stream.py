"""A step or a block at a time."""

import itertools

import numpy as np
import pytest
from support import assert_close, assert_identical

import dunnock as dn
from dunnock import nn
from dunnock.compiler.cpu.pipeline import compile_graph
from dunnock.network.streaming.blocks import streamed


def model_of(*layers, **options):
    model = dn.Model(nn.Sequential(*layers), dn.Input(3, sequence=True), **options)
    model.set_flat(np.random.default_rng(0).normal(0, 0.4, model.get_flat().size))
    return model


@pytest.fixture
def x(rng):
    return rng.standard_normal((9, 3)).astype(np.float32)


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_streaming_equals_the_whole_sequence(backend, x):
    model = model_of(
        nn.Conv1d(5, 3, dilation=2, padding="causal"),
        nn.BatchNorm(),
        nn.ConvTranspose1d(4, 3, padding=(0, 2)),
        nn.MaxPool1d(2, stride=1, padding="causal"),
        nn.LSTM(6, layer_norm=True, learn_initial=True),
        nn.Dropout(0.5),
        lambda x: x + dn.sin(dn.times(x))[:, None],
        nn.GRU(4),
        backend=backend,
    )
    stream = model.stream()
    for _ in range(2):
        assert_close(np.stack([stream(step) for step in x]), model.predict_one(x))
        model.set_flat(model.get_flat() * 0.9)
        stream.reset()


@pytest.mark.parametrize("summary", [nn.Last(), nn.MeanOverTime(), nn.MaxOverTime()])
def test_a_summary_is_of_the_steps_so_far(summary, x):
    model = model_of(nn.RNN(4), summary, nn.Dense(2))
    stream = model.stream()
    assert_close(
        np.stack([stream(step) for step in x]), model.predict([x[: n + 1] for n in range(9)])
    )


def test_streams_are_independent_and_their_state_moves(x):
    model = model_of(nn.LSTM(4))
    first, second = model.stream(), model.stream()
    assert first.get_state() is None
    for step in x[:4]:
        output = first(step)
        second(-step)
    h, _ = state = first.get_state()
    assert_identical(h, output)
    expected = first(x[4])
    second.set_state(state)
    assert_identical(second(x[4]), expected)
    assert_close(expected, model.predict_one(x)[4])
    with pytest.raises(ValueError, match="shapes"):
        second.set_state([h])
    with pytest.raises(ValueError, match=r"\(3,\)"):
        second(x)


def test_an_initial_state_and_a_bad_id():
    gru = nn.GRU(2)
    inputs = {"ids": dn.Input((), dtype="int32", sequence=True), "h": dn.Input(2)}
    model = dn.Model(lambda ids, h: gru.scan(dn.one_hot(ids, 3), h), inputs)
    stream = model.stream(h=[1, -1])
    stream(2)
    with pytest.raises(ValueError, match="id 3"):
        stream(3)
    outputs, final = model.predict_one({"ids": [2, 0], "h": [1, -1]})
    assert_close(stream(0), (outputs[1], final))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Bidirectional(nn.GRU(2), nn.GRU(2)),
        nn.Reverse(nn.Dense(2)),
        nn.Conv1d(2, 3, padding="same"),
        nn.ConvTranspose1d(2, 4, stride=2, padding=1),
        nn.Upsample1d(2, mode="linear"),
        lambda x: x - dn.spread(dn.mean_steps(x), x),
        lambda x: x - x.mean(0),
        lambda x: dn.sum_steps(x - dn.spread(dn.mean_steps(x), x)),
    ],
)
def test_a_net_that_looks_ahead_is_refused(layer):
    with pytest.raises(ValueError, match="looks ahead"):
        model_of(layer).stream()


def in_blocks(stream, x, rng, most=12):
    """The outputs for `x`, cut at random into blocks of which some are empty."""
    cuts = rng.integers(0, most, len(x)).cumsum()
    return [stream.process(block) for block in np.split(x, cuts[cuts < len(x)])]


def causal(size, **options):
    return nn.Conv1d(3, size, padding="causal", **options)


NETS = {
    "no state": (0, lambda: [nn.Dense(2)]),
    "dilated": (0, lambda: [causal(3, dilation=7), dn.tanh, causal(1), causal(2), nn.LSTM(3)]),
    "rings": (
        0,
        lambda: [
            nn.Dense(40),
            causal(3, dilation=4),
            nn.Dense(99),
            causal(2, dilation=5, stride=2),
        ],
    ),
    "times": (0, lambda: [lambda x: x * dn.sin(dn.times(x) + dn.arange(x.shape[0]))[:, None]]),
    "strided": (0, lambda: [causal(4, stride=3), nn.GRU(3), causal(2, dilation=3, stride=2)]),
    "unpadded": (6, lambda: [nn.Conv1d(2, 3), nn.Conv1d(2, 3, dilation=2)]),
    "skipping": (1, lambda: [nn.Conv1d(2, 2, stride=5), lambda x: x + dn.times(x)[:, None]]),
    "pools": (3, lambda: [nn.AveragePool1d(2), nn.MaxPool1d(3, stride=2, padding=(1, 0))]),
    "padded": (0, lambda: [nn.ZeroPad1d((5, 0)), nn.RNN(2), nn.Conv1d(2, 2, padding=(4, 0))]),
    "down and up": (2, lambda: [nn.MaxPool1d(3), nn.Upsample1d(2), nn.Conv1d(2, 2, stride=3)]),
    "codec": (0, lambda: [causal(4, stride=2), nn.ConvTranspose1d(2, 7, stride=3, padding=(0, 4))]),
    "cropped": (
        2,
        lambda: [
            nn.ConvTranspose1d(2, 4, stride=2, padding=(1, 5)),
            nn.ConvTranspose1d(2, 2, stride=3),
        ],
    ),
    "spread": (1, lambda: [nn.ZeroPad1d((1, 0)), nn.ConvTranspose1d(2, 3, padding=2)]),
    "mel": (11, lambda: [nn.Dense(1), nn.MelSpectrogram(8000, window=12, hop=5, bands=3)]),
}


@pytest.mark.parametrize(
    ("backend", "net"),
    [("numpy", net) for net in NETS]
    + [("guarded", net) for net in ("rings", "padded", "down and up", "codec", "mel")]
    + [("cuda", net) for net in ("rings", "strided")],
)
def test_any_division_into_blocks_gives_the_whole_sequence(backend, net, rng):
    latency, layers = NETS[net]
    model, x = model_of(*layers(), backend=backend), rng.standard_normal((90, 3), np.float32)
    stream, other = model.stream(), model.stream()
    oracle = model_of(*layers(), backend="numpy")
    expected = oracle.predict_one(x)
    for most in 2, 12, 60:
        assert_close(np.concatenate(in_blocks(stream, x, rng, most)), expected)
        stream.reset()

    assert stream.latency == latency
    assert not len(stream.process(x[:latency]))
    done = len(stream.process(x[latency : latency + 1]))
    assert done > 0
    for start, stop in (latency + 1, 13), (13, 47):
        done += len(stream.process(x[start:stop]))
        assert done == len(oracle.predict_one(x[:stop]))
        other.set_state(stream.get_state())
        assert_close(other.process(x[stop:]), expected[done:])


@pytest.mark.parametrize("stride", [1, 4])
def test_a_block_gives_the_summaries_of_the_steps_so_far(stride, rng):
    pool, gru = nn.AveragePool1d(stride), nn.GRU(2)

    def net(x):
        y, final = gru.scan(pool(x))
        return [dn.last_step(2 * y), dn.mean_steps(y), dn.max_steps(y), dn.lengths(y), final]

    model, x = dn.Model(net, dn.Input(3, sequence=True)), rng.standard_normal((40, 3))
    oracle = dn.Model(net, model.inputs, backend="numpy")
    oracle.set_flat(model.get_flat())
    stream, edges = model.stream(), [0, 0, 2, 2, 5, 6, 7, 30, 30, 40]
    for start, stop in itertools.pairwise(edges):
        assert_close(stream.process(x[start:stop]), oracle.predict_one(x[:stop]))


def test_a_state_that_was_set_has_no_last_step_to_give(x):
    stream = model_of(nn.Dense(2), nn.Last()).stream()
    last = stream(x[0])
    assert_identical(stream.process([]), last)
    stream.set_state(stream.get_state())
    with pytest.raises(ValueError, match="can't be empty"):
        stream.process([])
    assert_close(stream.process(x[:1]), last)


@pytest.mark.parametrize("width", [3, 70], ids=["in order", "a ring"])
def test_steps_and_blocks_share_a_state_whose_history_is_oldest_first(width, rng):
    net = nn.Sequential(causal(2, dilation=5), nn.GRU(2))
    model = dn.Model(net, dn.Input(width, sequence=True))
    x = rng.standard_normal((30, width), np.float32)
    stream, outputs = model.stream(), []
    for start in range(0, 30, 3):
        outputs += [stream(x[start]), *stream.process(x[start + 1 : start + 3])]
        history, _ = stream.get_state()
        assert_identical(history, np.pad(x, [(5, 0), (0, 0)])[start + 3 : start + 8])
    assert_close(np.stack(outputs), model.predict_one(x))


def test_a_state_of_flags_and_counts():
    def net(x):
        def step(state, x):
            state = ~state[0], state[1] + x
            return state, dn.where(state[0], state[1], 0)

        return dn.scan(step, (False, 0), x)[1]

    stream = dn.Model(net, dn.Input((), dtype="int32", sequence=True)).stream()
    assert [*stream.process([1, 2, 3]), stream(4), *stream.process([5])] == [1, 0, 6, 0, 15]


def test_a_step_writes_one_row_of_its_history_however_long():
    def schedule(dilation):
        model = model_of(causal(2, dilation=dilation))
        graph = streamed(model.internals.inference.graph, single=True).graph
        return [call.kernel.work for call in compile_graph(graph).program.schedule.calls]

    assert schedule(2048) == schedule(128)


def test_a_long_stream_keeps_its_phase(rng):
    stream = model_of(nn.Conv1d(2, 4, stride=3), nn.MaxPool1d(5), backend="numpy").stream()
    assert sum(len(stream.process(np.zeros((1000, 3)))) for _ in range(50)) == (49_999 // 3) // 5
    assert stream.get_state()[0] <= stream.latency + 15


def test_a_bad_block_leaves_the_state(rng):
    inputs = {"ids": dn.Input((), dtype="int32", sequence=True), "x": dn.Input(3, sequence=True)}
    conv = causal(3, stride=2)
    model = dn.Model(
        lambda ids, x, h: conv(dn.one_hot(ids, 3) + x + dn.spread(h, x)),
        inputs | {"h": dn.Input(3)},
    )
    whole = {"ids": rng.integers(0, 3, 12), "x": rng.standard_normal((12, 3)), "h": np.ones(3)}
    stream, outputs = model.stream(), []
    for start in range(0, 12, 3):
        block = whole | {name: whole[name][start : start + 3] for name in inputs}
        outputs.append(stream.process(block))
        with pytest.raises(ValueError, match=r"id 7 .* step 1"):
            stream.process(block | {"ids": np.array([0, 7, 0])})
        with pytest.raises(ValueError, match="Expected 3 steps in input 'x'"):
            stream.process(block | {"x": block["x"][:2]})
        with pytest.raises(ValueError, match=r"\(steps, 3\) for input 'x', got \(3,\)"):
            stream.process(block | {"x": block["x"][0]})
    assert_close(np.concatenate(outputs), model.predict_one(whole))
    with pytest.raises(ValueError, match="blocks, with process"):
        stream({"ids": 0, "x": np.ones(3), "h": np.ones(3)})

"""One step at a time."""

import numpy as np
import pytest
from support import assert_close, assert_identical

import dunnock as dn
from dunnock import nn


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
        lambda x: x - dn.spread(dn.mean_steps(x), x),
        lambda x: x - x.mean(0),
        lambda x: dn.sum_steps(x - dn.spread(dn.mean_steps(x), x)),
    ],
)
def test_a_net_that_looks_ahead_is_refused(layer):
    with pytest.raises(ValueError, match="looks ahead"):
        model_of(layer).stream()

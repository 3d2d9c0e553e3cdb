"""The paths that only large or oddly shaped kernels take, beside the evaluator and the guards."""

import numpy as np
import pytest
from support import assert_close, assert_matches_oracle

import dunnock as dn
from dunnock import nn
from dunnock.compiler.pipeline import compile_graph
from dunnock.graph.types import Samples


def assert_gradients_match(net, x, dtype="float32"):
    def results(backend):
        model = dn.Model(net, dn.Input(x.shape[1:]), seed=0, dtype=dtype, backend=backend)
        found = []
        for rows in dict.fromkeys([1, 3, 16, len(x)]):
            y = model.predict(x[:rows])
            found.append([y, model.backward(x[:rows], np.cos(np.arange(y.size)).reshape(y.shape))])
        return found

    expected = results("numpy")
    for backend in ("guarded", "native"):
        assert_close(results(backend), expected)


@pytest.mark.parametrize(
    ("inputs", "units", "dtype"),
    [(83, 19, "float32"), (333, 1101, "float32"), (610, 257, "float32"), (47, 1030, "float64")],
)
def test_streamed_packed_and_overlapping_panels(inputs, units, dtype, vector_bits, rng):
    net = nn.Dense(units, bias_init=0.5)
    assert_gradients_match(net, rng.standard_normal((17 if units > 1000 else 203, inputs)), dtype)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", [(3, 5), (16, 32), (37, 21), (801, 403)])
def test_transposing_copies(shape, threads, vector_bits, rng):
    dn.set_threads(threads)
    x = rng.standard_normal(shape)
    assert_matches_oracle(lambda a, b: (a.T, b[1:, 2:].T), x.astype(np.float32), x)


@pytest.mark.parametrize(
    ("shape", "convolution", "transformed"),
    [
        ((5, 10, 16), {"kernel": 3}, True),
        ((6, 7, 19), {"kernel": 3, "padding": "same"}, True),
        ((9, 12, 16), {"kernel": (2, 3), "stride": (2, 1), "dilation": (3, 1)}, True),
        ((5, 7, 16), {"kernel": 3}, False),
        ((5, 10, 16), {"kernel": 3, "stride": (1, 2)}, False),
        ((5, 10, 32), {"kernel": 3, "groups": 2}, False),
    ],
)
def test_winograds_gradients(shape, convolution, transformed, always_shard, rng):
    dn.set_threads(2)
    net = nn.Sequential(nn.Conv2d(18, **convolution), dn.tanh)
    x = rng.standard_normal((3, *shape))
    assert_gradients_match(net, x)
    model = dn.Model(net, dn.Input(shape))
    trainer = dn.Trainer(model, lambda y, _: y.sum((1, 2, 3)), dn.optim.sgd(1))
    assert ("result='picf'" in trainer.explain(x, form="lowered")) == transformed
    assert "picf" not in model.explain("lowered")


def test_a_result_overwrites_only_an_operand_that_is_finished_with(rng):
    def net(x):
        a = nn.Dense(40)(x)
        b = dn.exp(a - a.max(1, keepdims=True))
        return dn.tanh(b[:, ::-1] * b) * b.sum(1, keepdims=True), dn.sin(a - a[:, :1]).mean(1)

    ours, oracle = (dn.Model(net, dn.Input(9), seed=0, backend=b) for b in ("native", "numpy"))
    x = rng.standard_normal((5, 9))
    assert_close(ours.predict(x), oracle.predict(x))


def test_an_elementwise_result_takes_the_place_of_a_finished_operand():
    def net(x):
        a = nn.Dense(1000)(x)
        return nn.Dense(2)(dn.exp(a - a.max(1, keepdims=True)))

    program = compile_graph(dn.Model(net, dn.Input(9)).internals.inference.graph).program
    assert 4000 < program.memory.sizes[Samples()] < 2 * 4000  # The bytes of one row of `a`.


def test_a_long_chain_is_cut_into_kernels_of_a_bounded_length():
    def chain(x):
        for _ in range(200):
            x = x + 0.1 * dn.sin(x)
        return x

    ours, oracle = (dn.Model(chain, dn.Input(5), backend=b) for b in ("native", "numpy"))
    calls = compile_graph(ours.internals.inference.graph).program.schedule.calls
    assert max(len(call.nest.terms) for call in calls) < 100
    x = np.linspace(0.5, 5, 10).reshape(2, 5)
    assert_close(ours.predict(x), oracle.predict(x))


def test_the_gradient_of_many_slices_grows_with_their_number():
    def graph_size(count):
        model = dn.Model(nn.Dense(count), dn.Input(2))
        loss = lambda y, _: sum(y[:, n : n + 2].max(-1) for n in range(count))  # noqa: E731
        text = dn.Trainer(model, loss, dn.optim.sgd(1)).explain(np.ones((1, 2)), form="lowered")
        return len(text)

    assert graph_size(100) < 6 * graph_size(20)

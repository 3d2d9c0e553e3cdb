"""The paths that only large or oddly shaped kernels take, beside the evaluator and the guards."""

import numpy as np
import pytest
from support import assert_close, assert_matches_oracle, lowered_nodes

import dunnock as dn
from dunnock import nn
from dunnock.compiler.cpu.pipeline import compile_graph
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


@pytest.mark.parametrize("threads", [1, 2])
def test_blocks_of_rows(threads, always_shard, rng):
    """Each block takes a few samples of 80 kB, and the last takes fewer."""
    dn.set_threads(threads)

    def net(x):
        y = nn.LayerNorm()(nn.Dense(100)(x))
        y = dn.softmax(y - y.max((0, 1))) + dn.silu(y)
        return nn.Dense(3)(nn.BatchNorm()(y).mean(1))

    x, results = rng.standard_normal((11, 200, 5)), []
    for backend in ("numpy", "guarded", "native"):
        model = dn.Model(net, dn.Input(x.shape[1:]), seed=0, dtype="float64", backend=backend)
        trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1))
        results.append([[trainer.step(x[:n], x[:n, 0, :3]) for n in (11, 2)], model.get_flat()])
        assert_close(results[-1], results[0])
    assert "for each block" in trainer.explain(x, x[:, 0, :3])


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
    assert max(len(call.kernel.terms) for call in calls) < 100
    x = np.linspace(0.5, 5, 10).reshape(2, 5)
    assert_close(ours.predict(x), oracle.predict(x))


def test_the_gradient_of_many_slices_grows_with_their_number(executables):
    def graph_size(count):
        model = dn.Model(nn.Dense(count), dn.Input(2), backend="numpy")
        loss = lambda y, _: sum(y[:, n : n + 2].max(-1) for n in range(count))  # noqa: E731
        dn.Trainer(model, loss, dn.optim.sgd(1)).step(np.ones((1, 2)))
        return sum(1 + len(node.inputs) for node in lowered_nodes(executables[-1]))

    assert graph_size(100) < 6 * graph_size(20)

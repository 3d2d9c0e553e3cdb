"""The paths that only large or oddly shaped kernels take, beside the evaluator and the guards."""

import ctypes

import numpy as np
import pytest
from support import assert_close, assert_matches_oracle, lowered_nodes

import dunnock as dn
from dunnock import nn
from dunnock.compiler.cpu.pipeline import compile_graph
from dunnock.compiler.cpu.prefetch import new_queue, take_lines
from dunnock.compiler.llvm.builder import INT64, POINTER, VOID, Pointer
from dunnock.compiler.llvm.module import Module
from dunnock.graph.types import Samples
from dunnock.runtime.native import llvm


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


def test_transposing_copies_of_stacked_matrices(vector_bits, rng):
    x = rng.standard_normal((19, 3, 21), np.float32)
    assert_matches_oracle(lambda a: (a.transpose(0, 2, 1), a[2:, :, 1:].transpose(2, 1, 0)), x)


@pytest.mark.parametrize("columns", [2, 3, 4, 6])
def test_short_rows_share_a_vector(columns, vector_bits, rng):
    """Operands that are contiguous, per column, per row and planar; and a sum of several blocks."""

    def function(x, per_column, per_row, planes):
        y = x * per_column + per_row[:, None] * planes.T
        return y, y < 0, y.sum(0), y.max(0), x.reshape(3, -1, columns).sum(0) * per_column

    shapes = [(2160, columns), (columns,), (2160,), (columns, 2160)]
    arguments = [rng.integers(-9, 10, shape).astype(np.float32) for shape in shapes]
    for backend in ("guarded", "native"):
        results = dn.jit(function, backend=backend)(*arguments)
        for ours, expected in zip(results, function(*arguments), strict=True):
            np.testing.assert_array_equal(ours, expected)


def test_an_expanded_value_is_computed_just_before_it_is_needed(rng):
    """`wide` could be computed first, and would then be alive beside `hidden`."""

    def net(x):
        wide, hidden = dn.tanh(nn.Dense(1000)(x)), nn.Dense(1000)(x * x)
        narrow = nn.Dense(2)(hidden)
        return nn.Dense(2)(wide * (narrow - narrow.mean(0)).sum(1, keepdims=True))

    ours, oracle = (dn.Model(net, dn.Input(9), seed=0, backend=b) for b in ("native", "numpy"))
    program = compile_graph(ours.internals.inference.graph).program
    assert 4000 < program.memory.sizes[Samples()] < 2 * 4000  # The bytes of one row of either.
    x = rng.standard_normal((5, 9))
    assert_close(ours.predict(x), oracle.predict(x))


def test_the_prefetch_queue_gives_each_range_in_turn():
    module = Module(llvm.host())
    with module.function("drain", VOID, POINTER, public=True) as code:
        found = Pointer(code.parameters[0], INT64)
        ranges = [(found + 8, code.index(4 * 64)), (found + 800, code.index(10))]
        queue = new_queue(code, ranges)
        for number in range(4):
            prefetcher = take_lines(queue, 2)
            found.to(POINTER)[2 * number] = prefetcher.cursor.load()
            found[2 * number + 1] = prefetcher.step
    library, results = llvm.load(module, ["drain"]), np.zeros((4, 2), np.int64)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["drain"])(results.ctypes.data)
    assert (results[:3, 0] - results.ctypes.data).tolist() == [64, 192, 6400]
    assert results[:, 1].tolist() == [64, 64, 64, 0]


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

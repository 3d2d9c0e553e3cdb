"""Seeded random programs, compiled and compared with the evaluator."""

import numpy as np
import pytest
from gpus import assert_matches_on_gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_close,
    assert_derivatives,
    assert_identical,
    assert_matches_oracle,
    on_examples,
    sequences,
)

import dunnock as dn
from dunnock import nn
from dunnock.runtime.native import llvm

WIDTHS = (1, 2, 3, 7, 8, 16, 19, 37, 64)


def fitted(x, width):
    """`x` with `width` columns, by views and copies alone."""
    return dn.concatenate([x] * -(-width // x.shape[1]), 1)[:, :width]


def recurrence(a, b, weight, reverse):
    inner = weight(a.shape[1], a.shape[1])

    def step(state, x):
        h, c = state
        c = dn.sigmoid(x) * c + dn.tanh(h @ inner + x)
        return (dn.tanh(c - c.mean(1, keepdims=True)), c), h * c

    start = dn.last_step(fitted(b, a.shape[1])), weight(a.shape[1])
    (_, final), ys = dn.scan(step, start, a, reverse=reverse)
    return ys + dn.spread(final, a)


# Each takes two earlier values of shape (rows, columns), a maker of weights, and a width.
STEPS = {
    "tanh": lambda a, b, weight, n: dn.tanh(a),
    "softplus": lambda a, b, weight, n: dn.softplus(a) - 0.5,
    "multiply": lambda a, b, weight, n: dn.sin(a * fitted(b, a.shape[1])),
    "add": lambda a, b, weight, n: a + fitted(b, a.shape[1]),
    "dense": lambda a, b, weight, n: a @ weight(a.shape[1], n) + weight(n),
    "transposed": lambda a, b, weight, n: a @ weight(n, a.shape[1]).T,
    "softmax": lambda a, b, weight, n: dn.softmax(a) * 2,
    "row sum": lambda a, b, weight, n: a * b.mean(1, keepdims=True),
    "batch mean": lambda a, b, weight, n: a - 0.5 * fitted(b, a.shape[1]).mean(0),
    "covariance": lambda a, b, weight, n: a @ dn.tanh(dn.einsum("ni,nj->ij", a, b) / 9) / 4,
    "concatenate": lambda a, b, weight, n: dn.concatenate([a, b], 1)[:, -80:],
    "slice": lambda a, b, weight, n: a[:, n % a.shape[1] :][:, :: 1 + n % 3],
    "flip": lambda a, b, weight, n: a[:, ::-1],
    "interleave": lambda a, b, weight, n: (
        dn.stack([a, -a], 1).transpose(0, 2, 1).reshape(-1, 2 * a.shape[1])[:, :80]
    ),
    "pad": lambda a, b, weight, n: dn.pad(a, [(0, 0), (1, n % 4)]),
    "take": lambda a, b, weight, n: a[:, np.arange(n) * 5 % a.shape[1]],
}
SEQUENCE_STEPS = {
    "scan": lambda a, b, weight, n: recurrence(a, b, weight, False),
    "scan back": lambda a, b, weight, n: recurrence(a, b, weight, True),
    "reverse": lambda a, b, weight, n: dn.reverse_steps(a),
    "centre": lambda a, b, weight, n: a - 0.5 * dn.spread(dn.mean_steps(a), a),
    "delay": lambda a, b, weight, n: dn.take_steps(a, dn.times(a) - 1),
}


def programs(steps):
    earlier = st.integers(0, 3)
    step = st.tuples(st.sampled_from(list(steps)), earlier, earlier, st.sampled_from(WIDTHS))
    return st.lists(step, min_size=2, max_size=8)


def run(program, x, weight):
    values = [x]
    for name, first, second, width in program:
        operands = (values[max(-1 - back, -len(values))] for back in (first, second))
        values.append((STEPS | SEQUENCE_STEPS)[name](*operands, weight, width))
    return values[-1], values[len(values) // 2]


class Generated(nn.Layer):
    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, x):
        names = map(str, range(1000))

        def weight(*shape):
            return self.weight(next(names), shape, nn.init.normal(shape[0] ** -0.5))

        return run(self.program, x * weight(x.shape[1]), weight)


def with_constant_weights(program):
    def function(x):
        rng = np.random.default_rng(0)
        return run(program, x, lambda *shape: dn.asarray(rng.normal(0, shape[0] ** -0.5, shape)))

    return function


def assert_trains_like_the_evaluator(
    program, declared, x, bits=None, threads=1, backends=("guarded", "native")
):
    dn.set_threads(threads)
    results = []
    for backend in ("numpy", *backends):
        model = dn.Model(Generated(program), declared, seed=0, dtype="float64", backend=backend)
        loss = lambda ys, _: (ys[0] ** 2).mean(1) + dn.sin(ys[1]).sum(1)  # noqa: E731
        trainer = dn.Trainer(model, loss, dn.optim.sgd(0.01, momentum=0.9))
        with llvm.vector_bits(bits):
            steps = [trainer.step(each, return_output=True) for each in (x, x[:1], x[1:])]
        results.append((steps, model.get_flat()))
    for ours in results[1:]:
        assert_close(ours, results[0], tolerance=1e-9)
    return results[1:]


BITS, THREADS = st.sampled_from([128, 256, 512]), st.sampled_from([1, 2, 3])


@on_examples(50, programs(STEPS), st.sampled_from(WIDTHS), st.sampled_from([1, 5, 26]), BITS)
def test_fixed_shapes(program, width, rows, bits):
    x, function = (
        np.random.default_rng(0).standard_normal((rows, width)),
        with_constant_weights(program),
    )
    assert_derivatives(function, x)
    gradient = dn.grad(lambda x: sum((y * y).sum() for y in function(x)))
    with llvm.vector_bits(bits):
        assert_matches_oracle(lambda x: (function(x), gradient(x)), x.astype(np.float32))


@pytest.mark.usefixtures("always_shard")
@on_examples(
    50, programs(STEPS), st.sampled_from(WIDTHS), st.sampled_from([2, 9, 70]), BITS, THREADS
)
def test_batches(program, width, rows, bits, threads):
    x = np.random.default_rng(0).standard_normal((rows, width))
    assert_trains_like_the_evaluator(program, dn.Input(width), x, bits, threads)


@pytest.mark.usefixtures("always_shard")
@on_examples(
    40,
    programs(SEQUENCE_STEPS | STEPS),
    st.sampled_from(WIDTHS),
    st.lists(st.integers(0, 6), max_size=8),
    BITS,
    THREADS,
)
def test_sequences(program, width, lengths, bits, threads):
    x = dn.Ragged(sequences(np.random.default_rng(0), [2, *lengths, 3], width))
    assert_derivatives(with_constant_weights(program), x)
    assert_trains_like_the_evaluator(program, dn.Input(width, sequence=True), x, bits, threads)


@pytest.mark.gpu
@pytest.mark.slow
@settings(max_examples=30)
@given(programs(STEPS), st.sampled_from(WIDTHS), st.sampled_from([1, 5, 26, 70]))
def test_fixed_shapes_and_batches_on_a_gpu(program, width, rows):
    x, function = (
        np.random.default_rng(0).standard_normal((rows, width)),
        with_constant_weights(program),
    )
    gradient = dn.grad(lambda x: sum((y * y).sum() for y in function(x)))
    assert_matches_on_gpu(lambda x: (function(x), gradient(x)), x.astype(np.float32))
    x = np.concatenate([x, -x[:1]])
    assert_identical(
        *assert_trains_like_the_evaluator(program, dn.Input(width), x, backends=["cuda"] * 2)
    )


@pytest.mark.gpu
@pytest.mark.slow
@settings(max_examples=20)
@given(
    programs(SEQUENCE_STEPS | STEPS),
    st.sampled_from(WIDTHS),
    st.lists(st.integers(0, 6), max_size=8),
)
def test_sequences_on_a_gpu(program, width, lengths):
    x = dn.Ragged(sequences(np.random.default_rng(0), [2, *lengths, 3], width))
    declared = dn.Input(width, sequence=True)
    assert_identical(*assert_trains_like_the_evaluator(program, declared, x, backends=["cuda"] * 2))

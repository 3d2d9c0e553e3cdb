"""Linear algebra, scatters and the gamma functions, beside the evaluator."""

import numpy as np
import pytest
from gpus import assert_matches_on_gpu, require_driver
from support import sequences

import dunnock as dn
from dunnock import linalg


def factored(a):
    factor = linalg.cholesky(a @ a.mT + dn.eye(a.shape[-1]))
    solved = linalg.solve(factor + 0.1 * a, linalg.solve_triangular(factor, a, lower=True))
    return (
        solved.sum() + linalg.slogdet(a)[1].sum() + linalg.eigh(a)[1].sum() + linalg.qr(a).Q.sum()
    )


@pytest.mark.parametrize("size", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (5, 9))])
def test_linear_algebra(size, rng):
    assert_matches_on_gpu(dn.value_and_grad(factored), rng.standard_normal((5, size, size)))


@pytest.mark.slow
def test_small_matrices_in_a_loop_stay_on_the_gpu(rng, executables):
    require_driver()

    def run(a, xs):
        return dn.loop(lambda h, x: (linalg.solve(a + dn.diag(h * h), x), None), xs[0], xs)[0].sum()

    a, xs = 3 * np.eye(4) + rng.uniform(size=(4, 4)), rng.standard_normal((3, 4))
    assert_matches_on_gpu(dn.grad(run), a, xs)
    assert [type(each).__name__ for each in executables] == ["CudaExecutable", "ArrayExecutable"]


def test_a_missing_factor_raises():
    with pytest.raises(ValueError, match="positive definite"):
        dn.jit(linalg.cholesky, backend="cuda")(np.diag([1.0, -1.0]))


@pytest.mark.parametrize("edges", [5, pytest.param(300, marks=pytest.mark.slow)])
def test_scatters(edges, rng):
    def total(messages, table, targets, nodes):
        put = (dn.put_steps(messages, targets, nodes, combine=c) for c in ("add", "mean", "max"))
        at = table.at[targets]
        return sum(dn.sin(y).sum() for y in (*put, at.set(messages), at.max(messages)))

    messages, nodes = (dn.Ragged(sequences(rng, n, 3)) for n in ((edges, 4), (7, 8)))
    targets = dn.Ragged.from_values(rng.integers(0, 7, edges + 4), messages.lengths)
    table = rng.standard_normal((8, 3))
    assert_matches_on_gpu(dn.value_and_grad(total, (0, 1)), messages, table, targets, nodes)


def test_gamma_functions():
    x = np.linspace(-4.3, 30, 50, dtype="float32")
    assert_matches_on_gpu(lambda x: (dn.lgamma(x), dn.digamma(x)), x)

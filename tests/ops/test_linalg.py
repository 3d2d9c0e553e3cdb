"""`dn.linalg` beside NumPy and finite differences: unrolled, in the CPU's kernel, and in LAPACK."""

import numpy as np
import pytest
from support import assert_close, assert_derivatives, assert_matches_oracle, with_derivatives

import dunnock as dn
from dunnock import linalg, nn
from dunnock.compiler.passes.matrices import Eliminate
from dunnock.graph.tree import leaves


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def conditioned(rng, stack, size, condition):
    """A general matrix and a positive definite one, with singular values from 1 down."""
    left, right = np.linalg.qr(rng.standard_normal((2, *stack, size, size)))[0]
    scaled = left * np.geomspace(1, 1 / condition, size)
    definite = scaled @ left.swapaxes(-1, -2)
    return scaled @ right, (definite + definite.swapaxes(-1, -2)) / 2


def everything(library, a, definite, b):
    factor = library.cholesky(definite)
    triangular = getattr(library, "solve_triangular", lambda a, b, lower=0: library.solve(a, b))
    values, vectors = library.eigh(definite)
    return {
        "cholesky": factor,
        "solve": library.solve(a, b),
        "lower": triangular(factor, b, lower=True),
        "upper": triangular(factor.mT, b),
        "inv": library.inv(a),
        "det": library.det(a),
        "slogdet": tuple(library.slogdet(a)),
        "eigenvalues": values,
        "rebuilt": (vectors * values[..., None, :]) @ vectors.mT,
        "orthogonal": vectors.mT @ vectors,
        "qr": tuple(library.qr(a)),
    }


@pytest.mark.parametrize("dtype", ["float64", *slow("float32")])
@pytest.mark.parametrize("size", [2, 11, *slow(1, 3, 4, 5, 83, 256, 300)])
def test_agrees_with_numpy_as_far_as_the_condition_allows(size, dtype, rng):
    compiled = dn.jit(lambda *x: everything(linalg, *x), backend="guarded")
    epsilon = np.finfo(dtype).eps
    for condition in (2, 1e3 if dtype == "float32" else 1e10):
        given = *conditioned(rng, (2,), size, condition), rng.standard_normal((2, size, 3))
        a, _, b = given = [x.astype(dtype) for x in given]
        ours, theirs = compiled(*given), everything(np.linalg, *(x.astype(float) for x in given))
        for name in ours:
            stable = name in ("eigenvalues", "rebuilt", "orthogonal")
            assert_close(ours[name], theirs[name], (16 + size) * epsilon * (stable or condition))
        # Pivoting keeps the residual small, whatever the condition.
        residual = a.astype(float) @ ours["solve"] - b
        assert abs(residual).max() < (16 + size) * epsilon * abs(ours["solve"]).max()


def shifted(a):
    return a @ a.mT + dn.eye(a.shape[-1])


FUNCTIONS = {
    "cholesky": lambda a, b: linalg.cholesky(shifted(a)),
    "solve": linalg.solve,
    "lower": lambda a, b: linalg.solve_triangular(a + 3 * dn.eye(a.shape[-1]), b, lower=True),
    "inv": lambda a, b: linalg.inv(a),
    "det": lambda a, b: linalg.det(a),
    "slogdet": lambda a, b: linalg.slogdet(a),
    "eigh": lambda a, b: linalg.eigh(a),
    "qr": lambda a, b: (linalg.qr(a), linalg.qr(b), linalg.qr(b.mT)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("size", [3, *slow(1, 6)])
def test_second_derivatives(name, size, rng):
    a, b = conditioned(rng, (2,), size, 3)[0], rng.standard_normal((2, size, 2))
    assert_derivatives(FUNCTIONS[name], a, b)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("size", "condition"), [(2, 1e4), (20, 1e4), (300, 3)])
def test_compiled_second_derivatives(name, size, condition, rng):
    """The differences take steps that are small beside the smallest singular value."""
    a, b = conditioned(rng, (), size, condition)[0], rng.standard_normal((size, 2))
    da, db, step = (
        rng.standard_normal(a.shape) / size,
        rng.standard_normal(b.shape),
        3e-4 / condition,
    )

    def scalar(a, b):
        results = dn.tree_map(dn.asinh, FUNCTIONS[name](a, b))
        return sum((y * np.cos(np.arange(y.size)).reshape(y.shape)).sum() for y in leaves(results))

    compiled = dn.jit(lambda a, b: dn.jvp(dn.value_and_grad(scalar, (0, 1)), (a, b), (da, db)))
    ahead, behind = (compiled(a + t * da, b + t * db)[0] for t in (step, -step))
    (_, gradient), moved = compiled(a, b)
    assert_close(moved, dn.tree_map(lambda x, y: (x - y) / (2 * step), ahead, behind), 1e-4)
    assert_close((gradient[0] * da).sum() + (gradient[1] * db).sum(), moved[0], 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [3, 4])
def test_unrolled_eigh_converges_on_clusters_and_at_any_scale(size, dtype, rng):
    count, epsilon = 20_000, np.finfo(dtype).eps
    values = rng.integers(-1, 2, (count, size)) + rng.standard_normal((count, size)) * 10.0 ** (
        rng.integers(-16, 1, (count, size))
    )
    vectors = np.linalg.qr(rng.standard_normal((count, size, size)))[0]
    a = (vectors * values[:, None]) @ vectors.mT
    a = np.concatenate([a, rng.standard_normal(a.shape), rng.integers(-2, 3, a.shape)])
    a = ((a + a.mT) * 10.0 ** rng.integers(-14, 30, (len(a), 1, 1))).astype(dtype)
    values, vectors = dn.jit(linalg.eigh)(a)
    residual = abs(a.astype(float) @ vectors - vectors * values[:, None]).max((1, 2))
    assert (residual <= 16 * epsilon * abs(a).max((1, 2))).all()
    assert (np.diff(values) >= 0).all()
    assert_close(vectors.mT @ vectors, np.broadcast_to(np.eye(size), a.shape), 16 * epsilon)


@pytest.mark.parametrize("shape", [(4, 2), (2, 4), (7, 3), (3, 1), (0, 0)])
def test_qr_has_numpys_modes_and_signs(shape, rng):
    a = np.stack([rng.standard_normal(shape), np.eye(*shape), np.zeros(shape)])
    modes = "reduced", "complete", "r"
    ours = dn.jit(lambda a: [linalg.qr(a, mode) for mode in modes])(a)
    assert_close(ours, [np.linalg.qr(a, mode) for mode in modes])


@pytest.mark.slow
def test_options_and_broadcasting(rng):
    a, b = rng.standard_normal((5, 5)) + 5 * np.eye(5), rng.standard_normal((2, 5, 3))

    def namesakes(a, b):
        return (
            np.linalg.cholesky(a, upper=True),
            np.linalg.eigh(a).eigenvalues,
            np.linalg.solve(a, b),
            np.linalg.solve(np.stack([a, a.T]), b[0, :, 0]),
            np.linalg.trace(b),
            np.trace(b),
        )

    assert_close(dn.jit(namesakes)(a, b), namesakes(a, b))
    ours = dn.jit(lambda a, b: linalg.solve_triangular(a, b, trans="T", unit_diagonal=True))(a, b)
    assert_close(ours, np.linalg.solve(np.triu(a, 1).T + np.eye(5), b))


@pytest.mark.parametrize("size", [2, *slow(6, 260)])
def test_a_missing_factor_raises(size, rng):
    singular = rng.standard_normal((size, size))
    singular[:, 1] = 0
    stack = np.stack([np.eye(size), singular])
    for function, message in [
        (lambda a: linalg.cholesky(a), "positive definite"),
        (lambda a: linalg.solve(a, dn.ones(size)), "singular"),
        (lambda a: linalg.solve_triangular(a, dn.ones(size)), "singular"),
    ]:
        for each in (function, dn.grad(lambda a, function=function: function(a).sum())):
            with pytest.raises(ValueError, match=message):
                dn.jit(each)(stack)
    found = dn.jit(lambda a: (linalg.det(a), *linalg.slogdet(a)))(stack)
    np.testing.assert_array_equal(found, [[1, 0], [1, 0], [0, -np.inf]])


@pytest.mark.parametrize("size", [3, 5])
def test_a_singular_matrix_has_its_cofactors_as_the_determinants_gradient(size):
    expected = np.zeros((size, size))
    expected[-1, 0] = (-1) ** (size + 1)
    assert_close(dn.grad(linalg.det)(np.eye(size, k=1)), expected)


def test_a_determinant_survives_pivots_whose_product_overflows_midway():
    assert_close(dn.jit(linalg.det)(np.diag(np.float32([1e30, 1e30, 1e-30, -1e-30]))), -1.0)


def test_repeated_eigenvalues_have_a_derivative_but_their_vectors_do_not():
    assert_close(dn.grad(lambda a: (linalg.eigh(a)[0] ** 2).sum())(np.eye(2)), 2 * np.eye(2))
    with pytest.raises(ValueError, match="repeated eigenvalue"):
        dn.grad(lambda a: linalg.eigh(a)[1].sum())(np.eye(2))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: linalg.inv(dn.ones((3, 2))), "square"),
        (lambda: linalg.det(dn.ones(3)), "a matrix"),
        (lambda: linalg.solve(dn.ones((5, 3, 3)), dn.ones((5, 3))), "stack of vectors"),
        (lambda: linalg.cholesky(dn.ones((1025, 1025))), "up to 1,024"),
    ],
)
def test_bad_shapes_are_refused(function, message):
    with pytest.raises(dn.ShapeError, match=message):
        function()


def filtered(solve, loop):
    """A Kalman filter's log likelihood, less its constant."""

    def likelihood(transition, observations):
        size = len(transition)

        def step(state, observed):
            mean, covariance = transition @ state[0], transition @ state[1] @ transition.T
            spread, residual = covariance + np.eye(size), observed - mean
            gain = solve(spread, covariance).T
            term = residual @ solve(spread, residual) + np.linalg.slogdet(spread)[1]
            return (mean + gain @ residual, covariance - gain @ covariance + np.eye(size)), term

        return -0.5 * loop(step, (np.zeros(size), np.eye(size)), observations)[1].sum()

    return likelihood


def python_loop(step, state, xs):
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, np.stack(ys)


@pytest.mark.parametrize("size", [2, *slow(6)])
def test_a_mapped_kalman_filter_is_one_program(size, rng, executables):
    transition, series = rng.standard_normal((size, size)) / 2, rng.standard_normal((3, 4, size))
    ours = dn.vmap(filtered(linalg.solve, dn.loop), (None, 0))
    found, gradient = dn.value_and_grad(lambda *x: ours(*x).sum())(transition, series)
    assert len(executables) == 1

    def expected(transition):
        return sum(filtered(np.linalg.solve, python_loop)(transition, each) for each in series)

    move = 1e-6 * rng.standard_normal(transition.shape)
    assert_close(found, expected(transition))
    slope = (expected(transition + move) - expected(transition - move)) / 2
    np.testing.assert_allclose((gradient * move).sum(), slope, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 5])
def test_in_a_scan_over_ragged_sequences(size, rng):
    def run(a, xs):
        def step(h, x):
            matrix = a + h[:, :, None] * x[:, None, :] / 8
            return dn.tanh(linalg.solve(matrix, x[..., None])[..., 0]), linalg.qr(matrix).R

        return dn.scan(step, dn.ones(size), xs)

    xs = dn.Ragged([rng.standard_normal((length, size)) for length in (3, 0, 2)])
    given = conditioned(rng, (), size, 2)[0], xs
    assert_matches_oracle(lambda *x: with_derivatives(run)(x, x)["gradient"], *given)


@pytest.mark.parametrize("size", slow(3, 9))
def test_rows_of_a_network_share_one_matrix_and_name_the_bad_sample(size, rng, tmp_path):
    def net(x):
        whitened = linalg.solve(shifted(matrix), nn.Dense(size)(x)[..., None])[..., 0]
        return whitened * linalg.cholesky(x[:, :, None] * dn.eye(size)).sum(-1)

    matrix, x = rng.standard_normal((size, size)), rng.uniform(1, 2, (7, size))
    model, oracle = (dn.Model(net, dn.Input(size), seed=0, backend=b) for b in ("guarded", "numpy"))
    assert_close(model.predict(x), oracle.predict(x))
    assert_close(model.backward(x, x), oracle.backward(x, x))
    with pytest.raises(ValueError, match="Python runs a solve"):
        model.save(tmp_path / "model.onnx")
    x[4, 1] = -1
    with pytest.raises(ValueError, match="positive definite, in sample 4"):
        model.predict(x)


@pytest.mark.slow
def test_a_network_may_factor_a_matrix_over_its_batch(rng):
    def net(x):
        return linalg.solve(x @ x.T + dn.eye(x.shape[0]), x)

    model = dn.Model(net, dn.Input(2), dtype="float64")
    for x in (rng.standard_normal((count, 2)) for count in (3, 6)):
        assert_close(model.predict(x), np.linalg.solve(x @ x.T + np.eye(len(x)), x))


def test_mapping_only_the_right_hand_side_factors_once(rng, executables):
    a, b = rng.standard_normal((2, 6, 6)), rng.standard_normal((5, 2, 6, 3))
    assert_close(dn.vmap(linalg.solve, (None, 0))(a, b), np.linalg.solve(a, b))
    factored = [x.shape for x in executables[0].graph.nodes if x.op == Eliminate("lu")]
    assert set(factored) == {(2, 6, 7)}


def test_a_masked_sample_needs_no_factor(rng):
    def likelihood(output, target):
        covariance = output[:, :, None] * output[:, None] + target[:, :, None] * dn.eye(2)
        return linalg.cholesky(covariance).sum((1, 2)) + linalg.slogdet(covariance).logabsdet

    def masked(output, target):
        return dn.losses.Masked(likelihood(output, target), target[:, 0] > 0)

    x, target, weights = rng.standard_normal((3, 2)), np.array([[1, 2], [-9, 0], [3, 1.0]]), []
    for loss, kept in ((masked, [0, 1, 2]), (likelihood, [0, 2])):
        model = dn.Model(nn.Dense(2), dn.Input(2), seed=0, backend="numpy")
        dn.Trainer(model, loss, dn.optim.sgd(0.1)).step(x[kept], target[kept])
        weights.append(model.get_weights())
    assert_close(*weights)


def test_work_after_lapack_may_read_only_the_lengths_of_sequences():
    def scaled(a, xs):
        return linalg.slogdet(a).logabsdet * dn.lengths(xs)

    xs = dn.Ragged([np.ones(3), np.ones(1)])
    assert_close(dn.jit(scaled)(2 * np.eye(300), xs), 300 * np.log(2) * np.array([3, 1]))
